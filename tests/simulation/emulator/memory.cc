// Checks every load and store of a kernel.
//
// With -fsanitize=thread, g++ puts a call such as __tsan_read4(address) in front of each access.
// We leave out the sanitizer's library and supply those functions ourselves.
//
// Two accesses to one place race if one is a write, they come from different threads, and no
// barrier lies between them. So each place remembers who wrote and read it last. That finds a race
// even when the order in which we ran the threads happened to give the right answer.
//
// An earlier launch comes before the running one, unless it is named as a rival. The stand-in card
// names those that went to another stream, if no wait puts the two in order.
#include <sys/mman.h>

#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <vector>

#include "runtime.h"

namespace emulator {
namespace {

constexpr size_t RED_ZONE = 16 * 1024;          // unused bytes on both sides of an allocation
constexpr size_t QUARANTINE = 64 * 1024 * 1024;  // freed bytes that are kept from reuse
constexpr size_t MAX_SHARED = 48 * 1024;         // static; more must be dynamic
constexpr size_t MAX_DYNAMIC = 256 * 1024;

// In place of a write's stamp: an asynchronous copy may land here at any moment.
constexpr Stamp IN_FLIGHT = ~Stamp(0);

alignas(128) char dynamic_bytes[RED_ZONE + MAX_DYNAMIC + RED_ZONE];
const auto DYNAMIC_START = reinterpret_cast<uintptr_t>(dynamic_bytes + RED_ZONE);

struct History {
    Stamp write;
    Stamp first_read;  // The last reader alone is not enough: it may be the one that writes next.
    Stamp last_read;
};

enum Kind { GLOBAL, SHARED, CONSTANT, FREED };

// An allocation, a __shared__ variable, or a table of constants.
struct Region {
    uintptr_t start;
    size_t size;
    Kind kind;
    std::string name;
    History* history = nullptr;
    int shift = 2;      // A History covers 2^shift bytes: a word, until something smaller is used.
    Stamp counted = 0;  // the launch that last counted it towards MAX_SHARED
};

std::map<uintptr_t, Region> regions;  // by start
std::deque<Region*> quarantine;
size_t quarantined_bytes;

// The region last seen on each page, for this launch. It saves nearly all searches of the map.
constexpr size_t PAGES = 509;
Region nowhere;
Region* recent[PAGES];
Stamp recent_launch;
size_t shared_bytes;  // that this launch has touched

// A history is up to 24 times the size of its region, so a large one takes only the pages it uses.
constexpr size_t LARGE_HISTORY = 1 << 28;

size_t history_bytes(const Region& region) {
    return ((region.size >> region.shift) + 1) * sizeof(History);
}

void make_history(Region& region, const void* code) {
    size_t bytes = history_bytes(region);
    void* memory = bytes < LARGE_HISTORY ? calloc(bytes, 1)
                                         : mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                                                MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (!memory || memory == MAP_FAILED) fault("the emulator is out of memory", code);
    region.history = static_cast<History*>(memory);
}

void drop_history(Region& region) {
    if (history_bytes(region) < LARGE_HISTORY) free(region.history);
    else if (region.history) munmap(region.history, history_bytes(region));
    region.history = nullptr;
}

struct Span {
    Stamp start, end;
};
std::vector<Span> rivals;  // of this launch

__attribute__((noinline)) bool is_a_rivals(Stamp stamp) {
    for (Span span : rivals)
        if (span.start <= stamp && stamp < span.end) return true;
    return false;
}

Region*& recent_region(uintptr_t address) { return recent[unsigned(address >> 12) % PAGES]; }

bool holds(const Region& region, uintptr_t address, size_t size) {
    size_t offset = address - region.start;
    return offset <= region.size && size <= region.size - offset;
}

// The region that `address` is in or close to, if any.
Region* nearest(uintptr_t address) {
    auto after = regions.upper_bound(address);
    Region* best = nullptr;
    size_t distance = RED_ZONE;
    if (after != regions.end() && after->first - address <= distance) {
        best = &after->second;
        distance = after->first - address;
    }
    if (after != regions.begin()) {
        Region& before = std::prev(after)->second;
        if (address < before.start + before.size + distance) best = &before;
    }
    return best;
}

std::string place(const Region& region, uintptr_t address) {
    return text("byte %ld of %s (%zu bytes)", long(address - region.start),
                region.name.c_str(), region.size);
}

// What is wrong with touching these bytes; empty if nothing is.
std::string trespass(uintptr_t address, size_t size, const char* verb) {
    Region* region = nearest(address);
    if (!region) return text("out-of-bounds %s at %#zx, near no allocation", verb, address);
    if (region->kind == FREED) return text("%s of freed memory: ", verb) + place(*region, address);
    if (holds(*region, address, size)) return "";
    return text("out-of-bounds %s of %zu bytes at ", verb, size) + place(*region, address);
}

__attribute__((noinline)) Region& look_up(uintptr_t address, size_t size, bool writing,
                                          const void* code) {
    if (recent_launch != now.launch) {
        for (Region*& region : recent) region = &nowhere;
        recent_launch = now.launch;
        shared_bytes = 0;
    }
    std::string problem = trespass(address, size, writing ? "write" : "read");
    if (!problem.empty()) fault(problem, code);

    Region& region = *nearest(address);
    if (region.kind == SHARED && region.start != DYNAMIC_START && region.counted != now.launch) {
        region.counted = now.launch;
        shared_bytes += region.size;
        if (shared_bytes > MAX_SHARED)
            fault(text("%zu bytes of static shared memory exceed 48 KB", shared_bytes), code);
    }
    if (!region.history) {
        if ((address | size) % 4) region.shift = 0;
        make_history(region, code);
    }
    return *(recent_region(address) = &region);
}

// Gives each byte a history of its own, so that threads may write neighbouring bytes.
__attribute__((noinline)) void split_words(Region& region, const void* code) {
    Region words = region;
    region.shift = 0;
    make_history(region, code);
    for (size_t i = 0; i < region.size; i++)
        if (const History& word = words.history[i / 4]; word.write || word.last_read)
            region.history[i] = word;
    drop_history(words);
}

// Whether an earlier access comes before the running thread's in every order a GPU may choose.
inline bool ordered(Stamp earlier, Kind kind) {
    if (earlier < (kind == SHARED ? now.barrier : now.settled)) return true;
    if (earlier < now.launch) return !is_a_rivals(earlier);
    if (earlier == IN_FLIGHT) return false;
    if (earlier < now.block) return false;  // Nothing orders the blocks of a launch.
    unsigned other = thread_of(earlier), me = thread_of(now.stamp);
    if (other == me || earlier < now.barrier) return true;
    return other / WARP == me / WARP && earlier < now.met[other % WARP];
}

[[noreturn]] __attribute__((noinline)) void race(const Region& region, uintptr_t address,
                                                 const char* mine, const char* theirs, Stamp other,
                                                 const void* code) {
    if (other == IN_FLIGHT)
        fault(text("it %s %s, where an asynchronous copy has not been waited for", mine,
                   place(region, address).c_str()),
              code);
    if (other < now.launch)
        fault(text("race between streams: it %s %s, which work on another stream %s with no wait "
                   "between", mine, place(region, address).c_str(), theirs),
              code);
    fault(text("race in %s memory: it %s %s, which %s %s with no barrier between",
               region.kind == SHARED ? "shared" : "global", mine, place(region, address).c_str(),
               who(other).c_str(), theirs),
          code);
}

[[noreturn]] __attribute__((noinline)) void misuse(const char* cause, const Region& region,
                                                   uintptr_t address, const void* code) {
    fault(cause + place(region, address), code);
}

#define INLINE inline __attribute__((always_inline))

INLINE void note_read(History& history, const Region& region, uintptr_t address, const void* code) {
    if (region.kind == SHARED && history.write < now.block)
        misuse("read of shared memory that was never written: ", region, address, code);
    if (!ordered(history.write, region.kind))
        race(region, address, "reads", "wrote", history.write, code);
    if (ordered(history.first_read, region.kind)) history.first_read = now.stamp;
    history.last_read = now.stamp;
}

INLINE void note_write(History& history, const Region& region, uintptr_t address,
                       const void* code) {
    if (region.kind == CONSTANT) misuse("write to constant memory: ", region, address, code);
    if (!ordered(history.write, region.kind))
        race(region, address, "writes", "wrote", history.write, code);
    for (Stamp read : {history.first_read, history.last_read})
        if (!ordered(read, region.kind)) race(region, address, "writes", "read", read, code);
    history.write = now.stamp;
}

INLINE void check(const void* pointer, size_t size, bool writing, const void* code) {
    auto address = reinterpret_cast<uintptr_t>(pointer);
    if (address - now.stack < STACK_SIZE) return;

    Region* region = recent_region(address);
    if (recent_launch != now.launch || !holds(*region, address, size))
        region = &look_up(address, size, writing, code);
    size_t offset = address - region->start;
    if (counting_conflicts && region->kind == SHARED)
        note_shared_access(address, size, writing, code);
    if ((offset | size) % 4 && region->shift) split_words(*region, code);

    History* history = region->history + (offset >> region->shift);
    for (size_t i = 0; i < size >> region->shift; i++) {
        if (writing)
            note_write(history[i], *region, address, code);
        else
            note_read(history[i], *region, address, code);
    }
}

// A copy that has rivals runs as a kernel of one thread, so that it joins the histories.
void touch(void* const* arguments) {
    auto word = [&](int i) { return *static_cast<size_t*>(arguments[i]); };
    check(reinterpret_cast<void*>(word(0)), word(1), word(2), nullptr);
}

}  // namespace

Stamp earliest_rival(Stamp otherwise) {
    for (Span span : rivals) otherwise = std::min(otherwise, span.start);
    return otherwise;
}

char* dynamic_shared() { return dynamic_bytes + RED_ZONE; }

void check_chunk(const void* chunk, bool shared, bool writing, const void* code) {
    check(chunk, 16, writing, code);
    auto address = reinterpret_cast<uintptr_t>(chunk);
    const Region& region = *recent_region(address);
    if (!holds(region, address, 16) || (region.kind == SHARED) != shared)
        fault(shared ? "expected an address in shared memory" : "expected a global address", code);
    if (address % 16) misuse("misaligned access at ", region, address, code);
}

// When a copy lands, it counts as a write by the thread that waited for it.
void set_in_flight(const void* chunk, bool in_flight) {
    auto address = reinterpret_cast<uintptr_t>(chunk);
    Region* region = recent_region(address);
    if (!holds(*region, address, 16)) region = nearest(address);
    History* history = region->history + ((address - region->start) >> region->shift);
    for (int i = 0; i < 16 >> region->shift; i++)
        history[i].write = in_flight ? IN_FLIGHT : now.stamp;
}

#define CALLER __builtin_return_address(0)

#pragma GCC visibility push(default)
extern "C" {

// ---- What g++ makes a kernel call ----

#define HOOKS(size)                                                                \
    void __tsan_read##size(void* address) { check(address, size, false, CALLER); } \
    void __tsan_write##size(void* address) { check(address, size, true, CALLER); }
HOOKS(1)
HOOKS(2)
HOOKS(4)
HOOKS(8)
HOOKS(16)
void __tsan_read_range(void* address, long size) { check(address, size, false, CALLER); }
void __tsan_write_range(void* address, long size) { check(address, size, true, CALLER); }
void __tsan_init() {}

// g++ may split the load of a float4 into four before it adds the hooks above. These three come
// from -fsanitize=alignment, bounds and integer-divide-by-zero, which still see the source's types.
void __ubsan_handle_type_mismatch_v1(void*, uintptr_t address) {
    Region* region = nearest(address);
    fault("misaligned access" + (region ? " at " + place(*region, address) : ""), CALLER);
}
void __ubsan_handle_out_of_bounds(void*, uintptr_t index) {
    fault(text("out-of-bounds index %d into a shared or local array", int(index)), CALLER);
}
void __ubsan_handle_divrem_overflow(void*, uintptr_t, uintptr_t) {
    fault("integer division by zero", CALLER);
}

// ---- What device.py calls ----

void* allocate_global(size_t size) {
    auto* block = static_cast<char*>(aligned_alloc(256, (size / 256 + 1) * 256 + 2 * RED_ZONE));
    if (!block) return nullptr;
    char* memory = block + RED_ZONE;
    memset(memory, 0xFF, size);  // NaN as a float of any width, and −1 as an integer
    auto start = reinterpret_cast<uintptr_t>(memory);
    regions[start] = {start, size, GLOBAL, "an allocation"};
    return memory;
}

// The addresses stay unused for a while, so that a stale pointer does not find a new owner.
void free_global(uintptr_t start) {
    Region& region = regions.at(start);
    region.kind = FREED;
    drop_history(region);
    quarantine.push_back(&region);
    quarantined_bytes += region.size + 2 * RED_ZONE;
    while (quarantined_bytes > QUARANTINE) {
        uintptr_t oldest = quarantine.front()->start;
        quarantined_bytes -= quarantine.front()->size + 2 * RED_ZONE;
        quarantine.pop_front();
        regions.erase(oldest);
        free(reinterpret_cast<void*>(oldest - RED_ZONE));
    }
}

void declare_variable(uintptr_t start, size_t size, bool shared, const char* name) {
    regions.insert({start, {start, size, shared ? SHARED : CONSTANT, name}});
}

// For the next launch. It also forgets the copies in flight of a launch that was abandoned.
void set_dynamic_shared(size_t size) {
    drop_history(regions[DYNAMIC_START]);
    regions[DYNAMIC_START] = {DYNAMIC_START, size, SHARED, "dynamic shared memory"};
}

// For the next launch.
void set_rivals(const Span* spans, size_t count) { rivals.assign(spans, spans + count); }

// touch(address, size, writing)
extern const Kernel kernel_touch = {touch, 1, 3, {8, 8, 8}, {'p', 'i', 'i'}};

// Null if the host may copy these bytes, or else the reason why not.
const char* check_copy(uintptr_t address, size_t size) {
    static std::string problem;
    problem = trespass(address, size, "copy");
    return problem.empty() ? nullptr : problem.c_str();
}

}  // extern "C"
#pragma GCC visibility pop

}  // namespace emulator
