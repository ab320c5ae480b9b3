// The instructions that feed tensor cores: ldmatrix and cp.async. test_layouts.py holds the first
// against NVIDIA's own description of it.
#include <cstring>
#include <deque>

#include "runtime.h"

namespace emulator {
namespace {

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
