// Batch norm's work on its few numbers for each channel, and layer norm. The formulas stand in
// backends/numpy/norm.py. A batch norm's passes over the maps are in pointwise.cpp.
#include "pointwise.h"

// From Σ x and Σ x² over m values, to the three rows of `statistics`: the mean, γ / σ and 1 / σ.
// `gamma` may be null. The running averages move unless they are.
EXPORT void batch_statistics(Call*, Int channels, Int m, const double* sums, const float* gamma,
                             float eps, float* statistics, float* running_mean, float* running_var,
                             float momentum) {
    for (Int c = 0; c < channels; c++) {
        double mean = sums[c] / m;
        double variance = sums[channels + c] / m - mean * mean;
        if (variance < 0) variance = 0;
        float inverse_sigma = 1 / __builtin_sqrtf(float(variance) + eps);
        statistics[c] = mean;
        statistics[channels + c] = gamma ? gamma[c] * inverse_sigma : inverse_sigma;
        statistics[2 * channels + c] = inverse_sigma;
        if (!running_mean) continue;
        running_mean[c] = (1.0 - momentum) * running_mean[c] + momentum * mean;
        running_var[c] = (1.0 - momentum) * running_var[c] + momentum * variance * m / (m - 1);
    }
}

// From Σ dy and Σ dy (x − mean), to ∂L/∂β and ∂L/∂γ, either of which may be null. The rows of
// `terms` get the offset and the tilt in dx = γ / σ · dy + offset + tilt · (x − mean).
EXPORT void batch_norm_gradients(Call*, Int channels, Int m, const double* sums, const float* scale,
                                 const float* inverse_sigma, float* dgamma, float* dbeta,
                                 float* terms) {
    const double share = 1.0 / m;
    for (Int c = 0; c < channels; c++) {
        double sum_dy = sums[c];
        double sum_dy_x_hat = sums[channels + c] * inverse_sigma[c];
        if (dbeta) dbeta[c] = sum_dy;
        if (dgamma) dgamma[c] = sum_dy_x_hat;
        terms[c] = -scale[c] * sum_dy * share;
        terms[channels + c] = -scale[c] * sum_dy_x_hat * share * inverse_sigma[c];
    }
}

// ---- Layer norm ----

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
                               return lanes.load(from + c) -
                                      from[0];  // small numbers, even if the mean is large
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
                    Vec normal = (lanes.load(x + row * channels + c) - statistics[2 * row]) *
                                 statistics[2 * row + 1];
                    lanes.store(y + row * channels + c,
                                lanes.load(gamma + c) * normal + lanes.load(beta + c));
                });
            }
        }
    });
}

// `totals` gets two rows: ∂L/∂β and ∂L/∂γ.
EXPORT void layer_norm_backward(Call* call, Int rows, Int channels, const float* dy, const float* x,
                                const float* gamma, const float* statistics, float* dx,
                                double* totals) {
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
                mean_g[i] =
                    row_mean(channels, [&](Int c, auto lanes) INLINED { return g(i, c, lanes); });
                mean_gx[i] = row_mean(channels, [&](Int c, auto lanes) INLINED {
                    Vec value = (lanes.load(x + (first + i) * channels + c) - own[0]) * own[1];
                    lanes.store(normal + i * channels + c, value);
                    return g(i, c, lanes) * value;
                });
            }
            for (Int i = 0; i < count; i++) {
                each_vector(0, channels, [&](Int c, auto lanes) INLINED {
                    Vec centred = g(i, c, lanes) - mean_g[i] -
                                  lanes.load(normal + i * channels + c) * mean_gx[i];
                    lanes.store(dx + (first + i) * channels + c,
                                centred * statistics[2 * (first + i) + 1]);
                });
            }
            sums.add(one, Run{const_cast<float*>(dy) + first * channels, channels, 0, count},
                     normal, nullptr);
        }
    });
    sums.finish(totals);
}
