// How many neighbouring channels of a pixel one thread takes. It moves them in one access.
#pragma once
#include "packs.cuh"

// Whether every pixel starts on a 16-byte boundary. If not, a thread takes a single channel.
#ifndef WIDE
#define WIDE 1
#endif

// A kernel that is short of registers can give its threads less than 16 bytes.
#ifndef WIDEST
#define WIDEST PACK
#endif

constexpr int WIDTH = WIDE ? WIDEST : 1;

using Values = Pack<WIDTH>;

__device__ __forceinline__ Values load(const real* memory) { return load_pack<WIDTH>(memory); }

// sum += factor · v
__device__ __forceinline__ void add_scaled(Values& sum, float factor, const Values& v) {
#pragma unroll
    for (int j = 0; j < WIDTH; j++) sum[j] += factor * v[j];
}
