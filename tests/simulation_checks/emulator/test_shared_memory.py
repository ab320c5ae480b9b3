"""Dynamic shared memory, asynchronous copies, and the count of bank conflicts."""

import numpy as np
import pytest

from tests.simulation.emulator import EmulatedDevice, KernelFault

# `s` is dynamic shared memory, `x` holds 0, 1, 2, …, and `t` is the thread's number.
COPY = "copy_async(s + 4 * t, x + 4 * t, t % 2); commit_copies();"
BODIES = {
    "awaited": COPY + "wait_for_copies<0>(); __syncthreads(); y[t] = s[4 * (63 - t) + 1];",
    "no_wait": COPY + "__syncthreads(); y[t] = s[4 * t];",
    "no_barrier": COPY + "wait_for_copies<0>(); y[t] = s[4 * (63 - t)];",
    "no_commit": "copy_async(s + 4 * t, x, true); wait_for_copies<0>(); y[t] = s[4 * t];",
    "abandoned": COPY,
    "source_outside": "copy_async(s + 4 * t, x + 4 * t + 4, true); __syncthreads();",
    "global_target": "copy_async(x + 4 * t, y, true);",
    "past_the_end": "s[193 + t] = 1;",
    "half_a_warp": "float d[4] = {}; if (t < 16) mma_bf16(d, 0, 0, 0, 0, 0, 0);",
    "stride_1": "s[t] = 1;",
    "stride_2": "s[2 * t] = 1;",
    "broadcast": "if (t == 0) s[0] = 1; __syncthreads(); y[t] = s[0];",
    "vectors": "((float4*)s)[t] = make_float4(x[0], 1, 2, 3);",
    "matrices": COPY + "wait_for_copies<0>(); __syncthreads();"
    "unsigned m[4]; load_matrices(m, s + t % 8 * 32);",
}
SOURCE = "\n".join(
    f'extern "C" __global__ void {name}(float* x, float* y) {{\n'
    f"int t = threadIdx.x; float* s = (float*)dynamic_shared();\n{body}\n}}"
    for name, body in BODIES.items()
)


def launch(device, name, shared=1024):
    x, y, result = device.allocate(1024), device.allocate(256), np.empty(64, np.float32)
    device.copy_in(x.ptr, np.arange(256, dtype=np.float32))
    kernel = device.compile(SOURCE, list(BODIES))[name]
    device.launch(kernel, (1, 1, 1), (64, 1, 1), [np.uint64(x.ptr), np.uint64(y.ptr)], shared)
    device.copy_out(result, y.ptr)
    return result.tolist()


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("no_wait", "has not been waited for"),
        ("no_barrier", "has not been waited for|never written|race in shared memory"),
        ("no_commit", "has not been waited for"),
        ("abandoned", "ends without waiting"),
        ("source_outside", "out-of-bounds read of 16 bytes at byte 1024"),
        ("global_target", "expected an address in shared memory"),
        ("past_the_end", "out-of-bounds write of 4 bytes at byte 1024 of dynamic shared memory"),
        ("half_a_warp", "not all lanes"),
    ],
)
def test_a_planted_fault_is_caught_and_copies_still_work(device, name, cause):
    with pytest.raises(KernelFault, match=cause):
        launch(device, name)
    assert launch(device, "awaited") == [t % 2 * (4 * t + 1) for t in reversed(range(64))]


def test_a_block_gets_no_more_than_its_card_has():
    launch(EmulatedDevice(capability=(7, 5)), "stride_1", 64 * 1024)
    with pytest.raises(KernelFault, match="exceed the limit"):
        launch(EmulatedDevice(capability=(7, 5)), "stride_1", 64 * 1024 + 1)


@pytest.mark.parametrize(
    ("name", "in_each_warp"),
    [("stride_1", 0), ("stride_2", 1), ("broadcast", 0), ("vectors", 0), ("matrices", 4 * 7)],
)
def test_bank_conflicts_are_counted(name, in_each_warp):
    device = EmulatedDevice(count_conflicts=True)
    launch(device, name)
    assert device.bank_conflicts == 2 * in_each_warp
