// How the matrix products (implicit.cuh) take a convolution with groups.
//
// Seen as a matrix (filters, channels), its weights are blocks along a diagonal, with zeros beside
// them. A product for each block would be far too thin: ResNeXt has blocks of 4 by 4. A product for
// the whole matrix would be nearly all zeros. Between the two, the 64 filters of a tile take only
// the `band` of channels that their groups cover:
//
//                    channels →
//                 ┌─────────┐
//     one tile's  │ ██ 0  0 │
//     filters     │ 0  ██ 0 │
//                 │ 0  0  ██│
//                 └─────────┼─────────┐
//     the next              │ ██ 0  0 │
//
// banded.cu writes the weights out in that form, zeros and all, and the product is then an
// ordinary one with the band for its channels. For dx, filters and channels change roles.
// With one group, the band is all the channels.
//
// The zeros have a price. ResNeXt 32×4d has bands of 64 channels throughout, so its four stages
// multiply 16, 8, 4 and 2 times as much as their definition asks. And as 0 · NaN is NaN, a NaN in
// one group can reach the others of its band.
#pragma once
#include "common.cuh"

constexpr int BAND_LINES = 64;  // filters that share a band, as in problem.py
constexpr int BAND_MULTIPLE = 8;  // a band starts at a multiple of this, for 16-byte loads

struct Band {
    Divisor width;
    Divisor group_lines, group_width;  // one group's filters, and its channels
    int last_start;                    // from which the band still fits into the channels
};

// The first channel of a filter's group.
__device__ __forceinline__ int group_start(const Band& band, int line) {
    return line / band.group_lines * band.group_width;
}

// The first channel of a filter's band.
__device__ __forceinline__ int band_start(const Band& band, int line) {
    return min(group_start(band, line & -BAND_LINES) & -BAND_MULTIPLE, band.last_start);
}
