// The activation functions and their derivatives.
#pragma once
#include "common.cuh"

enum Function { RELU, LEAKY_RELU, GELU, SIGMOID, TANH, IDENTITY };

// gelu(x) = x g, with the gate g = ½ (1 + tanh u) and u = √(2/π) (x + 0.044715 x³)
constexpr float ROOT_2_OVER_PI = 0.7978845608f;
constexpr float CUBIC = 0.044715f;

// The gate is also 1 / (1 + e⁻²ᵘ). A GPU has an instruction for 2ˣ and one for 1 / x, so this is
// far cheaper than tanhf. Its instruction for tanh would be cheaper still, but has only 11 right
// bits.
__device__ inline float gelu_gate(float x) {
    constexpr float TO_POWER = -2.0f * ROOT_2_OVER_PI * 1.4426950409f;  // the last is 1 / ln 2
    return __fdividef(1.0f, 1.0f + exp2f(x * (TO_POWER + TO_POWER * CUBIC * (x * x))));
}

// φ(x). All threads take the same branch, so the switch costs little.
__device__ inline float value_of(Function function, float x, float slope) {
    switch (function) {
        case RELU: return x < 0.0f ? 0.0f : x;  // fmaxf would turn NaN into 0
        case LEAKY_RELU: return x < 0.0f ? slope * x : x;
        case GELU: return x * gelu_gate(x);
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
        case GELU: {  // g + 2 u′ x g (1 − g)
            float g = gelu_gate(kept);
            float twice_du = 2.0f * ROOT_2_OVER_PI + 6.0f * ROOT_2_OVER_PI * CUBIC * (kept * kept);
            return g + twice_du * kept * (g - g * g);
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
