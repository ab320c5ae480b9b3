"""The backends that tests run on, all in float32."""

import os

import pytest

BACKENDS = ["numpy", "emulator", "gpu"]


def open_backend(name):
    """A fresh backend, or a skip. Besides BACKENDS, "numpy64" is NumPy in float64."""
    if name in ("numpy", "numpy64"):
        from cnnlab.backends.numpy import NumpyBackend

        return NumpyBackend("fp64" if name == "numpy64" else "fp32")

    from cnnlab.backends.cuda import CudaBackend
    from tests.emulator import EmulatedDevice

    return CudaBackend({"emulator": EmulatedDevice, "gpu": _open_gpu}[name]())


def _open_gpu():
    from cnnlab.backends.cuda import NoGpu, open_gpu

    try:
        return open_gpu()
    except NoGpu as error:
        reason = str(error)
    if os.environ.get("CNNLAB_TEST_GPU") == "1":
        pytest.fail(f"CNNLAB_TEST_GPU=1, but {reason}", pytrace=False)
    pytest.skip(reason)
