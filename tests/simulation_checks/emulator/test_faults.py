"""The emulator catches each kind of fault, planted in a kernel that is otherwise right."""

import numpy as np
import pytest

from tests.simulation.emulator import EmulatedDevice, KernelFault

# Each has the parameters (float* x, float* y), of 128 values each, and `t` is its thread's number.
BODIES = {
    "read_past_end": "y[t] = x[t + 65];",
    "write_before_start": "y[t - 1] = x[t];",
    "wild_pointer": "y[t] = *(float*)(64ull * (t + 1));",
    "shared_index": "__shared__ float s[2][63]; s[0][t] = x[t];",
    "shared_pointer": "__shared__ float s[64]; float* p = s + (x[0] == 0); p[t] = 1;",
    "local_index": "float a[4] = {}; a[t] = 1; y[t] = a[0];",
    "misaligned_global": "y[t] = ((float4*)(x + 1))[t % 8].x;",
    "misaligned_shared": "__shared__ __align__(16) float s[400]; *(float4*)&s[6 * t] = {};",
    "read_after_write": "__shared__ float s[64]; s[t] = 0; __syncthreads();"
    "s[t] = x[t]; y[t] = s[63 - t];",
    "write_after_read": "__shared__ float s[64]; s[t] = x[t]; __syncthreads();"
    "y[t] = s[0]; if (t == 63) s[0] = 1;",
    "write_after_write": "__shared__ float s; s = x[t];",
    "other_warp": "__shared__ float s[64]; s[t] = 0; __syncthreads();"
    "s[t] = x[t]; __syncwarp(); y[t] = s[t ^ 32];",
    "lane_outside_mask": "__shared__ float s[64]; s[t] = 0; __syncthreads();"
    "s[t] = x[t]; __syncwarp(t & 16 ? 0xffff0000 : 0xffff); y[t] = s[t ^ 16];",
    "first_reader_writes": "float v = x[0]; v += __shfl_xor_sync(~0u, v, 1); if (t == 0) x[0] = v;",
    "never_written": "__shared__ float s[64]; if (t) s[t] = 1; __syncthreads(); y[t] = s[0];",
    "same_address": "y[t / 2] = x[t];",
    "shift_in_place": "x[t] = x[t + 1];",
    "byte_in_word": "if (t == 0) y[0] = 1; if (t == 1) ((char*)y)[2] = 1;",
    "skipped_barrier": "if (t < 40) __syncthreads();",
    "two_barriers": "if (t < 32) { __syncthreads(); y[t] = 1; }\nelse { __syncthreads(); }",
    "skipped_shuffle": "if (t % 2) y[t] = __shfl_xor_sync(~0u, x[t], 2); __syncthreads();",
    "not_in_mask": "y[t] = __shfl_sync(1u, x[t], 0);",
    "too_much_shared": "__shared__ float a[8192], b[4097]; a[t] = b[t] = 1;",
    "division": "y[t] = 7 / (t - 5);",
    "between_blocks": "y[t] = x[t];",
    "left_by_a_block": "__shared__ float s[64]; if (blockIdx.x == 0) s[t] = 1; else y[t] = s[t];",
    "copy": "y[t] = x[t];",
}
SOURCE = "\n".join(
    f'extern "C" __global__ void {name}(float* x, float* y) {{\nint t = threadIdx.x;\n{body}\n}}'
    for name, body in BODIES.items()
)
BOUNDED = """
#define THREADS (2 * 32)
extern "C" __global__ void __launch_bounds__(THREADS, 2) bounded() {}
"""


def launch(device, name, grid=(1, 1, 1), block=(64, 1, 1), arguments=None):
    x, y = device.allocate(512), device.allocate(512)
    device.copy_in(x.ptr, np.arange(128, dtype=np.float32))
    arguments = arguments or [np.uint64(x.ptr), np.uint64(y.ptr)]
    device.launch(device.compile(SOURCE, list(BODIES))[name], grid, block, arguments)
    result = np.empty(128, np.float32)
    device.copy_out(result, y.ptr)
    return result


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("read_past_end", r"out-of-bounds read of 4 bytes at byte 512 of an allocation"),
        ("write_before_start", r"out-of-bounds write of 4 bytes at byte -4 of an allocation"),
        ("wild_pointer", "out-of-bounds read at 0x.*near no allocation"),
        ("shared_index", "out-of-bounds index 63"),
        ("shared_pointer", "out-of-bounds write of 4 bytes at byte 256 of shared 's'"),
        ("local_index", "out-of-bounds index"),
        ("misaligned_global", "misaligned access at byte .* of an allocation"),
        ("misaligned_shared", "misaligned access at byte .* of shared 's'"),
        ("read_after_write", "race in shared memory"),
        ("write_after_read", "race in shared memory"),
        ("write_after_write", "race in shared memory: it writes .* wrote"),
        ("other_warp", "race in shared memory"),
        ("lane_outside_mask", "race in shared memory"),
        ("first_reader_writes", "race in global memory: it writes .* read"),
        ("never_written", "never written: byte 0 of shared 's'"),
        ("same_address", "race in global memory: it writes .* wrote"),
        ("shift_in_place", "race in global memory"),
        ("byte_in_word", "race in global memory"),
        ("skipped_barrier", r"barrier that not all threads reach: .*\(40, 0, 0\) has returned"),
        ("two_barriers", r"barrier that not all threads reach: .*\(32, 0, 0\) waits at another"),
        ("skipped_shuffle", "not all lanes of its mask reach"),
        ("not_in_mask", "leaves out its own lane"),
        ("too_much_shared", "49156 bytes of static shared memory exceed 48 KB"),
        ("division", "division by zero"),
    ],
)
def test_a_planted_fault_is_caught_and_the_device_lives_on(device, name, cause):
    with pytest.raises(KernelFault, match=cause):
        launch(device, name)
    assert launch(device, "copy")[:64].tolist() == list(range(64))


def test_a_report_names_kernel_block_thread_and_line(device):
    with pytest.raises(KernelFault) as caught:
        launch(device, "read_past_end")
    first, second = str(caught.value).splitlines()
    assert first.startswith("read_past_end, block (0, 0, 0), thread (63, 0, 0): ")
    assert second == "source.cu:3: y[t] = x[t + 65];"


def test_blocks_race_though_they_run_one_after_another(device):
    with pytest.raises(KernelFault, match="race in global memory") as caught:
        launch(device, "between_blocks", grid=(1, 2, 1))
    assert "block (0, 0, 0)" in str(caught.value)
    assert "block (0, 1, 0)" in str(caught.value)


def test_a_block_inherits_no_shared_memory(device):
    with pytest.raises(KernelFault, match=r"block \(1, 0, 0\).*never written"):
        launch(device, "left_by_a_block", grid=(2, 1, 1))


def test_freed_memory_is_out_of_reach(device):
    stale = device.allocate(512).ptr
    y = device.allocate(512)
    with pytest.raises(KernelFault, match="read of freed memory"):
        launch(device, "copy", arguments=[np.uint64(stale), np.uint64(y.ptr)])
    with pytest.raises(KernelFault, match="copy of freed memory"):
        device.copy_in(stale, np.zeros(1))


def test_an_allocation_ends_at_its_last_byte(device):
    x, y = device.allocate(255), device.allocate(256)
    with pytest.raises(KernelFault, match="out-of-bounds read of 4 bytes at byte 252"):
        launch(device, "copy", arguments=[np.uint64(x.ptr), np.uint64(y.ptr)])
    with pytest.raises(KernelFault, match="out-of-bounds copy"):
        device.copy_in(x.ptr, np.zeros(64, np.float32))
    with pytest.raises(KernelFault, match="out-of-bounds copy"):
        device.copy_out(np.zeros(64, np.float32), y.ptr + 4)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([np.uint64(0)], "takes 2 arguments, but got 1"),
        ([np.uint64(0), np.uint32(0)], "argument 1 must be 8 bytes of pointer"),
        ([np.float64(0), np.uint64(0)], "argument 0 must be 8 bytes of pointer"),
        ([np.uint64(0), 0], "argument 1 is int"),
    ],
)
def test_arguments_must_fit_the_parameters(arguments, cause):
    with pytest.raises(KernelFault, match=f"copy: {cause}"):
        launch(EmulatedDevice(), "copy", arguments=arguments)


@pytest.mark.parametrize(
    ("grid", "block", "cause"),
    [
        ((1, 65536, 1), (1, 1, 1), "the grid"),
        ((1, 1, 65536), (1, 1, 1), "the grid"),
        ((0, 1, 1), (1, 1, 1), "the grid"),
        ((1, 1, 1), (1, 1, 65), "the block"),
        ((1, 1, 1), (33, 32, 1), "more than 1024 threads"),
    ],
)
def test_a_launch_must_keep_to_the_limits_of_cuda(grid, block, cause):
    with pytest.raises(KernelFault, match=cause):
        launch(EmulatedDevice(), "copy", grid, block)


def test_a_launch_must_keep_to_its_launch_bounds():
    device = EmulatedDevice()
    kernel = device.compile(BOUNDED, ["bounded"])["bounded"]
    device.launch(kernel, (1, 1, 1), (64, 1, 1), [])
    with pytest.raises(KernelFault, match="more than 64 threads"):
        device.launch(kernel, (1, 1, 1), (65, 1, 1), [])
