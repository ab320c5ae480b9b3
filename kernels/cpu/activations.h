// Each activation φ and its derivative φ′. The formulas stand in cnnlab/layers/activations.py.
// Where KEEPS_OUTPUT is true, `derivative` takes y = φ(x), and otherwise x.
#pragma once

#include "vectors.h"

// Identity, and then `Function` of backends/types.py, in its order.
enum class Function : Int {
    identity,
    relu,
    leaky_relu,
    relu6,
    gelu,
    exact_gelu,
    silu,
    hardswish,
    sigmoid,
    hardsigmoid,
    tanh
};

INLINE Vec sigmoid(Vec x) { return 1 / (1 + exponential(-x)); }
INLINE Vec hardsigmoid(Vec x) { return at_most(at_least(x * (1.0f / 6) + 0.5f, 0), 1); }

// `value` where low < x < high, and otherwise 0.
INLINE Vec between(Vec x, float low, float high, Vec value) {
    Vec above = x > low ? value : Vec{};
    return x < high ? above : Vec{};
}

struct Identity {
    static constexpr bool KEEPS_OUTPUT = false;
    INLINE Vec operator()(Vec x) const { return x; }
    INLINE Vec derivative(Vec) const { return splat(1); }
};

struct Relu {
    static constexpr bool KEEPS_OUTPUT = true;
    INLINE Vec operator()(Vec x) const { return at_least(x, 0); }
    INLINE Vec derivative(Vec y) const { return y > 0 ? splat(1) : Vec{}; }
};

struct LeakyRelu {
    static constexpr bool KEEPS_OUTPUT = false;
    float slope;
    INLINE Vec operator()(Vec x) const { return x > 0 ? x : slope * x; }
    INLINE Vec derivative(Vec x) const { return x > 0 ? splat(1) : splat(slope); }
};

struct Relu6 {
    static constexpr bool KEEPS_OUTPUT = false;
    INLINE Vec operator()(Vec x) const { return at_most(at_least(x, 0), 6); }
    INLINE Vec derivative(Vec x) const { return between(x, 0, 6, splat(1)); }
};

// x g, where g = ½ + ½ tanh u = σ(2u), and 2u = x (LINEAR + CUBIC x²).
struct Gelu {
    static constexpr bool KEEPS_OUTPUT = false;
    static constexpr float LINEAR = 2 * 0.797884561f;
    static constexpr float CUBIC = LINEAR * 0.044715f;
    INLINE Vec gate(Vec x) const { return sigmoid(x * (LINEAR + CUBIC * x * x)); }
    INLINE Vec operator()(Vec x) const { return x * gate(x); }
    INLINE Vec derivative(Vec x) const {
        Vec g = gate(x);
        return g + x * g * (1 - g) * (LINEAR + 3 * CUBIC * x * x);
    }
};

// x Φ(x). The normal distribution's tail 1 − Φ(|x|) is its density times a polynomial in
// t = 1 / (1 + 0.2316419 |x|), to within 10⁻⁷ (Abramowitz and Stegun, formula 26.2.17).
struct ExactGelu {
    static constexpr bool KEEPS_OUTPUT = false;
    INLINE Vec density(Vec x) const { return 0.398942280f * exponential(-0.5f * x * x); }
    INLINE Vec share(Vec x) const {
        Vec t = 1 / (1 + 0.2316419f * absolute(x));
        Vec polynomial = -1.821255978f + t * 1.330274429f;
        polynomial = 1.781477937f + t * polynomial;
        polynomial = -0.356563782f + t * polynomial;
        polynomial = 0.319381530f + t * polynomial;
        Vec tail = density(x) * t * polynomial;
        return x > 0 ? 1 - tail : tail;
    }
    INLINE Vec operator()(Vec x) const { return x * share(x); }
    INLINE Vec derivative(Vec x) const { return share(x) + x * density(x); }
};

struct Silu {
    static constexpr bool KEEPS_OUTPUT = false;
    INLINE Vec operator()(Vec x) const { return x / (1 + exponential(-x)); }
    INLINE Vec derivative(Vec x) const {
        Vec share = sigmoid(x);
        return share * (1 + x * (1 - share));
    }
};

struct Hardswish {
    static constexpr bool KEEPS_OUTPUT = false;
    INLINE Vec operator()(Vec x) const { return x * hardsigmoid(x); }
    INLINE Vec derivative(Vec x) const {
        return x >= 3 ? splat(1) : between(x, -3, 3, x * (1.0f / 3) + 0.5f);
    }
};

struct Sigmoid {
    static constexpr bool KEEPS_OUTPUT = true;
    INLINE Vec operator()(Vec x) const { return sigmoid(x); }
    INLINE Vec derivative(Vec y) const { return y * (1 - y); }
};

struct Hardsigmoid {
    static constexpr bool KEEPS_OUTPUT = false;
    INLINE Vec operator()(Vec x) const { return hardsigmoid(x); }
    INLINE Vec derivative(Vec x) const { return between(x, -3, 3, splat(1.0f / 6)); }
};

// 2 σ(2x) − 1. Near 0 that difference would lose its digits, so Taylor's series takes over.
struct Tanh {
    static constexpr bool KEEPS_OUTPUT = true;
    INLINE Vec operator()(Vec x) const {
        Vec square = x * x;
        Vec series = x + x * square * (-1.0f / 3 + square * (2.0f / 15 - square * (17.0f / 315)));
        return square < 0.0625f ? series : 2 * sigmoid(2 * x) - 1;
    }
    INLINE Vec derivative(Vec y) const { return 1 - y * y; }
};

// Calls body(φ). The compiler makes a copy of the body for each φ, so no loop has to ask which.
template <class Body>
INLINE void with_function(Function function, float slope, Body body) {
    switch (function) {
        case Function::identity: return body(Identity{});
        case Function::relu: return body(Relu{});
        case Function::leaky_relu: return body(LeakyRelu{slope});
        case Function::relu6: return body(Relu6{});
        case Function::gelu: return body(Gelu{});
        case Function::exact_gelu: return body(ExactGelu{});
        case Function::silu: return body(Silu{});
        case Function::hardswish: return body(Hardswish{});
        case Function::sigmoid: return body(Sigmoid{});
        case Function::hardsigmoid: return body(Hardsigmoid{});
        case Function::tanh: return body(Tanh{});
    }
}
