// The activation functions and their derivatives.
#pragma once
#include "common.cuh"

enum Function { RELU, LEAKY_RELU, GELU, SIGMOID, TANH, IDENTITY };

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
        case TANH: return tanhf(x);
        case IDENTITY: return x;
    }
    no_such_case();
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
        case TANH: return 1.0f - kept * kept;
        case IDENTITY: return 1.0f;
    }
    no_such_case();
}

// φ′(x) from x alone, for a kernel that has kept nothing else.
__device__ inline float derivative_at(Function function, float x, float slope) {
    switch (function) {
        case RELU:  // x and φ(x) are positive together
        case LEAKY_RELU:
        case GELU:
        case IDENTITY: return derivative_of(function, x, slope);
        case SIGMOID:
        case TANH: return derivative_of(function, value_of(function, x, slope), slope);
    }
    no_such_case();
}
