// Dynamic loss scaling (Micikevicius and others, 2018), which fp16 needs.
//
// fp16 holds nothing below 6e-8, and many gradients are smaller. Multiplying the loss by a factor
// multiplies every gradient by it, and the update divides by it again, in float32. The best factor
// is the largest that does not overflow, and trying finds it: a step that overflows is skipped and
// halves the factor, and a long run of good steps doubles it. All of this is decided on the GPU,
// so the host never waits to hear how a step went.
//
// A skipped step leaves the weights, the optimizer's averages and Adam's count of steps as they
// are, while the schedule and batch norm's running averages go on. Checkpoints keep this state.
#include "columns.cuh"
#include "loss_scale.cuh"

constexpr int STEPS_BEFORE_GROWING = 2000;
constexpr float SMALLEST_FACTOR = 1.0f / 1024, LARGEST_FACTOR = 1 << 24;

// partial (gridDim.y,) gets Σ 0 · g: NaN if a gradient is infinite or NaN, and otherwise 0.
extern "C" __global__ void find_overflow(
    const float* __restrict__ gradients, double* __restrict__ partial, int count) {
    float sum = 0.0f;
#pragma unroll 8
    for (int i = first_row(); i < count; i += row_step()) sum += 0.0f * gradients[i];
    double total = sum_down_block(sum);
    if (threadIdx.y == 0) partial[blockIdx.y] = total;
}

// For one block, one thread wide. It runs between the backward pass and the update.
//
// If gradients are not finite even at the smallest factor, the factor is not to blame. That step
// goes ahead, so that its NaN reaches the weights and the loss, and stops the run as it would in
// any other precision.
extern "C" __global__ void adjust_loss_scale(const double* partial, float* state, int parts) {
    bool finite = sum_column(partial, parts, 1, 0) == 0;
    if (threadIdx.y > 0) return;
    float factor = state[FACTOR];
    bool skip = !finite && factor > SMALLEST_FACTOR;
    state[UNSCALE] = skip ? 0.0f : 1.0f / factor;
    if (skip) {
        state[FACTOR] = factor / 2;
        state[GOOD_STEPS] = 0;
        state[SKIPPED_STEPS] += 1;
    } else if (++state[GOOD_STEPS] >= STEPS_BEFORE_GROWING) {
        state[FACTOR] = fminf(2 * factor, LARGEST_FACTOR);
        state[GOOD_STEPS] = 0;
    }
}
