// The other layers that work on maps: average pools and upsampling, layer norm, joining, dropout.
#include "pointwise.h"

// ---- Resampling ----

// Along one axis: new cell i is Σⱼ weights[i, j] · old cell (first[i] + j), for j below counts[i].
struct Stencil {
    Int input, output, width;
    const Int *first, *counts;
    const float* weights;  // output × width
};

// An average pool, upsampling and the gradients of both are all such sums along each axis.
EXPORT void resample(Call* call, Int images, Int channels, const Stencil* down, const Stencil* across,
                     const float* x, float* y) {
    Int row_values = across->output * channels * down->width * across->width;
    call->team().split(images * down->output, row_values, [=, d = *down, a = *across](Team, Int begin, Int end) {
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
                            line += a.weights[q * a.width + j] * lanes.load(cells + j * channels);
                        }
                        sum += d.weights[p * d.width + i] * line;
                    }
                    lanes.store(y + (row * a.output + q) * channels + c, sum);
                });
            }
        }
    });
}

// ---- Layer norm. The formulas stand in layers/norm.py. ----

namespace {

// The mean of term(c, lanes) over a row's channels, in every lane.
template <class Term>
INLINE Vec row_mean(Int channels, Term term) {
    Vec sum = {};
    each_vector(0, channels, [&](Int c, auto lanes) INLINED {
        sum += lane_numbers() < int(min(channels - c, LANES)) ? term(c, lanes) : Vec{};
    });
    return lane_sum(sum) * (1.0f / channels);
}

}  // namespace

// `statistics` gets each row's μ and 1 / σ. Each pass goes over a few rows, as one row's sum must
// wait for its own last term, but not for another row's.
EXPORT void layer_norm(Call* call, Int rows, Int channels, const float* x, const float* gamma,
                       const float* beta, float eps, float* y, float* statistics) {
    call->team().split(rows, channels, [=](Team, Int begin, Int end) {
        for (Int first = begin; first < end; first += 8) {
            const Int last = min(first + 8, end);
            for (Int row = first; row < last; row++) {
                const float* from = x + row * channels;
                Vec mean = from[0] + row_mean(channels, [&](Int c, auto lanes) INLINED {
                    return lanes.load(from + c) - from[0];  // small numbers, even if the mean is large
                });
                statistics[2 * row] = mean[0];
            }
            for (Int row = first; row < last; row++) {
                Vec variance = row_mean(channels, [&](Int c, auto lanes) INLINED {
                    Vec distance = lanes.load(x + row * channels + c) - statistics[2 * row];
                    return distance * distance;
                });
                statistics[2 * row + 1] = 1 / __builtin_sqrtf(variance[0] + eps);
            }
            for (Int row = first; row < last; row++) {
                each_vector(0, channels, [&](Int c, auto lanes) INLINED {
                    Vec normal = (lanes.load(x + row * channels + c) - statistics[2 * row]) * statistics[2 * row + 1];
                    lanes.store(y + row * channels + c, lanes.load(gamma + c) * normal + lanes.load(beta + c));
                });
            }
        }
    });
}

// `totals` gets two rows: ∂L/∂β and ∂L/∂γ.
EXPORT void layer_norm_backward(Call* call, Int rows, Int channels, const float* dy, const float* x,
                                const float* gamma, const float* statistics, float* dx, double* totals) {
    constexpr Int AT_ONCE = 32;
    Team team = call->team_that_looks_ahead();
    Sums sums(call, team.most_shares(), channels);
    Arrays<float> normals = call->take_each<float>(team.size, min(AT_ONCE, rows) * channels);
    if (call->lacks_memory()) return;

    sums.start();
    team.split(rows, channels, [=](Team one, Int begin, Int end) {
        float* normal = normals[one.thread];  // x̂
        for (Int first = begin; first < end; first += AT_ONCE) {
            const Int count = min(AT_ONCE, end - first);
            Vec mean_g[AT_ONCE];
            Vec mean_gx[AT_ONCE];
            auto g = [&](Int i, Int c, auto lanes) INLINED {
                return lanes.load(gamma + c) * lanes.load(dy + (first + i) * channels + c);
            };
            for (Int i = 0; i < count; i++) {
                const float* own = statistics + 2 * (first + i);
                mean_g[i] = row_mean(channels, [&](Int c, auto lanes) INLINED { return g(i, c, lanes); });
                mean_gx[i] = row_mean(channels, [&](Int c, auto lanes) INLINED {
                    Vec value = (lanes.load(x + (first + i) * channels + c) - own[0]) * own[1];
                    lanes.store(normal + i * channels + c, value);
                    return g(i, c, lanes) * value;
                });
            }
            for (Int i = 0; i < count; i++) {
                each_vector(0, channels, [&](Int c, auto lanes) INLINED {
                    Vec centred = g(i, c, lanes) - mean_g[i] - lanes.load(normal + i * channels + c) * mean_gx[i];
                    lanes.store(dx + (first + i) * channels + c, centred * statistics[2 * (first + i) + 1]);
                });
            }
            sums.add(one, Run{const_cast<float*>(dy) + first * channels, channels, 0, count}, normal, nullptr);
        }
    });
    sums.finish(totals);
}

// ---- Joining maps along their channels, and cutting them apart ----

// Copies between `whole` and its `count` parts, which have those widths.
EXPORT void copy_parts(Call* call, Int pixels, Int channels, float* whole, Int count, float* const* parts,
                       const Int* widths, Int joins) {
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

EXPORT void dropout(Call* call, Int samples, Int size, const float* x, Int key, Int epoch, Int position,
                    Int threshold, Int whole_samples, float factor, float* y) {
    const Bits epoch_key = random_bits(Bits{} + uint32_t(key), Bits{} + uint32_t(epoch));
    call->team().split(samples, size, [=](Team, Int begin, Int end) {
        for (Int n = begin; n < end; n++) {
            Bits sample_key = random_bits(epoch_key, Bits{} + uint32_t(position + n));
            each_vector(0, size, [&](Int j, auto lanes) INLINED {
                Bits counter = whole_samples ? Bits{} : (Bits)lane_numbers() + uint32_t(j);
                Vec mask = random_bits(sample_key, counter) >= uint32_t(threshold) ? splat(factor) : Vec{};
                lanes.store(y + n * size + j, lanes.load(x + n * size + j) * mask);
            });
        }
    });
}
