// The tiled matrix product behind convolution and both of its gradients:
//
//     result[row, column] = Σ over d < depth of A[row, d] · B[column, d]
//
// A and B are implicit (implicit.cuh). This is the loop for float32, and mma.cuh for 16 bits.
//
// Why it is fast:
// - A block computes one tile of the result. It walks along the depth in steps, and at each step
//   copies a thin slab of A and of B into shared memory, where all its threads use them. With a
//   128×128 tile, a value read from global memory serves 128 multiplications instead of one.
// - A thread keeps up to 8×16 sums in registers, so 24 values read from shared memory serve 128.
// - The next slabs are on their way from global memory while the current ones are multiplied.
//   They land in a second buffer, so a step needs one barrier.
// - Accesses are 16 bytes wide where the channel counts allow, and nothing in the loop divides.
// - Where there are too few tiles to fill the chip, blocks along z each take a part of the depth
//   and write a result of their own. conv_finish.cu then adds those up.
//
// cuda_cores.py defines these when it compiles a kernel:
//     TILE_ROWS, TILE_COLUMNS   a block's part of the result
//     THREAD_COLUMNS            a thread's part is THREAD_ROWS × THREAD_COLUMNS
//     VECTOR                    floats in an access to global memory: 4 or 1
//     RESIDENT                  blocks that must fit on a multiprocessor; this caps the registers
#pragma once
#include "implicit.cuh"

constexpr int STEP = 8;  // the depth of a slab
constexpr int THREAD_ROWS = 8;
constexpr int THREADS_DOWN = TILE_ROWS / THREAD_ROWS;
constexpr int THREADS_ACROSS = TILE_COLUMNS / THREAD_COLUMNS;
constexpr int THREADS = THREADS_DOWN * THREADS_ACROSS;

// The result is a struct with `float* values`, its `size`, and `Place find(int row)`: where a row
// starts. This is the usual one, with row after row.
struct RowMajor {
    float* values;
    int size, columns;

    __device__ Place find(int row) const { return {row * columns, true}; }
};

// Copies between registers and memory, in one access. WIDTH is 4 or 1.
template <int WIDTH>
__device__ __forceinline__ void load(float* registers, const float* memory) {
    if constexpr (WIDTH == 4) {
        float4 v = *(const float4*)memory;
        registers[0] = v.x, registers[1] = v.y, registers[2] = v.z, registers[3] = v.w;
    } else {
        registers[0] = *memory;
    }
}

template <int WIDTH>
__device__ __forceinline__ void store(float* memory, const float* registers) {
    if constexpr (WIDTH == 4) {
        *(float4*)memory = make_float4(registers[0], registers[1], registers[2], registers[3]);
    } else {
        *memory = registers[0];
    }
}

// A slab in shared memory, [depth][line]. Four spare floats put the same line at different depths
// into different banks, so that a warp can write them all at once.
template <int LINES>
using Slab = float[STEP][LINES + 4];

// One thread's share of copying slabs: global memory → registers → shared memory. It has one depth
// within the slab and a few lines, chosen so that neighbouring threads read neighbouring addresses.
template <class Matrix, int LINES>
struct Copier {
    static constexpr int LOADS = LINES * STEP / (VECTOR * THREADS);
    static constexpr int ON_A_LINE = STEP / VECTOR;    // threads, if ALONG_DEPTH
    static constexpr int AT_A_DEPTH = THREADS / STEP;  // threads, if not

    const Matrix& matrix;
    typename Matrix::Line lines[LOADS];
    float fetched[LOADS][VECTOR];

    __device__ static int my_depth() {
        return Matrix::ALONG_DEPTH ? threadIdx.x % ON_A_LINE * VECTOR : threadIdx.x / AT_A_DEPTH;
    }

    __device__ static int my_line(int i) {
        return Matrix::ALONG_DEPTH ? (threadIdx.x + i * THREADS) / ON_A_LINE
                                   : (threadIdx.x % AT_A_DEPTH + i * AT_A_DEPTH) * VECTOR;
    }

    // A line past the matrix's edge repeats the last one. Its sums are never stored.
    __device__ __forceinline__ Copier(const Matrix& matrix, int first, int count) : matrix(matrix) {
        int last = count - (Matrix::ALONG_DEPTH ? 1 : VECTOR);
#pragma unroll
        for (int i = 0; i < LOADS; i++) lines[i] = matrix.line(min(first + my_line(i), last));
    }

    // Asks for the slab that starts at depth `start`. From depth `stop` on, it is 0.
    __device__ __forceinline__ void fetch(int start, int stop) {
        int d = start + my_depth();
#pragma unroll
        for (int i = 0; i < LOADS; i++) {
            Place place = matrix.find(lines[i], d);
#pragma unroll
            for (int v = 0; v < VECTOR; v++) fetched[i][v] = 0.0f;
            if (place.exists && d < stop) load<VECTOR>(fetched[i], matrix.values + place.offset);
        }
    }

    __device__ __forceinline__ void put(Slab<LINES>& slab) const {
#pragma unroll
        for (int i = 0; i < LOADS; i++) {
            if constexpr (Matrix::ALONG_DEPTH) {
#pragma unroll
                for (int v = 0; v < VECTOR; v++) slab[my_depth() + v][my_line(i)] = fetched[i][v];
            } else {
                store<VECTOR>(&slab[my_depth()][my_line(i)], fetched[i]);
            }
        }
    }
};

// Where in the tile this thread's row i and column j are. They come in runs of four, for 16-byte
// reads. A warp is 4 threads down and 8 across, so that it reads at most 128 different bytes at a
// time, which is what shared memory can deliver at once.
__device__ __forceinline__ int tile_row(int i) {
    int down = threadIdx.x / 8 % THREADS_DOWN;
    return (i / 4 * THREADS_DOWN + down) * 4 + i % 4;
}

__device__ __forceinline__ int tile_column(int j) {
    int across = threadIdx.x / (8 * THREADS_DOWN) * 8 + threadIdx.x % 8;
    return (j / 4 * THREADS_ACROSS + across) * 4 + j % 4;
}

using Sums = float[THREAD_ROWS][THREAD_COLUMNS];

// At each depth, adds the outer product of this thread's values of A and of B.
__device__ __forceinline__ void accumulate(
    Sums& sums, const Slab<TILE_ROWS>& slab_a, const Slab<TILE_COLUMNS>& slab_b) {
#pragma unroll
    for (int d = 0; d < STEP; d++) {
        float a[THREAD_ROWS], b[THREAD_COLUMNS];
#pragma unroll
        for (int i = 0; i < THREAD_ROWS; i += 4) load<4>(a + i, &slab_a[d][tile_row(i)]);
#pragma unroll
        for (int j = 0; j < THREAD_COLUMNS; j += 4) load<4>(b + j, &slab_b[d][tile_column(j)]);
#pragma unroll
        for (int i = 0; i < THREAD_ROWS; i++)
#pragma unroll
            for (int j = 0; j < THREAD_COLUMNS; j++) sums[i][j] += a[i] * b[j];
    }
}

template <class Result>
__device__ __forceinline__ void store_sums(
    const Sums& sums, const Result& result, int top, int left, int rows, int columns) {
    float* partial = result.values + blockIdx.z * result.size;
#pragma unroll
    for (int i = 0; i < THREAD_ROWS; i++) {
        int row = top + tile_row(i);
        if (row >= rows) continue;
        Place place = result.find(row);
#pragma unroll
        for (int j = 0; j < THREAD_COLUMNS; j += VECTOR) {
            int column = left + tile_column(j);
            if (place.exists && column < columns)
                store<VECTOR>(partial + place.offset + column, &sums[i][j]);
        }
    }
}

// Where tile blockIdx.x starts, in a result with that many columns.
__device__ inline int tiles_across(int columns) {
    return (columns + TILE_COLUMNS - 1) / TILE_COLUMNS;
}

__device__ inline int tile_top(int columns) {
    return blockIdx.x / tiles_across(columns) * TILE_ROWS;
}

__device__ inline int tile_left(int columns) {
    return blockIdx.x % tiles_across(columns) * TILE_COLUMNS;
}

struct NoEpilogue {
    __device__ void operator()(Sums&, int, int) const {}
};

// Computes tile blockIdx.x over part blockIdx.z of the depth. epilogue(sums, the tile's top, its
// left) may change a thread's sums before they are stored.
template <class A, class B, class Result, class Epilogue = NoEpilogue>
__device__ __forceinline__ void multiply(
    const A& a, const B& b, const Result& result, int rows, int columns, int depth,
    Epilogue epilogue = {}) {
    __shared__ __align__(16) Slab<TILE_ROWS> slabs_a[2];
    __shared__ __align__(16) Slab<TILE_COLUMNS> slabs_b[2];

    int top = tile_top(columns), left = tile_left(columns);
    int span = (depth + STEP * gridDim.z - 1) / (STEP * gridDim.z) * STEP;
    int start = blockIdx.z * span, stop = min(start + span, depth);

    Copier<A, TILE_ROWS> copy_a(a, top, rows);
    Copier<B, TILE_COLUMNS> copy_b(b, left, columns);
    Sums sums = {};

    copy_a.fetch(start, stop);
    copy_b.fetch(start, stop);
    for (int d = start, buffer = 0; d < stop; d += STEP, buffer ^= 1) {
        // Slower threads may still be reading the other buffer, but none is reading this one.
        copy_a.put(slabs_a[buffer]);
        copy_b.put(slabs_b[buffer]);
        // The compiler likes to move these loads down among the multiplications, which leaves them
        // less time to arrive. The barrier stops it, as long as the tensors are not __restrict__.
        copy_a.fetch(d + STEP, stop);
        copy_b.fetch(d + STEP, stop);
        __syncthreads();
        accumulate(sums, slabs_a[buffer], slabs_b[buffer]);
    }
    epilogue(sums, top, left);
    store_sums(sums, result, top, left, rows, columns);
}
