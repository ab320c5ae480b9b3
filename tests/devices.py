"""The backends that tests run on."""

import os
from functools import partial

import pytest

from cnnlab.backends import cuda
from cnnlab.backends.cpu import CpuBackend, NoKernels, library
from cnnlab.backends.cuda import CudaBackend, NoGpu, open_gpu
from cnnlab.backends.numpy import NumpyBackend
from cnnlab.support.errors import OptionError
from tests.needs import missing
from tests.simulation.emulator import EmulatedDevice

BACKENDS = ["numpy", "emulator", "gpu"]


def open_backend(name, precision="fp32"):
    """A fresh backend, or a skip. Besides BACKENDS, there are "numpy64" and "kernels"."""
    if name in ("numpy", "numpy64"):
        return NumpyBackend("fp64" if name == "numpy64" else "fp32")
    if name == "kernels":
        return CpuBackend(kernels())
    return {"emulator": _open_emulator, "gpu": _open_gpu}[name](precision)


def kernels():
    """The CPU's compiled kernels, or a skip."""
    try:
        return library.load()
    except NoKernels as error:
        missing(f"there are no compiled kernels, because {error}")


def use_backend(monkeypatch, name, precision="fp32"):
    """What to pass as a model's `backend=`, so that it runs on that one of BACKENDS. Or a skip."""
    if name == "emulator":
        monkeypatch.setattr(cuda, "open_gpu", partial(CudaBackend, EmulatedDevice()))
    elif name == "gpu":
        _open_gpu(precision)
    return "numpy" if name == "numpy" else "cuda"


def _open_emulator(precision):
    return CudaBackend(EmulatedDevice(), precision)


def _open_gpu(precision):
    try:
        return open_gpu(precision)
    except OptionError as error:  # an older card
        pytest.skip(error.problem)
    except NoGpu as error:
        reason = str(error)
    if os.environ.get("CNNLAB_TEST_GPU") == "1":
        pytest.fail(f"CNNLAB_TEST_GPU=1, but {reason}", pytrace=False)
    pytest.skip(reason)
