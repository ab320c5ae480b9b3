"""From a CSV file, as people save it, to its header and its rows."""

import csv
import io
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
        if listing.is_image(file := self.folder / name) and os.path.isfile(file):  # noqa: PTH113
            return [Path(os.path.normpath(file))]
        parts = [part for part in _plain(name).split("/") if part not in ("", ".")]
        whole, endings = self._index
        for key in "/".join(parts), _as_number("/".join(parts)):
            found = whole.get(key) or endings.get(key)
            if found:
                return found
        # Folders in front may be another computer's, but dog/1.jpg must never find cat/1.jpg.
        shorter = ("/".join(parts[start:]) for start in range(1, len(parts)))
        found = next((whole[key] for key in shorter if key in whole), [])
        if found:
            return found
        is_foreign = re.match("/|[A-Za-z]:/", name) and self._has_one_folder
        return endings.get(parts[-1], []) if is_foreign and parts else []

    @cached_property
    def _has_one_folder(self) -> bool:
        return len({files[0].parent for files in self._index[0].values()}) == 1

    @cached_property
    def _index(self) -> tuple[dict[str, list[Path]], dict[str, list[Path]]]:
        """The files by their path from the folder, and by each ending of it. Suffixes may go."""
        whole: dict[str, list[Path]] = defaultdict(list)
        endings: dict[str, list[Path]] = defaultdict(list)
        depth = len(self.folder.parts)
        for file in filter(listing.is_image, listing.find_files(self.folder)):
            *folders, name = (_plain(part) for part in file.parts[depth:])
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
    found = re.fullmatch(r"0*(\d+)(\.0)?", name)
    return f"#{found[1]}" if found else name


# ---- From a CSV file, as people save it, to its header and its rows ----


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


def read_sheet(path: Path, finder: Finder, file_column: str | None) -> Sheet:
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


# ---- Which of a table's columns hold the files, the labels and the splits ----


LABEL_HEADER = re.compile(r"(label|class|classes|category|tag|target)s?([ _-]?names?)?", re.I)
SPLIT_HEADER = re.compile(r"split|(sub|data ?)?set|usage|partition|phase", re.I)
YES = {"1", "1.0", "1,0", "true", "yes", "y", "x", "wahr", "ja", "vrai", "oui", "verdadero"}
NO = {"0", "0.0", "0,0", "false", "no", "n", "falsch", "nein", "faux", "non", "falso"}


class Columns(NamedTuple):
    """What a config says of them."""

    file_column: str | None = None
    label_column: str | list[str] | None = None
    tags: str | None = None
    targets: str | None = None


class Chosen(NamedTuple):
    file: int
    labels: list[int]
    split: int | None
    names: list[str]  # of all the columns


def choose_columns(sheet: Sheet, given: Columns) -> Chosen:
    """Without a header, the columns are called 1, 2 and so on."""
    width = 2 if given.tags == sheet.delimiter else max(len(row.cells) for row in sheet.rows)
    names = sheet.header or [str(number + 1) for number in range(width)]
    # pandas writes its row numbers as a first column without a name.
    named = [c for c, name in enumerate(names) if name and not name.startswith("Unnamed: ")]
    if given.file_column is None:
        file = _file_column(sheet, names, named)
    else:
        file = _called(given.file_column, names, "file_column")
    others = [c for c in named if c != file and any(row.at(c) for row in sheet.rows)]
    split = next((c for c in others if _holds_splits(sheet, c, names[c])), None)
    if given.label_column is None:
        labels = _label_columns(sheet, names, [c for c in others if c != split])
    else:
        wanted = [given.label_column] if isinstance(given.label_column, str) else given.label_column
        labels = [_called(name, names, "label_column") for name in wanted]
    if not labels or file in labels or len(set(labels)) < len(labels):
        raise OptionError("name each column of labels once, and not the files'.", "label_column")
    return Chosen(file, labels, None if split in labels else split, names)


def _called(name: str, names: list[str], key: str) -> int:
    found = [c for c, one in enumerate(names) if one == name]
    found = found or [c for c, one in enumerate(names) if one.lower() == name.lower()]
    if len(found) != 1:
        problem = "several columns" if found else "no column"
        raise OptionError(f"the table has {problem} '{name}'. {suggest(name, names)}", key)
    return found[0]


def _file_column(sheet: Sheet, names: list[str], named: list[int]) -> int:
    """Row numbers and labels can happen to name files too, if those are called 0.png, 1.png …"""
    found = sheet.files_found[: len(names)]
    likely = [c for c, count in enumerate(found) if count]
    for is_better in (
        lambda c: has_suffixes(sheet.rows, c),
        lambda c: c in named,
        lambda c: bool(FILE_HEADER.fullmatch(names[c])),
        lambda c: 2 * found[c] > max(found),
        lambda c: not is_yes_or_no(sheet, c),
    ):
        likely = list(filter(is_better, likely)) or likely
    if len(likely) != 1:
        raise _unclear("files", [names[c] for c in likely] or names, "file_column")
    return likely[0]


def _holds_splits(sheet: Sheet, column: int, name: str) -> bool:
    values = {row.at(column) for row in sheet.rows}
    splits = set(map(split_named, values))
    if SPLIT_HEADER.fullmatch(name):
        return any(splits)
    return len(splits) > 1 and all(splits)


def _label_columns(sheet: Sheet, names: list[str], others: list[int]) -> list[int]:
    if not others:
        raise OptionError("the table has no column of labels beside that of the files.", "path")
    if len(called := [c for c in others if LABEL_HEADER.fullmatch(names[c])]) == 1:
        return called
    if len(others) == 1 or all(is_yes_or_no(sheet, column) for column in others):
        return others
    raise _unclear("labels", [names[c] for c in others], "label_column")


def is_yes_or_no(sheet: Sheet, column: int) -> bool:
    """Beside 0, a −1 would mean something else, such as "unsure"."""
    values = {row.at(column).lower() for row in sheet.rows} - {""}
    return values <= YES | NO or values <= {"1", "-1"}


def _unclear(what: str, names: list[str], key: str) -> OptionError:
    shown = ", ".join(names[:10] + ["…"] * (len(names) > 10))
    return OptionError(f"the {what} could be in any of the columns {shown}. Name it here.", key)
