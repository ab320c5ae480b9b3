// The optimizers, with PyTorch's formulas, and gradient clipping.
//
// The whole update is one launch, which reads and writes each weight and its state once, four
// values a thread. While it holds a new weight it also writes the 16-bit mirror that convolutions
// read. The learning rate and the step come from the clock.
#include "columns.cuh"
#include "four.cuh"
#include "loss_scale.cuh"
#include "real.cuh"

// See Segment in cnnlab/backends/types.py.
struct Segment {
    int start, stop;
    float lr_factor, weight_decay;
};

// Calls update(j, segment) for each of this thread's four weights that lies in a segment. The table
// is in order, so halving it finds the first one's.
template <class Update>
__device__ __forceinline__ void for_my_weights(const Segment* table, int segments, Update update) {
    int index = 0;
    for (int last = segments - 1; index < last;) {
        int middle = (index + last) / 2;
        if (table[middle].stop <= first_of_four()) index = middle + 1;
        else last = middle;
    }
    Segment segment = table[index];
#pragma unroll
    for (int j = 0; j < 4; j++) {
        int i = first_of_four() + j;
        while (segment.stop <= i && index + 1 < segments) segment = table[++index];
        if (segment.start <= i && i < segment.stop) update(j, segment);
    }
}

// The mirror is laid out like the weights, so it is aligned wherever they are.
__device__ __forceinline__ void store_weights(float* weights, real* mirror, int count, Four w) {
    store_four(weights, count, w);
    if (!mirror) return;
    int i = first_of_four();
    if (fits_one_access(weights, count)) {
        *(FourReals*)(mirror + i) = to_four_reals(make_float4(w[0], w[1], w[2], w[3]));
        return;
    }
    for (int j = 0; j < 4; j++)
        if (i + j < count) mirror[i + j] = to_real(w[j]);
}

// g ← g + decay · w;  v ← momentum · v + g;  w ← w − lr · (v, or Nesterov's g + momentum · v)
extern "C" __global__ void sgd(
    float* __restrict__ weights, MAY_BE_NULL real* __restrict__ mirror,
    const float* __restrict__ gradients, MAY_BE_NULL float* __restrict__ velocity,
    const Segment* __restrict__ table, int segments, const Tick* __restrict__ clock,
    MAY_BE_NULL const float* __restrict__ loss_scale, float momentum, bool nesterov, int count) {
    float unscale = unscale_of(loss_scale), lr = clock->lr;
    if (unscale == 0.0f) return;
    Four w = load_four(weights, count), g = load_four(gradients, count);
    Four v = velocity ? load_four(velocity, count) : Four{};
    for_my_weights(table, segments, [&](int j, Segment segment) {
        g[j] = unscale * g[j] + segment.weight_decay * w[j];
        v[j] = momentum * v[j] + g[j];
        w[j] -= lr * segment.lr_factor * (nesterov ? g[j] + momentum * v[j] : v[j]);
    });
    store_weights(weights, mirror, count, w);
    if (velocity) store_four(velocity, count, v);
}

// 1 − βᵗ from rate = 1 − β. A float holds 0.001 more exactly than it holds 1 − 0.999.
__device__ inline float bias_correction(float rate, int t) { return -expm1f(t * log1pf(-rate)); }

// m ← β₁ m + (1 − β₁) g;  v ← β₂ v + (1 − β₂) g²;  w ← w − lr · m̂ / (√v̂ + eps), where a hat
// divides by 1 − βᵗ. Adam adds the decay to the gradient; AdamW (`decoupled`) shrinks the weight.
extern "C" __global__ void adam(
    float* __restrict__ weights, MAY_BE_NULL real* __restrict__ mirror,
    const float* __restrict__ gradients, float* __restrict__ mean, float* __restrict__ square,
    const Segment* __restrict__ table, int segments, const Tick* __restrict__ clock,
    MAY_BE_NULL const float* __restrict__ loss_scale, float rate1, float rate2, float eps,
    bool decoupled, int count) {
    float unscale = unscale_of(loss_scale);
    if (unscale == 0.0f) return;
    Four w = load_four(weights, count), g = load_four(gradients, count);
    Four m = load_four(mean, count), v = load_four(square, count);
    // A skipped step has added nothing to m and v, so it does not count.
    int t = clock->step - (loss_scale ? (int)loss_scale[SKIPPED_STEPS] : 0);
    float unbias1 = 1.0f / bias_correction(rate1, t), unbias2 = 1.0f / bias_correction(rate2, t);
    for_my_weights(table, segments, [&](int j, Segment segment) {
        float lr = clock->lr * segment.lr_factor;
        g[j] *= unscale;
        if (decoupled) w[j] -= lr * segment.weight_decay * w[j];
        else g[j] += segment.weight_decay * w[j];
        m[j] = (1.0f - rate1) * m[j] + rate1 * g[j];
        v[j] = (1.0f - rate2) * v[j] + rate2 * g[j] * g[j];
        w[j] -= lr * unbias1 * m[j] / (sqrtf(v[j] * unbias2) + eps);
    });
    store_weights(weights, mirror, count, w);
    store_four(mean, count, m);
    store_four(square, count, v);
}

// g ← g + decay · w;  s ← α s + (1 − α) g²;  v ← momentum · v + g / (√s + eps);  w ← w − lr · v,
// where rate = 1 − α.
extern "C" __global__ void rmsprop(
    float* __restrict__ weights, MAY_BE_NULL real* __restrict__ mirror,
    const float* __restrict__ gradients, float* __restrict__ square,
    MAY_BE_NULL float* __restrict__ velocity, const Segment* __restrict__ table, int segments,
    const Tick* __restrict__ clock, MAY_BE_NULL const float* __restrict__ loss_scale, float rate,
    float eps, float momentum, int count) {
    float unscale = unscale_of(loss_scale), lr = clock->lr;
    if (unscale == 0.0f) return;
    Four w = load_four(weights, count), g = load_four(gradients, count);
    Four s = load_four(square, count), v = velocity ? load_four(velocity, count) : Four{};
    for_my_weights(table, segments, [&](int j, Segment segment) {
        g[j] = unscale * g[j] + segment.weight_decay * w[j];
        s[j] = (1.0f - rate) * s[j] + rate * g[j] * g[j];
        v[j] = momentum * v[j] + g[j] / (sqrtf(s[j]) + eps);
        w[j] -= lr * segment.lr_factor * v[j];
    });
    store_weights(weights, mirror, count, w);
    store_four(square, count, s);
    if (velocity) store_four(velocity, count, v);
}

// Clipping sees the gradients as one long column. First stage: partial (gridDim.y,) gets Σ g².
// It is summed in float64, because the square of a gradient that needs clipping may overflow.
extern "C" __global__ void sum_of_squares(
    const float* __restrict__ gradients, double* __restrict__ partial, int count) {
    double sum = 0;
#pragma unroll 4
    for (int i = first_row(); i < count; i += row_step())
        sum += (double)gradients[i] * gradients[i];
    sum = sum_down_block(sum);
    if (threadIdx.y == 0) partial[blockIdx.y] = sum;
}

// g ← g · min(1, max_norm / (‖g‖ + 1e-6)), where ‖g‖ leaves out the loss scale. Every block adds
// up the partial sums for itself, in the same order, which saves a launch.
extern "C" __global__ void clip(
    float* __restrict__ gradients, const double* __restrict__ partial,
    MAY_BE_NULL const float* __restrict__ loss_scale, float max_norm, int count) {
    double sum = 0;
    for (unsigned part = threadIdx.y; part < gridDim.y; part += blockDim.y) sum += partial[part];
    float factor = max_norm / (sqrt(sum_down_block(sum)) / factor_of(loss_scale) + 1e-6);
    if (factor >= 1.0f) return;
#pragma unroll 4
    for (int i = first_row(); i < count; i += row_step()) gradients[i] *= factor;
}
