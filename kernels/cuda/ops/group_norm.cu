// Group normalisation: in x (samples, pixels, channels), each sample has a Statistic
// (statistic.cuh) for each of its `groups` runs of channels.
//
// Either direction takes three launches:
//     1. sum each channel over each sample's pixels       shared out as in slices.cuh
//     2. combine the sums of each group's channels        a warp for each group (rows.cuh)
//     3. apply the formula to each value                  as the first
#include "rows.cuh"
#include "statistic.cuh"

// For each of a thread's channels, its group's entry in an array (samples, groups).
template <class Entry>
struct ForMyChannels {
    Entry entries[WIDTH];

    __device__ __forceinline__ ForMyChannels(const Entry* all, int groups, int channels) {
#pragma unroll
        for (int j = 0; j < WIDTH; j++)
            entries[j] = all[blockIdx.z * groups + (my_channel() + j) / (channels / groups)];
    }

    __device__ const Entry& operator()(int j) const { return entries[j]; }
};

// The sample and the channels that a warp of the second launch takes.
struct Group {
    int sample, size, first;

    __device__ Group(int groups, int channels)
        : sample(my_row() / groups), size(channels / groups), first(my_row() % groups * size) {}

    // The mean of term(c) over its channels.
    template <class Term>
    __device__ __forceinline__ float mean_of(Term term) const {
        float sum = 0.0f;
        for (int c = first + member(); c < first + size; c += team_size()) sum += term(c);
        return sum_across_team(sum) / size;
    }
};

// What the first launch left for one sample: (parts, 2, channels).
struct SampleSums {
    const float* partial;
    int parts, pixels, channels;

    // The first or the second sum of channel c, divided by the pixels.
    __device__ float mean(int which, int c) const {
        float sum = 0.0f;
        for (int part = 0; part < parts; part++) sum += partial[(2 * part + which) * channels + c];
        return sum / pixels;
    }
};

// ---- Forward ----

// Σ d and Σ d², where d = x − the channel's first value in the sample.
extern "C" __global__ void __launch_bounds__(BLOCK, 2) channel_sums(
    const real* __restrict__ x, float* __restrict__ partial, int pixels, int channels) {
    write_partial(sum_distances(x, pixels, channels), partial, channels);
}

// A group's variance is the mean of its channels' variances, plus the variance of their means.
extern "C" __global__ void group_statistics(
    const real* __restrict__ x, const float* __restrict__ partial,
    Statistic* __restrict__ statistics, float eps, int parts, int samples, int groups, int pixels,
    int channels) {
    if (my_row() >= samples * groups) return;
    Group group(groups, channels);
    SampleSums sums{partial + group.sample * parts * 2 * channels, parts, pixels, channels};
    Row first_pixel{x + group.sample * pixels * channels};

    float origin = first_pixel[group.first];
    auto offset_of = [&](int c) { return first_pixel[c] - origin + sums.mean(0, c); };
    float offset = group.mean_of(offset_of);
    float variance = group.mean_of([&](int c) {
        float own = sums.mean(1, c) - square(sums.mean(0, c));  // rounding can take it below 0
        return (own < 0.0f ? 0.0f : own) + square(offset_of(c) - offset);
    });
    if (member() == 0) statistics[my_row()] = {origin, offset, rsqrtf(variance + eps)};
}

extern "C" __global__ void __launch_bounds__(BLOCK, 2) group_norm(
    const real* __restrict__ x, const Statistic* __restrict__ statistics,
    const float* __restrict__ gamma, const float* __restrict__ beta, real* __restrict__ y,
    int groups, int pixels, int channels) {
    int c = my_channel();
    if (c >= channels) return;
    ForMyChannels<Statistic> statistic(statistics, groups, channels);
    Values gain = load_floats<WIDTH>(gamma + c), shift = load_floats<WIDTH>(beta + c);
    for_my_places(pixels, channels, [&](int i) {
        Values v = load(x + i);
#pragma unroll
        for (int j = 0; j < WIDTH; j++) v[j] = gain[j] * x_hat(v[j], statistic(j)) + shift[j];
        store_pack(y + i, v);
    });
}

// ---- Backward ----

// Σ dy and Σ dy x̂. Added up over the samples too, they are ∂L/∂β and ∂L/∂γ.
extern "C" __global__ void __launch_bounds__(BLOCK, 2) group_gradient_sums(
    const real* __restrict__ dy, const real* __restrict__ x,
    const Statistic* __restrict__ statistics, float* __restrict__ partial, int groups, int pixels,
    int channels) {
    Sums sums{};
    if (my_channel() < channels) {
        ForMyChannels<Statistic> statistic(statistics, groups, channels);
        for_my_places(pixels, channels,
                      [&](int i) { add_gradients(sums, load(dy + i), load(x + i), statistic); });
    }
    write_partial(sums, partial, channels);
}

// γ is the same throughout a channel, so the means of g = γ dy follow from those sums.
extern "C" __global__ void group_means(
    const float* __restrict__ partial, const float* __restrict__ gamma, Means* __restrict__ means,
    int parts, int samples, int groups, int pixels, int channels) {
    if (my_row() >= samples * groups) return;
    Group group(groups, channels);
    SampleSums sums{partial + group.sample * parts * 2 * channels, parts, pixels, channels};
    Means mine{group.mean_of([&](int c) { return gamma[c] * sums.mean(0, c); }),
               group.mean_of([&](int c) { return gamma[c] * sums.mean(1, c); })};
    if (member() == 0) means[my_row()] = mine;
}

extern "C" __global__ void __launch_bounds__(BLOCK, 2) group_norm_backward(
    const real* __restrict__ dy, const real* __restrict__ x,
    const Statistic* __restrict__ statistics, const Means* __restrict__ all_means,
    const float* __restrict__ gamma, real* __restrict__ dx, int groups, int pixels, int channels) {
    if (my_channel() >= channels) return;
    ForMyChannels<Statistic> statistic(statistics, groups, channels);
    ForMyChannels<Means> means(all_means, groups, channels);
    Values gain = load_floats<WIDTH>(gamma + my_channel());
    for_my_places(pixels, channels, [&](int i) {
        Values gradient = load(dy + i), v = load(x + i);
#pragma unroll
        for (int j = 0; j < WIDTH; j++)
            v[j] = dx_of(gain[j] * gradient[j], v[j], statistic(j), means(j));
        store_pack(dx + i, v);
    });
}
