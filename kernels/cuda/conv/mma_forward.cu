// Convolution on tensor cores (mma.cuh), with its epilogue:
//
//     y[(n, p, q), k] = b[k] + Σ over (r, s, c) of patches[(n, p, q), (r, s, c)] · w[k, (r, s, c)]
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

// A split product writes only `partials`. `statistics` has a part for each row of tiles.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) mma_forward(
    const real* x, const real* w, MAY_BE_NULL const float* b, real* y,
    MAY_BE_NULL float* statistics, MAY_BE_NULL float* partials, Window g, bool relu, Band band) {
    int taps = g.R * g.S * band.width;
    Tile tile(SKIPPING ? g.N : g.N * g.P * g.Q, g.K);
    if constexpr (SKIPPING)
        multiply_one_window(x, w, g, tile);
    else
        multiply(PatchesByWindow{x, g, band.width, band_start(band, tile.left)},
                 Filters{w, taps}, tile, taps);
    if (partials) return store_partial(partials, tile);

    Epilogue epilogue(b, relu, statistics, tile.left + TileBoard::my_column(), g.K);
    for_each_run(tile, [&](int row, int column, float* run) {
        epilogue.finish(y + tile.offset(row, column), run);
    });
    int part = tile.top / TILE_ROWS * gridDim.y + blockIdx.y;
    if (statistics) epilogue.store_statistics<THREADS>(tile_board(), part, tile.left, g.K);
}
