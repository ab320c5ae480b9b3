// Softmax, the loss, its gradient and the number of right answers, a team of threads a sample.
//
// A batch's outputs are usually so few that one block takes them all. It can then add up the scores
// by itself, and the whole op is one launch. The totals stay on the GPU, so the host need not wait
// for a step to finish.
#include "scores.cuh"

// The focal losses are compiled apart, as with the others they would not fit in the registers.
#ifndef FOCAL
#define FOCAL 0
#endif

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

// With those aₖ, p = softmax(z) and q = 1 − p: loss = −Σ aₖ qₖᵞ ln pₖ. Its gradient is that of the
// cross-entropy, with bₖ = aₖ qₖᵞ (1 − γ pₖ ln pₖ / qₖ) in the place of aₖ.
__device__ inline float focal(
    Sample s, float largest, float scale, float smoothing, float gamma, const float* c) {
    float weight = weight_of(s, c);
    float log_sum = logf(sum_of_exponentials(s.z, s.K, largest));
    struct Term {
        float loss, p, b;
    };
    auto term = [&](int k) {
        float log_p = s.z[k] - largest - log_sum;
        float p = expf(log_p);
        float q = 1.0f - p;
        float a = weight * ((1.0f - smoothing) * s.t(k) + smoothing / s.K);
        if (q <= 0.0f) return Term{0.0f, p, 0.0f};
        float focused = a * expf(gamma * logf(q));
        return Term{-focused * log_p, p, focused * (1.0f - gamma * p * log_p / q)};
    };
    float total_b = 0.0f;
    for (int k = member(); k < s.K; k += team_size()) total_b += term(k).b;
    total_b = sum_across_team(total_b);
    float loss = 0.0f;
    for (int k = member(); k < s.K; k += team_size()) {
        Term one = term(k);
        loss += one.loss;
        s.dz[k] = to_real(scale * (one.p * total_b - one.b));
    }
    return loss;
}

// With a = 1 − t + c t: loss = Σ a ln(1 + exp z) − c t z, arranged so that exp cannot overflow.
// ∂loss/∂z = a σ(z) − c t.
__device__ inline float binary_cross_entropy(Sample s, float scale, const float* c) {
    float loss = 0.0f;
    for (int k = member(); k < s.K; k += team_size()) {
        float z = s.z[k], ct = (c ? c[k] : 1.0f) * s.t(k), a = 1.0f + (ct - s.t(k));
        if (s.is_known(k)) loss += a * fmaxf(z, 0.0f) - ct * z + a * log1pf(expf(-fabsf(z)));
        s.dz[k] = to_real(s.is_known(k) ? scale * (a * sigmoid(z) - ct) : 0.0f);
    }
    return loss;
}

// With p = σ(z) and q = 1 − p: loss = −Σ c t qᵞ ln p + (1 − t) pᵞ ln q.
__device__ inline float binary_focal(Sample s, float scale, float gamma, const float* c) {
    float loss = 0.0f;
    for (int k = member(); k < s.K; k += team_size()) {
        float z = s.z[k];
        float rest = log1pf(expf(-fabsf(z)));
        float log_p = fminf(z, 0.0f) - rest;
        float log_q = fminf(-z, 0.0f) - rest;
        float p = expf(log_p);
        float q = expf(log_q);
        float yes = (c ? c[k] : 1.0f) * s.t(k) * expf(gamma * log_q);
        float no = (1.0f - s.t(k)) * expf(gamma * log_p);
        float slope = no * (p - gamma * q * log_q) - yes * (q - gamma * p * log_p);
        if (s.is_known(k)) loss -= yes * log_p + no * log_q;
        s.dz[k] = to_real(s.is_known(k) ? scale * slope : 0.0f);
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
    LossKind kind, Sample s, float largest, float scale, float smoothing, float gamma,
    const float* c) {
    if (FOCAL && kind == CROSS_ENTROPY) return focal(s, largest, scale, smoothing, gamma, c);
    if (FOCAL) return binary_focal(s, scale, gamma, c);
    switch (kind) {
        case CROSS_ENTROPY: return cross_entropy(s, largest, scale, smoothing, c);
        case BINARY_CROSS_ENTROPY: return binary_cross_entropy(s, scale, c);
        case QUADRATIC: return squared_errors(s, scale, 0.5f, c);
        case MSE: return squared_errors(s, scale, 1.0f / s.K, c);
        case MAE: return absolute_errors(s, scale, c);
    }
    no_such_case();
}

// `totals` holds the sum of the losses, the number of right answers, the first step whose loss was
// not finite, and the score's count.
__device__ inline void record(Score score, double* totals, const Tick* clock) {
    totals[0] += score.loss;
    totals[1] += score.right;
    bool finite = score.loss - score.loss == 0;  // ∞ − ∞ and NaN − NaN are NaN
    if (!finite && totals[2] == 0) totals[2] = clock->step;
    totals[3] += score.count;
}

// Calls formula(n, sample, its largest output) for each sample, and adds up the scores.
//
// The targets are either `labels` (N,) or `values` (N, K). A single block needs no `scores`.
template <class Formula>
__device__ __forceinline__ void score_samples(
    Formula formula, LossKind kind, const real* outputs, const int* labels, const float* values,
    real* gradient, double* scores, double* totals, const Tick* clock, int N, int K) {
    Score score{};
    int unknown = 0;
    for (int n = my_row(); n < N; n += gridDim.x * blockDim.y) {
        Sample s{{outputs + n * K}, values ? values + n * K : nullptr, labels ? labels[n] : 0, K,
                 gradient + n * K};
        Largest top = first_largest(s.z, K);
        score.loss += formula(n, s, top.value);
        double right = rightness(s, kind, top.index);
        if (member() == 0) score.right += right;
        if (kind != BINARY_CROSS_ENTROPY) continue;
        for (int k = member(); k < K; k += team_size()) unknown += !s.is_known(k);
    }
    score.count = unknown;
    score = sum_across_block(score);
    if (thread_in_block() > 0) return;
    if (!scores) return record(score, totals, clock);
    leave(score, scores);
}

extern "C" __global__ void __launch_bounds__(MOST_THREADS, 1) loss(
    LossKind kind, MAY_BE_NULL const float* __restrict__ class_weights, float smoothing,
    float gamma, const real* __restrict__ outputs, MAY_BE_NULL const int* __restrict__ labels,
    MAY_BE_NULL const float* __restrict__ values, real* __restrict__ gradient,
    MAY_BE_NULL double* scores, double* totals, const Tick* clock,
    MAY_BE_NULL const float* loss_scale, float scale, int N, int K) {
    scale *= factor_of(loss_scale);
    auto formula = [&](int, Sample s, float largest) {
        return loss_of(kind, s, largest, scale, smoothing, gamma, class_weights);
    };
    score_samples(formula, kind, outputs, labels, values, gradient, scores, totals, clock, N, K);
}

// A user's own code has computed the losses (N,) and their gradients (N, K), in float32. Scaling
// those before they are rounded is what keeps a small one from vanishing in fp16.
extern "C" __global__ void __launch_bounds__(MOST_THREADS, 1) own_loss(
    const float* __restrict__ own_losses, const float* __restrict__ own_gradient,
    const real* __restrict__ outputs, MAY_BE_NULL const int* __restrict__ labels,
    MAY_BE_NULL const float* __restrict__ values, real* __restrict__ gradient,
    MAY_BE_NULL double* scores, double* totals, const Tick* clock,
    MAY_BE_NULL const float* loss_scale, float scale, int N, int K) {
    scale *= factor_of(loss_scale);
    auto copy = [&](int n, Sample s, float) {
        for (int k = member(); k < K; k += team_size())
            s.dz[k] = to_real(s.is_known(k) ? scale * own_gradient[n * K + k] : 0.0f);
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
    Score all = sum_across_block(Score{0.0, 0.0, (double)count});
    if (threadIdx.x == 0) counts[blockIdx.x] = all.count;
}

// Each of the N pixels that has a label is a sample. `counts` are count_labelled's, in `parts`.
extern "C" __global__ void __launch_bounds__(BLOCK, 2) pixel_loss(
    LossKind kind, MAY_BE_NULL const float* __restrict__ class_weights, float smoothing,
    float gamma, const real* __restrict__ outputs, const unsigned char* __restrict__ labels,
    real* __restrict__ gradient, double* scores, const double* counts, int parts,
    MAY_BE_NULL const float* loss_scale, float scale, bool averaged, int N, int K) {
    int labelled = 0;
    for (int part = 0; part < parts; part++) labelled += (int)counts[part];
    scale *= factor_of(loss_scale) / (averaged ? max(labelled, 1) : 1);
    auto formula = [&](int, Sample s, float largest) {
        return loss_of(kind, s, largest, scale, smoothing, gamma, class_weights);
    };
    score_pixels(formula, kind, Score{}, outputs, labels, nullptr, gradient, scores, N, K);
}

// own_loss for masks: the losses are (images,), and their gradients are those of N pixels.
extern "C" __global__ void __launch_bounds__(BLOCK, 2) own_pixel_loss(
    const float* __restrict__ own_losses, const float* __restrict__ own_gradient,
    const real* __restrict__ outputs, const unsigned char* __restrict__ labels,
    real* __restrict__ gradient, double* scores, MAY_BE_NULL const float* loss_scale, float scale,
    int images, int N, int K) {
    scale *= factor_of(loss_scale);
    auto copy = [&](int n, Sample s, float) {
        for (int k = member(); k < K; k += team_size())
            s.dz[k] = to_real(scale * own_gradient[n * K + k]);
        return 0.0f;
    };
    Score score = share_of(own_losses, images);
    score_pixels(copy, QUADRATIC, score, outputs, labels, nullptr, gradient, scores, N, K);
}

// The targets (N, K) that the labels (N,) stand for. count = N · K.
extern "C" __global__ void target_values(
    const int* __restrict__ labels, float* __restrict__ values, int K, int count) {
    int i = thread_index();
    if (i < count) values[i] = target_of(labels[i / K], i % K, K);
}

// The same for the N pixels of masks, with 0 where there is no label.
extern "C" __global__ void mask_values(
    const unsigned char* __restrict__ labels, float* __restrict__ values, int K, int count) {
    int i = thread_index();
    if (i < count) values[i] = labels[i / K] == IGNORED ? 0.0f : target_of(labels[i / K], i % K, K);
}

// With 0 in the place of NaN.
extern "C" __global__ void known_values(
    const float* __restrict__ targets, float* __restrict__ values, int count) {
    int i = thread_index();
    if (i < count) values[i] = targets[i] == targets[i] ? targets[i] : 0.0f;
}

// For one block, after a loss that took `parts` blocks.
extern "C" __global__ void add_to_totals(
    const double* scores, double* totals, const Tick* clock, int parts) {
    Score score{};
    for (int part = threadIdx.x; part < parts; part += blockDim.x) {
        score.loss += scores[SCORE * part];
        score.right += scores[SCORE * part + 1];
        score.count += scores[SCORE * part + 2];
    }
    score = sum_across_block(score);
    if (threadIdx.x == 0) record(score, totals, clock);
}
