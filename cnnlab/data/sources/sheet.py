"""From a CSV file, as people save it, to its rows, its columns and the files that it names."""

import csv
import io
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import compress, islice
from pathlib import Path
from typing import Any, NamedTuple

from cnnlab.data.classes import composed
from cnnlab.data.images import listing
from cnnlab.data.splits import split_named
from cnnlab.support import machine
from cnnlab.support.errors import InputError, OptionError, setting, suggest
from cnnlab.support.text import untypeset

MOST_BYTES = 1 << 30
MOST_COLUMNS = 20_000
MOST_CELLS = 1 << 28  # the rows times the columns
BYTES_PER_ROW = 200  # of memory, once it is read
SAMPLE = 200  # the rows that are searched for the names of files
FILE_HEADER = re.compile(r"(?i)((image|img|file|photo|picture)s?[ _-]?)*(f?name|path|id|index)?s?")
UNNAMED = "Unnamed: "  # as pandas calls a column of row numbers


class Finder:
    """It takes photos\\cat\\1.jpg, a path from another computer, 1.JPG, and 1 for 001.jpg."""

    def __init__(self, folder: Path, split: str) -> None:
        self.folder = folder
        self.split = split  # the table's, so that train.csv means train/1.jpg and not test/1.jpg

    def find(self, name: str) -> list[Path]:
        """The files that the name can mean."""
        name = name.replace("\\", "/")
        file = self.folder / name
        if listing.is_image(file) and os.path.isfile(file):  # noqa: PTH113
            return [Path(os.path.normpath(file))]
        parts = [part for part in _plain(name).split("/") if part not in ("", ".")][-32:]
        whole, endings, has_one_folder = self._index
        is_foreign = has_one_folder and re.match("/|[A-Za-z]:/", name)
        # Folders in front may be another computer's, but dog/1.jpg must never find cat/1.jpg.
        for start in range(len(parts)):
            key = "/".join(parts[start:])
            found = whole.get(key)
            if start == 0 or is_foreign:
                found = found or endings.get(key) or endings.get(_as_number(key))
            if found:
                return [f for f in found if split_named(f.parent.name) == self.split] or found
        return []

    @cached_property
    def _index(self) -> tuple[dict[str, list[Path]], dict[str, list[Path]], bool]:
        """The files by their path from the folder, and by each ending of it. Suffixes may go."""
        whole: dict[str, list[Path]] = defaultdict(list)
        endings: dict[str, list[Path]] = defaultdict(list)
        files = listing.find_images(self.folder)
        for file in files:
            *folders, name = map(_plain, file.parts[len(self.folder.parts) :])
            stem = name.rpartition(".")[0]
            for start in range(len(folders) + 1):
                for last in name, stem:
                    (endings if start else whole)["/".join([*folders[start:], last])].append(file)
            if _as_number(stem) != stem:
                endings[_as_number(stem)].append(file)
        return whole, endings, len({file.parent for file in files}) == 1


def _plain(name: str) -> str:
    return composed(untypeset(name)).lower()


def _as_number(name: str) -> str:
    """A spreadsheet drops the zeros of 007, and pandas may write it as 7.0."""
    found = re.fullmatch(r"(\d+)(\.0)?", name)
    return f"#{found[1].lstrip('0')}" if found else name


def tables_at(path: Path) -> dict[str, Path]:
    """By split, as in train.csv or valid/_classes.csv. A lone one is under ""."""
    inside = listing.find_files(path) if path.is_dir() else []
    files = [file for file in inside if file.suffix.lower() in (".csv", ".tsv")] or [path]
    names = [str(file.relative_to(path)) for file in files]
    splits = list(map(split_named, names))
    given = [split for split in ("train", "val", "test") if split in splits]
    if len(files) != 1 and (not given or max(map(splits.count, given)) > 1):
        raise InputError(f"holds the tables {listing.first_of(names, 10)}. Name one as data.path.")
    return {"": files[0]} if len(files) == 1 else {one: files[splits.index(one)] for one in given}


@dataclass
class Sheet:
    """Each list has an entry for each row."""

    rows: list[str]  # their numbers, as a spreadsheet counts
    files: list[list[Path]]  # those that the row's name can mean
    splits: list[str]  # by the table that the row is in
    columns: dict[str, list[str]]  # by name, or else by number from 1
    file: str  # the name of the files' column
    delimiter: str

    def joined(self, other: "Sheet") -> "Sheet":
        theirs = {self.file if name == other.file else name: c for name, c in other.columns.items()}
        columns = {
            name: self.columns.get(name, [""] * len(self.rows))
            + theirs.get(name, [""] * len(other.rows))
            for name in self.columns | theirs
        }
        lists = self.rows + other.rows, self.files + other.files, self.splits + other.splits
        return Sheet(*lists, columns, self.file, self.delimiter)

    def only(self, flags: list[bool]) -> "Sheet":
        def kept(some: list[Any]) -> list[Any]:
            return list(compress(some, flags))

        columns = {name: kept(cells) for name, cells in self.columns.items()}
        lists = kept(self.rows), kept(self.files), kept(self.splits)
        return Sheet(*lists, columns, self.file, self.delimiter)

    def show(self, flags: Iterable[object]) -> str:
        """The rows whose flag is true."""
        rows = list(compress(self.rows, flags))
        more = f" and {len(rows) - 20:,} more" if len(rows) > 20 else ""
        return f"{'rows' if len(rows) > 1 else 'row'} {', '.join(rows[:20])}{more}"

    def refuse(self, flags: Iterable[object], problem: str, advice: str = "Mend that.") -> None:
        flags = list(flags)
        if any(flags):
            raise InputError(f"there is {problem} in {self.show(flags)}. {advice}")


class Row(NamedTuple):
    number: int
    cells: list[str]  # without the empty ones at its end

    def at(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


def read(path: Path, finder: Finder, file_column: str | None, tags: str | None, of: str) -> Sheet:
    """If the delimiter parts the `tags`, they take the rest of a row. `of` follows its number."""
    text = _text(path)
    # Each delimiter is tried, since tags and decimal commas can outnumber the true one. With a
    # wrong one a whole row is one cell, which may still end in a file's name.
    trials = {one: _count_files(text, one, finder) for one in ",;\t| "}  # likeliest first
    delimiter = max(trials, key=lambda one: max(trials[one]) if len(trials[one]) > 1 else 0)
    found = trials[delimiter]
    if not any(found):
        advice = f"If the images are elsewhere, run with {setting('data.images', 'FOLDER')}."
        raise InputError(f"the first rows{of} name no image in {finder.folder}. {advice}")
    rows = _whole_rows(text, delimiter)
    merits = [(count > 0 and _has_suffixes(rows, c), count) for c, count in enumerate(found)]
    header, rows = _without_header(rows, merits.index(max(merits)), finder)
    width = len(header) or (2 if tags == delimiter else max(len(row.cells) for row in rows))
    names = header or [str(column + 1) for column in range(width)]
    names = [name or f"{UNNAMED}{column}" for column, name in enumerate(names)]
    file = named(file_column, names, "file_column") if file_column else _files(names, merits)
    columns: dict[str, list[str]] = {}
    for c, name in enumerate(names):
        columns[f"{name} ({c + 1})" if name in columns else name] = [row.at(c) for row in rows]
    files = list(map(finder.find, columns[file]))
    numbers = [f"{row.number}{of}" for row in rows]
    sheet = Sheet(numbers, files, [finder.split] * len(rows), columns, file, delimiter)
    if tags == delimiter and (width == 2 or re.search("(?i)tag|label", names[-1])):
        columns[names[-1]] = [delimiter.join(row.cells[width - 1 :]) for row in rows]
    else:
        advice = "Put quotes around a cell that holds the delimiter, or give the column a name."
        sheet.refuse((len(row.cells) > width for row in rows), "a cell too many", advice)
    return sheet


def named(name: str, names: list[str], key: str) -> str:
    """The column that an option means."""
    found = [name] if name in names else [one for one in names if _plain(one) == _plain(name)]
    if len(found) != 1:
        raise OptionError(f"the table has no column '{name}'. {suggest(name, names)}", key)
    return found[0]


def unclear(what: str, names: list[str], key: str) -> OptionError:
    shown = listing.first_of(names, 20)
    return OptionError(f"the {what} could be in any of the columns {shown}. Name it here.", key)


def _count_files(text: str, delimiter: str, finder: Finder) -> list[int]:
    """For each column, the different files that the first rows name."""
    rows = list(islice(_rows(text[: 1 << 20], delimiter, strict=False), SAMPLE))
    width = min(max((len(row.cells) for row in rows), default=1), MOST_COLUMNS)
    names = ({row.at(column) for row in rows} for column in range(width))
    return [sum(bool(finder.find(name)) for name in some) for some in names]


def _has_suffixes(rows: list[Row], column: int) -> bool:
    return any(listing.is_image(Path(row.at(column))) for row in rows[:SAMPLE])


def _files(names: list[str], merits: list[tuple[bool, int]]) -> str:
    """Row numbers and labels may name files too, if those are called 0.png, 1.png …"""
    best, most = max(merits)
    likely = list(compress(names, (kind == best and 2 * count > most for kind, count in merits)))
    likely = [name for name in likely if not re.match(rf"{UNNAMED}|\d+$", name)] or likely
    likely = list(filter(FILE_HEADER.fullmatch, likely)) or likely
    if len(likely) != 1:
        raise unclear("files", likely or names, "file_column")
    return likely[0]


def _without_header(rows: list[Row], column: int, finder: Finder) -> tuple[list[str], list[Row]]:
    """Any header, and the rows below it. A sample whose file is missing must not pass for one."""
    # A count of the rows above the header, or a header's 0, may happen to name a file.
    finds = [(bool(finder.find(r.at(column))), _has_suffixes([r], column)) for r in rows[:SAMPLE]]
    first = finds.index(max(finds))
    numbers = list(map(str, range(len(rows[first].cells))))  # pandas' names for unnamed columns

    def is_sample(row: Row) -> bool:
        is_alike = len(row.cells) == len(numbers) and row.cells != numbers
        return _has_suffixes([row], column) or (is_alike and bool(re.search(r"\d", row.at(column))))

    while first and is_sample(rows[first - 1]):
        first -= 1
    headers = [index for index in range(first) if len(rows[index].cells) > max(column, 1)]
    called = [index for index in headers if FILE_HEADER.fullmatch(rows[index].at(column) or "-")]
    header = rows[(called or headers)[-1]].cells if headers else []
    body = rows[called[-1] + 1 if called else first :]
    # R and CelebA have no name above the first column, be that row numbers or the files.
    is_short = header and all(len(row.cells) == len(header) + 1 for row in body)
    is_first = all(row.cells[0].isdecimal() for row in body) if column else not called
    return ["", *header] if is_short and is_first else header, body


def _text(path: Path) -> str:
    if not path.is_file():
        raise InputError("is no CSV file, and holds none. data.path must name the table.")
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers"):
        raise InputError("is a spreadsheet. Save it as CSV UTF-8, and name that file.")
    if path.stat().st_size > MOST_BYTES:
        raise InputError(f"has more than {MOST_BYTES:,} bytes.")
    content = path.read_bytes()
    try:
        text = content.decode(json.detect_encoding(content))  # any form of Unicode
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"row {line:,} is not Unicode. Save {path} as CSV UTF-8.") from error
    return re.sub(r'(?<=") +(?=[,;\t|\r\n]|$)', "", text)  # csv allows no space after a quote


def _whole_rows(text: str, delimiter: str) -> list[Row]:
    """The limits come first, as csv makes all the cells of a row before they can be counted."""
    count = max(text.count("\n"), text.count("\r"))
    needed = BYTES_PER_ROW * count + 8 * text.count(delimiter) + 6 * len(text)
    memory = machine.memory_limit()
    if memory is not None and needed > memory:
        raise InputError(f"reading it takes over {needed:,} bytes, and the memory has {memory:,}.")
    lines = re.finditer(r"[^\r\n]+", re.sub(r'"[^"]*"', "", text))
    if max((line[0].count(delimiter) for line in lines), default=0) >= MOST_COLUMNS:
        raise InputError(f"has more than {MOST_COLUMNS:,} columns.")
    try:
        rows = list(_rows(text, delimiter, strict=True))
    except csv.Error as error:
        raise InputError(f"is not a whole CSV file: {error}. Check its quotes.") from error
    if len(rows) * max(len(row.cells) for row in rows) > MOST_CELLS:
        raise InputError(f"its rows times its columns come to more than {MOST_CELLS:,}.")
    return rows


def _rows(text: str, delimiter: str, strict: bool) -> Iterator[Row]:
    """Those that are not blank."""
    lines = io.StringIO(text, newline="")
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    for number, cells in enumerate(reader, start=1):
        cells = [cell.strip() for cell in cells]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield Row(number, cells)
