// Writes that need no copy from the host, and so never make the host wait.
#include "common.cuh"
#include "real.cuh"

extern "C" __global__ void fill_with_zeros(unsigned* words, int count) {
    int i = thread_index();
    if (i < count) words[i] = 0u;
}

// For one thread.
extern "C" __global__ void set_clock(Tick* clock, int step, int epoch, int position, float lr) {
    *clock = {step, epoch, position, lr};
}

// The 16-bit copy of float32 weights.
extern "C" __global__ void fill_mirror(
    const float* __restrict__ weights, real* __restrict__ mirror, int count) {
    int i = thread_index();
    if (i < count) mirror[i] = to_real(weights[i]);
}
