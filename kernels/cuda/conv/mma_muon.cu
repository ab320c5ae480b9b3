// The two products of muon.cu on tensor cores (mma.cuh). blockIdx.y is the matrix.
#include "matrices.cuh"
#include "mma.cuh"
#include "patches.cuh"

// Two rules of a convolution fit any matrix: one reads it by rows, and the other by columns.
using ByRow = Filters;
using ByColumn = GradientsByChannel;

// result = keep · old + take · the tile's sums. With keep = 0, `old` is not read.
__device__ __forceinline__ void store_blend(
    real* result, const real* old, const Tile& tile, float keep, float take) {
    for_each_run(tile, [&](int row, int column, float* run) {
        float kept[RUN] = {};
        if (keep != 0.0f) load_eight(kept, old + row * tile.columns + column);
#pragma unroll
        for (int j = 0; j < RUN; j++) run[j] = take * run[j] + keep * kept[j];
        store_eight(result + row * tile.columns + column, run);
    });
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) times_transpose(
    const real* all, real* result, const Matrix* table, bool is_square, float keep, float take) {
    Matrix m = table[blockIdx.y];
    const real* a = all + (is_square ? m.square_start : m.x_start);
    int depth = is_square ? m.height : m.width.value;
    Tile tile(m.height, m.height);
    if (tile.top >= tile.rows) return;  // the grid is that of the largest matrix
    multiply(ByRow{a, depth}, ByRow{a, depth}, tile, depth);
    store_blend(result + m.square_start, a, tile, keep, take);
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) times_x(
    const real* squares, const real* all_x, real* result, const Matrix* table, float keep) {
    Matrix m = table[blockIdx.y];
    const real* x = all_x + m.x_start;
    Tile tile(m.height, m.width);
    if (tile.top >= tile.rows) return;
    multiply(ByRow{squares + m.square_start, m.height}, ByColumn{x, m.width}, tile, m.height);
    store_blend(result + m.x_start, x, tile, keep, 1.0f);
}
