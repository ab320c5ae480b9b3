// Depthwise convolution: filter c sees only channel c.
//
//     y[n, p, q, c] = b[c] + Σ over r, s of x[n, row, column, c] · w[c, r, s]
//     where row = p · stride − top + r and column = q · stride − left + s
//
// There is no sum over channels, and so no matrix product for tensor cores. With so few
// multiplications for each value, the speed is set by how often a value is loaded.
//
// Why it is fast:
// - A thread keeps to four neighbouring channels, which it loads in one access (slices.cuh).
// - It works on a strip of neighbours along a row. Their windows overlap, so it loads each cell of
//   a row once, and uses it for up to SIZE products.
// - The threads of a block take strips that lie one below the other, so the rows that these share
//   come from the cache. The block's filters wait in shared memory.
// - The filter's size and the stride are known when compiling, so a strip lives in registers.
//
// specialized.py defines SIZE, the filter's height and width, and STRIDE.
#define WIDEST 4  // with 8 channels, a strip would not fit in a thread's registers
#include "slices.cuh"
#include "window.cuh"

constexpr int TAPS = SIZE * SIZE;
constexpr int CELLS = 8;                              // of x in a strip, as in specialized.py
constexpr int WINDOWS = CELLS / STRIDE;               // that start on those cells
constexpr int REACH = (WINDOWS - 1) * STRIDE + SIZE;  // the cells that those windows cover

// A map (N, height, width, C) is cut into `across` strips along each row.
struct Strip {
    int n, row, number;

    __device__ Strip(int i, const Divisor& height, const Divisor& across)
        : n(i / height / across), row(i % height), number(i / height % across) {}
};

// This thread's channels along one row of a map.
struct Line {
    int start, width, channels;

    __device__ Line(int n, int row, int height, int width, int channels)
        : start((n * height + row) * width * channels + my_channel()),
          width(width), channels(channels) {}

    __device__ bool has(int column) const { return within(column, width); }
    __device__ int at(int column) const { return start + column * channels; }

    // The columns from `first` on. Those beside the map are 0. All loads go out before the first
    // value is needed, so they wait for memory together.
    template <int COUNT>
    __device__ __forceinline__ void read(Values (&cells)[COUNT], const real* map, int first) const {
        FourReals loaded[COUNT] = {};
        const real* cell = map + at(first);
#pragma unroll
        for (int i = 0; i < COUNT; i++, cell += channels)
            if (has(first + i)) loaded[i] = *(const FourReals*)cell;
#pragma unroll
        for (int i = 0; i < COUNT; i++) cells[i] = widen(loaded[i]);
    }
};

__device__ __forceinline__ void add_product(Values& sum, const Values& a, const Values& b) {
#pragma unroll
    for (int j = 0; j < WIDTH; j++) sum[j] += a[j] * b[j];
}

// The block's filters, turned so that a thread's channels are neighbours.
struct __align__(16) Filters {
    float taps[TAPS][SLICE];

    // Every thread of the block must call it.
    __device__ __forceinline__ void fill(const real* w, int channels) {
        for (int i = threadIdx.y * ACROSS + threadIdx.x; i < TAPS * SLICE; i += BLOCK) {
            int tap = i / SLICE, c = blockIdx.x * SLICE + i % SLICE;
            taps[tap][i % SLICE] = c < channels ? to_float(w[c * TAPS + tap]) : 0.0f;
        }
        __syncthreads();
    }

    __device__ __forceinline__ Values at(int r, int s) const {
        return load_floats<WIDTH>(&taps[r * SIZE + s][threadIdx.x * WIDTH]);
    }
};

// ---- Forward ----

// Adds the products of a strip's windows to their sums.
__device__ __forceinline__ void convolve(
    Values (&sums)[WINDOWS], const real* x, const Filters& filters, Strip strip, const Window& g) {
#pragma unroll 1
    for (int r = 0; r < SIZE; r++) {
        int row = strip.row * STRIDE - g.top + r;
        if (!within(row, g.H)) continue;
        Values cells[REACH];
        Line(strip.n, row, g.H, g.W, g.C).read(cells, x, strip.number * CELLS - g.left);
#pragma unroll
        for (int s = 0; s < SIZE; s++) {
            Values weight = filters.at(r, s);
#pragma unroll
            for (int i = 0; i < WINDOWS; i++) add_product(sums[i], cells[i * STRIDE + s], weight);
        }
    }
}

// The rest of the epilogue (epilogue.cuh): ReLU, rounding, and Σ y and Σ y² for a batch norm.
__device__ __forceinline__ void finish(real* y, Values sum, bool relu, Sums& statistics) {
#pragma unroll
    for (int j = 0; j < WIDTH; j++) sum[j] = relu && sum[j] < 0.0f ? 0.0f : sum[j];
    FourReals stored = narrow(sum);
    *(FourReals*)y = stored;
    add_distances(statistics, widen(stored), Values{});  // the y that will be normalised
}

// `statistics` is (gridDim.y, 2, C).
extern "C" __global__ void __launch_bounds__(BLOCK, 2) depthwise_forward(
    const real* __restrict__ x, const real* __restrict__ w,
    MAY_BE_NULL const float* __restrict__ scale, MAY_BE_NULL const float* __restrict__ b,
    MAY_BE_NULL const real* __restrict__ shortcut, bool relu, real* __restrict__ y,
    MAY_BE_NULL float* __restrict__ statistics, Window g, Divisor across) {
    __shared__ Filters filters;
    filters.fill(w, g.C);
    int strips = my_channel() < g.C ? g.N * g.P * across : 0;
    Sums mine{};
    for (int number = first_row(); number < strips; number += row_step()) {
        Strip strip(number, g.P, across);
        Values sums[WINDOWS] = {};
        convolve(sums, x, filters, strip, g);

        Line line(strip.n, strip.row, g.P, g.Q, g.C);
        Values bias = b ? load_floats<WIDTH>(b + my_channel()) : Values{};
        Values scales = scale ? load_floats<WIDTH>(scale + my_channel()) : Values{{1, 1, 1, 1}};
#pragma unroll
        for (int i = 0; i < WINDOWS; i++)
#pragma unroll
            for (int j = 0; j < WIDTH; j++) sums[i][j] = fmaf(scales[j], sums[i][j], bias[j]);
        if (shortcut) {
            Values others[WINDOWS];
            line.read(others, shortcut, strip.number * WINDOWS);
#pragma unroll
            for (int i = 0; i < WINDOWS; i++) add_scaled(sums[i], 1.0f, others[i]);
        }
#pragma unroll
        for (int i = 0; i < WINDOWS; i++) {
            int q = strip.number * WINDOWS + i;
            if (line.has(q)) finish(y + line.at(q), sums[i], relu, mine);
        }
    }
    if (statistics) write_partial(mine, statistics, g.C);
}

// ---- dx[cell] = Σ dy[window] · w[tap], over the windows that lay a tap on the cell ----

// Adds those products to the sums of a strip's cells. Window `first` starts on its first cell.
__device__ __forceinline__ void gather(
    Values (&sums)[CELLS], const real* dy, const Filters& filters, Strip strip, int first,
    const Window& g) {
    constexpr int EARLIER = (SIZE - 1) / STRIDE;  // windows that reach into the strip from the left
#pragma unroll 1
    for (int r = (strip.row + g.top) % STRIDE; r < SIZE; r += STRIDE) {
        int p = (strip.row + g.top - r) / STRIDE;
        if (!within(p, g.P)) continue;
        Values gradients[EARLIER + WINDOWS];
        Line(strip.n, p, g.P, g.Q, g.C).read(gradients, dy, first - EARLIER);
#pragma unroll
        for (int s = 0; s < SIZE; s++) {
            Values weight = filters.at(r, s);
#pragma unroll
            for (int i = 0; i < EARLIER + WINDOWS; i++) {
                int cell = (i - EARLIER) * STRIDE + s;
                if (within(cell, CELLS)) add_product(sums[cell], gradients[i], weight);
            }
        }
    }
}

// dx also gets `plus` added. The strips are moved left until each starts where a window does, so
// that all threads pair the same taps with the same cells.
extern "C" __global__ void __launch_bounds__(BLOCK, 2) depthwise_dx(
    const real* __restrict__ dy, const real* __restrict__ w,
    MAY_BE_NULL const real* __restrict__ plus, real* __restrict__ dx, Window g, Divisor across) {
    __shared__ Filters filters;
    filters.fill(w, g.C);
    int strips = my_channel() < g.C ? g.N * g.H * across : 0;
    for (int number = first_row(); number < strips; number += row_step()) {
        Strip strip(number, g.H, across);
        Line line(strip.n, strip.row, g.H, g.W, g.C);
        int column = strip.number * CELLS - g.left % STRIDE;
        Values sums[CELLS] = {};
        if (plus) line.read(sums, plus, column);
        gather(sums, dy, filters, strip, (column + g.left) / STRIDE, g);
#pragma unroll
        for (int i = 0; i < CELLS; i++)
            if (line.has(column + i)) store_pack(dx + line.at(column + i), sums[i]);
    }
}

// ---- dw[tap] = Σ dy[window] · x[the cell under that tap], and db = Σ dy, over all windows ----
//
// A whole filter's sums would not fit in a thread's registers. So a team of SIZE threads takes each
// strip, one for each row of the filter.

constexpr int TEAMS = DOWN / SIZE;  // for each four channels; a few threads are left over

// One row of a filter's gradient, and after it Σ dy.
using RowSums = Values[SIZE + 1];

__device__ __forceinline__ void correlate(
    RowSums& sums, const real* dy, const real* x, Strip strip, int r, const Window& g) {
    Values gradients[WINDOWS], cells[REACH];
    Line(strip.n, strip.row, g.P, g.Q, g.C).read(gradients, dy, strip.number * WINDOWS);
    int row = strip.row * STRIDE - g.top + r;
    Line line(strip.n, row, g.H, g.W, g.C);
    if (!within(row, g.H)) line.width = 0;  // all of it is padding
    line.read(cells, x, strip.number * CELLS - g.left);
#pragma unroll
    for (int i = 0; i < WINDOWS; i++) {
#pragma unroll
        for (int s = 0; s < SIZE; s++) add_product(sums[s], gradients[i], cells[i * STRIDE + s]);
#pragma unroll
        for (int j = 0; j < WIDTH; j++) sums[SIZE][j] += gradients[i][j];
    }
}

// Adds up the teams' sums in a fixed order, as this block's partials of dw and db.
__device__ __forceinline__ void store_partials(
    const RowSums& mine, float* dw, float* db, int channels) {
    __shared__ float all[DOWN][(SIZE + 1) * SLICE + 1];  // the + 1 spreads a warp over all banks
#pragma unroll
    for (int i = 0; i < (SIZE + 1) * WIDTH; i++)
        all[threadIdx.y][i / WIDTH * SLICE + threadIdx.x * WIDTH + i % WIDTH] =
            mine[i / WIDTH][i % WIDTH];
    __syncthreads();

    int me = threadIdx.y * ACROSS + threadIdx.x, c = blockIdx.x * SLICE + me % SLICE;
    if (c >= channels) return;
    auto total = [&](int r, int s) {
        float sum = 0.0f;
        for (int team = 0; team < TEAMS; team++)
            sum += all[team * SIZE + r][s * SLICE + me % SLICE];
        return sum;
    };
    for (int tap = me / SLICE; tap < TAPS; tap += BLOCK / SLICE)
        dw[(blockIdx.y * channels + c) * TAPS + tap] = total(tap / SIZE, tap % SIZE);
    if (db && me < SLICE) db[blockIdx.y * channels + c] = total(0, SIZE);
}

// dw is (gridDim.y, C, SIZE, SIZE) and db is (gridDim.y, C). conv_finish.cu adds up these partials.
extern "C" __global__ void __launch_bounds__(BLOCK, 2) depthwise_dw(
    const real* __restrict__ dy, const real* __restrict__ x, float* __restrict__ dw,
    MAY_BE_NULL float* __restrict__ db, Window g, Divisor across) {
    int team = threadIdx.y / SIZE, r = threadIdx.y % SIZE;
    int strips = my_channel() < g.C && team < TEAMS ? g.N * g.P * across : 0;
    RowSums sums = {};
#pragma unroll 1
    for (int number = blockIdx.y * TEAMS + team; number < strips; number += gridDim.y * TEAMS)
        correlate(sums, dy, x, Strip(number, g.P, across), r, g);
    store_partials(sums, dw, db, g.C);
}
