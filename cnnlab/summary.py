"""The course's table of a network: shapes, values, weights and multiply-adds for one sample."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from cnnlab.layers.base import Layer
from cnnlab.network import Network
from cnnlab.tables import table

COUNTS = ("activations", "weights", "biases", "macs")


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

    def __init__(self, network: Network) -> None:
        shape = network.input_shape
        self.rows = [Row("input", list(shape), math.prod(shape)), *_rows(network.layers)]
        self.total = {key: sum(getattr(row, key) for row in self.rows) for key in COUNTS}
        self.total["parameters"] = self.total["weights"] + self.total["biases"]

    def as_dict(self) -> dict[str, Any]:
        return {"layers": [asdict(row) for row in self.rows], "total": dict(self.total)}

    def __repr__(self) -> str:
        rows = [
            [row.name, "×".join(map(str, row.output_shape))]
            + [f"{getattr(row, key):,}" for key in COUNTS]
            for row in self.rows
        ]
        rows.append(["total", "", *(f"{self.total[key]:,}" for key in COUNTS)])
        header = ["layer", "output", "activations", "weights", "biases", "multiply-adds"]
        return f"{table(header, rows)}\n{self.total['parameters']:,} parameters"


def _rows(layers: Sequence[Layer]) -> Iterator[Row]:
    """In the order in which the outputs are computed: a residual block follows its branches."""
    for layer in layers:
        for branch in layer.branches().values():
            yield from _rows(branch)
        sizes = {p.name.rpartition(".")[2]: p.size for p in layer.parameters}
        yield Row(
            name=str(layer.name),
            output_shape=list(layer.output_shape),
            activations=math.prod(layer.output_shape) if layer.has_own_values else 0,
            weights=sizes.get("weight", 0),
            biases=sizes.get("bias", 0),
            macs=layer.macs(),
        )
