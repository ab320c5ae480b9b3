"""The results that have a plot. matplotlib is imported only for that."""

from dataclasses import dataclass, field
from typing import Any

from cnnlab.model import health
from cnnlab.training import history


class History(history.History):
    """A dict for each epoch. A notebook shows it as a table.

    history[-1]["loss"], history["loss"], history.plot()
    """

    def plot(self) -> Any:
        """The loss and the main scores by epoch, as a matplotlib Figure."""
        from cnnlab.report.charts import plot_history

        return plot_history(self)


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
