// The gradient of a convolution's input on tensor cores (mma.cuh): a product for each phase of the
// stride (phases.cuh).
#include "mma.cuh"
#include "phases.cuh"

// A split product writes only `partials`, which holds gridDim.z arrays of dx's shape.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) mma_dx(
    const real* dy, const real* w, real* dx, MAY_BE_NULL float* partials, Window g, PhaseSize size) {
    Phase phase(blockIdx.y, g, size);
    Tile tile(phase.rows(), g.C);
    multiply(GradientsByCell{dy, phase}, WeightsByChannel{w, phase}, tile, phase.depth());

    int mine = blockIdx.z * g.N * g.H * g.W * g.C;
    for_each_run(tile, [&](int row, int column, float* run) {
        Place place = phase.find_in_dx(row);
        if (!place.exists) return;
        if (partials)
            store_run(partials + mine + place.offset + column, run, g.C - column);
        else
            store_rounded_run(dx + place.offset + column, run, g.C - column);
    });
}
