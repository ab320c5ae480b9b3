// Batch normalisation, an activation and a max pool as one:
//
//     z = γ (x − mean) / σ + β,    y = the largest φ(z) of each window
//
// norm.cu, elementwise.cu and pool.cu are the plain versions. All three wait for memory, not for
// arithmetic. These kernels are faster because z and φ(z) never go to memory: the forward pass
// reads x once, and the backward pass works z out again from x.
//
// x is a matrix (pixels, channels), shared out as in slices.cuh. normalizer.cuh has the formulas.
#include "normalizer.cuh"
#include "winners.cuh"

// φ, as its number in functions.cuh. Fixing it when compiling leaves the loops without branches.
#ifndef FUNCTION
#define FUNCTION 0
#endif
constexpr Function PHI = (Function)FUNCTION;

// ---- The statistics ----

// partial (gridDim.y, 2, channels) gets Σ d and Σ d², for where no convolution has summed them.
// d = x − the channel's first value.
extern "C" __global__ void __launch_bounds__(BLOCK, 2) distance_sums(
    const real* __restrict__ x, float* __restrict__ partial, int pixels, int channels) {
    int c = my_channel();
    Sums sums{};
    if (c < channels) {
        Values origin = load(x + c);
        for_my_rows(pixels, [&](int pixel) {
            add_distances(sums, load(x + pixel * channels + c), origin);
        });
    }
    write_partial(sums, partial, channels);
}

// Each channel's mean and biased variance from partial (parts, 2, channels), one block for each
// column (columns.cuh). The sums are of x − origin; a convolution's have no origin. The variance is
// the small difference of two large numbers, so it is worked out in float64.
extern "C" __global__ void statistics(
    const float* __restrict__ partial, MAY_BE_NULL const real* __restrict__ origin,
    float* __restrict__ mean, float* __restrict__ variance, MAY_BE_NULL float* running_mean,
    MAY_BE_NULL float* running_variance, float momentum, int parts, int pixels, int channels) {
    int c = my_column();
    double sum = 0, squares = 0;
    if (c < channels) {
#pragma unroll 4
        for (int part = threadIdx.y; part < parts; part += blockDim.y) {
            sum += partial[2 * part * channels + c];
            squares += partial[(2 * part + 1) * channels + c];
        }
    }
    double average = sum_down_block(sum) / pixels;
    double spread = sum_down_block(squares) / pixels - average * average;
    if (c >= channels || threadIdx.y > 0) return;
    mean[c] = average + (origin ? to_float(origin[c]) : 0.0f);
    variance[c] = spread < 0 ? 0 : spread;  // rounding can take a constant channel below 0

    if (!running_mean) return;
    float keep = 1.0f - momentum, unbiased = pixels / (pixels - 1.0f);
    running_mean[c] = blended(running_mean + c, keep, mean[c], momentum);
    running_variance[c] = blended(running_variance + c, keep, variance[c] * unbiased, momentum);
}

// ---- Forward ----

extern "C" __global__ void __launch_bounds__(BLOCK, 2) norm_forward(
    const real* __restrict__ x, real* __restrict__ y, const float* __restrict__ mean,
    const float* __restrict__ variance, MAY_BE_NULL const float* __restrict__ gamma,
    const float* __restrict__ beta, float eps, float slope, int pixels, int channels) {
    int c = my_channel();
    if (c >= channels) return;
    Normalizer norm(mean, variance, gamma, beta, eps);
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
    const float* __restrict__ mean, const float* __restrict__ variance,
    MAY_BE_NULL const float* __restrict__ gamma, const float* __restrict__ beta, float eps,
    float slope, Window g) {
    int c = my_channel();
    if (c >= g.C) return;
    Normalizer norm(mean, variance, gamma, beta, eps);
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
        Normalizer norm(mean, variance, gamma, beta, eps);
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
    Sums sums = finish_sums(partial, dgamma, dbeta, parts, channels);
    int c = my_channel();
    if (c >= channels) return;
    Normalizer norm(mean, variance, gamma, beta, eps);
    auto dy_of = [&](int pixel) { return load(dy + pixel * channels + c); };
    auto store = [&](int pixel, const Values& v) { store_pack(dx + pixel * channels + c, v); };
    write_dx<PHI>(dy_of, store, x, norm, sums, slope, from_batch, pixels, channels);
}

extern "C" __global__ void __launch_bounds__(BLOCK, 2) norm_pool_backward(
    const real* __restrict__ dy, const unsigned char* __restrict__ winners,
    const real* __restrict__ x, real* __restrict__ dx,
    MAY_BE_NULL const float* __restrict__ partial, int parts, bool from_batch,
    MAY_BE_NULL float* __restrict__ dgamma, MAY_BE_NULL float* __restrict__ dbeta,
    const float* __restrict__ mean, const float* __restrict__ variance,
    MAY_BE_NULL const float* __restrict__ gamma, const float* __restrict__ beta, float eps,
    float slope, Window g) {
    Sums sums = finish_sums(partial, dgamma, dbeta, parts, g.C);
    int c = my_channel();
    if (c >= g.C) return;
    Normalizer norm(mean, variance, gamma, beta, eps);
    auto dy_of = [&](int pixel) { return gradient_of_pixel(dy, winners, pixel, c, g); };
    auto store = [&](int pixel, const Values& v) { store_pack(dx + pixel * g.C + c, v); };
    write_dx<PHI>(dy_of, store, x, norm, sums, slope, from_batch, g.N * g.H * g.W, g.C);
}
