// The loss, its gradient and the number of right answers, one warp a sample.
//
// The totals stay on the GPU, so the host need not wait for a step to finish.
#include "columns.cuh"
#include "rows.cuh"

enum LossKind { CROSS_ENTROPY, BINARY_CROSS_ENTROPY, QUADRATIC };

// A sample's K outputs z and targets t, and where its gradient goes.
struct Sample {
    const float* z;
    const float* values;  // t, or null if a label stands for it
    int label;
    int K;
    float* dz;

    __device__ float t(int k) const { return values ? values[k] : K == 1 ? label : label == k; }
};

// Each loss writes scale · ∂loss/∂z, and returns this lane's part of the loss.

// With aₖ = cₖ ((1 − smoothing) tₖ + smoothing / K):
// loss = −Σ aₖ ln softmax(z)ₖ, and ∂loss/∂zₖ = softmax(z)ₖ Σ a − aₖ.
__device__ inline float cross_entropy(Sample s, float scale, float smoothing, const float* c) {
    auto a = [&](int k) {
        return (c ? c[k] : 1.0f) * ((1.0f - smoothing) * s.t(k) + smoothing / s.K);
    };
    float largest = s.z[first_largest(s.z, s.K)];
    float sum = sum_of_exponentials(s.z, s.K, largest);
    float total_a = 0.0f, loss = 0.0f;
    for (int k = lane(); k < s.K; k += WARP) total_a += a(k);
    total_a = sum_across_warp(total_a);
    for (int k = lane(); k < s.K; k += WARP) {
        float shifted = s.z[k] - largest;
        loss -= a(k) * (shifted - logf(sum));
        s.dz[k] = scale * (expf(shifted) / sum * total_a - a(k));
    }
    return loss;
}

// loss = Σ ln(1 + exp z) − t z, arranged so that exp cannot overflow. ∂loss/∂z = σ(z) − t.
__device__ inline float binary_cross_entropy(Sample s, float scale) {
    float loss = 0.0f;
    for (int k = lane(); k < s.K; k += WARP) {
        float z = s.z[k];
        loss += fmaxf(z, 0.0f) - s.t(k) * z + log1pf(expf(-fabsf(z)));
        s.dz[k] = scale * (sigmoid(z) - s.t(k));
    }
    return loss;
}

// loss = ½ Σ (z − t)², and ∂loss/∂z = z − t.
__device__ inline float quadratic(Sample s, float scale) {
    float loss = 0.0f;
    for (int k = lane(); k < s.K; k += WARP) {
        float error = s.z[k] - s.t(k);
        loss += 0.5f * error * error;
        s.dz[k] = scale * error;
    }
    return loss;
}

// 1 or 0 for a choice among classes; for separate yes-or-no answers, the share that is right.
__device__ inline double rightness(Sample s, LossKind kind) {
    bool yes_or_no = s.K == 1 || (kind == BINARY_CROSS_ENTROPY && s.values);
    if (!yes_or_no)
        return first_largest(s.z, s.K) == (s.values ? first_largest(s.values, s.K) : s.label);

    float threshold = kind == QUADRATIC ? 0.5f : 0.0f, right = 0.0f;
    for (int k = lane(); k < s.K; k += WARP) right += (s.z[k] > threshold) == (s.t(k) > 0.5f);
    return (double)sum_across_warp(right) / s.K;
}

// The targets are either `labels` (N,) or `values` (N, K).
// scores (N, 2) gets each sample's loss and rightness.
extern "C" __global__ void loss(
    LossKind kind, const float* outputs, MAY_BE_NULL const int* labels,
    MAY_BE_NULL const float* values, MAY_BE_NULL const float* class_weights, float* gradient,
    double* scores, float scale, float smoothing, int N, int K) {
    int n = my_row();
    if (n >= N) return;
    Sample s{outputs + n * K, values ? values + n * K : nullptr, labels ? labels[n] : 0, K,
             gradient + n * K};

    float part = kind == CROSS_ENTROPY ? cross_entropy(s, scale, smoothing, class_weights)
                 : kind == QUADRATIC   ? quadratic(s, scale)
                                       : binary_cross_entropy(s, scale);
    float whole = sum_across_warp(part);
    double right = rightness(s, kind);
    if (lane() > 0) return;
    scores[2 * n] = whole;
    scores[2 * n + 1] = right;
}

// For one block, one thread wide. `totals` holds the sum of the losses, the number of right
// answers, and the first step whose loss was not finite.
extern "C" __global__ void add_to_totals(
    const double* scores, double* totals, const Tick* clock, int N) {
    double losses = sum_column(scores, N, 2, 0), right = sum_column(scores, N, 2, 1);
    if (threadIdx.y > 0) return;
    totals[0] += losses;
    totals[1] += right;
    bool finite = losses - losses == 0;  // ∞ − ∞ and NaN − NaN are NaN
    if (!finite && totals[2] == 0) totals[2] = clock->step;
}
