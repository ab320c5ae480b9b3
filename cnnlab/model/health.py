"""Whether a network can learn: what each layer gives out, and what gradient reaches its weights.

The layers run in training mode, since that is the pass whose gradients move the weights.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from html import escape
from textwrap import fill
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from cnnlab.data.batches import Samples
from cnnlab.data.dataset import Split
from cnnlab.data.preprocessing import as_numbers
from cnnlab.layers.activations import Activation
from cnnlab.layers.base import Layer, walk
from cnnlab.layers.containers import Gate, written_out
from cnnlab.model import inspection
from cnnlab.model.core import ModelCore
from cnnlab.support.errors import InputError, suggest
from cnnlab.support.text import html_table, show_number, table

MOST_SAMPLES = 512
FEW_SAMPLES = 32  # on fewer, many a living unit happens not to fire
MOST_WORK = 5e10  # multiply-adds of the forward pass; a large network gets fewer samples
VALUE_WORK = 50  # what measuring one value costs, in multiply-adds
LEAST_BATCH = 4  # for batch norm's statistics
FEW_PIXELS = 32  # a larger map gives it enough values by itself

TOO_DEAD = 2 / 3  # a layer that learns well may lose over half of its units
VANISHED = 1e-3  # of a later layer's Δ
SIGNAL_RANGE = (1e-3, 1e3)  # of the deviation of what the last weights are given

HEADER = ("layer", "mean", "deviation", "dead units", "Δ norm", "gradient norm")


@dataclass(frozen=True)
class Row:
    """One layer. The mean and the deviation are those of all its outputs."""

    name: str
    mean: float
    deviation: float
    units: int  # or channels
    dead: int | None  # of an activation's units, those that were 0 for every sample and pixel
    delta_norm: float  # ‖∂L/∂signal‖: what it hands back to the layer before
    gradient_norm: float | None  # ‖∂L/∂w‖ over its own parameters, if they learn
    is_block: bool  # whether it holds other layers, whose rows come before its own

    def cells(self) -> list[str]:
        dead = "" if self.dead is None else f"{self.dead:,} of {self.units:,}"
        norm = "" if self.gradient_norm is None else show_number(self.gradient_norm)
        outputs = show_number(self.mean), show_number(self.deviation)
        return [self.name, *outputs, dead, show_number(self.delta_norm), norm]


class Health:
    """A row for each layer, and a sentence in `notes` for each thing that is wrong."""

    def __init__(self, core: ModelCore, samples: Split, largest_batch: int = MOST_SAMPLES) -> None:
        """The samples have been checked, and are no more than `chosen_rows` picks."""
        self.samples = len(samples.x)
        self.rows = _measure(core, samples, max(largest_batch, LEAST_BATCH))
        self._by_name = {row.name: row for row in self.rows}
        self.notes = _diagnose(core.network.layers, self._by_name, self.samples)

    def __getitem__(self, name: str) -> Row:
        if name not in self._by_name:
            raise InputError(f"the model has no {name!r}. {suggest(str(name), self._by_name)}")
        return self._by_name[name]

    def __iter__(self) -> Iterator[Row]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    def __contains__(self, name: object) -> bool:
        return name in self._by_name

    def __repr__(self) -> str:
        lines = table(HEADER, [row.cells() for row in self.rows])
        return "\n".join([lines, *(fill(sentence, 100) for sentence in self._verdict())])

    def _repr_html_(self) -> str:
        verdict = "".join(f"<p>{escape(sentence)}</p>" for sentence in self._verdict())
        return html_table(HEADER, [row.cells() for row in self.rows]) + verdict

    def _verdict(self) -> list[str]:
        count = "1 sample" if self.samples == 1 else f"{self.samples} samples"
        return self.notes or [f"Nothing looks wrong, on {count}."]


# ---- Measuring ----


def chosen_rows(core: ModelCore, count: int) -> np.ndarray:
    """Which of that many samples to look at. They are the same each time."""
    macs = sum(layer.macs() for layer in walk(core.network.layers))
    work = macs + VALUE_WORK * inspection.traced_values(core)
    most = min(max(int(MOST_WORK / work), FEW_SAMPLES), MOST_SAMPLES)
    return np.sort(np.random.default_rng(0).choice(count, min(count, most), replace=False))


def some_samples(core: ModelCore, x: ArrayLike, y: ArrayLike) -> Split:
    """Of a user's. They are picked before they are checked, which may copy them."""
    inputs = as_numbers(x, "x")
    targets = as_numbers(y, "y")
    rows = chosen_rows(core, len(inputs))
    is_batch = inputs.ndim > 1 and inputs[0].size == math.prod(core.network.input_shape)
    if is_batch and len(inputs) == len(targets) > len(rows):  # or the check says what is wrong
        return core.checked_samples(inputs[rows], targets[rows])
    return core.checked_samples(inputs, targets)


class _Tally:
    """Adds up one layer's outputs and deltas, batch by batch."""

    def __init__(self, layer: Layer) -> None:
        self.layer = layer
        self.count = 0
        self.sum = 0.0
        self.squares = 0.0
        self.delta_squares = 0.0
        self.has_fired = np.zeros(layer.output_shape[-1], bool)
        # A user's own layer without weights may well be an activation.
        is_own = not (layer.built_in or layer.parameters or layer.inside())
        self.can_die = is_own or isinstance(layer, Activation)

    def add(self, outputs: np.ndarray, delta: np.ndarray) -> None:
        self.count += outputs.size
        self.sum += float(outputs.sum(dtype=np.float64))
        self.squares += _sum_of_squares(outputs)
        self.delta_squares += _sum_of_squares(delta)
        if self.can_die:
            self.has_fired |= outputs.reshape(-1, len(self.has_fired)).any(axis=0)

    def row(self, gradients: dict[str, np.ndarray]) -> Row:
        mean = self.sum / self.count
        own = [_sum_of_squares(gradients[p.name]) for p in self.layer.parameters if p.trainable]
        return Row(
            name=str(self.layer.name),
            mean=mean,
            deviation=math.sqrt(max(self.squares / self.count - mean * mean, 0)),
            units=len(self.has_fired),
            dead=int((~self.has_fired).sum()) if self.can_die else None,
            delta_norm=math.sqrt(self.delta_squares),
            gradient_norm=math.sqrt(sum(own)) if own else None,
            is_block=bool(self.layer.inside()),
        )


def _sum_of_squares(values: np.ndarray) -> float:
    """In float64, since the square of a vanishing gradient is too small for float32."""
    return float(np.einsum("i,i->", values.ravel(), values.ravel(), dtype=np.float64))


def _least_batch(core: ModelCore) -> int:
    norms = (layer for layer in walk(core.network.layers) if layer.is_built_in("batchnorm"))
    is_small = any(math.prod(norm.output_shape[:-1]) < FEW_PIXELS for norm in norms)
    return LEAST_BATCH if is_small else 1


def _measure(core: ModelCore, samples: Split, largest_batch: int) -> list[Row]:
    """The gradients are those of the loss over all the samples."""
    ops = core.ops
    count = len(samples.x)
    tallies = {str(layer.name): _Tally(layer) for layer in walk(core.network.layers)}
    buffers = core.parameters.views(core.parameters.gradients)
    gradients = {name: np.zeros(buffer.shape, ops.dtype) for name, buffer in buffers.items()}

    def add(rows: np.ndarray) -> list[str]:
        batch = Samples(ops, samples.x[rows], samples.y[rows], core.preprocessing)
        done = inspection.from_loss(core, batch, core.loss.per_sample(count), training=True)
        for name, trace in done.traces.items():
            tallies[name].add(ops.download(trace.output), ops.download(trace.delta) / done.factor)
        for name, buffer in buffers.items():
            gradients[name] += ops.download(buffer) / done.factor
        return list(done.traces)

    batches = math.ceil(
        count / min(inspection.traced_batch(core, _least_batch(core)), largest_batch)
    )
    with core.working(once=True), np.errstate(all="ignore"):
        for first in range(batches):
            names = add(np.arange(first, count, batches))  # so that sorted classes mix in a batch
        return [tallies[name].row(gradients) for name in names]


# ---- Saying what is wrong ----

Rows = dict[str, Row]


def _diagnose(layers: list[Layer], rows: Rows, samples: int) -> list[str]:
    """Numbers that are not finite hide all else, and dead units explain a lost signal."""
    broken = _not_finite(rows)
    if broken:
        return [broken]
    notes = [_dead(layers, rows, samples) or _lost_signal(layers, rows), _vanishing(layers, rows)]
    return [note for note in notes if note]


def _not_finite(rows: Rows) -> str:
    """Outputs go wrong from the front, and gradients from the back."""
    places = [f"The output of {r.name}" for r in rows.values() if not math.isfinite(r.deviation)]
    places += [
        f"The gradient of {row.name}"
        for row in reversed(rows.values())
        if not math.isfinite(row.delta_norm + (row.gradient_norm or 0))
    ]
    if not places:
        return ""
    return (
        f"{places[0]} is NaN or infinite. "
        "Start again, with a lower learning rate or with smaller first weights."
    )


def _dead(layers: list[Layer], rows: Rows, samples: int) -> str:
    """The few units inside a gate are often nearly all dead, and the signal goes around them."""
    gates = [layer for layer in walk(layers) if isinstance(layer, Gate)]
    spared = {layer.name for layer in walk(gates)}
    limit = TOO_DEAD if samples >= FEW_SAMPLES else 1
    counted = (row for row in rows.values() if row.name not in spared)
    sick = [row for row in counted if (row.dead or 0) >= limit * row.units]
    if not sick:
        return ""
    counts = [f"{row.dead:,} of {row.units:,} in {row.name}" for row in sick[:3]]
    if len(sick) > 3:
        counts.append(f"and as large a share in {len(sick) - 3:,} more of the layers")
    return (
        f"Most units are dead: {', '.join(counts)}. They gave 0 for every sample, so no gradient "
        "passes them. Start again with a lower learning rate, a warm-up, or init: auto in the "
        "last layer, or use batch norm or leaky_relu."
    )


def _lost_signal(layers: list[Layer], rows: Rows) -> str:
    """With weights that are all too small or too large, every layer's gradient suffers alike."""
    chain = written_out(layers)
    weighted = [index for index, layer in enumerate(chain) if layer.parameters]
    if len(weighted) < 2:
        return ""
    row = rows[str(chain[weighted[-1] - 1].name)]
    least, most = SIGNAL_RANGE
    if least <= row.deviation <= most or row.units == 1:
        return ""
    return (
        f"The signal {'fades' if row.deviation < least else 'explodes'}: the outputs of {row.name} "
        f"have a deviation of {show_number(row.deviation)}, where about 1 is usual. "
        "Use init: auto or batch norm, and give the inputs a deviation near 1."
    )


def _vanishing(layers: list[Layer], rows: Rows) -> str:
    """Compares the Δ that reaches each layer that learns, in this list and in each list inside.

    The last is left out. It may start small on purpose, which shrinks all the others' alike.
    The weights' own gradients would mislead, as the samples' shares in them cancel by chance.
    """
    chain = written_out(layers)
    learners = [index for index, layer in enumerate(chain) if layer.learns()]
    reached = [_Reached.of(chain[index], chain[index + 1], rows) for index in learners[:-1]]
    if reached:
        first = reached[0]
        later = max(reached, key=lambda one: one.effect)
        if first.delta < VANISHED * later.delta and first.effect < VANISHED * later.effect:
            return (
                f"The gradient vanishes: Δ has a norm of {show_number(later.delta)} where it "
                f"reaches {later.name}, and only {show_number(first.delta)} at {first.name}. So "
                "the first layers hardly learn. Use relu in place of sigmoid, batch norm, or "
                "residual blocks."
            )
    branches = (branch for layer in chain for branch in layer.inside().values())
    return next(filter(None, (_vanishing(branch, rows) for branch in branches)), "")


class _Reached(NamedTuple):
    """The gradient of a layer's output a.

    A pool over a large map, or a norm after large values, shrinks Δ and does no harm. Neither
    changes its `effect`, ‖Δ‖ ‖a‖: how far the loss can move if a changes by a share of itself.
    """

    name: str
    delta: float
    effect: float

    @classmethod
    def of(cls, layer: Layer, following: Layer, rows: Rows) -> "_Reached":
        row = rows[str(layer.name)]
        delta = rows[str(following.name)].delta_norm
        size = math.hypot(row.mean, row.deviation) * math.sqrt(math.prod(layer.output_shape))
        return cls(row.name, delta, delta * size)
