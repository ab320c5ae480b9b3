// The gradient of a convolution's weights as a matrix product (matmul.cuh):
//
//     dw[k, (r, s, c)] = Σ over (n, p, q) of dy[(n, p, q), k] · patches[(n, p, q), (r, s, c)]
//
// The result is small and the depth, every window of the batch, is long: it is usually split.
#include "matmul.cuh"
#include "patches.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) conv_dw(
    const float* dy, const float* x, float* dw, Window g) {
    int windows = g.N * g.P * g.Q, taps = g.R * g.S * g.C;
    RowMajor result{dw, g.K * taps, taps, nullptr};
    multiply(GradientsByChannel{dy, g.K}, PatchesByTap{x, g}, result, g.K, taps, windows);
}
