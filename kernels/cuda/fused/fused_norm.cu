// Batch normalisation, an activation and a max pool as one:
//
//     z = γ (x − mean) / σ + β,    y = the largest φ(z) of each window
//
// norm.cu, activation.cu and pool.cu are the plain versions. All three wait for memory, not for
// arithmetic. These kernels are faster because z and φ(z) never go to memory: the forward pass
// reads x once, and the backward pass works z out again from x.
//
// x is a matrix (pixels, channels), shared out as in slices.cuh. normalizer.cuh has the formulas.
#include "fixed_function.cuh"
#include "normalizer.cuh"
#include "winners.cuh"

// ---- The statistics ----

// partial (gridDim.y, 2, channels) gets Σ d and Σ d², for where no convolution has summed them.
// d = x − the channel's first value.
extern "C" __global__ void __launch_bounds__(BLOCK, 2) distance_sums(
    const real* __restrict__ x, float* __restrict__ partial, int pixels, int channels) {
    write_partial(sum_distances(x, pixels, channels), partial, channels);
}

// ---- Forward. The parameters from `partial` to `momentum` are those of find_moments. ----

extern "C" __global__ void __launch_bounds__(BLOCK, 2) norm_forward(
    const real* __restrict__ x, real* __restrict__ y,
    MAY_BE_NULL const float* __restrict__ partial, int parts, MAY_BE_NULL const real* origin,
    float* mean, float* variance, MAY_BE_NULL float* running_mean,
    MAY_BE_NULL float* running_variance, float momentum,
    MAY_BE_NULL const float* __restrict__ gamma, const float* __restrict__ beta, float eps,
    float slope, int pixels, int channels) {
    Moments moments = find_moments(partial, parts, origin, mean, variance, running_mean,
                                   running_variance, momentum, pixels, channels);
    int c = my_channel();
    if (c >= channels) return;
    Normalizer norm(moments, gamma, beta, eps);
    for_my_rows(pixels, [&](int pixel) {
        Values v = load(x + pixel * channels + c);
#pragma unroll
        for (int j = 0; j < WIDTH; j++) v[j] = value_of(PHI, norm.z(j, v[j]), slope);
        store_pack(y + pixel * channels + c, v);
    });
}

// In training, `winners` and `winning_x` get each window's winning cell and the x that it held.
extern "C" __global__ void __launch_bounds__(BLOCK, 2) norm_pool_forward(
    const real* __restrict__ x, real* __restrict__ y,
    MAY_BE_NULL unsigned char* __restrict__ winners, MAY_BE_NULL real* __restrict__ winning_x,
    MAY_BE_NULL const float* __restrict__ partial, int parts, MAY_BE_NULL const real* origin,
    float* mean, float* variance, MAY_BE_NULL float* running_mean,
    MAY_BE_NULL float* running_variance, float momentum,
    MAY_BE_NULL const float* __restrict__ gamma, const float* __restrict__ beta, float eps,
    float slope, Window g) {
    Moments moments = find_moments(partial, parts, origin, mean, variance, running_mean,
                                   running_variance, momentum, g.N * g.H * g.W, g.C);
    int c = my_channel();
    if (c >= g.C) return;
    Normalizer norm(moments, gamma, beta, eps);
    auto activated = [&](int j, float value) { return value_of(PHI, norm.z(j, value), slope); };
    for (int window = first_row(); window < g.N * g.P * g.Q; window += row_step()) {
        Best best = best_of(x, window, c, g, activated);
        int i = window * g.C + c;
        store_pack(y + i, best.y);
        if (!winners) continue;
        store_winners(winners + i, best);
        store_pack(winning_x + i, best.x);
    }
}

// ---- Backward, with dz = dy · φ′(z) ----

// First pass: partial (gridDim.y, 2, channels) gets ∂L/∂β = Σ dz and ∂L/∂γ = Σ dz x̂.
// After a pool only the winners have a dz, so x is `winning_x`: a quarter as much to read at 2×2.
extern "C" __global__ void __launch_bounds__(BLOCK, 2) norm_gradient_sums(
    const real* __restrict__ dy, const real* __restrict__ x, float* __restrict__ partial,
    const float* __restrict__ mean, const float* __restrict__ variance,
    MAY_BE_NULL const float* __restrict__ gamma, const float* __restrict__ beta, float eps,
    float slope, int rows, int channels) {
    int c = my_channel();
    Sums sums{};
    if (c < channels) {
        Normalizer norm(stored_moments(mean, variance, channels), gamma, beta, eps);
        auto dy_of = [&](int row) { return load(dy + row * channels + c); };
        sums = gradient_sums<PHI>(dy_of, x, norm, slope, rows, channels);
    }
    write_partial(sums, partial, channels);
}

// Second pass: dx, with no pool and with one. It also writes dgamma and dbeta.
extern "C" __global__ void __launch_bounds__(BLOCK, 2) norm_backward(
    const real* __restrict__ dy, const real* __restrict__ x, real* __restrict__ dx,
    MAY_BE_NULL const float* __restrict__ partial, int parts, bool from_batch,
    MAY_BE_NULL float* __restrict__ dgamma, MAY_BE_NULL float* __restrict__ dbeta,
    const float* __restrict__ mean, const float* __restrict__ variance,
    MAY_BE_NULL const float* __restrict__ gamma, const float* __restrict__ beta, float eps,
    float slope, int pixels, int channels) {
    int c = my_channel();
    auto dy_of = [&](int pixel) { return load(dy + pixel * channels + c); };
    auto store = [&](int pixel, const Values& v) { store_pack(dx + pixel * channels + c, v); };
    second_pass<PHI>(dy_of, store, x, partial, parts, from_batch, dgamma, dbeta, mean, variance,
                     gamma, beta, eps, slope, pixels, channels);
}

extern "C" __global__ void __launch_bounds__(BLOCK, 2) norm_pool_backward(
    const real* __restrict__ dy, const unsigned char* __restrict__ winners,
    const real* __restrict__ x, real* __restrict__ dx,
    MAY_BE_NULL const float* __restrict__ partial, int parts, bool from_batch,
    MAY_BE_NULL float* __restrict__ dgamma, MAY_BE_NULL float* __restrict__ dbeta,
    const float* __restrict__ mean, const float* __restrict__ variance,
    MAY_BE_NULL const float* __restrict__ gamma, const float* __restrict__ beta, float eps,
    float slope, Window g) {
    int c = my_channel();
    auto dy_of = [&](int pixel) { return gradient_of_pixel(dy, winners, pixel, c, g); };
    auto store = [&](int pixel, const Values& v) { store_pack(dx + pixel * g.C + c, v); };
    second_pass<PHI>(dy_of, store, x, partial, parts, from_batch, dgamma, dbeta, mean, variance,
                     gamma, beta, eps, slope, g.N * g.H * g.W, g.C);
}
