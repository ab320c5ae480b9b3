// The Dice loss, whose formula stands with losses.Dice. A team of threads takes each pixel.
//
// A pixel's gradient depends on sums over its whole image, so there are three kernels:
//
// dice_sums       each warp's part of I = Σ p t, Σ p and Σ t, for each class
// dice_slopes     each image's loss, and the two numbers for each class that ∂L/∂p is made of
// dice_gradient   ∂L/∂z, and the scores
#include "scores.cuh"

constexpr int CLASSES_EACH = 8;  // at most, for each member of a team
constexpr int SUMS = 3;

// One output stands for two classes.
__device__ inline int classes_of(int K) { return max(K, 2); }

// A pixel's probability p and target t for each class.
struct Pixel {
    Sample s;
    bool softmax;
    float largest;
    float sum;

    __device__ float p(int k) const {
        if (s.K == 1) return sigmoid(k ? s.z[0] : -s.z[0]);
        return softmax ? expf(s.z[k] - largest) / sum : sigmoid(s.z[k]);
    }
    __device__ float t(int k) const { return s.K > 1 ? s.t(k) : k ? s.t(0) : 1.0f - s.t(0); }
};

__device__ inline Pixel pixel_of(Sample s, LossKind kind, float largest) {
    bool softmax = kind == CROSS_ENTROPY || s.K == 1;  // σ(z) is the second of softmax(0, z)
    return {s, softmax, largest, sum_of_exponentials(s.z, s.K, largest)};
}

// Over the members that have the same place in each of a warp's teams.
__device__ inline float sum_across_teams(float value) {
    for (int distance = WARP / 2; distance >= team_size(); distance /= 2)
        value += __shfl_xor_sync(ALL_LANES, value, distance);
    return value;
}

// `blocks` share each image of P pixels. sums is (images, blocks · BLOCK / WARP, classes, SUMS).
extern "C" __global__ void __launch_bounds__(BLOCK, 2) dice_sums(
    LossKind kind, const real* __restrict__ outputs,
    MAY_BE_NULL const unsigned char* __restrict__ labels,
    MAY_BE_NULL const float* __restrict__ values, float* __restrict__ sums, int blocks, int P,
    int K) {
    int classes = classes_of(K);
    int image = blockIdx.x / blocks;
    float own[CLASSES_EACH][SUMS] = {};
    for (int n = blockIdx.x % blocks * blockDim.y + threadIdx.y; n < P; n += blocks * blockDim.y) {
        Sample s = pixel_at(image * P + n, outputs, labels, values, K);
        if (s.label == IGNORED) continue;
        Pixel pixel = pixel_of(s, kind, first_largest(s.z, K).value);
#pragma unroll
        for (int turn = 0; turn < CLASSES_EACH; turn++) {
            int k = member() + turn * team_size();
            float p = k < classes ? pixel.p(k) : 0.0f;
            float t = k < classes ? pixel.t(k) : 0.0f;
            own[turn][0] += p * t;
            own[turn][1] += p;
            own[turn][2] += t;
        }
    }
    int warp = (blockIdx.x * BLOCK + thread_in_block()) / WARP;
    bool writes = thread_in_block() % WARP < team_size();
#pragma unroll
    for (int turn = 0; turn < CLASSES_EACH; turn++) {
        int k = member() + turn * team_size();
#pragma unroll
        for (int which = 0; which < SUMS; which++) {
            float sum = sum_across_teams(own[turn][which]);
            if (writes && k < classes) sums[(warp * classes + k) * SUMS + which] = sum;
        }
    }
}

// With U = Σ (p + t) and the share s of each class, L = Σₖ s (1 − 2 I / U), so that
// ∂L/∂p = 2 s / U · (I / U − t). slopes (images, classes, 2) gets 2 s / U and I / U.
// A warp takes each image, whose sums come in `parts`.
extern "C" __global__ void __launch_bounds__(BLOCK, 2) dice_slopes(
    MAY_BE_NULL const float* __restrict__ class_weights, const float* __restrict__ sums,
    float* slopes, float* __restrict__ losses, int parts, int images, int K) {
    int classes = classes_of(K);
    int image = my_row();
    if (image >= images) return;
    slopes += image * classes * 2;
    float loss = 0.0f;
    float total_weight = 0.0f;
    for (int k = member(); k < classes; k += team_size()) {
        double both = 0;
        double found = 0;
        double wanted = 0;
        for (int part = image * parts; part < (image + 1) * parts; part++) {
            const float* some = sums + (part * classes + k) * SUMS;
            both += some[0];
            found += some[1];
            wanted += some[2];
        }
        int output = K > 1 ? k : k - 1;  // a single weight is that of the second class
        float weight = class_weights && output >= 0 ? class_weights[output] : 1.0f;
        weight = wanted > 0 ? weight : 0.0f;
        float either = wanted > 0 ? (float)(found + wanted) : 1.0f;
        float overlap = (float)both / either;
        slopes[2 * k] = 2.0f * weight / either;
        slopes[2 * k + 1] = overlap;
        loss += weight * (1.0f - 2.0f * overlap);
        total_weight += weight;
    }
    loss = sum_across_team(loss);
    total_weight = sum_across_team(total_weight);
    if (total_weight == 0.0f) total_weight = 1.0f;
    for (int k = member(); k < classes; k += team_size()) slopes[2 * k] /= total_weight;
    if (member() == 0) losses[image] = loss / total_weight;
}

// With g = ∂L/∂p, ∂L/∂z is p (g − Σ p g) under a softmax, and p (1 − p) g under a sigmoid.
extern "C" __global__ void __launch_bounds__(BLOCK, 2) dice_gradient(
    LossKind kind, const real* __restrict__ outputs,
    MAY_BE_NULL const unsigned char* __restrict__ labels,
    MAY_BE_NULL const float* __restrict__ values, const float* __restrict__ slopes,
    const float* __restrict__ losses, real* __restrict__ gradient, double* scores,
    MAY_BE_NULL const float* loss_scale, float scale, int images, int P, int K) {
    scale *= factor_of(loss_scale);
    int classes = classes_of(K);
    auto formula = [&](int n, Sample s, float largest) {
        Pixel pixel = pixel_of(s, kind, largest);
        const float* own = slopes + n / P * classes * 2;
        auto g = [&](int k) { return own[2 * k] * (own[2 * k + 1] - pixel.t(k)); };
        float mean = 0.0f;
        for (int k = member(); k < classes; k += team_size()) mean += pixel.p(k) * g(k);
        mean = sum_across_team(mean);
        for (int output = member(); output < K; output += team_size()) {
            int k = output + classes - K;
            float p = pixel.p(k);
            s.dz[output] = to_real(scale * p * (pixel.softmax ? g(k) - mean : (1.0f - p) * g(k)));
        }
        return 0.0f;
    };
    Score score = share_of(losses, images);
    score_pixels(formula, kind, score, outputs, labels, values, gradient, scores, images * P, K);
}
