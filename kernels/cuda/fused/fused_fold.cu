// With its running statistics, batch normalisation is the same straight line at every pixel:
//
//     γ (sum + b − mean) / σ + β  =  scale · sum + shift
//
// So the convolution before it can apply it in its epilogue (epilogue.cuh), and it needs no pass
// over the map. Scaling the weights instead would round them a second time in 16 bits, where a
// small γ / σ could also take them below fp16's range.
#include "common.cuh"

extern "C" __global__ void fold_norm(
    MAY_BE_NULL const float* b, const float* mean, const float* variance,
    MAY_BE_NULL const float* gamma, const float* beta, float eps, float* scale, float* shift,
    int channels) {
    int c = thread_index();
    if (c >= channels) return;
    float gain = (gamma ? gamma[c] : 1.0f) * rsqrtf(variance[c] + eps);
    scale[c] = gain;
    shift[c] = beta[c] + gain * ((b ? b[c] : 0.0f) - mean[c]);
}
