// The matrices that Muon works on. One launch takes them all.
#pragma once
#include "common.cuh"

// A convolution's filters W (rows, columns), which begin at `start` in the flat buffers.
// Newton-Schulz works on X (height, width): their update, transposed if that makes it wide, and
// filled up with zeros to multiples of 8. Zeros stay zeros in all its products. The X of all
// matrices lie one after another in one array, and so do their squares (height, height).
struct Matrix {
    int start, rows;
    Divisor columns;
    int height;
    Divisor width;
    int x_start, square_start;
    float lr_factor, weight_decay;
};
