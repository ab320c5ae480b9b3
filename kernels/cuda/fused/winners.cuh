// Max pooling for the fused kernels.
//
// One byte for each window, the number r·S + s of the cell that won, is all that the backward pass
// needs.
#pragma once
#include "slices.cuh"
#include "window.cuh"

constexpr int NOBODY = 255;  // marks a window that passes no gradient back

struct __align__(WIDTH) Winners {
    unsigned char cell[WIDTH];
};

// A window's first largest y = f(x) in each of a thread's channels, with its x and its cell.
struct Best {
    Values y, x;
    int cell[WIDTH];

    __device__ __forceinline__ void offer(int j, float new_y, float new_x, int new_cell) {
        bool wins = beats(new_y, y[j]);
        y[j] = wins ? new_y : y[j];
        x[j] = wins ? new_x : x[j];
        cell[j] = wins ? new_cell : cell[j];
    }
};

// f(j, x) is the value that channel c + j competes with.
template <class F>
__device__ __forceinline__ Best best_of(const real* x, int window, int c, const Window& g, F f) {
    int line = window / g.Q, n = line / g.P;
    int top = line % g.P * g.stride_h - g.top, left = window % g.Q * g.stride_w - g.left;
    int corner = (n * g.H + top) * g.W + left, cells = g.R * g.S;
    // In place of padding, the nearest real cell competes. Like any cell, it cannot beat itself.
    auto row_of = [&](int r) { return OVERLAPPING ? min(max(r, -top), g.H - 1 - top) : r; };
    auto column_of = [&](int s) { return OVERLAPPING ? min(max(s, -left), g.W - 1 - left) : s; };

    Best best{};
    for (int j = 0; j < WIDTH; j++) {
        best.y[j] = -__int_as_float(0x7F800000);  // −∞
        best.cell[j] = row_of(0) * g.S + column_of(0);
    }

    // Several loads go out together. Past the end, the last cell comes again.
    constexpr int AT_ONCE = OVERLAPPING ? 3 : 4;
#pragma unroll 1
    for (int first = 0; first < cells; first += AT_ONCE) {
        Values v[AT_ONCE];
        int numbers[AT_ONCE];
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            int cell = min(first + i, cells - 1), r = row_of(cell / g.S), s = column_of(cell % g.S);
            v[i] = load(x + (corner + r * g.W + s) * g.C + c);
            numbers[i] = r * g.S + s;
        }
#pragma unroll
        for (int j = 0; j < WIDTH; j++) {
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++) best.offer(j, f(j, v[i][j]), v[i][j], numbers[i]);
        }
    }
    return best;
}

__device__ __forceinline__ void store_winners(unsigned char* memory, const Best& best) {
    Winners winners;
#pragma unroll
    for (int j = 0; j < WIDTH; j++) winners.cell[j] = best.cell[j];
    *(Winners*)memory = winners;
}

// The gradient that reaches a pixel of the pool's input: the dy of each window that it won.
// It looks at the last window that starts at or before it, and if windows overlap, at the one
// before that. It may find that it is none of their cells, as the last row of a 31×31 map does. So
// there is no branch, and loads can overlap.
__device__ __forceinline__ Values gradient_of_pixel(
    const real* dy, const unsigned char* winners, int pixel, int c, const Window& g) {
    int line = pixel / g.W, n = line / g.H, h = line % g.H + g.top, w = pixel % g.W + g.left;
    int last_p = min(h / g.stride_h, g.P - 1), last_q = min(w / g.stride_w, g.Q - 1);
    Values sum{};
#pragma unroll
    for (int back = 0; back < (OVERLAPPING ? 4 : 1); back++) {
        int p = last_p - back / 2, q = last_q - back % 2;
        int r = h - p * g.stride_h, s = w - q * g.stride_w;
        int cell = (r < g.R) & (s < g.S) & (p >= 0) & (q >= 0) ? r * g.S + s : -1;

        int i = ((n * g.P + max(p, 0)) * g.Q + max(q, 0)) * g.C + c;
        Values gradient = load(dy + i);
        Winners won = *(const Winners*)(winners + i);
#pragma unroll
        for (int j = 0; j < WIDTH; j++) {
            float won_dy = won.cell[j] == cell ? gradient[j] : 0.0f;
            sum[j] = back ? sum[j] + won_dy : won_dy;
        }
    }
    return sum;
}

// The same from the window's side, for a dy that costs too much to work out again at each pixel.
// A window writes every pixel up to the next window or the map's edge, so all are written once.
// It is only for windows that lie apart.
__device__ __forceinline__ void spread_over_window(
    const Values& dy, const unsigned char* winners, real* dx, int window, int c, const Window& g) {
    int line = window / g.Q, n = line / g.P, p = line % g.P, q = window % g.Q;
    int top = p * g.stride_h, left = q * g.stride_w, corner = (n * g.H + top) * g.W + left;
    int rows = p + 1 < g.P ? g.stride_h.value : g.H - top;
    int columns = q + 1 < g.Q ? g.stride_w.value : g.W - left;
    Winners won = *(const Winners*)(winners + window * g.C + c);
#pragma unroll 1
    for (int r = 0; r < rows; r++) {
#pragma unroll 1
        for (int s = 0; s < columns; s++) {
            int cell = (r < g.R) & (s < g.S) ? r * g.S + s : -1;
            Values gradient;
#pragma unroll
            for (int j = 0; j < WIDTH; j++) gradient[j] = won.cell[j] == cell ? dy[j] : 0.0f;
            store_pack(dx + (corner + r * g.W + s) * g.C + c, gradient);
        }
    }
}
