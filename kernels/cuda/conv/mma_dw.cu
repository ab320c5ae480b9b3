// The gradients of a convolution's weights and bias on tensor cores (mma.cuh):
//
//     dw[k, (r, s, c)] = Σ over (n, p, q) of dy[(n, p, q), k] · patches[(n, p, q), (r, s, c)]
//     db[k]            = Σ over (n, p, q) of dy[(n, p, q), k]
#include "mma.cuh"
#include "patches.cuh"
#include "skipping.cuh"

// Window (p, q) lays this tap on the cell (p + down, q + across). N comes as a Divisor here.
__device__ __forceinline__ void multiply_one_tap(
    const real* dy, const real* x, const Window& g, const Divisor& N, const Tile& tile) {
    int down = (int)blockIdx.y / g.S - g.top, across = (int)blockIdx.y % g.S - g.left;
    Box windows({-down, g.H - down, g.P}, {-across, g.W - across, g.Q}, N);
    View<false> gradients{dy, windows, 0, {1, g.Q * g.K, g.K, g.P * g.Q * g.K}};
    int origin = (down * g.W + across) * g.C;
    View<false> cells{x, windows, origin, {1, g.W * g.C, g.C, g.H * g.W * g.C}};
    multiply(gradients, cells, tile, windows.depth());
}

// dw is (gridDim.z, K, R, S, band) and db is (gridDim.z, K): a partial for each part of the
// depth. db needs every window, so a SKIPPING kernel cannot give it.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) mma_dw(
    const real* dy, const real* x, float* dw, MAY_BE_NULL float* db, Window g, Divisor N,
    Band band) {
    Tile tile(g.K, SKIPPING ? g.C : g.R * g.S * band.width);
    if constexpr (SKIPPING)
        multiply_one_tap(dy, x, g, N, tile);
    else
        multiply(GradientsByChannel{dy, g.K},
                 PatchesByTap{x, g, band.width, band_start(band, tile.top)}, tile, g.N * g.P * g.Q,
                 db ? db + blockIdx.z * g.K : nullptr);
    store_partial(dw, tile);
}
