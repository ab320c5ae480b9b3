// An activation φ by itself. Memory sets its speed, so a thread takes 16 bytes.
#include "fixed_function.cuh"
#include "packs.cuh"

extern "C" __global__ void activate(
    const real* __restrict__ x, real* __restrict__ y, float slope, int count) {
    auto v = load_mine(x, count);
#pragma unroll
    for (int j = 0; j < PACK; j++) v[j] = value_of(PHI, v[j], slope);
    store_mine(y, count, v);
}

extern "C" __global__ void activate_backward(
    const real* __restrict__ dy, const real* __restrict__ kept, real* __restrict__ dx, float slope,
    int count) {
    auto gradient = load_mine(dy, count), v = load_mine(kept, count);
#pragma unroll
    for (int j = 0; j < PACK; j++) gradient[j] *= derivative_of(PHI, v[j], slope);
    store_mine(dx, count, gradient);
}
