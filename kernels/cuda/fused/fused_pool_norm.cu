// A max pool that comes before batch normalisation and an activation:
//
//     x = the largest u of each window,    y = φ(γ (x − mean) / σ + β)
//
// The pool sums the statistics as it goes, so they need no pass of their own. Backward, the norm
// hands each gradient straight to its window, so ∂L/∂x never goes to memory. The passes between
// these two see only x, and are those of fused_norm.cu.
#include "fixed_function.cuh"
#include "normalizer.cuh"
#include "winners.cuh"

// partial (gridDim.y, 2, C) gets Σ d and Σ d², where d = x − the channel's first x. It is null if
// the running statistics will be used, and `winners` is null in inference.
extern "C" __global__ void __launch_bounds__(BLOCK, 2) pool_and_sum(
    const real* __restrict__ u, real* __restrict__ x,
    MAY_BE_NULL unsigned char* __restrict__ winners, MAY_BE_NULL float* __restrict__ partial,
    Window g) {
    int c = my_channel();
    Sums sums{};
    if (c < g.C) {
        auto as_it_is = [](int, float value) { return value; };
        Values origin = best_of(u, 0, c, g, as_it_is).y;  // x's first row may not be written yet
        for (int window = first_row(); window < g.N * g.P * g.Q; window += row_step()) {
            Best best = best_of(u, window, c, g, as_it_is);
            store_pack(x + window * g.C + c, best.y);
            if (winners) store_winners(winners + window * g.C + c, best);
            add_distances(sums, best.y, origin);
        }
    }
    if (partial) write_partial(sums, partial, g.C);
}

// The second backward pass: du, dgamma and dbeta.
extern "C" __global__ void __launch_bounds__(BLOCK, 2) pool_norm_backward(
    const real* __restrict__ dy, const unsigned char* __restrict__ winners,
    const real* __restrict__ x, real* __restrict__ du,
    MAY_BE_NULL const float* __restrict__ partial, int parts, bool from_batch,
    MAY_BE_NULL float* __restrict__ dgamma, MAY_BE_NULL float* __restrict__ dbeta,
    const float* __restrict__ mean, const float* __restrict__ variance,
    MAY_BE_NULL const float* __restrict__ gamma, const float* __restrict__ beta, float eps,
    float slope, Window g) {
    int c = my_channel();
    auto dy_of = [&](int window) { return load(dy + window * g.C + c); };
    auto store = [&](int window, const Values& dx) {
        spread_over_window(dx, winners, du, window, c, g);
    };
    second_pass<PHI>(dy_of, store, x, partial, parts, from_batch, dgamma, dbeta, mean, variance,
                     gamma, beta, eps, slope, g.N * g.P * g.Q, g.C);
}
