// The max pool after a convolution, or after a convolution that has applied its own ReLU.
//
// pool.cu is the plain version. This one is faster because it moves 16 bytes an access and keeps a
// byte for each winner, and because that byte also tells where the ReLU was off. So the ReLU needs
// no backward pass of its own, and the convolution's output is freed as soon as it is pooled.
#include "winners.cuh"

// Inference passes no `winners`.
extern "C" __global__ void __launch_bounds__(BLOCK, 4) pool_forward(
    const real* __restrict__ x, real* __restrict__ y,
    MAY_BE_NULL unsigned char* __restrict__ winners, bool after_relu, Window g) {
    int c = my_channel();
    if (c >= g.C) return;
    for (int window = first_row(); window < g.N * g.P * g.Q; window += row_step()) {
        Best best = best_of(x, window, c, g, [](int, float value) { return value; });
#pragma unroll
        for (int j = 0; j < WIDTH; j++)
            if (after_relu && !(best.y[j] > 0.0f)) best.cell[j] = NOBODY;
        store_pack(y + window * g.C + c, best.y);
        if (winners) store_winners(winners + window * g.C + c, best);
    }
}

extern "C" __global__ void __launch_bounds__(BLOCK, 4) pool_backward(
    const real* __restrict__ dy, const unsigned char* __restrict__ winners, real* __restrict__ dx,
    Window g) {
    int c = my_channel();
    if (c >= g.C) return;
    for_my_rows(g.N * g.H * g.W, [&](int pixel) {
        store_pack(dx + pixel * g.C + c, gradient_of_pixel(dy, winners, pixel, c, g));
    });
}
