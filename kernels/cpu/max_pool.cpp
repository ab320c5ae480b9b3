// Max pooling, with any window. Its frames have no padding, which must never win.
#include "bands.h"

namespace {

// The rows r and columns s of one window that lie inside the image.
struct Window {
    Int first_r, end_r, first_s, end_s;
    Int start;  // where its cell (0, 0) would lie in the frame
    Int pixel;  // its number in the band
};

// Calls work(window) for the band's rows from `begin` to `end`, counted through all its images.
template <class Work>
INLINE void each_window(const Plan& plan, const Band& band, const Frame& frame, Int begin, Int end, Work work) {
    for (Int row = begin; row < end; row++) {
        Int n = row / band.rows;
        Int h = plan.down.start(band.top + row % band.rows);
        for (Int q = 0; q < plan.across.output; q++) {
            Int w = plan.across.start(q);
            work(Window{max(-h, 0), min(plan.down.kernel, plan.down.input - h), max(-w, 0),
                        min(plan.across.kernel, plan.across.input - w), frame.place(n, h, w),
                        row * plan.across.output + q});
        }
    }
}

}  // namespace

// `winners` may be null.
EXPORT void max_pool_forward(Call* call, const Plan* plan, const Reader* x, Winner* winners, const Writer* y) {
    Forward bands(call, *plan, Layout{plan->channels}, *x, *y);
    if (call->lacks_memory()) return;

    bands.run([&](Team team, const Band& band, const Frame& frame, float* y) {
        Int row_values = plan->across.output * plan->taps() * plan->channels;
        team.split(band.images * band.rows, row_values, [&, winners, y](Team, Int begin, Int end) {
            const Int channels = plan->channels;
            const Int width = plan->across.kernel;
            const Int row = frame.columns * channels;
            const float* x = frame.data;
            each_window(*plan, band, frame, begin, end, [&](Window at) INLINED {
                Int first_winner = (band.first_pixel + at.pixel) * round_up(channels, LANES);
                each_vector(0, channels, [&](Int c, auto lanes) INLINED {
                    Contest contest{splat(-__builtin_inff()), Ints{} + int(at.first_r * width + at.first_s)};
                    for (Int r = at.first_r; r < at.end_r; r++) {
                        for (Int s = at.first_s; s < at.end_s; s++) {
                            contest.enter(lanes.load(x + (at.start + r * row + s * channels + c)), r * width + s);
                        }
                    }
                    lanes.store(y + at.pixel * channels + c, contest.best);
                    if (winners) store_winners(winners + first_winner + c, contest.winner);
                });
            });
        });
    });
}

// Each window's winner gets its dy. Windows may overlap, so threads share out whole images.
EXPORT void max_pool_backward(Call* call, const Plan* plan, const Gradients* arrays, const Winner* winners) {
    const bool stores_dx = plan->down.tiles() && plan->across.tiles();
    Backward bands(call, *plan, Layout{plan->channels, 1, stores_dx}, *arrays, 0);
    if (call->lacks_memory()) return;

    bands.run([&](Team team, const Back& back) {
        const Band& band = back.band;
        team.split(band.images, band.pixels / band.images * plan->channels, [&, stores_dx](Team, Int begin, Int end) {
            const Int channels = plan->channels;
            const Int width = plan->across.kernel;
            const Int row = back.dx.columns * channels;
            float* dx = back.dx.data;
            each_window(*plan, band, back.dx, begin * band.rows, end * band.rows, [&](Window at) INLINED {
                const Winner* won = winners + (band.first_pixel + at.pixel) * round_up(channels, LANES);
                const float* dy = back.dy + at.pixel * channels;
                each_vector(0, channels, [&](Int c, auto lanes) INLINED {
                    Ints winner = load_winners(won + c);
                    Vec delta = lanes.load(dy + c);
                    for (Int r = at.first_r; r < at.end_r; r++) {
                        for (Int s = at.first_s; s < at.end_s; s++) {
                            float* to = dx + (at.start + r * row + s * channels + c);
                            Vec share = winner == int(r * width + s) ? delta : Vec{};
                            lanes.store(to, stores_dx ? share : lanes.load(to) + share);
                        }
                    }
                });
            });
        });
    });
}
