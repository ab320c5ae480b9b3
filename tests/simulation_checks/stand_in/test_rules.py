"""The stand-in holds plain CuPy code to CUDA's rules. It runs inside `scripts/stand-in`."""

import time

import numpy as np
import pytest

from tests.devices import open_backend
from tests.simulation import stand_in
from tests.simulation.stand_in import calls

FILL = """
extern "C" __global__ void __launch_bounds__(64) fill(int* x, int value) { x[threadIdx.x] = value; }
"""


@pytest.fixture(params=["gpu"])
def cupy(request):
    if not stand_in.is_active():
        pytest.skip("it needs a stand-in card")
    cupy = open_backend(request.param).xp
    cupy.cuda.runtime.deviceSynchronize()  # an earlier test's work would be a rival
    return cupy


@pytest.fixture
def fill(cupy):
    kernel = cupy.RawKernel(FILL, "fill")
    return lambda x, value, threads=4: kernel((1,), (threads,), (x, np.int32(value)))


def refused(work, complaint):
    with pytest.raises(RuntimeError):
        work()
    assert complaint in calls.complaints[-1]


def test_its_name_says_what_it_is(cupy):
    assert cupy.cuda.runtime.getDeviceProperties(0)["name"].startswith(b"Stand-in for a")


def test_a_launch_is_held_to_the_cubins_bounds(cupy, fill):
    x = cupy.empty(128, np.int32)
    fill(x, 1, threads=64)
    refused(lambda: fill(x, 1, threads=128), "more than its 64 threads")


def test_work_runs_only_when_the_host_waits(cupy, fill):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x, seen = cupy.empty(4, np.int32), cupy.cuda.alloc_pinned_memory(16)
        values = np.frombuffer(seen, np.int32, 4)
        values[:] = 0
        fill(x, 7)
        x.data.copy_to_host_async(seen.ptr, 16, stream)
        assert not values.any()
        stream.synchronize()
    assert values.tolist() == [7] * 4


@pytest.mark.parametrize("waits", [True, False])
def test_two_streams_need_a_wait_between_them(cupy, fill, waits):
    x = cupy.empty(4, np.int32)
    first, second = (cupy.cuda.Stream(non_blocking=True) for _ in range(2))
    with first:
        fill(x, 1)
    if waits:
        second.wait_event(first.record())
    with second:
        fill(x, 2)
    if waits:
        second.synchronize()
        assert x.get().tolist() == [2] * 4
    else:
        refused(cupy.cuda.runtime.deviceSynchronize, "race between streams")


def test_a_capture_records_and_runs_nothing(cupy, fill):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        fill(x := cupy.empty(4, np.int32), 1)
        stream.begin_capture()
        fill(x, 2)
        graph = stream.end_capture()
        assert x.get().tolist() == [1] * 4
        graph.launch()
        assert x.get().tolist() == [2] * 4


def test_a_capture_is_spoilt_by_the_default_stream(cupy, fill):
    x, stream = cupy.empty(4, np.int32), cupy.cuda.Stream()
    stream.begin_capture()
    refused(lambda: fill(x, 1), "the default stream was used during a capture")
    with pytest.raises(RuntimeError, match="Invalidated"):
        stream.end_capture()


def test_its_clock_is_made_up(cupy):
    """The tuner needs one. It counts launches, and not how long the emulator took over them."""
    start = cupy.cuda.Stream.null.record()
    time.sleep(0.01)
    (end := cupy.cuda.Stream.null.record()).synchronize()
    assert cupy.cuda.get_elapsed_time(start, end) == 0
