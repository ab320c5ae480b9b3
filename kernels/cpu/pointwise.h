// What happens to values on their way into a kernel, and on their way out.
//
// A bias, a batch norm or an activation costs next to no arithmetic. As a kernel of its own it
// would still cost a trip to memory and back. So every kernel that slides a window gets its input
// from a Reader, and hands its output to a Writer, a piece at a time while that is in the cache.
//
// Here a map is just a list of pixels, each with its channels. backends/cpu/structures.py has the
// same structures, and any pointer in them that is not needed is null.
#pragma once

#include "activations.h"
#include "threads.h"

// y = φ((x − mean) · scale + shift + gain · other)
//
// `other` is a second map. The other arrays have a value for each channel, and `scale` comes with
// `mean` and `shift`. One formula covers a bias, a norm, a residual sum, and a norm's gradient.
struct Formula {
    const float *mean, *scale, *shift, *gain, *other;
    Function function;
    float slope;

    bool is_empty() const { return !shift && !other && function == Function::identity; }
};

// The cell of its window that a max pool took. A pixel's winners fill whole vectors.
using Winner = uint16_t;
using Winners = uint16_t __attribute__((vector_size(2 * LANES)));

INLINE Ints load_winners(const Winner* from) {
    Winners winners;
    __builtin_memcpy(&winners, from, sizeof winners);
    return __builtin_convertvector(winners, Ints);
}

INLINE void store_winners(Winner* to, Ints cells) {
    Winners winners = __builtin_convertvector(cells, Winners);
    __builtin_memcpy(to, &winners, sizeof winners);
}

// The largest value so far in each lane. The first cell wins a tie, and a NaN beats all.
struct Contest {
    Vec best;
    Ints winner;

    INLINE void enter(Vec value, int cell) {
        winner = value > best ? Ints{} + cell : winner;
        best = value > best ? value : best;
        best = value != value ? value : best;
    }
};

struct Reader {
    const float* values;
    Formula formula;
    // If given, `values` is the gradient after a 2×2 max pool. What is read is that before it.
    const Winner* winners;

    bool is_plain() const { return formula.is_empty() && !winners; }
};

// Its stages, in their order:
struct Writer {
    // 1. This.
    Formula formula;
    // 2. In the pass back, a factor φ′(x), where x is what `forward` makes of `kept` before its φ.
    //    With `kept_is_output`, `kept` is φ(x) instead.
    const float* kept;
    Formula forward;
    Int kept_is_output;
    // 3. In the pass forward, a 2×2 max pool.
    Int pools;
    Winner* winners;
    // 4. The values v are stored.
    float* values;
    // 5. Two rows with a sum for each channel: Σ v, and Σ v². With `z`, the second is Σ v (z −
    // mean).
    double* sums;
    const float *z, *mean;
};

// Pixels in memory, `pitch` floats apart. `first` is the number of the first in the whole map.
struct Run {
    float* data;
    Int pitch;
    Int first, count;

    Run part(Int begin, Int end) const {
        return {data + begin * pitch, pitch, first + begin, end - begin};
    }
};

// Fills the run from a reader without winners.
void read(const Team& team, const Reader& reader, Int channels, Run to);

// Fills row p of an image, whose number among all the images' rows after the pool is `pooled_row`.
void read_unpooled(const Reader& reader, Int channels, Int pooled_row, Int p, Run to);

// Each channel's two sums, for each share of the work.
class Sums {
public:
    Sums(Call* call, Int shares, Int channels);
    Sums only(Int share) const;
    void start() const;
    void add(const Team& team, Run values, const float* z, const float* mean) const;
    void finish(double* totals) const;  // adds up the shares

private:
    Int shares, channels, pitch;
    Arrays<double> parts;
};

// Passes a run through a writer that does not pool. The run may lie where it is to be stored.
void write(const Team& team, const Writer& writer, const Sums& sums, Int channels, Run from);

// The same for one that pools. It takes two rows of an image, and overwrites them.
void write_pooled(const Team& team, const Writer& writer, const Sums& sums, Int channels,
                  Int pooled_row, Run rows);
