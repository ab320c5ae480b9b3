// The gradient of a convolution's input on tensor cores (mma.cuh): a product for each phase of the
// stride (phases.cuh).
#include "mma.cuh"
#include "phases.cuh"
#include "skipping.cuh"

// Tap (r, s) lies on this cell in the window (p − r, q − s).
__device__ __forceinline__ void multiply_one_cell(
    const real* dy, const real* w, const Window& g, const Tile& tile) {
    int p = (int)blockIdx.y / g.W + g.top, q = (int)blockIdx.y % g.W + g.left;
    Box taps({p - g.P + 1, p + 1, g.R}, {q - g.Q + 1, q + 1, g.S}, g.K);
    View<true> gradients{dy, taps, (p * g.Q + q) * g.K, {g.P * g.Q * g.K, -g.Q * g.K, -g.K, 1}};
    View<false> weights{w, taps, 0, {1, g.S * g.C, g.C, g.R * g.S * g.C}};
    multiply(gradients, weights, tile, taps.depth());
}

// dx also gets `plus` added, such as the gradient that comes back along a shortcut. A split product
// writes only `partials`, which holds gridDim.z arrays of dx's shape.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) mma_dx(
    const real* dy, const real* w, MAY_BE_NULL const real* plus, real* dx,
    MAY_BE_NULL float* partials, Window g, PhaseSize size, Band band) {
    Phase phase(blockIdx.y, g, size, band.width);
    Tile tile(SKIPPING ? g.N : phase.rows(), g.C);
    if constexpr (SKIPPING)
        multiply_one_cell(dy, w, g, tile);
    else
        multiply(GradientsByCell{dy, phase, band_start(band, tile.left)},
                 WeightsByChannel{w, phase}, tile, phase.depth());

    for_each_run(tile, [&](int row, int column, float* run) {
        Place place = SKIPPING ? Place{tile.offset(row, 0), true} : phase.find_in_dx(row);
        if (!place.exists) return;
        int i = place.offset + column, mine = blockIdx.z * g.N * g.H * g.W * g.C;
        if (partials) return store_run(partials + (mine + i), run, g.C - column);
        add_run(run, plus, i, g.C - column);
        store_rounded_run(dx + i, run, g.C - column);
    });
}
