// Softmax along the rows of a matrix, and a model's final probabilities. One warp a row.
#include "rows.cuh"

// Hands yₖ = exp(xₖ) / Σ exp(x) of this team's row to store(index, yₖ).
template <class Store>
__device__ inline void softmax_of_row(const real* x, int rows, int columns, Store store) {
    if (my_row() >= rows) return;
    int start = my_row() * columns;
    Row row{x + start};
    float largest = first_largest(row, columns).value;
    float sum = sum_of_exponentials(row, columns, largest);
    for (int k = member(); k < columns; k += team_size())
        store(start + k, expf(row[k] - largest) / sum);
}

extern "C" __global__ void softmax(
    const real* __restrict__ x, real* __restrict__ y, int rows, int columns) {
    softmax_of_row(x, rows, columns, [=](int i, float value) { y[i] = to_real(value); });
}

// dxₖ = yₖ (dyₖ − Σ dy y)
extern "C" __global__ void softmax_backward(
    const real* __restrict__ dy, const real* __restrict__ y, real* __restrict__ dx, int rows,
    int columns) {
    if (my_row() >= rows) return;
    int first = my_row() * columns + member(), stop = (my_row() + 1) * columns;
    float dot = 0.0f;
    for (int i = first; i < stop; i += team_size()) dot += to_float(dy[i]) * to_float(y[i]);
    dot = sum_across_team(dot);
    for (int i = first; i < stop; i += team_size())
        dx[i] = to_real(to_float(y[i]) * (to_float(dy[i]) - dot));
}

// Probabilities go to the user and not to another layer, so they stay in float32. In bf16 there is
// nothing between 0.996 and 1.
extern "C" __global__ void softmax_probabilities(
    const real* __restrict__ x, float* __restrict__ y, int rows, int columns) {
    softmax_of_row(x, rows, columns, [=](int i, float value) { y[i] = value; });
}

extern "C" __global__ void sigmoid_probabilities(
    const real* __restrict__ x, float* __restrict__ y, int rows, int columns) {
    if (my_row() >= rows) return;
    for (int i = my_row() * columns + member(); i < (my_row() + 1) * columns; i += team_size())
        y[i] = sigmoid(to_float(x[i]));
}
