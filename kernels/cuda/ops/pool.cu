// Max and average pooling: one thread for each value of the result.
//
// Neighbouring threads take neighbouring channels, so a warp reads whole lines of memory. Going
// backward, a cell gathers from the windows that cover it. Were windows to scatter to their cells,
// those that overlap would need atomic additions.
#include "real.cuh"
#include "window.cuh"

// start ≤ i < stop
struct Span {
    int start, stop;

    __device__ int length() const { return stop - start; }
};

// Along one axis, the cells of a window that are not padding.
__device__ inline Span cells_of(int window, int kernel, int stride, int padding, int cells) {
    int corner = window * stride - padding;
    return {max(corner, 0), min(corner + kernel, cells)};
}

// Along one axis, the windows that cover a cell.
__device__ inline Span windows_on(int cell, int kernel, Divisor stride, int padding, int windows) {
    int reach = cell + padding;
    return {reach < kernel ? 0 : (reach - kernel) / stride + 1, min(reach / stride + 1, windows)};
}

__device__ inline Span rows_of(int p, const Window& g) {
    return cells_of(p, g.R, g.stride_h, g.top, g.H);
}

__device__ inline Span columns_of(int q, const Window& g) {
    return cells_of(q, g.S, g.stride_w, g.left, g.W);
}

// `winners` gets the index in x of each window's first largest cell.
extern "C" __global__ void max_pool(
    const real* __restrict__ x, real* __restrict__ y, int* __restrict__ winners, Window g) {
    int i = thread_index();
    if (i >= g.N * g.P * g.Q * g.C) return;
    auto [n, p, q, c] = cell_at(i, g.P, g.Q, g.C);
    Span rows = rows_of(p, g), columns = columns_of(q, g);

    int winner = -1;
    float largest = 0.0f;
    for (int h = rows.start; h < rows.stop; h++) {
        for (int w = columns.start; w < columns.stop; w++) {
            int cell = ((n * g.H + h) * g.W + w) * g.C + c;
            float value = to_float(x[cell]);
            if (winner < 0 || beats(value, largest)) winner = cell, largest = value;
        }
    }
    y[i] = to_real(largest);
    winners[i] = winner;
}

// dx = the sum of dy over the windows that the cell won
extern "C" __global__ void max_pool_backward(
    const real* __restrict__ dy, const int* __restrict__ winners, real* __restrict__ dx,
    Window g) {
    int i = thread_index();
    if (i >= g.N * g.H * g.W * g.C) return;
    auto [n, h, w, c] = cell_at(i, g.H, g.W, g.C);
    Span down = windows_on(h, g.R, g.stride_h, g.top, g.P);
    Span across = windows_on(w, g.S, g.stride_w, g.left, g.Q);

    float sum = 0.0f;
    for (int p = down.start; p < down.stop; p++) {
        for (int q = across.start; q < across.stop; q++) {
            int window = ((n * g.P + p) * g.Q + q) * g.C + c;
            float gradient = to_float(dy[window]);  // read even if it lost, so both loads overlap
            sum += winners[window] == i ? gradient : 0.0f;
        }
    }
    dx[i] = to_real(sum);
}

// y = the mean of the window's cells, not counting padding
extern "C" __global__ void avg_pool(const real* __restrict__ x, real* __restrict__ y, Window g) {
    int i = thread_index();
    if (i >= g.N * g.P * g.Q * g.C) return;
    auto [n, p, q, c] = cell_at(i, g.P, g.Q, g.C);
    Span rows = rows_of(p, g), columns = columns_of(q, g);

    float sum = 0.0f;
    for (int h = rows.start; h < rows.stop; h++)
        for (int w = columns.start; w < columns.stop; w++)
            sum += to_float(x[((n * g.H + h) * g.W + w) * g.C + c]);
    y[i] = to_real(sum / (rows.length() * columns.length()));
}

// dx = the sum, over the windows that cover the cell, of dy / the window's number of cells
extern "C" __global__ void avg_pool_backward(
    const real* __restrict__ dy, real* __restrict__ dx, Window g) {
    int i = thread_index();
    if (i >= g.N * g.H * g.W * g.C) return;
    auto [n, h, w, c] = cell_at(i, g.H, g.W, g.C);
    Span down = windows_on(h, g.R, g.stride_h, g.top, g.P);
    Span across = windows_on(w, g.S, g.stride_w, g.left, g.Q);

    float sum = 0.0f;
    for (int p = down.start; p < down.stop; p++) {
        for (int q = across.start; q < across.stop; q++) {
            int cells = rows_of(p, g).length() * columns_of(q, g).length();
            sum += to_float(dy[((n * g.P + p) * g.Q + q) * g.C + c]) / cells;
        }
    }
    dx[i] = to_real(sum);
}
