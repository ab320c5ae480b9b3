// Any convolution as a matrix product, and a dense layer as the convolution of a 1×1 map.
//
// With a row of X for each window, y = X Wᵀ, ∂L/∂W = dyᵀ X and ∂L/∂X = dy W. The plain op builds X
// by copying (im2col). Here X is only two tables: where each window starts in the frame, and how
// far each of a window's values lies from its start.
#include "bands.h"
#include "matmul.h"

namespace {

// Where the window of each of a band's pixels starts in its padded frame.
void list_windows(const Plan& plan, const Band& band, const Frame& frame, Int* places) {
    for (Int n = 0; n < band.images; n++) {
        for (Int p = band.top; p < band.top + band.rows; p++) {
            Int first = frame.place(n, plan.down.start(p), plan.across.start(0));
            for (Int q = 0; q < plan.across.output; q++) {
                *places++ = first + q * plan.across.stride * frame.pitch;
            }
        }
    }
}

// In a padded frame all taps (the cells of the kernel) make one product. Without padding each tap
// makes its own, over just the windows in which it falls inside the image. That saves much on a
// tiny map, or with a wide dilation.
class Windows {
public:
    const Int channels, filters;  // of one group
    const Int taps;               // of one product
    const Int depth;

    explicit Windows(const Plan& plan)
        : channels(plan.channels / plan.groups),
          filters(plan.filters / plan.groups),
          taps(plan.is_padded ? plan.taps() : 1),
          depth(taps * channels),
          plan(plan) {}

    Windows(Call* call, const Plan& plan, const Bands& bands) : Windows(plan) {
        starts = call->take_each<Int>(bands.workers(), bands.most_pixels());
        outputs = call->take_each<Int>(bands.workers(), bands.most_pixels());
        offsets = call->take_each<Int>(bands.workers(), depth);
    }

    struct Tables {
        Int count;     // of the windows
        Axis starts;   // in the frame
        Axis outputs;  // in the band
        Axis offsets;  // of the values within a window
    };

    // For the product that begins with that tap.
    Tables list(Team team, const Band& band, const Frame& frame, Int tap) const {
        Int* start = starts[team.thread];
        if (!plan.is_padded) return list_inside(band, frame, tap, start, outputs[team.thread]);
        if (taps == 1 && plan.down.tiles() && plan.across.tiles()) {
            return {band.pixels, every(frame.pitch), every(plan.filters), every(1)};
        }
        list_windows(plan, band, frame, start);
        Int* offset = offsets[team.thread];
        for (Int t = 0; t < taps; t++) {
            Int first = tap_place(plan, frame, t);
            for (Int c = 0; c < channels; c++) offset[t * channels + c] = first + c;
        }
        return {band.pixels, listed(start), every(plan.filters), listed(offset)};
    }

    // Where a group's weights for that tap begin, and how far apart the filters are.
    Int weight_place(Int group, Int tap) const {
        return (group * filters * plan.taps() + tap) * channels;
    }
    Int filter_size() const { return plan.taps() * channels; }

    // Where they begin after `direct_filters`.
    Int packed_place(Int group, Int tap) const {
        return (group * plan.taps() + tap) * packed_size(channels, filters);
    }

private:
    Tables list_inside(const Band& band, const Frame& frame, Int tap, Int* start,
                       Int* output) const {
        Int down = tap / plan.across.kernel * plan.down.dilation;
        Int across = tap % plan.across.kernel * plan.across.dilation;
        Int count = 0;
        for (Int row = 0; row < band.images * band.rows; row++) {
            Int n = row / band.rows;
            Int h = plan.down.start(band.top + row % band.rows) + down;
            if (h < 0 || h >= plan.down.input) continue;
            for (Int q = 0; q < plan.across.output; q++) {
                Int w = plan.across.start(q) + across;
                if (w < 0 || w >= plan.across.input) continue;
                start[count] = frame.place(n, h, w);
                output[count] = (row * plan.across.output + q) * plan.filters;
                count++;
            }
        }
        return {count, listed(start), listed(output), every(1)};
    }

    const Plan& plan;
    Arrays<Int> starts = {}, outputs = {}, offsets = {};
};

using Tables = Windows::Tables;

// ∂L/∂X = dy W. Windows overlap, so each tap adds its columns to the frame in a turn of its own.
void input_gradient(Team team, const Plan& plan, const Windows& windows, const Tables& tables,
                    const Back& back, const float* w, Int first_tap, bool add) {
    Sizes sizes{tables.count, windows.filters, windows.channels};
    for (Int group = 0; group < plan.groups; group++) {
        Matrix dy{back.dy + group * windows.filters, tables.outputs, every(1)};
        for (Int tap = 0; tap < windows.taps; tap++) {
            Matrix weights =
                by_rows(w + windows.weight_place(group, first_tap + tap), windows.filter_size());
            float* dx =
                back.dx.data + tables.offsets[tap * windows.channels] + group * windows.channels;
            multiply(team, sizes, dy, weights, Result{dx, tables.starts, add});
        }
    }
}

// ∂L/∂W = dyᵀ X, whose vectors run along the channels.
void weight_gradient(Team team, const Plan& plan, const Windows& windows, const Tables& tables,
                     const Back& back, float* dw, Int first_tap) {
    Sizes sizes{windows.filters, tables.count, windows.channels};
    for (Int group = 0; group < plan.groups; group++) {
        Matrix dy{back.dy + group * windows.filters, tables.outputs, every(1)};
        for (Int tap = 0; tap < windows.taps; tap++) {
            const float* x =
                back.x.data + tables.offsets[tap * windows.channels] + group * windows.channels;
            float* to = dw + windows.weight_place(group, first_tap + tap);
            multiply(team, sizes, dy.transposed(), Matrix{x, tables.starts, every(1)},
                     Result{to, every(windows.filter_size()), !back.is_first});
        }
    }
}

// Its transpose Xᵀ dy, whose vectors run along the filters. A photo has only three channels.
void transposed_weight_gradient(Team team, const Plan& plan, const Windows& windows,
                                const Tables& tables, const Back& back, float* dw, Int first_tap) {
    Sizes sizes{windows.depth, tables.count, windows.filters};
    for (Int group = 0; group < plan.groups; group++) {
        Matrix x{back.x.data + group * windows.channels, tables.starts, tables.offsets};
        Matrix dy{back.dy + group * windows.filters, tables.outputs, every(1)};
        float* to = dw + first_tap * windows.channels * plan.filters + group * windows.filters;
        multiply(team, sizes, x.transposed(), dy, Result{to, every(plan.filters), !back.is_first});
    }
}

// Which of those two wastes less of its last vectors. Weights so large that all threads share them
// are slow to transpose, so there the gain must be large.
bool filters_fill_more_lanes(const Plan& plan, const Windows& windows) {
    Int along_channels = round_up(windows.channels, PANEL / 2) * windows.filters;
    Int along_filters = round_up(windows.filters, PANEL / 2) * windows.channels;
    return (plan.together ? 2 : 1) * along_filters <= along_channels;
}

}  // namespace

EXPORT Int direct_filters_size(const Plan* plan) {
    return Windows(*plan).packed_place(plan->groups, 0);
}

// Packs Wᵀ for each group and product.
EXPORT void direct_filters(Call* call, const Plan* plan, const float* w, float* filters) {
    Windows windows(*plan);
    for (Int group = 0; group < plan->groups; group++) {
        for (Int tap = 0; tap < plan->taps(); tap += windows.taps) {
            Matrix weights = by_rows(w + windows.weight_place(group, tap), windows.filter_size());
            pack(call->team(), windows.depth, windows.filters, weights.transposed(),
                 filters + windows.packed_place(group, tap));
        }
    }
}

// `filters` are from `direct_filters`, or null. Weights that are read only once are not packed.
EXPORT void direct_forward(Call* call, const Plan* plan, const Reader* x, const float* w,
                           const float* filters, const Writer* y) {
    Forward bands(call, *plan, Layout{plan->channels}, *x, *y);
    Windows windows(call, *plan, bands);
    const bool shares_panels = windows.filters < call->threads * PANEL;
    const bool packs = !filters && (bands.count() > 1 || shares_panels);
    float* room = call->take<float>(packs ? direct_filters_size(plan) : 0);
    if (call->lacks_memory()) return;

    if (packs) {
        direct_filters(call, plan, w, room);
        filters = room;
    }
    bands.run([&](Team team, const Band& band, const Frame& frame, float* y) {
        bool add = !plan->is_padded;
        if (add) {
            team.split(band.pixels, plan->filters, [&](Team, Int begin, Int end) {
                clear(y + begin * plan->filters, (end - begin) * plan->filters);
            });
        }
        for (Int tap = 0; tap < plan->taps(); tap += windows.taps) {
            Tables tables = windows.list(team, band, frame, tap);
            Sizes sizes{tables.count, windows.depth, windows.filters};
            for (Int group = 0; group < plan->groups; group++) {
                Matrix x{frame.data + group * windows.channels, tables.starts, tables.offsets};
                Matrix weights =
                    by_rows(w + windows.weight_place(group, tap), windows.filter_size());
                weights = filters ? packed(filters + windows.packed_place(group, tap))
                                  : weights.transposed();
                multiply(team, sizes, x, weights,
                         Result{y + group * windows.filters, tables.outputs, add});
            }
        }
    });
}

EXPORT void direct_backward(Call* call, const Plan* plan, const Gradients* arrays, const float* w,
                            float* dw) {
    const Int weights = plan->filters * plan->taps() * (plan->channels / plan->groups);
    const bool stores_dx = plan->down.tiles() && plan->across.tiles();
    Backward bands(call, *plan, Layout{plan->channels, 1, stores_dx}, *arrays, weights);
    Windows windows(call, *plan, bands);
    const bool transposes = filters_fill_more_lanes(*plan, windows);
    // With one share, and nothing to transpose, the products can write to dw itself.
    const bool in_place = bands.shares() == 1 && !transposes;
    Arrays<float> parts = in_place ? Arrays<float>{uintptr_t(dw), 0}
                                   : call->take_each<float>(bands.shares(), dw ? weights : 0);
    if (call->lacks_memory()) return;

    bands.run([&](Team team, const Back& back) {
        for (Int tap = 0; tap < plan->taps(); tap += windows.taps) {
            Tables tables = windows.list(team, back.band, back.x, tap);
            if (back.x.data) {
                auto gradient = transposes ? transposed_weight_gradient : weight_gradient;
                gradient(team, *plan, windows, tables, back, parts[team.share], tap);
            }
            if (back.dx.data)
                input_gradient(team, *plan, windows, tables, back, w, tap, !stores_dx);
        }
    });
    if (!dw || in_place) return;
    add_up(call->team(), parts, bands.shares(), weights);
    const Int size = windows.filter_size();
    call->team().split(
        divide_up(plan->filters, LANES), LANES * size, [&](Team, Int begin, Int end) {
            Int first = begin * LANES;
            Int count = min(end * LANES, plan->filters) - first;
            if (transposes) {
                copy_transposed(size, count, by_rows(parts[0] + first, plan->filters),
                                dw + first * size, size);
            } else {
                copy(parts[0] + first * size, dw + first * size, count * size);
            }
        });
}
