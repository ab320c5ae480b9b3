// Winograd's convolution (Lavin and Gray, 2016), for 3×3 and 5×5 kernels at stride 1.
//
// A tile of 6×6 inputs d holds 4×4 windows of a 3×3 filter g, which would take 144 products. But
//
//     y = Aᵀ [(G g Gᵀ) ⊙ (Bᵀ d B)] A
//
// takes 36. The three transforms only add and scale, and each is done once for many products:
// that of a tile serves every filter, and that of a filter every tile. The sum over the channels
// is taken before Aᵀ, which makes each of the 36 places, or planes, a matrix product of its own.
// A 5×5 filter has 2×2 windows in the same tile. docs/architecture.md has the transforms.
#include "bands.h"
#include "matmul.h"

namespace {

constexpr Int SIDE = 6;
constexpr Int PLANES = SIDE * SIDE;
using Tile = Vec[SIDE][SIDE];  // with a lane for each of LANES channels
using Line = Vec[SIDE];

// ---- The transforms along one axis, in place ----

// They evaluate polynomials at 0, a, −a, b, −b and ∞. The usual a = 1 and b = 2 round worse.
constexpr float A = 0.625f;
constexpr float B = 1.5f;
constexpr float AA = A * A;
constexpr float BB = B * B;

constexpr float power(float base, Int exponent) {
    return exponent ? base * power(base, exponent - 1) : 1;
}

// From the TERMS coefficients of a polynomial to its six values. This is A, and G but for `scale`.
template <Int TERMS>
INLINE void evaluate(Line& v) {
    Vec even_a = v[0];
    Vec even_b = v[0];
    Vec odd_a = A * v[1];
    Vec odd_b = B * v[1];
    UNROLL for (Int i = 2; i < TERMS; i++) {
        (i % 2 ? odd_a : even_a) += power(A, i) * v[i];
        (i % 2 ? odd_b : even_b) += power(B, i) * v[i];
    }
    v[5] = v[TERMS - 1];
    v[1] = even_a + odd_a;
    v[2] = even_a - odd_a;
    v[3] = even_b + odd_b;
    v[4] = even_b - odd_b;
}

template <Int TERMS>
INLINE void evaluate_transposed(Line& v) {
    Vec even_a = v[1] + v[2];
    Vec odd_a = v[1] - v[2];
    Vec even_b = v[3] + v[4];
    Vec odd_b = v[3] - v[4];
    v[0] += even_a + even_b;
    UNROLL for (Int i = 1; i < TERMS; i++) {
        v[i] = power(A, i) * (i % 2 ? odd_a : even_a) + power(B, i) * (i % 2 ? odd_b : even_b);
    }
    v[TERMS - 1] += v[5];
}

// Lagrange's denominators: for each point, the product of its distances from the others.
INLINE void scale(Line& v) {
    v[0] *= 1 / (AA * BB);
    v[1] *= 1 / (2 * AA * (AA - BB));
    v[2] *= 1 / (2 * AA * (AA - BB));
    v[3] *= 1 / (2 * BB * (BB - AA));
    v[4] *= 1 / (2 * BB * (BB - AA));
}

// B. The column for each point holds the coefficients of the polynomial that is 0 at the others.
INLINE void interpolate(Line& v) {
    Vec at_0 = v[0];
    Vec even_a = v[1] + v[2];
    Vec odd_a = A * (v[1] - v[2]);
    Vec even_b = v[3] + v[4];
    Vec odd_b = B * (v[3] - v[4]);
    v[0] = AA * BB * at_0;
    v[1] = AA * BB * v[5] - BB * odd_a - AA * odd_b;
    v[2] = -(AA + BB) * at_0 - BB * even_a - AA * even_b;
    v[3] = odd_a + odd_b - (AA + BB) * v[5];
    v[4] = at_0 + even_a + even_b;
}

INLINE void interpolate_transposed(Line& v) {
    Vec even_a = v[4] - BB * v[2];
    Vec odd_a = v[3] - BB * v[1];
    Vec even_b = v[4] - AA * v[2];
    Vec odd_b = v[3] - AA * v[1];
    v[0] = v[4] - (AA + BB) * v[2] + AA * BB * v[0];
    v[5] = v[5] - (AA + BB) * v[3] + AA * BB * v[1];
    v[1] = even_a + A * odd_a;
    v[2] = even_a - A * odd_a;
    v[3] = even_b + B * odd_b;
    v[4] = even_b - B * odd_b;
}

template <Int KERNEL>
INLINE void filter_transform(Line& v) {
    evaluate<KERNEL>(v);
    scale(v);
}

template <Int KERNEL>
INLINE void filter_transform_transposed(Line& v) {
    scale(v);
    evaluate_transposed<KERNEL>(v);
}

// Transforms the rows of a square of IN × IN vectors, and then its columns, which gives OUT × OUT.
// get(i, j) loads a vector, and put(i, j, value) stores one.
template <Int IN, Int OUT, void ALONG(Line&), class Get, class Put>
INLINE void transform(Get get, Put put) {
    Tile tile;
    UNROLL for (Int i = 0; i < IN; i++) {
        UNROLL for (Int j = 0; j < IN; j++) tile[i][j] = get(i, j);
        ALONG(tile[i]);
    }
    UNROLL for (Int j = 0; j < OUT; j++) {
        Line column;
        UNROLL for (Int i = 0; i < IN; i++) column[i] = tile[i][j];
        ALONG(column);
        UNROLL for (Int i = 0; i < OUT; i++) put(i, j, column[i]);
    }
}

// ---- The planes ----

// 36 matrices. A transform touches the same place in each, and a product walks down a column, so
// both distances are an odd number of cache lines. Round ones would crowd one corner of the cache.
struct Planes {
    Int pitch, size;
    float* data = nullptr;

    static Int odd_lines(Int count) { return (divide_up(count, CACHE_LINE) | 1) * CACHE_LINE; }
    static Planes of(Int rows, Int columns) {
        Int pitch = columns % 128 ? round_up(columns, LANES) : odd_lines(columns);
        return Planes{pitch, odd_lines(rows * pitch)};
    }
    static Planes packed(Int depth, Int columns) {
        return Planes{0, odd_lines(packed_size(depth, columns))};
    }

    Int values() const { return PLANES * size; }
    Planes at(const float* memory) const { return Planes{pitch, size, const_cast<float*>(memory)}; }
    float* plane(Int index) const { return data + index * size; }
    Matrix matrix(Int index) const { return by_rows(plane(index), pitch); }

    // For `transform`: the 36 vectors at one place.
    auto getter(Int place) const {
        return [from = data + place, size = size](Int i, Int j) INLINED {
            return load(from + (i * SIDE + j) * size);
        };
    }
    auto putter(Int place) const {
        return [to = data + place, size = size](Int i, Int j, Vec value) INLINED {
            store(to + (i * SIDE + j) * size, value);
        };
    }
};

template <Int KERNEL>
class Winograd {
public:
    static constexpr Int OUTPUTS = SIDE - KERNEL + 1;  // of a tile, along each axis

    explicit Winograd(const Plan& plan)
        : plan(plan),
          channels(plan.channels),
          filters(plan.filters),
          across(divide_up(plan.across.output, OUTPUTS)) {}

    // U = G g Gᵀ, with a row for each channel, packed for the pass forward.
    void transform_filters(Team team, const float* w, float* to) const {
        const Planes u = Planes::packed(channels, filters).at(to);
        const Int steps = divide_up(channels, LANES);
        team.split(divide_up(filters, PANEL) * steps, PLANES * PANEL * LANES,
                   [&](Team, Int begin, Int end) {
                       for (Int piece = begin; piece < end; piece++) {
                           Int panel = piece / steps * PANEL;
                           for (Int k = panel; k < min(panel + PANEL, filters); k += LANES) {
                               transform_square_of_filters(w, k, piece % steps * LANES, u);
                           }
                       }
                   });
    }

    void forward(Call* call, const Reader& x, const float* w, const float* transformed,
                 const Writer& y) const {
        Forward bands(call, plan, layout(), x, y);
        Planes u = Planes::packed(channels, filters);
        u = u.at(transformed ? transformed : call->take<float>(u.values()));
        const Planes v_shape = Planes::of(most_tiles(), channels);
        const Planes m_shape = Planes::of(most_tiles(), filters);
        Arrays<float> vs = call->take_each<float>(bands.workers(), v_shape.values());
        Arrays<float> ms = call->take_each<float>(bands.workers(), m_shape.values());
        if (call->lacks_memory()) return;

        if (!transformed) transform_filters(call->team(), w, u.data);
        bands.run([&](Team team, const Band& band, const Frame& frame, float* y) {
            const Planes v = v_shape.at(vs[team.thread]);
            const Planes m = m_shape.at(ms[team.thread]);
            const Sizes sizes{tiles(band), channels, filters};
            transform_inputs(team, band, frame, v);
            each_plane(team, sizes, [&](Team one, Int i) {  // M = V U
                multiply(one, sizes, v.matrix(i), packed(u.plane(i)),
                         Result{m.plane(i), every(m.pitch)});
            });
            transform_outputs(team, band, m, y);
        });
    }

    // Every step of the pass forward is linear, so the pass back takes their transposes in the
    // opposite order. One transform of dy serves both gradients.
    void backward(Call* call, const Gradients& arrays, const float* w, float* dw) const {
        const Planes du_shape = Planes::of(filters, channels);
        Backward bands(call, plan, layout(), arrays, du_shape.values());
        Planes u = Planes::packed(filters, channels);
        u = u.at(call->take<float>(arrays.dx.values ? u.values() : 0));
        const Planes v_shape = Planes::of(most_tiles(), channels);
        const Planes m_shape = Planes::of(most_tiles(), filters);
        Arrays<float> vs = call->take_each<float>(bands.workers(), v_shape.values());
        Arrays<float> ms = call->take_each<float>(bands.workers(), m_shape.values());
        Arrays<float> dus = call->take_each<float>(bands.shares(), dw ? du_shape.values() : 0);
        if (call->lacks_memory()) return;

        if (arrays.dx.values) transform_filters_for_backward(call->team(), w, u);
        bands.run([&](Team team, const Back& back) {
            const Planes v = v_shape.at(vs[team.thread]);
            const Planes dm = m_shape.at(ms[team.thread]);
            const Planes du = du_shape.at(dus[team.share]);
            const Int count = tiles(back.band);
            transform_output_gradients(team, back.band, back.dy, dm);
            if (back.x.data) transform_inputs(team, back.band, back.x, v);
            each_plane(team, {count, filters, channels}, [&](Team one, Int i) {
                if (back.x.data) {  // dU = dMᵀ V
                    multiply(one, {filters, count, round_up(channels, LANES)},
                             dm.matrix(i).transposed(), v.matrix(i),
                             Result{du.plane(i), every(du.pitch), !back.is_first});
                }
                if (back.dx.data) {  // dV = dM U, which takes the place of V
                    multiply(one, {count, filters, round_up(channels, LANES)}, dm.matrix(i),
                             packed(u.plane(i)), Result{v.plane(i), every(v.pitch)});
                }
            });
            if (back.dx.data) add_input_gradients(team, back.band, v, back.dx);
        });
        if (dw) transform_filter_gradients(call->team(), du_shape, dus, bands.shares(), dw);
    }

private:
    static constexpr Int TAPS = KERNEL * KERNEL;
    const Plan& plan;
    const Int channels, filters;
    const Int across;  // tiles in a row

    Layout layout() const { return Layout{round_up(channels, LANES), OUTPUTS}; }
    Int down(Int rows) const { return divide_up(rows, OUTPUTS); }
    Int tiles(const Band& band) const { return band.images * down(band.rows) * across; }
    Int most_tiles() const { return plan.band_images * down(plan.band_rows) * across; }

    // A tile's image in the band, and its first output there.
    struct Corner {
        Int n, p, q;
    };

    Corner corner(const Band& band, Int tile) const {
        Int row = tile / across;
        return {row / down(band.rows), row % down(band.rows) * OUTPUTS, tile % across * OUTPUTS};
    }

    float* in_frame(const Band& band, const Frame& frame, Int tile) const {
        Corner at = corner(band, tile);
        return frame.data +
               frame.place(at.n, plan.down.start(band.top + at.p), plan.across.start(at.q));
    }

    template <class Work>
    void each_plane(Team team, Sizes sizes, Work work) const {
        team.split(PLANES, sizes.rows * sizes.depth * sizes.columns / 32,
                   [&](Team one, Int begin, Int end) {
                       for (Int i = begin; i < end; i++) work(one, i);
                   });
    }

    // V = Bᵀ d B
    void transform_inputs(Team team, const Band& band, const Frame& x, const Planes& v) const {
        team.split(tiles(band), PLANES * channels, [&](Team, Int begin, Int end) {
            const Int pitch = x.pitch;
            const Int row = x.columns * pitch;
            for (Int tile = begin; tile < end; tile++) {
                const float* d = in_frame(band, x, tile);
                each_vector(0, channels, [&](Int c, auto lanes) INLINED {
                    auto get = [&](Int i, Int j) INLINED {
                        return lanes.load(d + i * row + j * pitch + c);
                    };
                    transform<SIDE, SIDE, interpolate_transposed>(get,
                                                                  v.putter(tile * v.pitch + c));
                });
            }
        });
    }

    // dx += B dV Bᵀ. Neighbouring tiles overlap, so threads share out the images and the channels.
    void add_input_gradients(Team team, const Band& band, const Planes& dv, const Frame& dx) const {
        const Int per_image = tiles(band) / band.images;
        const Int vectors = dx.pitch / LANES;
        team.split(
            band.images * vectors, per_image * PLANES * LANES, [&](Team, Int begin, Int end) {
                const Int pitch = dx.pitch;
                const Int row = dx.columns * pitch;
                for (Int n = begin / vectors; n < divide_up(end, vectors); n++) {
                    Int first = max(begin - n * vectors, 0) * LANES;
                    Int last = min(end - n * vectors, vectors) * LANES;
                    for (Int tile = n * per_image; tile < (n + 1) * per_image; tile++) {
                        float* d = in_frame(band, dx, tile);
                        for (Int c = first; c < last; c += LANES) {
                            auto add = [&](Int i, Int j, Vec value) INLINED {
                                float* to = d + i * row + j * pitch + c;
                                store(to, load(to) + value);
                            };
                            transform<SIDE, SIDE, interpolate>(dv.getter(tile * dv.pitch + c), add);
                        }
                    }
                }
            });
    }

    // Calls work(tile, place in the band, rows, columns) with the part of each tile that is inside.
    template <class Work>
    void each_output_tile(Team team, const Band& band, Work work) const {
        team.split(tiles(band), PLANES * filters, [&](Team, Int begin, Int end) {
            const Int width = plan.across.output;
            for (Int tile = begin; tile < end; tile++) {
                Corner at = corner(band, tile);
                work(tile, ((at.n * band.rows + at.p) * width + at.q) * filters, band.rows - at.p,
                     width - at.q);
            }
        });
    }

    // y = Aᵀ M A
    void transform_outputs(Team team, const Band& band, const Planes& m, float* y) const {
        each_output_tile(team, band, [&](Int tile, Int place, Int rows, Int columns) {
            const Int pitch = filters;
            const Int row = plan.across.output * pitch;
            each_vector(0, pitch, [&, to = y + place](Int k, auto lanes) INLINED {
                auto put = [&](Int i, Int j, Vec value) INLINED {
                    if (i < rows && j < columns) lanes.store(to + i * row + j * pitch + k, value);
                };
                transform<SIDE, OUTPUTS, evaluate_transposed<OUTPUTS>>(m.getter(tile * m.pitch + k),
                                                                       put);
            });
        });
    }

    // dM = A dy Aᵀ
    void transform_output_gradients(Team team, const Band& band, const float* dy,
                                    const Planes& dm) const {
        each_output_tile(team, band, [&](Int tile, Int place, Int rows, Int columns) {
            const Int pitch = filters;
            const Int row = plan.across.output * pitch;
            each_vector(0, pitch, [&, from = dy + place](Int k, auto lanes) INLINED {
                auto get = [&](Int i, Int j) INLINED {
                    return i < rows && j < columns ? lanes.load(from + i * row + j * pitch + k)
                                                   : Vec{};
                };
                transform<OUTPUTS, SIDE, evaluate<OUTPUTS>>(get, dm.putter(tile * dm.pitch + k));
            });
        });
    }

    // LANES filters from k on, in LANES channels from c on. The lanes must run along the filters.
    void transform_square_of_filters(const float* w, Int k, Int c, const Planes& u) const {
        alignas(64) float turned[TAPS][LANES][LANES] = {};
        const Int count = min(LANES, channels - c);
        for (Int tap = 0; tap < TAPS; tap++) {
            Matrix square = by_rows(w + (k * TAPS + tap) * channels + c, TAPS * channels);
            copy_transposed(min(LANES, filters - k), count, square, turned[tap][0], LANES);
        }
        for (Int row = 0; row < count; row++) {
            auto get = [&](Int r, Int s) INLINED {
                return load(turned[r * KERNEL + s][row]);
            };
            Int place = packed_place(channels, filters, c + row, k);
            transform<KERNEL, SIDE, filter_transform<KERNEL>>(get, u.putter(place));
        }
    }

    // U again, with a row for each filter.
    void transform_filters_for_backward(Team team, const float* w, const Planes& u) const {
        team.split(filters, PLANES * channels, [&](Team, Int begin, Int end) {
            const Int pitch = channels;
            for (Int k = begin; k < end; k++) {
                each_vector(0, pitch, [&](Int c, auto lanes) INLINED {
                    auto get = [&](Int r, Int s) INLINED {
                        return lanes.load(w + (k * TAPS + r * KERNEL + s) * pitch + c);
                    };
                    transform<KERNEL, SIDE, filter_transform<KERNEL>>(
                        get, u.putter(packed_place(filters, pitch, k, c)));
                });
            }
        });
    }

    // ∂L/∂g = Gᵀ dU G, where dU is the sum of the shares'.
    void transform_filter_gradients(Team team, Planes du, Arrays<float> parts, Int shares,
                                    float* dw) const {
        add_up(team, parts, shares, du.values());
        du = du.at(parts[0]);
        team.split(filters, PLANES * channels, [&](Team, Int begin, Int end) {
            const Int pitch = channels;
            for (Int k = begin; k < end; k++) {
                each_vector(0, pitch, [&](Int c, auto lanes) INLINED {
                    auto put = [&](Int r, Int s, Vec value) INLINED {
                        lanes.store(dw + (k * TAPS + r * KERNEL + s) * pitch + c, value);
                    };
                    transform<SIDE, KERNEL, filter_transform_transposed<KERNEL>>(
                        du.getter(k * du.pitch + c), put);
                });
            }
        });
    }
};

template <class Body>
void with_kernel(const Plan* plan, Body body) {
    if (plan->down.kernel == 3) body(Winograd<3>(*plan));
    if (plan->down.kernel == 5) body(Winograd<5>(*plan));
}

}  // namespace

EXPORT Int winograd_filters_size(const Plan* plan) {
    return Planes::packed(plan->channels, plan->filters).values();
}

EXPORT void winograd_filters(Call* call, const Plan* plan, const float* w, float* filters) {
    with_kernel(plan, [&](auto winograd) { winograd.transform_filters(call->team(), w, filters); });
}

// `filters` are from `winograd_filters`, or null.
EXPORT void winograd_forward(Call* call, const Plan* plan, const Reader* x, const float* w,
                             const float* filters, const Writer* y) {
    with_kernel(plan, [&](auto winograd) { winograd.forward(call, *x, w, filters, *y); });
}

EXPORT void winograd_backward(Call* call, const Plan* plan, const Gradients* arrays, const float* w,
                              float* dw) {
    with_kernel(plan, [&](auto winograd) { winograd.backward(call, *arrays, w, dw); });
}
