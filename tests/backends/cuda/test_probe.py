"""open_gpu and CupyDevice, over a stand-in for CuPy that runs kernels on the emulator."""

import functools
import importlib
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

from cnnlab import memory
from cnnlab.backends import cuda
from cnnlab.backends.cuda import NoGpu, open_gpu, probe
from cnnlab.backends.geometry import Geometry
from cnnlab.cluster import Cluster
from cnnlab.errors import Error, RunError
from tests.backends.cuda.cupy_stand_in import OUT_OF_MEMORY, CudaError, StandIn
from tests.backends.cuda.small_run import calls_of, images, outcome, trainer
from tests.emulator import EmulatedDevice
from tests.needs import missing

CUPY_DEVICE = "cnnlab.backends.cuda.cupy_device"


@pytest.fixture
def fresh(monkeypatch):
    """A machine with CuPy and a driver, not yet probed. Nothing of it outlives the test."""
    monkeypatch.setattr(probe, "find_spec", lambda name: object())
    monkeypatch.setattr(probe, "_has_driver", lambda: True)
    uncached = probe._working_device.__wrapped__
    monkeypatch.setattr(probe, "_working_device", functools.cache(uncached))
    monkeypatch.setattr(cuda, "cupy_device", None, raising=False)
    monkeypatch.setitem(sys.modules, CUPY_DEVICE, None)
    del sys.modules[CUPY_DEVICE]


@pytest.fixture
def cupy(fresh, monkeypatch):
    module = StandIn(EmulatedDevice(memory=1 << 20))
    monkeypatch.setitem(sys.modules, "cupy", module)
    return module


def refusal():
    with pytest.raises(NoGpu) as caught:
        open_gpu()
    assert isinstance(caught.value, Error)
    assert "\n" not in str(caught.value)
    return str(caught.value), caught.value.fix


def test_a_working_gpu(cupy):
    gpu = open_gpu()
    assert (gpu.name, gpu.describe()) == ("cuda", "Test Card")
    limit = gpu.memory_limit()
    gpu.zeros((1000,))  # the pools keep these blocks, which are still ours to use
    graph = gpu.device.capture(lambda: gpu.zeros((2000,)))
    assert gpu.memory_limit() >= limit > (1 << 20) - 1024
    graph.launch()
    assert (gpu.device.capability, gpu.device.multiprocessors) == ((6, 1), 20)
    x = gpu.upload(np.arange(4, dtype=np.float32).reshape(1, 2, 2, 1))
    assert gpu.download(gpu.avg_pool(x, Geometry.of((2, 2), (2, 2), (2, 2), "valid"))) == 1.5


def test_a_kernel_is_allowed_the_shared_memory_that_it_asks_for(cupy):
    device = open_gpu().device
    assert device.shared_limit == 227 * 1024
    kernel = device.compile('extern "C" __global__ void idle() {}', ["idle"])["idle"]
    device.launch(kernel, (1, 1, 1), (1, 1, 1), [], shared=96 * 1024)
    assert kernel.max_dynamic_shared_size_bytes == 96 * 1024


def test_a_streamed_and_replayed_run_equals_an_eager_one(cupy, monkeypatch):
    eager, replayed = trainer("cuda", replays=False), trainer("cuda")
    eager.fit(*images(14), epochs=2)
    monkeypatch.setattr(memory, "SAFE_SHARE", 0)
    replayed.fit(*images(14), epochs=2)
    assert outcome(replayed) == outcome(eager)
    assert cupy._emulator.replays == 6
    assert cupy.cuda.get_current_stream().ptr == 0


def test_graphs_share_a_pool_that_replaces_the_cached_blocks_and_ends_with_them(cupy):
    gpu, emulator = open_gpu(), cupy._emulator
    work = functools.partial(gpu.zeros, (10_000,))
    work()
    first = gpu.device.capture(work)
    second = gpu.device.capture(work, sharing=first)
    del first
    assert 40_000 < emulator.allocated < 41_000
    second.launch()
    del second
    assert emulator.allocated < 1000


def test_a_spoilt_capture_gives_its_own_error_and_leaves_the_device_usable(cupy):
    gpu = open_gpu()
    x = gpu.zeros((4,))
    with pytest.raises(CudaError, match="CaptureUnsupported"):
        gpu.device.capture(lambda: gpu.download(x))
    gpu.device.capture(lambda: gpu.zeros((4,))).launch()
    assert not gpu.download(x).any()


def test_a_users_layer_shares_our_memory_and_our_stream(cupy):
    gpu = open_gpu()
    x = gpu.zeros((2, 3))
    with gpu.working():
        assert gpu.xp is cupy and cupy.cuda.get_current_stream().ptr != 0
        gpu.to_xp(x[1:])[...] = 1, 2, 3
        y = gpu.from_xp(gpu.to_xp(x).T)
    assert gpu.download(y).tolist() == [[0, 1], [0, 2], [0, 3]]


def test_the_users_current_stream_is_left_alone(cupy):
    theirs = cupy.cuda.Stream()
    theirs.use()
    open_gpu().zeros((4,))
    assert cupy.cuda.get_current_stream() is theirs


def test_backends_share_the_device(cupy):
    first, second = open_gpu(), open_gpu()
    assert first is not second
    assert first.device is second.device


def test_out_of_memory_stays_a_memory_error(cupy):
    with pytest.raises(MemoryError):
        open_gpu().zeros((1 << 20,))


def test_a_capture_does_not_make_room_by_freeing_what_its_kernels_use(cupy, monkeypatch):
    gpu = open_gpu()
    first = gpu.device.capture(lambda: gpu.zeros((100_000,)))
    tries = calls_of(monkeypatch, cupy._emulator, "allocate")
    with pytest.raises(MemoryError, match="800,000 more bytes"):
        gpu.device.capture(lambda: gpu.zeros((200_000,)), sharing=first)
    assert len(tries) == 1
    first.launch()


def test_a_graph_keeps_the_blocks_that_its_pool_lets_go_of(cupy):
    gpu = open_gpu()
    graph = gpu.device.capture(lambda: gpu.zeros((1000,)))
    graph.pool.blocks.free_all_blocks()  # as CuPy does on reaching CUPY_GPU_MEMORY_LIMIT
    graph.launch()


def test_other_errors_in_a_capture_are_not_called_out_of_memory(cupy):
    gpu = open_gpu()
    cupy.cuda.Memory = Mock(side_effect=CudaError(700))
    with pytest.raises(CudaError):
        gpu.device.capture(lambda: gpu.zeros((4,)))


def test_a_fit_whose_capture_runs_out_of_memory_says_so(cupy):
    training = trainer("cuda")
    cupy.cuda.Memory = Mock(side_effect=CudaError(OUT_OF_MEMORY))
    with pytest.raises(RunError, match=r"out of memory: .* graph") as caught:
        training.fit(*images(8))
    assert memory.SMALLER_BATCH in str(caught.value)


def test_idle_graphs_make_room_and_are_recorded_again(cupy, monkeypatch):
    gpu = open_gpu()
    total, one, replay = gpu.zeros((1,)), gpu.upload(np.ones(1, np.float32)), gpu.replayer()
    captures = calls_of(monkeypatch, gpu.device, "capture")

    def step():
        gpu.empty((150_000,))  # more than half of the card
        gpu.blend(total, 1, one, 1)

    replay("key", step), replay("key", step)
    gpu.empty((100,))
    replay("key", step)
    assert len(captures) == 1
    gpu.empty((150_000,))
    replay("key", step)
    assert len(captures) == 2 and gpu.download(total) == 4
    with pytest.raises(MemoryError):
        gpu.empty((300_000,))


def test_a_capture_that_runs_out_of_memory_drops_no_graph(cupy):
    gpu = open_gpu()
    replay, small = gpu.replayer(), functools.partial(gpu.zeros, (4,))
    for key in "first", "second", "first":
        replay(key, small)
    with pytest.raises(MemoryError):
        replay("second", lambda: gpu.empty((300_000,)))
    assert list(replay.graphs) == ["first"]


def test_no_cupy(fresh, monkeypatch):
    monkeypatch.setattr(probe, "find_spec", lambda name: None)
    reason, fix = refusal()
    assert reason == "CuPy is not installed"
    assert 'pip install ".[cuda13]"' in fix
    assert 'pip install ".[cuda12]"' in fix


def test_no_driver_is_found_without_the_slow_import(fresh, monkeypatch):
    monkeypatch.setattr(probe, "_has_driver", lambda: False)
    assert refusal()[0] == "no NVIDIA driver is installed"
    assert CUPY_DEVICE not in sys.modules


def test_a_broken_cupy(fresh, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    assert refusal()[0] == "CuPy cannot be imported"


@pytest.mark.parametrize(
    ("status", "reason", "hint"),
    [
        (34, "no NVIDIA driver is installed", "nvidia-smi"),
        (35, "the NVIDIA driver is too old for this CuPy", "cuda12"),
        (100, "the NVIDIA driver finds no device", "CUDA_VISIBLE_DEVICES"),
        (999, "CUDA does not start (cudaErrorSomething: it went wrong)", "nvidia-smi"),
    ],
)
def test_cuda_does_not_start(cupy, status, reason, hint):
    cupy.cuda.runtime.getDevice = Mock(side_effect=CudaError(status))
    found, fix = refusal()
    assert found == reason
    assert hint in fix


def test_a_card_that_the_compiler_does_not_know(cupy):
    cupy.RawModule = Mock(side_effect=Exception("invalid value for --gpu-architecture"))
    reason, fix = refusal()
    assert reason == "CuPy cannot compile for the Test Card (sm_61)"
    assert "Turing" in fix
    assert "--gpu-architecture" in fix


def test_a_kernel_that_does_not_run(cupy):
    cupy.RawModule = Mock()
    cupy.RawModule().get_function().side_effect = CudaError(700)
    assert refusal()[0].startswith("a test kernel does not run on the Test Card (cudaError")


def test_a_kernel_that_does_nothing(cupy):
    cupy.RawModule = Mock()
    assert refusal()[0] == "a test kernel gives wrong answers on the Test Card"


def test_the_real_cupy_has_all_that_the_stand_in_has():
    try:
        real = importlib.import_module("cupy")
    except ImportError:
        missing('CuPy is not installed (pip install ".[cuda13]")')
    fake = StandIn(Mock())
    for ours, theirs in [
        (fake, real),
        (fake.cuda, real.cuda),
        (fake.cuda.runtime, real.cuda.runtime),
        (fake.cuda.get_current_stream(), real.cuda.Stream.null),
        (fake.cuda.Event(disable_timing=True), real.cuda.Event),
        (fake.get_default_memory_pool(), real.get_default_memory_pool()),
    ]:
        assert {name for name in dir(ours) if name[0] != "_"} <= set(dir(theirs))
    assert hasattr(real.RawKernel, "max_dynamic_shared_size_bytes")
    assert "shared_mem" in real.RawKernel.__call__.__doc__
    runtime = real.cuda.runtime
    assert (runtime.memcpyHostToDevice, runtime.memcpyDeviceToHost) == (1, 2)
    assert "InsufficientDriver" in str(runtime.CUDARuntimeError(probe._OLD_DRIVER))
    assert "MemoryAllocation" in str(runtime.CUDARuntimeError(OUT_OF_MEMORY))
    assert "NoDevice" in str(runtime.CUDARuntimeError(probe._NO_DEVICE))
    assert "StubLibrary" in str(runtime.CUDARuntimeError(probe._STUB_DRIVER))


@pytest.fixture
def nccl(cupy, monkeypatch):
    module = Mock(["available", "get_unique_id", "NcclCommunicator", "NCCL_FLOAT32", "NCCL_SUM"])
    monkeypatch.setitem(sys.modules, "cupy.cuda", SimpleNamespace(nccl=module))
    return module


def connect(cupy, rank, others_gpu):
    """As one of two ranks on a host. This rank's GPU is "a"."""
    device = open_gpu().device
    cupy.cuda.Device = lambda number: SimpleNamespace(pci_bus_id="a")
    cluster = Cluster()
    cluster.rank, cluster.size = rank, 2
    cluster.gather = lambda own: [own, (own[0], others_gpu)]
    cluster.broadcast = lambda value: "rank 0's id" if rank else value
    return device, device.connect(cluster)


@pytest.mark.parametrize("rank", [0, 1])
def test_nccl_sums_in_place_on_the_steps_stream(cupy, nccl, rank):
    nccl.get_unique_id.return_value = "rank 0's id"
    device, add_up = connect(cupy, rank, "b")
    nccl.NcclCommunicator.assert_called_once_with(2, "rank 0's id", rank)
    assert nccl.get_unique_id.called == (rank == 0)
    add_up(4096, 7)
    nccl.NcclCommunicator().allReduce.assert_called_once_with(
        4096, 4096, 7, nccl.NCCL_FLOAT32, nccl.NCCL_SUM, device._stream.ptr
    )


@pytest.mark.parametrize(("available", "cause"), [(True, "2 ranks for 1 GPU"), (False, "nccl13")])
def test_ranks_that_cannot_use_nccl(cupy, nccl, available, cause):
    nccl.available = available
    with pytest.raises(Error, match=cause):
        connect(cupy, 0, "a")
