// Convolution of a small map, without the products that padding makes zero. It takes stride 1 only,
// with no dilation and no groups.
//
// On a 2×2 map, five of a 3×3 window's nine taps lie in the padding. patches.cuh multiplies them
// all the same, since the rows of one tile are different windows, which lack different taps.
// Here each cell of the result is a matrix product of its own, with a row for each sample. All its
// rows then lack the same taps, and its depth can leave those out. blockIdx.y is the cell.
//
//               blockIdx.y    rows    columns    depth
//     forward   (p, q)        N       K          the taps of that window that lie on x, times C
//     dx        (h, w)        N       C          the taps that windows lay on that cell, times K
//     dw        (r, s)        K       C          the windows whose tap lies on x, times N
#pragma once
#include "implicit.cuh"

// The numbers from `first` on, of those below `size`, but none from `stop` on.
struct Range {
    int first, count;

    __device__ Range(int start, int stop, int size)
        : first(max(start, 0)), count(max(min(stop, size) - max(start, 0), 0)) {}
};

// The depth runs over a box of places, row by row, with `inner` values at each.
struct Box {
    Range rows, columns;
    const Divisor& inner;
    int reciprocal;  // (i · reciprocal) >> 16 is i / columns.count, for any i below 256

    __device__ Box(Range rows, Range columns, const Divisor& inner)
        : rows(rows), columns(columns), inner(inner),
          reciprocal(65536 / max(columns.count, 1) + 1) {}

    __device__ int depth() const { return rows.count * columns.count * inner; }
};

// How far apart in a tensor the neighbours are, along each way.
struct Strides {
    int line, row, column, inner;
};

// With no padding left, every matrix is such a view. `origin` is where place (0, 0) of line 0 is.
template <bool along_depth>
struct View {
    static constexpr bool ALONG_DEPTH = along_depth;
    using Line = int;
    const real* values;
    const Box& box;
    int origin;
    Strides strides;

    __device__ Line line(int i) const {
        return origin + i * strides.line + box.rows.first * strides.row +
               box.columns.first * strides.column;
    }

    __device__ Place find(Line start, int d) const {
        int place = d / box.inner, row = place * box.reciprocal >> 16;
        int column = place - row * box.columns.count;
        return {start + row * strides.row + column * strides.column + d % box.inner * strides.inner,
                true};
    }
};
