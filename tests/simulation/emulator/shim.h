// What a kernel sees of CUDA when g++ compiles it. Like NVRTC, it has no standard headers.
#pragma once
#include "calls.h"
#include "halves.h"

#define CNNLAB_EMULATOR 1

// ---- Keywords ----

#define __global__ __attribute__((noinline))
#define __device__
#define __host__
#define __constant__ const
#define __grid_constant__
#define __forceinline__ inline __attribute__((always_inline))
#define __align__(bytes) __attribute__((aligned(bytes)))
// __launch_bounds__ is left for build.py to read. g++ knows __restrict__ already.

// One block runs at a time, so a static variable serves as its shared memory. No array is larger
// than 48 KB, so this alignment leaves a gap on both sides, where a stray access is noticed.
#define __shared__ static __attribute__((used, aligned(65536)))

// ---- Types ----

typedef decltype(sizeof(0)) size_t;

#define EMULATOR_VECTORS(name, T)                                               \
    struct alignas(2 * sizeof(T)) name##2 { T x, y; };                          \
    struct alignas(sizeof(T) < 4 ? 4 * sizeof(T) : 16) name##4 { T x, y, z, w; }; \
    __forceinline__ name##2 make_##name##2(T x, T y) { return {x, y}; }         \
    __forceinline__ name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
EMULATOR_VECTORS(float, float)
EMULATOR_VECTORS(double, double)
EMULATOR_VECTORS(int, int)
EMULATOR_VECTORS(uint, unsigned)
EMULATOR_VECTORS(ushort, unsigned short)
EMULATOR_VECTORS(uchar, unsigned char)

// ---- Threads ----

// The runtime sets these whenever it changes threads, so to any one thread they are constant.
extern "C" const uint3 threadIdx, blockIdx, blockDim, gridDim;
constexpr int warpSize = emulator::WARP;

__forceinline__ void __syncthreads(int line = __builtin_LINE()) { emulator::block_barrier(line); }
__forceinline__ void __syncwarp(unsigned mask = ~0u) { emulator::warp_barrier(mask); }

namespace emulator {

template <class To, class From>
__forceinline__ To same_bits(From value) {
    To result{};
    __builtin_memcpy(&result, &value, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
    return result;
}

template <class T>
__forceinline__ T value_of_lane(unsigned mask, T value, int source) {
    static_assert(sizeof(T) <= 8, "a shuffle moves at most 64 bits");
    return same_bits<T>(shuffle(mask, same_bits<unsigned long long>(value), source));
}

}  // namespace emulator

// `width` cuts the warp into groups. A lane that looks past its group's end keeps its own value.
template <class T>
T __shfl_sync(unsigned mask, T value, int source, int width = warpSize) {
    int first = emulator::lane() & -width;
    return emulator::value_of_lane(mask, value, first + (source & (width - 1)));
}

template <class T>
T __shfl_down_sync(unsigned mask, T value, unsigned delta, int width = warpSize) {
    int lane = emulator::lane();
    bool inside = lane % width + int(delta) < width;
    return emulator::value_of_lane(mask, value, inside ? lane + delta : lane);
}

template <class T>
T __shfl_up_sync(unsigned mask, T value, unsigned delta, int width = warpSize) {
    int lane = emulator::lane();
    bool inside = lane % width >= int(delta);
    return emulator::value_of_lane(mask, value, inside ? lane - delta : lane);
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int flip, int width = warpSize) {
    int lane = emulator::lane();
    bool inside = (lane ^ flip) <= (lane | (width - 1));
    return emulator::value_of_lane(mask, value, inside ? lane ^ flip : lane);
}

// ---- Bits ----

__forceinline__ float __int_as_float(int x) { return emulator::same_bits<float>(x); }
__forceinline__ float __uint_as_float(unsigned x) { return emulator::same_bits<float>(x); }
__forceinline__ int __float_as_int(float x) { return emulator::same_bits<int>(x); }
__forceinline__ unsigned __float_as_uint(float x) { return emulator::same_bits<unsigned>(x); }
__forceinline__ double __longlong_as_double(long long x) { return emulator::same_bits<double>(x); }
[[noreturn]] inline void __trap() { __builtin_trap(); }
__forceinline__ unsigned __umulhi(unsigned a, unsigned b) { return 1ull * a * b >> 32; }
__forceinline__ int __popc(unsigned x) { return __builtin_popcount(x); }
__forceinline__ int __clz(int x) { return x ? __builtin_clz(x) : 32; }
__forceinline__ int __ffs(int x) { return __builtin_ffs(x); }

// Each hex digit of `choice` picks one of the eight bytes of x and then y.
__forceinline__ unsigned __byte_perm(unsigned x, unsigned y, unsigned choice) {
    unsigned long long bytes = 1ull * y << 32 | x;
    auto pick = [&](int i) { return unsigned(bytes >> 8 * (choice >> 4 * i & 7) & 255) << 8 * i; };
    return pick(0) | pick(1) | pick(2) | pick(3);
}

template <class T>
__forceinline__ T __ldg(const T* address) { return *address; }

// ---- Mathematics ----

// The C library has these for double and, with an f, for float. CUDA also overloads the bare name.
#define EMULATOR_UNARY(name)                  \
    extern "C" double name(double) noexcept;  \
    extern "C" float name##f(float) noexcept; \
    __forceinline__ float name(float x) { return name##f(x); }
#define EMULATOR_BINARY(name)                        \
    extern "C" double name(double, double) noexcept; \
    extern "C" float name##f(float, float) noexcept; \
    __forceinline__ float name(float x, float y) { return name##f(x, y); }
EMULATOR_UNARY(sqrt)
EMULATOR_UNARY(exp)
EMULATOR_UNARY(exp2)
EMULATOR_UNARY(expm1)
EMULATOR_UNARY(log)
EMULATOR_UNARY(log2)
EMULATOR_UNARY(log1p)
EMULATOR_UNARY(sin)
EMULATOR_UNARY(cos)
EMULATOR_UNARY(tanh)
EMULATOR_UNARY(erf)
EMULATOR_UNARY(fabs)
EMULATOR_UNARY(floor)
EMULATOR_UNARY(ceil)
EMULATOR_UNARY(rint)
EMULATOR_BINARY(pow)
EMULATOR_BINARY(fmin)
EMULATOR_BINARY(fmax)
EMULATOR_BINARY(copysign)
extern "C" double fma(double, double, double) noexcept;
extern "C" float fmaf(float, float, float) noexcept;
extern "C" int abs(int) noexcept;

__forceinline__ double rsqrt(double x) { return 1 / sqrt(x); }
__forceinline__ double sinpi(double x) { return sin(3.141592653589793 * x); }
__forceinline__ double cospi(double x) { return cos(3.141592653589793 * x); }
__forceinline__ float rsqrtf(float x) { return 1 / sqrtf(x); }
__forceinline__ float __expf(float x) { return expf(x); }
__forceinline__ float __logf(float x) { return logf(x); }
__forceinline__ float __fdividef(float x, float y) { return x / y; }
__forceinline__ bool isfinite(double x) { return __builtin_isfinite(x); }
__forceinline__ bool isinf(double x) { return __builtin_isinf(x); }
__forceinline__ bool isnan(double x) { return __builtin_isnan(x); }

// As on the GPU, min and max of floats pass over a NaN.
template <class A, class B>
__forceinline__ auto min(A a, B b) { return a < b || b != b ? a : b; }
template <class A, class B>
__forceinline__ auto max(A a, B b) { return a > b || b != b ? a : b; }

#include "ptx.h"

// ---- Calling a kernel whose parameters only the compiler knows ----

namespace emulator {

template <class T> constexpr char kind = __is_class(T) ? 's' : 'i';
template <class T> constexpr char kind<T*> = 'p';
template <> constexpr char kind<float> = 'f';
template <> constexpr char kind<double> = 'f';

constexpr int first(int value, int = 0, int = 0) { return value; }

template <auto function>
struct Entry;

template <class... Parameters, void (*function)(Parameters...)>
struct Entry<function> {
    // Unpacking the arguments is not the kernel's doing, so it is not checked.
    template <int... index>
    __attribute__((no_sanitize("thread", "undefined"))) static void run(void* const* arguments) {
        function(*static_cast<Parameters*>(arguments[index])...);
    }

    static constexpr Kernel describe(int max_threads) {
        constexpr int count = sizeof...(Parameters);
        return {run<__integer_pack(count)...>, max_threads, count,
                {sizeof(Parameters)...}, {kind<Parameters>...}};
    }
};

}  // namespace emulator

#define EMULATOR_EXPORT(name, max_threads)                                                 \
    extern "C" __attribute__((visibility("default"))) const emulator::Kernel kernel_##name = \
        emulator::Entry<name>::describe(max_threads);
