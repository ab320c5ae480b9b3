// The formulas that layer norm and group norm share. Some of a sample's values have one mean and
// one σ = √(variance + eps):
//
//     y = γ x̂ + β,    x̂ = (x − mean) / σ
#pragma once
#include "slices.cuh"

// The mean is origin + offset, where the origin is the first of those values. One float32 could
// not hold the mean exactly enough if it dwarfed the spread.
struct Statistic {
    float origin, offset, inverse_sigma;
};

__device__ __forceinline__ float x_hat(float x, const Statistic& s) {
    return (x - s.origin - s.offset) * s.inverse_sigma;
}

// With g = γ dy, the means of g and of g x̂ over the same values.
struct Means {
    float of_g, of_g_x_hat;
};

// ∂L/∂x = (g − mean(g) − x̂ · mean(g x̂)) / σ
__device__ __forceinline__ float dx_of(float g, float x, const Statistic& s, const Means& means) {
    return (g - means.of_g - x_hat(x, s) * means.of_g_x_hat) * s.inverse_sigma;
}

// Adds a pixel to ∂L/∂β = Σ dy and ∂L/∂γ = Σ dy x̂. statistic_of(j) is that of its j-th channel.
template <class StatisticOf>
__device__ __forceinline__ void add_gradients(
    Sums& sums, const Values& dy, const Values& x, StatisticOf statistic_of) {
#pragma unroll
    for (int j = 0; j < WIDTH; j++) {
        sums.first[j] += dy[j];
        sums.second[j] += dy[j] * x_hat(x[j], statistic_of(j));
    }
}
