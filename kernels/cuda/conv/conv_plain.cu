// Convolution as it is defined: one thread for each value of the result.
//
// These kernels are here to be read first, and to check the tuned ones against. Training uses one
// only in place of a tuned kernel that has failed that check, or where none takes a layer
// (implicit_gemm.py). They are slow because each multiplication loads both of its factors from
// memory.
#include "real.cuh"
#include "window.cuh"

// The cell of x on which window (p, q) lays its tap (r, s).
__device__ inline int row_under(int p, int r, const Window& g) {
    return p * g.stride_h - g.top + r * g.dilation_h;
}

__device__ inline int column_under(int q, int s, const Window& g) {
    return q * g.stride_w - g.left + s * g.dilation_w;
}

// Those of one group. With a single group, they are C and K.
__device__ inline int group_channels(const Window& g) { return g.C / g.groups; }
__device__ inline int group_filters(const Window& g) { return g.K / g.groups; }

// sum[n, p, q, k] = Σ over r, s, c of x[n, row, column, first + c] · w[k, r, s, c], where `first`
// is the first channel of filter k's group. y = ReLU(scale[k] · sum + b[k] + shortcut), less the
// parts that are absent.
extern "C" __global__ void plain_forward(
    const real* x, const real* w, MAY_BE_NULL const float* scale, MAY_BE_NULL const float* b,
    MAY_BE_NULL const real* shortcut, bool relu, real* y, Window g) {
    int i = thread_index();
    if (i >= g.N * g.P * g.Q * g.K) return;
    auto [n, p, q, k] = cell_at(i, g.P, g.Q, g.K);
    int channels = group_channels(g), first = k / group_filters(g) * channels;

    float sum = 0.0f;
    for (int r = 0; r < g.R; r++) {
        for (int s = 0; s < g.S; s++) {
            int row = row_under(p, r, g), column = column_under(q, s, g);
            if (!within(row, g.H) || !within(column, g.W)) continue;
            for (int c = 0; c < channels; c++)
                sum += to_float(x[((n * g.H + row) * g.W + column) * g.C + first + c]) *
                       to_float(w[((k * g.R + r) * g.S + s) * channels + c]);
        }
    }
    sum = (scale ? scale[k] : 1.0f) * sum + (b ? b[k] : 0.0f);
    if (shortcut) sum += to_float(shortcut[i]);
    y[i] = to_real(relu && sum < 0.0f ? 0.0f : sum);
}

// dx[n, row, column, c] = Σ over r, s, k of dy[n, p, q, k] · w[k, r, s, c], where (p, q) is the
// window, if there is one, whose tap (r, s) lies on that cell. It also gets `plus` added.
// k runs over the filters of channel c's group, and w counts c from that group's first channel.
extern "C" __global__ void plain_dx(
    const real* dy, const real* w, MAY_BE_NULL const real* plus, real* dx, Window g) {
    int i = thread_index();
    if (i >= g.N * g.H * g.W * g.C) return;
    auto [n, row, column, c] = cell_at(i, g.H, g.W, g.C);
    int channels = group_channels(g), filters = group_filters(g);
    int first = c / channels * filters, own = c % channels;

    float sum = 0.0f;
    for (int r = 0; r < g.R; r++) {
        for (int s = 0; s < g.S; s++) {
            int down = row + g.top - r * g.dilation_h, across = column + g.left - s * g.dilation_w;
            if (down < 0 || across < 0 || down % g.stride_h || across % g.stride_w) continue;
            int p = down / g.stride_h, q = across / g.stride_w;
            if (p >= g.P || q >= g.Q) continue;
            for (int k = first; k < first + filters; k++)
                sum += to_float(dy[((n * g.P + p) * g.Q + q) * g.K + k]) *
                       to_float(w[((k * g.R + r) * g.S + s) * channels + own]);
        }
    }
    dx[i] = to_real(plus ? sum + to_float(plus[i]) : sum);
}

// dw[k, r, s, c] = Σ over n, p, q of dy[n, p, q, k] · x[n, row, column, first + c]
extern "C" __global__ void plain_dw(const real* dy, const real* x, float* dw, Window g) {
    int i = thread_index();
    int channels = group_channels(g);
    if (i >= g.K * g.R * g.S * channels) return;
    int c = i % channels, tap = i / channels;
    int s = tap % g.S, r = tap / g.S % g.R, k = tap / g.S / g.R;
    int first = k / group_filters(g) * channels;

    float sum = 0.0f;
    for (int n = 0; n < g.N; n++) {
        for (int p = 0; p < g.P; p++) {
            for (int q = 0; q < g.Q; q++) {
                int row = row_under(p, r, g), column = column_under(q, s, g);
                if (!within(row, g.H) || !within(column, g.W)) continue;
                sum += to_float(dy[((n * g.P + p) * g.Q + q) * g.K + k]) *
                       to_float(x[((n * g.H + row) * g.W + column) * g.C + first + c]);
            }
        }
    }
    dw[i] = sum;
}

// db[k] = Σ over the rows of dy[row, k]
extern "C" __global__ void plain_db(const real* dy, float* db, int rows, int channels) {
    int k = thread_index();
    if (k >= channels) return;
    double sum = 0.0;
    for (int row = 0; row < rows; row++) sum += to_float(dy[row * channels + k]);
    db[k] = sum;
}

// partial (parts, 2, channels) = Σ y and Σ y². Part i takes the rows i, i + parts, …
extern "C" __global__ void plain_statistics(
    const real* y, float* partial, int rows, int channels, int parts) {
    int part = thread_index() / channels, k = thread_index() % channels;
    if (part >= parts) return;
    float sum = 0.0f, squares = 0.0f;
    for (int row = part; row < rows; row += parts) {
        float value = to_float(y[row * channels + k]);
        sum += value;
        squares += value * value;
    }
    partial[2 * part * channels + k] = sum;
    partial[(2 * part + 1) * channels + k] = squares;
}
