// Ops that treat each value by itself. Memory sets their speed, so most take 16 bytes a thread.
#include "packs.cuh"
#include "random.cuh"

extern "C" __global__ void scale(
    const real* __restrict__ x, real* __restrict__ y, float factor, int count) {
    auto v = load_mine(x, count);
    for (int j = 0; j < PACK; j++) v[j] *= factor;
    store_mine(y, count, v);
}

extern "C" __global__ void add(
    const real* __restrict__ a, const real* __restrict__ b, real* __restrict__ y, int count) {
    auto sum = load_mine(a, count), other = load_mine(b, count);
    for (int j = 0; j < PACK; j++) sum[j] += other[j];
    store_mine(y, count, sum);
}

extern "C" __global__ void multiply(
    const real* __restrict__ a, const real* __restrict__ b, real* __restrict__ y, int count) {
    auto v = load_mine(a, count), other = load_mine(b, count);
    for (int j = 0; j < PACK; j++) v[j] *= other[j];
    store_mine(y, count, v);
}

// Keeps a value, times `gain`, if its random bits reach the threshold. A sample has `width` values.
// With `whole_samples` they all take the bits of the first.
extern "C" __global__ void dropout(
    const real* __restrict__ x, real* __restrict__ y, const Tick* __restrict__ clock,
    unsigned key, unsigned threshold, float gain, bool whole_samples, Divisor width, int count) {
    unsigned epoch_key = random_bits(key, clock->epoch);
    auto v = load_mine(x, count);
#pragma unroll
    for (int j = 0; j < PACK; j++) {
        int i = first_of_mine() + j;
        unsigned sample_key = random_bits(epoch_key, clock->position + i / width);
        v[j] *= random_bits(sample_key, whole_samples ? 0 : i % width) >= threshold ? gain : 0.0f;
    }
    store_mine(y, count, v);
}

// One thread for each of `count` runs of `group` values.
extern "C" __global__ void product(
    const real* __restrict__ x, real* __restrict__ y, int group, int count) {
    int i = thread_index();
    if (i >= count) return;
    float all = 1.0f;
    for (int j = i * group; j < (i + 1) * group; j++) all *= to_float(x[j]);
    y[i] = to_real(all);
}

// dxᵢ = dy · the run's other factors, one thread for each i. y / xᵢ would fail where xᵢ is 0.
extern "C" __global__ void product_backward(
    const real* __restrict__ dy, const real* __restrict__ x, real* __restrict__ dx, Divisor group,
    int count) {
    int i = thread_index();
    if (i >= count) return;
    int run = i / group;
    float gradient = to_float(dy[run]);
    for (int j = run * group; j < (run + 1) * group; j++)
        if (j != i) gradient *= to_float(x[j]);
    dx[i] = to_real(gradient);
}
