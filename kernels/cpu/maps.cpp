// The other layers that work on maps: average pools and upsampling, joining, dropout.
#include "threads.h"

// ---- Resampling ----

// Along one axis: new cell i is Σⱼ weights[i, j] · old cell (first[i] + j), for j below counts[i].
struct Stencil {
    Int input, output, width;
    const Int *first, *counts;
    const float* weights;  // output × width
};

// An average pool, upsampling and the gradients of both are all such sums along each axis.
EXPORT void resample(Call* call, Int images, Int channels, const Stencil* down,
                     const Stencil* across, const float* x, float* y) {
    Int row_values = across->output * channels * down->width * across->width;
    call->team().split(
        images * down->output, row_values, [=, d = *down, a = *across](Team, Int begin, Int end) {
            for (Int row = begin; row < end; row++) {
                Int p = row % d.output;
                const float* top = x + (row / d.output * d.input + d.first[p]) * a.input * channels;
                for (Int q = 0; q < a.output; q++) {
                    each_vector(0, channels, [&](Int c, auto lanes) INLINED {
                        Vec sum = {};
                        for (Int i = 0; i < d.counts[p]; i++) {
                            const float* cells = top + (i * a.input + a.first[q]) * channels + c;
                            Vec line = {};
                            for (Int j = 0; j < a.counts[q]; j++) {
                                line +=
                                    a.weights[q * a.width + j] * lanes.load(cells + j * channels);
                            }
                            sum += d.weights[p * d.width + i] * line;
                        }
                        lanes.store(y + (row * a.output + q) * channels + c, sum);
                    });
                }
            }
        });
}

// ---- Joining maps along their channels, and cutting them apart ----

// Copies between `whole` and its `count` parts, which have those widths.
EXPORT void copy_parts(Call* call, Int pixels, Int channels, float* whole, Int count,
                       float* const* parts, const Int* widths, Int joins) {
    call->team().split(pixels, channels, [=](Team, Int begin, Int end) {
        for (Int pixel = begin; pixel < end; pixel++) {
            float* place = whole + pixel * channels;
            for (Int i = 0; i < count; i++) {
                float* part = parts[i] + pixel * widths[i];
                copy(joins ? part : place, joins ? place : part, widths[i]);
                place += widths[i];
            }
        }
    });
}

// ---- Dropout ----

// As in support/randomness.py.
static INLINE Bits random_bits(Bits key, Bits counter) {
    Bits bits = key + (counter + 1) * 0x9E3779B9;
    bits ^= bits >> 16;
    bits *= 0x85EBCA6B;
    bits ^= bits >> 13;
    bits *= 0xC2B2AE35;
    return bits ^ (bits >> 16);
}

EXPORT void dropout(Call* call, Int samples, Int size, const float* x, Int key, Int epoch,
                    Int position, Int threshold, Int whole_samples, float factor, float* y) {
    const Bits epoch_key = random_bits(Bits{} + uint32_t(key), Bits{} + uint32_t(epoch));
    call->team().split(samples, size, [=](Team, Int begin, Int end) {
        for (Int n = begin; n < end; n++) {
            Bits sample_key = random_bits(epoch_key, Bits{} + uint32_t(position + n));
            each_vector(0, size, [&](Int j, auto lanes) INLINED {
                Bits counter = whole_samples ? Bits{} : (Bits)lane_numbers() + uint32_t(j);
                Vec mask =
                    random_bits(sample_key, counter) >= uint32_t(threshold) ? splat(factor) : Vec{};
                lanes.store(y + n * size + j, lanes.load(x + n * size + j) * mask);
            });
        }
    });
}
