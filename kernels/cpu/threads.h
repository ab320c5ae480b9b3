// How a kernel shares out its work, and where it gets its scratch memory.
//
// Work is cut into shares, and whichever thread is free takes the next. The cuts depend only on
// the sizes and the number of threads. Each share has sums of its own, which are added in the
// shares' order. So the result has the same bits whichever thread took which share.
#pragma once

#include "lookahead.h"

#if defined(__SANITIZE_ADDRESS__)
#include <sanitizer/asan_interface.h>
#endif

struct Pool;  // threads.cpp

struct Job {
    void (*run)(const void* work, Int thread, Int share);
    const void* work;
};

// Returns when all the shares are done. The caller takes part, as thread 0.
void run_job(Pool* pool, Int threads, Int shares, Job job);

// An array for each thread, or for each share.
template <class T>
struct Arrays {
    uintptr_t first;
    Int stride;  // in bytes
    T* operator[](Int index) const { return (T*)(first + index * stride); }
};

// A share of fewer values than this costs more to hand over than it saves.
constexpr Int LEAST_VALUES = 4096;

// The threads that work on something together. Inside a share, the team is that share's thread
// alone, and `split` just calls its work. So one function can serve for both cases.
struct Team {
    Pool* pool;  // null inside a share
    Int size;
    Int thread = 0;                     // inside a share: whose scratch memory to use
    Int share = 0;                      // and which sums
    Arrays<Lookahead> lookaheads = {};  // one for each thread, if the team looks ahead
    Int shares_each = 8;  // at most, for each thread

    Lookahead& lookahead() const { return *lookaheads[thread]; }

    // With a few shares for each thread, one that is held up does not hold up the others.
    Int most_shares() const { return size == 1 ? 1 : size * clamp(32 / size, 1, shares_each); }

    // Calls work(team, begin, end) for that many even ranges, which together cover 0 … count.
    template <class Work>
    void split_into(Int shares, Int count, Work work) const {
        if (!pool) return work(*this, 0, count);
        auto one_share = [&](Int thread, Int share) {
            Team alone{nullptr, 1, thread, share, lookaheads};
            work(alone, count * share / shares, count * (share + 1) / shares);
        };
        auto run = [](const void* function, Int thread, Int share) {
            (*static_cast<const decltype(one_share)*>(function))(thread, share);
        };
        run_job(pool, size, shares, Job{run, &one_share});
    }

    // The same in as many shares as pay, for `count` things of `values` values each.
    template <class Work>
    void split(Int count, Int values, Work work) const {
        if (!pool) return work(*this, 0, count);
        Int shares = max(min(min(count, count * values / LEAST_VALUES), most_shares()), 1);
        split_into(shares > size ? shares - shares % size : shares, count, work);
    }
};

// Scratch memory, from which arrays are taken one after another.
struct Room {
    uintptr_t start;  // a multiple of 64
    Int size, taken;  // in bytes

    // The spare cache line after each array keeps arrays of a round size out of each other's
    // places in the cache.
    static Int bytes_for(Int bytes) { return round_up(bytes, 64) + 64; }

    uintptr_t take(Int bytes) {
        taken += bytes;
        return start + taken - bytes;
    }
};

// Python gives one to every kernel. No kernel allocates: it first takes what it needs from these
// rooms. If that was too much it does nothing, and Python calls again with more.
struct Call {
    Pool* pool;
    Int threads;
    Room common;
    // The first thread's. The others' follow it. Each thread's room stays in the same place from
    // kernel to kernel, as memory that another core has just used is slow to get.
    Room own;

    bool lacks_memory() const { return common.taken > common.size || own.taken > own.size; }

    template <class T>
    Arrays<T> take_each(Int copies, Int count) {
        const Int bytes = Room::bytes_for(count * sizeof(T));
        const bool is_own = copies == threads && threads > 1;
        const uintptr_t first = is_own ? own.take(bytes) : common.take(copies * bytes);
        const Int stride = is_own ? own.size : bytes;
#if defined(__SANITIZE_ADDRESS__)  // which then notices a kernel that runs past an array's end
        for (Int i = 0; i < copies && !lacks_memory(); i++) {
            ASAN_POISON_MEMORY_REGION((void*)(first + i * stride), bytes);
            ASAN_UNPOISON_MEMORY_REGION((void*)(first + i * stride), count * sizeof(T));
        }
#endif
        return Arrays<T>{first, stride};
    }

    template <class T>
    T* take(Int count) {
        return take_each<T>(1, count)[0];
    }

    Team team() const { return Team{pool, threads}; }

    Team team_that_looks_ahead() {
        Arrays<Lookahead> lookaheads = take_each<Lookahead>(threads, 1);
        for (Int thread = 0; thread < threads && !lacks_memory(); thread++)
            lookaheads[thread]->reset();
        return Team{pool, threads, 0, 0, lookaheads};
    }
};
