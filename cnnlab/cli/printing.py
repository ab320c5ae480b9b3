"""Output that several verbs share."""

import sys
from collections.abc import Iterable, Sequence

from cnnlab.support.text import csv_line, printable


def print_csv(header: Sequence[str], rows: Iterable[Sequence[str | float]]) -> None:
    print(csv_line(header))
    for row in rows:
        print(printable(csv_line(row)) if sys.stdout.isatty() else csv_line(row))
