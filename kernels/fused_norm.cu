// Batch normalisation, an activation and a max pool as one:
//
//     z = γ (x − mean) / σ + β,    y = the largest φ(z) of each window
//
// norm.cu, elementwise.cu and pool.cu are the plain versions. All three wait for memory, not for
// arithmetic. These kernels are faster because z and φ(z) never go to memory: the forward pass
// reads x once, and the backward pass works z out again from x.
//
// x is a matrix (pixels, channels), shared out as in slices.cuh.
#include "functions.cuh"
#include "winners.cuh"

// φ, as its number in functions.cuh. Fixing it when compiling leaves the loops without branches.
#ifndef FUNCTION
#define FUNCTION 0
#endif
constexpr Function PHI = (Function)FUNCTION;

// ---- The statistics ----

// partial (gridDim.y, 2, channels) gets Σ d and Σ d², for where no convolution has summed them.
// d = x − the channel's first value, which stays small even if the mean dwarfs the spread.
extern "C" __global__ void __launch_bounds__(BLOCK, 2) distance_sums(
    const real* __restrict__ x, float* __restrict__ partial, int pixels, int channels) {
    int c = my_channel();
    Sums sums{};
    if (c < channels) {
        Values origin = load(x + c);
        for_my_rows(pixels, [&](int pixel) {
            Values v = load(x + pixel * channels + c);
#pragma unroll
            for (int j = 0; j < WIDTH; j++) {
                float d = v[j] - origin[j];
                sums.first[j] += d;
                sums.second[j] += d * d;
            }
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

// The constants of a thread's channels.
struct Normalizer {
    Values centre, inverse_sigma, gain, shift;

    __device__ __forceinline__ Normalizer(
        const float* mean, const float* variance, const float* gamma, const float* beta,
        float eps) {
#pragma unroll
        for (int j = 0; j < WIDTH; j++) {
            int c = my_channel() + j;
            centre[j] = mean[c], shift[j] = beta[c];
            inverse_sigma[j] = rsqrtf(variance[c] + eps);
            gain[j] = (gamma ? gamma[c] : 1.0f) * inverse_sigma[j];
        }
    }

    // Both passes must round alike, or they could disagree on which side of 0 a value lies.
    __device__ float z(int j, float x) const { return fmaf(x - centre[j], gain[j], shift[j]); }
};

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
        for_my_rows(rows, [&](int row) {
            Values gradient = load(dy + row * channels + c), v = load(x + row * channels + c);
#pragma unroll
            for (int j = 0; j < WIDTH; j++) {
                float dz = gradient[j] * derivative_at(PHI, norm.z(j, v[j]), slope);
                sums.first[j] += dz;
                sums.second[j] += dz * (v[j] - norm.centre[j]);
            }
        });
#pragma unroll
        for (int j = 0; j < WIDTH; j++) sums.second[j] *= norm.inverse_sigma[j];
    }
    write_partial(sums, partial, channels);
}

// Second pass: dx = γ/σ · (dz − (∂L/∂β + x̂ ∂L/∂γ) / pixels). The last two terms are the paths
// through the mean and the variance, so they are there only if those came from this batch.
// dy_of(pixel) is the gradient that reaches φ(z).
template <class Gradient>
__device__ __forceinline__ void write_dx(
    Gradient dy_of, const real* x, real* dx, const Normalizer& norm, Sums sums, float slope,
    bool from_batch, int pixels, int channels) {
    int c = my_channel();
    // `indirect(j, x)` is what those two paths take from dz. Choosing it outside the loop leaves no
    // branch between the loads.
    auto write = [&](auto indirect) {
        for_my_rows(pixels, [&](int pixel) {
            Values gradient = dy_of(pixel), v = load(x + pixel * channels + c);
#pragma unroll
            for (int j = 0; j < WIDTH; j++) {
                float dz = gradient[j] * derivative_at(PHI, norm.z(j, v[j]), slope);
                gradient[j] = norm.gain[j] * (dz - indirect(j, v[j]));
            }
            store_pack(dx + pixel * channels + c, gradient);
        });
    };
    if (!from_batch) return write([](int, float) { return 0.0f; });

    float share = 1.0f / pixels;
    Values level, tilt;
#pragma unroll
    for (int j = 0; j < WIDTH; j++) {
        level[j] = share * sums.first[j];
        tilt[j] = share * sums.second[j] * norm.inverse_sigma[j];
    }
    write([&](int j, float value) { return level[j] + (value - norm.centre[j]) * tilt[j]; });
}

// Finishes the first pass's sums; one thread for each channel also writes them out. A frozen layer
// has no first pass, and so no parts.
__device__ __forceinline__ Sums finish_sums(
    const float* partial, float* dgamma, float* dbeta, int parts, int channels) {
    Sums sums = read_partial(partial, parts, channels);
    int c = my_channel();
    if (c >= channels || first_row() > 0) return sums;
#pragma unroll
    for (int j = 0; j < WIDTH; j++) {
        if (dbeta) dbeta[c + j] = sums.first[j];
        if (dgamma) dgamma[c + j] = sums.second[j];
    }
    return sums;
}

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
    write_dx(dy_of, x, dx, norm, sums, slope, from_batch, pixels, channels);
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
    write_dx(dy_of, x, dx, norm, sums, slope, from_batch, g.N * g.H * g.W, g.C);
}
