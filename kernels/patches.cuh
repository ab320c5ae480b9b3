// The matrix of patches that im2col would build, found in x instead. It has a row for each window
// (n, p, q) and a column for each tap (r, s, c).
#pragma once
#include "matmul.cuh"
#include "window.cuh"

// A window's top left cell, which may lie in the padding.
struct Corner {
    int offset, row, column;
};

// A value's place within any window.
struct Tap {
    int offset, r, s;
};

__device__ __forceinline__ Corner corner_of(int window, const Window& g) {
    int line = window / g.Q, n = line / g.P;
    int row = line % g.P * g.stride_h - g.top, column = window % g.Q * g.stride_w - g.left;
    return {((n * g.H + row) * g.W + column) * g.C, row, column};
}

__device__ __forceinline__ Tap tap_of(int tap, const Window& g) {
    int cell = tap / g.C, r = cell / g.S, s = cell % g.S;
    return {(r * g.W + s) * g.C + tap % g.C, r, s};
}

__device__ __forceinline__ Place find_in_x(Corner corner, Tap tap, const Window& g) {
    bool exists = within(corner.row + tap.r, g.H) && within(corner.column + tap.s, g.W);
    return {corner.offset + tap.offset, exists};
}
