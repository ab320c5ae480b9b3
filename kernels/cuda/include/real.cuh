// `real` is the type in which activations and their gradients are stored. Arithmetic is always in
// float32; 16 bits halve the traffic to memory, and are what tensor cores multiply.
//
//            sign  exponent  fraction
//     fp32    1       8         23
//     bf16    1       8          7     the upper half of a float32: the same range, less precision
//     fp16    1       5         10     more precise than bf16, but it overflows past 65504
//
// precision.py defines REAL when it compiles a kernel.
#pragma once
#include "ptx.cuh"

#define REAL_FP32 0
#define REAL_BF16 1
#define REAL_FP16 2
#ifndef REAL
#define REAL REAL_FP32
#endif

// From or to an address that is a multiple of 16.
__device__ __forceinline__ void load_four_floats(float* values, const float* memory) {
    float4 v = *(const float4*)memory;
    values[0] = v.x, values[1] = v.y, values[2] = v.z, values[3] = v.w;
}

__device__ __forceinline__ void store_four_floats(float* memory, const float* values) {
    *(float4*)memory = make_float4(values[0], values[1], values[2], values[3]);
}

#if REAL == REAL_FP32

using real = float;

__device__ __forceinline__ float to_float(real x) { return x; }
__device__ __forceinline__ real to_real(float x) { return x; }

// Four neighbours as they lie in memory, which one access moves.
using FourReals = float4;

__device__ __forceinline__ float4 to_float4(FourReals v) { return v; }
__device__ __forceinline__ FourReals to_four_reals(float4 v) { return v; }

// Eight neighbours, from or to an address that is a multiple of 16.
__device__ __forceinline__ void load_eight(float* values, const real* memory) {
    float4 a = ((const float4*)memory)[0], b = ((const float4*)memory)[1];
    values[0] = a.x, values[1] = a.y, values[2] = a.z, values[3] = a.w;
    values[4] = b.x, values[5] = b.y, values[6] = b.z, values[7] = b.w;
}

__device__ __forceinline__ void store_eight(real* memory, const float* values) {
    ((float4*)memory)[0] = make_float4(values[0], values[1], values[2], values[3]);
    ((float4*)memory)[1] = make_float4(values[4], values[5], values[6], values[7]);
}

#else

// A struct, so that the compiler refuses arithmetic on the bits.
struct real {
    unsigned short bits;
};

// Two reals in 32 bits, the first in the low half.
__device__ __forceinline__ unsigned pack_pair(float first, float second) {
    if constexpr (REAL == REAL_BF16)
        return pack_bf16(first, second);
    else
        return pack_fp16(first, second);
}

__device__ __forceinline__ float2 unpack_pair(unsigned pair) {
    if constexpr (REAL == REAL_BF16)
        return make_float2(__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000u));
    else
        return make_float2(widen_fp16(pair & 0xFFFFu), widen_fp16(pair >> 16));
}

__device__ __forceinline__ float to_float(real x) { return unpack_pair(x.bits).x; }
__device__ __forceinline__ real to_real(float x) { return {(unsigned short)pack_pair(x, 0.0f)}; }

// Four neighbours as they lie in memory, which one access moves.
using FourReals = uint2;

__device__ __forceinline__ float4 to_float4(FourReals pairs) {
    float2 a = unpack_pair(pairs.x), b = unpack_pair(pairs.y);
    return make_float4(a.x, a.y, b.x, b.y);
}

__device__ __forceinline__ FourReals to_four_reals(float4 v) {
    return make_uint2(pack_pair(v.x, v.y), pack_pair(v.z, v.w));
}

// Eight neighbours, from or to an address that is a multiple of 16.
__device__ __forceinline__ void load_eight(float* values, const real* memory) {
    uint4 pairs = *(const uint4*)memory;
    float2 a = unpack_pair(pairs.x), b = unpack_pair(pairs.y);
    float2 c = unpack_pair(pairs.z), d = unpack_pair(pairs.w);
    values[0] = a.x, values[1] = a.y, values[2] = b.x, values[3] = b.y;
    values[4] = c.x, values[5] = c.y, values[6] = d.x, values[7] = d.y;
}

__device__ __forceinline__ void store_eight(real* memory, const float* values) {
    *(uint4*)memory = make_uint4(pack_pair(values[0], values[1]), pack_pair(values[2], values[3]),
                                 pack_pair(values[4], values[5]), pack_pair(values[6], values[7]));
}

// `rounded` for eight values. Converting two at a time halves the work.
__device__ __forceinline__ void round_eight(float* values) {
#pragma unroll
    for (int j = 0; j < 8; j += 2) {
        float2 pair = unpack_pair(pack_pair(values[j], values[j + 1]));
        values[j] = pair.x, values[j + 1] = pair.y;
    }
}

#endif

// What x would be after being stored and loaded again.
__device__ __forceinline__ float rounded(float x) { return to_float(to_real(x)); }
