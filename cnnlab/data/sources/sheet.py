"""From a CSV file, as people save it, to its rows, its columns and the files that it names."""

import csv
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from cnnlab.data.classes import composed
from cnnlab.data.images import listing
from cnnlab.data.splits import split_named
from cnnlab.support import machine
from cnnlab.support.errors import InputError, OptionError, setting, suggest

# ---- From a name in a table to an image file, however that name was written ----


class Finder:
    """It takes photos\\cat\\1.jpg, a path from another computer, 1.JPG, and 1 for 001.jpg."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def find(self, name: str) -> list[Path]:
        """The files that the name can mean."""
        name = name.replace("\\", "/")
        if not name:
            return []
        file = self.folder / name
        if listing.is_image(file) and os.path.isfile(file):  # noqa: PTH113
            return [Path(os.path.normpath(file))]
        parts = [part for part in _plain(name).split("/") if part not in ("", ".")]
        whole, endings = self._index
        for key in "/".join(parts), _as_number("/".join(parts)):
            found = whole.get(key) or endings.get(key)
            if found:
                return found
        # Folders in front may be another computer's, but dog/1.jpg must never find cat/1.jpg.
        starts = range(max(len(parts) - self._depth, 1), len(parts))
        for key in ("/".join(parts[start:]) for start in starts):
            if key in whole:
                return whole[key]
        is_foreign = re.match("/|[A-Za-z]:/", name) and self._has_one_folder
        return endings.get(parts[-1], []) if is_foreign and parts else []

    @cached_property
    def _depth(self) -> int:
        return max((key.count("/") + 1 for key in self._index[0]), default=0)

    @cached_property
    def _has_one_folder(self) -> bool:
        return len({files[0].parent for files in self._index[0].values()}) == 1

    @cached_property
    def _index(self) -> tuple[dict[str, list[Path]], dict[str, list[Path]]]:
        """The files by their path from the folder, and by each ending of it. Suffixes may go."""
        whole: dict[str, list[Path]] = defaultdict(list)
        endings: dict[str, list[Path]] = defaultdict(list)
        depth = len(self.folder.parts)
        for file in listing.find_images(self.folder):
            *folders, name = [_plain(part) for part in file.parts[depth:]]
            stem = name.rpartition(".")[0]
            for start in range(len(folders) + 1):
                for last in name, stem:
                    (endings if start else whole)["/".join([*folders[start:], last])].append(file)
            number = _as_number(stem)
            if number != stem:
                endings[number].append(file)
        return whole, endings


def _plain(name: str) -> str:
    return composed(name).lower()


def _as_number(name: str) -> str:
    """A spreadsheet drops the zeros of 007, and pandas may write it as 7.0."""
    found = re.fullmatch(r"(\d+)(\.0)?", name)
    return f"#{found[1].lstrip('0')}" if found else name


# ---- The header and the rows ----


MOST_BYTES = 1 << 30
MOST_COLUMNS = 20_000
MOST_DELIMITERS = 10 * MOST_COLUMNS  # in a row, with those in quotes and those at its end
MOST_CELLS = 1 << 28  # the rows times the columns
BYTES_PER_ROW = 200  # of memory, once it is read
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


def _read_rows(path: Path, finder: Finder) -> tuple[list[Row], str, list[int]]:
    """Also the delimiter, and for each column the different files that the first rows name."""
    text = _text(path)
    # Each delimiter is tried, since tags and decimal commas can outnumber the true one.
    trials = {one: _files_by_column(_sample(text, one), finder) for one in DELIMITERS}
    delimiter = max(trials, key=lambda one: _merit(trials[one]))
    if not any(trials[delimiter]):
        raise InputError(
            f"its first rows name no image in {finder.folder}. If the images are elsewhere, run "
            f"with {setting('data.images', 'FOLDER')}."
        )
    _check_room(text, delimiter)
    try:
        rows = list(_rows(text, delimiter))
    except csv.Error as error:
        raise InputError(f"is not a whole CSV file: {error}. Check its quotes.") from error
    if len(rows) * max(len(row.cells) for row in rows) > MOST_CELLS:
        raise InputError(f"its rows times its columns come to more than {MOST_CELLS:,}.")
    return rows, delimiter, trials[delimiter]


def _check_room(text: str, delimiter: str) -> None:
    rows = max(text.count("\n"), text.count("\r"))
    needed = BYTES_PER_ROW * rows + 8 * text.count(delimiter) + 2 * len(text)
    memory = machine.memory_limit()
    if memory is not None and needed > memory:
        raise InputError(
            f"reading it takes over {needed:,} bytes, and there are {memory:,} bytes of memory."
        )


def _text(path: Path) -> str:
    if not path.is_file():
        raise InputError("is not a file. data.path must name the table, such as labels.csv.")
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers"):
        raise InputError("is a spreadsheet. Save it as CSV UTF-8, and name that file.")
    if path.stat().st_size > MOST_BYTES:
        raise InputError(f"has more than {MOST_BYTES:,} bytes.")
    content = path.read_bytes()
    try:
        return content.decode(json.detect_encoding(content))  # any form of Unicode
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"row {line:,} is not Unicode, and the file does not say which code page it "
            "is in. Save it as CSV UTF-8."
        ) from error


def _rows(text: str, delimiter: str, strict: bool = True) -> Iterator[Row]:
    """Those that are not blank."""
    text = re.sub(r'(?<=") +(?=[,;\t|\r\n]|$)', "", text)  # csv allows no space after a quote
    too_wide = InputError(f"has more than {MOST_COLUMNS:,} columns.")
    delimiters = 0  # in the row that is being read, which may span lines

    def lines() -> Iterator[str]:
        """csv makes all the cells of a row before they can be counted."""
        nonlocal delimiters
        for line in re.finditer(r"[^\r\n]*(?:\r\n?|\n|$)", text):
            delimiters += text.count(delimiter, *line.span())
            if strict and delimiters > MOST_DELIMITERS:
                raise too_wide
            yield line[0]

    reader = csv.reader(lines(), delimiter=delimiter, skipinitialspace=True, strict=strict)
    for number, cells in enumerate(reader, start=1):
        delimiters = 0
        cells = [cell.strip() for cell in cells]
        while cells and not cells[-1]:
            cells.pop()
        if strict and len(cells) > MOST_COLUMNS:
            raise too_wide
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


def _likeliest(rows: list[Row], found: list[int]) -> int:
    """Of the columns that name files, one with suffixes, or else the one that names the most."""
    return max(range(len(found)), key=lambda c: (found[c] > 0 and _has_suffixes(rows, c), found[c]))


def _has_suffixes(rows: list[Row], column: int) -> bool:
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
        return _has_suffixes([row], column) or bool(is_alike)

    if first == 0 and _counts(rows[0].cells) and _has_suffixes(rows[1:2], column):
        first = 1  # its 0 has happened to name a file
    while first and is_sample(rows[first - 1]):
        first -= 1
    headers = [i for i, row in enumerate(rows[:first]) if len(row.cells) > max(column, 1)]
    named = [i for i in headers if is_named(rows[i])]
    if not headers:
        return None, rows[first:]
    header = rows[(named or headers)[-1]].cells
    body = rows[named[-1] + 1 if named else first :]
    if column and all(len(cells) == 1 + len(header) and cells[0].isdecimal() for _, cells in body):
        header = ["", *header]  # R's write.table leaves out the cell above its row numbers
    return header, body


def _counts(cells: list[str]) -> bool:
    return bool(cells) and cells == [str(number) for number in range(len(cells))]


# ---- Which of a table's columns hold the files, the labels and the splits ----


LABEL_HEADER = re.compile(r"(label|class|classes|category|tag|target)s?([ _-]?names?)?", re.I)
SPLIT_HEADER = re.compile(r"split|(sub|data ?)?set|usage|partition|phase", re.I)
YES = {"1", "1.0", "1,0", "true", "yes", "y", "x", "wahr", "ja", "vrai", "oui", "verdadero"}
NO = {"0", "0.0", "0,0", "false", "no", "n", "falsch", "nein", "faux", "non", "falso"}


class Sheet:
    """A table's `rows`, the `names` of its columns, and which of them is the `file` column.

    Without a header, the columns are called 1, 2 and so on.
    """

    def __init__(
        self, path: Path, finder: Finder, file_column: str | None, tags: str | None
    ) -> None:
        rows, self.delimiter, found = _read_rows(path, finder)
        header, self.rows = _without_heading(rows, _likeliest(rows, found), finder, file_column)
        width = 2 if tags == self.delimiter else max(len(row.cells) for row in self.rows)
        self.names = header or [str(number + 1) for number in range(width)]
        self.file = self._called(file_column, "file_column") if file_column else self._files(found)

    def cells(self, column: int) -> list[str]:
        return [row.at(column) for row in self.rows]

    def is_yes_or_no(self, column: int) -> bool:
        """Beside 0, a −1 would mean something else, such as "unsure"."""
        values = set(map(str.lower, self.cells(column))) - {""}
        return values <= YES | NO or values <= {"1", "-1"}

    def choose(self, label_column: str | list[str] | None) -> tuple[list[int], int | None]:
        """The columns of the labels, and that of the splits."""
        named = filter(self._is_named, range(len(self.names)))
        others = [c for c in named if c != self.file and any(self.cells(c))]
        split = next(filter(self._holds_splits, others), None)
        if label_column is None:
            labels = self._labels([c for c in others if c != split])
        else:
            wanted = [label_column] if isinstance(label_column, str) else label_column
            labels = [self._called(name, "label_column") for name in wanted]
        if not labels or self.file in labels or len(set(labels)) < len(labels):
            raise OptionError(
                "name each column of labels once, and not the files'.", "label_column"
            )
        return labels, None if split in labels else split

    def _is_named(self, column: int) -> bool:
        """pandas writes its row numbers as a first column without a name."""
        return bool(self.names[column]) and not self.names[column].startswith("Unnamed: ")

    def _called(self, name: str, key: str) -> int:
        found = [c for c, one in enumerate(self.names) if one == name]
        found = found or [c for c, one in enumerate(self.names) if one.lower() == name.lower()]
        if len(found) != 1:
            problem = "several columns" if found else "no column"
            raise OptionError(f"the table has {problem} '{name}'. {suggest(name, self.names)}", key)
        return found[0]

    def _files(self, found: list[int]) -> int:
        """Row numbers and labels may name files too, if those are called 0.png, 1.png …"""
        found = found[: len(self.names)]
        likely = [c for c, count in enumerate(found) if count]
        for is_better in (
            lambda c: _has_suffixes(self.rows, c),
            self._is_named,
            lambda c: bool(FILE_HEADER.fullmatch(self.names[c])),
            lambda c: 2 * found[c] > max(found),
            lambda c: not self.is_yes_or_no(c),
        ):
            likely = list(filter(is_better, likely)) or likely
        if len(likely) != 1:
            raise self._unclear("files", likely, "file_column")
        return likely[0]

    def _holds_splits(self, column: int) -> bool:
        splits = set(map(split_named, set(self.cells(column))))
        if SPLIT_HEADER.fullmatch(self.names[column]):
            return any(splits)
        return len(splits) > 1 and all(splits)

    def _labels(self, others: list[int]) -> list[int]:
        if not others:
            raise OptionError("the table has no column of labels beside that of the files.", "path")
        called = [c for c in others if LABEL_HEADER.fullmatch(self.names[c])]
        if len(called) == 1:
            return called
        if len(others) == 1 or all(map(self.is_yes_or_no, others)):
            return others
        raise self._unclear("labels", others, "label_column")

    def _unclear(self, what: str, columns: list[int], key: str) -> OptionError:
        shown = listing.first_of([self.names[c] for c in columns] or self.names, 10)
        return OptionError(f"the {what} could be in any of the columns {shown}. Name it here.", key)
