// Softmax along the rows of a matrix, one warp a row.
#include "rows.cuh"

// yₖ = exp(xₖ) / Σ exp(x)
extern "C" __global__ void softmax(
    const float* __restrict__ x, float* __restrict__ y, int rows, int columns) {
    if (my_row() >= rows) return;
    int start = my_row() * columns;
    float largest = x[start + first_largest(x + start, columns)];
    float sum = sum_of_exponentials(x + start, columns, largest);
    for (int i = start + lane(); i < start + columns; i += WARP) y[i] = expf(x[i] - largest) / sum;
}

// dxₖ = yₖ (dyₖ − Σ dy y)
extern "C" __global__ void softmax_backward(
    const float* __restrict__ dy, const float* __restrict__ y, float* __restrict__ dx, int rows,
    int columns) {
    if (my_row() >= rows) return;
    int start = my_row() * columns;
    float dot = 0.0f;
    for (int i = start + lane(); i < start + columns; i += WARP) dot += dy[i] * y[i];
    dot = sum_across_warp(dot);
    for (int i = start + lane(); i < start + columns; i += WARP) dx[i] = y[i] * (dy[i] - dot);
}
