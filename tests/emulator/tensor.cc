// The instructions around tensor cores: mma, ldmatrix and cp.async. test_layouts.py holds the
// first two against NVIDIA's own description of them.
#include <array>
#include <cstring>
#include <deque>

#include "halves.h"
#include "runtime.h"

namespace emulator {
namespace {

// ---- mma ----

struct Mma {
    float* sums;
    unsigned a[4], b[2];
};

const auto FP16_VALUES = [] {
    std::array<float, 65536> values;
    for (int bits = 0; bits < 65536; bits++) values[bits] = from_fp16(bits);
    return values;
}();

template <bool BF16>
void multiply_lanes(void* const* lanes) {
    auto value = [](unsigned short bits) { return BF16 ? from_bf16(bits) : FP16_VALUES[bits]; };
    using Row = float __attribute__((vector_size(32)));
    float a[16][16];
    Row b[16], sums[16];  // b is [depth][column]
    for (int lane = 0; lane < WARP; lane++) {
        const Mma& mine = *static_cast<Mma*>(lanes[lane]);
        int line = lane / 4, pair = lane % 4 * 2;
#pragma GCC unroll 2
        for (int half = 0; half < 2; half++) {
#pragma GCC unroll 4
            for (int i = 0; i < 4; i++)
                a[line + i % 2 * 8][i / 2 * 8 + pair + half] = value(mine.a[i] >> 16 * half);
            for (int i = 0; i < 2; i++)
                b[i * 8 + pair + half][line] = value(mine.b[i] >> 16 * half);
        }
    }
    for (int row = 0; row < 16; row++) {
        Row sum = {};
#pragma GCC unroll 16
        for (int d = 0; d < 16; d++) sum += a[row][d] * b[d];
        sums[row] = sum;
    }
    for (int lane = 0; lane < WARP; lane++) {
        float* mine = static_cast<Mma*>(lanes[lane])->sums;
#pragma GCC unroll 4
        for (int i = 0; i < 4; i++) mine[i] += sums[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
    }
}

// ---- ldmatrix ----

struct Load {
    unsigned* pairs;
    unsigned short row[8];
};

template <bool TRANSPOSED>
void share_out_rows(void* const* lanes) {
    for (int lane = 0; lane < WARP; lane++) {
        for (int matrix = 0; matrix < 4; matrix++) {
            auto at = [&](int row, int column) -> unsigned {
                if (TRANSPOSED) std::swap(row, column);
                return static_cast<Load*>(lanes[8 * matrix + row])->row[column];
            };
            int row = lane / 4, column = lane % 4 * 2;
            unsigned pair = at(row, column) | at(row, column + 1) << 16;
            static_cast<Load*>(lanes[lane])->pairs[matrix] = pair;
        }
    }
}

// ---- cp.async ----

struct Copy {
    void* target;
    char bytes[16];
    int group;
};

struct Copies {
    std::deque<Copy> pending;
    int groups = 0;  // that have been committed
};

Copies copies[MAX_THREADS];

Copies& my_copies() { return copies[thread_of(now.stamp)]; }

}  // namespace

#define CALLER __builtin_return_address(0)

void mma(bool bf16, float* sums, unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0,
         unsigned b1) {
    Mma operands = {sums, {a0, a1, a2, a3}, {b0, b1}};
    whole_warp(bf16 ? multiply_lanes<true> : multiply_lanes<false>, &operands, CALLER);
}

void load_matrices(unsigned* pairs, const void* row, bool transposed) {
    check_chunk(row, true, false, CALLER);
    Load operands = {pairs, {}};
    memcpy(operands.row, row, 16);
    whole_warp(transposed ? share_out_rows<true> : share_out_rows<false>, &operands, CALLER);
}

// The bytes land as late as they may: at the wait. Until then their place is NaN, and off limits.
void copy_async(void* shared, const void* global, bool exists) {
    Copy copy = {shared, {}, my_copies().groups};
    if (exists) {
        check_chunk(global, false, false, CALLER);
        memcpy(copy.bytes, global, 16);
    }
    check_chunk(shared, true, true, CALLER);
    set_in_flight(shared, true);
    memset(shared, 0xFF, 16);
    my_copies().pending.push_back(copy);
}

void commit_copies() { my_copies().groups++; }

void wait_for_copies(int spared) {
    auto& [pending, groups] = my_copies();
    for (; !pending.empty() && pending.front().group < groups - spared; pending.pop_front()) {
        memcpy(pending.front().target, pending.front().bytes, 16);
        set_in_flight(pending.front().target, false);
    }
}

bool forget_copies() {
    bool any = !my_copies().pending.empty();
    my_copies().pending.clear();
    return any;
}

}  // namespace emulator
