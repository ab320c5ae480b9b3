// A matrix `part` (rows, width) is the columns from `start` on of a matrix `whole` (rows, columns).
//
// A thread copies 16 of the part's bytes if all rows are `wide` enough, or else one of its `count`
// values. Neighbouring threads take neighbouring addresses on both sides, up to a row's end.
#include "packs.cuh"

__device__ inline int my_place(bool wide) { return wide ? first_of_mine() : thread_index(); }

__device__ inline int place_in_whole(int i, Divisor width, int start, int columns) {
    return i / width * columns + start + i % width;
}

__device__ inline void copy(real* target, const real* source, bool wide) {
    if (wide)
        *(uint4*)target = *(const uint4*)source;
    else
        *target = *source;
}

extern "C" __global__ void join(
    const real* __restrict__ part, real* __restrict__ whole, Divisor width, int start, int columns,
    bool wide, int count) {
    int i = my_place(wide);
    if (i < count) copy(whole + place_in_whole(i, width, start, columns), part + i, wide);
}

extern "C" __global__ void split(
    real* __restrict__ part, const real* __restrict__ whole, Divisor width, int start, int columns,
    bool wide, int count) {
    int i = my_place(wide);
    if (i < count) copy(part + i, whole + place_in_whole(i, width, start, columns), wide);
}
