#include "pointwise.h"

namespace {

// A writer's stages each pass over this many pixels, which stay in the cache between them.
Int pixels_at_once(Int channels) { return clamp(4096 / channels, 32, 128); }

// Calls body(signal), where signal(x, c, place, lanes) is what the formula gives its φ for the
// channels from c on, at that place in the map. As with φ, each case gets a loop of its own.
template <class Body>
INLINE void with_signal(const Formula f, Body body) {
    auto normalized = [=](Vec x, Int c, Int, auto lanes) INLINED {
        return (x - lanes.load(f.mean + c)) * lanes.load(f.scale + c) + lanes.load(f.shift + c);
    };
    if (f.scale && !f.other) return body(normalized);
    if (f.shift && !f.other) {
        return body([=](Vec x, Int c, Int, auto lanes) INLINED {
            return x + lanes.load(f.shift + c);
        });
    }
    body([=](Vec x, Int c, Int place, auto lanes) INLINED {
        if (f.scale) {
            x = normalized(x, c, place, lanes);
        } else if (f.shift) {
            x += lanes.load(f.shift + c);
        }
        if (!f.other) return x;
        Vec other = lanes.load(f.other + place);
        return x + (f.gain ? lanes.load(f.gain + c) * other : other);
    });
}

// to = value(from, c, place, lanes), vector by vector. The two runs may be the same.
template <class Value>
__attribute__((noinline)) void map_run(Lookahead& lookahead, Int channels, Run from, Run to,
                                       const Value value) {
    Stream next = lookahead.take(from.count * divide_up(channels, LANES));
    for (Int i = 0; i < from.count; i++) {
        const float* x = from.data + i * from.pitch;
        float* y = to.data + i * to.pitch;
        const Int start = (from.first + i) * channels;
        each_vector(0, channels, [&](Int c, auto lanes) INLINED {
            next.fetch();
            lanes.store(y + c, value(lanes.load(x + c), c, start + c, lanes));
        });
    }
}

// to = the formula of `from`
void apply(const Team& team, const Formula& f, Int channels, const Run& from, const Run& to) {
    if (f.is_empty() && from.data == to.data) return;
    if (f.is_empty() && from.pitch == channels && to.pitch == channels) {
        return copy(from.data, to.data, from.count * channels);
    }
    with_function(f.function, f.slope, [&](auto function) {
        with_signal(f, [&](auto signal) {
            auto value = [=](Vec x, Int c, Int place, auto lanes) INLINED {
                return function(signal(x, c, place, lanes));
            };
            map_run(team.lookahead(), channels, from, to, value);
        });
    });
}

// to = from · φ′
void times_derivative(const Team& team, const Writer& writer, Int channels, const Run& from,
                      const Run& to) {
    const float* kept = writer.kept;
    const bool is_output = writer.kept_is_output;
    with_function(writer.forward.function, writer.forward.slope, [&](auto function) {
        with_signal(writer.forward, [&](auto signal) {
            auto value = [=](Vec dy, Int c, Int place, auto lanes) INLINED {
                Vec x = signal(lanes.load(kept + place), c, place, lanes);
                if (function.KEEPS_OUTPUT && !is_output) x = function(x);
                return dy * function.derivative(x);
            };
            map_run(team.lookahead(), channels, from, to, value);
        });
    });
}

// Pixels of a map in memory. A reader's are only ever read.
Run run_of(const float* map, Int channels, Int first, Int count) {
    return Run{const_cast<float*>(map) + first * channels, channels, first, count};
}

// Half a vector of floats, and the whole vector of doubles that it becomes.
using Half = float __attribute__((vector_size(2 * LANES)));
using Doubles = double __attribute__((vector_size(4 * LANES), aligned(8)));

INLINE Doubles widened(Vec value, Int half) {
    Half halves[2];
    __builtin_memcpy(halves, &value, sizeof value);
    return __builtin_convertvector(halves[half], Doubles);
}

struct Terms {
    Vec first, second;

    INLINE void operator+=(Terms more) {
        first += more.first;
        second += more.second;
    }
};

// Adds up terms(i) over a run. An addition takes some cycles to finish, so four take turns.
template <class TermsOf>
INLINE Terms add_up(Int count, Stream next, TermsOf terms) {
    Terms sums[4] = {};
    Int i = 0;
    for (; i + 4 <= count; i += 4) {
        UNROLL for (Int turn = 0; turn < 4; turn++) {
            next.fetch();
            sums[turn] += terms(i + turn);
        }
    }
    for (; i < count; i++) sums[0] += terms(i);
    UNROLL for (Int turn = 1; turn < 4; turn++) sums[0] += sums[turn];
    return sums[0];
}

// The variance Σ v² / m − (Σ v / m)² is the difference of two large numbers if the mean dwarfs
// the spread, and float32 would lose it. So a run sums distances d = v − o from its own first
// value o, and only float64 sees Σ v = n o + Σ d and Σ v² = n o² + 2 o Σ d + Σ d².
template <class Lanes>
INLINE void add_moments(Run run, Int c, Lanes lanes, Stream next, Doubles* sums, Doubles* squares) {
    Vec origin = lanes.load(run.data + c);
    auto [sum, square] = add_up(run.count, next, [&](Int i) INLINED {
        Vec distance = lanes.load(run.data + i * run.pitch + c) - origin;
        return Terms{distance, distance * distance};
    });
    UNROLL for (Int half = 0; half < 2; half++) {
        Doubles o = widened(origin, half);
        Doubles total = double(run.count) * o + widened(sum, half);
        sums[half] += total;
        squares[half] += o * (total + widened(sum, half)) + widened(square, half);
    }
}

// Σ v and Σ v (z − mean), which are a norm's ∂L/∂β and, but for a factor, its ∂L/∂γ.
template <class Lanes>
INLINE void add_products(Run run, Run z, Vec mean, Int c, Lanes lanes, Stream next, Doubles* sums,
                         Doubles* products) {
    auto [sum, product] = add_up(run.count, next, [&](Int i) INLINED {
        Vec value = lanes.load(run.data + i * run.pitch + c);
        return Terms{value, value * (lanes.load(z.data + i * z.pitch + c) - mean)};
    });
    UNROLL for (Int half = 0; half < 2; half++) {
        sums[half] += widened(sum, half);
        products[half] += widened(product, half);
    }
}

}  // namespace

Sums::Sums(Call* call, Int shares, Int channels)
    : shares(shares),
      channels(channels),
      pitch(round_up(channels, LANES)),
      parts(call->take_each<double>(shares, 2 * pitch)) {}

Sums Sums::only(Int share) const {
    Sums one = *this;
    one.shares = 1;
    one.parts.first = uintptr_t(parts[share]);
    return one;
}

void Sums::start() const {
    for (Int share = 0; share < shares; share++) {
        __builtin_memset(parts[share], 0, 2 * pitch * sizeof(double));
    }
}

void Sums::add(const Team& team, Run values, const float* z, const float* mean) const {
    for (Int i = 0; i < values.count; i += pixels_at_once(channels)) {
        Run some = values.part(i, min(i + pixels_at_once(channels), values.count));
        each_vector(0, channels, [&](Int c, auto lanes) INLINED {
            Doubles* first = (Doubles*)(parts[team.share] + c);
            Doubles* second = (Doubles*)(parts[team.share] + pitch + c);
            Stream next = team.lookahead().take(some.count - some.count % 4);
            if (!z) return add_moments(some, c, lanes, next, first, second);
            Run partner = run_of(z, channels, some.first, some.count);
            add_products(some, partner, mean ? lanes.load(mean + c) : Vec{}, c, lanes, next, first,
                         second);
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

void read(const Team& team, const Reader& reader, Int channels, Run to) {
    apply(team, reader.formula, channels, run_of(reader.values, channels, to.first, to.count), to);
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

void write(const Team& team, const Writer& writer, const Sums& sums, Int channels, Run from) {
    for (Int i = 0; i < from.count; i += pixels_at_once(channels)) {
        Run some = from.part(i, min(i + pixels_at_once(channels), from.count));
        if (writer.values) {  // without, only the sums are wanted
            Run stored = run_of(writer.values, channels, some.first, some.count);
            if (!writer.kept || !writer.formula.is_empty()) {
                apply(team, writer.formula, channels, some, stored);
                some = stored;
            }
            if (writer.kept) times_derivative(team, writer, channels, some, stored);
            some = stored;
        }
        if (writer.sums) sums.add(team, some, writer.z, writer.mean);
    }
}

void write_pooled(const Team& team, const Writer& writer, const Sums& sums, Int channels,
                  Int pooled_row, Run rows) {
    apply(team, writer.formula, channels, rows, rows);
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
    if (writer.sums) sums.add(team, pooled, writer.z, writer.mean);
}

// Writes a piece of x at a time, and meanwhile fetches the next.
static void write_map(const Team& team, const Writer& writer, const Sums& sums, Int channels,
                      const float* x, Int begin, Int end) {
    const Int piece = round_up(divide_up(8192, channels), pixels_at_once(channels));
    for (Int first = begin; first < end; first += piece) {
        const Int last = min(first + piece, end);
        team.lookahead().start([&] {
            const float* maps[] = {x,           writer.formula.other,
                                   writer.kept, writer.forward.other,
                                   writer.z,    writer.values};
            for (const float* map : maps)
                team.lookahead().add(map, last * channels, min(last + piece, end) * channels);
        });
        write(team, writer, sums, channels, run_of(x, channels, first, last - first));
    }
}

// A map straight through a writer, where there is no other kernel to do that on the way.
EXPORT void pointwise(Call* call, Int pixels, Int channels, const float* x, const Writer* writer) {
    Team team = call->team_that_looks_ahead();
    Sums sums(call, writer->sums ? team.most_shares() : 0, channels);
    if (call->lacks_memory()) return;
    sums.start();
    team.split(pixels, channels, [&](Team one, Int begin, Int end) {
        write_map(one, *writer, sums, channels, x, begin, end);
    });
    sums.finish(writer->sums);
}

// The same, where each image has rows of its own in the formula's arrays, in `mean` and in `sums`.
// That serves group norm, a gate and the global average.
EXPORT void pointwise_by_image(Call* call, Int images, Int pixels, Int channels, const float* x,
                               const Writer* writer) {
    Team team = call->team_that_looks_ahead();
    Sums each_threads(call, team.size, channels);
    if (call->lacks_memory()) return;
    team.split(images, pixels * channels, [&](Team one, Int begin, Int end) {
        Sums sums = each_threads.only(one.thread);
        one.share = 0;
        for (Int n = begin; n < end; n++) {
            Writer own = *writer;
            Formula& f = own.formula;
            const float** rows[] = {&f.mean, &f.scale, &f.shift, &f.gain, &own.mean};
            for (const float** row : rows) {
                if (*row) *row += n * channels;
            }
            sums.start();
            write_map(one, own, sums, channels, x, n * pixels, (n + 1) * pixels);
            if (own.sums) sums.finish(own.sums + n * 2 * channels);
        }
    });
}
