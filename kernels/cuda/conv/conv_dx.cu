// The gradient of a convolution's input as a matrix product (matmul.cuh), one for each phase of
// the stride (phases.cuh).
#include "matmul.cuh"
#include "phases.cuh"

// The result's rows go to the phase's cells of dx.
struct CellsOfPhase {
    float* values;
    int size;
    const Phase& phase;

    __device__ Place find(int row) const { return phase.find_in_dx(row); }
};

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) conv_dx(
    const float* dy, const float* w, float* dx, Window g, PhaseSize size, Band band) {
    Phase phase(blockIdx.y, g, size, band.width);
    CellsOfPhase result{dx, g.N * g.H * g.W * g.C, phase};
    GradientsByCell gradients{dy, phase, band_start(band, tile_left(g.C))};
    multiply(gradients, WeightsByChannel{w, phase}, result, phase.rows(), g.C, phase.depth());
}
