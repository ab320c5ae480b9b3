"""Checks the backends on this very machine, against a float64 training pass on NumPy."""

from collections.abc import Iterator
from typing import NamedTuple, cast

import numpy as np

from cnnlab import layers as L
from cnnlab.backends import BackendName, Precision, cuda
from cnnlab.backends.augmentation import Augment
from cnnlab.backends.cuda.diagnostics import block_differences, differences, grouped_differences
from cnnlab.backends.cuda.runtime import verification
from cnnlab.backends.cuda.runtime.precision import Real, reals_of
from cnnlab.config.schema import Training
from cnnlab.layers.base import Layer
from cnnlab.model import inspection
from cnnlab.model.core import ModelCore
from cnnlab.optim import SGD, Adam, Optimizer
from cnnlab.optim.schedules import Constant
from cnnlab.training.loop import Loop

FLOAT32_TOLERANCE = 1e-3


class Check(NamedTuple):
    name: str
    difference: float
    tolerance: float = FLOAT32_TOLERANCE

    @property
    def passed(self) -> bool:
        return self.difference <= self.tolerance  # NaN does not pass


def numpy_checks() -> Iterator[Check]:
    yield Check("NumPy's gradients in fp32", _cpu_difference(fuse=False))


def kernel_checks() -> Iterator[Check]:
    yield Check("the CPU kernels' gradients", _cpu_difference(fuse=True))
    yield Check("the CPU kernels' steps, with SGD and Adam", _training_difference("numpy"))


def _cpu_difference(fuse: bool) -> float:
    networks = _smooth_layers(), _kinked_layers(), _branching_layers()
    return float(np.max([_gradient_difference(one, "numpy", "fp32", fuse) for one in networks]))


def cuda_checks() -> Iterator[Check]:
    """Six for each precision that the card has, and one of training."""
    for real in reversed(reals_of(cuda.open_gpu().device)):
        precision = cast(Precision, real.name)
        gpu = cuda.open_gpu(precision).gpu
        yield _trials("the tuned convolutions against the plain one", differences(gpu), real)
        yield _trials("the grouped, depthwise and dilated ones", grouped_differences(gpu), real)
        yield _trials("the fused blocks against the plain ops", block_differences(gpu), real)

        # Rounding moves each value by about ε. It also flips about a share ε of the ReLUs and pool
        # winners, and each of those gradients is then wholly different: about √ε of the norm.
        for name, layers, tolerance in [
            ("a smooth network", _smooth_layers(), 8 * real.epsilon),
            ("ReLUs and max pools", _kinked_layers(), 4 * real.epsilon**0.5),
            ("groups, gates and branches", _branching_layers(), 8 * real.epsilon),
        ]:
            difference = _gradient_difference(layers, "cuda", precision)
            tolerance = FLOAT32_TOLERANCE if precision == "fp32" else tolerance
            yield Check(f"the GPU's gradients in {precision} for {name}", difference, tolerance)
    yield Check("the GPU's replayed steps in fp32, with SGD and Adam", _training_difference("cuda"))


def _trials(what: str, found: dict[str, float], real: Real) -> Check:
    wrong = [variant for variant, value in found.items() if not value <= verification.TOLERANCE]
    which = ", ".join(wrong) or f"{len(found)} in {real.name}"
    return Check(f"{what}: {which}", float(np.max(list(found.values()))), verification.TOLERANCE)


def _smooth_layers() -> list[Layer]:
    return [
        *(L.Conv(32), L.GELU(), L.AvgPool(2)),
        *(L.Conv(32, bias=False), L.BatchNorm(), L.GELU(), L.AvgPool(2)),
        *(L.Flatten(), L.Dropout(0.25), L.Dense(5, init="he")),
    ]


def _kinked_layers() -> list[Layer]:
    return [
        *(L.Conv(32), L.ReLU(), L.MaxPool(2)),
        *(L.Conv(32, bias=False), L.BatchNorm(), L.ReLU(), L.MaxPool(2)),
        *(L.Flatten(), L.Dense(32), L.ReLU(), L.Dense(5, init="he")),
    ]


def _branching_layers() -> list[Layer]:
    """Smooth too."""
    excite = L.Gate([L.GlobalAvgPool(), L.Dense(8), L.SiLU(), L.Dense(16), L.Sigmoid()])
    depthwise = L.Conv(16, groups="depthwise")
    grouped = L.Conv(16, groups=4, dilation=2)
    return [
        L.Conv(16, padding="full"),
        L.Residual([depthwise, L.LayerNorm(), excite, L.ChannelScale()], drop=0.25),
        *(L.AvgPool(2), L.Concat([[grouped, L.GELU(exact=True)], []]), L.GroupNorm(4)),
        *(L.Flatten(), L.Dense(5, init="he")),
    ]


def _gradient_difference(
    layers: list[Layer], backend: BackendName, precision: Precision, fuse: bool = True
) -> float:
    """The largest ‖gradient − reference‖ / ‖reference‖ among a small network's parameters."""
    generator = np.random.default_rng(0)
    x = generator.standard_normal((16, 8, 8, 3))
    y = generator.integers(5, size=16)
    _, got = inspection.gradients(
        ModelCore.new(layers, x.shape[1:], backend, precision, fuse), x, y
    )
    _, wanted = inspection.gradients(ModelCore.new(layers, x.shape[1:], "numpy", "fp64"), x, y)
    return float(np.max([_relative(got[name], wanted[name]) for name in wanted]))


def _training_difference(tested: BackendName) -> float:
    """The same for how far four steps move the weights: batches, the update and the graph."""
    found = [
        _relative(_movement(optimizer, tested, "fp32"), _movement(optimizer, "numpy", "fp64"))
        for optimizer in (SGD(), Adam())
    ]
    return float(np.max(found))


def _movement(optimizer: Optimizer, backend: BackendName, precision: Precision) -> np.ndarray:
    x = np.random.default_rng(0).integers(256, size=(16, 4, 4, 3), dtype=np.uint8)
    core = ModelCore.new([L.Flatten(), L.Dense(5, init="he")], x.shape[1:], backend, precision)
    before = core.weights()["dense1.weight"]
    augment = Augment(flip=True, shift=1)
    loop = Loop(core, optimizer, Constant(), augment, Training(batch_size=4, clip_norm=1))
    loop.run(core.checked_samples(x, np.arange(16) % 5), epochs=1, validation=None)
    return core.weights()["dense1.weight"] - before


def _relative(got: np.ndarray, wanted: np.ndarray) -> np.floating:
    return np.linalg.norm(got - wanted) / np.linalg.norm(wanted)
