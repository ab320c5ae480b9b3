// The optimizers' steps, each in one pass over the flat buffers. cnnlab/optim/ has the formulas.
#include "threads.h"

// A stretch of the buffers with its own learning rate and weight decay.
struct Segment {
    Int start, stop;
    float lr_factor, weight_decay;
};

// What all the optimizers are given. The buffers have `size` values.
struct Update {
    float* weights;
    const float* gradients;
    const Segment* segments;
    Int count, size;
    float lr;
};

namespace {

// Replaces each vector of weights w by step(i, lanes, w, its gradient, lr, weight decay).
template <class Step>
void each_weight(Call* call, const Update u, Step step) {
    call->team().split(divide_up(u.size, CACHE_LINE), CACHE_LINE, [=](Team, Int begin, Int end) {
        const Step own = step;
        for (Int s = 0; s < u.count; s++) {
            const Segment segment = u.segments[s];
            const float lr = u.lr * segment.lr_factor;
            Int first = max(segment.start, begin * CACHE_LINE);
            Int last = min(segment.stop, end * CACHE_LINE);
            each_vector(first, last,
                        [&, w = u.weights, g = u.gradients](Int i, auto lanes) INLINED {
                            lanes.store(w + i, own(i, lanes, lanes.load(w + i), lanes.load(g + i),
                                                   lr, segment.weight_decay));
                        });
        }
    });
}

// average ← keep · average + term. It returns the new value.
template <class Lanes>
INLINE Vec moved(float* average, Lanes lanes, float keep, Vec term) {
    Vec value = keep * lanes.load(average) + term;
    lanes.store(average, value);
    return value;
}

}  // namespace

// `velocity` is null without momentum.
EXPORT void sgd(Call* call, const Update* update, float* velocity, float momentum, Int nesterov) {
    each_weight(call, *update, [=](Int i, auto lanes, Vec w, Vec g, float lr, float decay) INLINED {
        g += decay * w;
        if (!velocity) return w - lr * g;
        Vec v = moved(velocity + i, lanes, momentum, g);
        return w - lr * (nesterov ? g + momentum * v : v);
    });
}

// The averages take in `take` = 1 − β of each new value, a difference that float32 would round
// badly. Both start at 0, and multiplying by `boost` undoes the pull towards that.
EXPORT void adam(Call* call, const Update* update, float* mean, float* square, float beta1,
                 float beta2, float take1, float take2, float boost1, float boost2, float eps,
                 Int decoupled) {
    each_weight(call, *update, [=](Int i, auto lanes, Vec w, Vec g, float lr, float decay) INLINED {
        if (decoupled) {
            w -= lr * decay * w;
        } else {
            g += decay * w;
        }
        Vec m = moved(mean + i, lanes, beta1, take1 * g);
        Vec v = moved(square + i, lanes, beta2, take2 * g * g);
        return w - lr * boost1 * m / (square_root(boost2 * v) + eps);
    });
}

// `take` is 1 − α.
EXPORT void rmsprop(Call* call, const Update* update, float* square, float* velocity, float alpha,
                    float take, float eps, float momentum) {
    each_weight(call, *update, [=](Int i, auto lanes, Vec w, Vec g, float lr, float decay) INLINED {
        g += decay * w;
        Vec direction = g / (square_root(moved(square + i, lanes, alpha, take * g * g)) + eps);
        return w - lr * (velocity ? moved(velocity + i, lanes, momentum, direction) : direction);
    });
}

// target ← keep · target + take · source. With keep = 0, the target is not read.
EXPORT void blend(Call* call, Int size, float* target, float keep, const float* source,
                  float take) {
    call->team().split(divide_up(size, CACHE_LINE), CACHE_LINE, [=](Team, Int begin, Int end) {
        each_vector(
            begin * CACHE_LINE, min(end * CACHE_LINE, size), [=](Int i, auto lanes) INLINED {
                Vec taken = take * lanes.load(source + i);
                lanes.store(target + i, keep == 0 ? taken : keep * lanes.load(target + i) + taken);
            });
    });
}

// In float64, where no float's square overflows.
EXPORT void sum_of_squares(Call* call, Int size, const float* values, double* total) {
    using Doubles = double __attribute__((vector_size(8 * LANES)));
    Team team = call->team();
    double* parts = call->take<double>(team.most_shares());
    if (call->lacks_memory()) return;

    for (Int share = 0; share < team.most_shares(); share++) parts[share] = 0;
    team.split(size, 1, [=](Team one, Int begin, Int end) {
        Doubles sums = {};
        each_vector(begin, end, [&](Int i, auto lanes) INLINED {
            Doubles value = __builtin_convertvector(lanes.load(values + i), Doubles);
            sums += value * value;
        });
        for (Int lane = 0; lane < LANES; lane++) parts[one.share] += sums[lane];
    });
    *total = 0;
    for (Int share = 0; share < team.most_shares(); share++) *total += parts[share];
}
