"""Right kernels give CUDA's answers on the emulator, and raise no false alarm."""

import numpy as np
import pytest

from tests.simulation.emulator import CompileError, EmulatedDevice, build

SOURCE = """
#define KERNEL extern "C" __global__ void

KERNEL coordinates(int* out) {
    int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    int thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
    int i = block * blockDim.x * blockDim.y * blockDim.z + thread;
    out[i] = i;
}

template <int SIZE>
__device__ __forceinline__ float sum_over_block(float value) {
    __shared__ float part[SIZE];
    part[threadIdx.x] = value;
    for (int half = SIZE / 2; half; half /= 2) {
        __syncthreads();
        if (threadIdx.x < half) part[threadIdx.x] += part[threadIdx.x + half];
    }
    return part[threadIdx.x];
}

KERNEL block_sums(float* out, const float* __restrict__ x) {
    float sum = sum_over_block<1024>(x[blockIdx.x * 1024 + threadIdx.x]);
    if (threadIdx.x == 0) out[blockIdx.x] = sum;
}

KERNEL shuffles(double* out) {
    int t = threadIdx.x;
    out[t] = __shfl_xor_sync(~0u, t + 1e-9, 5);
    out[64 + t] = __shfl_down_sync(~0u, float(t), 3);
    out[128 + t] = __shfl_sync(~0u, -t, 7);
    out[192 + t] = __shfl_down_sync(~0u, (long long)t << 40, 1, 8) >> 40;
    out[256 + t] = __shfl_up_sync(~0u, t, 2);
}

KERNEL absent_lane(float* out) { out[threadIdx.x] = __shfl_down_sync(~0u, 1.0f, 1); }

KERNEL neighbours(int* out) {
    __shared__ int in_warp[64];
    int t = threadIdx.x;
    in_warp[t] = t;
    __syncwarp();
    out[t] = in_warp[t ^ 1];
    __syncthreads();
    out[64 + t] = out[63 - t];
}

__constant__ unsigned char SQUARES[] = {0, 1, 4, 9, 16, 25, 36};
KERNEL bytes(unsigned char* out) {
    const unsigned char* table = SQUARES;
    out[threadIdx.x] = table[threadIdx.x];
}

struct Mixed { char small; double large; };
KERNEL arguments(float* out, Mixed mixed, int i, float f) {
    *(float4*)out = make_float4(mixed.small, mixed.large, i, f);
}

KERNEL functions(double* out, float four, float nan) {
    static_assert(alignof(float2) == 8 && alignof(float4) == 16, "as in CUDA");
    double values[] = {rsqrtf(four), __expf(four - 4), max(four, nan), min(nan, four),
                       double(min(-1, 2)), double(isfinite(nan)), __int_as_float(0x40400000),
                       double(__float_as_int(four)), double(__umulhi(0xC0000000u, 8))};
    out[threadIdx.x] = values[threadIdx.x];
}

KERNEL turns(int* out) {
    out[blockIdx.x * blockDim.x + threadIdx.x] = emulator::next_turn();
}
"""
# Only code that the checks do not see can watch the order of the threads.
TURN_COUNTER = """
namespace emulator {
__attribute__((no_sanitize("thread"), noinline)) int next_turn() {
    static int turn;
    return turn++ % 80;
}
}
"""
NAMES = [line.split()[1].partition("(")[0] for line in SOURCE.splitlines() if line[:6] == "KERNEL"]


def run(device, name, grid, block, count, dtype, *arguments):
    out = np.empty(count, dtype)
    memory = device.allocate(out.nbytes)
    kernel = device.compile(TURN_COUNTER + SOURCE, NAMES)[name]
    device.launch(kernel, grid, block, [np.uint64(memory.ptr), *arguments])
    device.copy_out(out, memory.ptr)
    return out.tolist()


def run_block(device, name, threads, count, dtype, *arguments):
    return run(device, name, (1, 1, 1), (threads, 1, 1), count, dtype, *arguments)


def test_every_thread_of_a_three_dimensional_launch_runs_once(device):
    assert run(device, "coordinates", (2, 3, 4), (5, 3, 3), 1080, np.int32) == list(range(1080))


def test_threads_run_in_either_order(device):
    turns = run(device, "turns", (2, 1, 1), (40, 1, 1), 80, np.int32)
    assert turns == sorted(range(80), reverse=device.reverse)


def test_the_largest_block_sums_through_shared_memory(device):
    x = np.arange(3 * 1024, dtype=np.float32)
    memory = device.allocate(x.nbytes)
    device.copy_in(memory.ptr, x)
    sums = run(device, "block_sums", (3, 1, 1), (1024, 1, 1), 3, np.float32, np.uint64(memory.ptr))
    assert sums == x.reshape(3, -1).sum(axis=1).tolist()


def test_shuffles_move_32_and_64_bits_within_a_warp(device):
    xor, down, one, narrow, up = np.reshape(run_block(device, "shuffles", 64, 320, float), (5, 64))
    t = np.arange(64)
    assert (xor == (t ^ 5) + 1e-9).all()
    assert (down == np.where(t % 32 < 29, t + 3, t)).all()
    assert (one == -(t // 32 * 32 + 7)).all()
    assert (narrow == np.where(t % 8 < 7, t + 1, t)).all()
    assert (up == np.where(t % 32 >= 2, t - 2, t)).all()


def test_a_shuffle_from_an_absent_lane_gives_nan(device):
    np.testing.assert_equal(run_block(device, "absent_lane", 3, 3, np.float32), [1, 1, np.nan])


def test_barriers_order_shared_and_global_memory(device):
    swapped = [t ^ 1 for t in range(64)]
    assert run_block(device, "neighbours", 64, 128, np.int32) == swapped + swapped[::-1]


def test_threads_may_write_neighbouring_bytes(device):
    assert run_block(device, "bytes", 7, 7, np.uint8) == [t * t for t in range(7)]


def test_a_struct_goes_by_value(device):
    mixed = np.array((3, 0.5), np.dtype([("small", "i1"), ("large", "f8")], align=True))[()]
    out = run_block(device, "arguments", 1, 4, np.float32, mixed, np.int32(-7), np.float32(2.5))
    assert out == [3, 0.5, -7, 2.5]


def test_the_functions_of_cuda(device):
    out = run_block(device, "functions", 9, 9, float, np.float32(4), np.float32("nan"))
    assert out == [0.5, 1, 4, 4, -1, 0, 3, 0x40800000, 6]


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_fresh_memory_is_aligned_and_full_of_nan(dtype):
    device, values = EmulatedDevice(), np.zeros(5, dtype)
    memory = device.allocate(values.nbytes)
    device.copy_out(values, memory.ptr)
    assert np.isnan(values).all()
    assert memory.ptr % 256 == 0


def test_memory_runs_out_and_comes_back():
    device = EmulatedDevice(memory=1000)
    first = device.allocate(600)
    with pytest.raises(MemoryError):
        device.allocate(600)
    del first
    assert device.allocate(1000).ptr


def test_a_compile_error_names_the_line():
    with pytest.raises(CompileError, match=r"source\.cu:2.*unheard_of"):
        EmulatedDevice().compile('extern "C" __global__ void f() {\nunheard_of(); }', ["f"])


def test_a_source_is_compiled_once(monkeypatch):
    EmulatedDevice()
    runtime = build.build_runtime(False)
    library = build.build_kernels(TURN_COUNTER + SOURCE, NAMES, runtime)
    monkeypatch.setattr(build, "run", lambda *command, cwd: pytest.fail("compiled"))
    assert build.build_kernels(TURN_COUNTER + SOURCE, NAMES, runtime) == library
    with pytest.raises(pytest.fail.Exception, match="compiled"):
        build.build_kernels(TURN_COUNTER + SOURCE + "// changed", NAMES, runtime)
