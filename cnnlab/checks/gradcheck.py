"""Backpropagation against finite differences.

Moving a parameter w by a small step ε in any direction d must change the loss as its gradient
says:

    (L(w + εd) − L(w − εd)) / 2ε  ≈  ∇L · d

A random d involves every value of w at once, so a few directions check a million weights with a
few forward passes. It runs on NumPy in float64, where rounding is far below a real mistake.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from cnnlab.backends.types import Tick
from cnnlab.layers.base import Context, Layer, walk
from cnnlab.layers.chain import forward_all
from cnnlab.model import inspection
from cnnlab.model.core import ModelCore

SAMPLES = 4
DIRECTIONS = 2
LOSS_BATCHES = 8  # for a user's own loss, whose formula may have cases that few samples reach
LOSS = "loss"  # the name of that loss's row
TOLERANCE = 1e-4
# A step across a kink, such as ReLU's, spoils the difference; a shorter one then stops before it.
# A wrong gradient is wrong at every step.
STEPS = (1e-5, 1e-6, 1e-7, 1e-8)


class Row(NamedTuple):
    """The worst of a parameter's directions."""

    name: str
    backpropagation: float
    finite_difference: float
    error: float

    @property
    def passed(self) -> bool:
        return self.error <= TOLERANCE  # NaN does not pass


def check(core: ModelCore) -> list[Row]:
    """A row for each trainable parameter of a float64 NumPy model, whose weights it changes.

    It checks the layers' own methods. A user's own loss gets the last row, which checks its
    gradient apart from the layers'.
    """
    generator = np.random.default_rng(0)
    for parameter in core.parameters.trainable:
        if not isinstance(parameter.init, str):  # a bias of 0 or a scale of 1 could hide a mistake
            parameter.value += 0.1 * generator.standard_normal(parameter.shape)
    core.plan(fuse=False)
    rows = list(_parameter_rows(core, generator))
    if not core.loss.built_in:
        rows.append(_worst([_loss_row(core, generator) for _ in range(LOSS_BATCHES)]))
    return rows


def _parameter_rows(core: ModelCore, generator: np.random.Generator) -> Iterator[Row]:
    x, y = _random_batch(core, generator)
    _, gradients = inspection.gradients(core, x, y)
    y = core.checked_targets(y, SAMPLES)
    for index, layer in enumerate(core.training_plan):
        # A layer's weights cannot change what comes before it, so the loss starts from its input.
        loss = partial(_loss, core, core.training_plan[index:], x, y)
        for p in (p for inner in walk([layer]) for p in inner.parameters if p.trainable):
            gradient = gradients[p.name]
            yield _worst(
                [_along(loss, p.name, p.value, gradient, generator) for _ in range(DIRECTIONS)]
            )
        x = _forward(core, [layer], x)


def _loss_row(core: ModelCore, generator: np.random.Generator) -> Row:
    """Here the network's outputs take the place of w."""
    x, y = _random_batch(core, generator)
    z = _forward(core, core.training_plan, x).copy()
    y = core.checked_targets(y, SAMPLES)
    with core.working():
        weight = core.loss.weight(SAMPLES)
        gradient = core.meter().add(z.copy(), y, weight, Tick())
    return _along(partial(_loss, core, [], z, y), LOSS, z, gradient, generator)


def _worst(rows: list[Row]) -> Row:
    """A NaN has not passed, though it is larger than nothing."""
    return next((row for row in rows if not row.passed), max(rows, key=lambda row: row.error))


def _along(
    loss: Callable[[], float],
    name: str,
    w: np.ndarray,
    gradient: np.ndarray,
    generator: np.random.Generator,
) -> Row:
    """Moves w along a random direction d, and then puts it back."""
    d = generator.standard_normal(w.shape) / math.sqrt(w.size)
    start = w.copy()
    claimed = float(np.vdot(gradient, d))
    rows = []
    for step in STEPS:
        w[...] = start + step * d
        above = loss()
        w[...] = start - step * d
        below = loss()
        w[...] = start
        measured = (above - below) / (2 * step)
        # ∇L · d may be small by chance, so the error is relative to its typical size. The floor is
        # for gradients that are truly 0, where the difference is nothing but the loss's rounding.
        typical = float(np.linalg.norm(gradient)) / math.sqrt(w.size)
        scale = max(typical, abs(measured), 1e-5 * abs(above), 1e-300)
        rows.append(Row(name, claimed, measured, abs(measured - claimed) / scale))
        if rows[-1].passed:
            break
    return min(rows, key=lambda row: row.error)


def _forward(core: ModelCore, layers: Sequence[Layer], x: np.ndarray) -> np.ndarray:
    """As in `Model.gradients`, with the same dropout masks."""
    with core.working():
        ctx = Context(core.ops, training=True, clock=Tick(), seed=core.seed)
        return forward_all(layers, x.copy(), ctx)  # a user's own layer may overwrite its input


def _loss(core: ModelCore, layers: Sequence[Layer], x: np.ndarray, y: np.ndarray) -> float:
    with core.working():
        meter = core.meter()
        meter.add(_forward(core, layers, x), y, 1.0, Tick())
        return meter.read()[0]


def _random_batch(core: ModelCore, generator: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    x = generator.standard_normal((SAMPLES, *core.network.input_shape))
    return x, core.task.random_targets(generator, SAMPLES)
