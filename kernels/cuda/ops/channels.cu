// Ops with one number for each channel: a factor to multiply by, or a sum over the pixels.
//
// x is a matrix (pixels, channels), shared out as in slices.cuh. Where each sample has numbers of
// its own, each is such a matrix, and blockIdx.z says which.
#include "slices.cuh"

// y = x · factor, in this thread's channels.
__device__ __forceinline__ void multiply(
    const real* x, const Values& factor, real* y, int pixels, int channels) {
    for_my_places(pixels, channels, [&](int i) {
        Values v = load(x + i);
#pragma unroll
        for (int j = 0; j < WIDTH; j++) v[j] *= factor[j];
        store_pack(y + i, v);
    });
}

// dx = dy · factor. It returns this thread's share of the factor's gradient, Σ dy x.
__device__ __forceinline__ Values multiply_backward(
    const real* dy, const real* x, const Values& factor, real* dx, int pixels, int channels) {
    Values sum{};
    for_my_places(pixels, channels, [&](int i) {
        Values gradient = load(dy + i), v = load(x + i);
#pragma unroll
        for (int j = 0; j < WIDTH; j++) {
            sum[j] += gradient[j] * v[j];
            gradient[j] *= factor[j];
        }
        store_pack(dx + i, gradient);
    });
    return sum;
}

// This thread's place in an array (samples, channels).
__device__ inline int my_number(int channels) { return blockIdx.z * channels + my_channel(); }

// ---- A learned factor w (channels) ----

extern "C" __global__ void __launch_bounds__(BLOCK, 2) scale_channels(
    const real* __restrict__ x, const float* __restrict__ w, real* __restrict__ y, int pixels,
    int channels) {
    int c = my_channel();
    if (c < channels) multiply(x, load_floats<WIDTH>(w + c), y, pixels, channels);
}

extern "C" __global__ void __launch_bounds__(BLOCK, 2) scale_channels_backward(
    const real* __restrict__ dy, const real* __restrict__ x, const float* __restrict__ w,
    real* __restrict__ dx, float* __restrict__ partial, int pixels, int channels) {
    int c = my_channel();
    Values dw{};
    if (c < channels)
        dw = multiply_backward(dy, x, load_floats<WIDTH>(w + c), dx, pixels, channels);
    write_partial({dw, {}}, partial, channels);
}

// ---- A gate g (samples, channels) ----

extern "C" __global__ void __launch_bounds__(BLOCK, 2) gate(
    const real* __restrict__ x, const real* __restrict__ g, real* __restrict__ y, int pixels,
    int channels) {
    if (my_channel() < channels) multiply(x, load(g + my_number(channels)), y, pixels, channels);
}

extern "C" __global__ void __launch_bounds__(BLOCK, 2) gate_backward(
    const real* __restrict__ dy, const real* __restrict__ x, const real* __restrict__ g,
    real* __restrict__ dx, float* __restrict__ partial, int pixels, int channels) {
    Values dg{};
    if (my_channel() < channels)
        dg = multiply_backward(dy, x, load(g + my_number(channels)), dx, pixels, channels);
    write_partial({dg, {}}, partial, channels);
}

// ---- The mean of each sample's map ----

extern "C" __global__ void __launch_bounds__(BLOCK, 2) map_sums(
    const real* __restrict__ x, float* __restrict__ partial, int pixels, int channels) {
    Values sum{};
    if (my_channel() < channels) {
        for_my_places(pixels, channels, [&](int i) {
            Values v = load(x + i);
#pragma unroll
            for (int j = 0; j < WIDTH; j++) sum[j] += v[j];
        });
    }
    write_partial({sum, {}}, partial, channels);
}

// Each pixel gets an equal share of dy (samples, channels).
extern "C" __global__ void __launch_bounds__(BLOCK, 2) average_backward(
    const real* __restrict__ dy, real* __restrict__ dx, int pixels, int channels) {
    if (my_channel() >= channels) return;
    Values share = load(dy + my_number(channels));
#pragma unroll
    for (int j = 0; j < WIDTH; j++) share[j] /= pixels;
    for_my_places(pixels, channels, [&](int i) { store_pack(dx + i, share); });
}

// ---- The second stage of the sums, with one block for each slice ----

// partial (parts, 2, channels) → the gradients of up to two parameters
extern "C" __global__ void __launch_bounds__(BLOCK, 2) add_partials(
    const float* __restrict__ partial, int parts, MAY_BE_NULL float* __restrict__ first,
    MAY_BE_NULL float* __restrict__ second, int channels) {
    store_sums(read_partial(partial, parts, channels), first, second, channels);
}

// partial (samples, parts, 2, channels) → totals (samples, channels): the first sum, times `factor`
extern "C" __global__ void __launch_bounds__(BLOCK, 2) sample_totals(
    const float* __restrict__ partial, int parts, real* __restrict__ totals, float factor,
    int channels) {
    Values total = read_partial(partial + blockIdx.z * parts * 2 * channels, parts, channels).first;
    if (my_channel() >= channels || threadIdx.y > 0) return;
#pragma unroll
    for (int j = 0; j < WIDTH; j++) total[j] *= factor;
    store_pack(totals + my_number(channels), total);
}
