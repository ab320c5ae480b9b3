"""What training has achieved so far, and whether that is a reason to stop."""

import math
from dataclasses import dataclass, field
from typing import Any

from cnnlab.config.schema import Training
from cnnlab.formats.run_folder import COLUMNS, OWN_COLUMNS
from cnnlab.support.errors import InputError, suggest
from cnnlab.support.options import NonNegative, Number, Options, Whole
from cnnlab.support.text import html_table, table
from cnnlab.tasks.scores import ERRORS, TITLES

Row = dict[str, Any]
"""One epoch of the history."""

SHOWN_ROWS = 5  # at each end of a notebook's table


class UnknownColumn(InputError, KeyError):
    __str__ = InputError.__str__  # a KeyError would put the message in quotes


class History(list[Row]):
    """A dict for each epoch. A notebook shows it as a table."""

    def __getitem__(self, key: Any) -> Any:
        """An epoch's row by its index, or a column by its name."""
        if isinstance(key, slice):
            return type(self)(super().__getitem__(key))
        if not isinstance(key, str):
            return super().__getitem__(key)
        columns = columns_of(self)
        if self and key not in columns:
            raise UnknownColumn(f"the history has no column '{key}'. {suggest(key, columns)}")
        return [row.get(key) for row in self]

    @classmethod
    def parse(cls, rows: Any) -> "History":
        """From a checkpoint's JSON."""
        for epoch, row in enumerate(rows, start=1):
            if not (
                _is_row(row, epoch) and row.keys() & OWN_COLUMNS == rows[0].keys() & OWN_COLUMNS
            ):
                raise InputError(f"it is damaged: its record of epoch {epoch} makes no sense.")
        return cls(rows)

    def _repr_html_(self) -> str:
        return html_table(*self._briefly())

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """The text that a notebook stores beside the table."""
        printer.text(table(*self._briefly(), left=0))

    def _briefly(self) -> tuple[list[str], list[list[str]]]:
        """The first and the last epochs, in the columns that hold anything."""
        columns = [key for key in columns_of(self) if any(one is not None for one in self[key])]
        cells = [[show_value(row.get(key)) for key in columns] for row in self]
        if len(cells) > 2 * SHOWN_ROWS + 1:
            cells[SHOWN_ROWS:-SHOWN_ROWS] = [["…"] * len(columns)]
        return columns, cells


def columns_of(rows: list[Row]) -> list[str]:
    return list(dict.fromkeys(key for row in rows for key in row))


def _is_row(row: Any, epoch: int) -> bool:
    if not isinstance(row, dict) or not row.keys() >= COLUMNS or row["epoch"] != epoch:
        return False
    return all(
        isinstance(value, float) or key == "epoch" or (value is None and "accuracy" in key)
        for key, value in row.items()
        if key in OWN_COLUMNS
    )


def show_value(value: Any) -> str:
    if not isinstance(value, float):
        return "" if value is None else str(value)
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


@dataclass
class Unfinished(Options):
    """How far the epoch after the history's last one has come."""

    steps: Whole = 0
    seconds: NonNegative = 0.0
    totals: list[list[Number]] = field(default_factory=list)  # each rank's, as in a LossMeter


def shortfall(row: Row, monitor: str) -> float:
    """What training watches in an epoch, as a number that should fall: an error, or 1 − a score."""
    value = row.get(f"validation_{monitor}")
    if not isinstance(value, int | float):
        return math.inf
    return value if monitor in ERRORS else 1 - value


def watched(monitor: str) -> str:
    return f"validation {TITLES.get(monitor, monitor)}"


def at_its_best(monitor: str) -> str:
    return f"the {'lowest' if monitor in ERRORS else 'highest'} {watched(monitor)}"


def best_epoch(history: list[Row], monitor: str = "loss") -> int | None:
    """The first epoch with the best value of `monitor`."""
    rows = [row for row in history if shortfall(row, monitor) < math.inf]
    return min(rows, key=lambda row: shortfall(row, monitor))["epoch"] if rows else None


def reason_to_stop(
    history: list[Row], best: int | None, training: Training, start: int = 0
) -> str | None:
    """`best` is the best epoch so far. Patience counts from `start` on."""
    change = abs(history[-1]["loss"] - history[-2]["loss"]) if len(history) > 1 else math.inf
    if training.tolerance and change < training.tolerance:
        return f"the loss changed by less than {training.tolerance:g}"
    if training.patience and best and len(history) - max(best, start) >= training.patience:
        improved = "fallen" if training.monitor in ERRORS else "risen"
        return f"the {watched(training.monitor)} has not {improved} since epoch {best}"
    return None
