// Neighbouring activations that one thread loads, works on and stores together.
//
// A kernel that only streams through memory runs as fast as it can keep loads in flight, and a
// load asks for at most 16 bytes: four float32 values, or eight of 16 bits.
#pragma once
#include "common.cuh"
#include "real.cuh"

constexpr int PACK = 16 / sizeof(real);

// In registers the values are float32, whatever they are in memory.
template <int size>
struct Pack {
    float values[size];

    __device__ float& operator[](int j) { return values[j]; }
    __device__ float operator[](int j) const { return values[j]; }
};

__device__ __forceinline__ Pack<4> widen(FourReals reals) {
    float4 v = to_float4(reals);
    return {{v.x, v.y, v.z, v.w}};
}

__device__ __forceinline__ FourReals narrow(const Pack<4>& pack) {
    return to_four_reals(make_float4(pack[0], pack[1], pack[2], pack[3]));
}

// `size` is 1, 4 or PACK, at an address that is a multiple of the pack's bytes.
template <int size>
__device__ __forceinline__ Pack<size> load_pack(const real* memory) {
    Pack<size> pack;
    if constexpr (size == 1) {
        pack[0] = to_float(*memory);
    } else if constexpr (size == 4) {
        pack = widen(*(const FourReals*)memory);
    } else {
        load_eight(pack.values, memory);
    }
    return pack;
}

// The same for parameters, which are float32 in every precision.
template <int size>
__device__ __forceinline__ Pack<size> load_floats(const float* memory) {
    Pack<size> pack;
    if constexpr (size == 1) {
        pack[0] = *memory;
    } else {
#pragma unroll
        for (int j = 0; j < size; j += 4) load_four_floats(pack.values + j, memory + j);
    }
    return pack;
}

template <int size>
__device__ __forceinline__ void store_pack(real* memory, const Pack<size>& pack) {
    if constexpr (size == 1)
        *memory = to_real(pack[0]);
    else if constexpr (size == 4)
        *(FourReals*)memory = narrow(pack);
    else
        store_eight(memory, pack.values);
}

// ---- A thread for each pack of an array of `count` values ----
//
// The end of an array, and a slice that starts between 16-byte boundaries, go a value at a time.

__device__ inline int first_of_mine() { return PACK * thread_index(); }

__device__ inline bool mine_is_whole(const real* array, int count) {
    return first_of_mine() + PACK <= count && (unsigned long long)array % 16 == 0;
}

// Values past the end are 0.
__device__ __forceinline__ Pack<PACK> load_mine(const real* array, int count) {
    int i = first_of_mine();
    if (mine_is_whole(array, count)) return load_pack<PACK>(array + i);
    Pack<PACK> pack;
#pragma unroll
    for (int j = 0; j < PACK; j++) pack[j] = i + j < count ? to_float(array[i + j]) : 0.0f;
    return pack;
}

__device__ __forceinline__ void store_mine(real* array, int count, const Pack<PACK>& pack) {
    int i = first_of_mine();
    if (mine_is_whole(array, count)) return store_pack(array + i, pack);
#pragma unroll
    for (int j = 0; j < PACK; j++)
        if (i + j < count) array[i + j] = to_real(pack[j]);
}
