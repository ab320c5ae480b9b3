// Fetching the next piece of work from memory while this one is computed.
//
// Memory is slow, but it can deliver while the processor does arithmetic, if it is asked early.
// So the long inner loops each ask for one cache line in every step, from a list of what is next.
#pragma once

#include "vectors.h"

// Cache lines to ask for, `step` bytes apart.
struct Stream {
    uintptr_t address;
    Int step;

    // Asks again and again for a line that is there already, so that a loop needs no other case.
    static Stream idle(const void* near) { return Stream{uintptr_t(near), 0}; }

    // The address may be any, as nothing is read.
    INLINE void fetch() {
        __builtin_prefetch((const void*)address, 0, 2);
        address += step;
    }
};

class Lookahead {
    static constexpr Int MOST_RANGES = 12;
    struct Range {
        uintptr_t next, end;
    };
    Range ranges[MOST_RANGES];
    Int count, done;
    Int steps;  // that the loops have made since the list was started
    Int pace;   // bytes in a step

public:
    void reset() { count = done = steps = 0; }

    // fill() lists what comes next. Asking faster than memory can deliver would hold up the loops,
    // so the list is spread over a little fewer steps than the last piece of work took.
    template <class Fill>
    void start(Fill fill) {
        count = done = 0;
        fill();
        Int bytes = 0;
        for (Int i = 0; i < count; i++) bytes += ranges[i].end - ranges[i].next;
        pace = min(divide_up(bytes + bytes / 8, steps + 1), 64);
        steps = 0;
    }

    // Lists the values from `begin` to `end` of an array, unless that is null or listed already.
    void add(const float* array, Int begin, Int end) {
        if (!array || begin >= end || count == MOST_RANGES) return;
        Range range{uintptr_t(array + begin), uintptr_t(array + end)};
        for (Int i = 0; i < count; i++) {
            if (ranges[i].next == range.next) return;
        }
        ranges[count++] = range;
    }

    // For a loop of that many steps.
    INLINE Stream take(Int loop_steps) {
        steps += loop_steps;
        if (done == count) return Stream::idle(this);
        Range& range = ranges[done];
        Stream stream{range.next, pace};
        range.next += pace * loop_steps;
        if (range.next >= range.end) done++;
        return stream;
    }
};
