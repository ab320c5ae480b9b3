// A depthwise convolution: each channel has one filter of its own. There is no sum over channels
// and so no matrix product. The lanes of a vector are neighbouring channels.
//
// With so little arithmetic, loading is what costs. So a strip of neighbouring outputs is computed
// together, and a cell that several of their windows share is loaded once. The strip then moves
// down, to where most of the rows that it needs are in the first cache.
#include "bands.h"
#include "matmul.h"

namespace {

// A line is WIDTH taps side by side in the kernel. Under PIXELS windows it passes over CELLS cells,
// and window i finds its tap s in cell i · STRIDE + s.
template <Int PIXELS, Int WIDTH, Int STRIDE>
struct Strip {
    static constexpr Int CELLS = (PIXELS - 1) * STRIDE + WIDTH;

    Int rows, lines;
    const Int* offsets;       // of each line from its window's start
    Int cell_step, row_step;  // in the frame
    Int pitch;                // of the filters' taps
    Int channels, y_row;      // the steps in the band

    // Calls body(i, s) for each window and tap that meet in the cell.
    template <class Body>
    static INLINE void each_use(Int cell, Body body) {
        UNROLL for (Int s = 0; s < WIDTH; s++) {
            Int distance = cell - s;
            if (distance >= 0 && distance % STRIDE == 0 && distance / STRIDE < PIXELS)
                body(distance / STRIDE, s);
        }
    }

    // y[i] = Σ filters[tap] · x[window i, tap]
    template <class Lanes>
    INLINE void forward(const float* x, const float* filters, float* y, Lanes lanes,
                        Stream next) const {
        for (Int row = 0; row < rows; row++) {
            Vec sums[PIXELS] = {};
            for (Int line = 0; line < lines; line++) {
                const float* cells = x + row * row_step + offsets[line];
                const float* weights = filters + line * WIDTH * pitch;
                UNROLL for (Int cell = 0; cell < CELLS; cell++) {
                    next.fetch();
                    Vec value = load(cells + cell * cell_step);
                    each_use(cell, [&](Int i, Int s) INLINED {
                        sums[i] += load(weights + s * pitch) * value;
                    });
                }
            }
            UNROLL for (Int i = 0; i < PIXELS; i++)
                lanes.store(y + row * y_row + i * channels, sums[i]);
        }
    }

    // dx[window i, tap] += filters[tap] · dy[i]
    template <class Lanes>
    INLINE void add_input_gradient(const float* dy, const float* filters, float* dx, Lanes lanes,
                                   Stream next) const {
        for (Int row = 0; row < rows; row++) {
            Vec deltas[PIXELS];
            UNROLL for (Int i = 0; i < PIXELS; i++)
                deltas[i] = lanes.load(dy + row * y_row + i * channels);
            for (Int line = 0; line < lines; line++) {
                float* cells = dx + row * row_step + offsets[line];
                Vec weights[WIDTH];
                UNROLL for (Int s = 0; s < WIDTH; s++)
                    weights[s] = load(filters + (line * WIDTH + s) * pitch);
                UNROLL for (Int cell = 0; cell < CELLS; cell++) {
                    next.fetch();
                    Vec sum = load(cells + cell * cell_step);
                    each_use(cell, [&](Int i, Int s) INLINED { sum += weights[s] * deltas[i]; });
                    store(cells + cell * cell_step, sum);
                }
            }
        }
    }

    // dw[tap] += Σ dy[i] · x[window i, tap]
    template <class Lanes>
    INLINE void add_weight_gradient(const float* dy, const float* x, float* dw, Lanes lanes) const {
        for (Int line = 0; line < lines; line++) {
            Vec sums[2][WIDTH] = {};  // two take turns, as an addition needs some cycles to finish
            for (Int row = 0; row < rows; row++) {
                const float* cells = x + row * row_step + offsets[line];
                const float* deltas = dy + row * y_row;
                UNROLL for (Int cell = 0; cell < CELLS; cell++) {
                    Vec value = load(cells + cell * cell_step);
                    each_use(cell, [&](Int i, Int s) INLINED {
                        sums[i % 2][s] += lanes.load(deltas + i * channels) * value;
                    });
                }
            }
            UNROLL for (Int s = 0; s < WIDTH; s++) {
                float* to = dw + (line * WIDTH + s) * pitch;
                store(to, load(to) + (sums[0][s] + sums[1][s]));
            }
        }
    }

    Int steps() const { return rows * lines * CELLS; }
};

// Calls body(strip, its place in the frame, its place in the band, c, lanes) for all of a band.
// Windows overlap, so threads share out the channels.
template <Int WIDTH, Int STRIDE, class Body>
void each_strip_of(Team team, const Plan& plan, const Band& band, const Frame& frame, Int* offsets,
                   Body body) {
    const Int lines = plan.taps() / WIDTH;
    for (Int line = 0; line < lines; line++) offsets[line] = tap_place(plan, frame, line * WIDTH);
    const Int width = plan.across.output;
    const Int cell_step = frame.pitch * plan.across.stride / STRIDE;
    const Int row_step = frame.pitch * frame.columns * plan.down.stride;

    team.split(frame.pitch / LANES, LANES * band.pixels * lines, [&](Team one, Int begin, Int end) {
        auto column = [&](auto strip, Int n, Int q) {
            strip = {band.rows, lines,       offsets,       cell_step,
                     row_step,  frame.pitch, plan.channels, width * plan.channels};
            Int x = frame.place(n, plan.down.start(band.top), plan.across.start(q));
            Int y = (n * band.rows * width + q) * plan.channels;
            Int last = min(end * LANES, plan.channels);
            each_vector(begin * LANES, last, [&](Int c, auto lanes) INLINED {
                body(one, strip, x + c, y + c, c, lanes);
            });
        };
        for (Int n = 0; n < band.images; n++) {
            Int q = 0;
            for (; q + 7 <= width; q += 7)
                column(Strip<7, WIDTH, STRIDE>{}, n, q);  // as in 7, 14, … 224
            for (; q + 2 <= width; q += 2) column(Strip<2, WIDTH, STRIDE>{}, n, q);
            if (q < width) column(Strip<1, WIDTH, STRIDE>{}, n, q);
        }
    });
}

// The usual kernels have whole rows as their lines. In any other, each tap is a line by itself.
template <class Body>
void each_strip(Team team, const Plan& plan, const Band& band, const Frame& frame, Int* offsets,
                Body body) {
    auto is = [&](Int kernel, Int stride) {
        return plan.across.kernel == kernel && plan.across.stride == stride &&
               plan.across.dilation == 1;
    };
    if (is(3, 1)) return each_strip_of<3, 1>(team, plan, band, frame, offsets, body);
    if (is(3, 2)) return each_strip_of<3, 2>(team, plan, band, frame, offsets, body);
    if (is(5, 1)) return each_strip_of<5, 1>(team, plan, band, frame, offsets, body);
    if (is(5, 2)) return each_strip_of<5, 2>(team, plan, band, frame, offsets, body);
    if (is(7, 1)) return each_strip_of<7, 1>(team, plan, band, frame, offsets, body);
    each_strip_of<1, 1>(team, plan, band, frame, offsets, body);
}

// Frames and filters have whole vectors. What their spare lanes hold never reaches another lane.
Int pitch_of(const Plan* plan) { return round_up(plan->channels, LANES); }

}  // namespace

EXPORT Int depthwise_filters_size(const Plan* plan) { return plan->taps() * pitch_of(plan); }

// The weights with a row for each tap.
EXPORT void depthwise_filters(Call*, const Plan* plan, const float* w, float* filters) {
    clear(filters, depthwise_filters_size(plan));
    copy_transposed(plan->channels, plan->taps(), by_rows(w, plan->taps()), filters,
                    pitch_of(plan));
}

// `filters` are from `depthwise_filters`, or null.
EXPORT void depthwise_forward(Call* call, const Plan* plan, const Reader* x, const float* w,
                              const float* filters, const Writer* y) {
    Forward bands(call, *plan, Layout{pitch_of(plan)}, *x, *y);
    Arrays<Int> offsets = call->take_each<Int>(bands.workers(), plan->taps());
    float* room = call->take<float>(filters ? 0 : depthwise_filters_size(plan));
    if (call->lacks_memory()) return;

    if (!filters) {
        depthwise_filters(call, plan, w, room);
        filters = room;
    }
    bands.run([&](Team team, const Band& band, const Frame& frame, float* y) {
        auto compute = [&](Team& one, auto strip, Int in, Int out, Int c, auto lanes) INLINED {
            Stream next = one.lookahead().take(strip.steps());
            strip.forward(frame.data + in, filters + c, y + out, lanes, next);
        };
        each_strip(team, *plan, band, frame, offsets[team.thread], compute);
    });
}

EXPORT void depthwise_backward(Call* call, const Plan* plan, const Gradients* arrays,
                               const float* w, float* dw) {
    const Int size = depthwise_filters_size(plan);
    Backward bands(call, *plan, Layout{pitch_of(plan)}, *arrays, size);
    Arrays<Int> offsets = call->take_each<Int>(bands.workers(), plan->taps());
    float* filters = call->take<float>(size);
    Arrays<float> parts = call->take_each<float>(bands.shares(), size);
    if (call->lacks_memory()) return;

    depthwise_filters(call, plan, w, filters);
    bands.run([&](Team team, const Back& back) {
        float* part = parts[team.share];
        if (back.is_first) clear(part, size);
        auto compute = [&](const Team& one, auto strip, Int in, Int out, Int c,
                           auto lanes) INLINED {
            if (back.x.data)
                strip.add_weight_gradient(back.dy + out, back.x.data + in, part + c, lanes);
            if (!back.dx.data) return;
            Stream next = one.lookahead().take(strip.steps());
            strip.add_input_gradient(back.dy + out, filters + c, back.dx.data + in, lanes, next);
        };
        each_strip(team, *plan, back.band, back.x, offsets[team.thread], compute);
    });
    if (!dw) return;
    add_up(call->team(), parts, bands.shares(), size);
    copy_transposed(plan->taps(), plan->channels, by_rows(parts[0], pitch_of(plan)), dw,
                    plan->taps());
}
