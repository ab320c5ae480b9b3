"""The results that have a plot. matplotlib is imported only for that."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cnnlab.model import health
from cnnlab.support.errors import InputError
from cnnlab.training import history


class History(history.History):
    """A dict for each epoch. A notebook shows it as a table.

    history[-1]["loss"], history["loss"], history.plot()
    """

    def plot(self, *columns: str) -> Any:
        """A matplotlib Figure with a panel for each column, as in history.plot("loss", "lr").

        By default it has the loss and the main scores. A panel shows the validation's curve too.
        """
        from cnnlab.report.charts import plot_history

        for column in columns if self else ():
            self._require_numbers(column)
        return plot_history(self, columns)

    def _require_numbers(self, column: str) -> None:
        if not isinstance(column, str):
            raise InputError('plot takes the names of columns, as in history.plot("loss", "lr").')
        twin = f"validation_{column}"
        names = [name for name in (column, twin) if name in history.columns_of(self)] or [column]
        values = [value for name in names for value in self[name] if value is not None]
        arrays = map(np.asarray, values)
        if not values or any(one.ndim or one.dtype.kind not in "biuf" for one in arrays):
            raise InputError(
                f"the column '{column}' does not hold a number for each epoch to plot."
            )


@dataclass(frozen=True)
class RateSearch:
    """`suggestion` is the rate at which the loss had made half of its fall.

    It is at most a tenth of the rate with the lowest loss, which is already close to blowing up.
    """

    suggestion: float
    rates: list[float] = field(repr=False)
    losses: list[float] = field(repr=False)  # smoothed

    def plot(self) -> Any:
        """The loss at each rate, as a matplotlib Figure."""
        from cnnlab.report.charts import plot_search

        return plot_search(self.rates, self.losses, self.suggestion)


class Health(health.Health):
    """It prints as a table, with `notes` on what is wrong.

    health["relu1"].dead, health.notes, health.plot()
    """

    def plot(self) -> Any:
        """The activations, the dead units and the gradient norms, as a matplotlib Figure."""
        from cnnlab.report.diagram import plot_health

        return plot_health(self)
