// The gradient of a convolution's input as a matrix product (implicit.cuh). At stride 1:
//
//     dx[(n, i, j), c] = Σ over (r, s, k) of dy[n, i + top − r, j + left − s, k] · w[k, r, s, c]
//
// With a stride, only every stride-th tap ever lies on a given cell, and multiplying by the others
// would add zeros. So the cells are sorted into stride_h · stride_w phases: those of one phase are
// a stride apart, and meet the same taps. Each phase is a product of its own, like the one above,
// over its cells (n, i, j) and its taps (u, v, k). blockIdx.y is the phase.
//
// A dilation multiplies r and s. It would change which taps a phase meets, so it is taken only
// along an axis with stride 1. With groups, k runs over a band of the filters.
#pragma once
#include "band.cuh"
#include "implicit.cuh"

// The sizes of the largest phase. In the others, the last cell or tap may not exist.
struct PhaseSize {
    Divisor cells_down, cells_across, taps_across;
};

// A phase along one axis. Its cell i is first_cell + i · stride, its tap u is first_tap + u ·
// stride, and the window that lays that tap on that cell is first_window + i − u · dilation.
struct Axis {
    int first_cell, first_tap, first_window;

    __device__ Axis(int cell, int padding, const Divisor& stride)
        : first_cell(cell),
          first_tap((cell + padding) % stride),
          first_window((cell + padding) / stride) {}
};

struct Phase {
    const Window& g;
    const PhaseSize& size;
    const Divisor& filters;  // of the band
    Axis down, across;

    __device__ Phase(int number, const Window& g, const PhaseSize& size, const Divisor& filters)
        : g(g),
          size(size),
          filters(filters),
          down(number / g.stride_w, g.top, g.stride_h),
          across(number % g.stride_w, g.left, g.stride_w) {}

    __device__ int rows() const { return g.N * size.cells_down * size.cells_across; }

    __device__ int depth() const {
        int taps_down = (g.R - down.first_tap + g.stride_h - 1) / g.stride_h;
        return across.first_tap < g.S ? taps_down * size.taps_across * filters : 0;
    }

    // The row (n, i, j) of the product.
    struct Cell {
        int n, i, j;
    };

    __device__ Cell cell(int row) const {
        int line = row / size.cells_across;
        return {line / size.cells_down, line % size.cells_down, row % size.cells_across};
    }

    // Where in dx a row of the product goes.
    __device__ Place find_in_dx(int row) const {
        auto [n, i, j] = cell(row);
        int h = down.first_cell + i * g.stride_h, w = across.first_cell + j * g.stride_w;
        return {((n * g.H + h) * g.W + w) * g.C, h < g.H && w < g.W};
    }

    // The depth (u, v, k) of the product, and the tap (r, s) that it stands for.
    struct Tap {
        int u, v, k, r, s;
    };

    __device__ Tap tap(int d) const {
        int u = d / filters / size.taps_across, v = d / filters % size.taps_across, k = d % filters;
        return {u, v, k, down.first_tap + u * g.stride_h, across.first_tap + v * g.stride_w};
    }
};

// A line is a cell of x, and holds the gradients of the windows that cover it.
struct GradientsByCell {
    static constexpr bool ALONG_DEPTH = true;
    const real* values;
    const Phase& phase;
    int first_filter;  // of the band

    // The window of the phase's first tap.
    struct Line {
        int offset, p, q;
    };

    __device__ Line line(int row) const {
        const Window& g = phase.g;
        auto [n, i, j] = phase.cell(row);
        int p = phase.down.first_window + i, q = phase.across.first_window + j;
        return {((n * g.P + p) * g.Q + q) * g.K + first_filter, p, q};
    }

    __device__ Place find(Line first, int d) const {
        const Window& g = phase.g;
        auto [u, v, k, r, s] = phase.tap(d);
        int up = u * g.dilation_h, back = v * g.dilation_w;
        bool exists = within(first.p - up, g.P) & within(first.q - back, g.Q) & (s < g.S);
        return {first.offset - (up * g.Q + back) * g.K + k, exists};
    }
};

// A line is a channel of x.
struct WeightsByChannel {
    static constexpr bool ALONG_DEPTH = false;
    using Line = int;
    const real* values;
    const Phase& phase;

    __device__ Line line(int c) const { return c; }

    __device__ Place find(Line c, int d) const {
        const Window& g = phase.g;
        auto [u, v, k, r, s] = phase.tap(d);
        return {((k * g.R + r) * g.S + s) * g.C + c, s < g.S};
    }
};
