// What the kernels of the losses share: a sample, and adding up the samples' scores.
#pragma once
#include "loss_scale.cuh"
#include "rows.cuh"

enum LossKind { CROSS_ENTROPY, BINARY_CROSS_ENTROPY, QUADRATIC, MSE, MAE };

constexpr int MOST_THREADS = 1024;  // in a block

// A label stands for a one-hot row of targets, or for the target itself if there is just one.
__device__ inline float target_of(int label, int k, int K) { return K == 1 ? label : label == k; }

// A sample's K outputs z and targets t, and where its gradient goes.
struct Sample {
    Row z;
    const float* values;  // t, or null if a label stands for it
    int label;
    int K;
    real* dz;

    __device__ float t(int k) const { return values ? values[k] : target_of(label, k, K); }
    __device__ bool is_known(int k) const { return t(k) == t(k); }  // which NaN is not
};

struct Score {
    double loss;
    double right;
    double count;  // of labelled pixels, or else of targets that are not known
};

constexpr int SCORE = 3;  // its numbers

// 1 or 0 for a choice among classes; for separate yes-or-no answers, the share that is right.
__device__ inline double rightness(Sample s, LossKind kind, int choice) {
    bool yes_or_no = s.K == 1 || (kind == BINARY_CROSS_ENTROPY && s.values);
    if (!yes_or_no) return choice == (s.values ? first_largest(s.values, s.K).index : s.label);

    bool logits = kind == CROSS_ENTROPY || kind == BINARY_CROSS_ENTROPY;
    float threshold = logits ? 0.0f : 0.5f, right = 0.0f;
    for (int k = member(); k < s.K; k += team_size())
        right += s.z[k] > threshold ? s.t(k) > 0.5f : s.t(k) <= 0.5f;  // NaN is neither
    return (double)sum_across_team(right) / s.K;
}

__device__ inline int thread_in_block() { return threadIdx.y * blockDim.x + threadIdx.x; }

__device__ inline Score sum_across_warp(Score score) {
    for (int distance = WARP / 2; distance > 0; distance /= 2) {
        score.loss += __shfl_xor_sync(ALL_LANES, score.loss, distance);
        score.right += __shfl_xor_sync(ALL_LANES, score.right, distance);
        score.count += __shfl_xor_sync(ALL_LANES, score.count, distance);
    }
    return score;
}

// Every thread of a block of whole warps must call it. The first warp gets the sum.
__device__ inline Score sum_across_block(Score score) {
    __shared__ Score of_warp[MOST_THREADS / WARP];
    int me = thread_in_block(), warps = blockDim.x * blockDim.y / WARP;
    score = sum_across_warp(score);
    if (me % WARP == 0) of_warp[me / WARP] = score;
    __syncthreads();
    if (me >= WARP) return score;
    return sum_across_warp(me < warps ? of_warp[me] : Score{});
}

// Several blocks cannot all add to the totals, so they leave their sums in (gridDim.x, SCORE).
__device__ inline void leave(Score score, double* scores) {
    scores[SCORE * blockIdx.x] = score.loss;
    scores[SCORE * blockIdx.x + 1] = score.right;
    scores[SCORE * blockIdx.x + 2] = score.count;
}

// The targets of N pixels are either the uint8 `labels` (N,) or `values` (N, K).
__device__ inline Sample pixel_at(
    int n, const real* outputs, const unsigned char* labels, const float* values, int K) {
    const float* own_values = values ? values + n * K : nullptr;
    return {{outputs + n * K}, own_values, labels ? labels[n] : 0, K, nullptr};
}

// This thread's share of losses (images,) that belong to no single pixel.
__device__ inline Score share_of(const float* losses, int images) {
    Score score{};
    if (member() > 0) return score;
    for (int n = my_row(); n < images; n += gridDim.x * blockDim.y) score.loss += losses[n];
    return score;
}

// Calls formula(n, sample, its largest output) for each labelled pixel, and adds to `score`.
template <class Formula>
__device__ __forceinline__ void score_pixels(
    Formula formula, LossKind kind, Score score, const real* outputs, const unsigned char* labels,
    const float* values, real* gradient, double* scores, int N, int K) {
    int labelled = 0;
    for (int n = my_row(); n < N; n += gridDim.x * blockDim.y) {
        Sample s = pixel_at(n, outputs, labels, values, K);
        s.dz = gradient + n * K;
        if (s.label == IGNORED) {
            for (int k = member(); k < K; k += team_size()) s.dz[k] = to_real(0.0f);
            continue;
        }
        Largest top = first_largest(s.z, K);
        score.loss += formula(n, s, top.value);
        double right = rightness(s, kind, top.index);
        if (member() > 0) continue;
        score.right += right;
        labelled++;
    }
    score.count = labelled;
    score = sum_across_block(score);
    if (thread_in_block() == 0) leave(score, scores);
}
