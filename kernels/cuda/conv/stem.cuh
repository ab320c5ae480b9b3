// The first convolution of a network, the "stem", whose input has only a few channels.
//
// mma.cuh copies 8 channels at a time into slabs of 64 depths, and 3 colours suit neither. But such
// a layer has so little to multiply that it needs no slabs: each lane loads the very values of x
// that a tensor core wants from it, straight into its registers. A sum does not care in which order
// its terms come, so we choose the order of the depth and of the filters that makes this easiest.
//
// A warp takes 32 windows at a time. Each lane works out where one of them is, and tells the
// others.
#pragma once
#include "patches.cuh"
#include "tensor_core.cuh"

constexpr int STEM_WARPS = 4, STEM_THREADS = STEM_WARPS * WARP;
constexpr int FILTERS = 64;  // of a block

// In each 8×8 matrix of ptx.cuh, this lane has two neighbours of one line.
__device__ inline int my_line() { return threadIdx.x % WARP / 4; }
__device__ inline int my_pair() { return threadIdx.x % 4; }

// A window, with its offset in x, or a tap, with its offset in a window. That one is in bytes.
// Bit r of `bits` stands for row r of a window, and bit 16 + s for its column s. A window has those
// that lie in the padding, and a tap has its own two. So they meet on x if they share no bit.
struct __align__(8) Spot {
    int offset;
    unsigned bits;
};

constexpr unsigned NO_SUCH_TAP = 1u << 31;  // a window has at most 15 columns, so it has this bit

// The bits of the taps that lie on x, along one axis, for a window that starts at `first`.
__device__ inline unsigned taps_inside(int first, int size, int taps) {
    int start = min(max(-first, 0), taps), stop = max(min(size - first, taps), start);
    return (1u << stop) - (1u << start);
}

__device__ inline Spot window_spot(int window, const Window& g) {
    if (window >= g.N * g.P * g.Q) return {0, ~0u};
    Corner corner = corner_of(window, g);
    unsigned rows = taps_inside(corner.row, g.H, g.R);
    unsigned columns = taps_inside(corner.column, g.W, g.S);
    return {corner.offset, ~(rows | columns << 16)};
}

__device__ inline Spot tap_spot(int number, const Window& g) {
    if (number >= g.R * g.S * g.C) return {0, NO_SUCH_TAP};
    Tap tap = tap_of(number, g.C, g);
    return {2 * tap.offset, 1u << tap.r | 1u << (16 + tap.s)};
}

// A window, as the lanes that read it keep it.
struct Patch {
    unsigned long long corner;  // its address
    unsigned bits;

    __device__ static Patch of_lane(int lane, Spot mine, const real* x) {
        auto address = (unsigned long long)x + 2ll * mine.offset;
        return {__shfl_sync(~0u, address, lane), __shfl_sync(~0u, mine.bits, lane)};
    }

    // The 16 bits of x that lie under a tap.
    __device__ unsigned at(Spot tap, unsigned padding = 0) const {
        auto address = (const unsigned short*)(corner + (unsigned)tap.offset);
        return bits & tap.bits ? padding : __ldg(address);
    }
};

// A pair of the low halves of two words, or of their high halves.
__device__ inline unsigned lows(unsigned a, unsigned b) { return __byte_perm(a, b, 0x5410); }
__device__ inline unsigned highs(unsigned a, unsigned b) { return __byte_perm(a, b, 0x7632); }

// Calls visit(the first of 32 windows, the spot of this lane's one) for each of the warp's turns.
template <class Visit>
__device__ __forceinline__ void for_my_windows(const Window& g, Visit visit) {
    int lane = threadIdx.x % WARP, windows = g.N * g.P * g.Q;
#pragma unroll 1
    for (int first = thread_index() - lane; first < windows; first += gridDim.x * STEM_THREADS)
        visit(first, window_spot(first + lane, g));
}
