"""The backends that tests run on."""

import os
from functools import partial

import pytest

from cnnlab.backends import cuda
from cnnlab.backends.cuda import CudaBackend, NoGpu, open_gpu
from cnnlab.backends.numpy import NumpyBackend
from cnnlab.support.errors import OptionError
from tests.emulator import EmulatedDevice

BACKENDS = ["numpy", "emulator", "gpu"]


def open_backend(name, precision="fp32"):
    """A fresh backend, or a skip. Besides BACKENDS, "numpy64" is NumPy in float64."""
    if name in ("numpy", "numpy64"):
        return NumpyBackend("fp64" if name == "numpy64" else "fp32")
    return {"emulator": _open_emulator, "gpu": _open_gpu}[name](precision)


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
