// Max pooling, with any window. Its frames have no padding, which must never win.
#include "bands.h"

#define UNROLL_THREE _Pragma("GCC unroll 3")

namespace {

// The rows r and columns s of one window that lie inside the image.
struct Window {
    Int first_r, end_r;
    Int first_s, end_s;
    Int width;               // of the kernel, by which its cells are numbered
    Int start;               // where its cell (0, 0) would lie in the frame
    Int row_step, channels;  // in the frame

    int first_cell() const { return int(first_r * width + first_s); }

    // Calls body(the cell's place in the frame, its number).
    template <class Body>
    INLINE void each_cell(Body body) const {
        UNROLL_THREE for (Int r = first_r; r < end_r; r++) {
            UNROLL_THREE for (Int s = first_s; s < end_s; s++) {
                body(start + r * row_step + s * channels, int(r * width + s));
            }
        }
    }
};

// Calls work(window, its pixel in the band) for the rows from `begin` to `end`, which are counted
// through all of the band's images.
template <class Work>
INLINE void each_window(const Plan plan, const Band band, const Frame frame, Int begin, Int end,
                        Work work) {
    const Int row_step = frame.columns * frame.pitch;
    for (Int row = begin; row < end; row++) {
        const Int h = plan.down.start(band.top + row % band.rows);
        const Int first_r = max(-h, 0);
        const Int end_r = min(plan.down.kernel, plan.down.input - h);
        const Int row_start = frame.place(row / band.rows, h, 0);
        for (Int q = 0; q < plan.across.output; q++) {
            const Int w = plan.across.start(q);
            const Int first_s = max(-w, 0);
            const Int end_s = min(plan.across.kernel, plan.across.input - w);
            const Int start = row_start + w * frame.pitch;
            const Int pixel = row * plan.across.output + q;
            auto is_square = [&](Int side) {
                return first_r == 0 && first_s == 0 && end_r == side && end_s == side &&
                       plan.across.kernel == side;
            };
            // Given plain numbers, the compiler writes out the loops over the usual windows.
            if (is_square(2)) {
                work(Window{0, 2, 0, 2, 2, start, row_step, frame.pitch}, pixel);
            } else if (is_square(3)) {
                work(Window{0, 3, 0, 3, 3, start, row_step, frame.pitch}, pixel);
            } else {
                work(Window{first_r, end_r, first_s, end_s, plan.across.kernel, start, row_step,
                            frame.pitch},
                     pixel);
            }
        }
    }
}

void pool_rows(const Team& team, const Plan& plan, const Band& band, const Frame& frame, Int begin,
               Int end, float* y, Winner* winners) {
    const float* x = frame.data;
    const Int channels = plan.channels;
    const Int first_pixel = band.first_pixel;
    Stream next = team.lookahead().take((end - begin) * plan.across.output * plan.taps() *
                                        divide_up(channels, LANES));
    each_window(plan, band, frame, begin, end, [&](Window window, Int pixel) INLINED {
        Int first_winner = (first_pixel + pixel) * round_up(channels, LANES);
        each_vector(0, channels, [&](Int c, auto lanes) INLINED {
            Contest contest{splat(-__builtin_inff()), Ints{} + window.first_cell()};
            window.each_cell([&](Int place, int cell) INLINED {
                next.fetch();
                contest.enter(lanes.load(x + place + c), cell);
            });
            lanes.store(y + pixel * channels + c, contest.best);
            if (winners) store_winners(winners + first_winner + c, contest.winner);
        });
    });
}

// Each window's winner gets its dy.
void unpool_rows(const Plan& plan, const Back& back, Int begin, Int end, const Winner* winners,
                 bool adds) {
    const float* dy = back.dy;
    float* dx = back.dx.data;
    const Int channels = plan.channels;
    const Int first_pixel = back.band.first_pixel;
    each_window(plan, back.band, back.dx, begin, end, [&](Window window, Int pixel) INLINED {
        const Winner* won = winners + (first_pixel + pixel) * round_up(channels, LANES);
        each_vector(0, channels, [&](Int c, auto lanes) INLINED {
            Ints winner = load_winners(won + c);
            Vec delta = lanes.load(dy + pixel * channels + c);
            window.each_cell([&](Int place, int cell) INLINED {
                Vec share = winner == cell ? delta : Vec{};
                lanes.store(dx + place + c, adds ? lanes.load(dx + place + c) + share : share);
            });
        });
    });
}

}  // namespace

// `winners` may be null.
EXPORT void max_pool_forward(Call* call, const Plan* plan, const Reader* x, Winner* winners,
                             const Writer* y) {
    Forward bands(call, *plan, Layout{plan->channels}, *x, *y);
    if (call->lacks_memory()) return;

    bands.run([&](Team team, const Band& band, const Frame& frame, float* y) {
        Int row_values = plan->across.output * plan->taps() * plan->channels;
        team.split(band.images * band.rows, row_values, [&](Team one, Int begin, Int end) {
            pool_rows(one, *plan, band, frame, begin, end, y, winners);
        });
    });
}

// Windows may overlap, so threads share out whole images.
EXPORT void max_pool_backward(Call* call, const Plan* plan, const Gradients* arrays,
                              const Winner* winners) {
    const bool stores_dx = plan->down.tiles() && plan->across.tiles();
    Backward bands(call, *plan, Layout{plan->channels, 1, stores_dx}, *arrays, 0);
    if (call->lacks_memory()) return;

    bands.run([&](Team team, const Back& back) {
        const Band& band = back.band;
        team.split(
            band.images, band.pixels / band.images * plan->channels, [&](Team, Int begin, Int end) {
                unpool_rows(*plan, back, begin * band.rows, end * band.rows, winners, !stores_dx);
            });
    });
}
