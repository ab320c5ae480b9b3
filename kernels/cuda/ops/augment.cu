// The augmentations that come before batch.cu's, those that come after, and masks.
// cnnlab/backends/augmentation.py gives their exact meaning.
//
// blockIdx.x is the sample, and the blocks along y and z share it, so that a few large images fill
// the chip. Most cards are very slow in float64, so a pixel takes it only for a rotation. There it
// makes a mask's nearest pixel the one that NumPy picks.
#include "draws.cuh"
#include "rows.cuh"

#ifndef ROTATING
#define ROTATING 0
#endif

struct FirstPass {
    bool flip_vertical;
    float brightness, contrast, saturation;
    double rotate;  // in half turns
};

__device__ inline double unit(Draws draw, int i) { return draw(i) / 4294967296.0; }
__device__ inline double around(double a, Draws draw, int i) { return a * (2 * unit(draw, i) - 1); }

// Between 1 − a and 1 + a.
__device__ inline float factor(float a, Draws draw, int i) {
    return 1.0f + a * (2.0f * draw.from_0_to_1(i) - 1.0f);
}

constexpr int TILE = 32;  // a block takes TILE × TILE pixels, as in batch.py

// Calls visit(h, w) for this thread's pixels of the block's tile.
template <class Visit>
__device__ inline void for_my_pixels(const BatchShape& b, Visit visit) {
    int top = blockIdx.y * TILE, w = blockIdx.z * TILE + threadIdx.x % TILE;
    if (w >= b.W) return;
#pragma unroll 1
    for (int h = top + threadIdx.x / TILE; h < min(top + TILE, b.H); h += BLOCK / TILE) visit(h, w);
}

__device__ inline bool is_upside_down(const FirstPass& f, Draws draw) {
    return f.flip_vertical && draw(9) % 2;
}

// The place in the stored image that pixel (h, w) shows after the vertical flip and the rotation.
struct Turn {
    double cosine, sine, middle_h, middle_w, down;

    __device__ Turn(const FirstPass& f, Draws draw, const BatchShape& b)
        : middle_h((b.H - 1) / 2.0), middle_w((b.W - 1) / 2.0) {
        double angle = around(f.rotate, draw, 10);
        cosine = cospi(angle), sine = sinpi(angle);
        down = is_upside_down(f, draw) ? -1 : 1;
    }

    __device__ double row(int h, int w) const {
        return middle_h + down * (cosine * (h - middle_h) + sine * (w - middle_w));
    }
    __device__ double column(int h, int w) const {
        return middle_w - sine * (h - middle_h) + cosine * (w - middle_w);
    }
};

// Along one axis, the two cells around a place. Either may be outside.
struct Neighbours {
    int low;
    float weight;  // of low + 1

    __device__ Neighbours(double place, int size, bool reflect) {
        double period = max(2 * (size - 1), 1);
        if (reflect) place = min(fabs(place - period * floor(place / period + 0.5)), size - 1.0);
        low = (int)floor(place), weight = place - low;
    }
};

template <class Pixel>
__device__ inline float grey_of(const Pixel* pixel, int C) {
    if (C == 3) return 0.299f * pixel[0] + 0.587f * pixel[1] + 0.114f * pixel[2];
    float sum = 0.0f;
    for (int c = 0; c < C; c++) sum += pixel[c];
    return sum / C;
}

// Every thread of the block gets it.
__device__ inline float sum_over_block(float mine) {
    __shared__ float of_warp[BLOCK / WARP];
    for (int distance = WARP / 2; distance > 0; distance /= 2)
        mine += __shfl_xor_sync(ALL_LANES, mine, distance);
    if (threadIdx.x % WARP == 0) of_warp[threadIdx.x / WARP] = mine;
    __syncthreads();
    float total = 0.0f;
    for (int warp = 0; warp < BLOCK / WARP; warp++) total += of_warp[warp];
    return total;
}

// Contrast needs an image's mean grey. greys (samples, gridDim.y) gets the parts of its sum.
template <class Pixel>
__device__ inline void sum_greys(
    const Pixel* inputs, int ring, const int* order, const Tick* clock, float* greys,
    BatchShape b) {
    int position = clock->position + blockIdx.x, pixels = b.H * b.W;
    const Pixel* image = inputs + place_of(position, order, ring) * (pixels * b.C);
    float sum = 0.0f;
    for (int i = blockIdx.y * BLOCK + threadIdx.x; i < pixels; i += gridDim.y * BLOCK)
        sum += grey_of(image + i * b.C, b.C);
    sum = sum_over_block(sum);
    if (threadIdx.x == 0) greys[blockIdx.x * gridDim.y + blockIdx.y] = sum;
}

extern "C" __global__ void greys_of_bytes(
    MAY_BE_HUGE const unsigned char* inputs, int ring, const int* order, const Tick* clock,
    float* greys, BatchShape b) {
    sum_greys(inputs, ring, order, clock, greys, b);
}

extern "C" __global__ void greys_of_floats(
    MAY_BE_HUGE const float* inputs, int ring, const int* order, const Tick* clock, float* greys,
    BatchShape b) {
    sum_greys(inputs, ring, order, clock, greys, b);
}

// An image has b.blocks parts, which is at most BLOCK. Every thread of the block must call it.
__device__ inline float mean_grey(const float* greys, const BatchShape& b) {
    int part = threadIdx.x, parts = b.blocks;
    return sum_over_block(part < parts ? greys[blockIdx.x * parts + part] : 0.0f) / (b.H * b.W);
}

// Writes the images as floats to `changed`, a ring of gridDim.x rows for batch.cu to gather from.
template <class Pixel>
__device__ inline void first_pass(
    const Pixel* inputs, int ring, const int* order, const Tick* clock, const float* greys,
    const float* scale, const float* offset, float* changed, BatchShape b, Augment a, FirstPass f) {
    int position = clock->position + blockIdx.x, pixels = b.H * b.W;
    const Pixel* image = inputs + place_of(position, order, ring) * (pixels * b.C);
    changed += place_of(position, order, gridDim.x) * (pixels * b.C);
    Draws draw(a, clock->epoch, order[position]);
    float bright = factor(f.brightness, draw, 11), contrast = factor(f.contrast, draw, 12);
    float saturation = factor(f.saturation, draw, 13), mean = greys ? mean_grey(greys, b) : 0.0f;

    auto at = [&](int h, int w, int c) {
        if (!within(h, b.H) | !within(w, b.W)) return -offset[c] / scale[c];  // 0 once normalised
        const Pixel* pixel = image + (h * b.W + w) * b.C;
        float grey = f.saturation != 0.0f ? grey_of(pixel, b.C) : 0.0f;
        return bright * (mean + contrast * (grey + saturation * (pixel[c] - grey) - mean));
    };
    auto write = [&](int h, int w, auto channel) {
#pragma unroll 1
        for (int c = 0; c < b.C; c++) changed[(h * b.W + w) * b.C + c] = channel(c);
    };
    if constexpr (ROTATING) {
        Turn turn(f, draw, b);
        auto mix = [](float low, float high, float weight) { return low + weight * (high - low); };
        for_my_pixels(b, [&](int h, int w) {
            Neighbours rows(turn.row(h, w), b.H, a.reflect);
            Neighbours columns(turn.column(h, w), b.W, a.reflect);
            auto across = [&](int row, int c) {
                return mix(at(row, columns.low, c), at(row, columns.low + 1, c), columns.weight);
            };
            write(h, w, [&](int c) {
                return mix(across(rows.low, c), across(rows.low + 1, c), rows.weight);
            });
        });
    } else {
        bool upside_down = is_upside_down(f, draw);
        for_my_pixels(b, [&](int h, int w) {
            write(h, w, [&](int c) { return at(upside_down ? b.H - 1 - h : h, w, c); });
        });
    }
}

// `greys` is null if the contrast stays as it is.
extern "C" __global__ void __launch_bounds__(BLOCK, 2) first_pass_of_bytes(
    MAY_BE_HUGE const unsigned char* inputs, int ring, const int* order, const Tick* clock,
    MAY_BE_NULL const float* greys, const float* scale, const float* offset, float* changed,
    BatchShape b, Augment a, FirstPass f) {
    first_pass(inputs, ring, order, clock, greys, scale, offset, changed, b, a, f);
}

extern "C" __global__ void __launch_bounds__(BLOCK, 2) first_pass_of_floats(
    MAY_BE_HUGE const float* inputs, int ring, const int* order, const Tick* clock,
    MAY_BE_NULL const float* greys, const float* scale, const float* offset, float* changed,
    BatchShape b, Augment a, FirstPass f) {
    first_pass(inputs, ring, order, clock, greys, scale, offset, changed, b, a, f);
}

// Along one axis, where 0 is down: the nearest old cell once the crop's box is stretched over all.
__device__ inline int nearest_in_box(int cell, int size, int axis, double crop, Draws draw) {
    double area = crop + (1 - crop) * unit(draw, 5), ratio = exp(around(log(4.0 / 3), draw, 6));
    double share = min(sqrt(axis ? area * ratio : area / ratio), 1.0);
    return min((int)(unit(draw, 7 + axis) * (1 - share) * size + (cell + 0.5) * share), size - 1);
}

constexpr int OUTSIDE = -1;

// Works backward from each pixel through the shift, the flip, the crop and the first pass. The
// first three move whole rows and columns, so a block works them out once for each of its tile's.
// That leaves little of the float64 that the crop needs in order to pick the same cell as NumPy.
extern "C" __global__ void __launch_bounds__(BLOCK) gather_masks(
    MAY_BE_HUGE const unsigned char* masks, int ring, const int* order, const Tick* clock,
    unsigned char* batch, BatchShape b, Augment a, FirstPass f, bool cropping, double crop) {
    __shared__ int sources[2][TILE];  // of the tile's rows, and of its columns
    int position = clock->position + blockIdx.x, pixels = b.H * b.W;
    const unsigned char* mask = masks + place_of(position, order, ring) * pixels;
    Draws draw(a, clock->epoch, order[position]);
    if (threadIdx.x < 2 * TILE) {
        int axis = threadIdx.x / TILE, mine = threadIdx.x % TILE, size = axis ? b.W.value : b.H;
        int first = (axis ? blockIdx.z : blockIdx.y) * TILE;
        int cell = Axis(size, axis, a, draw).source(first + mine, false);
        bool is_shown = within(cell, size);
        if (axis && is_flipped(a, clock->epoch, order[position])) cell = size - 1 - cell;
        if (cropping) cell = nearest_in_box(cell, size, axis, crop, draw);
        sources[axis][mine] = is_shown ? cell : OUTSIDE;
    }
    __syncthreads();

    auto write = [&](auto label_at) {
        for_my_pixels(b, [&](int h, int w) {
            int row = sources[0][h % TILE], column = sources[1][w % TILE];
            bool is_shown = row != OUTSIDE && column != OUTSIDE;
            batch[blockIdx.x * pixels + h * b.W + w] = is_shown ? label_at(row, column) : IGNORED;
        });
    };
    if constexpr (ROTATING) {
        Turn turn(f, draw, b);
        write([&](int h, int w) {
            int row = (int)floor(turn.row(h, w) + 0.5);
            int column = (int)floor(turn.column(h, w) + 0.5);
            return within(row, b.H) & within(column, b.W) ? mask[row * b.W + column] : IGNORED;
        });
    } else {
        bool upside_down = is_upside_down(f, draw);
        write([&](int h, int w) { return mask[(upside_down ? b.H - 1 - h : h) * b.W + w]; });
    }
}

enum Mixing { MIXUP, CUTMIX, EITHER };

constexpr int TABLE_SIZE = 1024, ONE = 1 << 16;  // as in augmentation.py

// What sample blockIdx.x takes from its partner: a box of its pixels, or a share of all.
struct Part {
    bool cuts;
    int top, left, high, wide;
    float share;

    __device__ Part(Mixing mixing, Draws draw, const int* shares, const BatchShape& b) {
        cuts = mixing == EITHER ? draw(14) % 2 : mixing == CUTMIX;
        long long part = shares[cuts * TABLE_SIZE + draw(15) % TABLE_SIZE];
        high = (b.H * part + ONE / 2) / ONE, wide = (b.W.value * part + ONE / 2) / ONE;
        top = draw(16) % (b.H - high + 1), left = draw(17) % (b.W.value - wide + 1);
        share = cuts ? (float)(high * wide) / (b.H * b.W) : (float)part / ONE;
    }

    __device__ bool holds(int pixel, Divisor W) const {
        return within(pixel / W - top, high) & within(pixel % W - left, wide);
    }
};

// Calls write(part, i, the place of its own value i, that of its partner's) for a sample's values.
template <class Write>
__device__ inline void mix(
    Write write, const int* order, const Tick* clock, const int* shares, BatchShape b, Augment a,
    Mixing mixing, int each) {
    Part part(mixing, Draws(a, clock->epoch, order[clock->position + blockIdx.x]), shares, b);
    int own = blockIdx.x * each, other = (gridDim.x - 1 - blockIdx.x) * each;
    for (int i = blockIdx.y * BLOCK + threadIdx.x; i < each; i += gridDim.y * BLOCK)
        write(part, i, own + i, other + i);
}

extern "C" __global__ void mix_images(
    const real* x, real* mixed, const int* order, const Tick* clock, const int* shares,
    BatchShape b, Augment a, Mixing mixing, int each) {
    auto write = [&](const Part& part, int i, int own, int other) {
        float blend = to_float(x[own]) + part.share * (to_float(x[other]) - to_float(x[own]));
        mixed[own] = part.cuts ? x[part.holds(i / b.C, b.W) ? other : own] : to_real(blend);
    };
    mix(write, order, clock, shares, b, a, mixing, each);
}

extern "C" __global__ void mix_masks(
    const unsigned char* masks, unsigned char* mixed, const int* order, const Tick* clock,
    const int* shares, BatchShape b, Augment a, Mixing mixing, int each) {
    auto write = [&](const Part& part, int i, int own, int other) {
        mixed[own] = masks[part.holds(i, b.W) ? other : own];
    };
    mix(write, order, clock, shares, b, a, mixing, each);
}

extern "C" __global__ void mix_values(
    const float* t, float* mixed, const int* order, const Tick* clock, const int* shares,
    BatchShape b, Augment a, Mixing mixing, int each) {
    auto write = [&](const Part& part, int, int own, int other) {
        mixed[own] = t[own] + part.share * (t[other] - t[own]);
    };
    mix(write, order, clock, shares, b, a, mixing, each);
}
