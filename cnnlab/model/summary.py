"""The course's table of a network: shapes, values, weights and multiply-adds for one sample."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from cnnlab.layers.base import Layer
from cnnlab.layers.network import Network
from cnnlab.support.text import html_table, table

COUNTS = ("activations", "weights", "biases", "macs")
HEADER = ("layer", "output", "activations", "weights", "biases", "multiply-adds")


@dataclass(frozen=True)
class Row:
    name: str
    output_shape: list[int]
    activations: int
    weights: int = 0
    biases: int = 0
    macs: int = 0


class Summary:
    """Prints as a table. `as_dict` gives the numbers."""

    def __init__(self, network: Network, batch_size: int | None = None) -> None:
        self.batch_size = batch_size
        shape = network.input_shape
        self.rows = [Row("input", list(shape), math.prod(shape)), *_rows(network.layers)]
        self.total = {key: sum(getattr(row, key) for row in self.rows) for key in COUNTS}
        self.total["parameters"] = self.total["weights"] + self.total["biases"]

    def as_dict(self) -> dict[str, Any]:
        return {"layers": [asdict(row) for row in self.rows], "total": dict(self.total)}

    def __repr__(self) -> str:
        return "\n".join([table(HEADER, self._cells()), *self._notes()])

    def _repr_html_(self) -> str:
        return f"{html_table(HEADER, self._cells())}<p>{'<br>'.join(self._notes())}</p>"

    def _cells(self) -> list[list[str]]:
        cells = [
            [row.name, "×".join(map(str, row.output_shape))]
            + [f"{getattr(row, key):,}" for key in COUNTS]
            for row in self.rows
        ]
        return [*cells, ["total", "", *(f"{self.total[key]:,}" for key in COUNTS)]]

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
        return notes


def _memory(values: int) -> str:
    size = 4 * values
    for unit, power in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if size >= 2**power:
            return f"{size / 2**power:,.1f} {unit}"
    return f"{size} bytes"


def _rows(layers: Sequence[Layer]) -> Iterator[Row]:
    """In the order in which the outputs are computed: a container follows its branches."""
    for layer in layers:
        for branch in layer.inside().values():
            yield from _rows(branch)
        learned = [p for p in layer.parameters if not p.statistic]
        biases = sum(p.size for p in learned if p.name.endswith(".bias"))
        yield Row(
            name=str(layer.name),
            output_shape=list(layer.output_shape),
            activations=math.prod(layer.output_shape) if layer.has_own_values else 0,
            weights=sum(p.size for p in learned) - biases,
            biases=biases,
            macs=layer.macs(),
        )
