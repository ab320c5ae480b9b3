// The matrix product, in which nearly all of a network's arithmetic is done.
#pragma once

#include "threads.h"

// The columns of b are taken in panels of this many vectors.
constexpr Int PANEL_VECTORS = REGISTERS / 8;
constexpr Int PANEL = PANEL_VECTORS * LANES;

// Where the rows of a matrix begin, or its columns: evenly spaced, or listed in a table.
struct Axis {
    Int step;
    const Int* table;

    Int operator[](Int i) const { return table ? table[i] : i * step; }
    template <Int COUNT>
    INLINE void list(Int first, Int (&places)[COUNT]) const {
        if (table) {
            UNROLL for (Int i = 0; i < COUNT; i++) places[i] = table[first + i];
        } else {
            UNROLL for (Int i = 0; i < COUNT; i++) places[i] = (first + i) * step;
        }
    }
    bool is_contiguous() const { return !table && step == 1; }
};

inline Axis every(Int step) { return Axis{step, nullptr}; }
inline Axis listed(const Int* table) { return Axis{0, table}; }

// Element (i, j) is data[rows[i] + columns[j]]. With a table for each axis, that can describe all
// the windows of an image as the rows of a matrix, without copying a single value.
struct Matrix {
    const float* data;
    Axis rows, columns;
    bool is_packed = false;  // if so it lies as `pack` leaves it, and the axes say nothing

    Matrix transposed() const { return Matrix{data, columns, rows}; }
};

inline Matrix by_rows(const float* data, Int pitch) { return Matrix{data, every(pitch), every(1)}; }
inline Matrix packed(const float* data) { return Matrix{data, {}, {}, true}; }

// Row i of a result starts at data[rows[i]].
struct Result {
    float* data;
    Axis rows;
    bool add = false;  // whether to add to what is there
};

struct Sizes {
    Int rows, depth, columns;
};

// c (rows × columns) = a (rows × depth) times b (depth × columns).
// The team must look ahead. Unless b is packed, one of its axes must be contiguous.
void multiply(Team team, Sizes sizes, const Matrix& a, const Matrix& b, const Result& c);

// Lays b out in the order in which `multiply` reads it: panel by panel, and in each row by row.
// That pays if b is used many times. Zeros fill up the last vector of a row.
void pack(Team team, Int depth, Int columns, const Matrix& b, float* to);

inline Int packed_size(Int depth, Int columns) { return depth * round_up(columns, LANES); }

// Where `pack` puts the vector that starts at (k, j).
inline Int packed_place(Int depth, Int columns, Int k, Int j) {
    Int panel = j - j % PANEL;
    Int width = min(PANEL, round_up(columns, LANES) - panel);
    return panel * depth + k * width + j % PANEL;
}

// to[j · pitch + i] = from(i, j), where the columns of `from` are contiguous.
void copy_transposed(Int rows, Int columns, const Matrix& from, float* to, Int pitch);

// Adds the other arrays to the first, in their order.
void add_up(Team team, Arrays<float> parts, Int copies, Int count);
