// The gradient of a convolution's weights as a matrix product (matmul.cuh):
//
//     dw[k, (r, s, c)] = Σ over (n, p, q) of dy[(n, p, q), k] · patches[(n, p, q), (r, s, c)]
//
// The result is small and the depth, every window of the batch, is long: it is usually split.
#include "patches.cuh"

// A line is a channel of dy, and the depth runs over the windows.
struct GradientsByChannel {
    static constexpr bool ALONG_DEPTH = false;
    using Line = int;
    const float* values;
    int channels;

    __device__ Line line(int k) const { return k; }
    __device__ Place find(Line k, int window) const { return {window * channels + k, true}; }
};

// A line is a tap.
struct PatchesByTap {
    static constexpr bool ALONG_DEPTH = false;
    using Line = Tap;
    const float* values;
    const Window& g;

    __device__ Line line(int tap) const { return tap_of(tap, g); }
    __device__ Place find(Line tap, int window) const {
        return find_in_x(corner_of(window, g), tap, g);
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) conv_dw(
    const float* dy, const float* x, float* dw, Window g) {
    int windows = g.N * g.P * g.Q, taps = g.R * g.S * g.C;
    RowMajor result{dw, g.K * taps, taps, nullptr};
    multiply(GradientsByChannel{dy, g.K}, PatchesByTap{x, g}, result, g.K, taps, windows);
}
