// A depthwise convolution: each channel has one filter of its own. There is no sum over channels
// and so no matrix product. The lanes of a vector are neighbouring channels.
#include "bands.h"
#include "matmul.h"

namespace {

constexpr Int STRIP = 7;  // pixels whose sums are in registers together. It divides 7, 14, … 224.
constexpr Int TAPS = 9;   // and taps, for the weights' gradient

// Where each window of a band starts in the frame, and how far from there each tap lies.
struct Tables {
    const Int *starts, *offsets;
    Int pixels, taps;
    Int channels, pitch;  // the frames and the filters have whole vectors, and the band does not
};

class Lists {
public:
    Lists(Call* call, const Plan& plan, const Bands& bands)
        : plan(plan), starts(call->take_each<Int>(bands.workers(), bands.most_pixels())),
          offsets(call->take_each<Int>(bands.workers(), plan.taps())) {}

    Tables list(Team team, const Band& band, const Frame& frame) const {
        list_windows(plan, band, frame, starts[team.thread]);
        for (Int tap = 0; tap < plan.taps(); tap++) offsets[team.thread][tap] = tap_place(plan, frame, tap);
        return {starts[team.thread], offsets[team.thread], band.pixels, plan.taps(), plan.channels, frame.pitch};
    }

private:
    const Plan& plan;
    const Arrays<Int> starts, offsets;
};

// y[pixel] = Σ filters[tap] · x[pixel's window, tap], for PIXELS pixels from `first` on.
template <Int PIXELS>
void forward_strip(Team team, const Tables t, Int first, const float* x, const float* filters, float* y) {
    const float* windows[PIXELS];
    UNROLL for (Int i = 0; i < PIXELS; i++) windows[i] = x + t.starts[first + i];
    each_vector(0, t.channels, [&](Int c, auto lanes) INLINED {
        Vec sums[PIXELS] = {};
        Stream next = team.lookahead().take(2 * t.taps);
        for (Int tap = 0; tap < t.taps; tap++) {
            next.fetch();
            next.fetch();
            Vec weight = load(filters + tap * t.pitch + c);
            Int offset = t.offsets[tap] + c;
            UNROLL for (Int i = 0; i < PIXELS; i++) sums[i] += weight * lanes.load(windows[i] + offset);
        }
        UNROLL for (Int i = 0; i < PIXELS; i++) lanes.store(y + (first + i) * t.channels + c, sums[i]);
    });
}

// dx[pixel's window, tap] += filters[tap] · dy[pixel], in the channels from `begin` to `end`.
template <Int PIXELS>
void backward_strip(Team team, const Tables t, Int first, Int begin, Int end, const float* dy, const float* filters,
                    float* dx) {
    float* windows[PIXELS];
    UNROLL for (Int i = 0; i < PIXELS; i++) windows[i] = dx + t.starts[first + i];
    each_vector(begin, end, [&](Int c, auto lanes) INLINED {
        Vec deltas[PIXELS];
        UNROLL for (Int i = 0; i < PIXELS; i++) deltas[i] = lanes.load(dy + (first + i) * t.channels + c);
        Stream next = team.lookahead().take(t.taps);
        for (Int tap = 0; tap < t.taps; tap++) {
            next.fetch();
            Vec weight = load(filters + tap * t.pitch + c);
            Int offset = t.offsets[tap] + c;
            UNROLL for (Int i = 0; i < PIXELS; i++) {
                store(windows[i] + offset, load(windows[i] + offset) + weight * deltas[i]);
            }
        }
    });
}

// dw[tap] += Σ dy[pixel] · x[pixel's window, tap] over the pixels from `first` to `last`.
// Past the last tap it repeats that one, and stores nothing.
void add_weight_gradient(Team team, const Tables t, Int first, Int last, Int begin, Int end, const float* dy,
                         const float* x, float* dw) {
    each_vector(begin, end, [&](Int c, auto lanes) INLINED {
        for (Int tap = 0; tap < t.taps; tap += TAPS) {
            const float* cells[TAPS];
            UNROLL for (Int i = 0; i < TAPS; i++) cells[i] = x + t.offsets[min(tap + i, t.taps - 1)] + c;
            Vec sums[TAPS] = {};
            Stream next = team.lookahead().take(last - first);
            for (Int pixel = first; pixel < last; pixel++) {
                next.fetch();
                Vec delta = lanes.load(dy + pixel * t.channels + c);
                UNROLL for (Int i = 0; i < TAPS; i++) sums[i] += delta * lanes.load(cells[i] + t.starts[pixel]);
            }
            UNROLL for (Int i = 0; i < TAPS; i++) {
                float* to = dw + min(tap + i, t.taps - 1) * t.pitch + c;
                if (tap + i < t.taps) store(to, load(to) + sums[i]);
            }
        }
    });
}

// Both gradients, in the channels from `begin` to `end`.
void backward_channels(Team team, const Tables& t, const Back& back, Int begin, Int end, const float* filters, float* dw) {
    for (Int first = 0; first < t.pixels; first += 4 * STRIP) {
        Int last = min(first + 4 * STRIP, t.pixels);
        if (back.x.data) add_weight_gradient(team, t, first, last, begin, end, back.dy, back.x.data, dw);
        if (!back.dx.data) continue;
        Int pixel = first;
        for (; pixel + STRIP <= last; pixel += STRIP) {
            backward_strip<STRIP>(team, t, pixel, begin, end, back.dy, filters, back.dx.data);
        }
        for (; pixel < last; pixel++) backward_strip<1>(team, t, pixel, begin, end, back.dy, filters, back.dx.data);
    }
}

}  // namespace

EXPORT Int depthwise_filters_size(const Plan* plan) { return plan->taps() * round_up(plan->channels, LANES); }

// The weights with a row for each tap.
EXPORT void depthwise_filters(Call*, const Plan* plan, const float* w, float* filters) {
    clear(filters, depthwise_filters_size(plan));
    copy_transposed(plan->channels, plan->taps(), by_rows(w, plan->taps()), filters, round_up(plan->channels, LANES));
}

EXPORT void depthwise_forward(Call* call, const Plan* plan, const Reader* x, const float*,
                              const float* filters, const Writer* y) {
    Forward bands(call, *plan, Layout{round_up(plan->channels, LANES)}, *x, *y);
    Lists lists(call, *plan, bands);
    if (call->lacks_memory()) return;

    bands.run([&](Team team, const Band& band, const Frame& frame, float* y) {
        const Tables t = lists.list(team, band, frame);
        team.split(t.pixels / STRIP, STRIP * t.channels, [&](Team team, Int begin, Int end) {
            for (Int i = begin; i < end; i++) forward_strip<STRIP>(team, t, i * STRIP, frame.data, filters, y);
        });
        team.split(t.pixels % STRIP, t.channels, [&](Team team, Int begin, Int end) {
            for (Int i = begin; i < end; i++) forward_strip<1>(team, t, t.pixels - 1 - i, frame.data, filters, y);
        });
    });
}

EXPORT void depthwise_backward(Call* call, const Plan* plan, const Gradients* arrays, const float* w,
                               float* dw) {
    const Int pitch = round_up(plan->channels, LANES);
    const Int size = depthwise_filters_size(plan);
    Backward bands(call, *plan, Layout{pitch}, *arrays, size);
    Lists lists(call, *plan, bands);
    float* filters = call->take<float>(size);
    Arrays<float> parts = call->take_each<float>(bands.shares(), size);
    if (call->lacks_memory()) return;

    depthwise_filters(call, plan, w, filters);
    bands.run([&](Team team, const Back& back) {
        const Tables t = lists.list(team, back.band, back.x);
        float* part = parts[team.share];
        if (back.is_first) clear(part, size);
        // Windows overlap, so threads share out the channels.
        team.split(pitch / LANES, LANES * t.pixels * t.taps, [&](Team team, Int begin, Int end) {
            backward_channels(team, t, back, begin * LANES, min(end * LANES, t.channels), filters, part);
        });
    });
    if (!dw) return;
    add_up(call->team(), parts, bands.shares(), size);
    copy_transposed(plan->taps(), plan->channels, by_rows(parts[0], pitch), dw, plan->taps());
}
