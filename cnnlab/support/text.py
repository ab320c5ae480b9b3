"""Text for terminals, spreadsheets and pages: tables, and users' names made safe to show."""

import csv
import io
import os
import re
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path
from typing import Any

# Control characters drive a terminal, and those for right-to-left text reorder a whole line.
_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_FOLDERS = re.compile(r"(?<![^\s'\"(=])(?:[A-Za-z]:)?[/\\]+(?:[^\s/\\]+[/\\])+")
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_TYPESET = str.maketrans("\xa0\u2007\u2009\u202f\u3000\u2212", "     -", "\u200b\u2060\ufeff")


def printable(line: str) -> str:
    """With each control character written out, as in \\x1b."""
    return _CONTROLS.sub(lambda found: repr(found[0])[1:-1], line)


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def without_folders(text: str, paths: Iterable[str | Path] = ()) -> str:
    """With each absolute path cut down to …/NAME, for a page that will be passed on.

    A path with spaces has no clear end in a sentence, so list the `paths` that are known.
    """
    folders = {folder for path in paths for folder in Path(path).parents if folder.name}
    for folder in sorted(map(str, filter(Path.is_absolute, folders)), key=len, reverse=True):
        text = text.replace(folder + os.sep, "…/")
    return _FOLDERS.sub("…/", text)


def csv_line(cells: Sequence[Any]) -> str:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    safe = [f"'{c}" if isinstance(c, str) and _FORMULA.match(c) else c for c in cells]
    # Some spreadsheets also start a new cell or row at these, unless they stand in quotes.
    splits = any(re.search("[;\t\r]", str(cell)) for cell in cells)
    quoting: Any = csv.QUOTE_NONNUMERIC if splits else csv.QUOTE_MINIMAL
    line = io.StringIO()
    csv.writer(line, quoting=quoting, lineterminator="\n").writerow(safe)
    return line.getvalue().removesuffix("\n")


def table(header: Sequence[str], rows: Sequence[Sequence[str]], left: int = 1) -> str:
    """The first `left` columns are set to the left, and the others, for numbers, to the right."""
    lines = [[printable(cell) for cell in line] for line in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(width) if index < left else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(line, widths, strict=True))
        ).rstrip()
        for line in lines
    )


def show_share(share: float | None) -> str:
    return "n/a" if share is None else f"{share:.2%}"


def show_number(value: float, digits: int = 3) -> str:
    return f"{value + 0.0:.{digits}g}"  # the sum turns −0 into 0


def html_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"

    body = "".join(line("td", row) for row in rows)
    return f"<table><thead>{line('th', header)}</thead><tbody>{body}</tbody></table>"


def untypeset(cell: str) -> str:
    """Text that is pasted from a page brings spaces and minus signs that only look ordinary."""
    return cell if cell.isascii() else re.sub(r"^–(?=\d)", "-", cell.translate(_TYPESET).strip())


def ungrouped(cell: str) -> str:
    """Without the signs between thousands, if a decimal sign shows that they are that."""
    found = re.fullmatch(r"[+-]?\d{1,3}([.,'’\s])\d{3}(\1\d{3})*(?!\1)[.,]\d+", cell)
    return cell.replace(found[1], "") if found else cell
