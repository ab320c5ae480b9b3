// The matrix of patches that im2col would build, found in x instead. It has a row for each window
// (n, p, q) and a column for each tap (r, s, c). With groups, c runs over a band of the channels.
#pragma once
#include "band.cuh"
#include "implicit.cuh"

// A window's top left cell, which may lie in the padding.
struct Corner {
    int offset, row, column;
};

// A value's place within any window. r and s count cells of x, so they include the dilation.
struct Tap {
    int offset, r, s;
};

__device__ __forceinline__ Corner corner_of(int window, const Window& g) {
    int line = window / g.Q, n = line / g.P;
    int row = line % g.P * g.stride_h - g.top, column = window % g.Q * g.stride_w - g.left;
    return {((n * g.H + row) * g.W + column) * g.C, row, column};
}

__device__ __forceinline__ Tap tap_of(int tap, const Divisor& channels, const Window& g) {
    int cell = tap / channels, r = cell / g.S * g.dilation_h, s = cell % g.S * g.dilation_w;
    return {(r * g.W + s) * g.C + tap % channels, r, s};
}

__device__ __forceinline__ Place find_in_x(Corner corner, Tap tap, const Window& g) {
    bool exists = within(corner.row + tap.r, g.H) & within(corner.column + tap.s, g.W);
    return {corner.offset + tap.offset, exists};
}

// ---- A and B of the forward product ----

// A line is a window, and the depth runs over the taps.
struct PatchesByWindow {
    static constexpr bool ALONG_DEPTH = true;
    using Line = Corner;
    const real* values;
    const Window& g;
    const Divisor& channels;  // of the band
    int first_channel;

    __device__ Line line(int window) const {
        Corner corner = corner_of(window, g);
        return {corner.offset + first_channel, corner.row, corner.column};
    }

    __device__ Place find(Line corner, int tap) const {
        return find_in_x(corner, tap_of(tap, channels, g), g);
    }
};

// A line is a filter.
struct Filters {
    static constexpr bool ALONG_DEPTH = true;
    using Line = int;
    const real* values;
    int taps;

    __device__ Line line(int k) const { return k * taps; }
    __device__ Place find(Line start, int tap) const { return {start + tap, true}; }
};

// ---- A and B of the weight gradient ----

// A line is a channel of dy, and the depth runs over the windows.
struct GradientsByChannel {
    static constexpr bool ALONG_DEPTH = false;
    using Line = int;
    const real* values;
    int channels;

    __device__ Line line(int k) const { return k; }
    __device__ Place find(Line k, int window) const { return {window * channels + k, true}; }
};

// A line is a tap.
struct PatchesByTap {
    static constexpr bool ALONG_DEPTH = false;
    using Line = Tap;
    const real* values;
    const Window& g;
    const Divisor& channels;  // of the band
    int first_channel;

    __device__ Line line(int number) const {
        Tap tap = tap_of(number, channels, g);
        return {tap.offset + first_channel, tap.r, tap.s};
    }

    __device__ Place find(Line tap, int window) const {
        return find_in_x(corner_of(window, g), tap, g);
    }
};
