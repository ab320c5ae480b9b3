// Muon's step. cnnlab/optim/optimizers.py explains the formulas, and matrices.cuh the layout.
//
// The products of Newton-Schulz are here in their textbook form, which float32 uses. In 16 bits,
// mma_muon.cu computes the same on tensor cores.
#include "columns.cuh"
#include "loss_scale.cuh"
#include "matrices.cuh"
#include "real.cuh"

// ---- Before and after Newton-Schulz. blockIdx.x is the matrix, seen as one long column. ----

// What Newton-Schulz starts from, given the velocity of this step.
__device__ inline float direction(float g, float v, float momentum, bool nesterov) {
    return nesterov ? g + momentum * v : v;
}

// V ← momentum · V + G. squares (matrices, 2, gridDim.y) gets parts of ‖X‖² and of ‖W‖².
extern "C" __global__ void muon_velocity(
    const float* __restrict__ weights, const float* __restrict__ gradients,
    float* __restrict__ velocity, double* __restrict__ squares, const Matrix* __restrict__ table,
    MAY_BE_NULL const float* __restrict__ loss_scale, float momentum, bool nesterov) {
    Matrix m = table[blockIdx.x];
    float unscale = unscale_of(loss_scale);
    int stop = unscale == 0.0f ? 0 : m.start + m.rows * m.columns;  // a skipped step moves nothing
    double of_x = 0, of_w = 0;
#pragma unroll 4
    for (int i = m.start + first_row(); i < stop; i += row_step()) {
        float g = unscale * gradients[i], v = velocity[i] = momentum * velocity[i] + g;
        double x = direction(g, v, momentum, nesterov), w = weights[i];
        of_x += x * x, of_w += w * w;
    }
    of_x = sum_down_block(of_x), of_w = sum_down_block(of_w);
    if (threadIdx.y > 0) return;
    squares[2 * blockIdx.x * gridDim.y + blockIdx.y] = of_x;
    squares[(2 * blockIdx.x + 1) * gridDim.y + blockIdx.y] = of_w;
}

// ‖X‖ if `which` is 0, and ‖W‖ if it is 1. Each block adds up the parts for itself.
__device__ inline float norm_from(const double* squares, int which) {
    const double* parts = squares + (2 * blockIdx.x + which) * gridDim.y;
    return sqrt(sum_down_block(threadIdx.y < gridDim.y ? parts[threadIdx.y] : 0.0));
}

// X ← X / (‖X‖ + 10⁻⁷)
extern "C" __global__ void muon_start(
    const float* __restrict__ gradients, const float* __restrict__ velocity,
    const double* __restrict__ squares, real* __restrict__ x, const Matrix* __restrict__ table,
    MAY_BE_NULL const float* __restrict__ loss_scale, float momentum, bool nesterov) {
    Matrix m = table[blockIdx.x];
    float unscale = unscale_of(loss_scale), factor = 1.0f / (norm_from(squares, 0) + 1e-7f);
    bool transposed = m.rows > m.columns;
#pragma unroll 4
    for (int j = first_row(); j < m.height * m.width; j += row_step()) {
        int row = transposed ? j % m.width : j / m.width;
        int column = transposed ? j / m.width : j % m.width, i = m.start + row * m.columns + column;
        float value = 0.0f;
        if (row < m.rows && column < m.columns)
            value = direction(unscale * gradients[i], velocity[i], momentum, nesterov);
        x[m.x_start + j] = to_real(factor * value);
    }
}

// W ← W (1 − lr · weight_decay) − lr · X, after W ← W √rows / ‖W‖ if it is to `renormalize`.
extern "C" __global__ void muon_update(
    float* __restrict__ weights, MAY_BE_NULL real* __restrict__ mirror,
    const double* __restrict__ squares, const real* __restrict__ x,
    const Matrix* __restrict__ table, const Tick* __restrict__ clock,
    MAY_BE_NULL const float* __restrict__ loss_scale, bool renormalize) {
    if (unscale_of(loss_scale) == 0.0f) return;
    Matrix m = table[blockIdx.x];
    float norm = norm_from(squares, 1), lr = clock->lr * m.lr_factor;
    float keep = (renormalize && norm ? sqrtf(m.rows) / norm : 1.0f) * (1.0f - lr * m.weight_decay);
#pragma unroll 4
    for (int j = first_row(); j < m.rows * m.columns; j += row_step()) {
        int row = j / m.columns, column = j % m.columns, i = m.start + j;
        int place = m.rows > m.columns ? column * m.width + row : row * m.width + column;
        weights[i] = keep * weights[i] - lr * to_float(x[m.x_start + place]);
        if (mirror) mirror[i] = to_real(weights[i]);
    }
}

// ---- The products. blockIdx.y is the matrix, and blockIdx.x a square tile of its result. ----

constexpr int SIDE = 16;  // of a tile, which has a thread for each value

// result[row, column] = keep · old[row, column] + take · Σ over d of a[row, d] · b(d, column)
template <class B>
__device__ inline void multiply_tile(
    const real* a, B b, const real* old, real* result, int rows, int columns, int depth, float keep,
    float take) {
    __shared__ float of_a[SIDE][SIDE], of_b[SIDE][SIDE];
    int across = (columns + SIDE - 1) / SIDE, x = threadIdx.x, y = threadIdx.y;
    int top = blockIdx.x / across * SIDE, row = top + y, column = blockIdx.x % across * SIDE + x;
    if (top >= rows) return;  // the grid is that of the largest matrix
    float sum = 0.0f;
    for (int first = 0; first < depth; first += SIDE) {
        // Each thread loads one value of each factor, and then uses 16 of each.
        of_a[y][x] = row < rows && first + x < depth ? to_float(a[row * depth + first + x]) : 0.0f;
        of_b[y][x] = column < columns && first + y < depth ? to_float(b(first + y, column)) : 0.0f;
        __syncthreads();
        for (int d = 0; d < SIDE; d++) sum += of_a[y][d] * of_b[d][x];
        __syncthreads();
    }
    if (row >= rows || column >= columns) return;
    int i = row * columns + column;
    result[i] = to_real(take * sum + (keep == 0.0f ? 0.0f : keep * to_float(old[i])));
}

// result = keep · M + take · M Mᵀ, where M is each X, or else each square. For an X, keep is 0.
extern "C" __global__ void times_transpose(
    const real* all, real* result, const Matrix* table, bool is_square, float keep, float take) {
    Matrix m = table[blockIdx.y];
    const real* a = all + (is_square ? m.square_start : m.x_start);
    int depth = is_square ? m.height : m.width.value;
    auto transposed = [&](int d, int column) { return a[column * depth + d]; };
    multiply_tile(a, transposed, a, result + m.square_start, m.height, m.height, depth, keep, take);
}

// result = keep · X + B X, where B is a square.
extern "C" __global__ void times_x(
    const real* squares, const real* all_x, real* result, const Matrix* table, float keep) {
    Matrix m = table[blockIdx.y];
    const real* x = all_x + m.x_start;
    auto as_it_is = [&](int d, int column) { return x[d * m.width + column]; };
    const real* b = squares + m.square_start;
    multiply_tile(b, as_it_is, x, result + m.x_start, m.height, m.width, m.height, keep, 1.0f);
}
