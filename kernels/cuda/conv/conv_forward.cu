// Convolution as a matrix product (matmul.cuh), with the epilogue that epilogue.cuh describes:
//
//     sum[(n, p, q), k] = Σ over (r, s, c) of patches[(n, p, q), (r, s, c)] · w[k, (r, s, c)]
//     y = ReLU(scale[k] · sum + b[k] + shortcut)
#include "matmul.cuh"
#include "patches.cuh"

// Sums past the result's edge are never stored, so they may take the last row's or column's terms.
__device__ __forceinline__ void scale_and_shift(
    Sums& sums, const float* scale, const float* b, int left, int columns) {
#pragma unroll
    for (int j = 0; j < THREAD_COLUMNS; j++) {
        int k = min(left + tile_column(j), columns - 1);
        float factor = scale ? scale[k] : 1.0f, bias = b ? b[k] : 0.0f;
#pragma unroll
        for (int i = 0; i < THREAD_ROWS; i++) sums[i][j] = fmaf(factor, sums[i][j], bias);
    }
}

__device__ __forceinline__ void add_shortcut(
    Sums& sums, const float* shortcut, int top, int left, int rows, int columns) {
#pragma unroll
    for (int i = 0; i < THREAD_ROWS; i++) {
        const float* row = shortcut + min(top + tile_row(i), rows - 1) * columns;
#pragma unroll
        for (int j = 0; j < THREAD_COLUMNS; j += VECTOR) {
            float other[VECTOR];
            load<VECTOR>(other, row + min(left + tile_column(j), columns - VECTOR));
#pragma unroll
            for (int v = 0; v < VECTOR; v++) sums[i][j + v] += other[v];
        }
    }
}

__device__ __forceinline__ void rectify(Sums& sums) {
#pragma unroll
    for (int i = 0; i < THREAD_ROWS; i++)
#pragma unroll
        for (int j = 0; j < THREAD_COLUMNS; j++)
            if (sums[i][j] < 0.0f) sums[i][j] = 0.0f;  // not max(), which would lose a NaN
}

// A split product has no epilogue here. conv_finish.cu applies it to the total.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) conv_forward(
    const float* x, const float* w, MAY_BE_NULL const float* scale, MAY_BE_NULL const float* b,
    MAY_BE_NULL const float* shortcut, bool relu, float* y, Window g, Band band) {
    int windows = g.N * g.P * g.Q, taps = g.R * g.S * band.width;
    RowMajor result{y, windows * g.K, g.K};
    PatchesByWindow patches{x, g, band.width, band_start(band, tile_left(g.K))};
    auto epilogue = [&](Sums& sums, int top, int left) {
        if (scale || b) scale_and_shift(sums, scale, b, left, g.K);
        if (shortcut) add_shortcut(sums, shortcut, top, left, windows, g.K);
        if (relu) rectify(sums);
    };
    multiply(patches, Filters{w, taps}, result, windows, g.K, taps, epilogue);
}
