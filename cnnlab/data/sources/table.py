"""Your own pictures, with their labels in a CSV file: a row for each, such as `1.jpg,cat`."""

import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cnnlab.data.classes import composed
from cnnlab.data.dataset import Dataset
from cnnlab.data.images import reading
from cnnlab.data.images.cache import Decoded
from cnnlab.data.images.reading import Fitting, ImageShape
from cnnlab.data.sources.sheet import (
    NO,
    YES,
    Chosen,
    Columns,
    Finder,
    Row,
    Sheet,
    choose_columns,
    is_yes_or_no,
    read_sheet,
)
from cnnlab.data.splits import split_named
from cnnlab.support.errors import InputError, setting


def load(
    path: Path,
    folder: Path,
    columns: Columns,
    shape: ImageShape,
    skip_unreadable: bool,
    fitting: Fitting,
    testing: bool,
) -> Dataset:
    """The images are in `folder`, or under it. They stay on disk."""
    finder = Finder(folder)
    sheet = read_sheet(path, finder, columns.file_column)
    chosen = choose_columns(sheet, columns)
    try:
        y, classes, notes = _targets(sheet, chosen, columns)
        splits = _splits(sheet.rows, chosen)
        found, missing = _find_files(sheet.rows, chosen.file, finder)
        y = _merged(y, splits, found, sheet.rows, joins=columns.tags is not None)
        first = [indices[0] for indices in found.values()]
        decoded = Decoded.of(path, list(found), shape, fitting)
        problems = missing + [
            f"Row {sheet.rows[index].number}: {one}"
            for index, one in zip(first, decoded.facts, strict=True)
            if isinstance(one, str)
        ]
        notes = reading.report(problems, len(found) + len(missing), skip_unreadable) + notes
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    dataset = decoded.dataset(y[first], [splits[index] for index in first], testing)
    if classes and y.ndim == 1 and not testing:
        absent = np.setdiff1d(np.arange(len(classes)), dataset.train.y)
        notes += [f"the class '{classes[label]}' has no training images" for label in absent[:5]]
    return replace(dataset, classes=classes, notes=notes + dataset.notes)


def _splits(rows: list[Row], chosen: Chosen) -> list[str]:
    column = chosen.split
    if column is None:
        return [""] * len(rows)
    named = {cell: split_named(cell) or "" for cell in {row.at(column) for row in rows}}
    unknown = [row for row in rows if not named[row.at(column)]]
    if unknown:
        raise InputError(
            f"{chosen.names[column]} is not train, val or test in {show_rows(unknown)}."
        )
    return [named[row.at(column)] for row in rows]


def _find_files(
    rows: list[Row], column: int, finder: Finder
) -> tuple[dict[Path, list[int]], list[str]]:
    """Each file with the indices of the rows that name it, and a line on each row without one."""
    found: dict[Path, list[int]] = {}
    missing = []
    for index, row in enumerate(rows):
        files = finder.find(name := row.at(column))
        if len(files) > 1:
            raise InputError(
                f"'{name}' in row {row.number} could be {files[0]} or {files[1]}. Write more of "
                f"its name, or run with {setting('data.images', 'FOLDER')}."
            )
        if files:
            found.setdefault(files[0], []).append(index)
        else:
            missing.append(f"Row {row.number}: there is no image '{name}' in {finder.folder}.")
    return found, missing


def _merged(
    y: np.ndarray, splits: list[str], found: dict[Path, list[int]], rows: list[Row], joins: bool
) -> np.ndarray:
    """A file may be in several rows if they agree. With `joins`, it has the tags of them all."""
    conflicts = []
    for file, some in ((file, some) for file, some in found.items() if len(some) > 1):
        if joins:
            y[some] = y[some].any(axis=0)
        if (y[some] != y[some[0]]).any() or len({splits[index] for index in some}) > 1:
            conflicts.append(f"{file.name} is in {show_rows(rows[index] for index in some)}.")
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
NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d{1,2})?", re.I)
MOST_TAGS = 1 << 30  # the rows times the different tags


class Targets(NamedTuple):
    y: np.ndarray  # a row for each of the sheet's: int32 labels, bool tags or float values
    classes: list[str] | None
    notes: list[str]


def _targets(sheet: Sheet, chosen: Chosen, given: Columns) -> Targets:
    rows = sheet.rows
    column, *more = chosen.labels
    if given.tags is not None:
        if more:
            raise InputError("data.tags splits one column, but there are several.")
        takes_rest = given.tags == sheet.delimiter and column == len(chosen.names) - 1
        cells = [given.tags.join(r.cells[column:]) if takes_rest else r.at(column) for r in rows]
        _refuse_surplus([] if takes_rest else rows, chosen)
        return _tags(rows, cells, given.tags)
    _refuse_surplus(rows, chosen)
    if more and given.targets != "values" and all(is_yes_or_no(sheet, c) for c in chosen.labels):
        return _ticks(rows, chosen)
    for one in chosen.labels:
        kept = "NA" if given.targets == "labels" else None  # it may be North America
        empty = (row for row in rows if NOTHING.fullmatch(row.at(one)) and row.at(one) != kept)
        _refuse(empty, f"no {chosen.names[one]}")
    cells = [row.at(column) for row in rows]
    if more or _are_values(cells, given.targets):
        values = [_values(sheet, chosen, one) for one in chosen.labels]
        return Targets(np.column_stack(values), None, [])
    return _labels(cells, given.targets is None)


def _are_values(cells: list[str], targets: str | None) -> bool:
    """Even a loss for values can learn classes, so names are always those."""
    if targets == "values":  # 10% or $5 is then meant as a number, and is to be named
        return 2 * sum(bool(re.match(r"\W*\d", cell)) for cell in cells) > len(cells)
    numbers = [cell for cell in map(_ungrouped, cells) if NUMBER.fullmatch(cell)]
    return targets is None and 2 * len(numbers) > len(cells) and any(map(_is_fraction, numbers))


def show_rows(rows: Iterable[Row]) -> str:
    numbers = [str(row.number) for row in rows]
    more = f" and {len(numbers) - 20:,} more" * (len(numbers) > 20)
    return f"row{'s' * (len(numbers) > 1)} {', '.join(numbers[:20])}{more}"


def _refuse(rows: Iterable[Row], problem: str, advice: str = "Mend or remove them.") -> None:
    found = list(rows)
    if found:
        raise InputError(f"there is {problem} in {show_rows(found)}. {advice}")


def _refuse_surplus(rows: list[Row], chosen: Chosen) -> None:
    advice = "Put quotes around a cell that holds the delimiter, or give the column a name."
    _refuse((r for r in rows if len(r.cells) > len(chosen.names)), "a cell too many", advice)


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
    label_of = {name: label for label, name in enumerate(classes)}
    for separator, name in ((one, name) for one in ",;| " for name in classes if in_doubt):
        parts = [part.strip() for part in name.split(separator)]
        are_classes = (all if separator == " " else any)(part in label_of for part in parts)
        if len(parts) > 1 and (are_classes or (name[0] == "[" and LIST.fullmatch(name))):
            raise InputError(
                f"the label '{name}' looks like several tags. If it is, run with "
                f"{setting('data.tags', separator)}. If it is one class, run with "
                f"{setting('data.targets', 'labels')}."
            )
    return Targets(np.array([label_of[name] for name in names], np.int32), classes, _twins(classes))


def _tags(rows: list[Row], cells: list[str], separator: str) -> Targets:
    lists = [{_as_name(tag.strip()) for tag in _split(cell, separator)} for cell in cells]
    lists = [{tag for tag in tags if not NOTHING.fullmatch(tag)} for tags in lists]
    classes = _in_order(set().union(*lists))
    if not 0 < len(rows) * len(classes) <= MOST_TAGS:
        raise InputError(f"its {len(rows):,} rows have {len(classes):,} different tags.")
    y = np.zeros((len(rows), len(classes)), bool)
    place = {tag: k for k, tag in enumerate(classes)}
    for values, tags in zip(y, lists, strict=True):
        values[[place[tag] for tag in tags]] = True
    bare = [row for row, tags in zip(rows, lists, strict=True) if not tags]
    notes = [f"the images of {show_rows(bare)} are taken to have none of the tags"] if bare else []
    return Targets(y, classes, notes + _twins(classes))


def _split(cell: str, separator: str) -> list[str]:
    found = LIST.fullmatch(cell)
    if not found:
        return cell.strip("[]").split(separator)
    quoted = re.findall(r"""'([^']*)'|"([^"]*)\"""", found[1])
    return ["".join(either) for either in quoted] or re.split("[ ,]", found[1])


def _ticks(rows: list[Row], chosen: Chosen) -> Targets:
    """A column for each tag. Where no cell says no, an empty one does."""
    cells = np.array([[row.at(column).lower() for column in chosen.labels] for row in rows])
    if np.isin(cells, [*NO, "-1"]).any():
        empty = (cells == "").any(axis=1)
        _refuse((rows[index] for index in np.flatnonzero(empty)), "an empty label")
    classes = [composed(chosen.names[column]) for column in chosen.labels]
    if len(set(classes)) < len(classes):
        raise InputError("two of its columns have the same name. Rename one.")
    return Targets(np.isin(cells, list(YES)), classes, [])


def _values(sheet: Sheet, chosen: Chosen, column: int) -> list[float]:
    name = chosen.names[column]
    rows = [Row(row.number, [_ungrouped(row.at(column))]) for row in sheet.rows]
    _refuse((row for row in rows if not NUMBER.fullmatch(row.at(0))), f"no number as {name}")
    with_commas = [row for row in rows if "," in row.at(0)]
    may_be_thousands = all(re.fullmatch(r"-?[1-9]\d?\d?,\d{3}", r.at(0)) for r in with_commas)
    if (may_be_thousands and sheet.delimiter != ";") or any("." in r.at(0) for r in rows):
        advice = "Write all decimals in one way, and thousands without any sign."
        _refuse(with_commas, "a comma that may or may not stand for thousands", advice)
    return [float(row.at(0).replace(",", ".")) for row in rows]


def _twins(classes: list[str]) -> list[str]:
    first: dict[str, str] = {}
    return [
        f"'{other}' and '{name}' are taken for two classes. If they are one, spell them alike"
        for name in classes
        if (other := first.setdefault(name.lower(), name)) != name
    ]
