// Convolution on tensor cores (mma.cuh), with its epilogue:
//
//     y[(n, p, q), k] = b[k] + Σ over (r, s, c) of patches[(n, p, q), (r, s, c)] · w[k, (r, s, c)]
#include "mma.cuh"
#include "patches.cuh"

// A split product writes only `partials`. `statistics` has a part for each row of tiles.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) mma_forward(
    const real* x, const real* w, MAY_BE_NULL const float* b, real* y,
    MAY_BE_NULL float* statistics, MAY_BE_NULL float* partials, Window g, bool relu) {
    int taps = g.R * g.S * g.C;
    Tile tile(g.N * g.P * g.Q, g.K);
    multiply(PatchesByWindow{x, g}, Filters{w, taps}, tile, taps);
    if (partials) return store_partial(partials, tile);

    Epilogue epilogue(b, relu, statistics, tile.left + TileBoard::my_column(), g.K);
    for_each_run(tile, [&](int row, int column, float* run) {
        epilogue.finish(y + row * g.K + column, run);
    });
    if (statistics)
        epilogue.store_statistics<THREADS>(tile_board(), tile.top / TILE_ROWS, tile.left, g.K);
}
