// Assembles a batch from a data set in the GPU's memory: one thread for each value.
//
// Picking, normalising and augmenting are one pass. A thread works backward from its output
// cell to the pixel that the cell shows, and draws the image's random numbers for itself.
#include "random.cuh"
#include "real.cuh"
#include "window.cuh"

enum Flip { NEVER, RANDOM, ALTERNATE };

// The options of Augment (cnnlab/backends/augmentation.py), and the key of their random numbers.
struct Augment {
    unsigned key;
    Flip flip;
    int shift;
    bool reflect;
    int cutout;
    float crop;
};

// A batch of vectors has H = W = 1.
struct BatchShape {
    int N;
    Divisor H, W, C;
};

// Draw i for the image in that row of the data set.
__device__ inline unsigned draw(unsigned key, int epoch, int row, int i) {
    return random_bits(random_bits(random_bits(key, epoch), row), i);
}

__device__ inline bool is_flipped(const Augment& a, int epoch, int row) {
    switch (a.flip) {
        case NEVER: return false;
        case RANDOM: return draw(a.key, epoch, row, 0) % 2;
        case ALTERNATE: return (epoch + draw(a.key, 0, row, 0)) % 2;
    }
    no_such_case();
}

// Along one axis, the cell that `cell` shows after a shift. Without `reflect` it may be outside.
__device__ inline int shifted(int cell, int size, const Augment& a, unsigned bits) {
    cell += (int)(bits % (2 * a.shift + 1)) - a.shift;
    if (!a.reflect) return cell;
    int period = max(2 * (size - 1), 1);  // 0 1 2 3 2 1, 0 1 2 3 2 1, …
    cell = max(cell, -cell) % period;
    return min(cell, period - cell);
}

// Along one axis, whether the cutout covers `cell`.
__device__ inline bool is_cut(int cell, int size, int side, unsigned bits) {
    return within(cell - ((int)(bits % size) - side / 2), side);
}

// The same draw as a number from 0 to 1.
__device__ inline float uniform(const Augment& a, int epoch, int row, int i) {
    return draw(a.key, epoch, row, i) / 4294967296.0f;
}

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

// Cell (h, w) of one channel of the image, after its random crop.
template <class Pixel>
__device__ inline float cropped(
    const Pixel* channel, int h, int w, const BatchShape& b, const Augment& a, int epoch,
    int row) {
    auto at = [&](int down, int across) -> float { return channel[(down * b.W + across) * b.C]; };
    if (a.crop == 0.0f) return at(h, w);
    float area = a.crop + (1.0f - a.crop) * uniform(a, epoch, row, 5);
    float ratio = expf((2.0f * uniform(a, epoch, row, 6) - 1.0f) * logf(4.0f / 3.0f));
    Between down(h, b.H, sqrtf(area / ratio), uniform(a, epoch, row, 7));
    Between across(w, b.W, sqrtf(area * ratio), uniform(a, epoch, row, 8));
    return down.mix(
        across.mix(at(down.low, across.low), at(down.low, across.high)),
        across.mix(at(down.high, across.low), at(down.high, across.high)));
}

// Where the sample at that position of the order is stored. Of a streamed data set the GPU holds
// only a ring of that many rows, which is filled in order (streaming.py). Otherwise `ring` is 0.
__device__ inline long long place_of(int position, const int* order, int ring) {
    return ring ? position % ring : order[position];
}

template <class Pixel>
__device__ inline void gather_inputs(
    const Pixel* inputs, int ring, const int* order, const Tick* clock, const float* scale,
    const float* offset, real* batch, BatchShape b, Augment a) {
    int i = thread_index();
    if (i >= b.N * b.H * b.W * b.C) return;
    auto [n, h, w, c] = cell_at(i, b.H, b.W, b.C);
    int position = clock->position + n, row = order[position], epoch = clock->epoch;

    bool cut = is_cut(h, b.H, a.cutout, draw(a.key, epoch, row, 3)) &&
               is_cut(w, b.W, a.cutout, draw(a.key, epoch, row, 4));
    h = shifted(h, b.H, a, draw(a.key, epoch, row, 1));
    w = shifted(w, b.W, a, draw(a.key, epoch, row, 2));
    if (is_flipped(a, epoch, row)) w = b.W - 1 - w;

    const Pixel* image = inputs + place_of(position, order, ring) * (b.H * b.W * b.C);
    bool blank = cut || !within(h, b.H) || !within(w, b.W);
    batch[i] = to_real(
        blank ? 0.0f : cropped(image + c, h, w, b, a, epoch, row) * scale[c] + offset[c]);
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
