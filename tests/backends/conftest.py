"""Every op test runs on every backend. `-k gpu` picks one; `-k "not emulator"` drops one."""

import zlib

import numpy as np
import pytest

from tests.backends.bench import Bench
from tests.devices import BACKENDS, open_backend


@pytest.fixture(params=["numpy64", *BACKENDS])
def backend(request):
    backend = open_backend(request.param)
    with backend.working():
        yield backend


@pytest.fixture
def bench(backend, request):
    """Its random values depend on the test function alone, so all backends get the same."""
    return Bench(backend, np.random.default_rng(zlib.crc32(request.node.originalname.encode())))
