#include "pointwise.h"

namespace {

// What φ is given, for the channels from c on of one pixel.
template <class Lanes>
INLINE Vec signal(const Formula& f, Vec x, Int c, Int pixel_start, Lanes lanes) {
    if (f.scale) {
        x = (x - lanes.load(f.mean + c)) * lanes.load(f.scale + c) + lanes.load(f.shift + c);
    } else if (f.shift) {
        x += lanes.load(f.shift + c);
    }
    if (f.other) {
        Vec other = lanes.load(f.other + pixel_start + c);
        x += f.gain ? lanes.load(f.gain + c) * other : other;
    }
    return x;
}

// to = the formula of `from`. They may be the same.
void apply(const Formula f, Int channels, Run from, Run to) {
    if (f.is_empty() && from.data == to.data) return;
    if (f.is_empty() && from.pitch == channels && to.pitch == channels) {
        return copy(from.data, to.data, from.count * channels);
    }
    with_function(f.function, f.slope, [=](auto function) {
        for (Int i = 0; i < from.count; i++) {
            const float* x = from.data + i * from.pitch;
            float* y = to.data + i * to.pitch;
            Int start = (from.first + i) * channels;
            each_vector(0, channels, [&](Int c, auto lanes) INLINED {
                lanes.store(y + c, function(signal(f, lanes.load(x + c), c, start, lanes)));
            });
        }
    });
}

// to = from · φ′
void times_derivative(const Writer& writer, Int channels, Run from, Run to) {
    const Formula f = writer.forward;
    const float* kept = writer.kept;
    const bool is_output = writer.kept_is_output;
    with_function(f.function, f.slope, [=](auto function) {
        for (Int i = 0; i < from.count; i++) {
            const float* dy = from.data + i * from.pitch;
            float* dx = to.data + i * to.pitch;
            Int start = (from.first + i) * channels;
            each_vector(0, channels, [&](Int c, auto lanes) INLINED {
                Vec x = signal(f, lanes.load(kept + start + c), c, start, lanes);
                if (function.KEEPS_OUTPUT && !is_output) x = function(x);
                lanes.store(dx + c, lanes.load(dy + c) * function.derivative(x));
            });
        }
    });
}

// Pixels of a map in memory. A reader's are only ever read.
Run run_of(const float* map, Int channels, Int first, Int count) {
    return Run{const_cast<float*>(map) + first * channels, channels, first, count};
}

// A writer's stages each pass over this many pixels, which stay in the cache between them.
Int pixels_at_once(Int channels) { return clamp(4096 / channels, 32, 128); }

// Half a vector of floats, and the whole vector of doubles that it becomes.
using Half = float __attribute__((vector_size(2 * LANES)));
using Doubles = double __attribute__((vector_size(4 * LANES), aligned(8)));

INLINE Doubles widened(Vec value, Int half) {
    Half halves[2];
    __builtin_memcpy(halves, &value, sizeof value);
    return __builtin_convertvector(halves[half], Doubles);
}

// The variance Σ v² / m − (Σ v / m)² is the difference of two large numbers if the mean dwarfs
// the spread, and float32 would lose it. So a run sums distances d = v − o from its own first
// value o, and only float64 sees Σ v = n o + Σ d and Σ v² = n o² + 2 o Σ d + Σ d².
template <class Lanes>
INLINE void add_moments(Run run, Int c, Lanes lanes, Doubles* sums, Doubles* squares) {
    Vec origin = lanes.load(run.data + c);
    Vec sum = {};
    Vec square = {};
    for (Int i = 1; i < run.count; i++) {
        Vec distance = lanes.load(run.data + i * run.pitch + c) - origin;
        sum += distance;
        square += distance * distance;
    }
    UNROLL for (Int half = 0; half < 2; half++) {
        Doubles o = widened(origin, half);
        Doubles total = double(run.count) * o + widened(sum, half);
        sums[half] += total;
        squares[half] += o * (total + widened(sum, half)) + widened(square, half);
    }
}

// Σ v and Σ v (z − mean), which are a norm's ∂L/∂β and, but for a factor, its ∂L/∂γ.
template <class Lanes>
INLINE void add_products(Run run, Run z, Vec mean, Int c, Lanes lanes, Doubles* sums,
                         Doubles* products) {
    Vec sum = {};
    Vec product = {};
    for (Int i = 0; i < run.count; i++) {
        Vec value = lanes.load(run.data + i * run.pitch + c);
        sum += value;
        product += value * (lanes.load(z.data + i * z.pitch + c) - mean);
    }
    UNROLL for (Int half = 0; half < 2; half++) {
        sums[half] += widened(sum, half);
        products[half] += widened(product, half);
    }
}

}  // namespace

Sums::Sums(Call* call, Int shares, Int channels)
    : shares(shares), channels(channels), pitch(round_up(channels, LANES)),
      parts(call->take_each<double>(shares, 2 * pitch)) {}

Sums Sums::only(Int share) const {
    Sums one = *this;
    one.shares = 1;
    one.parts.first = parts[share];
    return one;
}

void Sums::start() const {
    for (Int share = 0; share < shares; share++) {
        __builtin_memset(parts[share], 0, 2 * pitch * sizeof(double));
    }
}

void Sums::add(Int share, Run values, const float* z, const float* mean) const {
    for (Int i = 0; i < values.count; i += pixels_at_once(channels)) {
        Run some = values.part(i, min(i + pixels_at_once(channels), values.count));
        each_vector(0, channels, [&](Int c, auto lanes) INLINED {
            Doubles* first = (Doubles*)(parts[share] + c);
            Doubles* second = (Doubles*)(parts[share] + pitch + c);
            if (!z) return add_moments(some, c, lanes, first, second);
            Run partner = run_of(z, channels, some.first, some.count);
            add_products(some, partner, mean ? lanes.load(mean + c) : Vec{}, c, lanes, first, second);
        });
    }
}

void Sums::finish(double* totals) const {
    for (Int share = 0; share < shares; share++) {
        for (Int row = 0; row < 2; row++) {
            double* total = totals + row * channels;
            const double* part = parts[share] + row * pitch;
            for (Int c = 0; c < channels; c++) total[c] = share ? total[c] + part[c] : part[c];
        }
    }
}

void read(const Reader& reader, Int channels, Run to) {
    apply(reader.formula, channels, run_of(reader.values, channels, to.first, to.count), to);
}

void read_unpooled(const Reader& reader, Int channels, Int pooled_row, Int p, Run to) {
    const Int windows = to.count / 2;
    const int left_cell = 2 * (p % 2);
    for (Int q = 0; q < windows; q++) {
        Int window = pooled_row * windows + q;
        const float* dy = reader.values + window * channels;
        const Winner* winners = reader.winners + window * round_up(channels, LANES);
        float* left = to.data + 2 * q * to.pitch;
        each_vector(0, channels, [&](Int c, auto lanes) INLINED {
            Vec value = lanes.load(dy + c);
            Ints winner = load_winners(winners + c);
            lanes.store(left + c, winner == left_cell ? value : Vec{});
            lanes.store(left + to.pitch + c, winner == left_cell + 1 ? value : Vec{});
        });
    }
    if (to.count % 2) clear(to.data + 2 * windows * to.pitch, channels);  // it lay in no window
}

void write(const Writer& writer, const Sums& sums, Int share, Int channels, Run from) {
    for (Int i = 0; i < from.count; i += pixels_at_once(channels)) {
        Run some = from.part(i, min(i + pixels_at_once(channels), from.count));
        if (writer.values) {  // without, only the sums are wanted
            Run stored = run_of(writer.values, channels, some.first, some.count);
            if (!writer.kept || !writer.formula.is_empty()) {
                apply(writer.formula, channels, some, stored);
                some = stored;
            }
            if (writer.kept) times_derivative(writer, channels, some, stored);
            some = stored;
        }
        if (writer.sums) sums.add(share, some, writer.z, writer.mean);
    }
}

void write_pooled(const Writer& writer, const Sums& sums, Int share, Int channels, Int pooled_row,
                  Run rows) {
    apply(writer.formula, channels, rows, rows);
    const Int width = rows.count / 2;
    const Run pooled = run_of(writer.values, channels, pooled_row * (width / 2), width / 2);
    Winner* const winners = writer.winners;
    for (Int q = 0; q < pooled.count; q++) {
        const float* upper = rows.data + 2 * q * rows.pitch;
        const float* lower = upper + width * rows.pitch;
        Int first_winner = (pooled.first + q) * round_up(channels, LANES);
        each_vector(0, channels, [&](Int c, auto lanes) INLINED {
            Contest contest{lanes.load(upper + c), Ints{}};
            contest.enter(lanes.load(upper + rows.pitch + c), 1);
            contest.enter(lanes.load(lower + c), 2);
            contest.enter(lanes.load(lower + rows.pitch + c), 3);
            lanes.store(pooled.data + q * channels + c, contest.best);
            if (winners) store_winners(winners + first_winner + c, contest.winner);
        });
    }
    if (writer.sums) sums.add(share, pooled, writer.z, writer.mean);
}

// A map straight through a writer, where there is no other kernel to do that on the way.
EXPORT void pointwise(Call* call, Int pixels, Int channels, const float* x, const Writer* writer) {
    Team team = call->team();
    Sums sums(call, writer->sums ? team.most_shares() : 0, channels);
    if (call->lacks_memory()) return;
    sums.start();
    team.split(pixels, channels, [&](Team one, Int begin, Int end) {
        write(*writer, sums, one.share, channels, run_of(x, channels, begin, end - begin));
    });
    sums.finish(writer->sums);
}

// The same, where each image has rows of its own in the formula's arrays, in `mean` and in `sums`.
// That serves group norm, a gate and the global average.
EXPORT void pointwise_by_image(Call* call, Int images, Int pixels, Int channels, const float* x,
                               const Writer* writer) {
    Team team = call->team();
    Sums each_threads(call, team.size, channels);
    if (call->lacks_memory()) return;
    team.split(images, pixels * channels, [&](Team one, Int begin, Int end) {
        Sums sums = each_threads.only(one.thread);
        for (Int n = begin; n < end; n++) {
            Writer own = *writer;
            Formula& f = own.formula;
            const float** rows[] = {&f.mean, &f.scale, &f.shift, &f.gain, &own.mean};
            for (const float** row : rows) {
                if (*row) *row += n * channels;
            }
            sums.start();
            write(own, sums, 0, channels, run_of(x, channels, n * pixels, pixels));
            if (own.sums) sums.finish(own.sums + n * 2 * channels);
        }
    });
}
