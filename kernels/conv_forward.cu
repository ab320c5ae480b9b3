// Convolution as a matrix product (matmul.cuh):
//
//     y[(n, p, q), k] = b[k] + Σ over (r, s, c) of patches[(n, p, q), (r, s, c)] · w[k, (r, s, c)]
#include "patches.cuh"

// A line is a window, and the depth runs over the taps.
struct PatchesByWindow {
    static constexpr bool ALONG_DEPTH = true;
    using Line = Corner;
    const float* values;
    const Window& g;

    __device__ Line line(int window) const { return corner_of(window, g); }
    __device__ Place find(Line corner, int tap) const {
        return find_in_x(corner, tap_of(tap, g), g);
    }
};

// A line is a filter.
struct Filters {
    static constexpr bool ALONG_DEPTH = true;
    using Line = int;
    const float* values;
    int taps;

    __device__ Line line(int k) const { return k * taps; }
    __device__ Place find(Line start, int tap) const { return {start + tap, true}; }
};

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) conv_forward(
    const float* x, const float* w, MAY_BE_NULL const float* b, float* y, Window g) {
    int windows = g.N * g.P * g.Q, taps = g.R * g.S * g.C;
    RowMajor result{y, windows * g.K, g.K, b};
    multiply(PatchesByWindow{x, g}, Filters{w, taps}, result, windows, g.K, taps);
}
