"""The course's table of a network: shapes, values, weights and multiply-adds for one sample.

A unit's receptive field is the patch of the input that its value depends on. With j the distance in
input pixels between two neighbouring units, a window of k cells and stride s makes

    field ← field + (k − 1) j,    j ← j s

It counts padding, so it may exceed the input. It leaves out the statistics of norms.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from html import escape
from typing import Any, NamedTuple

import numpy as np

from cnnlab import layers as L
from cnnlab.layers.base import Layer, walk
from cnnlab.layers.network import Network
from cnnlab.layers.pool import Pool
from cnnlab.support.options import OWN
from cnnlab.support.text import html_table, table

COUNTS = ("activations", "weights", "biases", "macs")
HEADER = ("layer", "output", "activations", "weights", "biases", "multiply-adds")
WINDOWS = ("padding", "receptive field")  # columns that only a network of images has


@dataclass(frozen=True)
class Row:
    name: str
    output_shape: list[int]
    activations: int
    weights: int = 0
    biases: int = 0
    macs: int = 0
    padding: list[list[int]] | None = None  # [[top, bottom], [left, right]], if it has a window
    receptive_field: list[int] | None = None  # [height, width], where it is known

    def window_cells(self) -> list[str]:
        """Under `WINDOWS`. Uneven padding shows as 2+3, and each axis's own as 0, 3."""
        axes = [str(a) if a == b else f"{a}+{b}" for a, b in self.padding or []]
        return [", ".join(dict.fromkeys(axes)), _by(self.receptive_field or [])]


class Summary:
    """Prints as a table. `as_dict` gives the numbers."""

    def __init__(self, network: Network, batch_size: int | None = None) -> None:
        self.batch_size = batch_size
        shape = network.input_shape
        self.has_maps = len(shape) == 3
        fields = _receptive_fields(network) if self.has_maps else {}
        first = Row("input", list(shape), math.prod(shape), receptive_field=fields.get("input"))
        self.rows = [first, *_rows(network.layers, fields)]
        self.total = {key: sum(getattr(row, key) for row in self.rows) for key in COUNTS}
        self.total["parameters"] = self.total["weights"] + self.total["biases"]

    def as_dict(self) -> dict[str, Any]:
        return {"layers": [asdict(row) for row in self.rows], "total": dict(self.total)}

    def __repr__(self) -> str:
        return "\n".join([table(*self._table()), *self._notes()])

    def _repr_html_(self) -> str:
        return f"{html_table(*self._table())}<p>{'<br>'.join(self._notes())}</p>"

    def _table(self) -> tuple[Sequence[str], list[list[str]]]:
        header = (*HEADER, *WINDOWS) if self.has_maps else HEADER
        lines = [
            [row.name, _by(row.output_shape)]
            + [f"{getattr(row, key):,}" for key in COUNTS]
            + row.window_cells()
            for row in self.rows
        ]
        lines.append(["total", "", *(f"{self.total[key]:,}" for key in COUNTS), "", ""])
        return header, [line[: len(header)] for line in lines]

    def _notes(self) -> list[str]:
        """Backpropagation keeps every layer's output, for every sample of the batch."""
        parameters = self.total["parameters"]
        values = self.total["activations"]
        notes = [
            f"{parameters:,} parameters: {_memory(parameters)} in float32",
            f"activations: {_memory(values)} for one sample",
        ]
        if self.batch_size is not None:
            batch = _memory(values * self.batch_size)
            notes[-1] += f", {batch} for a training batch of {self.batch_size:,}"
        if any(a != b for row in self.rows for a, b in row.padding or []):
            notes.append("padding a+b: a at the top or the left, and b at the bottom or the right")
        return notes


class Outline:
    """What a model shows of itself: a row for each layer or block of the outermost list."""

    HEADER = ("layer", "kind", "output", "parameters")

    def __init__(self, network: Network, loss: str) -> None:
        self.rows = [
            [str(one.name), describe(one), _by(one.output_shape), _parameters([one])]
            for one in network.layers
        ]
        self.title = (
            f"Model: {_by(network.input_shape)} → {_by(network.output_shape)}, "
            f"{_parameters(network.layers) or 'no'} parameters, loss {loss}"
        )

    def __repr__(self) -> str:
        return f"{self.title}\n{table(self.HEADER, self.rows, left=2)}"

    def html(self) -> str:
        return f"<p>{escape(self.title)}</p>{html_table(self.HEADER, self.rows)}"


def describe(layer: Layer) -> str:
    """Its kind, with what the shape of its output does not tell: "conv 7×7, stride 2"."""
    words = [layer.kind.removeprefix(OWN)]
    if isinstance(layer, L.Conv | L.ConvTranspose | Pool):
        g = layer.geometry
        words[0] += f" {_by(g.kernel)}"
        options = {"stride": g.stride, "dilation": g.dilation, "groups": (g.groups,)}
        if isinstance(layer, Pool) and g.stride == g.kernel:
            del options["stride"]
        words += [f"{key} {_by(dict.fromkeys(n))}" for key, n in options.items() if max(n) > 1]
    elif isinstance(layer, L.Dropout):
        words[0] += f" {layer.rate:g}"
    return ", ".join(words + (["frozen"] if is_frozen(layer) else []))


def is_frozen(layer: Layer) -> bool:
    return _count([layer]) > 0 and not layer.learns()


def _count(layers: Sequence[Layer]) -> int:
    return sum(p.size for layer in walk(layers) for p in layer.parameters if not p.statistic)


def _parameters(layers: Sequence[Layer]) -> str:
    return f"{_count(layers):,}" if _count(layers) else ""


def _by(sizes: Iterable[int]) -> str:
    return "×".join(map(str, sizes))


def _memory(values: int) -> str:
    size = 4 * values
    for unit, power in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if size >= 2**power:
            return f"{size / 2**power:,.1f} {unit}"
    return f"{size} bytes"


def _rows(layers: Sequence[Layer], fields: dict[str, list[int]]) -> Iterator[Row]:
    """In the order in which the outputs are computed: a container follows its branches."""
    for layer in layers:
        for branch in layer.inside().values():
            yield from _rows(branch, fields)
        learned = [p for p in layer.parameters if not p.statistic]
        biases = sum(p.size for p in learned if p.name.endswith(".bias"))
        yield Row(
            name=str(layer.name),
            output_shape=list(layer.output_shape),
            activations=math.prod(layer.output_shape) if layer.has_own_values else 0,
            weights=sum(p.size for p in learned) - biases,
            biases=biases,
            macs=layer.macs(),
            padding=_padding(layer),
            receptive_field=fields.get(str(layer.name)),
        )


def _padding(layer: Layer) -> list[list[int]] | None:
    """A geometry has only the front's. `same` adds as much at the back as the last window needs."""
    if not isinstance(layer, L.Conv | L.ConvTranspose | Pool):
        return None
    g = layer.geometry
    if layer.padding != "same":
        return [[front, front] for front in g.padding]
    totals = [max((g.output[i] - 1) * g.stride[i] + g.reach[i] - g.input[i], 0) for i in (0, 1)]
    return [[front, total - front] for front, total in zip(g.padding, totals, strict=True)]


# ---- Receptive fields ----


class Field(NamedTuple):
    """Each is (height, width), in pixels of the input. A size may be WHOLE or UNKNOWN."""

    size: np.ndarray
    jump: np.ndarray


WHOLE = np.full(2, np.inf)
UNKNOWN = np.full(2, np.nan)


def _receptive_fields(network: Network) -> dict[str, list[int]]:
    fields = {"input": Field(np.ones(2), np.ones(2))}
    with np.errstate(all="ignore"):
        _follow(network.layers, fields["input"], fields)
    return {
        name: [int(side) for side in np.where(np.isinf(size), network.input_shape[:2], size)]
        for name, size in ((name, np.ceil(field.size)) for name, field in fields.items())
        if not np.isnan(size).any()
    }


def _follow(layers: Sequence[Layer], field: Field, fields: dict[str, Field]) -> Field:
    for layer in layers:
        branches = [_follow(branch, field, fields) for branch in layer.inside().values()]
        if branches and layer.built_in:  # which adds, joins or multiplies them pixel by pixel
            jump = field.jump if isinstance(layer, L.Gate) else branches[0].jump
            field = Field(np.max([branch.size for branch in branches], axis=0), jump)
        else:
            field = _after(layer, field)
        fields[str(layer.name)] = field
    return field


def _after(layer: Layer, field: Field) -> Field:
    size, jump = field
    if not layer.built_in:  # nothing tells which pixels a user's own layer reads
        is_pointwise = layer.keeps_features and layer.input_shape == layer.output_shape
        return field if is_pointwise or np.isinf(size).all() else Field(UNKNOWN, jump)
    if isinstance(layer, L.Dense | L.GlobalAvgPool):
        return Field(WHOLE, jump)
    if isinstance(layer, L.Conv | Pool):
        g = layer.geometry
        return Field(size + (np.array(g.reach) - 1) * jump, jump * g.stride)
    if isinstance(layer, L.ConvTranspose):  # up to ⌈k / s⌉ stamps lie on one cell
        g = layer.geometry
        return Field(size + (np.ceil(np.divide(g.kernel, g.stride)) - 1) * jump, jump / g.stride)
    if isinstance(layer, L.Upsample):
        mixes = layer.mode == "bilinear" and layer.factor > 1
        return Field(size + jump if mixes else size, jump / layer.factor)
    if isinstance(layer, L.Reshape) and layer.input_shape != layer.output_shape:
        return field if np.isinf(size).all() else Field(UNKNOWN, jump)
    return field
