// Moves a grouped convolution's weights w (K, R, S, C / groups) into the form of band.cuh, and
// their gradient out of it. One thread takes each value of the result.
#include "band.cuh"
#include "real.cuh"
#include "window.cuh"

// The weight that joins filter k to channel c at a tap. It is 0 if they are in different groups.
__device__ inline real weight_of(
    const real* w, int k, int r, int s, int c, int filters, int channels, const Window& g) {
    int own = c - k / filters * channels;  // `filters` and `channels` are those of one group
    return within(own, channels) ? w[((k * g.R + r) * g.S + s) * channels + own] : to_real(0.0f);
}

// banded (K, R, S, the band of channels), for the forward product
extern "C" __global__ void band_of_channels(
    const real* __restrict__ w, real* __restrict__ banded, Window g, Band band) {
    int i = thread_index();
    if (i >= g.K * g.R * g.S * band.width) return;
    auto [k, r, s, place] = cell_at(i, g.R, g.S, band.width);
    int c = band_start(band, k) + place;
    banded[i] = weight_of(w, k, r, s, c, band.group_lines, band.group_width, g);
}

// banded (the band of filters, R, S, C), for dx
extern "C" __global__ void band_of_filters(
    const real* __restrict__ w, real* __restrict__ banded, Window g, Band band) {
    int i = thread_index();
    if (i >= band.width * g.R * g.S * g.C) return;
    auto [place, r, s, c] = cell_at(i, g.R, g.S, g.C);
    int k = band_start(band, c) + place;
    banded[i] = weight_of(w, k, r, s, c, band.group_width, band.group_lines, g);
}

// The product for dw also gives gradients for the zeros. This keeps those of the real weights.
extern "C" __global__ void out_of_band(
    const float* __restrict__ banded, float* __restrict__ dw, Window g, Band band) {
    int i = thread_index();
    if (i >= g.K * g.R * g.S * band.group_width) return;
    auto [k, r, s, own] = cell_at(i, g.R, g.S, band.group_width);
    int place = group_start(band, k) + own - band_start(band, k);
    dw[i] = banded[((k * g.R + r) * g.S + s) * band.width + place];
}
