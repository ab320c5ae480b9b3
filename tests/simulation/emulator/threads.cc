// Runs a launch: one block after another, and within a block one thread at a time, each until it
// has to wait for others. That is one of the orders a GPU may choose. memory.cc makes sure that
// no other order could have given another result.
#include <algorithm>
#include <cfenv>
#include <cstdarg>
#include <cstdio>
#include <vector>

#include "fibers.h"
#include "runtime.h"

extern "C" {
EXPORT uint3 threadIdx, blockIdx, blockDim, gridDim;
}

namespace emulator {

Moment now;

namespace {

enum State { READY, AT_BARRIER, IN_WARP_INSTRUCTION, FINISHED };

struct Thread {
    Fiber fiber;
    State state;
    uint3 index;
    const void* code;  // where it waits
    int barrier_line;
    unsigned mask;
    WarpInstruction instruction;
    void* operands;
    bool needs_all_lanes;
    Stamp met[WARP];
};

Thread threads[MAX_THREADS];
alignas(64) char stacks[MAX_THREADS][STACK_SIZE];
Fiber scheduler;
Stamp latest;

// The launch in progress.
const Kernel* kernel;
void* const* arguments;
int thread_count;
bool backwards;
std::vector<Stamp> block_starts;
std::string report;  // empty until there is a fault
const void* faulty_code;

Stamp tick() { return latest += MAX_THREADS; }

Thread& running() { return threads[thread_of(now.stamp)]; }

// Which of `count` threads, warps or blocks takes the given turn.
size_t in_turn(size_t turn, size_t count) { return backwards ? count - 1 - turn : turn; }

size_t volume(uint3 size) { return size_t(size.x) * size.y * size.z; }

uint3 unflatten(size_t index, uint3 size) {
    return {unsigned(index % size.x), unsigned(index / size.x % size.y),
            unsigned(index / size.x / size.y)};
}

void blame(int thread, const std::string& cause, const void* code) {
    report = who(latest + thread) + ": " + cause;
    faulty_code = code;
}

// ---- A thread's side ----

void stop(State state, const void* code) {
    Thread& thread = running();
    thread.state = state;
    thread.code = code;
    switch_fiber(thread.fiber, scheduler);
}

void thread_body() {
    forget_copies();  // of a launch that was abandoned
    kernel->run(arguments);
    if (forget_copies()) fault("it ends without waiting for an asynchronous copy", nullptr);
    stop(FINISHED, nullptr);
}

void join_warp(unsigned mask, WarpInstruction instruction, void* operands, const void* code,
               bool needs_all_lanes = false) {
    if (!(mask >> lane() & 1)) fault(text("the mask %#x leaves out its own lane", mask), code);
    Thread& thread = running();
    thread.mask = mask;
    thread.instruction = instruction;
    thread.operands = operands;
    thread.needs_all_lanes = needs_all_lanes;
    stop(IN_WARP_INSTRUCTION, code);
}

// ---- Warp-wide instructions ----

void synchronize_lanes(void* const* lanes) {
    Stamp moment = tick();
    for (int a = 0; a < WARP; a++)
        for (int b = 0; b < WARP; b++)
            if (lanes[a] && lanes[b]) static_cast<Thread*>(lanes[a])->met[b] = moment;
}

struct Shuffle {
    unsigned long long given, taken;
    int source;
};

void shuffle_lanes(void* const* lanes) {
    for (int i = 0; i < WARP; i++) {
        if (auto* mine = static_cast<Shuffle*>(lanes[i])) {
            auto* other = static_cast<Shuffle*>(lanes[mine->source]);
            // CUDA leaves the value of an absent lane undefined, so make it NaN.
            mine->taken = other ? other->given : ~0ull;
        }
    }
}

// ---- The scheduler's side ----

// CuPy compiles with -ftz=true, under which a float below 2⁻¹²⁶ counts as zero, going into an
// instruction and coming out. A processor has a switch for that, which this holds for a launch.
class FlushedDenormals {
    std::fenv_t usual;

  public:
    FlushedDenormals() {
        std::fegetenv(&usual);
        std::fenv_t flushing = usual;
#if defined(__x86_64__)
        flushing.__mxcsr |= 0x8040;
#else
        flushing.__fpcr |= 1 << 24;
#endif
        std::fesetenv(&flushing);
    }
    ~FlushedDenormals() { std::fesetenv(&usual); }
};

void resume(int number) {
    threadIdx = threads[number].index;
    now.stamp = latest + number;
    now.met = threads[number].met;
    now.stack = reinterpret_cast<uintptr_t>(stacks[number]);
    switch_fiber(scheduler, threads[number].fiber);
}

// Runs the instruction that `leader` waits in, if all the live lanes that it names have come.
bool try_instruction(Thread* warp, int size, const Thread& leader) {
    void* lanes[WARP] = {};
    for (int i = 0; i < size; i++) {
        const Thread& other = warp[i];
        if (!(leader.mask >> i & 1) || other.state == FINISHED) continue;
        if (other.state != IN_WARP_INSTRUCTION || other.mask != leader.mask ||
            other.instruction != leader.instruction)
            return false;
        lanes[i] = other.operands;
    }
    if (leader.needs_all_lanes && std::count(lanes, lanes + WARP, nullptr)) return false;
    leader.instruction(lanes);
    for (int i = 0; i < size; i++)
        if (lanes[i]) warp[i].state = READY;
    return true;
}

// Runs the warp that starts at thread `first` until all of it is at a barrier or has finished.
void run_warp(int first) {
    Thread* warp = threads + first;
    int size = std::min(WARP, thread_count - first);
    for (bool moved = true; moved;) {
        for (int turn = 0; turn < size; turn++) {
            int i = in_turn(turn, size);
            if (warp[i].state == READY) resume(first + i);
            if (!report.empty()) return;
        }
        moved = false;
        for (int i = 0; i < size; i++)
            if (warp[i].state == IN_WARP_INSTRUCTION) moved |= try_instruction(warp, size, warp[i]);
    }
    for (int i = 0; i < size; i++) {
        if (warp[i].state == IN_WARP_INSTRUCTION) {
            blame(first + i, "a warp-wide instruction that not all lanes of its mask reach",
                  warp[i].code);
            return;
        }
    }
}

// Lets the block through its barrier. False if it has finished instead, or cannot pass.
// Recent GPUs excuse a thread that has returned, but CUDA C++ does not promise it, nor do we.
bool pass_barrier() {
    Thread* end = threads + thread_count;
    Thread* waiting = std::find_if(threads, end, [](Thread& t) { return t.state == AT_BARRIER; });
    if (waiting == end) return false;
    for (Thread* other = threads; other < end; other++) {
        if (other->state == FINISHED || other->barrier_line != waiting->barrier_line) {
            blame(waiting - threads,
                  "a barrier that not all threads reach: " + who(latest + (other - threads)) +
                      (other->state == FINISHED ? " has returned" : " waits at another"),
                  waiting->code);
            return false;
        }
        other->state = READY;
    }
    now.barrier = tick();
    return true;
}

void run_block() {
    now.block = now.barrier = tick();
    block_starts.push_back(now.block);
    for (int i = 0; i < thread_count; i++) {
        threads[i].state = READY;
        start(threads[i].fiber, stacks[i], STACK_SIZE, thread_body);
    }
    int warps = (thread_count + WARP - 1) / WARP;
    do {
        for (int turn = 0; turn < warps && report.empty(); turn++)
            run_warp(in_turn(turn, warps) * WARP);
        count_conflicts(thread_count);
    } while (report.empty() && pass_barrier());
}

}  // namespace

// ---- What kernels call ----

int lane() { return thread_of(now.stamp) % WARP; }

void block_barrier(int line) {
    running().barrier_line = line;
    stop(AT_BARRIER, __builtin_return_address(0));
}

void warp_barrier(unsigned mask) {
    join_warp(mask, synchronize_lanes, &running(), __builtin_return_address(0));
}

void warp_wide(unsigned mask, WarpInstruction instruction, void* operands) {
    join_warp(mask, instruction, operands, __builtin_return_address(0));
}

void whole_warp(WarpInstruction instruction, void* operands, const void* code) {
    join_warp(~0u, instruction, operands, code, true);
}

unsigned long long shuffle(unsigned mask, unsigned long long bits, int source) {
    Shuffle operands = {bits, 0, source & (WARP - 1)};
    join_warp(mask, shuffle_lanes, &operands, __builtin_return_address(0));
    return operands.taken;
}

// ---- Faults ----

std::string text(const char* format, ...) {
    char buffer[512];
    va_list values;
    va_start(values, format);
    vsnprintf(buffer, sizeof buffer, format, values);
    va_end(values);
    return buffer;
}

std::string who(Stamp stamp) {
    auto later = std::upper_bound(block_starts.begin(), block_starts.end(), stamp);
    uint3 b = unflatten(in_turn(later - block_starts.begin() - 1, volume(gridDim)), gridDim);
    uint3 t = threads[thread_of(stamp)].index;
    return text("block (%u, %u, %u), thread (%u, %u, %u)", b.x, b.y, b.z, t.x, t.y, t.z);
}

void fault(const std::string& cause, const void* code) {
    blame(thread_of(now.stamp), cause, code);
    stop(FINISHED, code);  // The scheduler sees the report, and never comes back.
    __builtin_unreachable();
}

// ---- What device.py calls ----

// Later than all that has run, and earlier than all that will.
extern "C" EXPORT Stamp time_now() { return tick(); }

// Returns null if all went well. Otherwise it returns a report, and sets `code` to the place.
extern "C" EXPORT const char* run_launch(const Kernel* function, const uint3* grid,
                                         const uint3* block, void* const* values, bool reverse,
                                         const void** code) {
    kernel = function;
    arguments = values;
    gridDim = *grid;
    blockDim = *block;
    backwards = reverse;
    thread_count = volume(blockDim);
    for (int i = 0; i < thread_count; i++) threads[i].index = unflatten(i, blockDim);
    report.clear();
    block_starts.clear();
    now.launch = tick();
    now.settled = earliest_rival(now.launch);

    FlushedDenormals flushed;
    size_t blocks = volume(gridDim);
    for (size_t turn = 0; turn < blocks && report.empty(); turn++) {
        blockIdx = unflatten(in_turn(turn, blocks), gridDim);
        run_block();
    }
    *code = faulty_code;
    return report.empty() ? nullptr : report.c_str();
}

}  // namespace emulator
