// y = φ(scale · the convolution of x + b), for a stem (stem.cuh). blockIdx.y picks 64 filters.
//
// A is 16 windows by a slice of 16 taps, of which a lane has four in a row. B is the filters, which
// wait in shared memory in just the order in which the lanes need them.
#include "epilogue.cuh"
#include "fixed_function.cuh"
#include "stem.cuh"

constexpr int PIECES = FILTERS / 8;   // products of 8 filters each
constexpr int HALVES = FILTERS / 32;  // of four pieces each

// The filter in that column of a piece. A lane gets two columns of each piece's sums, so over four
// pieces it gets a run of 8 neighbouring filters, which it can store in one access.
__device__ inline int filter_of(int piece, int column) {
    return blockIdx.y * FILTERS + piece / 4 * 32 + column / 2 * RUN + piece % 4 * 2 + column % 2;
}

__device__ inline int my_run(int half) { return filter_of(4 * half, 2 * my_pair()); }

// All that the block needs for 16 taps.
struct Slice {
    uint4 filters[PIECES / 2][WARP];  // a lane's part of B, for two pieces at a time
    Spot taps[16];
};

__device__ __forceinline__ void fill(Slice* slices, int count, const real* w, const Window& g) {
    static_assert(STEM_WARPS == PIECES / 2, "each warp fills two pieces");
    int taps = g.R * g.S * g.C, warp = threadIdx.x / WARP;
    auto pair = [&](int piece, int tap) {
        int k = filter_of(piece, my_line());
        auto bits = [&](int t) { return k < g.K && t < taps ? w[k * taps + t].bits : 0u; };
        return lows(bits(tap), bits(tap + 1));
    };
#pragma unroll 1
    for (int i = 0; i < count; i++) {
        int tap = 16 * i + 4 * my_pair(), piece = 2 * warp;
        slices[i].filters[warp][threadIdx.x % WARP] = make_uint4(
            pair(piece, tap), pair(piece, tap + 2), pair(piece + 1, tap), pair(piece + 1, tap + 2));
        if (threadIdx.x < 16) slices[i].taps[threadIdx.x] = tap_spot(16 * i + threadIdx.x, g);
    }
    __syncthreads();
}

// `windows` are this lane's two of each 16. A layer of few filters needs only one of the `halves`.
__device__ __forceinline__ void add_slice(
    float (&sums)[2][PIECES][4], const Slice& slice, const Patch (&windows)[4], int halves) {
    unsigned a[2][4];
#pragma unroll
    for (int j = 0; j < 2; j++) {
        Spot first = slice.taps[4 * my_pair() + 2 * j];
        Spot next = slice.taps[4 * my_pair() + 2 * j + 1];
#pragma unroll
        for (int i = 0; i < 4; i++)
            a[i / 2][2 * j + i % 2] = lows(windows[i].at(first), windows[i].at(next));
    }
#pragma unroll
    for (int piece = 0; piece < PIECES; piece += 2) {
        if (piece / 4 >= halves) break;
        uint4 b = slice.filters[piece / 2][threadIdx.x % WARP];
#pragma unroll
        for (int i = 0; i < 2; i++) {
            mma(sums[i][piece], a[i], b.x, b.y);
            mma(sums[i][piece + 1], a[i], b.z, b.w);
        }
    }
}

// Σ y and Σ y² of this lane's filters, over its windows.
struct Statistics {
    float sums[2][HALVES][RUN] = {};

    __device__ __forceinline__ void add(int half, const float* stored) {
#pragma unroll
        for (int j = 0; j < RUN; j++) {
            sums[0][half][j] += stored[j];
            sums[1][half][j] += stored[j] * stored[j];
        }
    }

    // Adds up those of the whole block, as its part of statistics (gridDim.x, 2, K).
    __device__ __forceinline__ void store(float* statistics, int K) const {
        constexpr int TERMS = STEM_THREADS / 4;  // the lanes that share a filter
        __shared__ float all[TERMS][2 * FILTERS + 1];  // the + 1 spreads a warp over all banks
#pragma unroll
        for (int i = 0; i < 2 * HALVES * RUN; i++)
            all[threadIdx.x / 4][i / RUN * 32 + my_pair() * RUN + i % RUN] =
                sums[i / RUN / HALVES][i / RUN % HALVES][i % RUN];
        __syncthreads();
        float total = 0.0f;
#pragma unroll
        for (int term = 0; term < TERMS; term++) total += all[term][threadIdx.x];
        int which = threadIdx.x / FILTERS, k = blockIdx.y * FILTERS + threadIdx.x % FILTERS;
        if (k < K) statistics[(2 * blockIdx.x + which) * K + k] = total;
    }
};

// Stores φ(z) and leaves it in `run`, rounded as it was stored. φ gets z as another kernel would
// have stored it, so that the result is that of the plain ops.
__device__ __forceinline__ void activate_and_store(real* y, float* run, float slope) {
    if constexpr (PHI != RELU && PHI != IDENTITY) round_eight(run);
#pragma unroll
    for (int j = 0; j < RUN; j++) run[j] = value_of(PHI, run[j], slope);
    store_eight(y, run);
    round_eight(run);
}

extern "C" __global__ void __launch_bounds__(STEM_THREADS, 2) stem_forward(
    const real* __restrict__ x, const real* __restrict__ w,
    MAY_BE_NULL const float* __restrict__ scale, MAY_BE_NULL const float* __restrict__ b,
    real* __restrict__ y, MAY_BE_NULL float* __restrict__ statistics, float slope, Window g) {
    Slice* slices = (Slice*)dynamic_shared();
    int count = (g.R * g.S * g.C + 15) / 16, halves = filter_of(4, 0) < g.K ? 2 : 1;
    fill(slices, count, w, g);
    float scales[HALVES][RUN], bias[HALVES][RUN] = {};
#pragma unroll
    for (int half = 0; half < HALVES; half++) {
        load_scales(scales[half], scale, my_run(half), g.K - my_run(half));
        if (b) load_run(bias[half], b + my_run(half), g.K - my_run(half));
    }

    int windows = g.N * g.P * g.Q;
    int ends[HALVES] = {my_run(0) < g.K ? windows : 0, my_run(1) < g.K ? windows : 0};

    Statistics mine;
    for_my_windows(g, [&](int first, Spot spot) {
        Patch patches[4];
#pragma unroll
        for (int i = 0; i < 4; i++) patches[i] = Patch::of_lane(8 * i + my_line(), spot, x);
        float sums[2][PIECES][4] = {};
#pragma unroll 1
        for (int i = 0; i < count; i++) add_slice(sums, slices[i], patches, halves);
        if (scale || b) {
#pragma unroll
            for (int i = 0; i < 2 * PIECES * 4; i++) {
                int half = i / 16 % 2, j = i / 4 % 4 * 2 + i % 2;
                float& sum = sums[i / 32][i / 4 % 8][i % 4];
                sum = fmaf(scales[half][j], sum, bias[half][j]);
            }
        }

#pragma unroll
        for (int i = 0; i < 4 * HALVES; i++) {
            int half = i / 4, window = first + 8 * (i % 4) + my_line();
            if (window >= ends[half]) continue;
            float run[RUN];
#pragma unroll
            for (int j = 0; j < RUN; j++)
                run[j] = sums[i % 4 / 2][4 * half + j / 2][i % 2 * 2 + j % 2];
            activate_and_store(y + (window * g.K + my_run(0)) + 32 * half, run, slope);
            if (statistics) mine.add(half, run);
        }
    });
    if (statistics) mine.store(statistics, g.K);
}
