"""open_gpu and CupyDevice, over a stand-in for CuPy that runs kernels on the emulator."""

import ctypes
import functools
import importlib
import re
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

from cnnlab.backends import cuda
from cnnlab.backends.cuda import NoGpu, open_gpu, probe, source
from cnnlab.backends.geometry import Geometry
from cnnlab.errors import Error
from tests.emulator import EmulatedDevice
from tests.needs import missing

CUPY_DEVICE = "cnnlab.backends.cuda.cupy_device"


class CudaError(RuntimeError):
    def __init__(self, status, message="cudaErrorSomething: it went wrong\nat length"):
        super().__init__(message)
        self.status = status


def stand_in(emulator):
    """The parts of CuPy that cupy_device.py uses. A copy happens only once it is waited for."""
    queued = []

    def copy(target, source, size, direction, stream):
        assert stream == 7
        on_device = {1: target, 2: source}[direction]
        emulator.copy_out(np.empty(size, np.uint8), on_device)  # fails if it is the host's
        queued.append((target, source, size))

    def synchronize():
        while queued:
            ctypes.memmove(*queued.pop(0))

    def function(kernel):
        def call(grid, block, arguments, *, shared_mem):
            assert shared_mem <= call.max_dynamic_shared_size_bytes
            launch(kernel, grid, block, arguments, shared_mem)

        call.max_dynamic_shared_size_bytes = 48 * 1024
        return call

    def launch(kernel, grid, block, arguments, shared):
        assert type(arguments) is tuple
        assert all(isinstance(value, np.ndarray) == bool(value.dtype.names) for value in arguments)
        emulator.launch(kernel, grid, block, [value[()] for value in arguments], shared)

    def module(*, code, options):
        assert options == source.OPTIONS
        names = re.findall(r"__global__ void (?:__launch_bounds__\(.*?\)\s+)?(\w+)\(", code)
        kernels = emulator.compile(code, names)
        return SimpleNamespace(get_function=lambda name: function(kernels[name]))

    card = {"name": b"Test Card", "major": 6, "minor": 1, "multiProcessorCount": 20}
    card["sharedMemPerBlockOptin"] = emulator.shared_limit
    runtime = SimpleNamespace(
        getDevice=lambda: 0,
        getDeviceProperties=lambda number: card,
        memGetInfo=lambda: (1000, 8000),
        memcpyAsync=copy,
        memcpyHostToDevice=1,
        memcpyDeviceToHost=2,
    )
    stream = SimpleNamespace(ptr=7, synchronize=synchronize)
    return SimpleNamespace(
        RawModule=module,
        get_default_memory_pool=lambda: SimpleNamespace(total_bytes=lambda: 24),
        cuda=SimpleNamespace(
            runtime=runtime, alloc=emulator.allocate, get_current_stream=lambda: stream
        ),
    )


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
    module = stand_in(EmulatedDevice(memory=1 << 20))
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
    assert (gpu.name, gpu.describe(), gpu.memory_limit()) == ("cuda", "Test Card", 1024)
    assert (gpu.device.capability, gpu.device.multiprocessors) == ((6, 1), 20)
    x = gpu.upload(np.arange(4, dtype=np.float32).reshape(1, 2, 2, 1))
    assert gpu.download(gpu.avg_pool(x, Geometry.of((2, 2), (2, 2), (2, 2), "valid"))) == 1.5


def test_a_kernel_is_allowed_the_shared_memory_that_it_asks_for(cupy):
    device = open_gpu().device
    assert device.shared_limit == 227 * 1024
    kernel = device.compile('extern "C" __global__ void idle() {}', ["idle"])["idle"]
    device.launch(kernel, (1, 1, 1), (1, 1, 1), [], shared=96 * 1024)
    assert kernel.max_dynamic_shared_size_bytes == 96 * 1024


def test_backends_share_the_device(cupy):
    first, second = open_gpu(), open_gpu()
    assert first is not second
    assert first.device is second.device


def test_out_of_memory_stays_a_memory_error(cupy):
    with pytest.raises(MemoryError):
        open_gpu().zeros((1 << 20,))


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
    fake = stand_in(Mock())
    for ours, theirs in [
        (fake, real),
        (fake.cuda, real.cuda),
        (fake.cuda.runtime, real.cuda.runtime),
        (fake.cuda.get_current_stream(), real.cuda.Stream.null),
        (fake.get_default_memory_pool(), real.get_default_memory_pool()),
    ]:
        assert set(vars(ours)) <= set(dir(theirs))
    assert hasattr(real.RawKernel, "max_dynamic_shared_size_bytes")
    assert "shared_mem" in real.RawKernel.__call__.__doc__
    runtime = real.cuda.runtime
    assert (runtime.memcpyHostToDevice, runtime.memcpyDeviceToHost) == (1, 2)
    assert "InsufficientDriver" in str(runtime.CUDARuntimeError(probe._OLD_DRIVER))
    assert "NoDevice" in str(runtime.CUDARuntimeError(probe._NO_DEVICE))
    assert "StubLibrary" in str(runtime.CUDARuntimeError(probe._STUB_DRIVER))
