// What the parts of the runtime tell each other: who is running, and what has happened before.
#pragma once
#include <cstdint>
#include <string>

#pragma GCC visibility push(default)
#include "calls.h"
#pragma GCC visibility pop

#define EXPORT __attribute__((visibility("default")))

namespace emulator {

constexpr int MAX_THREADS = 1024;

// An odd number of cache lines, so that the tops of the stacks do not crowd one cache set.
constexpr size_t STACK_SIZE = 128 * 1024 + 5 * 64;

// When something happened, and which thread of the block did it: time · MAX_THREADS + thread.
// Time moves on at each launch, block and barrier, so a larger stamp is never an earlier one.
using Stamp = uint64_t;

struct Moment {
    Stamp stamp;       // of the running thread
    Stamp settled;     // every access before this is sure to have come before the launch
    Stamp launch;      // when the launch began
    Stamp block;       // when the block began
    Stamp barrier;     // when the block last passed __syncthreads, or began
    const Stamp* met;  // for each lane, when the running thread last met it at a __syncwarp
    uintptr_t stack;   // the running thread's own memory
};
extern Moment now;

inline unsigned thread_of(Stamp stamp) { return stamp % MAX_THREADS; }

// "block (1, 0, 0), thread (5, 0, 0)", for a stamp of this launch.
std::string who(Stamp stamp);

__attribute__((format(printf, 1, 2))) std::string text(const char* format, ...);

// Abandons the launch. `code` is an address in the kernel, from which device.py finds the line.
[[noreturn]] void fault(const std::string& cause, const void* code);

// warp_wide for an instruction that needs all 32 lanes.
void whole_warp(WarpInstruction instruction, void* operands, const void* code);

// memory.cc. A chunk is 16 aligned bytes, which must be in shared memory, or else in global.
void check_chunk(const void* chunk, bool shared, bool writing, const void* code);
void set_in_flight(const void* chunk, bool in_flight);
Stamp earliest_rival(Stamp otherwise);

// loads.cc. Drops the running thread's asynchronous copies, and says whether there were any.
bool forget_copies();

// banks.cc
extern bool counting_conflicts;
void note_shared_access(uintptr_t address, size_t size, bool writing, const void* code);
void count_conflicts(int threads);  // among the accesses noted since the last call

}  // namespace emulator
