// Each sample's random numbers, and what batch.cu and augment.cu both make of them.
#pragma once
#include "random.cuh"
#include "window.cuh"

enum Flip { NEVER, RANDOM, ALTERNATE };

// The options of Augment (cnnlab/backends/augmentation.py), and the key of their random numbers.
struct Augment {
    unsigned key;
    Flip flip;
    int shift;
    bool reflect;
    int cutout;
    float crop;
};

// A batch of vectors has H = W = 1. Each image is shared among that many `blocks`.
struct BatchShape {
    int H;
    Divisor W;
    int C;
    Divisor blocks;
};

// The random numbers of the image in that row of the data set.
struct Draws {
    unsigned key;

    __device__ Draws(const Augment& a, int epoch, int row)
        : key(random_bits(random_bits(a.key, epoch), row)) {}

    __device__ unsigned operator()(int i) const { return random_bits(key, i); }
    __device__ float from_0_to_1(int i) const { return random_bits(key, i) / 4294967296.0f; }
};

__device__ inline bool is_flipped(const Augment& a, int epoch, int row) {
    switch (a.flip) {
        case NEVER: return false;
        case RANDOM: return Draws(a, epoch, row)(0) % 2;
        case ALTERNATE: return (epoch + Draws(a, 0, row)(0)) % 2;
    }
    no_such_case();
}

// What happens to an image along one of its axes: `number` is 0 for down and 1 for across.
struct Axis {
    int size, shift = 0, first_cut = 0;

    __device__ Axis(int size, int number, const Augment& a, Draws draw) : size(size) {
        if (a.shift) shift = (int)(draw(1 + number) % (2 * a.shift + 1)) - a.shift;
        if (a.cutout) first_cut = (int)(draw(3 + number) % size) - a.cutout / 2;
    }

    // The cell that `cell` shows. Without `reflect` it may be outside. A shift is less than the
    // size, so one reflection at each edge is enough: −1 shows 1, and `size` shows size − 2.
    __device__ int source(int cell, bool reflect) const {
        cell += shift;
        return reflect ? min(abs(cell), 2 * (size - 1) - cell) : cell;
    }
};

// Where the sample at that position of the order is stored. Of a streamed data set the GPU holds
// only a ring of that many rows, which is filled in order (batch.py). Otherwise `ring` is 0.
__device__ inline long long place_of(int position, const int* order, int ring) {
    return ring ? position % ring : order[position];
}
