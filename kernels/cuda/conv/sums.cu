// Column sums: the first stage of a bias's gradient in float32.
#include "columns.cuh"

// x (rows, columns) → sums (gridDim.y, columns)
extern "C" __global__ void column_sums(
    const float* __restrict__ x, float* __restrict__ sums, int rows, int columns) {
    int column = my_column();
    float sum = sum_column(x, rows, columns, column);
    if (column < columns && threadIdx.y == 0) sums[blockIdx.y * columns + column] = sum;
}
