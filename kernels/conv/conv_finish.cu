// The second pass of a split-K product, whose depth was split among blocks. It adds up their partials
// in a fixed order, so that every run rounds alike, which atomic additions would not.
#include "epilogue.cuh"

// sum = this thread's run of partials[first] + partials[first + step] + …, each of `size` values.
__device__ __forceinline__ void add_runs(
    float* sum, const float* partials, int count, int size, int splits, int first, int step) {
#pragma unroll
    for (int j = 0; j < RUN; j++) sum[j] = 0.0f;
    // The choice stands outside the loop, so that the loads of several partials can overlap.
    if (is_whole(partials, count) && size % 4 == 0) {
#pragma unroll 4
        for (int i = first; i < splits; i += step) {
            float run[RUN];
            load_four_floats(run, partials + i * size);
            load_four_floats(run + 4, partials + i * size + 4);
#pragma unroll
            for (int j = 0; j < RUN; j++) sum[j] += run[j];
        }
    } else {
#pragma unroll 1
        for (int i = first; i < splits; i += step)
#pragma unroll
            for (int j = 0; j < RUN; j++) sum[j] += j < count ? partials[i * size + j] : 0.0f;
    }
}

// partials (splits, rows, columns) → y (rows, columns) through the epilogue, and statistics
// (gridDim.y, 2, columns). A block takes 64 columns, 32 rows at a time.
// In float32, y may be `partials` itself.
extern "C" __global__ void finish(
    const float* partials, MAY_BE_NULL const float* b, real* y, MAY_BE_NULL float* statistics,
    int splits, int rows, int columns, bool relu) {
    constexpr int COLUMNS = 64, DOWN = BLOCK * RUN / COLUMNS;
    __shared__ __align__(16) float cells[2 * DOWN * Board<COLUMNS>::PITCH];
    Board<COLUMNS> board{cells};
    int left = blockIdx.x * COLUMNS, column = left + board.my_column();

    Epilogue epilogue(b, relu, statistics, column, columns);
    for (int row = blockIdx.y * DOWN + board.my_row(); row < rows; row += gridDim.y * DOWN) {
        int i = row * columns + column;
        float run[RUN];
        add_runs(run, partials + i, columns - column, rows * columns, splits, 0, 1);
        epilogue.finish(y + i, run);
    }
    if (statistics) epilogue.store_statistics<BLOCK>(board, blockIdx.y, left, columns);
}

// partials (splits, size) → total (size). A small result may have hundreds of partials, so the threads
// along y take turns at them, and then add up their sums pairwise. blockDim.y is a power of two.
__device__ __forceinline__ void add_up(
    const float* partials, float* total, int size, int splits, int block) {
    __shared__ float sums[RUN][BLOCK];
    int i = (block * blockDim.x + threadIdx.x) * RUN, me = threadIdx.y * blockDim.x + threadIdx.x;
    float run[RUN];
    add_runs(run, partials + i, size - i, size, splits, threadIdx.y, blockDim.y);
    for (unsigned half = blockDim.y / 2; half > 0; half /= 2) {
        if (half <= threadIdx.y && threadIdx.y < 2 * half)
            for (int j = 0; j < RUN; j++) sums[j][me] = run[j];
        __syncthreads();
        if (threadIdx.y < half)
            for (int j = 0; j < RUN; j++) run[j] += sums[j][me + half * blockDim.x];
    }
    if (threadIdx.y == 0) store_run(total + i, run, size - i);
}

// The first `dw_blocks` blocks add up dw, and the others db.
extern "C" __global__ void finish_gradients(
    const float* dw_partials, float* dw, int dw_size, MAY_BE_NULL const float* db_partials,
    MAY_BE_NULL float* db, int db_size, int splits, int dw_blocks) {
    int block = blockIdx.x;
    bool weights = block < dw_blocks;
    add_up(weights ? dw_partials : db_partials, weights ? dw : db, weights ? dw_size : db_size, splits,
           weights ? block : block - dw_blocks);
}

// Fewer parts of statistics: folded[i] = values[i] + values[i + size] + …, of `count` values.
extern "C" __global__ void fold(const float* values, float* folded, int count, int size) {
    int i = thread_index();
    if (i >= size) return;
    float sum = 0.0f;
    for (int j = i; j < count; j += size) sum += values[j];
    folded[i] = sum;
}
