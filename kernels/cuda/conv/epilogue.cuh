// What happens to the sums of a matrix product on their way to memory:
//
//     y = ReLU(scale · sum + b + shortcut), rounded once,  and Σ y and Σ y² for batch normalisation
//
// Any part may be absent. Done here, they need no pass over memory of their own. A scale comes from
// a batch norm that uses its running statistics (fused_fold.cu).
//
// A thread handles "runs": the same 8 neighbouring columns in several rows.
#pragma once
#include "common.cuh"
#include "real.cuh"

constexpr int RUN = 8;

// Whether a run can go in 16-byte accesses. `count` columns are left before the matrix's edge.
__device__ __forceinline__ bool is_whole(const void* run, int count) {
    return count >= RUN && (unsigned long long)run % 16 == 0;
}

// Past the edge, the values are 0.
__device__ __forceinline__ void load_run(float* values, const float* memory, int count) {
    if (is_whole(memory, count)) {
        load_four_floats(values, memory);
        load_four_floats(values + 4, memory + 4);
    } else {
#pragma unroll
        for (int j = 0; j < RUN; j++) values[j] = j < count ? memory[j] : 0.0f;
    }
}

__device__ __forceinline__ void store_run(float* memory, const float* values, int count) {
    if (is_whole(memory, count)) {
        store_four_floats(memory, values);
        store_four_floats(memory + 4, values + 4);
    } else {
#pragma unroll
        for (int j = 0; j < RUN; j++)
            if (j < count) memory[j] = values[j];
    }
}

__device__ __forceinline__ void store_rounded_run(real* memory, const float* values, int count) {
    if (is_whole(memory, count)) {
        store_eight(memory, values);
    } else {
#pragma unroll
        for (int j = 0; j < RUN; j++)
            if (j < count) memory[j] = to_real(values[j]);
    }
}

// Each column's factor, which is 1 if there is no `scale`.
__device__ __forceinline__ void load_scales(
    float* values, const float* scale, int column, int count) {
#pragma unroll
    for (int j = 0; j < RUN; j++) values[j] = 1.0f;
    if (scale) load_run(values, scale + column, count);
}

// run += that of `memory`, unless it is null.
__device__ __forceinline__ void add_run(float* run, const real* memory, int offset, int count) {
    if (!memory) return;
    float other[RUN];
    if (is_whole(memory + offset, count)) {
        load_eight(other, memory + offset);
    } else {
#pragma unroll
        for (int j = 0; j < RUN; j++) other[j] = j < count ? to_float(memory[offset + j]) : 0.0f;
    }
#pragma unroll
    for (int j = 0; j < RUN; j++) run[j] += other[j];
}

// Rows of floats in shared memory, through which a block's threads hand sums to each other.
// Against bank conflicts, four rows in a row each keep their runs in another order, and in every
// second 32 columns the halves of a run change places.
template <int COLUMNS>
struct Board {
    static constexpr int RUNS = COLUMNS / RUN;  // in a row
    float* cells;

    // Neighbouring threads take neighbouring runs, so that they write neighbouring addresses.
    __device__ static int my_row() { return threadIdx.x / RUNS; }
    __device__ static int my_column() { return threadIdx.x % RUNS * RUN; }

    __device__ __forceinline__ float* at(int row, int column) const {
        return cells + row * COLUMNS + (column ^ (column >> 3 & 4) ^ (row & 3) * RUN);
    }

    __device__ __forceinline__ void get(float* run, int row) const {
        load_four_floats(run, at(row, my_column()));
        load_four_floats(run + 4, at(row, my_column() + 4));
    }

    __device__ __forceinline__ void set(int row, const float* run) const {
        store_four_floats(at(row, my_column()), run);
        store_four_floats(at(row, my_column() + 4), run + 4);
    }
};

struct Epilogue {
    int count;  // columns from this thread's first to the matrix's edge
    const real* shortcut;  // of y's shape, or null
    bool relu;
    float* statistics;  // (parts, 2, columns), or null
    float scales[RUN], bias[RUN] = {}, sums[RUN] = {}, squares[RUN] = {};

    __device__ __forceinline__ Epilogue(
        const float* scale, const float* b, const real* shortcut, bool relu, float* statistics,
        int column, int columns)
        : count(columns - column), shortcut(shortcut), relu(relu), statistics(statistics) {
        load_scales(scales, scale, column, count);
        if (b) load_run(bias, b + column, count);
    }

    __device__ __forceinline__ void scale_and_shift(float* run) const {
#pragma unroll
        for (int j = 0; j < RUN; j++) run[j] = fmaf(scales[j], run[j], bias[j]);
    }

    __device__ __forceinline__ void activate(float* run) const {
#pragma unroll
        for (int j = 0; j < RUN; j++)
            if (relu && run[j] < 0.0f) run[j] = 0.0f;  // not max(), which would lose a NaN
    }

    // The run goes to y[i].
    __device__ __forceinline__ void finish(real* y, int i, float* run) {
        scale_and_shift(run);
        add_run(run, shortcut, i, count);
        activate(run);
        store_rounded_run(y + i, run, count);
        if (!statistics) return;
#pragma unroll
        for (int j = 0; j < RUN; j++) {
            float stored = rounded(run[j]);  // the y that will be normalised
            sums[j] += stored;
            squares[j] += stored * stored;
        }
    }

    // Adds up the statistics of the block's threads, whose first column is `left`, as one part.
    template <int BLOCK_THREADS, int COLUMNS>
    __device__ __forceinline__ void store_statistics(
        Board<COLUMNS> board, int part, int left, int columns) const {
        constexpr int DOWN = BLOCK_THREADS / Board<COLUMNS>::RUNS;
        __syncthreads();  // others may still be reading the board
        board.set(board.my_row(), sums);
        board.set(DOWN + board.my_row(), squares);
        __syncthreads();
        for (unsigned i = threadIdx.x; i < 2 * COLUMNS; i += BLOCK_THREADS) {
            int which = i / COLUMNS, column = i % COLUMNS;
            float total = 0.0f;
            for (int row = 0; row < DOWN; row++) total += *board.at(which * DOWN + row, column);
            if (left + column < columns)
                statistics[(2 * part + which) * columns + left + column] = total;
        }
    }
};
