// Cross-entropy for labels, and for masks, where every pixel is a sample. `LossOps.loss` has the
// formula. There may be only a few classes, so here the lanes of a vector are different samples.
#include "threads.h"

namespace {

struct Scoring {
    Int classes;
    const float* class_weights;  // or null
    float smoothing, scale;
    int ignored;  // the label that does not count
};

// Turns the logits z[k] of some samples into their gradients, and returns their losses.
INLINE Vec cross_entropy(const Scoring& how, Vec* z, Ints labels, Ints& guesses) {
    Vec largest = z[0];
    guesses = Ints{};
    for (Int k = 1; k < how.classes; k++) {
        guesses = z[k] > largest ? Ints{} + int(k) : guesses;
        largest = z[k] > largest ? z[k] : largest;
    }
    Vec weight = splat(1);  // of each sample's own class
    if (how.class_weights)
        for (Int k = 0; k < how.classes; k++)
            weight = labels == int(k) ? splat(how.class_weights[k]) : weight;
    auto target = [&](Int k) INLINED {
        Vec t = (labels == int(k) ? splat(1 - how.smoothing) : Vec{}) + how.smoothing / how.classes;
        return how.class_weights ? t * weight : t;
    };
    // With s = z − largest, the loss −Σ t ln softmax is (Σ t) ln Σ eˢ − Σ t s.
    Vec powers = {};
    Vec targets = {};
    Vec hits = {};
    for (Int k = 0; k < how.classes; k++) {
        Vec shifted = z[k] - largest;
        z[k] = exponential(shifted);
        powers += z[k];
        targets += target(k);
        hits += target(k) * shifted;
    }
    Vec counted = labels != how.ignored ? splat(1) : Vec{};
    Vec share = targets / powers;
    for (Int k = 0; k < how.classes; k++) z[k] = (z[k] * share - target(k)) * (counted * how.scale);
    return (targets * logarithm(powers) - hits) * counted;
}

// `totals` gets the sum of the losses, and the number of right answers.
template <class Label>
void score(Call* call, const Scoring how, Int samples, const float* logits, const Label* targets,
           float* gradient, double* totals) {
    const Int classes = how.classes;
    Team team = call->team();
    Arrays<Vec> columns = call->take_each<Vec>(team.size, classes);
    Arrays<double> parts = call->take_each<double>(team.most_shares(), 2);
    if (call->lacks_memory()) return;

    for (Int share = 0; share < team.most_shares(); share++) parts[share][0] = parts[share][1] = 0;
    team.split(divide_up(samples, LANES), LANES * classes, [&](Team one, Int begin, Int end) {
        Vec* z = columns[one.thread];
        for (Int first = begin * LANES; first < end * LANES; first += LANES) {
            const Int count = min(LANES, samples - first);
            Ints labels = {};
            for (Int lane = 0; lane < LANES; lane++) {
                Int sample = first + min(lane, count - 1);  // spare lanes repeat the last
                labels[lane] = targets[sample];
                for (Int k = 0; k < classes; k++) z[k][lane] = logits[sample * classes + k];
            }
            Ints guesses;
            Vec losses = cross_entropy(how, z, labels, guesses);
            double loss = 0;
            Int right = 0;
            for (Int lane = 0; lane < count; lane++) {
                for (Int k = 0; k < classes; k++)
                    gradient[(first + lane) * classes + k] = z[k][lane];
                loss += losses[lane];
                right += guesses[lane] == labels[lane];
            }
            parts[one.share][0] += loss;
            parts[one.share][1] += right;
        }
    });
    totals[0] = totals[1] = 0;
    for (Int share = 0; share < team.most_shares(); share++) {
        totals[0] += parts[share][0];
        totals[1] += parts[share][1];
    }
}

}  // namespace

EXPORT void label_cross_entropy(Call* call, Int samples, Int classes, const float* logits,
                                const int32_t* labels, const float* class_weights, float smoothing,
                                float scale, float* gradient, double* totals) {
    score(call, Scoring{classes, class_weights, smoothing, scale, -1}, samples, logits, labels,
          gradient, totals);
}

EXPORT void pixel_cross_entropy(Call* call, Int pixels, Int classes, const float* logits,
                                const uint8_t* masks, const float* class_weights, float smoothing,
                                float scale, float* gradient, double* totals) {
    score(call, Scoring{classes, class_weights, smoothing, scale, 255}, pixels, logits, masks,
          gradient, totals);
}
