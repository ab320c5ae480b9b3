"""Pools and upsampling, with 16 bytes for a thread where the arrays allow it, against NumPy's."""

from unittest.mock import patch

import numpy as np
import pytest

from cnnlab.backends.cuda.ops.pool import add_bias
from cnnlab.backends.geometry import Geometry
from cnnlab.backends.numpy import NumpyBackend
from tests.backends.cuda.rounding import activations, check_activations, floats
from tests.devices import open_backend

POOLS = [Geometry.of((7, 6), (2, 2), (2, 2), "valid"), Geometry.of((7, 6), (3, 3), (2, 2), (1, 1))]


def results(ops, upload, channels):
    """Eighths, so that both sides have the same winners, and many windows have a tie."""
    rng = np.random.default_rng(0)

    def eighths(*size):
        return upload(rng.integers(-8, 9, (2, *size, channels)) / 8)

    x = eighths(7, 6)
    for pool in POOLS:
        y, winners = ops.max_pool(x, pool)
        dy = eighths(*pool.output)
        yield from (y, ops.max_pool_backward(dy, winners, pool))
        yield from (ops.avg_pool(x, pool), ops.avg_pool_backward(dy, pool))
    for factor, bilinear in (2, False), (3, True):
        yield ops.upsample(x, factor, bilinear)
        yield ops.upsample_backward(eighths(7 * factor, 6 * factor), factor, bilinear)


@pytest.mark.parametrize(
    ("precision", "channels", "width"), [("fp32", 12, 4), ("bf16", 24, 8), ("bf16", 12, 1)]
)
@pytest.mark.parametrize("device", ["emulator", "gpu"])
def test_both_directions(device, precision, channels, width):
    gpu, cpu = open_backend(device, precision), NumpyBackend("fp64")
    with patch.object(gpu.device, "launch", wraps=gpu.device.launch) as launch, cpu.working():
        ours = results(gpu, lambda values: activations(gpu, values), channels)
        for found, expected in zip(ours, results(cpu, np.array, channels), strict=True):
            check_activations(gpu, found, expected)
    _, blocks, threads, _ = launch.call_args.args
    assert blocks[0] == -(-found.size // (width * threads[0]))


@pytest.mark.parametrize("start", [0, 1], ids=["aligned", "between_boundaries"])
@pytest.mark.parametrize("device", ["emulator", "gpu"])
def test_a_transposed_convolutions_bias(device, start):
    gpu, rng = open_backend(device, "bf16"), np.random.default_rng(0)
    y, b = rng.integers(-8, 9, (2, 5, 3, 16)) / 8, rng.integers(-8, 9, 17) / 8
    some = slice(start, start + 16)
    found = add_bias(gpu.gpu, activations(gpu, y), floats(gpu, b)[some])
    check_activations(gpu, found, y + b[some])
