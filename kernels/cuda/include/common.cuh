// What every kernel needs: its place in the grid, the clock, and division without dividing.
#pragma once

// Marks on a pointer parameter. They mean nothing to the compiler; the launcher reads them.
#define MAY_BE_NULL  // the caller may pass None
#define MAY_BE_HUGE  // the kernel indexes it with 64 bits; all other arrays are indexed with an int

constexpr int BLOCK = 256;  // threads in a block, as in gpu.py
constexpr int WARP = 32;
constexpr int IGNORED = 255;  // in a mask, a pixel without a label, as in types.py

// All that changes from one batch to the next. It lives in device memory, so a launch has the
// same arguments at every step.
struct Tick {
    int step;      // counted from 1
    int epoch;     // counted from 0
    int position;  // where the batch starts in the epoch's order of samples
    float lr;
};

// A positive int that is cheap to divide by. A GPU has no instruction for integer division, so
// the launcher works out a multiplier and a shift that give the same quotient.
struct Divisor {
    int value;
    unsigned multiplier;
    int shift;

    __device__ operator int() const { return value; }
};

// Exact for 0 ≤ n < 2³¹.
__device__ inline int operator/(int n, const Divisor& d) {
    return (__umulhi((unsigned)n, d.multiplier) + (unsigned)n) >> d.shift;
}

__device__ inline int operator%(int n, const Divisor& d) { return n - n / d * d.value; }

// Ends a switch that has a case for each member of its enum. If a new member has none, the kernel
// stops here, where a `default` would go on with the wrong formula.
[[noreturn]] __device__ inline void no_such_case() {
    __trap();
    __builtin_unreachable();
}

__device__ inline int thread_index() { return blockIdx.x * blockDim.x + threadIdx.x; }

// Whether `a` replaces `b` in a search for the first largest value. NaN wins, so that it travels.
__device__ inline bool beats(float a, float b) { return !(a <= b) & (b == b); }

__device__ inline float square(float x) { return x * x; }
__device__ inline float sigmoid(float x) { return 1.0f / (1.0f + expf(-x)); }

// keep · *old + take · value. What is not kept is not read, as it may hold anything.
__device__ inline float blended(const float* old, float keep, float value, float take) {
    return (keep == 0.0f ? 0.0f : keep * *old) + take * value;
}
