"""Checks the backends on this very machine, against a float64 training pass on NumPy."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from cnnlab import layers as L
from cnnlab.backends import BackendName, Precision, cuda
from cnnlab.backends.cuda.selftest import tiled_against_plain
from cnnlab.model import Model

FLOAT32_TOLERANCE = 1e-3


class Check(NamedTuple):
    name: str
    difference: float
    tolerance: float = FLOAT32_TOLERANCE

    @property
    def passed(self) -> bool:
        return self.difference <= self.tolerance  # NaN does not pass


def numpy_checks() -> Iterator[Check]:
    yield Check("NumPy's gradients in fp32", _gradient_difference("numpy", "fp32"))


def cuda_checks() -> Iterator[Check]:
    yield Check("the tiled convolution against the plain one", tiled_against_plain(cuda.open_gpu()))
    yield Check("the GPU's gradients in fp32", _gradient_difference("cuda", "fp32"))


def _gradient_difference(backend: BackendName, precision: Precision) -> float:
    """The largest ‖gradient − reference‖ / ‖reference‖ among a small network's parameters."""
    layers = [
        *(L.Conv(32), L.ReLU(), L.MaxPool(2)),
        *(L.Conv(32, bias=False), L.BatchNorm(), L.GELU(), L.AvgPool(2)),
        *(L.Flatten(), L.Dropout(0.25), L.Dense(5)),
    ]
    generator = np.random.default_rng(0)
    x, y = generator.standard_normal((16, 8, 8, 3)), generator.integers(5, size=16)
    _, got = Model(layers, x.shape[1:], backend=backend, precision=precision).gradients(x, y)
    _, wanted = Model(layers, x.shape[1:], backend="numpy", precision="fp64").gradients(x, y)
    norm = np.linalg.norm
    return float(np.max([norm(got[name] - wanted[name]) / norm(wanted[name]) for name in wanted]))
