// Assembles a batch: picks the samples, moves their pixels, and normalises them.
#include "threads.h"

// One axis of a `Sampling` (backends/numpy/batch.py). Each array is samples × size.
struct Places {
    const float* source;  // between 0 and size − 1
    const uint8_t *is_outside, *is_cut;
};

struct Batch {
    Int samples, height, width, channels;
    const int32_t* rows;  // of the samples in the data set
    const float *scale, *offset;
    Places down, across;  // with null arrays if no pixel moves
    float* values;
};

namespace {

// `scales` and `offsets` repeat the channels' values for LANES pixels, which fill whole vectors.
template <class T>
void normalize(const T* from, float* to, Int count, Int period, const float* scales,
               const float* offsets) {
    typedef T Raw __attribute__((vector_size(LANES * sizeof(T))));
    for (Int first = 0; first < count; first += period) {
        const Int end = min(period, count - first);
        Int i = 0;
        for (; i + LANES <= end; i += LANES) {
            Raw raw;
            __builtin_memcpy(&raw, from + first + i, sizeof raw);
            Vec value;
            if constexpr (sizeof(T) == 1) {
                value = __builtin_convertvector(__builtin_convertvector(raw, Ints), Vec);
            } else {
                value = raw;
            }
            store(to + first + i, value * load(scales + i) + load(offsets + i));
        }
        for (; i < end; i++) to[first + i] = from[first + i] * scales[i] + offsets[i];
    }
}

// Row h of sample n. A place between pixels mixes the two around it, along each axis in turn.
template <class T>
void sample_row(const Batch b, const T* image, Int n, Int h, Int period, const float* scales,
                const float* offsets, float* line) {
    const Int row = n * b.height + h;
    const Int size = b.width * b.channels;
    float* to = b.values + row * size;
    if (b.down.is_outside[row]) return clear(to, size);

    const Int top = Int(b.down.source[row]);
    const float lean_down = b.down.source[row] - top;
    normalize(image + top * size, line, size, period, scales, offsets);
    if (lean_down > 0) {
        normalize(image + (top + 1) * size, to, size, period, scales, offsets);
        each_vector(0, size, [&](Int i, auto lanes) INLINED {
            lanes.store(line + i, lanes.load(line + i) +
                                      lean_down * (lanes.load(to + i) - lanes.load(line + i)));
        });
    }
    for (Int w = 0; w < b.width; w++) {
        const Int column = n * b.width + w;
        const Int left = Int(b.across.source[column]);
        const float lean = b.across.source[column] - left;
        const bool is_blank =
            b.across.is_outside[column] || (b.down.is_cut[row] && b.across.is_cut[column]);
        const float* from = line + left * b.channels;
        for (Int c = 0; c < b.channels; c++) {
            float value = lean > 0 ? from[c] + lean * (from[b.channels + c] - from[c]) : from[c];
            to[w * b.channels + c] = is_blank ? 0 : value;
        }
    }
}

template <class T>
void gather(Call* call, const Batch& b, const T* inputs) {
    const Int size = b.width * b.channels;
    const Int period = min(LANES * b.channels, size);
    Team team = call->team();
    float* scales = call->take<float>(period);
    float* offsets = call->take<float>(period);
    Arrays<float> lines = call->take_each<float>(team.size, size);
    if (call->lacks_memory()) return;

    for (Int i = 0; i < period; i += b.channels) {
        copy(b.scale, scales + i, b.channels);
        copy(b.offset, offsets + i, b.channels);
    }
    team.split(b.samples * b.height, size, [&](Team one, Int begin, Int end) {
        for (Int row = begin; row < end; row++) {
            Int n = row / b.height;
            Int h = row % b.height;
            const T* image = inputs + b.rows[n] * b.height * size;
            if (b.down.source) {
                sample_row(b, image, n, h, period, scales, offsets, lines[one.thread]);
            } else {
                normalize(image + h * size, b.values + row * size, size, period, scales, offsets);
            }
        }
    });
}

}  // namespace

EXPORT void gather_bytes(Call* call, const Batch* batch, const uint8_t* inputs) {
    gather(call, *batch, inputs);
}
EXPORT void gather_floats(Call* call, const Batch* batch, const float* inputs) {
    gather(call, *batch, inputs);
}
