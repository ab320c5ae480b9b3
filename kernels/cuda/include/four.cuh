// Four neighbouring float32 values a thread: packs.cuh for weights and their gradients.
//
// Such a kernel runs as fast as it can keep loads in flight, and one 16-byte load asks for four
// times as much as a plain one. The end of an array, and a slice that starts between 16-byte
// boundaries, go a value at a time.
#pragma once
#include "common.cuh"

struct Four {
    float values[4];

    __device__ float& operator[](int j) { return values[j]; }
};

__device__ inline int first_of_four() { return 4 * thread_index(); }

__device__ inline bool fits_one_access(const float* array, int count) {
    return first_of_four() + 4 <= count && (unsigned long long)array % 16 == 0;
}

// This thread's values of an array of `count`. Those past the end are 0.
__device__ inline Four load_four(const float* array, int count) {
    int i = first_of_four();
    if (fits_one_access(array, count)) {
        float4 v = *(const float4*)(array + i);
        return {{v.x, v.y, v.z, v.w}};
    }
    Four four;
    for (int j = 0; j < 4; j++) four[j] = i + j < count ? array[i + j] : 0.0f;
    return four;
}

__device__ inline void store_four(float* array, int count, Four four) {
    int i = first_of_four();
    if (fits_one_access(array, count)) {
        *(float4*)(array + i) = make_float4(four[0], four[1], four[2], four[3]);
        return;
    }
    for (int j = 0; j < 4; j++)
        if (i + j < count) array[i + j] = four[j];
}
