// The second pass of a split-K product, whose depth was split among blocks. It adds up their
// partials in a fixed order, so that every run rounds alike, which atomic additions would not.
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
    const float* partials, MAY_BE_NULL const float* scale, MAY_BE_NULL const float* b,
    MAY_BE_NULL const real* shortcut, bool relu, real* y, MAY_BE_NULL float* statistics,
    int splits, int rows, int columns) {
    constexpr int COLUMNS = 64, DOWN = BLOCK * RUN / COLUMNS;
    __shared__ __align__(16) float cells[2 * DOWN * COLUMNS];
    Board<COLUMNS> board{cells};
    int left = blockIdx.x * COLUMNS, column = left + board.my_column();

    Epilogue epilogue(scale, b, shortcut, relu, statistics, column, columns);
    for (int row = blockIdx.y * DOWN + board.my_row(); row < rows; row += gridDim.y * DOWN) {
        int i = row * columns + column;
        float run[RUN];
        add_runs(run, partials + i, columns - column, rows * columns, splits, 0, 1);
        epilogue.finish(y, i, run);
    }
    if (statistics) epilogue.store_statistics<BLOCK>(board, blockIdx.y, left, columns);
}

// A total of `size` values, from partials (splits, size). It takes that many `blocks`. A small
// total may have hundreds of partials, so `teams` of a block's threads take turns at them: a power
// of two.
struct Total {
    int size, splits, teams, blocks;
};

// Calls store(i, run) with each run of the total that falls to this block.
template <class Store>
__device__ __forceinline__ void add_up(
    const float* partials, Total total, int block, float (&sums)[RUN][BLOCK], Store store) {
    int across = BLOCK / total.teams, me = threadIdx.x, team = me / across;
    int i = (block * across + me % across) * RUN;
    float run[RUN];
    add_runs(run, partials + i, total.size - i, total.size, total.splits, team, total.teams);
    for (int half = total.teams / 2; half > 0; half /= 2) {  // the teams' sums, pairwise
        if (half <= team && team < 2 * half)
            for (int j = 0; j < RUN; j++) sums[j][me] = run[j];
        __syncthreads();
        if (team < half)
            for (int j = 0; j < RUN; j++) run[j] += sums[j][me + half * across];
    }
    if (team == 0) store(i, run);
}

// Finishes all the split gradients of a layer in one launch. One that is not split has no blocks.
// dx also gets `plus` added. In float32, it may be its own only partial.
extern "C" __global__ void finish_gradients(
    MAY_BE_NULL const float* dw_partials, MAY_BE_NULL float* dw, Total of_dw,
    MAY_BE_NULL const float* db_partials, MAY_BE_NULL float* db, Total of_db,
    MAY_BE_NULL const float* dx_partials, MAY_BE_NULL real* dx, Total of_dx,
    MAY_BE_NULL const real* plus) {
    __shared__ float sums[RUN][BLOCK];
    int block = blockIdx.x;
    if (block < of_dx.blocks) {
        return add_up(dx_partials, of_dx, block, sums, [&](int i, float* run) {
            add_run(run, plus, i, of_dx.size - i);
            store_rounded_run(dx + i, run, of_dx.size - i);
        });
    }
    block -= of_dx.blocks;
    bool is_dw = block < of_dw.blocks;
    Total total = is_dw ? of_dw : of_db;
    add_up(is_dw ? dw_partials : db_partials, total, is_dw ? block : block - of_dw.blocks, sums,
           [&](int i, float* run) { store_run((is_dw ? dw : db) + i, run, total.size - i); });
}

// Fewer parts of statistics: folded[i] = values[i] + values[i + size] + …, of `count` values.
extern "C" __global__ void fold(const float* values, float* folded, int count, int size) {
    int i = thread_index();
    if (i >= size) return;
    float sum = 0.0f;
#pragma unroll 8
    for (int j = i; j < count; j += size) sum += values[j];
    folded[i] = sum;
}
