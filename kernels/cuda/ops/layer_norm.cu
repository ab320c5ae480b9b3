// Layer normalisation: each row of x (rows, channels) has a Statistic of its own (statistic.cuh).
//
// The rows are many and short, so a small team of threads takes each (rows.cuh). The team goes
// through its row several times, but only the first time does it wait for more than the cache.
#include "rows.cuh"
#include "statistic.cuh"

// Calls visit(c) with the first channel of each of this member's packs.
template <class Visit>
__device__ __forceinline__ void for_my_packs(int channels, Visit visit) {
#pragma unroll 2
    for (int c = member() * WIDTH; c < channels; c += team_size() * WIDTH) visit(c);
}

// The mean of term(x) over a row.
template <class Term>
__device__ __forceinline__ float mean_of(const real* row, int channels, Term term) {
    float sum = 0.0f;
    for_my_packs(channels, [&](int c) {
        Values v = load(row + c);
#pragma unroll
        for (int j = 0; j < WIDTH; j++) sum += term(v[j]);
    });
    return sum_across_team(sum) / channels;
}

__device__ __forceinline__ Statistic statistic_of(const real* row, int channels, float eps) {
    float origin = to_float(row[0]);
    float offset = mean_of(row, channels, [&](float x) { return x - origin; });
    float variance = mean_of(row, channels, [&](float x) { return square(x - origin - offset); });
    return {origin, offset, rsqrtf(variance + eps)};
}

extern "C" __global__ void layer_norm(
    const real* __restrict__ x, const float* __restrict__ gamma, const float* __restrict__ beta,
    real* __restrict__ y, Statistic* __restrict__ statistics, float eps, int rows, int channels) {
    if (my_row() >= rows) return;
    int start = my_row() * channels;
    Statistic s = statistic_of(x + start, channels, eps);
    if (member() == 0) statistics[my_row()] = s;
    for_my_packs(channels, [&](int c) {
        Values v = load(x + start + c);
        Values gain = load_floats<WIDTH>(gamma + c), shift = load_floats<WIDTH>(beta + c);
#pragma unroll
        for (int j = 0; j < WIDTH; j++) v[j] = gain[j] * x_hat(v[j], s) + shift[j];
        store_pack(y + start + c, v);
    });
}

extern "C" __global__ void layer_norm_backward(
    const real* __restrict__ dy, const real* __restrict__ x,
    const Statistic* __restrict__ statistics, const float* __restrict__ gamma,
    real* __restrict__ dx, int rows, int channels) {
    if (my_row() >= rows) return;
    int start = my_row() * channels;
    Statistic s = statistics[my_row()];
    auto g_at = [&](int c) {  // g = γ dy
        Values g = load(dy + start + c), gain = load_floats<WIDTH>(gamma + c);
#pragma unroll
        for (int j = 0; j < WIDTH; j++) g[j] *= gain[j];
        return g;
    };

    float sum = 0.0f, weighted = 0.0f;
    for_my_packs(channels, [&](int c) {
        Values g = g_at(c), v = load(x + start + c);
#pragma unroll
        for (int j = 0; j < WIDTH; j++) sum += g[j], weighted += g[j] * x_hat(v[j], s);
    });
    Means means{sum_across_team(sum) / channels, sum_across_team(weighted) / channels};

    for_my_packs(channels, [&](int c) {
        Values g = g_at(c), v = load(x + start + c);
#pragma unroll
        for (int j = 0; j < WIDTH; j++) v[j] = dx_of(g[j], v[j], s, means);
        store_pack(dx + start + c, v);
    });
}

// partial (gridDim.y, 2, channels) gets ∂L/∂β and ∂L/∂γ. These sums run down the columns, so the
// threads are shared out as in slices.cuh.
extern "C" __global__ void __launch_bounds__(BLOCK, 2) layer_gradient_sums(
    const real* __restrict__ dy, const real* __restrict__ x,
    const Statistic* __restrict__ statistics, float* __restrict__ partial, int rows, int channels) {
    int c = my_channel();
    Sums sums{};
    if (c < channels) {
        for_my_rows(rows, [&](int row) {
            int i = row * channels + c;
            add_gradients(sums, load(dy + i), load(x + i), [&](int) { return statistics[row]; });
        });
    }
    write_partial(sums, partial, channels);
}
