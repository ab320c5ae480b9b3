#include "bands.h"

// ---- Bands and frames ----

Bands::Bands(Call* call, const Plan& plan, Layout layout)
    : plan(plan), layout(layout), team(call->team_that_looks_ahead()) {}

Band Bands::band(Int index) const {
    Band band;
    band.image = index / per_image() * plan.band_images;
    band.images = min(plan.band_images, plan.images - band.image);
    band.top = index % per_image() * plan.band_rows;
    band.rows = min(plan.band_rows, plan.down.output - band.top);
    band.first_pixel = (band.image * plan.down.output + band.top) * plan.across.output;
    band.pixels = band.images * band.rows * plan.across.output;
    return band;
}

namespace {

// Where the cells end that the `count` windows from `first` on are to answer for. Those include
// the cells that a stride steps over, as each needs a gradient too.
Int end_of(const Slide& slide, Int first, Int count, Int tile) {
    Int seen = slide.start(first + round_up(count, tile) - 1) + slide.reach();
    Int owned = first + count == slide.output ? slide.input : slide.start(first + count);
    return max(seen, owned);
}

template <Int COUNT>
void list_maps(Lookahead& lookahead, const float* const (&maps)[COUNT], Span pixels, Int channels) {
    for (const float* map : maps)
        lookahead.add(map, pixels.begin * channels, pixels.end * channels);
}

}  // namespace

Frame Bands::frame(const Band& band) const {
    Int top = plan.down.start(band.top);
    Int bottom = end_of(plan.down, band.top, band.rows, layout.tile);
    if (plan.is_padded) {
        Int left = plan.across.start(0);
        Int right = end_of(plan.across, 0, plan.across.output, layout.tile);
        return Frame{nullptr, top, bottom - top, left, right - left, layout.pitch};
    }
    top = clamp(top, 0, plan.down.input);
    bottom = clamp(bottom, top, plan.down.input);
    return Frame{nullptr, top, bottom - top, 0, plan.across.input, layout.pitch};
}

Int Bands::frame_size() const {
    Int most = 0;
    for (Int index = 0; index < per_image(); index++) {
        Frame one = frame(band(index));
        most = max(most, plan.band_images * one.rows * one.columns * one.pitch);
    }
    return most;
}

// If so, the map itself can be the frame.
bool Bands::lies_as_in_the_map(const Band& band, const Frame& frame) const {
    bool has_whole_rows = frame.columns == plan.across.input && frame.pitch == plan.channels;
    bool is_inside = frame.top >= 0 && frame.top + frame.rows <= plan.down.input;
    return has_whole_rows && is_inside && (band.images == 1 || frame.rows == plan.down.input);
}

// The number in the whole input of the first pixel of row h, in the band's image n.
Int Bands::first_pixel(const Band& band, Int n, Int h) const {
    return ((band.image + n) * plan.down.input + h) * plan.across.input;
}

Span Bands::input_pixels(const Band& band) const {
    Frame seen = frame(band);
    Int top = clamp(seen.top, 0, plan.down.input);
    Int bottom = clamp(seen.top + seen.rows, top, plan.down.input);
    return {first_pixel(band, 0, top), first_pixel(band, band.images - 1, bottom)};
}

// Gives each of the team's threads a part of the next band to fetch, if that comes before `end`.
// list(lookahead, input pixels, output pixels) names the arrays.
void Bands::look_ahead(Team team, Int next, Int end, Callback<Lookahead&, Span, Span> list) const {
    for (Int i = 0; i < team.size; i++) {
        Lookahead& lookahead = *team.lookaheads[team.thread + i];
        lookahead.start([&] {
            if (next == end) return;
            Band one = band(next);
            Span outputs{one.first_pixel, one.first_pixel + one.pixels};
            list(lookahead, input_pixels(one).part(i, team.size), outputs.part(i, team.size));
        });
    }
}

Frame Bands::read_frame(Team team, const Reader& x, const Band& band, float* room) const {
    Frame to = frame(band);
    const Int rows = band.images * to.rows;
    to.data = room;
    if (lies_as_in_the_map(band, to)) {
        Run all{room, to.pitch, first_pixel(band, 0, to.top), rows * to.columns};
        if (x.is_plain()) {
            to.data = const_cast<float*>(x.values) + all.first * plan.channels;
            return to;
        }
        team.split(all.count, to.pitch, [&](Team one, Int begin, Int end) {
            read(one, x, plan.channels, all.part(begin, end));
        });
        return to;
    }
    team.split(rows, to.columns * to.pitch, [&](Team one, Int begin, Int end) {
        for (Int row = begin; row < end; row++) {
            Int h = to.top + row % to.rows;
            float* start = room + row * to.columns * to.pitch;
            if (h < 0 || h >= plan.down.input) {
                clear(start, to.columns * to.pitch);
                continue;
            }
            Run inside{start - to.left * to.pitch, to.pitch, first_pixel(band, row / to.rows, h),
                       plan.across.input};
            clear(start, -to.left * to.pitch);
            read(one, x, plan.channels, inside);
            clear(inside.data + inside.count * to.pitch,
                  (to.columns + to.left - inside.count) * to.pitch);
        }
    });
    return to;
}

// ---- The pass forward ----

Forward::Forward(Call* call, const Plan& plan, Layout layout, const Reader& x, const Writer& y)
    : Bands(call, plan, layout),
      x(x),
      y(y),
      frames(call->take_each<float>(workers(), frame_size())),
      rooms(call->take_each<float>(workers(), has_own_room() ? most_pixels() * plan.filters : 0)),
      sums(call, y.sums ? team.most_shares() : 0, plan.filters) {}

// Otherwise the band is computed where it belongs. But a load must wait for a store just before it
// that it partly overlaps, as it would there at each pixel that ends within a vector.
bool Forward::has_own_room() const {
    return y.pools || (plan.filters % LANES != 0 && !y.formula.is_empty());
}

void Forward::run(Callback<Team, const Band&, const Frame&, float*> compute) const {
    auto run_bands = [&](Team team, Int begin, Int end) {
        for (Int index = begin; index < end; index++) {
            Band one = band(index);
            float* values =
                has_own_room() ? rooms[team.thread] : y.values + one.first_pixel * plan.filters;
            look_ahead(team, index + 1, end, [&](Lookahead& next, Span in, Span out) {
                list_maps(next, {x.values, x.formula.other}, in, plan.channels);
                if (!y.pools) list_maps(next, {y.values, y.formula.other}, out, plan.filters);
            });
            compute(team, one, read_frame(team, x, one, frames[team.thread]), values);
            write_band(team, one, values);
        }
    };
    sums.start();
    if (plan.together) {
        run_bands(team, 0, count());
    } else {
        team.split(count(), LEAST_VALUES, run_bands);
    }
    sums.finish(y.sums);
}

void Forward::write_band(Team team, const Band& band, float* values) const {
    const Run all{values, plan.filters, band.first_pixel, band.pixels};
    if (!y.pools) {
        if (y.formula.is_empty() && !y.sums) return;  // they are where they belong already
        team.split(all.count, plan.filters, [&](Team one, Int begin, Int end) {
            write(one, y, sums, plan.filters, all.part(begin, end));
        });
        return;
    }
    const Int width = plan.across.output;
    const Int pairs = band.rows / 2;  // a band starts at an even row
    team.split(band.images * pairs, 2 * width * plan.filters, [&](Team one, Int begin, Int end) {
        for (Int pair = begin; pair < end; pair++) {
            Int n = pair / pairs;
            Int first = (n * band.rows + pair % pairs * 2) * width;
            Int pooled_row =
                (band.image + n) * (plan.down.output / 2) + band.top / 2 + pair % pairs;
            write_pooled(one, y, sums, plan.filters, pooled_row,
                         all.part(first, first + 2 * width));
        }
    });
}

// ---- The pass back ----
//
// It is the pass forward with every arrow turned round: each window adds its gradient to the cells
// that it saw. The frames of two bands overlap, so a thread goes down an image band by band, and
// carries the unfinished rows of dx on to the next.

namespace {

Int shares_for(const Plan& plan, Team team, Int bands, Int weights) {
    if (plan.together) return 1;
    Int pixels = plan.images * plan.down.output * plan.across.output;
    Int values = pixels * (plan.channels + plan.filters);
    Int affordable = values / (16 * weights + 1) / team.size * team.size;
    return min(bands, clamp(affordable, team.size, team.most_shares()));
}

}  // namespace

Backward::Backward(Call* call, const Plan& plan, Layout layout, const Gradients& arrays,
                   Int weights)
    : Bands(call, plan, layout),
      arrays(arrays),
      share_count(shares_for(plan, team, count(), weights)),
      x_frames(call->take_each<float>(workers(), arrays.x.values ? frame_size() : 0)),
      dx_frames(call->take_each<float>(workers(), arrays.dx.values ? frame_size() : 0)),
      dy_bands(call->take_each<float>(workers(),
                                      arrays.dy.is_plain() ? 0 : most_pixels() * plan.filters)),
      dx_sums(call, arrays.dx.sums ? team.most_shares() : 0, plan.channels),
      dy_sums(call, arrays.dy_sums ? team.most_shares() : 0, plan.filters) {}

void Backward::run(Callback<Team, const Back&> compute) const {
    dx_sums.start();
    dy_sums.start();
    if (plan.together) {
        run_bands(team, 0, count(), compute);
    } else {
        team.split_into(share_count, count(),
                        [&](Team one, Int begin, Int end) { run_bands(one, begin, end, compute); });
    }
    dx_sums.finish(arrays.dx.sums);
    dy_sums.finish(arrays.dy_sums);
}

// A share that begins within an image first repeats the bands above that reach into its own, but
// only for what they add to dx.
void Backward::run_bands(Team team, Int begin, Int end, Callback<Team, const Back&> compute) const {
    Int index = begin;
    while (arrays.dx.values && band(index).top > 0) {
        Frame above = frame(band(index - 1));
        if (above.top + above.rows <= frame(band(begin)).top) break;
        index--;
    }
    Frame dx = {};
    for (; index < end; index++) {
        Band one = band(index);
        bool is_own = index >= begin;
        look_ahead(team, index + 1, end, [&](Lookahead& next, Span in, Span out) {
            const Writer& to = arrays.dx;
            if (!arrays.dy.winners)
                list_maps(next, {arrays.dy.values, arrays.dy.formula.other}, out, plan.filters);
            list_maps(next, {arrays.x.values, arrays.x.formula.other, to.kept, to.z}, in,
                      plan.channels);
            list_maps(next, {to.values, to.formula.other, to.forward.other}, in, plan.channels);
        });
        const float* dy = read_dy(team, one);
        Frame x = frame(one);
        if (is_own && arrays.x.values) x = read_frame(team, arrays.x, one, x_frames[team.thread]);
        dx = arrays.dx.values ? start_dx(team, one, dx) : frame(one);
        compute(team, Back{one, dy, x, dx, index == begin});
        if (is_own && arrays.dx.values) write_dx(team, one, dx);
        if (is_own && arrays.dy_sums) {
            Run all{const_cast<float*>(dy), plan.filters, 0, one.pixels};
            team.split(all.count, plan.filters, [&](Team one, Int begin, Int end) {
                dy_sums.add(one, all.part(begin, end), dy, nullptr);
            });
        }
    }
}

const float* Backward::read_dy(Team team, const Band& band) const {
    const Reader& dy = arrays.dy;
    if (dy.is_plain()) return dy.values + band.first_pixel * plan.filters;
    const Run all{dy_bands[team.thread], plan.filters, band.first_pixel, band.pixels};
    if (!dy.winners) {
        team.split(all.count, plan.filters, [&](Team one, Int begin, Int end) {
            read(one, dy, plan.filters, all.part(begin, end));
        });
        return all.data;
    }
    const Int width = plan.across.output;
    const Int pooled_rows = plan.down.output / 2;
    team.split(band.images * band.rows, width * plan.filters, [&](Team one, Int begin, Int end) {
        for (Int row = begin; row < end; row++) {
            Int p = band.top + row % band.rows;
            Run to = all.part(row * width, (row + 1) * width);
            if (p / 2 < pooled_rows) {
                Int pooled_row = (band.image + row / band.rows) * pooled_rows + p / 2;
                read_unpooled(dy, plan.filters, pooled_row, p, to);
            } else {
                clear(to.data, width * plan.filters);  // it lay in no window
            }
        }
    });
    return all.data;
}

// A frame of zeros, but for the rows that it shares with the frame before it.
Frame Backward::start_dx(Team team, const Band& band, const Frame& before) const {
    Frame dx = frame(band);
    dx.data = dx_frames[team.thread];
    if (layout.stores_dx) {
        if (lies_as_in_the_map(band, dx)) {
            dx.data = arrays.dx.values + first_pixel(band, 0, dx.top) * plan.channels;
        }
        return dx;
    }
    const Int row_size = dx.columns * dx.pitch;
    Int carried =
        band.top > 0 && before.data ? clamp(before.top + before.rows - dx.top, 0, dx.rows) : 0;
    if (carried) copy(before.data + (dx.top - before.top) * row_size, dx.data, carried * row_size);
    team.split(band.images * dx.rows - carried, row_size, [&](Team, Int begin, Int end) {
        clear(dx.data + (carried + begin) * row_size, (end - begin) * row_size);
    });
    return dx;
}

// Writes the rows that no later band will add to.
void Backward::write_dx(Team team, const Band& band, const Frame& dx) const {
    const Int height = plan.down.input;
    const Int width = plan.across.input;
    const bool is_last = band.top + band.rows == plan.down.output;
    const Int top = clamp(dx.top, 0, height);
    const Int rows =
        clamp(is_last ? height : plan.down.start(band.top + band.rows), top, height) - top;
    if (rows == 0) return;
    if (lies_as_in_the_map(band, dx)) {
        Run all{dx.data, dx.pitch, first_pixel(band, 0, top), band.images * rows * width};
        team.split(all.count, dx.pitch, [&](Team one, Int begin, Int end) {
            write(one, arrays.dx, dx_sums, plan.channels, all.part(begin, end));
        });
        return;
    }
    team.split(band.images * rows, width * dx.pitch, [&](Team one, Int begin, Int end) {
        for (Int row = begin; row < end; row++) {
            Int n = row / rows;
            Int h = top + row % rows;
            Run from{dx.data + dx.place(n, h, 0), dx.pitch, first_pixel(band, n, h), width};
            write(one, arrays.dx, dx_sums, plan.channels, from);
        }
    });
}
