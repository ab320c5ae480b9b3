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

// For one thread. It moves on to a step's next batch, wherever the step began.
extern "C" __global__ void advance_clock(Tick* clock, int samples) { clock->position += samples; }

// For the weights' mirror, and for what a user's own layer returns.
extern "C" __global__ void to_reals(
    const float* __restrict__ floats, real* __restrict__ reals, int count) {
    int i = thread_index();
    if (i < count) reals[i] = to_real(floats[i]);
}

// For what a user's own layer is given.
extern "C" __global__ void to_floats(
    const real* __restrict__ reals, float* __restrict__ floats, int count) {
    int i = thread_index();
    if (i < count) floats[i] = to_float(reals[i]);
}

// For what a graph has computed, before the next graph overwrites it.
extern "C" __global__ void copy_reals(
    const real* __restrict__ reals, real* __restrict__ copies, int count) {
    int i = thread_index();
    if (i < count) copies[i] = reals[i];
}
