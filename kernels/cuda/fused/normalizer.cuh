// The formulas of batch normalisation, for the fused kernels:  z = γ x̂ + β,  x̂ = (x − mean) / σ
//
// x is a matrix (pixels, channels), shared out as in slices.cuh.
#pragma once
#include "functions.cuh"
#include "slices.cuh"

// Those of a thread's channels. The variance is the biased one.
struct Moments {
    Values mean, variance;
};

__device__ __forceinline__ Moments stored_moments(
    const float* mean, const float* variance, int channels) {
    Moments moments;
#pragma unroll
    for (int j = 0; j < WIDTH; j++) {
        int c = min(my_channel() + j, channels - 1);  // a slice may be short
        moments.mean[j] = mean[c], moments.variance[j] = variance[c];
    }
    return moments;
}

// The moments that a forward pass normalises with. Every thread of the block must call it.
//
// With no `partial` they are the stored ones. Otherwise partial (parts, 2, channels) has the
// batch's Σ d and Σ d², where d = x − `origin`, or x itself if a convolution has summed them. Each
// block finishes these sums for itself, which saves a launch. One thread for each channel also
// stores the moments for the backward pass, and moves the running averages as Backend.statistics
// does.
__device__ __forceinline__ Moments find_moments(
    const float* partial, int parts, const real* origin, float* mean, float* variance,
    float* running_mean, float* running_variance, float momentum, int pixels, int channels) {
    if (!partial) return stored_moments(mean, variance, channels);
    Sums sums = read_partial(partial, parts, channels);
    Moments moments{};
    if (my_channel() >= channels) return moments;
    float keep = 1.0f - momentum, share = 1.0f / pixels, unbiased = pixels / (pixels - 1.0f);
#pragma unroll
    for (int j = 0; j < WIDTH; j++) {
        int c = my_channel() + j;
        float average = sums.first[j] * share, spread = sums.second[j] * share - average * average;
        float m = moments.mean[j] = average + (origin ? to_float(origin[c]) : 0.0f);
        float v = moments.variance[j] = spread < 0.0f ? 0.0f : spread;  // rounding can go below 0
        if (first_row() > 0) continue;
        mean[c] = m, variance[c] = v;
        if (!running_mean) continue;
        running_mean[c] = blended(running_mean + c, keep, m, momentum);
        running_variance[c] = blended(running_variance + c, keep, v * unbiased, momentum);
    }
    return moments;
}

// The constants of a thread's channels.
struct Normalizer {
    Values centre, inverse_sigma, gain, shift;

    __device__ __forceinline__ Normalizer(
        const Moments& moments, const float* gamma, const float* beta, float eps) {
#pragma unroll
        for (int j = 0; j < WIDTH; j++) {
            int c = my_channel() + j;
            centre[j] = moments.mean[j], shift[j] = beta[c];
            inverse_sigma[j] = rsqrtf(moments.variance[j] + eps);
            gain[j] = (gamma ? gamma[c] : 1.0f) * inverse_sigma[j];
        }
    }

    // Both passes must round alike, or they could disagree on which side of 0 a value lies.
    __device__ float z(int j, float x) const { return fmaf(x - centre[j], gain[j], shift[j]); }
};

// ---- Backward. dy_of(pixel) is the gradient that reaches φ(z), and dz = dy · φ′(z). ----

// First pass: this thread's share of ∂L/∂β = Σ dz and ∂L/∂γ = Σ dz x̂.
template <Function phi, class Gradient>
__device__ __forceinline__ Sums gradient_sums(
    Gradient dy_of, const real* x, const Normalizer& norm, float slope, int pixels, int channels) {
    int c = my_channel();
    Sums sums{};
    for_my_rows(pixels, [&](int pixel) {
        Values gradient = dy_of(pixel), v = load(x + pixel * channels + c);
#pragma unroll
        for (int j = 0; j < WIDTH; j++) {
            float dz = gradient[j] * derivative_at(phi, norm.z(j, v[j]), slope);
            sums.first[j] += dz;
            sums.second[j] += dz * (v[j] - norm.centre[j]);
        }
    });
#pragma unroll
    for (int j = 0; j < WIDTH; j++) sums.second[j] *= norm.inverse_sigma[j];
    return sums;
}

// Finishes the first pass's sums; one thread for each channel also writes them out. Every thread of
// the block must call it. There are two cases with no `partial`. A frozen layer needs no sums. And
// a small map has one block for each slice, which makes the first pass itself and saves its launch.
template <class FirstPass>
__device__ __forceinline__ Sums finish_sums(
    FirstPass first_pass, const float* partial, float* dgamma, float* dbeta, int parts,
    int channels) {
    Sums sums{};
    if (partial)
        sums = read_partial(partial, parts, channels);
    else if (dbeta)
        sums = sum_over_block(my_channel() < channels ? first_pass() : Sums{});
    store_sums(sums, dbeta, dgamma, channels);
    return sums;
}

// Second pass: dx = γ/σ · (dz − (∂L/∂β + x̂ ∂L/∂γ) / pixels). The last two terms are the paths
// through the mean and the variance, so they are there only if those came from this batch.
// store(pixel, dx) takes each result.
template <Function phi, class Gradient, class Store>
__device__ __forceinline__ void write_dx(
    Gradient dy_of, Store store, const real* x, const Normalizer& norm, Sums sums, float slope,
    bool from_batch, int pixels, int channels) {
    int c = my_channel();
    // `indirect(j, x)` is what those two paths take from dz. Choosing it outside the loop leaves no
    // branch between the loads.
    auto write = [&](auto indirect) {
        for_my_rows(pixels, [&](int pixel) {
            Values gradient = dy_of(pixel), v = load(x + pixel * channels + c);
#pragma unroll
            for (int j = 0; j < WIDTH; j++) {
                float dz = gradient[j] * derivative_at(phi, norm.z(j, v[j]), slope);
                gradient[j] = norm.gain[j] * (dz - indirect(j, v[j]));
            }
            store(pixel, gradient);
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

// All that is left of the backward pass, in a kernel with the parameters of these names.
template <Function phi, class Gradient, class Store>
__device__ __forceinline__ void second_pass(
    Gradient dy_of, Store store, const real* x, const float* partial, int parts, bool from_batch,
    float* dgamma, float* dbeta, const float* mean, const float* variance, const float* gamma,
    const float* beta, float eps, float slope, int pixels, int channels) {
    auto norm = [&] {
        return Normalizer(stored_moments(mean, variance, channels), gamma, beta, eps);
    };
    auto first_pass = [&] { return gradient_sums<phi>(dy_of, x, norm(), slope, pixels, channels); };
    Sums sums = finish_sums(first_pass, partial, dgamma, dbeta, parts, channels);
    if (my_channel() < channels)
        write_dx<phi>(dy_of, store, x, norm(), sums, slope, from_batch, pixels, channels);
}
