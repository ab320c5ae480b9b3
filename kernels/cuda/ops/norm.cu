// Batch normalisation, with x seen as a matrix (rows, channels).
//
// A thread stays in one channel and walks down the rows (columns.cuh), so it works out that
// channel's constants once. Both statistics come from one pass over x. fused_norm.cu does the same
// together with the layers that follow.
#include "columns.cuh"
#include "real.cuh"

// First stage: partial (gridDim.y, 2, channels) gets Σ x and Σ x².
//
// The variance is mean(x²) − mean(x)², which cancels badly in float32 if the mean dwarfs the
// spread, and float64 is slow on most GPUs. So a thread sums in float32 the small distances
// d = x − x₀ from its own first value, and only converts its totals to float64.
extern "C" __global__ void moment_sums(
    const real* __restrict__ x, double* __restrict__ partial, int rows, int channels) {
    int c = my_column(), count = 0;
    float origin = 0.0f, sum = 0.0f, squares = 0.0f;
    if (c < channels && first_row() < rows) {
        origin = to_float(x[first_row() * channels + c]);
#pragma unroll 4
        for (int row = first_row(); row < rows; row += row_step(), count++) {
            float d = to_float(x[row * channels + c]) - origin;
            sum += d;
            squares += d * d;
        }
    }
    double x0 = origin;
    double block_sum = sum_down_block(count * x0 + sum);
    double block_squares = sum_down_block(count * x0 * x0 + 2 * x0 * sum + squares);
    if (c >= channels || threadIdx.y > 0) return;
    partial[2 * blockIdx.y * channels + c] = block_sum;
    partial[(2 * blockIdx.y + 1) * channels + c] = block_squares;
}

// Second stage: each channel's mean and biased variance.
extern "C" __global__ void moments(
    const double* __restrict__ partial, float* __restrict__ mean, float* __restrict__ variance,
    int parts, int rows, int channels) {
    int c = my_column();
    double average = sum_column(partial, parts, 2 * channels, c) / rows;
    double squares = sum_column(partial, parts, 2 * channels, channels + c) / rows;
    if (c >= channels || threadIdx.y > 0) return;
    double spread = squares - average * average;
    mean[c] = average;
    variance[c] = spread < 0 ? 0 : spread;  // rounding can take a constant channel below 0
}

// y = γ x̂ + β, where x̂ = (x − mean) / σ and σ = √(variance + eps)
extern "C" __global__ void normalize(
    const real* __restrict__ x, const float* __restrict__ mean, const float* __restrict__ variance,
    MAY_BE_NULL const float* __restrict__ gamma, const float* __restrict__ beta,
    real* __restrict__ y, float eps, int rows, int channels) {
    int c = my_column();
    if (c >= channels) return;
    float centre = mean[c], shift = beta[c];
    float gain = (gamma ? gamma[c] : 1.0f) / sqrtf(variance[c] + eps);
#pragma unroll 4
    for (int row = first_row(); row < rows; row += row_step())
        y[row * channels + c] = to_real((to_float(x[row * channels + c]) - centre) * gain + shift);
}

// First stage: partial (gridDim.y, 2, channels) gets Σ dy and Σ dy (x − mean).
extern "C" __global__ void gradient_sums(
    const real* __restrict__ dy, const real* __restrict__ x, const float* __restrict__ mean,
    double* __restrict__ partial, int rows, int channels) {
    int c = my_column();
    float sum = 0.0f, weighted = 0.0f;
    if (c < channels) {
        float centre = mean[c];
#pragma unroll 4
        for (int row = first_row(); row < rows; row += row_step()) {
            int i = row * channels + c;
            sum += to_float(dy[i]);
            weighted += to_float(dy[i]) * (to_float(x[i]) - centre);
        }
    }
    double block_sum = sum_down_block(sum), block_weighted = sum_down_block(weighted);
    if (c >= channels || threadIdx.y > 0) return;
    partial[2 * blockIdx.y * channels + c] = block_sum;
    partial[(2 * blockIdx.y + 1) * channels + c] = block_weighted;
}

// Second stage: ∂L/∂β = Σ dy and ∂L/∂γ = Σ dy x̂.
extern "C" __global__ void parameter_gradients(
    const double* __restrict__ partial, const float* __restrict__ variance,
    float* __restrict__ dgamma, float* __restrict__ dbeta, float eps, int parts, int channels) {
    int c = my_column();
    float sum = sum_column(partial, parts, 2 * channels, c);
    float weighted = sum_column(partial, parts, 2 * channels, channels + c);
    if (c >= channels || threadIdx.y > 0) return;
    dbeta[c] = sum;
    dgamma[c] = weighted / sqrtf(variance[c] + eps);
}

// dx = γ/σ · (dy − (∂L/∂β + x̂ ∂L/∂γ) / rows). The last two terms are the paths through the mean
// and the variance, so they are there only if those came from this batch.
extern "C" __global__ void normalize_backward(
    const real* __restrict__ dy, const real* __restrict__ x, const float* __restrict__ mean,
    const float* __restrict__ variance, MAY_BE_NULL const float* __restrict__ gamma,
    const float* __restrict__ dgamma, const float* __restrict__ dbeta, real* __restrict__ dx,
    float eps, bool from_batch, int rows, int channels) {
    int c = my_column();
    if (c >= channels) return;
    float centre = mean[c], sigma = sqrtf(variance[c] + eps);
    float gain = (gamma ? gamma[c] : 1.0f) / sigma;
    float level = from_batch ? dbeta[c] / rows : 0.0f;
    float tilt = from_batch ? dgamma[c] / rows / sigma : 0.0f;
#pragma unroll 4
    for (int row = first_row(); row < rows; row += row_step()) {
        int i = row * channels + c;
        float g = to_float(dy[i]);
        dx[i] = to_real(gain * (from_batch ? g - level - (to_float(x[i]) - centre) * tilt : g));
    }
}

// target ← keep · target + take · source, for the running statistics
extern "C" __global__ void blend(
    float* target, float keep, const float* source, float take, int count) {
    int i = thread_index();
    if (i < count) target[i] = blended(target + i, keep, source[i], take);
}
