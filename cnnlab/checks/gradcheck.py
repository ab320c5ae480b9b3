"""Backpropagation against finite differences, one layer at a time.

For a random dy, let L = Σ dy · y, whose gradient by the layer's output y is just dy. Moving the
layer's input or a parameter w by a small step ε in any direction d must then change L as the
layer's backward says:

    (L(w + εd) − L(w − εd)) / 2ε  ≈  ∇L · d

A random d involves every value of w at once, so a few directions check a million weights with a
few forward passes. As each layer gets a dy of its own, a mistake shows only where it is made.
It runs on NumPy in float64, where rounding is far below a real mistake. Each layer runs its own
code, unfused and in training mode; `cnnlab doctor` checks the fused kernels.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from html import escape
from itertools import combinations, permutations
from typing import NamedTuple

import numpy as np

from cnnlab.backends.types import Tick
from cnnlab.layers.base import Context, Layer, walk
from cnnlab.layers.chain import backward_all, forward_all
from cnnlab.model.core import ModelCore
from cnnlab.support.text import html_table, table

SAMPLES = 4
DIRECTIONS = 2
LOSS_BATCHES = 8  # for a user's own loss, whose formula may have cases that few samples reach
LOSS = "loss"  # the name of its row
TOLERANCE = 1e-4
HUGE = 1e5  # a slope such as that of ln(max(p, 10⁻⁷)) for a p below 0
PROBES = 6  # the directions by which a mistake is told from others
# A step across a kink, such as ReLU's, spoils the difference; a shorter one then stops before it.
# A wrong gradient is wrong at every step.
STEPS = (1e-5, 1e-6, 1e-7, 1e-8)
HEADER = ("gradient", "backpropagation", "finite difference", "error", "")


class Row(NamedTuple):
    """The worst of a gradient's directions."""

    name: str
    backpropagation: float
    finite_difference: float
    error: float
    hint: str = ""  # for a wrong one: what its mistake looks like

    @property
    def ok(self) -> bool:
        return self.error <= TOLERANCE  # NaN is not

    def cells(self) -> list[str]:
        numbers = f"{self.backpropagation:.6e}", f"{self.finite_difference:.6e}"
        return [self.name, *numbers, f"{self.error:.0e}", "ok" if self.ok else "WRONG"]


class GradientCheck:
    """Prints as a table. `ok` says whether all is right, and `wrong` names the layers at fault."""

    def __init__(self, rows: list[Row], wrong: list[str]) -> None:
        self.rows = rows
        self.wrong = wrong

    @property
    def ok(self) -> bool:
        return not self.wrong

    def __bool__(self) -> bool:
        """Otherwise `assert gradcheck(...)` would pass whatever was found."""
        return self.ok

    def __repr__(self) -> str:
        return f"{self.table()}\n{self.verdict()}"

    def _repr_html_(self) -> str:
        cells = [row.cells() for row in self.rows]
        lines = "".join(f"<p>{escape(line)}</p>" for line in self.verdict().splitlines())
        return html_table(HEADER, cells) + lines

    def table(self) -> str:
        return table(HEADER, [row.cells() for row in self.rows])

    def verdict(self) -> str:
        if self.ok:
            return "every gradient is right."
        hints = [
            f"{row.name} {row.hint}"
            for row in self.rows
            if row.hint and (row.name == LOSS or row.name.rpartition(".")[0] in self.wrong)
        ]
        blame = f"a gradient is wrong in the backward of {' and of '.join(self.wrong)}."
        return "\n".join([blame, *hints])


def check(model: ModelCore, with_loss: bool = True) -> GradientCheck:
    """A row for each layer's dx, for each trainable parameter, and last for the loss.

    It checks the layers' own methods, on a copy of the model.
    """
    generator = np.random.default_rng(0)
    core = _nudged_copy(model, generator)
    with core.working():
        draw = _input_source(core, generator)
        found = list(_check_all(core, core.network.layers, draw(), generator))
        rows = [row for _, some in found for row in some]
        wrong = _at_fault([layer for layer, some in found if not all(row.ok for row in some)])
        if with_loss:
            batches = 1 if core.loss.built_in else LOSS_BATCHES
            rows.append(_worst([_loss_row(core, draw(), generator) for _ in range(batches)]))
            wrong += [] if rows[-1].ok else [LOSS]
    return GradientCheck(rows, wrong)


def check_loss(model: ModelCore) -> GradientCheck:
    """The loss's row alone, for a model that passes its inputs on as they are.

    They have both signs, unless the loss is one for probabilities, and blows up below 0.
    """
    generator = np.random.default_rng(0)
    shape = (LOSS_BATCHES, SAMPLES, *model.network.input_shape)
    batches = generator.standard_normal(shape)
    with model.working():
        rows = [_loss_row(model, x, generator) for x in batches]
        if not all(abs(row.backpropagation) + abs(row.finite_difference) < HUGE for row in rows):
            rows = [_loss_row(model, x, generator) for x in generator.uniform(0.05, 0.95, shape)]
    row = _worst(rows)
    return GradientCheck([row], [] if row.ok else [LOSS])


def _nudged_copy(model: ModelCore, generator: np.random.Generator) -> ModelCore:
    """A bias of 0, a scale of 1 or an identity matrix could hide a mistake."""
    core = ModelCore(model.network.architecture, model.loss, "numpy", "fp64", model.seed, False)
    core.task_name = model.task_name
    core.load_weights(model.weights())
    for p in core.parameters.all:
        if not p.statistic:
            p.value += 0.1 * generator.standard_normal(p.shape) * np.where(p.value, p.value, 1)
    return core


def _at_fault(failed: list[Layer]) -> list[str]:
    """A container's dx is wrong whenever that of a layer inside it is."""
    names = {layer.name for layer in failed}
    return [str(one.name) for one in failed if sum(x.name in names for x in walk([one])) == 1]


def _check_all(
    core: ModelCore, layers: Sequence[Layer], x: np.ndarray, generator: np.random.Generator
) -> Iterator[tuple[Layer, list[Row]]]:
    """Each layer meets inputs like those that it gets in the network."""
    for layer in layers:
        yield layer, _layer_rows(core, layer, _without_ties(x, generator), generator)
        for branch in layer.inside().values():
            yield from _check_all(core, branch, x, generator)
        x = _forward(core, [layer], x)


def _without_ties(x: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """A ReLU's zeros lie on the kinks of a max pool or of another ReLU, which have no derivative.

    The values stay within their range, as the layer may be defined only there.
    """
    low = x.min()
    high = x.max() if x.max() > low else low + 1
    return 0.9 * x + 0.1 * (low + (high - low) * generator.random(x.shape))


def _layer_rows(
    core: ModelCore, layer: Layer, x: np.ndarray, generator: np.random.Generator
) -> list[Row]:
    dy = generator.standard_normal((SAMPLES, *layer.output_shape))
    ctx = _training(core)
    with _repeatable(layer):
        y = forward_all([layer], x, ctx).copy()
        dx = backward_all([layer], dy, ctx, need_dx=True)

    def terms() -> np.ndarray:
        return dy * _forward(core, [layer], x)

    size = math.sqrt(np.mean(x * x))
    gradients = [(f"{layer.name}.dx", x, dx, size)]
    gradients += [(p.name, p.value, p.grad, 1.0) for p in layer.parameters if p.trainable]
    rows = []
    for name, w, gradient, length in gradients:
        row = _worst(
            [_along(terms, name, w, gradient, length, generator) for _ in range(DIRECTIONS)]
        )
        if not row.ok:
            hint = _unsteady(y, _forward(core, [layer], x)) or _hint(terms, w, gradient, length)
            row = row._replace(hint=hint)
        rows.append(row)
    return rows


def _loss_row(core: ModelCore, x: np.ndarray, generator: np.random.Generator) -> Row:
    """Here L is the loss itself, and the network's outputs take the place of w."""
    z = _forward(core, core.body, x).copy()
    y = core.checked_targets(core.task.random_targets(generator, SAMPLES), SAMPLES)
    gradient = core.meter().add(z.copy(), y, core.loss.per_sample(SAMPLES), Tick())
    terms = partial(_loss, core, z, y)
    row = _along(terms, LOSS, z, gradient, 1.0, generator)
    return row if row.ok else row._replace(hint=_hint(terms, z, gradient, 1.0))


def _worst(rows: list[Row]) -> Row:
    """A NaN is not ok, though it is larger than nothing."""
    return next((row for row in rows if not row.ok), max(rows, key=lambda row: row.error))


def _along(
    terms: Callable[[], np.ndarray],
    name: str,
    w: np.ndarray,
    gradient: np.ndarray,
    length: float,
    generator: np.random.Generator,
) -> Row:
    """Moves w along a random direction d of that length, and puts it back. L = Σ terms()."""
    d = length * generator.standard_normal(w.shape) / math.sqrt(w.size)
    claimed = float(np.vdot(gradient, d))
    typical = length * float(np.linalg.norm(gradient)) / math.sqrt(w.size)
    rows = []
    for step in STEPS:
        measured, size = _slope(terms, w, d, step)
        # ∇L · d may be small by chance, so the error is relative to its typical size. The floor is
        # for gradients that are truly 0, where the difference is nothing but the terms' rounding.
        scale = max(typical, abs(measured), 1e-5 * size, 1e-300)
        rows.append(Row(name, claimed, measured, abs(measured - claimed) / scale))
        if rows[-1].ok:
            break
    return min(rows, key=lambda row: row.error)


def _slope(
    terms: Callable[[], np.ndarray], w: np.ndarray, d: np.ndarray, step: float
) -> tuple[float, float]:
    """(L(w + εd) − L(w − εd)) / 2ε, and the size of L's terms."""
    start = w.copy()
    w[...] = start + step * d
    above = terms()
    w[...] = start - step * d
    below = terms()
    w[...] = start
    return float(np.sum(above - below)) / (2 * step), float(np.linalg.norm(above))


# ---- What a mistake looks like. Each text follows the name of a row. ----


def _unsteady(y: np.ndarray, again: np.ndarray) -> str:
    """Why finite differences of a layer with these outputs mean nothing, if they do not."""
    if not np.isfinite(y).all():
        return "cannot be checked, as forward gives NaN or infinity."
    if not np.array_equal(y, again):
        return (
            "cannot be checked, as forward gives other outputs for the same x. Take random "
            "numbers from the functions of ctx.xp.random."
        )
    if np.array_equal(y, y.astype(np.float32)) and not np.array_equal(y, y.astype(np.float16)):
        return "cannot be checked, as forward rounds to float32. Give new arrays x.dtype."
    return ""


def _hint(terms: Callable[[], np.ndarray], w: np.ndarray, grad: np.ndarray, length: float) -> str:
    """Tries the usual mistakes backwards, to see whether one gives the measured slopes."""
    if not np.isfinite(grad).all():
        return "holds NaN or infinity. Look for a division by 0, or the root or log of a negative."
    if not grad.any():
        return "is 0 everywhere. See that backward stores what it has worked out."
    directions = np.random.default_rng(0).standard_normal((PROBES, w.size))
    directions *= length / math.sqrt(w.size)
    slopes = np.array([_slope(terms, w, d.reshape(w.shape), STEPS[1])[0] for d in directions])

    def fits(candidate: np.ndarray) -> bool:
        misses = directions @ candidate.ravel() - slopes
        return bool(np.linalg.norm(misses) < 1e-3 * np.linalg.norm(slopes))

    if fits(-grad):
        return "has the wrong sign."
    factor = (directions @ grad.ravel()) @ slopes / (slopes @ slopes)
    if w.size > 1 and fits(grad / factor):
        cause = "Look for a constant factor, or for a mean in place of a sum."
        if math.isclose(factor * SAMPLES, 1, rel_tol=1e-3):
            cause = f"The check has {SAMPLES} samples: do not divide by their number."
        return f"is {factor:.4g} times what it should be. {cause}"
    return next(
        (hint for hint, candidate in _reorderings(grad) if fits(candidate)),
        "is off by more than a sign or a factor. Look for a missing term of the chain rule, a sum "
        "over the wrong axis, or = in place of += where a value is used several times.",
    )


def _reorderings(grad: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    for first, second in combinations(range(grad.ndim), 2):
        pair = f"axes {first} and {second}"
        if grad.shape[first] == grad.shape[second]:
            yield f"is transposed: its {pair} are swapped.", grad.swapaxes(first, second)
        yield f"is flipped along its {pair}.", np.flip(grad, (first, second))
    for order in permutations(range(grad.ndim)) if 2 <= grad.ndim <= 4 else ():
        stored = grad.reshape([grad.shape[axis] for axis in order])
        hint = "has the right values in the wrong places. Look for a reshape without a transpose."
        yield hint, stored.transpose(np.argsort(order))


# ---- The passes ----


def _training(core: ModelCore) -> Context:
    """Every pass draws the same dropout masks."""
    return Context(core.ops, training=True, clock=Tick(), seed=core.seed)


@contextmanager
def _repeatable(*layers: Layer) -> Iterator[None]:
    """A user's own layer may move its statistics, or draw from `xp.random`. This undoes both."""
    kept = [(p, p.value.copy()) for one in walk(layers) for p in one.parameters if p.statistic]
    state = np.random.get_state()
    try:
        yield
    finally:
        np.random.set_state(state)
        for statistic, value in kept:
            statistic.value[...] = value


def _forward(core: ModelCore, layers: Sequence[Layer], x: np.ndarray) -> np.ndarray:
    with _repeatable(*layers):
        return forward_all(layers, x, _training(core))


def _loss(core: ModelCore, z: np.ndarray, y: np.ndarray) -> np.ndarray:
    meter = core.meter()
    meter.add(z.copy(), y, 1.0, Tick())
    return np.array([meter.read()[0]])


def _input_source(core: ModelCore, generator: np.random.Generator) -> Callable[[], np.ndarray]:
    """Draws batches of both signs, unless the network takes a logarithm or a root of them."""
    shape = (SAMPLES, *core.network.input_shape)
    if np.isfinite(_forward(core, core.network.layers, generator.standard_normal(shape))).all():
        return lambda: generator.standard_normal(shape)
    return lambda: generator.uniform(0.05, 0.95, shape)
