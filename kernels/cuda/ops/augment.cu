// The augmentations that come before batch.cu's, those that come after, and masks.
// cnnlab/backends/augmentation.py gives their exact meaning. A block takes a sample.
//
// Places are worked out in float64, so that a mask's nearest pixel is the one that NumPy picks.
#include "draws.cuh"
#include "rows.cuh"

struct FirstPass {
    bool flip_vertical;
    float brightness, contrast, saturation;
    double rotate;  // in half turns
};

__device__ inline double unit(Draws draw, int i) { return draw(i) / 4294967296.0; }
__device__ inline double around(double a, Draws draw, int i) { return a * (2 * unit(draw, i) - 1); }

// The place in the stored image that pixel (h, w) shows after the vertical flip and the rotation.
struct Turn {
    double cosine, sine, middle_h, middle_w, down;

    __device__ Turn(const FirstPass& f, Draws draw, const BatchShape& b)
        : middle_h((b.H - 1) / 2.0), middle_w((b.W - 1) / 2.0) {
        double angle = around(f.rotate, draw, 10);
        cosine = cospi(angle), sine = sinpi(angle);
        down = f.flip_vertical && draw(9) % 2 ? -1 : 1;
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
template <class Pixel>
__device__ inline float mean_grey(const Pixel* image, int pixels, int C) {
    __shared__ float of_warp[BLOCK / WARP];
    float sum = 0.0f, total = 0.0f;
    for (int i = threadIdx.x; i < pixels; i += BLOCK) sum += grey_of(image + i * C, C);
    for (int distance = WARP / 2; distance > 0; distance /= 2)
        sum += __shfl_xor_sync(ALL_LANES, sum, distance);
    if (threadIdx.x % WARP == 0) of_warp[threadIdx.x / WARP] = sum;
    __syncthreads();
    for (int warp = 0; warp < BLOCK / WARP; warp++) total += of_warp[warp];
    return total / pixels;
}

// Writes the images as floats to `changed`, a ring of gridDim.x rows for batch.cu to gather from.
template <class Pixel>
__device__ inline void first_pass(
    const Pixel* inputs, int ring, const int* order, const Tick* clock, const float* scale,
    const float* offset, float* changed, BatchShape b, Augment a, FirstPass f) {
    int position = clock->position + blockIdx.x, pixels = b.H * b.W;
    const Pixel* image = inputs + place_of(position, order, ring) * (pixels * b.C);
    changed += place_of(position, order, gridDim.x) * (pixels * b.C);
    Draws draw(a, clock->epoch, order[position]);
    Turn turn(f, draw, b);
    float bright = 1 + around(f.brightness, draw, 11), contrast = 1 + around(f.contrast, draw, 12);
    float saturation = 1 + around(f.saturation, draw, 13);
    float mean = f.contrast != 0.0f ? mean_grey(image, pixels, b.C) : 0.0f;

    auto at = [&](int h, int w, int c) {
        if (!within(h, b.H) | !within(w, b.W)) return -offset[c] / scale[c];  // 0 once normalised
        const Pixel* pixel = image + (h * b.W + w) * b.C;
        float grey = f.saturation != 0.0f ? grey_of(pixel, b.C) : 0.0f;
        return bright * (mean + contrast * (grey + saturation * (pixel[c] - grey) - mean));
    };
    auto mix = [](float low, float high, float weight) { return low + weight * (high - low); };
    for (int i = threadIdx.x; i < pixels; i += BLOCK) {
        Neighbours rows(turn.row(i / b.W, i % b.W), b.H, a.reflect);
        Neighbours columns(turn.column(i / b.W, i % b.W), b.W, a.reflect);
#pragma unroll 1
        for (int c = 0; c < b.C; c++) {
            auto across = [&](int h) {
                return mix(at(h, columns.low, c), at(h, columns.low + 1, c), columns.weight);
            };
            changed[i * b.C + c] = mix(across(rows.low), across(rows.low + 1), rows.weight);
        }
    }
}

extern "C" __global__ void __launch_bounds__(BLOCK, 2) first_pass_of_bytes(
    MAY_BE_HUGE const unsigned char* inputs, int ring, const int* order, const Tick* clock,
    const float* scale, const float* offset, float* changed, BatchShape b, Augment a, FirstPass f) {
    first_pass(inputs, ring, order, clock, scale, offset, changed, b, a, f);
}

extern "C" __global__ void __launch_bounds__(BLOCK, 2) first_pass_of_floats(
    MAY_BE_HUGE const float* inputs, int ring, const int* order, const Tick* clock,
    const float* scale, const float* offset, float* changed, BatchShape b, Augment a, FirstPass f) {
    first_pass(inputs, ring, order, clock, scale, offset, changed, b, a, f);
}

// Along one axis, the old cell that is nearest once a box of that share is stretched over all.
__device__ inline int nearest_in_box(int cell, int size, double share, double place) {
    share = min(share, 1.0);
    return min((int)(place * (1 - share) * size + (cell + 0.5) * share), size - 1);
}

// Works backward from each pixel through the shift, the flip, the crop and the first pass.
extern "C" __global__ void __launch_bounds__(BLOCK) gather_masks(
    MAY_BE_HUGE const unsigned char* masks, int ring, const int* order, const Tick* clock,
    unsigned char* batch, BatchShape b, Augment a, FirstPass f, double crop) {
    int position = clock->position + blockIdx.x, pixels = b.H * b.W;
    const unsigned char* mask = masks + place_of(position, order, ring) * pixels;
    Draws draw(a, clock->epoch, order[position]);
    Axis down(b.H, 0, a, draw), across(b.W, 1, a, draw);
    bool flipped = is_flipped(a, clock->epoch, order[position]);
    double area = crop + (1 - crop) * unit(draw, 5), ratio = exp(around(log(4.0 / 3), draw, 6));
    double high = sqrt(area / ratio), wide = sqrt(area * ratio);
    Turn turn(f, draw, b);

    for (int i = threadIdx.x; i < pixels; i += BLOCK) {
        int h = down.source(i / b.W, false), w = across.source(i % b.W, false);
        bool is_shown = within(h, b.H) & within(w, b.W);
        if (flipped) w = b.W - 1 - w;
        if (crop != 0) {
            h = nearest_in_box(h, b.H, high, unit(draw, 7));
            w = nearest_in_box(w, b.W, wide, unit(draw, 8));
        }
        int row = (int)floor(turn.row(h, w) + 0.5), column = (int)floor(turn.column(h, w) + 0.5);
        is_shown &= within(row, b.H) & within(column, b.W);
        batch[blockIdx.x * pixels + i] = is_shown ? mask[row * b.W + column] : IGNORED;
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
    for (int i = threadIdx.x; i < each; i += BLOCK) write(part, i, own + i, other + i);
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
