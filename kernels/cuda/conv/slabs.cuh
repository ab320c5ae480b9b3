// How slabs of A and B get from global memory into shared memory, and from there into the
// registers that tensor cores read. mma.cuh has the loop around this.
//
// A slab is some lines of a matrix at 64 depths. It is stored as rows of 64 values that are
// neighbours in global memory, whichever way the matrix lies there, so nothing is transposed while
// copying. A row is 8 chunks of 16 bytes, and spans all the banks of shared memory once.
//
//                       a row is                   its chunks run along
//     ALONG_DEPTH       a line                     the depth
//     otherwise         64 lines at one depth      the lines
#pragma once
#include "implicit.cuh"

constexpr int STEP = 64;  // the depth of a slab
constexpr int CHUNK = 8;  // values
constexpr int ROW_BYTES = 128;
constexpr int THREADS = WARPS_DOWN * WARPS_ACROSS * WARP;
constexpr bool ASYNCHRONOUS = __CUDA_ARCH__ >= 800;  // whether the GPU has copy_async

// Where a chunk is. A copy writes 8 chunks of one row at a time, but load_matrices reads the same
// chunk of 8 rows, which would all lie in the same banks and take 8 turns. So each row keeps its
// chunks in another order (a "swizzle"), and either access takes one turn.
__device__ __forceinline__ int chunk_offset(int row, int chunk) {
    return row * ROW_BYTES + (chunk ^ (row & 7)) * 16;
}

// One thread's share of copying slabs, a chunk at a time. Eight neighbouring threads take a row.
template <class Matrix, int LINES>
struct WideCopier {
    static constexpr int ROWS_AT_ONCE = THREADS / 8;
    static constexpr int COPIES = LINES / ROWS_AT_ONCE;

    const Matrix& matrix;
    typename Matrix::Line lines[COPIES];
    uint4 fetched[COPIES];  // only without copy_async

    __device__ static int my_line(int i) {
        return Matrix::ALONG_DEPTH ? threadIdx.x / 8 + i * ROWS_AT_ONCE
                                   : threadIdx.x % 8 * CHUNK + i * ROWS_AT_ONCE / STEP * STEP;
    }

    __device__ static int my_depth(int i) {
        return Matrix::ALONG_DEPTH ? threadIdx.x % 8 * CHUNK
                                   : threadIdx.x / 8 + i * ROWS_AT_ONCE % STEP;
    }

    __device__ static char* my_chunk(char* slab, int i) {
        return slab + chunk_offset(threadIdx.x / 8, threadIdx.x % 8) + i * ROWS_AT_ONCE * ROW_BYTES;
    }

    // A line past the matrix's edge repeats the last one. Its sums are never stored.
    __device__ __forceinline__ WideCopier(const Matrix& matrix, int first, int count)
        : matrix(matrix) {
        int last = count - (Matrix::ALONG_DEPTH ? 1 : CHUNK);
#pragma unroll
        for (int i = 0; i < COPIES; i++) lines[i] = matrix.line(min(first + my_line(i), last));
    }

    // Asks for the slab that starts at depth `start`. From depth `stop` on, it is 0.
    __device__ __forceinline__ void fetch(char* slab, int start, int stop) {
#pragma unroll
        for (int i = 0; i < COPIES; i++) {
            int d = start + my_depth(i);
            Place place = matrix.find(lines[i], d);
            const real* source = matrix.values + (unsigned)place.offset;
            bool exists = place.exists & (d < stop);
            if constexpr (ASYNCHRONOUS)
                copy_async(my_chunk(slab, i), source, exists);
            else
                fetched[i] = exists ? *(const uint4*)source : make_uint4(0, 0, 0, 0);
        }
    }

    // Without copy_async, the chunks wait in registers until here, so that they have time to come.
    __device__ __forceinline__ void put(char* slab) const {
        if constexpr (!ASYNCHRONOUS) {
#pragma unroll
            for (int i = 0; i < COPIES; i++) *(uint4*)my_chunk(slab, i) = fetched[i];
        }
    }
};

// The same for a tensor whose channels are not a multiple of 8, such as 3 colours or 10 classes.
// A chunk's values may then lie apart, and are gathered one by one. Such a matrix seldom fills a
// row. A warp takes the same chunk of 32 rows, so that it can skip an empty one as a whole.
template <class Matrix, int LINES>
struct NarrowCopier {
    const Matrix& matrix;
    int first, count;

    __device__ __forceinline__ unsigned bits_at(int line, int d, int stop) const {
        Place place = matrix.find(matrix.line(line), d);
        return place.exists & (line < count) & (d < stop) ? matrix.values[place.offset].bits : 0;
    }

    __device__ __forceinline__ uint4 gather(int line, int d, int stop) const {
        unsigned pairs[CHUNK / 2] = {};
        if (line < count && d < stop) {
#pragma unroll
            for (int j = 0; j < CHUNK; j++) {
                int along = Matrix::ALONG_DEPTH ? j : 0;
                pairs[j / 2] |= bits_at(line + j - along, d + along, stop) << j % 2 * 16;
            }
        }
        return make_uint4(pairs[0], pairs[1], pairs[2], pairs[3]);
    }

    __device__ __forceinline__ void fetch(char* slab, int start, int stop) const {
#pragma unroll 1
        for (unsigned i = threadIdx.x; i < LINES * 8; i += THREADS) {
            int row = i % LINES, chunk = i / LINES;
            int line = Matrix::ALONG_DEPTH ? row : row / STEP * STEP + chunk * CHUNK;
            int d = Matrix::ALONG_DEPTH ? chunk * CHUNK : row % STEP;
            *(uint4*)(slab + chunk_offset(row, chunk)) = gather(first + line, start + d, stop);
        }
    }

    __device__ void put(char*) const {}
};

template <bool NARROW, int LINES, class Matrix>
__device__ __forceinline__ auto make_copier(const Matrix& matrix, int first, int count) {
    if constexpr (NARROW)
        return NarrowCopier<Matrix, LINES>{matrix, first, count};
    else
        return WideCopier<Matrix, LINES>(matrix, first, count);
}

// A warp's view of a slab: squares of 16 lines by 16 depths, each made of four 8×8 matrices.
template <bool ALONG_DEPTH>
struct Reader {
    int offset;  // of the row that this lane points at in the warp's first square

    // The lane points into the 8×8 matrix that starts at this line and depth.
    __device__ __forceinline__ Reader(int line, int d) {
        int row = threadIdx.x % 8;
        offset = ALONG_DEPTH ? chunk_offset(line + row, d / CHUNK)
                             : chunk_offset(line / STEP * STEP + d + row, line % STEP / CHUNK);
    }

    // Square i is at the warp's lines from 16·i on, and at the depths from 16·slice on. A move of
    // 16 along a row is two chunks, or 32 bytes, and passes through the swizzle as an XOR.
    // `slab` is the byte at which the slab starts.
    template <int COUNT>
    __device__ __forceinline__ void read(unsigned (&squares)[COUNT][4], int slab, int slice) const {
        const char* shared = dynamic_shared();
        int first = slab + offset;
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            if constexpr (ALONG_DEPTH)
                load_matrices(squares[i], shared + (first ^ slice * 32) + i * 16 * ROW_BYTES);
            else
                load_matrices_transposed(squares[i],
                                         shared + (first ^ i * 32) + slice * 16 * ROW_BYTES);
        }
    }
};
