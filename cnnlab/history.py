"""What training has achieved so far, and whether that is a reason to stop."""

from dataclasses import dataclass, field
from typing import Any

from cnnlab.options import NonNegative, Number, Options, Whole
from cnnlab.tables import html_table

Row = dict[str, Any]
"""One epoch of the history."""


class History(list[Row]):
    """A dict for each epoch. A notebook shows it as a table."""

    def _repr_html_(self) -> str:
        columns = list(dict.fromkeys(key for row in self for key in row))
        cells = [[_show(row.get(key)) for key in columns] for row in self]
        if len(cells) > 40:
            cells[20:-20] = [["…"] * len(columns)]
        return html_table(columns, cells)


def _show(value: float | None) -> str:
    return "" if value is None else f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


@dataclass
class Unfinished(Options):
    """How far the epoch after the history's last one has come."""

    steps: Whole = 0
    seconds: NonNegative = 0.0
    totals: list[list[Number]] = field(default_factory=list)  # each rank's, as in a Tally


def best_epoch(history: History) -> int | None:
    """The first epoch with the lowest validation loss."""
    rows = [row for row in history if "validation_loss" in row]
    return min(rows, key=lambda row: row["validation_loss"])["epoch"] if rows else None


def reason_to_stop(history: History, tolerance: float | None, patience: int | None) -> str | None:
    if (
        tolerance
        and len(history) > 1
        and abs(history[-1]["loss"] - history[-2]["loss"]) < tolerance
    ):
        return f"the loss changed by less than {tolerance:g}"
    if patience and (best := best_epoch(history)) and len(history) - best >= patience:
        return f"the validation loss has not fallen since epoch {best}"
    return None
