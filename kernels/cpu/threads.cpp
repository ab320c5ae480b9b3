// The pool of threads. Python starts them, and puts them to sleep when `serve` returns
// (backends/cpu/runtime.py). Waking a sleeping thread takes longer than many a kernel, so between
// the kernels of a step they wait here, by looking again and again.
#include "threads.h"

#if defined(_WIN32)
extern "C" __declspec(dllimport) int SwitchToThread();
static void give_way() { SwitchToThread(); }
#else
extern "C" int sched_yield() noexcept;
static void give_way() { sched_yield(); }
#endif

// The shares from `first` up to `end` are still to be taken, by threads below `threads`. It is
// small enough for the processor to change in one step that no other thread can interrupt.
struct alignas(8) Offer {
    uint16_t first, end, threads, unused;
};

// Python provides its memory, as zeros.
struct Pool {
    Offer offer;
    Job job;
    alignas(64) Int unfinished;  // in another cache line, as other threads watch it
    alignas(64) bool is_busy;
};

namespace {

constexpr Int NO_SHARE = -1;
constexpr Int EAGER_LOOKS = 256;     // after these, a waiting thread lets others have its core
constexpr Int PATIENT_LOOKS = 8192;  // and after these, a few milliseconds, a helper goes to sleep

void wait_a_moment(Int looks) {
    if (looks < EAGER_LOOKS) {
        relax();
    } else {
        give_way();
    }
}

// The caller takes shares from the front, and the helpers from the back. So from one kernel to
// the next a thread tends to get the same images, which are in its cache.
Int take_share(Pool* pool, Int thread) {
    Offer seen;
    __atomic_load(&pool->offer, &seen, __ATOMIC_RELAXED);
    while (seen.first < seen.end && thread < seen.threads) {
        Offer rest = seen;
        Int share = thread == 0 ? rest.first++ : --rest.end;
        // This fails, and brings `seen` up to date, if another thread was quicker.
        if (__atomic_compare_exchange(&pool->offer, &seen, &rest, true, __ATOMIC_ACQUIRE,
                                      __ATOMIC_RELAXED)) {
            return share;
        }
    }
    return NO_SHARE;
}

// Says whether there was a share to do. The job cannot change while one of its shares is under way.
bool do_a_share(Pool* pool, Int thread) {
    Int share = take_share(pool, thread);
    if (share == NO_SHARE) return false;
    pool->job.run(pool->job.work, thread, share);
    __atomic_fetch_sub(&pool->unfinished, 1, __ATOMIC_RELEASE);
    return true;
}

}  // namespace

// It never depends on a helper to turn up. If they sleep, or another of the program's threads has
// the pool, the caller does every share itself.
void run_job(Pool* pool, Int threads, Int shares, Job job) {
    NoSubnormals mode;
    if (shares == 1 || threads == 1 || __atomic_test_and_set(&pool->is_busy, __ATOMIC_ACQUIRE)) {
        for (Int share = 0; share < shares; share++) job.run(job.work, 0, share);
        return;
    }
    pool->job = job;
    __atomic_store_n(&pool->unfinished, shares, __ATOMIC_RELAXED);
    Offer offer{0, uint16_t(shares), uint16_t(threads), 0};
    __atomic_store(&pool->offer, &offer, __ATOMIC_RELEASE);
    while (do_a_share(pool, 0)) continue;
    for (Int looks = 0; __atomic_load_n(&pool->unfinished, __ATOMIC_ACQUIRE) > 0; looks++) {
        wait_a_moment(looks);
    }
    __atomic_clear(&pool->is_busy, __ATOMIC_RELEASE);
}

// What helper number `thread`, counted from 1, does until there has been no work for a while.
EXPORT void serve(Pool* pool, Int thread) {
    NoSubnormals mode;
    for (Int looks = 0; looks < PATIENT_LOOKS; looks++) {
        if (do_a_share(pool, thread)) looks = 0;
        wait_a_moment(looks);
    }
}

EXPORT Int pool_bytes() { return sizeof(Pool); }

EXPORT Int vector_lanes() { return LANES; }
