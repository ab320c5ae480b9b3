import pytest

from tests.devices import open_backend


@pytest.fixture(params=["emulator", "gpu"])
def gpu(request):
    """A CUDA backend on each kind of device."""
    return open_backend(request.param)
