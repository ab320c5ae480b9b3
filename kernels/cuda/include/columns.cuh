// Work down the columns of a matrix, such as sums over all pixels for each channel.
//
// Along x, threads take neighbouring columns, so that a warp reads neighbouring addresses. Along
// y, threads and blocks take turns at the rows. A long sum has two stages: each row of blocks
// writes a partial sum, and a second launch adds those up. Atomic additions would save that
// launch, but they land in a different order on each run, and so round differently.
#pragma once
#include "common.cuh"

__device__ inline int my_column() { return thread_index(); }
__device__ inline int first_row() { return blockIdx.y * blockDim.y + threadIdx.y; }
__device__ inline int row_step() { return gridDim.y * blockDim.y; }

// The sum of `value` over the block's threads that share a column, added pairwise.
// Every thread of the block must call it. blockDim.y is a power of two.
__device__ inline double sum_down_block(double value) {
    __shared__ double sums[BLOCK];
    int me = threadIdx.y * blockDim.x + threadIdx.x;
    sums[me] = value;
    __syncthreads();
    for (unsigned half = blockDim.y / 2; half > 0; half /= 2) {
        if (threadIdx.y < half) sums[me] += sums[me + half * blockDim.x];
        __syncthreads();
    }
    double total = sums[threadIdx.x];
    __syncthreads();  // the next call may overwrite `sums` only once all have read it
    return total;
}

// The sum of a column of x (rows, columns) over the rows that fall to this block.
template <class Number>
__device__ inline double sum_column(const Number* x, int rows, int columns, int column) {
    Number sum = 0;
    if (column < columns) {
#pragma unroll 4
        for (int row = first_row(); row < rows; row += row_step()) sum += x[row * columns + column];
    }
    return sum_down_block(sum);
}
