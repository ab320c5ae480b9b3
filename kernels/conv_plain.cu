// Convolution as it is defined: one thread for each value of the result.
//
// Training does not use these kernels. They are here to be read first, and to check the tiled ones
// against. They are slow because each multiplication loads both of its factors from memory.
#include "window.cuh"

// y[n, p, q, k] = b[k] + Σ over r, s, c of x[n, row, column, c] · w[k, r, s, c]
extern "C" __global__ void plain_forward(
    const float* x, const float* w, MAY_BE_NULL const float* b, float* y, Window g) {
    int i = thread_index();
    if (i >= g.N * g.P * g.Q * g.K) return;
    auto [n, p, q, k] = cell_at(i, g.P, g.Q, g.K);

    float sum = b ? b[k] : 0.0f;
    for (int r = 0; r < g.R; r++) {
        for (int s = 0; s < g.S; s++) {
            int row = p * g.stride_h - g.top + r, column = q * g.stride_w - g.left + s;
            if (!within(row, g.H) || !within(column, g.W)) continue;
            for (int c = 0; c < g.C; c++)
                sum += x[((n * g.H + row) * g.W + column) * g.C + c] *
                       w[((k * g.R + r) * g.S + s) * g.C + c];
        }
    }
    y[i] = sum;
}

// dx[n, row, column, c] = Σ over r, s, k of dy[n, p, q, k] · w[k, r, s, c], where (p, q) is the
// window, if there is one, whose tap (r, s) lies on that cell.
extern "C" __global__ void plain_dx(const float* dy, const float* w, float* dx, Window g) {
    int i = thread_index();
    if (i >= g.N * g.H * g.W * g.C) return;
    auto [n, row, column, c] = cell_at(i, g.H, g.W, g.C);

    float sum = 0.0f;
    for (int r = 0; r < g.R; r++) {
        for (int s = 0; s < g.S; s++) {
            int down = row + g.top - r, across = column + g.left - s;
            if (down < 0 || across < 0 || down % g.stride_h || across % g.stride_w) continue;
            int p = down / g.stride_h, q = across / g.stride_w;
            if (p >= g.P || q >= g.Q) continue;
            for (int k = 0; k < g.K; k++)
                sum += dy[((n * g.P + p) * g.Q + q) * g.K + k] *
                       w[((k * g.R + r) * g.S + s) * g.C + c];
        }
    }
    dx[i] = sum;
}

// dw[k, r, s, c] = Σ over n, p, q of dy[n, p, q, k] · x[n, row, column, c]
extern "C" __global__ void plain_dw(const float* dy, const float* x, float* dw, Window g) {
    int i = thread_index();
    if (i >= g.K * g.R * g.S * g.C) return;
    auto [k, r, s, c] = cell_at(i, g.R, g.S, g.C);

    float sum = 0.0f;
    for (int n = 0; n < g.N; n++) {
        for (int p = 0; p < g.P; p++) {
            for (int q = 0; q < g.Q; q++) {
                int row = p * g.stride_h - g.top + r, column = q * g.stride_w - g.left + s;
                if (!within(row, g.H) || !within(column, g.W)) continue;
                sum += dy[((n * g.P + p) * g.Q + q) * g.K + k] *
                       x[((n * g.H + row) * g.W + column) * g.C + c];
            }
        }
    }
    dw[i] = sum;
}
