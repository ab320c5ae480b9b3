// The gradients of a stem's weights and bias (stem.cuh). blockIdx.y picks 64 filters, and
// blockIdx.z picks 32 taps.
//
// The depth is 16 windows, of which a lane has four in a row. A is dy: the lane loads 8
// neighbouring filters of each window, and takes two of them for each of four products. B is the
// windows' taps. After the last tap comes one more whose value is always 1, so that its gradient is
// the bias's.
#include "stem.cuh"

constexpr int TAPS = 32;  // of a block

// sums[i][j][k] belongs to this filter and this tap, in a lane of that line and pair.
using Sums = float[4][TAPS / 8][4];
__device__ inline int filter_of(int line, int i, int k) {
    return blockIdx.y * FILTERS + 8 * line + 2 * i + k / 2;
}
__device__ inline int tap_number(int pair, int j, int k) {
    return blockIdx.z * TAPS + 8 * j + 2 * pair + k % 2;
}

// Adds up the sums of the block's warps, as its partials of dw and db.
__device__ __forceinline__ void store(const Sums& sums, float* dw, float* db, const Window& g) {
    constexpr int COUNT = FILTERS * TAPS / WARP;
    __shared__ float all[STEM_WARPS][COUNT][WARP];
    int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP, taps = g.R * g.S * g.C;
#pragma unroll
    for (int n = 0; n < COUNT; n++) all[warp][n][lane] = sums[n / 16][n / 4 % 4][n % 4];
    __syncthreads();
#pragma unroll
    for (int below = 0; below < 2; below++) {  // warp i takes sums[i], which has two filters
        int k = filter_of(my_line(), warp, 2 * below), row = blockIdx.x * g.K + k;
        if (k >= g.K) return;
        float* mine = dw + row * taps + tap_number(my_pair(), 0, 0);
        int left = taps - tap_number(my_pair(), 0, 0);
#pragma unroll
        for (int n = 0; n < TAPS / 4; n++) {
            int index = 16 * warp + n / 2 * 4 + 2 * below + n % 2, further = n / 2 * 8 + n % 2;
            float total = all[0][index][lane];
#pragma unroll
            for (int other = 1; other < STEM_WARPS; other++) total += all[other][index][lane];
            if (further < left) mine[further] = total;
            if (db && further == left) db[row] = total;
        }
    }
}

// dw is (gridDim.x, K, R, S, C) and db is (gridDim.x, K): a partial for each block's windows.
extern "C" __global__ void __launch_bounds__(STEM_THREADS, 2) stem_dw(
    const real* __restrict__ dy, const real* __restrict__ x, float* __restrict__ dw,
    MAY_BE_NULL float* __restrict__ db, Window g) {
    Spot taps[TAPS / 8];
    unsigned padding[TAPS / 8];
#pragma unroll
    for (int j = 0; j < TAPS / 8; j++) {
        int number = blockIdx.z * TAPS + 8 * j + my_line();
        taps[j] = tap_spot(number, g);
        padding[j] = number == g.R * g.S * g.C ? ONES : 0;
    }
    int k = filter_of(my_line(), 0, 0), windows_with_dy = k < g.K ? g.N * g.P * g.Q : 0;
    int runs = g.K / 8;  // in a window's dy

    Sums sums = {};
    for_my_windows(g, [&](int first, Spot spot) {
#pragma unroll
        for (int mine = 4 * my_pair(), turn = 0; turn < 2; turn++, mine += 16) {
            unsigned gradients[4][4], values[TAPS / 8][4];  // the last axis is the window
#pragma unroll
            for (int n = 0; n < 4; n++) {
                int window = first + mine + n;
                const uint4* address = (const uint4*)dy + (unsigned)(window * runs + k / 8);
                uint4 run = window < windows_with_dy ? __ldg(address) : make_uint4(0, 0, 0, 0);
                gradients[0][n] = run.x, gradients[1][n] = run.y;
                gradients[2][n] = run.z, gradients[3][n] = run.w;
                Patch patch = Patch::of_lane(mine + n, spot, x);
#pragma unroll
                for (int j = 0; j < TAPS / 8; j++) values[j][n] = patch.at(taps[j], padding[j]);
            }
#pragma unroll
            for (int i = 0; i < 4; i++) {
                const unsigned* p = gradients[i];
                unsigned a[4] = {lows(p[0], p[1]), highs(p[0], p[1]), lows(p[2], p[3]),
                                 highs(p[2], p[3])};
#pragma unroll
                for (int j = 0; j < TAPS / 8; j++) {
                    const unsigned* v = values[j];
                    mma(sums[i][j], a, lows(v[0], v[1]), lows(v[2], v[3]));
                }
            }
        }
    });
    store(sums, dw, db, g);
}
