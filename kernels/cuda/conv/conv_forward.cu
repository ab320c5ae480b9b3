// Convolution as a matrix product (matmul.cuh):
//
//     y[(n, p, q), k] = b[k] + Σ over (r, s, c) of patches[(n, p, q), (r, s, c)] · w[k, (r, s, c)]
#include "matmul.cuh"
#include "patches.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) conv_forward(
    const float* x, const float* w, MAY_BE_NULL const float* b, float* y, Window g, Band band) {
    int windows = g.N * g.P * g.Q, taps = g.R * g.S * band.width;
    RowMajor result{y, windows * g.K, g.K, b};
    PatchesByWindow patches{x, g, band.width, band_start(band, tile_left(g.K))};
    multiply(patches, Filters{w, taps}, result, windows, g.K, taps);
}
