// The gradient of a convolution's weights as a matrix product (matmul.cuh):
//
//     dw[k, (r, s, c)] = Σ over (n, p, q) of dy[(n, p, q), k] · patches[(n, p, q), (r, s, c)]
//
// The result is small and the depth, every window of the batch, is long: it is usually split.
#include "matmul.cuh"
#include "patches.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) conv_dw(
    const float* dy, const float* x, float* dw, Window g, Band band) {
    int windows = g.N * g.P * g.Q, taps = g.R * g.S * band.width;
    RowMajor result{dw, g.K * taps, taps};
    PatchesByTap patches{x, g, band.width, band_start(band, tile_top(taps))};
    multiply(GradientsByChannel{dy, g.K}, patches, result, g.K, taps, windows);
}
