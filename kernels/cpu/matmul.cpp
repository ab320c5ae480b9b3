// c[i, j] = Σₖ a[i, k] b[k, j]. docs/architecture.md leads from those three loops to this file.
#include "matmul.h"

namespace {

// With PANEL_VECTORS in each of these rows, a tile's sums fill three quarters of the registers.
constexpr Int TILE_ROWS = 6;
// So many rows of a panel stay in a core's caches while all the tiles use them,
constexpr Int BLOCK_DEPTH = 256;
// and so many rows of a and of c while all the panels do.
constexpr Int BLOCK_ROWS = 768;

// Some rows of one panel of b, and the columns of a that they meet.
struct Block {
    Int depth, width;
    Int a_columns[BLOCK_DEPTH];
    const float* b;
    Int b_pitch;
    Int column;  // its first in c
    bool add;
    Stream next;  // the rows of the next block of b
    Lookahead* lookahead;
};

template <class Lanes>
INLINE void put(float* to, Vec value, bool add, Lanes lanes) {
    lanes.store(to, add ? lanes.load(to) + value : value);
}

// The register tile: ROWS × VECTORS vectors of c, whose sums never leave the registers.
// Each step loads ROWS values of a and VECTORS vectors of b, and uses every pair of them.
template <Int ROWS, Int VECTORS>
void tile(const Block& block, const Matrix& a, const Result& c, Int first_row, Stream next_b) {
    Int a_rows[ROWS];
    Int c_rows[ROWS];
    a.rows.list(first_row, a_rows);
    c.rows.list(first_row, c_rows);
    float* const corner = c.data + block.column;
    Vec sums[ROWS][VECTORS];
    UNROLL for (Int i = 0; i < ROWS; i++) {
        UNROLL for (Int v = 0; v < VECTORS; v++) {
            sums[i][v] = Vec{};
            __builtin_prefetch(corner + c_rows[i] + v * LANES, 1);
        }
    }

    Stream next_band = block.lookahead->take(block.depth);
    const float* const a_data = a.data;
    const float* const b_data = block.b;
    const Int b_pitch = block.b_pitch;
    const Int depth = block.depth;
    for (Int k = 0; k < depth; k++) {
        next_band.fetch();
        if (VECTORS == PANEL_VECTORS) next_b.fetch();
        Vec b[VECTORS];
        UNROLL for (Int v = 0; v < VECTORS; v++) b[v] = load(b_data + k * b_pitch + v * LANES);
        const float* column = a_data + block.a_columns[k];
        UNROLL for (Int i = 0; i < ROWS; i++) {
            Vec value = splat(column[a_rows[i]]);
            UNROLL for (Int v = 0; v < VECTORS; v++) sums[i][v] += value * b[v];
        }
    }

    // Each of the three cases gets its own code, with no questions left in it.
    auto finish = [&](auto last_lanes, bool add) INLINED {
        UNROLL for (Int i = 0; i < ROWS; i++) {
            UNROLL for (Int v = 0; v < VECTORS; v++) {
                float* to = corner + c_rows[i] + v * LANES;
                if (v < VECTORS - 1) {
                    put(to, sums[i][v], add, Whole{});
                } else {
                    put(to, sums[i][v], add, last_lanes);
                }
            }
        }
    };
    if (block.width % LANES) return finish(Part{block.width % LANES}, block.add);
    if (block.add) return finish(Whole{}, true);
    finish(Whole{}, false);
}

// The rows from `row` to `end`: in the tallest tiles that fit, and then in a lower one.
template <Int VECTORS, Int ROWS = (VECTORS == PANEL_VECTORS ? TILE_ROWS : 8)>
void tiles(const Block& block, const Matrix& a, const Result& c, Int row, Int end, Int done = 0) {
    for (; row + ROWS <= end; row += ROWS, done++) {
        // Each of the first tiles fetches one cache line from every row of the next block.
        Stream next_b{block.next.address + 64 * done, block.next.step};
        if (done >= PANEL / CACHE_LINE) next_b = Stream::idle(&block);
        tile<ROWS, VECTORS>(block, a, c, row, next_b);
    }
    if constexpr (ROWS > 1) {
        if (row < end) tiles<VECTORS, ROWS - 1>(block, a, c, row, end, done);
    }
}

// Chooses the tile that is as wide as the block.
template <Int VECTORS = PANEL_VECTORS>
void multiply_block(const Block& block, const Matrix& a, const Result& c, Int row, Int end) {
    if (block.width > (VECTORS - 1) * LANES) return tiles<VECTORS>(block, a, c, row, end);
    if constexpr (VECTORS > 1) multiply_block<VECTORS - 1>(block, a, c, row, end);
}

// The part of a matrix from row i and column j on.
Matrix from(Matrix m, Int i, Int j) {
    if (m.rows.table) {
        m.rows.table += i;
    } else {
        m.data += m.rows[i];
    }
    if (m.columns.table) {
        m.columns.table += j;
    } else {
        m.data += m.columns[j];
    }
    return m;
}

// Reads up to LANES × LANES values of a matrix, and gives their columns. The rest is 0.
INLINE void load_columns(const Matrix& m, Int i, Int j, Int rows, Int columns,
                         Vec (&square)[LANES]) {
    UNROLL for (Int r = 0; r < LANES; r++) {
        square[r] = r < rows ? Part{columns}.load(m.data + m.rows[i + r] + j) : Vec{};
    }
    transpose(square);
}

// Copies `depth` rows of one panel to where they lie side by side, in whole vectors.
void copy_panel(const Matrix b, Int depth, Int width, float* to) {
    const Int pitch = round_up(width, LANES);
    if (b.columns.is_contiguous()) {
        for (Int k = 0; k < depth; k++) {
            const float* row = b.data + b.rows[k];
            each_vector(0, width, [&](Int j, auto lanes) INLINED {
                store(to + k * pitch + j, lanes.load(row + j));
            });
        }
        return;
    }
    for (Int j = 0; j < width; j += LANES) {
        for (Int k = 0; k < depth; k += LANES) {
            Vec square[LANES];
            Int rows = min(LANES, depth - k);
            load_columns(b.transposed(), j, k, min(LANES, width - j), rows, square);
            UNROLL for (Int r = 0; r < LANES; r++) {
                if (r < rows) store(to + (k + r) * pitch + j, square[r]);
            }
        }
    }
}

// Whether the tiles may read b where it lies. Rows that are a multiple of 512 bytes apart would
// all compete for a few places in the first cache.
bool can_stay(const Matrix& b, Int width, Int rows) {
    bool is_regular = b.columns.is_contiguous() && !b.rows.table && width % LANES == 0;
    return is_regular && (b.rows.step % 128 != 0 || rows <= 8);
}

// Points the block at b's rows from k on. If need be, they are first copied to `room`.
void find_block(Block& block, Sizes sizes, const Matrix& b, Int k, Int rows, float* room) {
    block.b_pitch = round_up(block.width, LANES);
    if (b.is_packed) {
        block.b = b.data + packed_place(sizes.depth, sizes.columns, k, block.column);
        block.next = Stream{uintptr_t(block.b + block.depth * block.b_pitch), 4 * block.b_pitch};
        return;
    }
    Matrix part = from(b, k, block.column);
    if (can_stay(b, block.width, rows)) {
        block.b = part.data;
        block.b_pitch = b.rows.step;
    } else {
        copy_panel(part, block.depth, block.width, room);
        block.b = room;
    }
    bool is_last = k + block.depth == sizes.depth;
    Int ahead = is_last ? PANEL - k * b.rows.step : block.depth * b.rows.step;
    block.next =
        Stream{uintptr_t(part.data) + 4 * ahead, b.columns.is_contiguous() ? 4 * b.rows.step : 0};
}

// It fills `places` eight at a time, which BLOCK_DEPTH has room for.
void list_columns(const Axis columns, Int first, Int count, Int* places) {
    if (columns.table) {
        __builtin_memcpy(places, columns.table + first, count * sizeof(Int));
        return;
    }
    for (Int i = 0; i < count; i += 8) {
        UNROLL for (Int j = i; j < i + 8; j++) places[j] = (first + j) * columns.step;
    }
}

// The rows from `row` to `end` of the panel of c that starts at that column.
void multiply_panel(Team team, Sizes sizes, const Matrix& a, const Matrix& b, const Result& c,
                    Int row, Int end, Int column) {
    alignas(64) float room[BLOCK_DEPTH * PANEL];
    Block block;
    block.lookahead = &team.lookahead();
    block.column = column;
    block.width = min(PANEL, sizes.columns - column);
    Int even_depth = sizes.depth;
    if (even_depth > BLOCK_DEPTH)
        even_depth = round_up(divide_up(even_depth, divide_up(even_depth, BLOCK_DEPTH)), 16);
    for (Int k = 0; k < sizes.depth; k += even_depth) {
        block.depth = min(even_depth, sizes.depth - k);
        block.add = c.add || k > 0;
        list_columns(a.columns, k, block.depth, block.a_columns);
        find_block(block, sizes, b, k, end - row, room);
        multiply_block(block, a, c, row, end);
    }
}

}  // namespace

// A share is some panels. Only if there are too few of those do threads also share out the rows.
void multiply(Team team, Sizes sizes, const Matrix& a, const Matrix& b, const Result& c) {
    if (sizes.depth == 0 && !c.add) {
        for (Int i = 0; i < sizes.rows; i++) clear(c.data + c.rows[i], sizes.columns);
    }
    if (sizes.depth == 0 || sizes.rows == 0) return;
    if (!team.pool && sizes.rows <= BLOCK_ROWS) {  // the usual case, in a share
        for (Int j = 0; j < sizes.columns; j += PANEL)
            multiply_panel(team, sizes, a, b, c, 0, sizes.rows, j);
        return;
    }
    const Int panels = divide_up(sizes.columns, PANEL);
    const Int tiles = divide_up(sizes.rows, TILE_ROWS);
    Int parts = divide_up(sizes.rows, BLOCK_ROWS);
    if (panels < team.most_shares() && sizes.columns % (team.size * PANEL) != 0) {
        parts = min(round_up(parts, team.size), tiles);
    }
    // A few rows take as long as many, as they wait for b.
    const Int work = max(sizes.rows / parts, 4 * TILE_ROWS) * sizes.depth * PANEL / 32;
    // They are also over so soon that a thread should keep to one stretch of b, and fetch ahead.
    if (sizes.rows < 8 * TILE_ROWS) team.shares_each = 1;
    team.split(parts * panels, work, [&](Team one, Int begin, Int end) {
        for (Int piece = begin; piece < end; piece++) {
            Int part = piece / panels;
            Int first_row = tiles * part / parts * TILE_ROWS;
            Int end_row = min(tiles * (part + 1) / parts * TILE_ROWS, sizes.rows);
            multiply_panel(one, sizes, a, b, c, first_row, end_row, piece % panels * PANEL);
        }
    });
}

void pack(Team team, Int depth, Int columns, const Matrix& b, float* to) {
    const Int blocks = divide_up(depth, BLOCK_DEPTH);
    team.split(divide_up(columns, PANEL) * blocks, depth / blocks * PANEL,
               [&](Team, Int begin, Int end) {
                   for (Int piece = begin; piece < end; piece++) {
                       Int j = piece / blocks * PANEL;
                       Int k = piece % blocks * BLOCK_DEPTH;
                       float* place = to + packed_place(depth, columns, k, j);
                       copy_panel(from(b, k, j), min(BLOCK_DEPTH, depth - k),
                                  min(PANEL, columns - j), place);
                   }
               });
}

void copy_transposed(Int rows, Int columns, const Matrix& from, float* to, Int pitch) {
    for (Int i = 0; i < rows; i += LANES) {
        for (Int j = 0; j < columns; j += LANES) {
            Vec square[LANES];
            Part lanes{min(LANES, rows - i)};
            load_columns(from, i, j, lanes.count, min(LANES, columns - j), square);
            UNROLL for (Int r = 0; r < LANES; r++) {
                if (j + r < columns) lanes.store(to + (j + r) * pitch + i, square[r]);
            }
        }
    }
}

void add_up(Team team, Arrays<float> parts, Int copies, Int count) {
    if (copies == 1) return;
    team.split(divide_up(count, LANES), copies * LANES, [&](Team, Int begin, Int end) {
        each_vector(begin * LANES, min(end * LANES, count), [&](Int i, auto lanes) INLINED {
            Vec sum = lanes.load(parts[0] + i);
            for (Int part = 1; part < copies; part++) sum += lanes.load(parts[part] + i);
            lanes.store(parts[0] + i, sum);
        });
    });
}

// c = a b for arrays of NumPy's. Either factor may be stored as its transpose.
EXPORT void matmul(Call* call, Int rows, Int depth, Int columns, const float* a,
                   Int a_is_transposed, const float* b, Int b_is_transposed, float* c) {
    Matrix left = a_is_transposed ? by_rows(a, rows).transposed() : by_rows(a, depth);
    Matrix right = b_is_transposed ? by_rows(b, depth).transposed() : by_rows(b, columns);
    Team team = call->team_that_looks_ahead();
    if (call->lacks_memory()) return;
    multiply(team, {rows, depth, columns}, left, right, Result{c, every(columns)});
}
