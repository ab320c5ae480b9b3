// Softmax, the loss, its gradient and the number of right answers, a team of threads a sample.
//
// A batch's outputs are usually so few that one block takes them all. It can then add up the scores
// by itself, and the whole op is one launch. The totals stay on the GPU, so the host need not wait
// for a step to finish.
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
};

// Σ cₖ tₖ / Σ tₖ, which for a label is its class's weight. With no weights or no target it is 1.
__device__ inline float weight_of(Sample s, const float* c) {
    if (!c) return 1.0f;
    float weighted = 0.0f;
    float total = 0.0f;
    for (int k = member(); k < s.K; k += team_size()) {
        weighted += c[k] * s.t(k);
        total += s.t(k);
    }
    weighted = sum_across_team(weighted);
    total = sum_across_team(total);
    return total != 0.0f ? weighted / total : 1.0f;
}

// Each loss writes scale · ∂loss/∂z, and returns this member's part of the loss.

// With aₖ = weight · ((1 − smoothing) tₖ + smoothing / K):
// loss = −Σ aₖ ln softmax(z)ₖ, and ∂loss/∂zₖ = softmax(z)ₖ Σ a − aₖ.
__device__ inline float cross_entropy(
    Sample s, float largest, float scale, float smoothing, const float* c) {
    float weight = weight_of(s, c);
    auto a = [&](int k) { return weight * ((1.0f - smoothing) * s.t(k) + smoothing / s.K); };
    float sum = sum_of_exponentials(s.z, s.K, largest);
    float total_a = 0.0f, loss = 0.0f;
    for (int k = member(); k < s.K; k += team_size()) total_a += a(k);
    total_a = sum_across_team(total_a);
    for (int k = member(); k < s.K; k += team_size()) {
        float shifted = s.z[k] - largest;
        loss -= a(k) * (shifted - logf(sum));
        s.dz[k] = to_real(scale * (expf(shifted) / sum * total_a - a(k)));
    }
    return loss;
}

// With a = 1 − t + c t: loss = Σ a ln(1 + exp z) − c t z, arranged so that exp cannot overflow.
// ∂loss/∂z = a σ(z) − c t.
__device__ inline float binary_cross_entropy(Sample s, float scale, const float* c) {
    float loss = 0.0f;
    for (int k = member(); k < s.K; k += team_size()) {
        float z = s.z[k], ct = (c ? c[k] : 1.0f) * s.t(k), a = 1.0f + (ct - s.t(k));
        loss += a * fmaxf(z, 0.0f) - ct * z + a * log1pf(expf(-fabsf(z)));
        s.dz[k] = to_real(scale * (a * sigmoid(z) - ct));
    }
    return loss;
}

// A regression's z − t. `units` is null, or K means and then K deviations that standardise t.
struct Error {
    float standardised;  // for the gradient
    float in_units;      // for the score
};

__device__ inline Error error_of(Sample s, int k, const float* units) {
    float mean = units ? units[k] : 0.0f;
    float deviation = units ? units[s.K + k] : 1.0f;
    float error = s.z[k] - (s.t(k) - mean) / deviation;
    return {error, error * deviation};
}

// loss = factor · Σ (z − t)², and ∂loss/∂z = 2 factor · (z − t).
__device__ inline float squared_errors(Sample s, float scale, float factor, const float* units) {
    float loss = 0.0f;
    for (int k = member(); k < s.K; k += team_size()) {
        auto [error, in_units] = error_of(s, k, units);
        loss += factor * in_units * in_units;
        s.dz[k] = to_real(scale * (2.0f * factor) * error);
    }
    return loss;
}

// loss = Σ |z − t| / K, and ∂loss/∂z = sign(z − t) / K.
__device__ inline float absolute_errors(Sample s, float scale, const float* units) {
    float loss = 0.0f;
    for (int k = member(); k < s.K; k += team_size()) {
        auto [error, in_units] = error_of(s, k, units);
        float sign = error > 0.0f ? 1.0f : error < 0.0f ? -1.0f : error;  // 0 and NaN stay
        loss += fabsf(in_units) / s.K;
        s.dz[k] = to_real(scale * sign / s.K);
    }
    return loss;
}

// c holds a cross-entropy's class weights, or a regression's units.
__device__ inline float loss_of(
    LossKind kind, Sample s, float largest, float scale, float smoothing, const float* c) {
    switch (kind) {
        case CROSS_ENTROPY: return cross_entropy(s, largest, scale, smoothing, c);
        case BINARY_CROSS_ENTROPY: return binary_cross_entropy(s, scale, c);
        case QUADRATIC: return squared_errors(s, scale, 0.5f, c);
        case MSE: return squared_errors(s, scale, 1.0f / s.K, c);
        case MAE: return absolute_errors(s, scale, c);
    }
    no_such_case();
}

// 1 or 0 for a choice among classes; for separate yes-or-no answers, the share that is right.
__device__ inline double rightness(Sample s, LossKind kind, int choice) {
    bool yes_or_no = s.K == 1 || (kind == BINARY_CROSS_ENTROPY && s.values);
    if (!yes_or_no) return choice == (s.values ? first_largest(s.values, s.K).index : s.label);

    bool logits = kind == CROSS_ENTROPY || kind == BINARY_CROSS_ENTROPY;
    float threshold = logits ? 0.0f : 0.5f, right = 0.0f;
    for (int k = member(); k < s.K; k += team_size())
        right += (s.z[k] > threshold) == (s.t(k) > 0.5f);
    return (double)sum_across_team(right) / s.K;
}

struct Score {
    double loss, right;
};

__device__ inline int thread_in_block() { return threadIdx.y * blockDim.x + threadIdx.x; }

__device__ inline Score sum_across_warp(Score score) {
    for (int distance = WARP / 2; distance > 0; distance /= 2) {
        score.loss += __shfl_xor_sync(ALL_LANES, score.loss, distance);
        score.right += __shfl_xor_sync(ALL_LANES, score.right, distance);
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

// `totals` holds the sum of the losses, the number of right answers, and the first step whose loss
// was not finite.
__device__ inline void record(Score score, double* totals, const Tick* clock) {
    totals[0] += score.loss;
    totals[1] += score.right;
    bool finite = score.loss - score.loss == 0;  // ∞ − ∞ and NaN − NaN are NaN
    if (!finite && totals[2] == 0) totals[2] = clock->step;
}

// Calls formula(n, sample, its largest output) for each sample, and adds up the scores.
//
// The targets are either `labels` (N,) or `values` (N, K). Several blocks cannot all add to the
// totals, so they leave their sums in scores (gridDim.x, 2).
template <class Formula>
__device__ __forceinline__ void score_samples(
    Formula formula, LossKind kind, const real* outputs, const int* labels, const float* values,
    real* gradient, double* scores, double* totals, const Tick* clock, int N, int K) {
    Score score{};
    for (int n = my_row(); n < N; n += gridDim.x * blockDim.y) {
        Sample s{{outputs + n * K}, values ? values + n * K : nullptr, labels ? labels[n] : 0, K,
                 gradient + n * K};
        Largest top = first_largest(s.z, K);
        score.loss += formula(n, s, top.value);
        double right = rightness(s, kind, top.index);
        if (member() == 0) score.right += right;
    }
    score = sum_across_block(score);
    if (thread_in_block() > 0) return;
    if (!scores) return record(score, totals, clock);
    scores[2 * blockIdx.x] = score.loss;
    scores[2 * blockIdx.x + 1] = score.right;
}

extern "C" __global__ void __launch_bounds__(MOST_THREADS) loss(
    LossKind kind, MAY_BE_NULL const float* __restrict__ class_weights, float smoothing,
    const real* __restrict__ outputs, MAY_BE_NULL const int* __restrict__ labels,
    MAY_BE_NULL const float* __restrict__ values, real* __restrict__ gradient,
    MAY_BE_NULL double* scores, double* totals, const Tick* clock,
    MAY_BE_NULL const float* loss_scale, float scale, int N, int K) {
    scale *= factor_of(loss_scale);
    auto formula = [&](int, Sample s, float largest) {
        return loss_of(kind, s, largest, scale, smoothing, class_weights);
    };
    score_samples(formula, kind, outputs, labels, values, gradient, scores, totals, clock, N, K);
}

// A user's own code has computed the losses (N,) and their gradients (N, K), in float32. Scaling
// those before they are rounded is what keeps a small one from vanishing in fp16.
extern "C" __global__ void __launch_bounds__(MOST_THREADS) own_loss(
    const float* __restrict__ own_losses, const float* __restrict__ own_gradient,
    const real* __restrict__ outputs, MAY_BE_NULL const int* __restrict__ labels,
    MAY_BE_NULL const float* __restrict__ values, real* __restrict__ gradient,
    MAY_BE_NULL double* scores, double* totals, const Tick* clock,
    MAY_BE_NULL const float* loss_scale, float scale, int N, int K) {
    scale *= factor_of(loss_scale);
    auto copy = [&](int n, Sample s, float) {
        for (int k = member(); k < K; k += team_size())
            s.dz[k] = to_real(scale * own_gradient[n * K + k]);
        return member() == 0 ? own_losses[n] : 0.0f;
    };
    score_samples(copy, QUADRATIC, outputs, labels, values, gradient, scores, totals, clock, N, K);
}

// Each block counts some of the pixels that have a label.
extern "C" __global__ void count_labelled(
    const unsigned char* __restrict__ labels, double* counts, int pixels) {
    int count = 0;
    for (long long n = thread_index(); n < pixels; n += gridDim.x * blockDim.x)
        count += labels[n] != IGNORED;
    Score all = sum_across_block(Score{0.0, (double)count});
    if (threadIdx.x == 0) counts[blockIdx.x] = all.right;
}

// Each of the N pixels that has a label is a sample. `counts` are count_labelled's, in `parts`.
extern "C" __global__ void __launch_bounds__(BLOCK) pixel_loss(
    LossKind kind, MAY_BE_NULL const float* __restrict__ class_weights, float smoothing,
    const real* __restrict__ outputs, const unsigned char* __restrict__ labels,
    real* __restrict__ gradient, double* scores, double* totals, const double* counts, int parts,
    MAY_BE_NULL const float* loss_scale, float scale, bool averaged, int N, int K) {
    int labelled = 0;
    for (int part = 0; part < parts; part++) labelled += (int)counts[part];
    scale *= factor_of(loss_scale) / (averaged ? max(labelled, 1) : 1);

    Score score{};
    for (int n = my_row(); n < N; n += gridDim.x * blockDim.y) {
        Sample s{{outputs + n * K}, nullptr, labels[n], K, gradient + n * K};
        if (s.label == IGNORED) {
            for (int k = member(); k < K; k += team_size()) s.dz[k] = to_real(0.0f);
            continue;
        }
        Largest top = first_largest(s.z, K);
        score.loss += loss_of(kind, s, top.value, scale, smoothing, class_weights);
        double right = rightness(s, kind, top.index);
        if (member() == 0) score.right += right;
    }
    score = sum_across_block(score);
    if (thread_in_block() > 0) return;
    scores[2 * blockIdx.x] = score.loss;
    scores[2 * blockIdx.x + 1] = score.right;
    if (blockIdx.x == 0) totals[3] += labelled;
}

// The targets (N, K) that the labels (N,) stand for. count = N · K.
extern "C" __global__ void target_values(
    const int* __restrict__ labels, float* __restrict__ values, int K, int count) {
    int i = thread_index();
    if (i < count) values[i] = target_of(labels[i / K], i % K, K);
}

// For one block, after a loss that took `parts` blocks.
extern "C" __global__ void add_to_totals(
    const double* scores, double* totals, const Tick* clock, int parts) {
    Score score{};
    for (int part = threadIdx.x; part < parts; part += blockDim.x) {
        score.loss += scores[2 * part];
        score.right += scores[2 * part + 1];
    }
    score = sum_across_block(score);
    if (threadIdx.x == 0) record(score, totals, clock);
}
