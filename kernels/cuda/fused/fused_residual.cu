// The end of a residual block: batch normalisation, the sum with the shortcut, and ReLU.
//
//     z = γ (x − mean) / σ + β,    y = max(z + shortcut, 0)
//
// Neither z nor the sum goes to memory. The sums for the statistics, and the second backward pass
// from dz to dx, are those of fused_norm.cu.
#include "normalizer.cuh"

extern "C" __global__ void __launch_bounds__(BLOCK, 2) norm_add_forward(
    const real* __restrict__ x, const real* __restrict__ shortcut, real* __restrict__ y,
    MAY_BE_NULL const float* __restrict__ partial, int parts, MAY_BE_NULL const real* origin,
    float* mean, float* variance, MAY_BE_NULL float* running_mean,
    MAY_BE_NULL float* running_variance, float momentum,
    MAY_BE_NULL const float* __restrict__ gamma, const float* __restrict__ beta, float eps,
    int pixels, int channels) {
    Moments moments = find_moments(partial, parts, origin, mean, variance, running_mean,
                                   running_variance, momentum, pixels, channels);
    int c = my_channel();
    if (c >= channels) return;
    Normalizer norm(moments, gamma, beta, eps);
    for_my_rows(pixels, [&](int pixel) {
        int i = pixel * channels + c;
        Values v = load(x + i), other = load(shortcut + i);
#pragma unroll
        for (int j = 0; j < WIDTH; j++) v[j] = value_of(RELU, norm.z(j, v[j]) + other[j], 0.0f);
        store_pack(y + i, v);
    });
}

// The first backward pass: dz = dy where y > 0, and 0 elsewhere. That is also the shortcut's
// gradient, so it is written out. partial (gridDim.y, 2, channels) gets Σ dz and Σ dz x̂.
extern "C" __global__ void __launch_bounds__(BLOCK, 2) norm_add_gradient_sums(
    const real* __restrict__ dy, const real* __restrict__ y, const real* __restrict__ x,
    real* __restrict__ dz, float* __restrict__ partial, const float* __restrict__ mean,
    const float* __restrict__ variance, MAY_BE_NULL const float* __restrict__ gamma,
    const float* __restrict__ beta, float eps, int pixels, int channels) {
    int c = my_channel();
    Sums sums{};
    if (c < channels) {
        Normalizer norm(stored_moments(mean, variance, channels), gamma, beta, eps);
        auto dz_of = [&](int pixel) {
            int i = pixel * channels + c;
            Values gradient = load(dy + i), kept = load(y + i);
#pragma unroll
            for (int j = 0; j < WIDTH; j++) gradient[j] *= derivative_of(RELU, kept[j], 0.0f);
            store_pack(dz + i, gradient);
            return gradient;
        };
        sums = gradient_sums<IDENTITY>(dz_of, x, norm, 0.0f, pixels, channels);
    }
    write_partial(sums, partial, channels);
}
