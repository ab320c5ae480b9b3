"""A test that asks for `device` runs in both orders of threads, and on both kinds of fiber."""

import pytest

from tests.simulation.emulator import EmulatedDevice


@pytest.fixture(params=["forwards", "backwards", "portable"])
def device(request):
    return EmulatedDevice(
        reverse=request.param == "backwards", portable_fibers=request.param == "portable"
    )
