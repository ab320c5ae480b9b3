// The activation functions and their derivatives.
#pragma once
#include "common.cuh"

enum Function {
    RELU, LEAKY_RELU, GELU, SIGMOID, TANH, RELU6, EXACT_GELU, SILU, HARDSWISH, HARDSIGMOID,
    IDENTITY  // the last
};

constexpr float LOG2_E = 1.4426950409f;  // eˣ = 2^(x · LOG2_E)

// 1 / (1 + 2ᵖ). A GPU has an instruction for 2ˣ and one for 1 / x, so this is far cheaper than
// `sigmoid` or tanhf. Its instruction for tanh would be cheaper still, but has only 11 right bits.
__device__ inline float soft_step(float p) { return __fdividef(1.0f, 1.0f + exp2f(p)); }

// Four of the functions are x times a gate between 0 and 1.
//
// gelu's is ½ (1 + tanh u) = 1 / (1 + e⁻²ᵘ), with u = √(2/π) (x + 0.044715 x³).
constexpr float ROOT_2_OVER_PI = 0.7978845608f;
constexpr float CUBIC = 0.044715f;

__device__ inline float gelu_gate(float x) {
    constexpr float TO_POWER = -2.0f * ROOT_2_OVER_PI * LOG2_E;
    return soft_step(x * (TO_POWER + TO_POWER * CUBIC * (x * x)));
}

// exact_gelu's is the normal distribution's Φ(x), whose derivative is this density.
__device__ inline float density(float x) {
    return 0.5f * ROOT_2_OVER_PI * exp2f(-0.5f * LOG2_E * (x * x));
}

// Φ(−|x|) = density(x) · a polynomial in t, to within 3·10⁻⁷ (Abramowitz and Stegun, 26.2.17).
// That takes fewer registers than erff, and φ′ needs the density anyway.
__device__ inline float exact_gelu_gate(float x) {
    float t = __fdividef(1.0f, 1.0f + 0.2316419f * fabsf(x));
    float higher = 1.781477937f + t * (-1.821255978f + t * 1.330274429f);
    float polynomial = t * (0.319381530f + t * (-0.356563782f + t * higher));
    // With fmaf written out, every kernel rounds alike.
    return x < 0.0f ? polynomial * density(x) : fmaf(-polynomial, density(x), 1.0f);
}

// silu's is the sigmoid, and hardswish's the hardsigmoid.
__device__ inline float silu_gate(float x) { return soft_step(x * -LOG2_E); }

// fminf and fmaxf would turn NaN into a number.
__device__ inline float relu6(float x) { return x < 0.0f ? 0.0f : x > 6.0f ? 6.0f : x; }
__device__ inline float hardsigmoid(float x) { return relu6(x + 3.0f) * (1.0f / 6.0f); }

// φ(x). Each caller knows the function when it is compiled, so the switch costs nothing.
__device__ inline float value_of(Function function, float x, float slope) {
    switch (function) {
        case RELU: return x < 0.0f ? 0.0f : x;  // fmaxf would turn NaN into 0
        case LEAKY_RELU: return x < 0.0f ? slope * x : x;
        case GELU: return x * gelu_gate(x);
        case SIGMOID: return sigmoid(x);
        case TANH: return tanhf(x);
        case RELU6: return relu6(x);
        case EXACT_GELU: return x * exact_gelu_gate(x);
        case SILU: return x * silu_gate(x);
        case HARDSWISH: return x * hardsigmoid(x);
        case HARDSIGMOID: return hardsigmoid(x);
        case IDENTITY: return x;
    }
    no_such_case();
}

// φ′(x). `kept` is φ(x) for relu, sigmoid and tanh, and x for the others.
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
        case RELU6: return kept > 0.0f && kept < 6.0f ? 1.0f : 0.0f;
        case EXACT_GELU: return exact_gelu_gate(kept) + kept * density(kept);
        case SILU: {
            float g = silu_gate(kept);
            return g * (1.0f + kept * (1.0f - g));
        }
        case HARDSWISH:
            return kept <= -3.0f ? 0.0f : kept >= 3.0f ? 1.0f : kept * (1.0f / 3.0f) + 0.5f;
        case HARDSIGMOID: return fabsf(kept) < 3.0f ? 1.0f / 6.0f : 0.0f;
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
        case RELU6:
        case EXACT_GELU:
        case SILU:
        case HARDSWISH:
        case HARDSIGMOID:
        case IDENTITY: return derivative_of(function, x, slope);
        case SIGMOID:
        case TANH: return derivative_of(function, value_of(function, x, slope), slope);
    }
    no_such_case();
}
