"""Checks the backends on this very machine, against a float64 training pass on NumPy."""

from collections.abc import Iterator
from typing import NamedTuple, cast

import numpy as np

from cnnlab import layers as L
from cnnlab.backends import BackendName, Precision, cuda
from cnnlab.backends.cuda import trial
from cnnlab.backends.cuda.precision import reals_of
from cnnlab.backends.cuda.selftest import differences
from cnnlab.layers.base import Layer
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
    networks = _smooth_layers(), _kinked_layers()
    found = [_gradient_difference(layers, "numpy", "fp32") for layers in networks]
    yield Check("NumPy's gradients in fp32", float(np.max(found)))


def cuda_checks() -> Iterator[Check]:
    """Three for each precision that the card has."""
    for real in reversed(reals_of(cuda.open_gpu().device)):
        precision = cast(Precision, real.name)
        found = differences(cuda.open_gpu(precision), real)
        wrong = [variant for variant, value in found.items() if not value <= trial.TOLERANCE]
        which = ", ".join(wrong) or f"{len(found)} in {precision}"
        name = f"the tuned convolutions against the plain one: {which}"
        yield Check(name, float(np.max(list(found.values()))), trial.TOLERANCE)

        # Rounding moves each value by about ε. It also flips about a share ε of the ReLUs and pool
        # winners, and each of those gradients is then wholly different: about √ε of the norm.
        for name, layers, tolerance in [
            ("a smooth network", _smooth_layers(), 8 * real.epsilon),
            ("ReLUs and max pools", _kinked_layers(), 4 * real.epsilon**0.5),
        ]:
            difference = _gradient_difference(layers, "cuda", precision)
            tolerance = FLOAT32_TOLERANCE if precision == "fp32" else tolerance
            yield Check(f"the GPU's gradients in {precision} for {name}", difference, tolerance)


def _smooth_layers() -> list[Layer]:
    return [
        *(L.Conv(32), L.GELU(), L.AvgPool(2)),
        *(L.Conv(32, bias=False), L.BatchNorm(), L.GELU(), L.AvgPool(2)),
        *(L.Flatten(), L.Dropout(0.25), L.Dense(5)),
    ]


def _kinked_layers() -> list[Layer]:
    return [
        *(L.Conv(32), L.ReLU(), L.MaxPool(2)),
        *(L.Conv(32, bias=False), L.BatchNorm(), L.ReLU(), L.MaxPool(2)),
        *(L.Flatten(), L.Dense(32), L.ReLU(), L.Dense(5)),
    ]


def _gradient_difference(layers: list[Layer], backend: BackendName, precision: Precision) -> float:
    """The largest ‖gradient − reference‖ / ‖reference‖ among a small network's parameters."""
    generator = np.random.default_rng(0)
    x, y = generator.standard_normal((16, 8, 8, 3)), generator.integers(5, size=16)
    _, got = Model(layers, x.shape[1:], backend=backend, precision=precision).gradients(x, y)
    _, wanted = Model(layers, x.shape[1:], backend="numpy", precision="fp64").gradients(x, y)
    norm = np.linalg.norm
    return float(np.max([norm(got[name] - wanted[name]) / norm(wanted[name]) for name in wanted]))
