"""From a CSV file, as people save it, to its header and its rows."""

import csv
import io
import json
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from cnnlab.data.images import listing
from cnnlab.data.sources.table_files import Finder
from cnnlab.support.errors import InputError, setting

MOST_BYTES = 1 << 30
MOST_COLUMNS = 20_000
DELIMITERS = ",;\t| "  # the likeliest first
SAMPLE = 200  # the rows that are searched for the names of files
FILE_HEADER = re.compile(
    r"((image|img|file|photo|picture)s?[ _-]?)*(f?name|path|id|index)?s?", re.I
)


class Row(NamedTuple):
    number: int  # as a spreadsheet counts
    cells: list[str]  # without the empty ones at its end

    def at(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


class Sheet(NamedTuple):
    header: list[str] | None
    rows: list[Row]
    delimiter: str
    files_found: list[int]  # for each column, the different files that the first rows name


def read(path: Path, finder: Finder, file_column: str | None) -> Sheet:
    text = _text(path)
    # Each delimiter is tried, since tags and decimal commas can outnumber the true one.
    trials = {one: _files_by_column(_sample(text, one), finder) for one in DELIMITERS}
    delimiter = max(trials, key=lambda one: _merit(trials[one]))
    if not any(found := trials[delimiter]):
        raise InputError(
            f"{path}: its first rows name no image in {finder.folder}. If the images are "
            f"elsewhere, run with {setting('data.images', 'FOLDER')}."
        )
    try:
        rows = list(_rows(text, delimiter))
    except csv.Error as error:
        raise InputError(f"{path}: is not a whole CSV file: {error}. Check its quotes.") from error
    if max(len(row.cells) for row in rows) > MOST_COLUMNS:
        raise InputError(f"{path}: has more than {MOST_COLUMNS:,} columns.")
    column = _likeliest(rows, found, finder)
    header, rows = _without_heading(rows, column, finder, file_column)
    if header and column and all(_is_numbered(row, len(header)) for row in rows):
        header = ["", *header]  # R's write.table leaves out the cell above its row numbers
    return Sheet(header, rows, delimiter, found)


def _is_numbered(row: Row, columns: int) -> bool:
    return len(row.cells) == 1 + columns and row.cells[0].isdecimal()


def _text(path: Path) -> str:
    if not path.is_file():
        raise InputError(
            f"{path}: is not a file. data.path must name the table, such as labels.csv."
        )
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers"):
        raise InputError(f"{path}: is a spreadsheet. Save it as CSV UTF-8, and name that file.")
    if path.stat().st_size > MOST_BYTES:
        raise InputError(f"{path}: has more than {MOST_BYTES:,} bytes.")
    content = path.read_bytes()
    try:
        return content.decode(json.detect_encoding(content))  # any form of Unicode
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path}: row {line:,} is not Unicode, and the file does not say which code page it "
            "is in. Save it as CSV UTF-8."
        ) from error


def _rows(text: str, delimiter: str, strict: bool = True) -> Iterator[Row]:
    """Those that are not blank."""
    text = re.sub(r'(?<=") +(?=[,;\t|\r\n]|$)', "", text)  # csv allows no space after a quote
    lines = io.StringIO(text, newline="")
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    for number, cells in enumerate(reader, start=1):
        cells = [cell.strip() for cell in cells]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield Row(number, cells)


def _sample(text: str, delimiter: str) -> list[Row]:
    try:
        return list(islice(_rows(text[: 1 << 20], delimiter, strict=False), SAMPLE))
    except csv.Error:
        return []


def _files_by_column(rows: list[Row], finder: Finder) -> list[int]:
    width = min(max((len(row.cells) for row in rows), default=0), MOST_COLUMNS)
    names = ({row.at(column) for row in rows} for column in range(width))
    return [sum(bool(finder.find(name)) for name in some) for some in names]


def _merit(found: list[int]) -> tuple[bool, int]:
    """With a wrong delimiter a whole row is one cell, which may still end in a file's name."""
    return any(found) and len(found) > 1, max(found, default=0)


def _likeliest(rows: list[Row], found: list[int], finder: Finder) -> int:
    """Of the columns that name files, one with suffixes, or else the one that names the most."""
    return max(range(len(found)), key=lambda c: (found[c] > 0 and has_suffixes(rows, c), found[c]))


def has_suffixes(rows: list[Row], column: int) -> bool:
    return any(listing.is_image(Path(row.at(column))) for row in rows[:SAMPLE])


def _without_heading(
    rows: list[Row], column: int, finder: Finder, file_column: str | None
) -> tuple[list[str] | None, list[Row]]:
    """The header, if there is one, and the rows below it and any title.

    A first row whose file is missing must not pass for either, or it would go unnoticed.
    """
    first = next((i for i, row in enumerate(rows[:SAMPLE]) if finder.find(row.at(column))), 0)
    later = {cell for row in rows[first : first + SAMPLE] for cell in row.cells} - {""}

    def is_named(row: Row) -> bool:
        names = {cell.lstrip("# ") for cell in row.cells} - {""}
        return file_column in names or any(map(FILE_HEADER.fullmatch, names - later))

    def is_sample(row: Row) -> bool:
        name = row.at(column)
        others = row.cells[:column] + row.cells[column + 1 :]
        # A header may number its columns, as pandas does for those that have no names.
        is_counting = _counts(row.cells) or (_counts(others) and (len(others) > 2 or not name))
        is_id = bool(others and re.search(r"\d", name))
        is_alike = (is_id or later & set(others)) and not (is_named(row) or is_counting)
        return has_suffixes([row], column) or bool(is_alike)

    if first == 0 and _counts(rows[0].cells) and has_suffixes(rows[1:2], column):
        first = 1  # its 0 has happened to name a file
    while first and is_sample(rows[first - 1]):
        first -= 1
    headers = [i for i, row in enumerate(rows[:first]) if len(row.cells) > max(column, 1)]
    named = [i for i in headers if is_named(rows[i])]
    if named:
        return rows[named[-1]].cells, rows[named[-1] + 1 :]
    return rows[headers[-1]].cells if headers else None, rows[first:]


def _counts(cells: list[str]) -> bool:
    return bool(cells) and cells == [str(number) for number in range(len(cells))]
