// Convolution and both of its gradients are matrix products:
//
//     result[row, column] = Σ over d < depth of A[row, d] · B[column, d]
//
// A and B are implicit. They are never built; each is a rule that finds its values in a tensor.
// patches.cuh and phases.cuh hold the rules, and matmul.cuh and mma.cuh the loops that use them.
// A rule never divides: its `/` and `%` are by a Divisor, which multiplies and shifts.
// Nor does it branch: it joins conditions with &, where && might jump.
#pragma once
#include "real.cuh"
#include "window.cuh"

// An implicit matrix is a struct with these members. A "line" is a row of A or a column of B.
//
//     const real* values         the tensor
//     ALONG_DEPTH                whether neighbours in memory share a line; if not, a depth
//     Line line(int i)           what is worth working out once about line i
//     Place find(Line, int d)    where that line's value at depth d is
struct Place {
    int offset;
    bool exists;  // if not, the value is 0: padding
};
