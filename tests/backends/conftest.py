"""Every op test runs on every backend. `-k gpu` picks one; `-k "not emulator"` drops one."""

import zlib

import numpy as np
import pytest

from tests.backends.bench import Bench
from tests.devices import BACKENDS, open_backend


@pytest.fixture(params=["numpy64", "kernels", *BACKENDS])
def backend(request):
    backend = open_backend(request.param)
    with backend.working():
        yield backend


@pytest.fixture(autouse=True)
def _every_layer_moves(large_scores):
    pass


@pytest.fixture
def bench(backend, request):
    """Its random values depend on the test function alone, so all backends get the same."""
    return Bench(backend, np.random.default_rng(zlib.crc32(request.node.originalname.encode())))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(call):
    """Gives all skips one place, so that "no GPU" takes one line of the summary, not sixty."""
    report = yield
    if report.skipped and call.when == "setup":
        report.longrepr = (__file__, 1, report.longrepr[2])
    return report
