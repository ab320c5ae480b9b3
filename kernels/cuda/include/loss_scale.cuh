// The state of fp16's loss scaling: a few floats in device memory. loss_scale.cu explains it.
#pragma once

enum LossScaleEntry {
    FACTOR,         // what the next loss's gradient is multiplied by
    GOOD_STEPS,     // since the factor last changed
    SKIPPED_STEPS,  // over the whole run
    UNSCALE,        // 1 / the factor that this step used, or 0 if the step is skipped
};

// Without loss scaling the state is null.
__device__ inline float factor_of(const float* state) { return state ? state[FACTOR] : 1.0f; }
__device__ inline float unscale_of(const float* state) { return state ? state[UNSCALE] : 1.0f; }
