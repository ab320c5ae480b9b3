// Work along the rows of a matrix, such as a sample's logits: a team of threads for each row.
//
// A team is blockDim.x lanes of one warp: 1, 2, 4, … or 32. They take turns at the columns, and
// combine their results by swapping registers, with no shared memory and no barrier. Every member
// ends up with the answer.
#pragma once
#include "common.cuh"
#include "real.cuh"

constexpr unsigned ALL_LANES = 0xFFFFFFFFu;

__device__ inline int my_row() { return blockIdx.x * blockDim.y + threadIdx.y; }
__device__ inline int member() { return threadIdx.x; }
__device__ inline int team_size() { return blockDim.x; }

// A bit for each lane of the warp that is in this thread's team.
__device__ inline unsigned team_lanes() {
    return ALL_LANES >> (WARP - team_size()) << (threadIdx.y * team_size() % WARP);
}

__device__ inline float sum_across_team(float value) {
    for (int distance = team_size() / 2; distance > 0; distance /= 2)
        value += __shfl_xor_sync(team_lanes(), value, distance);
    return value;
}

// A row of activations, which reads as float32.
struct Row {
    const real* values;

    __device__ float operator[](int k) const { return to_float(values[k]); }
};

struct Largest {
    int index;
    float value;
};

// The first largest of a row's values. The row is a Row or a pointer to floats.
template <class Values>
__device__ inline Largest first_largest(Values row, int count) {
    Largest best{0, row[0]};
    for (int k = member(); k < count; k += team_size())
        if (beats(row[k], best.value)) best = {k, row[k]};
    for (int distance = team_size() / 2; distance > 0; distance /= 2) {
        Largest other{__shfl_xor_sync(team_lanes(), best.index, distance),
                      __shfl_xor_sync(team_lanes(), best.value, distance)};
        bool wins_ties = other.index < best.index;
        if (wins_ties ? !beats(best.value, other.value) : beats(other.value, best.value))
            best = other;
    }
    return best;
}

// Σₖ exp(rowₖ − largest): the denominator of softmax, shifted so that no term overflows.
__device__ inline float sum_of_exponentials(Row row, int count, float largest) {
    float sum = 0.0f;
    for (int k = member(); k < count; k += team_size()) sum += expf(row[k] - largest);
    return sum_across_team(sum);
}
