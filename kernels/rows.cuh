// Work along the rows of a matrix, such as a sample's logits: one warp a row.
//
// The warp's 32 lanes take turns at the columns, and combine their results by swapping registers,
// with no shared memory and no barrier. Every lane ends up with the answer.
#pragma once
#include "common.cuh"

constexpr unsigned ALL_LANES = 0xFFFFFFFFu;

__device__ inline int my_row() { return blockIdx.x * (BLOCK / WARP) + threadIdx.x / WARP; }
__device__ inline int lane() { return threadIdx.x % WARP; }

__device__ inline float sum_across_warp(float value) {
    for (int distance = WARP / 2; distance > 0; distance /= 2)
        value += __shfl_xor_sync(ALL_LANES, value, distance);
    return value;
}

// The index of the first largest of a row's values.
__device__ inline int first_largest(const float* row, int count) {
    int best = 0;
    for (int k = lane(); k < count; k += WARP)
        if (beats(row[k], row[best])) best = k;
    for (int distance = WARP / 2; distance > 0; distance /= 2) {
        int other = __shfl_xor_sync(ALL_LANES, best, distance);
        int early = min(best, other), late = max(best, other);
        best = beats(row[late], row[early]) ? late : early;
    }
    return best;
}

// Σₖ exp(rowₖ − largest): the denominator of softmax, shifted so that no term overflows.
__device__ inline float sum_of_exponentials(const float* row, int count, float largest) {
    float sum = 0.0f;
    for (int k = lane(); k < count; k += WARP) sum += expf(row[k] - largest);
    return sum_across_warp(sum);
}
