// Convolution on tensor cores (mma.cuh), with its epilogue (epilogue.cuh):
//
//     sum[(n, p, q), k] = Σ over (r, s, c) of patches[(n, p, q), (r, s, c)] · w[k, (r, s, c)]
#include "mma.cuh"
#include "patches.cuh"
#include "skipping.cuh"

__device__ __forceinline__ void multiply_one_window(
    const real* x, const real* w, const Window& g, const Tile& tile) {
    int top = (int)blockIdx.y / g.Q - g.top, left = (int)blockIdx.y % g.Q - g.left;
    Box taps({-top, g.H - top, g.R}, {-left, g.W - left, g.S}, g.C);
    View<true> patches{x, taps, (top * g.W + left) * g.C, {g.H * g.W * g.C, g.W * g.C, g.C, 1}};
    View<true> filters{w, taps, 0, {g.R * g.S * g.C, g.S * g.C, g.C, 1}};
    multiply(patches, filters, tile, taps.depth());
}

// Epilogue::finish for all of this thread's runs, if they are whole and there are no statistics.
// One run at a time, a thread would wait for each load of the shortcut before it starts the next.
__device__ __forceinline__ void finish_with_shortcut(
    const Epilogue& epilogue, real* y, const Tile& tile) {
    constexpr int AT_ONCE = 4, DOWN = THREADS / TileBoard::RUNS;
    static_assert(TILE_ROWS % (AT_ONCE * DOWN) == 0, "every row that is read is on the board");
    int column = tile.left + TileBoard::my_column();
    int rows = column < tile.columns ? min(TILE_ROWS, tile.rows - tile.top) : 0;
#pragma unroll 1
    for (int first = TileBoard::my_row(); first < rows; first += AT_ONCE * DOWN) {
        float others[AT_ONCE][RUN];
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            int row = min(first + i * DOWN, rows - 1);  // past the end, the last comes again
            load_eight(others[i], epilogue.shortcut + tile.offset(tile.top + row, column));
        }
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            int row = first + i * DOWN;
            float run[RUN];
            tile_board().get(run, row);
            epilogue.scale_and_shift(run);
#pragma unroll
            for (int j = 0; j < RUN; j++) run[j] += others[i][j];
            epilogue.activate(run);
            if (row < rows) store_eight(y + tile.offset(tile.top + row, column), run);
        }
    }
}

// A split product writes only `partials`. `statistics` has a part for each row of tiles.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) mma_forward(
    const real* x, const real* w, MAY_BE_NULL const float* scale, MAY_BE_NULL const float* b,
    MAY_BE_NULL const real* shortcut, bool relu, real* y, MAY_BE_NULL float* statistics,
    MAY_BE_NULL float* partials, Window g, Band band) {
    int taps = g.R * g.S * band.width;
    Tile tile(SKIPPING ? g.N : g.N * g.P * g.Q, g.K);
    if constexpr (SKIPPING)
        multiply_one_window(x, w, g, tile);
    else
        multiply(PatchesByWindow{x, g, band.width, band_start(band, tile.left)},
                 Filters{w, taps}, tile, taps);
    if (partials) return store_partial(partials, tile);

    int mine = tile.left + TileBoard::my_column();
    Epilogue epilogue(scale, b, shortcut, relu, statistics, mine, g.K);
    if (shortcut && !statistics && g.K % RUN == 0 && is_whole(shortcut, RUN))
        return finish_with_shortcut(epilogue, y, tile);
    for_each_run(tile, [&](int row, int column, float* run) {
        epilogue.finish(y, tile.offset(row, column), run);
    });
    int part = tile.top / TILE_ROWS * gridDim.y + blockIdx.y;
    if (statistics) epilogue.store_statistics<THREADS>(tile_board(), part, tile.left, g.K);
}
