// How a kernel that keeps something for each channel shares out a matrix (pixels, channels).
//
// A block takes a slice of 32 channels. Each of its threads keeps to a few neighbouring channels,
// which it loads in one access, and walks down the rows (columns.cuh). So it works out those
// channels' constants once, and sums over its rows in registers.
//
// Where each sample is a matrix of its own, blockIdx.z says which. Otherwise that is 0.
#pragma once
#include "columns.cuh"
#include "width.cuh"

// Most pools (winners.cuh) have no padding, and their windows lie apart. With this switch there may
// be padding, and a cell may lie in two windows along each axis, as with 3×3 windows at stride 2.
#ifndef OVERLAPPING
#define OVERLAPPING 0
#endif

constexpr int SLICE = 32;              // a block's channels, as in gpu.py
constexpr int ACROSS = SLICE / WIDTH;  // blockDim.x
constexpr int DOWN = BLOCK / ACROSS;   // blockDim.y

__device__ inline int my_channel() { return my_column() * WIDTH; }

// Calls visit(row) for each of this thread's rows. Four calls in a row with no branch between them
// let the compiler start all their loads before it waits for the first.
template <class Visit>
__device__ __forceinline__ void for_my_rows(int rows, Visit visit) {
    constexpr int CALLS = OVERLAPPING ? 1 : 4;  // overlapping windows make four loads as it is
    int row = first_row(), step = row_step();
    for (; row + (CALLS - 1) * step < rows; row += CALLS * step) {
#pragma unroll
        for (int i = 0; i < CALLS; i++) visit(row + i * step);
    }
#pragma unroll 1
    for (; row < rows; row += step) visit(row);
}

// Where this thread's channels are in the first row of its matrix.
__device__ inline int my_start(int rows, int channels) {
    return blockIdx.z * rows * channels + my_channel();
}

// Calls visit(i) with the index of this thread's channels in each of its rows.
template <class Visit>
__device__ __forceinline__ void for_my_places(int rows, int channels, Visit visit) {
    int start = my_start(rows, channels);
    for_my_rows(rows, [&](int row) { visit(start + row * channels); });
}

// A normalisation always sums two things over a channel's pixels.
struct Sums {
    Values first, second;
};

// Adds a pixel to Σ d and Σ d², from which the mean and the variance follow. d = x − origin, and
// with the channel's first value as the origin it stays small even if the mean dwarfs the spread.
__device__ __forceinline__ void add_distances(Sums& sums, const Values& x, const Values& origin) {
#pragma unroll
    for (int j = 0; j < WIDTH; j++) {
        float d = x[j] - origin[j];
        sums.first[j] += d;
        sums.second[j] += d * d;
    }
}

// This thread's share of those sums.
__device__ __forceinline__ Sums sum_distances(const real* x, int rows, int channels) {
    Sums sums{};
    if (my_channel() >= channels) return sums;
    Values origin = load(x + my_start(rows, channels));
    for_my_places(rows, channels, [&](int i) { add_distances(sums, load(x + i), origin); });
    return sums;
}

// Σ over the rows of term(row, which of the two sums, channel in the slice), for this thread's
// channels. Every thread of the block must call it, and only once.
template <class Term>
__device__ __forceinline__ Sums sum_for_slice(int rows, Term term) {
    constexpr int GROUPS = BLOCK / (2 * SLICE);  // of threads, which take turns at the rows
    __shared__ float shares[GROUPS][2][SLICE];
    int me = threadIdx.y * ACROSS + threadIdx.x;
    int group = me / (2 * SLICE), which = me / SLICE % 2, channel = me % SLICE;
    float share = 0.0f;
#pragma unroll 8
    for (int row = group; row < rows; row += GROUPS) share += term(row, which, channel);
    shares[group][which][channel] = share;
    __syncthreads();

    Sums sums{};
#pragma unroll
    for (int j = 0; j < WIDTH; j++) {
        for (int g = 0; g < GROUPS; g++) {
            sums.first[j] += shares[g][0][threadIdx.x * WIDTH + j];
            sums.second[j] += shares[g][1][threadIdx.x * WIDTH + j];
        }
    }
    return sums;
}

// The sums of all the block's threads that have the same channels.
__device__ __forceinline__ Sums sum_over_block(Sums mine) {
    __shared__ float all[DOWN][2 * SLICE + 1];  // with the + 1, a warp writes to 32 different banks
#pragma unroll
    for (int j = 0; j < WIDTH; j++) {
        all[threadIdx.y][threadIdx.x * WIDTH + j] = mine.first[j];
        all[threadIdx.y][SLICE + threadIdx.x * WIDTH + j] = mine.second[j];
    }
    __syncthreads();
    return sum_for_slice(
        DOWN, [](int row, int which, int channel) { return all[row][which * SLICE + channel]; });
}

// Writes that as the block's row of partial (gridDim.z, gridDim.y, 2, channels).
__device__ __forceinline__ void write_partial(Sums mine, float* partial, int channels) {
    Sums sums = sum_over_block(mine);
    int c = my_channel(), part = blockIdx.z * gridDim.y + blockIdx.y;
    if (c >= channels || threadIdx.y > 0) return;
#pragma unroll
    for (int j = 0; j < WIDTH; j++) {
        partial[2 * part * channels + c + j] = sums.first[j];
        partial[(2 * part + 1) * channels + c + j] = sums.second[j];
    }
}

// The totals of partial (parts, 2, channels). Each block adds up its slice for itself, in the same
// order, which saves a launch. A slice is narrow so that this is little work.
__device__ __forceinline__ Sums read_partial(const float* partial, int parts, int channels) {
    return sum_for_slice(parts, [=](int part, int which, int channel) {
        int c = min((int)blockIdx.x * SLICE + channel, channels - 1);  // a slice may be short
        return partial[(2 * part + which) * channels + c];
    });
}

// One thread for each channel writes finished sums to those of the two arrays that are not null.
__device__ __forceinline__ void store_sums(
    const Sums& sums, float* first, float* second, int channels) {
    int c = my_channel();
    if (c >= channels || first_row() > 0) return;
#pragma unroll
    for (int j = 0; j < WIDTH; j++) {
        if (first) first[c + j] = sums.first[j];
        if (second) second[c + j] = sums.second[j];
    }
}
