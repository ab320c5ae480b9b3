// Cross-entropy and focal loss for labels, and for masks, where every pixel is a sample; and the
// Dice loss. `LossOps` has the formulas. There may be only a few classes, so here the lanes of a
// vector are different samples.
#include "threads.h"

namespace {

struct Scoring {
    Int classes;
    const float* class_weights;  // or null
    float smoothing, gamma, scale;  // never both of the first two
    int ignored;  // the label that does not count
};

// Gives z[k] the logits of `count` samples, and returns their labels. Spare lanes repeat the last.
template <class Label>
INLINE Ints read_samples(const float* logits, const Label* targets, Int count, Int classes,
                         Vec* z) {
    Ints labels = {};
    for (Int lane = 0; lane < LANES; lane++) {
        Int sample = min(lane, count - 1);
        labels[lane] = targets[sample];
        for (Int k = 0; k < classes; k++) z[k][lane] = logits[sample * classes + k];
    }
    return labels;
}

INLINE void write_samples(const Vec* z, Int count, Int classes, float* gradient) {
    for (Int lane = 0; lane < count; lane++)
        for (Int k = 0; k < classes; k++) gradient[lane * classes + k] = z[k][lane];
}

// Each sample's largest logit. `guesses` gets the first class that has it.
INLINE Vec find_largest(const Vec* z, Int classes, Ints& guesses) {
    Vec largest = z[0];
    guesses = Ints{};
    for (Int k = 1; k < classes; k++) {
        guesses = z[k] > largest ? Ints{} + int(k) : guesses;
        largest = z[k] > largest ? z[k] : largest;
    }
    return largest;
}

// With q = 1 − p, the focal loss is qᵞ times the cross-entropy −ln p of the sample's own class, and
// its gradient is qᵞ (1 − γ p ln p / q) times that one's. This multiplies them so.
INLINE void focus(float gamma, Vec log_p, Vec& losses, Vec& scale) {
    Vec p = exponential(log_p);
    Vec q = at_least(1 - p, 1e-30f);
    Vec factor = exponential(gamma * logarithm(q));
    losses *= factor;
    scale *= p < 1 ? factor * (1 - gamma * p * log_p / q) : factor;
}

// Turns the logits z[k] of some samples into their gradients, and returns their losses.
INLINE Vec cross_entropy(const Scoring& how, Vec* z, Ints labels, Ints& guesses) {
    Vec largest = find_largest(z, how.classes, guesses);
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
    Vec own = {};  // the s of each sample's label
    for (Int k = 0; k < how.classes; k++) {
        Vec shifted = z[k] - largest;
        z[k] = exponential(shifted);
        powers += z[k];
        targets += target(k);
        hits += target(k) * shifted;
        own = labels == int(k) ? shifted : own;
    }
    Vec counted = labels != how.ignored ? splat(1) : Vec{};
    Vec losses = (targets * logarithm(powers) - hits) * counted;
    Vec scale = counted * how.scale;
    if (how.gamma > 0) focus(how.gamma, own - logarithm(powers), losses, scale);
    Vec share = targets / powers;
    for (Int k = 0; k < how.classes; k++) z[k] = (z[k] * share - target(k)) * scale;
    return losses;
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
            const Int start = first * classes;
            Ints labels = read_samples(logits + start, targets + first, count, classes, z);
            Ints guesses;
            Vec losses = cross_entropy(how, z, labels, guesses);
            write_samples(z, count, classes, gradient + start);
            double loss = 0;
            Int right = 0;
            for (Int lane = 0; lane < count; lane++) {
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

// ---- Dice ----

constexpr int IGNORED = 255;
constexpr Int RUN = 256 * LANES;  // pixels whose sums floats can hold without losing digits

// One class's I = Σ p t, U = Σ (p + t) and Σ t, over some pixels.
template <class Number>
struct Overlap {
    Number both, either, wanted;
};

struct Image {
    Int pixels, classes;
    const float* logits;
    const uint8_t* mask;

    // Gives p[k] the softmax of the pixels from `first` on, or 0 where they have no label.
    INLINE Ints read(Int first, Vec* p, Ints& guesses) const {
        const Int count = min(LANES, pixels - first);
        Ints labels = read_samples(logits + first * classes, mask + first, count, classes, p);
        labels = lane_numbers() < int(count) ? labels : Ints{} + IGNORED;
        Vec largest = find_largest(p, classes, guesses);
        Vec powers = {};
        for (Int k = 0; k < classes; k++) {
            p[k] = exponential(p[k] - largest);
            powers += p[k];
        }
        Vec factor = (labels != IGNORED ? splat(1) : Vec{}) / powers;
        for (Int k = 0; k < classes; k++) p[k] *= factor;
        return labels;
    }
};

// Fills `sums`, and returns the number of right pixels. `p` and `run` are scratch.
Int measure(const Image& image, Vec* p, Overlap<Vec>* run, Overlap<double>* sums) {
    Int right = 0;
    for (Int k = 0; k < image.classes; k++) sums[k] = Overlap<double>{};
    for (Int start = 0; start < image.pixels; start += RUN) {
        Vec hits = {};
        for (Int k = 0; k < image.classes; k++) run[k] = Overlap<Vec>{};
        for (Int first = start; first < min(start + RUN, image.pixels); first += LANES) {
            Ints guesses;
            Ints labels = image.read(first, p, guesses);
            hits += guesses == labels ? splat(1) : Vec{};
            for (Int k = 0; k < image.classes; k++) {
                Vec t = labels == int(k) ? splat(1) : Vec{};
                run[k].both += p[k] * t;
                run[k].either += p[k] + t;
                run[k].wanted += t;
            }
        }
        right += Int(lane_sum(hits)[0]);
        for (Int k = 0; k < image.classes; k++) {
            sums[k].both += lane_sum(run[k].both)[0];
            sums[k].either += lane_sum(run[k].either)[0];
            sums[k].wanted += lane_sum(run[k].wanted)[0];
        }
    }
    return right;
}

// With the share s of each class, L = Σₖ s (1 − 2 I / U), so ∂L/∂p = gain · (overlap − t).
struct Slope {
    float gain;     // 2 s / U, times the gradient's scale
    float overlap;  // I / U
};

// Fills `slopes`, and returns L.
double dice(const Overlap<double>* sums, Int classes, const float* class_weights, float scale,
            Slope* slopes) {
    auto weight = [&](Int k) {
        return sums[k].wanted == 0 ? 0 : class_weights ? class_weights[k] : 1;
    };
    double total = 0;
    for (Int k = 0; k < classes; k++) total += weight(k);
    double loss = 0;
    for (Int k = 0; k < classes; k++) {
        double share = total > 0 ? weight(k) / total : 0;
        double either = sums[k].wanted > 0 ? sums[k].either : 1;
        slopes[k] = {float(scale * 2 * share / either), float(sums[k].both / either)};
        loss += share * (1 - 2 * sums[k].both / either);
    }
    return loss;
}

// With g = ∂L/∂p, ∂L/∂z = p (g − Σ p g).
void write_gradient(const Image& image, const Slope* slopes, Vec* p, float* gradient) {
    const Int classes = image.classes;
    for (Int first = 0; first < image.pixels; first += LANES) {
        Ints guesses;
        Ints labels = image.read(first, p, guesses);
        auto g = [&](Int k) INLINED {
            return slopes[k].gain * (slopes[k].overlap - (labels == int(k) ? splat(1) : Vec{}));
        };
        Vec mean = {};
        for (Int k = 0; k < classes; k++) mean += p[k] * g(k);
        for (Int k = 0; k < classes; k++) p[k] *= g(k) - mean;
        write_samples(p, min(LANES, image.pixels - first), classes, gradient + first * classes);
    }
}

}  // namespace

EXPORT void label_cross_entropy(Call* call, Int samples, Int classes, const float* logits,
                                const int32_t* labels, const float* class_weights, float smoothing,
                                float gamma, float scale, float* gradient, double* totals) {
    score(call, Scoring{classes, class_weights, smoothing, gamma, scale, -1}, samples, logits,
          labels, gradient, totals);
}

EXPORT void pixel_cross_entropy(Call* call, Int pixels, Int classes, const float* logits,
                                const uint8_t* masks, const float* class_weights, float smoothing,
                                float gamma, float scale, float* gradient, double* totals) {
    score(call, Scoring{classes, class_weights, smoothing, gamma, scale, IGNORED}, pixels, logits,
          masks, gradient, totals);
}

// Under a softmax. A thread takes whole images. `scores` gets each one's loss and right pixels.
EXPORT void softmax_dice(Call* call, Int images, Int pixels, Int classes, const float* logits,
                         const uint8_t* masks, const float* class_weights, float scale,
                         float* gradient, double* scores) {
    Team team = call->team();
    auto columns = call->take_each<Vec>(team.size, classes);
    auto runs = call->take_each<Overlap<Vec>>(team.size, classes);
    auto sums = call->take_each<Overlap<double>>(team.size, classes);
    auto slopes = call->take_each<Slope>(team.size, classes);
    if (call->lacks_memory()) return;

    team.split(images, pixels * classes, [&](Team one, Int begin, Int end) {
        const Int me = one.thread;
        for (Int n = begin; n < end; n++) {
            Image image{pixels, classes, logits + n * pixels * classes, masks + n * pixels};
            scores[2 * n + 1] = measure(image, columns[me], runs[me], sums[me]);
            scores[2 * n] = dice(sums[me], classes, class_weights, scale, slopes[me]);
            write_gradient(image, slopes[me], columns[me], gradient + n * pixels * classes);
        }
    });
}
