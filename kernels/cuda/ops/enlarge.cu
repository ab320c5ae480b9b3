// Upsampling, with a thread for a few channels (width.cuh) of each pixel that is written. The
// formulas stand with the layer.
#include "width.cuh"
#include "window.cuh"

// Along one axis, the two old cells that a new one mixes. With `nearest` the second has no share.
struct Parents {
    int own, other;
    float share;  // of the other

    __device__ Parents(int cell, Divisor factor, int old_size, bool bilinear) : own(cell / factor) {
        float leaning = bilinear ? (cell % factor + 0.5f) / factor.value - 0.5f : 0.0f;
        other = min(max(own + (leaning > 0.0f) - (leaning < 0.0f), 0), old_size - 1);
        share = fabsf(leaning);
    }

    __device__ Values mix(Values at_own, const Values& at_other) const {
#pragma unroll
        for (int j = 0; j < WIDTH; j++) at_own[j] += share * (at_other[j] - at_own[j]);
        return at_own;
    }

    __device__ float share_of(int old) const {
        return (old == own ? 1.0f - share : 0.0f) + (old == other ? share : 0.0f);
    }
};

// y is (any, H, W, C).
extern "C" __global__ void upsample(
    const real* __restrict__ x, real* __restrict__ y, Divisor H, Divisor W, Divisor C,
    Divisor factor, bool bilinear, int count) {
    int i = WIDTH * thread_index();
    if (i >= count) return;
    Cell cell = cell_at(i, H, W, C);
    int P = H.value / factor, Q = W.value / factor;
    Parents rows(cell.row, factor, P, bilinear), columns(cell.column, factor, Q, bilinear);
    auto at = [&](int p, int q) { return load(x + ((cell.n * P + p) * Q + q) * C + cell.channel); };
    auto across = [&](int p) { return columns.mix(at(p, columns.own), at(p, columns.other)); };
    store_pack(y + i, bilinear ? rows.mix(across(rows.own), across(rows.other))
                               : at(rows.own, columns.own));
}

// dx is (any, P, Q, C). Each thread fetches what is owed to its cell, so no two write to one place.
extern "C" __global__ void upsample_backward(
    const real* __restrict__ dy, real* __restrict__ dx, Divisor P, Divisor Q, Divisor C,
    Divisor factor, bool bilinear, int count) {
    int i = WIDTH * thread_index();
    if (i >= count) return;
    Cell cell = cell_at(i, P, Q, C);
    int H = P * factor.value, W = Q * factor.value, reach = bilinear ? factor.value / 2 : 0;
    int top = cell.row * factor.value, left = cell.column * factor.value;
    Values sum{};
    for (int h = max(top - reach, 0); h < min(top + factor + reach, H); h++) {
        float down = Parents(h, factor, P, bilinear).share_of(cell.row);
        for (int w = max(left - reach, 0); w < min(left + factor + reach, W); w++) {
            float share = down * Parents(w, factor, Q, bilinear).share_of(cell.column);
            add_scaled(sum, share, load(dy + ((cell.n * H + h) * W + w) * C + cell.channel));
        }
    }
    store_pack(dx + i, sum);
}

extern "C" __global__ void add_bias(real* y, const float* __restrict__ b, Divisor C, int count) {
    int i = WIDTH * thread_index();
    if (i >= count) return;
    Values sum = load(y + i);
    add_scaled(sum, 1.0f, load_floats<WIDTH>(b + i % C));
    store_pack(y + i, sum);
}
