// Assembles a batch from a data set in the GPU's memory.
//
// Picking, normalising and augmenting are one pass. A thread works backward from an output cell to
// the pixel that the cell shows. It takes a strip of cells below one another, so that it draws the
// image's random numbers, and finds the column, only once.
#include "draws.cuh"
#include "real.cuh"

// Along one axis, the two cells that `cell` lies between once a box is stretched over the image.
struct Between {
    int low, high;
    float weight;  // of the high one

    __device__ Between(int cell, int size, float share, float place) {
        share = fminf(share, 1.0f);
        float centre = place * (1.0f - share) * size + (cell + 0.5f) * share - 0.5f;
        centre = fminf(fmaxf(centre, 0.0f), size - 1.0f);
        low = (int)centre, high = min(low + 1, size - 1), weight = centre - low;
    }

    __device__ float mix(float at_low, float at_high) const {
        return at_low + weight * (at_high - at_low);
    }
};

// The random box of a crop, as shares of the image's height and width.
struct Box {
    float high, wide, down, across;

    __device__ Box(float least, Draws draw) {
        float area = least + (1.0f - least) * draw.from_0_to_1(5);
        float ratio = expf((2.0f * draw.from_0_to_1(6) - 1.0f) * logf(4.0f / 3.0f));
        high = sqrtf(area / ratio), wide = sqrtf(area * ratio);
        down = draw.from_0_to_1(7), across = draw.from_0_to_1(8);
    }

    // Cell (h, w) of one channel, once the box is stretched over the image.
    template <class Pixel>
    __device__ float stretched(const Pixel* channel, int h, int w, const BatchShape& b) const {
        auto at = [&](int row, int column) -> float { return channel[(row * b.W + column) * b.C]; };
        Between rows(h, b.H, high, down), columns(w, b.W, wide, across);
        return rows.mix(columns.mix(at(rows.low, columns.low), at(rows.low, columns.high)),
                        columns.mix(at(rows.high, columns.low), at(rows.high, columns.high)));
    }
};

constexpr int STRIP = 4;  // cells, as in batch.py

template <int count>
struct AtOnce {
    static constexpr int CHANNELS = count;
};

// A thread along y takes a strip, and those along x take turns at its channels.
template <class Pixel>
__device__ inline void gather_inputs(
    const Pixel* inputs, int ring, const int* order, const Tick* clock, const float* scale,
    const float* offset, real* batch, BatchShape b, Augment a) {
    int n = (int)blockIdx.x / b.blocks;
    int strip = (int)blockIdx.x % b.blocks * blockDim.y + threadIdx.y;
    int top = strip / b.W * STRIP, column = strip % b.W;
    if (top >= b.H) return;
    int position = clock->position + n, row = order[position];
    const Pixel* image = inputs + place_of(position, order, ring) * (b.H * b.W * b.C);

    Draws draw(a, clock->epoch, row);
    Axis down(b.H, 0, a, draw), across(b.W, 1, a, draw);
    int w = across.source(column, a.reflect);
    if (is_flipped(a, clock->epoch, row)) w = b.W - 1 - w;
    int cut_rows = within(column - across.first_cut, a.cutout) ? a.cutout : 0;
    int shown_rows = within(w, b.W) ? b.H : 0;

    auto write = [&](auto at_once, auto value_at) {
        constexpr int COUNT = decltype(at_once)::CHANNELS;
#pragma unroll 1
        for (int c = threadIdx.x; c < b.C; c += COUNT * blockDim.x) {
            float scales[COUNT], offsets[COUNT], values[STRIP][COUNT] = {};
            for (int j = 0; j < COUNT; j++) scales[j] = scale[c + j], offsets[j] = offset[c + j];
#pragma unroll
            for (int i = 0; i < STRIP; i++) {  // all the loads first, so that they overlap
                int h = down.source(top + i, a.reflect);
                if (!within(h, shown_rows) | within(top + i - down.first_cut, cut_rows)) continue;
                for (int j = 0; j < COUNT; j++)
                    values[i][j] = value_at(h, c, j) * scales[j] + offsets[j];
            }
#pragma unroll
            for (int i = 0; i < STRIP; i++) {
                real* cell = batch + ((n * b.H + top + i) * b.W + column) * b.C + c;
                for (int j = 0; j < COUNT; j++)
                    if (top + i < b.H) cell[j] = to_real(values[i][j]);
            }
        }
    };
    if (a.crop != 0.0f) {
        Box box(a.crop, draw);
        auto stretched = [&](int h, int c, int) { return box.stretched(image + c, h, w, b); };
        return write(AtOnce<1>{}, stretched);
    }
    auto pixel = [&](int h, int c, int j) -> float { return (image + (h * b.W + w) * b.C + c)[j]; };
    b.C == 3 ? write(AtOnce<3>{}, pixel) : write(AtOnce<1>{}, pixel);
}

extern "C" __global__ void gather_bytes(
    MAY_BE_HUGE const unsigned char* inputs, int ring, const int* order, const Tick* clock,
    const float* scale, const float* offset, real* batch, BatchShape b, Augment a) {
    gather_inputs(inputs, ring, order, clock, scale, offset, batch, b, a);
}

extern "C" __global__ void gather_floats(
    MAY_BE_HUGE const float* inputs, int ring, const int* order, const Tick* clock,
    const float* scale, const float* offset, real* batch, BatchShape b, Augment a) {
    gather_inputs(inputs, ring, order, clock, scale, offset, batch, b, a);
}

// Copies the batch's rows of `width` targets: `count` values in all.
template <class Target>
__device__ inline void gather_targets(
    const Target* targets, int ring, const int* order, const Tick* clock, Target* batch,
    Divisor width, int count) {
    int i = thread_index();
    if (i >= count) return;
    long long row = place_of(clock->position + i / width, order, ring);
    batch[i] = targets[row * width.value + i % width];
}

extern "C" __global__ void gather_labels(
    const int* targets, int ring, const int* order, const Tick* clock, int* batch, Divisor width,
    int count) {
    gather_targets(targets, ring, order, clock, batch, width, count);
}

extern "C" __global__ void gather_values(
    MAY_BE_HUGE const float* targets, int ring, const int* order, const Tick* clock, float* batch,
    Divisor width, int count) {
    gather_targets(targets, ring, order, clock, batch, width, count);
}
