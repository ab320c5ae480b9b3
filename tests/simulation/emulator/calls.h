// What compiled kernels and the emulator's runtime know of each other.
#pragma once

struct uint3 {
    unsigned x, y, z;
};

namespace emulator {

constexpr int WARP = 32;

// Waits for the whole block. `line` tells one barrier from another.
void block_barrier(int line);

// Waits for the lanes in `mask`, and orders their memory accesses.
void warp_barrier(unsigned mask);

// Carries out an instruction for a whole warp at once. lanes[i] points to the operands that
// lane i brought, or is null if that lane takes no part.
using WarpInstruction = void (*)(void* const* lanes);

// Waits until the lanes in `mask` have all brought their operands and `instruction` has run.
void warp_wide(unsigned mask, WarpInstruction instruction, void* operands);

// The bits that lane `source` gave.
unsigned long long shuffle(unsigned mask, unsigned long long bits, int source);

// This thread's place in its warp.
int lane();

// What ptx.h is made of.
char* dynamic_shared();
enum Shape { BF16_DEPTH_16, FP16_DEPTH_16, FP16_DEPTH_8 };
void mma(Shape shape, float* sums, unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0,
         unsigned b1);
void load_matrices(unsigned* pairs, const void* row, bool transposed);
void copy_async(void* shared, const void* global, bool exists);
void commit_copies();
void wait_for_copies(int spared);

// A kernel as device.py sees it.
struct Kernel {
    void (*run)(void* const* arguments);
    int max_threads;
    int count;       // of parameters
    int sizes[64];   // in bytes
    char kinds[64];  // 'p'ointer, 'f'loat, 'i'nteger, or 's'truct
};

}  // namespace emulator
