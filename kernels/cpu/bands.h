// The frame of every kernel that slides a window: the convolutions and the max pool.
//
// The output is cut into bands that are small enough for the cache: a few whole images, or some
// rows of one. For each band, what its windows see is read into a frame, the kernel's own
// arithmetic turns that into the band, and the band is written (pointwise.h).
//
// band    consecutive pixels of the output
// frame   the pixels of the input that a band's windows see
// share   the bands, or the part of one, that a thread takes at a time (threads.h)
// team    the threads that work on a band: one, or all of them `together`
#pragma once

#include "pointwise.h"

// One axis of `Geometry` (backends/geometry.py).
struct Slide {
    Int input, kernel, stride, padding, output, dilation;

    Int start(Int p) const { return p * stride - padding; }  // of window p
    Int reach() const { return (kernel - 1) * dilation + 1; }

    // Whether every cell of the input lies in exactly one window.
    bool tiles() const {
        return padding == 0 && kernel == stride && dilation == 1 && output * stride == input;
    }
};

// What is to be computed, and how it is cut up. backends/cpu/plans.py chooses the cuts.
struct Plan {
    Slide down, across;
    Int images, channels, filters, groups;

    Int band_images, band_rows;  // with several images, a band has all their rows
    // Small weights fit in each core's cache, so each thread can take bands of its own. Large ones
    // are better shared out: all threads then work on the same band, each with some of the weights.
    Int together;
    Int is_padded;  // whether a frame holds the zeros around the image

    Int taps() const { return down.kernel * across.kernel; }
};

// The rows from `top` on of the outputs of some images. Its pixels are consecutive in the map.
struct Band {
    Int image, images;
    Int top, rows;
    Int first_pixel, pixels;
};

// The part of the input that a band sees, or of its gradient. Its top and left may lie outside.
struct Frame {
    float* data;  // null if there is no need for it
    Int top, rows;
    Int left, columns;
    Int pitch;  // from one pixel to the next

    // Where the input's cell (h, w) lies, in the band's image number n.
    Int place(Int n, Int h, Int w) const {
        return ((n * rows + h - top) * columns + w - left) * pitch;
    }
};

// Consecutive pixels of a map.
struct Span {
    Int begin, end;

    Span part(Int i, Int parts) const {
        return {begin + (end - begin) * i / parts, begin + (end - begin) * (i + 1) / parts};
    }
};

// What a kernel needs of its frames.
struct Layout {
    Int pitch;
    Int tile = 1;  // it computes squares of so many outputs, which may hang over the edge
    // Whether the pass back stores each cell of dx once. Otherwise it adds to a frame of zeros.
    bool stores_dx = false;
};

// One band of the pass back. The kernel adds to dx, and to its share's gradient of the weights.
struct Back {
    Band band;
    const float* dy;
    Frame x;  // without data if the weights' gradient is not wanted
    Frame dx;
    bool is_first;  // of its share, whose gradient of the weights holds nothing yet
};

// A function of a kernel's, with the variables that it uses. bands.cpp need not know its type.
template <class... Arguments>
class Callback {
    void (*run)(const void*, Arguments...);
    const void* function;

public:
    template <class F>
    Callback(const F& f)
        : run([](const void* f, Arguments... given) { (*static_cast<const F*>(f))(given...); }),
          function(&f) {}
    void operator()(Arguments... given) const { run(function, given...); }
};

class Bands {
public:
    Int count() const { return divide_up(plan.images, plan.band_images) * per_image(); }
    Int most_pixels() const { return plan.band_images * plan.band_rows * plan.across.output; }
    Int workers() const { return plan.together ? 1 : team.size; }  // each needs scratch memory

protected:
    Bands(Call* call, const Plan& plan, Layout layout);

    Int per_image() const { return divide_up(plan.down.output, plan.band_rows); }
    Int frame_size() const;
    Band band(Int index) const;
    Frame frame(const Band& band) const;
    bool lies_as_in_the_map(const Band& band, const Frame& frame) const;
    Int first_pixel(const Band& band, Int n, Int h) const;
    Span input_pixels(const Band& band) const;
    void look_ahead(Team team, Int next, Int end, Callback<Lookahead&, Span, Span> list) const;
    Frame read_frame(Team team, const Reader& x, const Band& band, float* room) const;

    const Plan plan;
    const Layout layout;
    const Team team;
};

class Forward : public Bands {
public:
    Forward(Call* call, const Plan& plan, Layout layout, const Reader& x, const Writer& y);

    // compute(team, band, x, y) fills y, which has the band's pixels side by side.
    void run(Callback<Team, const Band&, const Frame&, float*> compute) const;

private:
    bool has_own_room() const;
    void write_band(Team team, const Band& band, float* values) const;

    const Reader& x;
    const Writer& y;
    const Arrays<float> frames, rooms;
    const Sums sums;
};

// The arrays of a pass back. `x` and `dx` have null values where their gradient is not wanted.
struct Gradients {
    Reader dy, x;
    Writer dx;
    double* dy_sums;  // as a Writer's sums, for the gradient of a bias
};

class Backward : public Bands {
public:
    // Each share has its own gradient of the weights, of `weights` values. So unless
    // there is much work for it, there is only one share for each thread.
    Backward(Call* call, const Plan& plan, Layout layout, const Gradients& arrays, Int weights);

    Int shares() const { return share_count; }
    void run(Callback<Team, const Back&> compute) const;

private:
    void run_bands(Team team, Int begin, Int end, Callback<Team, const Back&> compute) const;
    const float* read_dy(Team team, const Band& band) const;
    Frame start_dx(Team team, const Band& band, const Frame& before) const;
    void write_dx(Team team, const Band& band, const Frame& dx) const;

    const Gradients& arrays;
    const Int share_count;
    const Arrays<float> x_frames, dx_frames, dy_bands;
    const Sums dx_sums, dy_sums;
};

// How far the window's cell number `tap`, in row order, lies from its first.
inline Int tap_place(const Plan& plan, const Frame& frame, Int tap) {
    Int down = tap / plan.across.kernel * plan.down.dilation;
    Int across = tap % plan.across.kernel * plan.across.dilation;
    return (down * frame.columns + across) * frame.pitch;
}
