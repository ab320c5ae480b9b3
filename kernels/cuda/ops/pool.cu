// Max and average pooling: one thread for a few channels (width.cuh) of each pixel of the result.
//
// Neighbouring threads take neighbouring channels, so a warp reads whole lines of memory. Going
// backward, a cell gathers from the windows that cover it. Were windows to scatter to their cells,
// those that overlap would need atomic additions.
#include "width.cuh"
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

// For each of a thread's channels, the index in x of a window's first largest cell.
struct __align__(WIDE ? 16 : 4) Winners {
    int index[WIDTH];
};

extern "C" __global__ void max_pool(
    const real* __restrict__ x, real* __restrict__ y, int* __restrict__ winners, Window g) {
    int i = WIDTH * thread_index();
    if (i >= g.N * g.P * g.Q * g.C) return;
    auto [n, p, q, c] = cell_at(i, g.P, g.Q, g.C);
    Span rows = rows_of(p, g), columns = columns_of(q, g);

    Winners won{};
    Values largest{};
    for (int h = rows.start; h < rows.stop; h++) {
#pragma unroll 2
        for (int w = columns.start; w < columns.stop; w++) {
            int cell = ((n * g.H + h) * g.W + w) * g.C + c;
            bool is_first = h == rows.start && w == columns.start;
            Values v = load(x + cell);
#pragma unroll
            for (int j = 0; j < WIDTH; j++) {
                bool wins = is_first | beats(v[j], largest[j]);
                won.index[j] = wins ? cell + j : won.index[j];
                largest[j] = wins ? v[j] : largest[j];
            }
        }
    }
    store_pack(y + i, largest);
    *(Winners*)(winners + i) = won;
}

// dx = the sum of dy over the windows that the cell won
extern "C" __global__ void max_pool_backward(
    const real* __restrict__ dy, const int* __restrict__ winners, real* __restrict__ dx,
    Window g) {
    int i = WIDTH * thread_index();
    if (i >= g.N * g.H * g.W * g.C) return;
    auto [n, h, w, c] = cell_at(i, g.H, g.W, g.C);
    Span down = windows_on(h, g.R, g.stride_h, g.top, g.P);
    Span across = windows_on(w, g.S, g.stride_w, g.left, g.Q);

    Values sum{};
    for (int p = down.start; p < down.stop; p++) {
#pragma unroll 1
        for (int q = across.start; q < across.stop; q++) {
            int window = ((n * g.P + p) * g.Q + q) * g.C + c;
            Values gradient = load(dy + window);  // read even if it lost, so both loads overlap
            Winners won = *(const Winners*)(winners + window);
#pragma unroll
            for (int j = 0; j < WIDTH; j++) sum[j] += won.index[j] == i + j ? gradient[j] : 0.0f;
        }
    }
    store_pack(dx + i, sum);
}

// y = the mean of the window's cells, not counting padding
extern "C" __global__ void avg_pool(const real* __restrict__ x, real* __restrict__ y, Window g) {
    int i = WIDTH * thread_index();
    if (i >= g.N * g.P * g.Q * g.C) return;
    auto [n, p, q, c] = cell_at(i, g.P, g.Q, g.C);
    Span rows = rows_of(p, g), columns = columns_of(q, g);

    Values sum{};
    for (int h = rows.start; h < rows.stop; h++)
        for (int w = columns.start; w < columns.stop; w++)
            add_scaled(sum, 1.0f, load(x + ((n * g.H + h) * g.W + w) * g.C + c));
#pragma unroll
    for (int j = 0; j < WIDTH; j++) sum[j] /= rows.length() * columns.length();
    store_pack(y + i, sum);
}

// dx = the sum, over the windows that cover the cell, of dy / the window's number of cells
extern "C" __global__ void avg_pool_backward(
    const real* __restrict__ dy, real* __restrict__ dx, Window g) {
    int i = WIDTH * thread_index();
    if (i >= g.N * g.H * g.W * g.C) return;
    auto [n, h, w, c] = cell_at(i, g.H, g.W, g.C);
    Span down = windows_on(h, g.R, g.stride_h, g.top, g.P);
    Span across = windows_on(w, g.S, g.stride_w, g.left, g.Q);

    Values sum{};
    for (int p = down.start; p < down.stop; p++) {
#pragma unroll 1
        for (int q = across.start; q < across.stop; q++) {
            int cells = rows_of(p, g).length() * columns_of(q, g).length();
            add_scaled(sum, 1.0f / cells, load(dy + ((n * g.P + p) * g.Q + q) * g.C + c));
        }
    }
    store_pack(dx + i, sum);
}
