"""Your own pictures, with their labels in a CSV file: a row for each, such as `1.jpg,cat`."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import compress, product
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np

from cnnlab.data.classes import composed
from cnnlab.data.dataset import Dataset
from cnnlab.data.images import cache, reading
from cnnlab.data.sources.base import ImageFiles, Request
from cnnlab.data.sources.sheet import NO, YES, Finder, Row, Sheet
from cnnlab.data.splits import split_named
from cnnlab.support.errors import InputError, OptionError, setting
from cnnlab.support.options import Text, rule

Names = Annotated[Text | list[Text], rule("a column's name, or a list of them")]


class Targets(NamedTuple):
    y: np.ndarray  # a row for each of the sheet's: int32 labels, bool tags or float values
    classes: list[str] | None
    notes: list[str]


@dataclass
class Table(ImageFiles, kind="table"):
    """Your own pictures, with labels, tags or numbers in a CSV file."""

    file_column: Text | None = None
    label_column: Names | None = None
    images: Text | None = None  # the folder that they are under, if it is not the table's
    tags: Text | None = None  # what stands between those of one cell

    offers = ("tags", "values")

    def resolve_paths(self, absolute: Callable[[str, str], str]) -> None:
        super().resolve_paths(absolute)
        self.images = self.images and absolute(self.images, "data.images")

    def load(self, request: Request) -> Dataset:
        finder = Finder(Path(self.images or self.location.parent))
        try:
            sheet = Sheet(self.location, finder, self.file_column, self.tags)
            columns, split_column = sheet.choose(self.label_column)
            y, classes, notes = self._targets(sheet, columns)
            splits = _splits(sheet, split_column)
            found, problems = _find_files(sheet, finder)
            y = _merged(y, splits, found, sheet.rows, joins=y.dtype == bool and len(columns) == 1)
            first = [indices[0] for indices in found.values()]  # of each file's rows
            total = len(found) + len(problems)
            images = cache.load(self.location, list(found), request.shape, request.fitting)
            for row, problem in images.problems.items():
                problems[first[row]] = f"Row {sheet.rows[first[row]].number}: {problem}"
            notes = self.report(problems, total) + notes
        except OptionError:  # the config adds its own file and line
            raise
        except InputError as error:
            raise InputError(f"{self.path}: {error}") from error
        splits = [splits[index] for index in first]
        dataset = self.assemble(images, y[first], splits, request.testing, notes)
        if classes and y.ndim == 1 and not request.testing:
            for label in np.setdiff1d(np.arange(len(classes)), dataset.train.y)[:5]:
                dataset.notes.append(f"the class '{classes[label]}' has no training images")
        value_names = None if classes else [sheet.names[column] for column in columns]
        return replace(dataset, classes=classes, value_names=value_names)

    def _targets(self, sheet: Sheet, columns: list[int]) -> Targets:
        column, *more = columns
        if more and self.tags:
            raise InputError("data.tags splits one column, but there are several.")
        if self.tags == sheet.delimiter and column == len(sheet.names) - 1:
            cells = [sheet.delimiter.join(row.cells[column:]) for row in sheet.rows]
            return _tags(sheet.rows, cells, self.tags)
        surplus = [row for row in sheet.rows if len(row.cells) > len(sheet.names)]
        advice = "Put quotes around a cell that holds the delimiter, or give the column a name."
        _refuse(surplus, "a cell too many", advice)
        cells = sheet.cells(column)
        if self.tags or (self.targets == "tags" and not more):
            return _tags(sheet.rows, cells, self.tags)
        if more and self.targets != "values" and all(map(sheet.is_yes_or_no, columns)):
            return _ticks(sheet, columns)
        kept = "NA" if self.targets == "labels" else None  # it may be North America
        for one in columns:
            empty = (r for r in sheet.rows if NOTHING.fullmatch(r.at(one)) and r.at(one) != kept)
            _refuse(empty, f"no {sheet.names[one]}")
        if more or _are_values(cells, self.targets):
            return Targets(np.column_stack([_values(sheet, one) for one in columns]), None, [])
        return _labels(cells, in_doubt=self.targets is None)


def _splits(sheet: Sheet, column: int | None) -> list[str]:
    if column is None:
        return [""] * len(sheet.rows)
    named = {cell: split_named(cell) or "" for cell in set(sheet.cells(column))}
    unknown = [row for row in sheet.rows if not named[row.at(column)]]
    if unknown:
        raise InputError(f"{sheet.names[column]} is not train, val or test in {_show(unknown)}.")
    return [named[cell] for cell in sheet.cells(column)]


def _find_files(sheet: Sheet, finder: Finder) -> tuple[dict[Path, list[int]], dict[int, str]]:
    """Each file with the indices of the rows that name it, and a line on each row without one."""
    found: dict[Path, list[int]] = {}
    missing = {}
    for index, row in enumerate(sheet.rows):
        name = row.at(sheet.file)
        files = finder.find(name)
        if len(files) > 1:
            raise InputError(
                f"'{name}' in row {row.number} could be {files[0]} or {files[1]}. Write more of "
                f"its name, or run with {setting('data.images', 'FOLDER')}."
            )
        if files:
            found.setdefault(files[0], []).append(index)
        else:
            missing[index] = f"Row {row.number}: there is no image '{name}' in {finder.folder}."
    return found, missing


def _merged(
    y: np.ndarray, splits: list[str], found: dict[Path, list[int]], rows: list[Row], joins: bool
) -> np.ndarray:
    """A file may be in several rows if they agree. With `joins`, it has the tags of them all."""
    conflicts = []
    for file, some in found.items():
        if len(some) == 1:
            continue
        if joins:
            y[some] = y[some].any(axis=0)
        if (y[some] != y[some[0]]).any() or len({splits[index] for index in some}) > 1:
            conflicts.append(f"{file.name} is in {_show(rows[index] for index in some)}.")
    if conflicts:
        advice = (
            f"Keep one row of each. For a tag in each row, run with {setting('data.tags', ';')}."
        )
        lines = ["some images have conflicting labels or splits.", *reading.first_few(conflicts)]
        raise InputError("\n".join([*lines, advice]))
    return y


# ---- From a table's cells to targets: a class, several tags, or numbers to regress on ----


# What pandas, R and spreadsheets write for an empty cell, or for a formula that failed.
NOTHING = re.compile(r"|(?i:nan|n/a|null|<na>)|NA|#(N/A|NV|[A-Z/0]+[!?])")
LIST = re.compile(r"[\[({]\s*((?:['\"\d].*)?)[\])}]")  # as Python prints one
NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)(e[+-]?\d{1,2})?", re.I)
MOST_TAGS = 1 << 30  # the rows times the different tags


def _are_values(cells: list[str], targets: str | None) -> bool:
    """Even a loss for values can learn classes, so names are always those."""
    if targets == "values":  # 10% or $5 is then meant as a number, and is to be named
        return 2 * sum(bool(re.match(r"\W*\d", cell)) for cell in cells) > len(cells)
    numbers = [cell for cell in map(_ungrouped, cells) if NUMBER.fullmatch(cell)]
    return targets is None and 2 * len(numbers) > len(cells) and any(map(_is_fraction, numbers))


def _show(rows: Iterable[Row]) -> str:
    numbers = [str(row.number) for row in rows]
    if len(numbers) == 1:
        return f"row {numbers[0]}"
    more = f" and {len(numbers) - 20:,} more" if len(numbers) > 20 else ""
    return f"rows {', '.join(numbers[:20])}{more}"


def _refuse(rows: Iterable[Row], problem: str, advice: str = "Mend or remove them.") -> None:
    found = list(rows)
    if found:
        raise InputError(f"there is {problem} in {_show(found)}. {advice}")


def _ungrouped(cell: str) -> str:
    """Without the signs between thousands, if a decimal sign shows that they are that."""
    found = re.fullmatch(r"[+-]?\d{1,3}([.,'\s])\d{3}(\1\d{3})*(?!\1)[.,]\d+", cell)
    return cell.replace(found[1], "") if found else cell


def _is_fraction(number: str) -> bool:
    return not float(number.replace(",", ".")).is_integer()


def _as_name(cell: str) -> str:
    """pandas writes the class 3 as 3.0, once any cell of its column has been empty."""
    return composed(re.sub(r"^(-?\d+)\.0$", r"\1", cell))


def _in_order(names: set[str]) -> list[str]:
    are_numbers = all(re.fullmatch(r"-?\d{1,20}", name) for name in names)
    return sorted(names, key=(lambda name: (int(name), name)) if are_numbers else None)


def _labels(cells: list[str], in_doubt: bool) -> Targets:
    names = [_as_name(cell) for cell in cells]
    classes = _in_order(set(names))
    if in_doubt:
        _refuse_joined_tags(classes)
    label_of = {name: label for label, name in enumerate(classes)}
    return Targets(np.array([label_of[name] for name in names], np.int32), classes, _twins(classes))


def _refuse_joined_tags(classes: list[str]) -> None:
    known = set(classes)
    for separator, name in product(",;| ", classes):
        parts = [part.strip() for part in name.split(separator)]
        are_classes = (all if separator == " " else any)(part in known for part in parts)
        if len(parts) > 1 and (are_classes or (name[0] == "[" and LIST.fullmatch(name))):
            raise InputError(
                f"the label '{name}' looks like several tags. If it is, run with "
                f"{setting('data.tags', separator)}. If it is one class, run with "
                f"{setting('data.targets', 'labels')}."
            )


def _tags(rows: list[Row], cells: list[str], separator: str | None) -> Targets:
    """Without a separator, a cell holds one tag, or a list as Python prints it."""
    lists = [{_as_name(tag.strip()) for tag in _split(cell, separator)} for cell in cells]
    lists = [{tag for tag in tags if not NOTHING.fullmatch(tag)} for tags in lists]
    classes = _in_order(set().union(*lists))
    if separator is None:
        _refuse_joined_tags(classes)
    if not classes:
        raise InputError(f"none of its {len(rows):,} rows has a tag.")
    if len(rows) * len(classes) > MOST_TAGS:
        raise InputError(
            f"its {len(rows):,} rows times its {len(classes):,} different tags come to more than "
            f"{MOST_TAGS:,}. Check that data.label_column names the column of tags."
        )
    y = np.zeros((len(rows), len(classes)), bool)
    place = {tag: k for k, tag in enumerate(classes)}
    for values, tags in zip(y, lists, strict=True):
        values[[place[tag] for tag in tags]] = True
    bare = [row for row, tags in zip(rows, lists, strict=True) if not tags]
    notes = [f"the images of {_show(bare)} are taken to have none of the tags"] if bare else []
    return Targets(y, classes, notes + _twins(classes))


def _split(cell: str, separator: str | None) -> list[str]:
    found = LIST.fullmatch(cell)
    if not found:
        return cell.strip("[]").split(separator) if separator else [cell]
    quoted = re.findall(r"""'([^']*)'|"([^"]*)\"""", found[1])
    return ["".join(either) for either in quoted] or re.split("[ ,]", found[1])


def _ticks(sheet: Sheet, columns: list[int]) -> Targets:
    """A column for each tag. Where no cell says no, an empty one does."""
    cells = np.array([[row.at(column).lower() for column in columns] for row in sheet.rows])
    if np.isin(cells, [*NO, "-1"]).any():
        _refuse(compress(sheet.rows, (cells == "").any(axis=1)), "an empty label")
    classes = [composed(sheet.names[column]) for column in columns]
    if len(set(classes)) < len(classes):
        raise InputError("two of its columns have the same name. Rename one.")
    return Targets(np.isin(cells, list(YES)), classes, [])


def _values(sheet: Sheet, column: int) -> list[float]:
    cells = [_ungrouped(cell) for cell in sheet.cells(column)]
    odd = [not NUMBER.fullmatch(cell) for cell in cells]
    _refuse(compress(sheet.rows, odd), f"no number as {sheet.names[column]}")
    commas = ["," in cell for cell in cells]
    may_be_thousands = all(re.fullmatch(r"-?[1-9]\d?\d?,\d{3}", c) for c in compress(cells, commas))
    if (may_be_thousands and sheet.delimiter != ";") or "." in "".join(cells):
        advice = "Write all decimals in one way, and thousands without any sign."
        problem = "a comma that may or may not stand for thousands"
        _refuse(compress(sheet.rows, commas), problem, advice)
    return [float(cell.replace(",", ".")) for cell in cells]


def _twins(classes: list[str]) -> list[str]:
    first = {name.lower(): name for name in reversed(classes)}
    return [
        f"'{first[name.lower()]}' and '{name}' are taken for two classes. If they are one, spell "
        "them alike"
        for name in classes
        if first[name.lower()] != name
    ]
