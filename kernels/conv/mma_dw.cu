// The gradients of a convolution's weights and bias on tensor cores (mma.cuh):
//
//     dw[k, (r, s, c)] = Σ over (n, p, q) of dy[(n, p, q), k] · patches[(n, p, q), (r, s, c)]
//     db[k]            = Σ over (n, p, q) of dy[(n, p, q), k]
#include "mma.cuh"
#include "patches.cuh"

// dw is (gridDim.z, K, R, S, C) and db is (gridDim.z, K): a partial for each part of the depth.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) mma_dw(
    const real* dy, const real* x, float* dw, MAY_BE_NULL float* db, Window g) {
    Tile tile(g.K, g.R * g.S * g.C);
    float* db_partial = db ? db + blockIdx.z * g.K : nullptr;
    multiply(GradientsByChannel{dy, g.K}, PatchesByTap{x, g}, tile, g.N * g.P * g.Q, db_partial);
    store_partial(dw, tile);
}
