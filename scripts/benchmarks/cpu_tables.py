"""Turns the runs of a race into a table's cells."""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median

from scripts.benchmarks.turns import Result, stolen_share

Rows = Iterator[list[str]]
"""The headings, and then each row as soon as it has been measured."""

FIRST_WIDTH = 36
LEAST_WIDTH = 12


@dataclass
class Runs:
    """One race, run several times. Each cell is the median of what the runs gave."""

    races: list[dict[str, Result]]

    def time(self, name: str) -> str:
        """In ms. The spread is between the runs, or between the turns of a single run."""
        if len(self.races) == 1:
            return str(self.races[0][name])
        return str(Result([race[name].median for race in self.races]))

    def speed_up(self, name: str, *over: str) -> str:
        """Over the fastest of those. Times are divided within a run, since a machine drifts."""
        ratios = []
        for race in self.races:
            fastest = min(race[peer].median for peer in over)
            ratios.append(fastest / race[name].median)
        if len(ratios) == 1:
            return f"{ratios[0]:.2f}×"
        return f"{median(ratios):.2f}× ({min(ratios):.2f}–{max(ratios):.2f})"

    def faults(self, name: str) -> str:
        counts = [median(race[name].faults) for race in self.races]
        return f"{median(counts):,.0f}"

    def megabytes(self, name: str, turn: int = -1) -> str:
        peaks = [race[name].peak_bytes[turn] for race in self.races]
        return f"{median(peaks) / 1e6:,.0f}"

    def stolen(self) -> str:
        return stolen_share(result for race in self.races for result in race.values())


def show(rows: Rows) -> None:
    """The headings decide the columns' widths, since no row waits for the later ones."""
    headings = next(rows)
    widths = [max(len(heading), LEAST_WIDTH) for heading in headings[1:]]
    _print_row(headings, widths)
    for row in rows:
        _print_row(row, widths)


def _print_row(row: list[str], widths: list[int]) -> None:
    cells = [cell.rjust(width) for cell, width in zip(row[1:], widths, strict=True)]
    print(row[0].ljust(FIRST_WIDTH), *cells, sep="  ", flush=True)
