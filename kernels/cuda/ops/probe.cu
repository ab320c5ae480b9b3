// The smallest proof that a GPU works: it compiles, runs, and gives back the right numbers.
#include "common.cuh"

extern "C" __global__ void squares(int* out, int count) {
    int i = thread_index();
    if (i < count) out[i] = i * i;
}
