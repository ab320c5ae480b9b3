// The matrix product of implicit.cuh on tensor cores: 16-bit factors, float32 sums.
//
// Why it is fast:
// - One mma instruction of a warp does 16·8·16 multiplications. All else here is to keep it fed.
// - A block computes one tile of the result, from slabs of A and B in shared memory (slabs.cuh).
//   A warp keeps up to 64×64 sums in registers, so that 8 reads of a slab serve 32 mma.
// - Loads run ahead at both levels. While one slab is multiplied, the next ones are on their way
//   from global memory. While one slice of 16 depths is multiplied, the next is read from its slab.
// - The sums leave through shared memory, which sorts them into whole rows for global memory.
// - Where there are too few tiles to fill the chip, blocks along z each take a part of the depth
//   and write a result of their own. conv_finish.cu then adds those up.
//
// A matrix is "narrow" if its channels are not a multiple of 8, as with 10 classes, or if it does
// not start at a multiple of 16 bytes. Tensors have no padded channels, so it is gathered value by
// value and padded only in shared memory, which is slower.
//
// The two largest tiles use nearly all 255 registers of a thread. test_nvrtc.py sees that none is
// spilled, but another version of NVRTC may spill a few.
//
// tensor_cores.py defines these when it compiles a kernel:
//     TILE_ROWS, TILE_COLUMNS    a block's part of the result
//     WARPS_DOWN, WARPS_ACROSS   how its warps share that
//     STAGES                     slabs of each matrix in shared memory
//     NARROW_A, NARROW_B         whether that matrix is gathered value by value
//     SKIPPING                   whether it leaves out the products with padding (skipping.cuh)
//     RESIDENT                   blocks that must fit on a multiprocessor; this caps the registers
#pragma once
#include "epilogue.cuh"
#include "slabs.cuh"
#include "tensor_core.cuh"

constexpr int WARP_ROWS = TILE_ROWS / WARPS_DOWN;
constexpr int WARP_COLUMNS = TILE_COLUMNS / WARPS_ACROSS;
constexpr int SLICES = STEP / 16;
constexpr int A_BYTES = TILE_ROWS * ROW_BYTES;  // a stage is a slab of A, then one of B
constexpr int STAGE_BYTES = A_BYTES + TILE_COLUMNS * ROW_BYTES;

// Once the slabs are used up, their memory holds the tile's sums.
using TileBoard = Board<TILE_COLUMNS>;
static_assert(TILE_ROWS * TILE_COLUMNS * sizeof(float) <= STAGES * STAGE_BYTES);
__device__ __forceinline__ TileBoard tile_board() { return {(float*)dynamic_shared()}; }

// Tile blockIdx.x of a result.
struct Tile {
    int rows, columns;  // of the whole result
    int top, left;

    __device__ Tile(int rows, int columns) : rows(rows), columns(columns) {
        int across = (columns + TILE_COLUMNS - 1) / TILE_COLUMNS;
        top = blockIdx.x / across * TILE_ROWS;
        left = blockIdx.x % across * TILE_COLUMNS;
    }

    // Where a value goes in an array (rows, gridDim.y, columns). skipping.cuh has the middle axis.
    __device__ int offset(int row, int column) const {
        return (row * gridDim.y + blockIdx.y) * columns + column;
    }
};

// Where in the tile this warp's part starts.
__device__ __forceinline__ int warp_top() { return threadIdx.x / WARP / WARPS_ACROSS * WARP_ROWS; }
__device__ __forceinline__ int warp_left() {
    return threadIdx.x / WARP % WARPS_ACROSS * WARP_COLUMNS;
}

// A warp's lines of A and of B at 16 depths.
struct Slice {
    unsigned a[WARP_ROWS / 16][4], b[WARP_COLUMNS / 16][4];
};

// A warp's part of the result. Of each 16×8 piece, lane l holds two neighbours in row l / 4 and
// two in the row 8 below.
struct Sums {
    float pieces[WARP_ROWS / 16][WARP_COLUMNS / 8][4] = {};
    float of_a[WARP_ROWS / 16][4] = {};  // Σ over the depth of A alone

    __device__ __forceinline__ void add_product(const Slice& slice) {
#pragma unroll
        for (int i = 0; i < WARP_ROWS / 16; i++)
#pragma unroll
            for (int j = 0; j < WARP_COLUMNS / 16; j++) {
                mma(pieces[i][2 * j], slice.a[i], slice.b[j][0], slice.b[j][1]);
                mma(pieces[i][2 * j + 1], slice.a[i], slice.b[j][2], slice.b[j][3]);
            }
    }

    // A sum is a product with ones.
    __device__ __forceinline__ void add_a(const Slice& slice) {
#pragma unroll
        for (int i = 0; i < WARP_ROWS / 16; i++) mma(of_a[i], slice.a[i], ONES, ONES);
    }

    __device__ __forceinline__ void put_on(TileBoard board) const {
        int row = warp_top() + threadIdx.x % WARP / 4, column = warp_left() + threadIdx.x % 4 * 2;
#pragma unroll
        for (int i = 0; i < WARP_ROWS / 8; i++)
#pragma unroll
            for (int j = 0; j < WARP_COLUMNS / 8; j++) {
                const float* pair = pieces[i / 2][j] + i % 2 * 2;
                *(float2*)board.at(row + 8 * i, column + 8 * j) = make_float2(pair[0], pair[1]);
            }
    }

    __device__ __forceinline__ void store_sums_of_a(float* sums, const Tile& tile) const {
#pragma unroll
        for (int i = 0; i < WARP_ROWS / 8; i++) {
            int row = tile.top + warp_top() + threadIdx.x % WARP / 4 + 8 * i;
            if (threadIdx.x % 4 == 0 && row < tile.rows) sums[row] = of_a[i / 2][i % 2 * 2];
        }
    }
};

// Waits until the oldest slabs on their way have arrived, from all threads.
__device__ __forceinline__ void await_next_stage() {
    if constexpr (ASYNCHRONOUS) wait_for_copies<STAGES - 2>();
    __syncthreads();
}

// Computes the tile over part blockIdx.z of the depth, and leaves it on the tile_board.
// `sums_of_a`, unless null, gets the sum of each row of A over that part.
template <class A, class B>
__device__ __forceinline__ void multiply(
    const A& a, const B& b, const Tile& tile, int depth, float* sums_of_a = nullptr) {
    int span = ((depth + STEP - 1) / STEP + gridDim.z - 1) / gridDim.z * STEP;
    int start = blockIdx.z * span, stop = min(start + span, depth);
    bool summing_a = sums_of_a && tile.left == 0;

    char* stages = dynamic_shared();
    auto copy_a = make_copier<NARROW_A, TILE_ROWS>(a, tile.top, tile.rows);
    auto copy_b = make_copier<NARROW_B, TILE_COLUMNS>(b, tile.left, tile.columns);
    auto complete_copy = [&](int stage) {
        copy_a.put(stages + stage);
        copy_b.put(stages + stage + A_BYTES);
        if constexpr (ASYNCHRONOUS) commit_copies();
    };

    // mma wants A's four 8×8 matrices with the lines changing first, and B's with the depth.
    int first = threadIdx.x & 8, second = threadIdx.x / 2 & 8;
    Reader<A::ALONG_DEPTH> reader_a(warp_top() + first, second);
    Reader<B::ALONG_DEPTH> reader_b(warp_left() + second, first);
    Slice slices[2];
    auto read_slice = [&](int stage, int i) {
        reader_a.read(slices[i % 2].a, stage, i);
        reader_b.read(slices[i % 2].b, stage + A_BYTES, i);
    };

    // Fill all stages but one.
#pragma unroll 1
    for (int i = 0; i < STAGES - 1; i++) {
        copy_a.fetch(stages + i * STAGE_BYTES, start + i * STEP, stop);
        copy_b.fetch(stages + i * STAGE_BYTES + A_BYTES, start + i * STEP, stop);
        complete_copy(i * STAGE_BYTES);
    }
    int reading = 0, writing = (STAGES - 1) * STAGE_BYTES;  // the stages form a ring
    await_next_stage();
    read_slice(reading, 0);

    Sums sums;
#pragma unroll 1
    for (int d = start; d < stop; d += STEP) {
        int ahead = d + (STAGES - 1) * STEP;
#pragma unroll
        for (int i = 0; i < SLICES; i++) {
            if (i == SLICES - 1) {
                // The last slice is already in registers. So past this barrier nobody reads the
                // stage any more, and it can be written again.
                complete_copy(writing);
                await_next_stage();
                writing = reading;
                reading = reading == (STAGES - 1) * STAGE_BYTES ? 0 : reading + STAGE_BYTES;
            }
            read_slice(reading, (i + 1) % SLICES);
            sums.add_product(slices[i % 2]);
            if (summing_a) sums.add_a(slices[i % 2]);
            // Spread among the slices, the address arithmetic runs while tensor cores are busy.
            if (i == 0) copy_a.fetch(stages + writing, ahead, stop);
            if (i == 1) copy_b.fetch(stages + writing + A_BYTES, ahead, stop);
        }
    }

    // Slabs of zeros from past the end are still arriving where the board is about to be.
    if constexpr (ASYNCHRONOUS) wait_for_copies<0>();
    __syncthreads();
    sums.put_on(tile_board());
    if (summing_a && warp_left() == 0) sums.store_sums_of_a(sums_of_a, tile);
    __syncthreads();
}

// Calls use(row, column, run) for each of this thread's runs (epilogue.cuh) of the finished tile.
template <class Use>
__device__ __forceinline__ void for_each_run(const Tile& tile, Use use) {
    int column = tile.left + TileBoard::my_column();
    int rows = column < tile.columns ? min(TILE_ROWS, tile.rows - tile.top) : 0;
#pragma unroll 1
    for (int row = TileBoard::my_row(); row < rows; row += THREADS / TileBoard::RUNS) {
        float run[RUN];
        tile_board().get(run, row);
        use(tile.top + row, column, run);
    }
}

// Stores the tile as it is, as result blockIdx.z of `partials`.
__device__ __forceinline__ void store_partial(float* partials, const Tile& tile) {
    float* partial = partials + blockIdx.z * tile.rows * gridDim.y * tile.columns;
    for_each_run(tile, [&](int row, int column, float* run) {
        store_run(partial + tile.offset(row, column), run, tile.columns - column);
    });
}
