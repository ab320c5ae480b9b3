// Where a window goes as it slides over a map. Convolution and pooling share this.
#pragma once
#include "common.cuh"

// An R×S window slides over x (N, H, W, C) and gives y (N, P, Q, K).
// Output cell (p, q) sees the input cells (p·stride_h − top + r, q·stride_w − left + s).
// In a convolution, r and s are first multiplied by the dilation, and a filter sees only the
// channels of its own group.
struct Window {
    int N;
    Divisor H, W, C;
    Divisor R, S;
    Divisor P, Q, K;
    Divisor stride_h, stride_w;
    int top, left;
    int dilation_h, dilation_w, groups;
};

// Whether 0 ≤ i < size. As an unsigned number a negative i is huge, so one comparison does.
__device__ inline bool within(int i, int size) { return (unsigned)i < (unsigned)size; }

// An index into an array (any, height, width, channels), taken apart.
struct Cell {
    int n, row, column, channel;
};

__device__ inline Cell cell_at(int i, Divisor height, Divisor width, Divisor channels) {
    int pixel = i / channels, line = pixel / width;
    return {line / height, line % height, pixel % width, i % channels};
}
