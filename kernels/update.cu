// The optimizers, with PyTorch's formulas, and gradient clipping.
//
// An update reads and writes each weight and its state once, four values a thread. The learning
// rate and the step come from the clock.
#include "columns.cuh"
#include "four.cuh"

// g ← g + decay · w;  v ← momentum · v + g;  w ← w − lr · (v, or Nesterov's g + momentum · v)
extern "C" __global__ void sgd(
    float* __restrict__ weights, const float* __restrict__ gradients,
    MAY_BE_NULL float* __restrict__ velocity, const Tick* __restrict__ clock, float lr_factor,
    float decay, float momentum, bool nesterov, int count) {
    float lr = clock->lr * lr_factor;
    Four w = load_four(weights, count), g = load_four(gradients, count);
    Four v = velocity ? load_four(velocity, count) : Four{};
    for (int j = 0; j < 4; j++) {
        g[j] += decay * w[j];
        v[j] = momentum * v[j] + g[j];
        w[j] -= lr * (nesterov ? g[j] + momentum * v[j] : v[j]);
    }
    store_four(weights, count, w);
    if (velocity) store_four(velocity, count, v);
}

// 1 − βᵗ from rate = 1 − β. A float holds 0.001 more exactly than it holds 1 − 0.999.
__device__ inline float bias_correction(float rate, int t) { return -expm1f(t * log1pf(-rate)); }

// m ← β₁ m + (1 − β₁) g;  v ← β₂ v + (1 − β₂) g²;  w ← w − lr · m̂ / (√v̂ + eps), where a hat
// divides by 1 − βᵗ. Adam adds the decay to the gradient; AdamW (`decoupled`) shrinks the weight.
extern "C" __global__ void adam(
    float* __restrict__ weights, const float* __restrict__ gradients, float* __restrict__ mean,
    float* __restrict__ square, const Tick* __restrict__ clock, float lr_factor, float decay,
    float rate1, float rate2, float eps, bool decoupled, int count) {
    Four w = load_four(weights, count), g = load_four(gradients, count);
    Four m = load_four(mean, count), v = load_four(square, count);
    float lr = clock->lr * lr_factor;
    float step_size = lr / bias_correction(rate1, clock->step);
    float unbias = 1.0f / bias_correction(rate2, clock->step);
#pragma unroll
    for (int j = 0; j < 4; j++) {
        if (decoupled) w[j] -= lr * decay * w[j];
        else g[j] += decay * w[j];
        m[j] = (1.0f - rate1) * m[j] + rate1 * g[j];
        v[j] = (1.0f - rate2) * v[j] + rate2 * g[j] * g[j];
        w[j] -= step_size * m[j] / (sqrtf(v[j] * unbias) + eps);
    }
    store_four(weights, count, w);
    store_four(mean, count, m);
    store_four(square, count, v);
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

// g ← g · min(1, max_norm / (‖g‖ + 1e-6)). Every block adds up the partial sums for itself, in
// the same order, which saves a launch.
extern "C" __global__ void clip(
    float* __restrict__ gradients, const double* __restrict__ partial, float max_norm, int count) {
    double sum = 0;
    for (unsigned part = threadIdx.y; part < gridDim.y; part += blockDim.y) sum += partial[part];
    float factor = max_norm / (sqrt(sum_down_block(sum)) + 1e-6);
    if (factor >= 1.0f) return;
#pragma unroll 4
    for (int i = first_row(); i < count; i += row_step()) gradients[i] *= factor;
}
