// Ops that treat each value by itself. Memory sets their speed, so most take four values a thread.
#include "four.cuh"
#include "random.cuh"

enum Function { RELU, LEAKY_RELU, GELU, SIGMOID, TANH };

// gelu(x) = ½ x (1 + tanh u), where u = √(2/π) (x + 0.044715 x³)
constexpr float ROOT_2_OVER_PI = 0.7978845608f;
constexpr float CUBIC = 0.044715f;

__device__ inline float gelu_tanh(float x) {
    return tanhf(ROOT_2_OVER_PI * (x + CUBIC * x * x * x));
}

// φ(x). All threads take the same branch, so the switch costs little.
__device__ inline float value_of(Function function, float x, float slope) {
    switch (function) {
        case RELU: return x < 0.0f ? 0.0f : x;  // fmaxf would turn NaN into 0
        case LEAKY_RELU: return x < 0.0f ? slope * x : x;
        case GELU: return 0.5f * x * (1.0f + gelu_tanh(x));
        case SIGMOID: return sigmoid(x);
        default: return tanhf(x);
    }
}

// φ′(x). `kept` is x for leaky_relu and gelu, and φ(x) for the others.
__device__ inline float derivative_of(Function function, float kept, float slope) {
    switch (function) {
        case RELU: return kept > 0.0f ? 1.0f : 0.0f;
        case LEAKY_RELU: return kept > 0.0f ? 1.0f : slope;
        case GELU: {
            float t = gelu_tanh(kept), du = ROOT_2_OVER_PI * (1.0f + 3.0f * CUBIC * kept * kept);
            return 0.5f * (1.0f + t + kept * (1.0f - t * t) * du);
        }
        case SIGMOID: return kept * (1.0f - kept);
        default: return 1.0f - kept * kept;
    }
}

extern "C" __global__ void activate(
    Function function, const float* __restrict__ x, float* __restrict__ y, float slope, int count) {
    Four v = load_four(x, count);
#pragma unroll
    for (int j = 0; j < 4; j++) v[j] = value_of(function, v[j], slope);
    store_four(y, count, v);
}

extern "C" __global__ void activate_backward(
    Function function, const float* __restrict__ dy, const float* __restrict__ kept,
    float* __restrict__ dx, float slope, int count) {
    Four gradient = load_four(dy, count), v = load_four(kept, count);
#pragma unroll
    for (int j = 0; j < 4; j++) gradient[j] *= derivative_of(function, v[j], slope);
    store_four(dx, count, gradient);
}

extern "C" __global__ void scale(
    const float* __restrict__ x, float* __restrict__ y, float factor, int count) {
    Four v = load_four(x, count);
    for (int j = 0; j < 4; j++) v[j] *= factor;
    store_four(y, count, v);
}

extern "C" __global__ void add(
    const float* __restrict__ a, const float* __restrict__ b, float* __restrict__ y, int count) {
    Four sum = load_four(a, count), other = load_four(b, count);
    for (int j = 0; j < 4; j++) sum[j] += other[j];
    store_four(y, count, sum);
}

// Keeps a value, times `gain`, if its random bits reach the threshold. A sample has `width` values.
extern "C" __global__ void dropout(
    const float* __restrict__ x, float* __restrict__ y, const Tick* __restrict__ clock,
    unsigned key, unsigned threshold, float gain, Divisor width, int count) {
    unsigned epoch_key = random_bits(key, clock->epoch);
    Four v = load_four(x, count);
    for (int j = 0; j < 4; j++) {
        int i = first_of_four() + j;
        unsigned sample_key = random_bits(epoch_key, clock->position + i / width);
        v[j] *= random_bits(sample_key, i % width) >= threshold ? gain : 0.0f;
    }
    store_four(y, count, v);
}

// One thread for each of `count` runs of `group` values.
extern "C" __global__ void product(
    const float* __restrict__ x, float* __restrict__ y, int group, int count) {
    int i = thread_index();
    if (i >= count) return;
    float all = 1.0f;
    for (int j = i * group; j < (i + 1) * group; j++) all *= x[j];
    y[i] = all;
}

// dxⱼ = dy · (the factors before j) · (those after). y / xⱼ would fail where a factor is 0.
extern "C" __global__ void product_backward(
    const float* __restrict__ dy, const float* __restrict__ x, float* __restrict__ dx, int group,
    int count) {
    int i = thread_index();
    if (i >= count) return;
    float before = dy[i], after = 1.0f;
    for (int j = i * group; j < (i + 1) * group; j++) {
        dx[j] = before;
        before *= x[j];
    }
    for (int j = (i + 1) * group - 1; j >= i * group; j--) {
        dx[j] *= after;
        after *= x[j];
    }
}
