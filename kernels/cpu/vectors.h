// A vector is as many floats as one of the processor's instructions works on. The compiler lets
// us write `a * b + c` for whole vectors, so the same source serves every instruction set. Only
// this file knows which one it is.
#pragma once

#include <stddef.h>
#include <stdint.h>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#if defined(_WIN32)
#define EXPORT extern "C" __declspec(dllexport)
#else
#define EXPORT extern "C" __attribute__((visibility("default")))
#endif

// An array of vectors stays in registers only if every function and loop around it is written out.
#define INLINE inline __attribute__((always_inline))
#define INLINED __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

using Int = int64_t;

#if defined(__AVX512F__)
constexpr Int LANES = 16;
constexpr Int REGISTERS = 32;
#elif defined(__AVX2__)
constexpr Int LANES = 8;
constexpr Int REGISTERS = 16;
#elif defined(__aarch64__)
constexpr Int LANES = 4;
constexpr Int REGISTERS = 32;
#else
#error "The kernels need AVX-512, AVX2 or NEON."
#endif

constexpr Int CACHE_LINE = 16;  // floats: memory moves to and from the caches in these units

using Vec = float __attribute__((vector_size(4 * LANES)));
using Ints = int32_t __attribute__((vector_size(4 * LANES)));  // also what a comparison gives
using Bits = uint32_t __attribute__((vector_size(4 * LANES)));

constexpr Int min(Int a, Int b) { return a < b ? a : b; }
constexpr Int max(Int a, Int b) { return a > b ? a : b; }
constexpr Int clamp(Int value, Int low, Int high) { return min(max(value, low), high); }
constexpr Int divide_up(Int count, Int size) { return (count + size - 1) / size; }
constexpr Int round_up(Int count, Int size) { return divide_up(count, size) * size; }

// ---- Memory ----

INLINE Vec splat(float value) { return value - Vec{}; }

INLINE Vec load(const float* from) {
    Vec value;
    __builtin_memcpy(&value, from, sizeof value);
    return value;
}

INLINE void store(float* to, Vec value) { __builtin_memcpy(to, &value, sizeof value); }

// A row seldom ends with a whole vector. So loops load and store through a Whole, or a Part.
struct Whole {
    INLINE Vec load(const float* from) const { return ::load(from); }
    INLINE void store(float* to, Vec value) const { ::store(to, value); }
};

// The first `count` lanes. The others are loaded as 0, and their memory is never touched.
struct Part {
    Int count;

#if defined(__AVX512F__) && !defined(__SANITIZE_ADDRESS__)
    INLINE __mmask16 mask() const { return __mmask16((1 << count) - 1); }
    INLINE Vec load(const float* from) const { return _mm512_maskz_loadu_ps(mask(), from); }
    INLINE void store(float* to, Vec value) const { _mm512_mask_storeu_ps(to, mask(), value); }
#elif defined(__AVX2__) && !defined(__SANITIZE_ADDRESS__)
    INLINE __m256i mask() const { return (__m256i)(Ints{0, 1, 2, 3, 4, 5, 6, 7} < int(count)); }
    INLINE Vec load(const float* from) const { return _mm256_maskload_ps(from, mask()); }
    INLINE void store(float* to, Vec value) const { _mm256_maskstore_ps(to, mask(), value); }
#else  // NEON has no masks, and the address sanitizer cannot see through them
    Vec load(const float* from) const {
        Vec value = {};
        for (Int lane = 0; lane < count; lane++) value[lane] = from[lane];
        return value;
    }
    void store(float* to, Vec value) const {
        for (Int lane = 0; lane < count; lane++) to[lane] = value[lane];
    }
#endif
};

// Calls body(i, lanes) for i = begin, begin + LANES, … below end. `lanes` loads and stores.
template <class Body>
INLINE void each_vector(Int begin, Int end, Body body) {
    Int i = begin;
    for (; i + LANES <= end; i += LANES) body(i, Whole{});
    if (i < end) body(i, Part{end - i});
}

// It works from the front, so `to` may overlap `from` if it lies before it.
inline void copy(const float* from, float* to, Int count) {
    each_vector(0, count,
                [&](Int i, auto lanes) INLINED { lanes.store(to + i, lanes.load(from + i)); });
}

inline void clear(float* values, Int count) {
    each_vector(0, count, [&](Int i, auto lanes) INLINED { lanes.store(values + i, Vec{}); });
}

// ---- Across the lanes ----

// 0, 1, 2, …
INLINE Ints lane_numbers() {
    Ints numbers = {};
    UNROLL for (int lane = 0; lane < LANES; lane++) numbers[lane] = lane;
    return numbers;
}

// The same lanes of a and b by turns: a[FIRST], b[FIRST], a[FIRST + 1], b[FIRST + 1], …
template <int FIRST>
INLINE Vec zip(Vec a, Vec b) {
#define PAIR(i) FIRST + i, FIRST + i + LANES
#if defined(__AVX512F__)
#define PAIRS PAIR(0), PAIR(1), PAIR(2), PAIR(3), PAIR(4), PAIR(5), PAIR(6), PAIR(7)
#elif defined(__AVX2__)
#define PAIRS PAIR(0), PAIR(1), PAIR(2), PAIR(3)
#else
#define PAIRS PAIR(0), PAIR(1)
#endif
#if defined(__clang__)
    return __builtin_shufflevector(a, b, PAIRS);
#else
    return __builtin_shuffle(a, b, Ints{PAIRS});
#endif
}

// Transposes a square of LANES × LANES floats, by log₂ LANES perfect shuffles of its rows.
INLINE void transpose(Vec (&rows)[LANES]) {
    UNROLL for (Int round = 1; round < LANES; round *= 2) {
        Vec zipped[LANES];
        UNROLL for (Int i = 0; i < LANES / 2; i++) {
            zipped[2 * i] = zip<0>(rows[i], rows[i + LANES / 2]);
            zipped[2 * i + 1] = zip<LANES / 2>(rows[i], rows[i + LANES / 2]);
        }
        UNROLL for (Int i = 0; i < LANES; i++) rows[i] = zipped[i];
    }
}

// The sum of all lanes, in every lane. Each round adds the upper half to the lower.
INLINE Vec lane_sum(Vec value) {
    UNROLL for (Int round = 1; round < LANES; round *= 2) {
        value = zip<0>(value, value) + zip<LANES / 2>(value, value);
    }
    return value;
}

// ---- Functions of each lane. A NaN gives a NaN, so that a diverged run shows in its loss. ----

#if defined(__AVX512F__)
INLINE Vec square_root(Vec x) { return _mm512_maskz_sqrt_ps(0xffff, x); }
INLINE Vec at_least(Vec x, float low) { return _mm512_maskz_max_ps(0xffff, splat(low), x); }
INLINE Vec at_most(Vec x, float high) { return _mm512_maskz_min_ps(0xffff, splat(high), x); }
#elif defined(__AVX2__)
INLINE Vec square_root(Vec x) { return _mm256_sqrt_ps(x); }
INLINE Vec at_least(Vec x, float low) { return _mm256_max_ps(splat(low), x); }
INLINE Vec at_most(Vec x, float high) { return _mm256_min_ps(splat(high), x); }
#else
INLINE Vec square_root(Vec x) { return vsqrtq_f32(x); }
INLINE Vec at_least(Vec x, float low) { return vmaxq_f32(splat(low), x); }
INLINE Vec at_most(Vec x, float high) { return vminq_f32(splat(high), x); }
#endif

INLINE Vec absolute(Vec x) { return (Vec)((Bits)x & 0x7fffffff); }

// eˣ = 2ⁿ eʳ, where n is the whole number nearest to x / ln 2. Then |r| ≤ ½ ln 2 is small enough
// for Taylor's series, and 2ⁿ is a float whose exponent field holds n + 127. It reaches 0 and ∞.
INLINE Vec exponential(Vec x) {
    constexpr float ROUNDER = 12582912 + 127;  // from 1.5 · 2²³ on, floats are whole numbers
    x = at_most(at_least(x, -88.0f), 89.0f);
    Vec rounded = x * 1.44269504f + ROUNDER;
    Vec n = rounded - ROUNDER;
    Vec r = (x - n * 0.693359375f) + n * 2.12194440e-4f;  // ln 2 in two parts, for more digits
    Vec series = 1.0f / 120 + r * (1.0f / 720);
    series = 1.0f / 24 + r * series;
    series = 1.0f / 6 + r * series;
    series = 1.0f / 2 + r * series;
    series = 1.0f + r * series;
    series = 1.0f + r * series;
    return series * (Vec)((Bits)rounded << 23);
}

// For x > 0, ln x = n ln 2 + ln m, where x = 2ⁿ m and m is between √½ and √2.
// With s = (m − 1) / (m + 1), ln m = 2 (s + s³/3 + s⁵/5 + …).
INLINE Vec logarithm(Vec x) {
    constexpr uint32_t ROOT_OF_A_HALF = 0x3f3504f3;
    Ints n = (Ints)((Bits)x - ROOT_OF_A_HALF) >> 23;
    Vec m = (Vec)((Bits)x - ((Bits)n << 23));
    Vec s = (m - 1) / (m + 1);
    Vec square = s * s;
    Vec series = 1 + square * (1.0f / 3 + square * (1.0f / 5 + square * (1.0f / 7)));
    Vec result = __builtin_convertvector(n, Vec) * 0.693147181f + 2 * s * series;
    return x == x ? result : x;
}

// While one of these lives, its thread counts floats below 10⁻³⁸ as 0. Many processors are a
// hundred times slower with such subnormal numbers, and a dead unit's running averages end there.
class NoSubnormals {
    uint64_t before;

#if defined(__x86_64__)
    static constexpr uint64_t FLUSH = 0x8040;
    static uint64_t mode() { return _mm_getcsr(); }
    static void set_mode(uint64_t bits) { _mm_setcsr(unsigned(bits)); }
#else
    static constexpr uint64_t FLUSH = 1 << 24;
    static uint64_t mode() {
        uint64_t bits;
        asm volatile("mrs %0, fpcr" : "=r"(bits));
        return bits;
    }
    static void set_mode(uint64_t bits) { asm volatile("msr fpcr, %0" : : "r"(bits) : "memory"); }
#endif

public:
    NoSubnormals() : before(mode()) { set_mode(before | FLUSH); }
    ~NoSubnormals() { set_mode(before); }
};

// Tells the processor that this thread is only waiting.
INLINE void relax() {
#if defined(__x86_64__)
    _mm_pause();
#else
    asm volatile("isb");
#endif
}
