// One product on a tensor core, in whichever 16-bit format `real` is. ptx.cuh has the layouts.
#pragma once
#include "real.cuh"

constexpr unsigned ONES = REAL == REAL_BF16 ? 0x3F803F80 : 0x3C003C00;  // a pair of 1.0

// sums (16×8) += a (16×16) · b (8×16)ᵀ
__device__ __forceinline__ void mma(
    float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    if constexpr (REAL == REAL_BF16) {
        mma_bf16(sums, a[0], a[1], a[2], a[3], b0, b1);
    } else if constexpr (__CUDA_ARCH__ >= 800) {
        mma_fp16(sums, a[0], a[1], a[2], a[3], b0, b1);
    } else {
        mma_fp16_depth_8(sums, a[0], a[1], b0);
        mma_fp16_depth_8(sums, a[2], a[3], b1);
    }
}
