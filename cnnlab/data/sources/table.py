"""Your own pictures, with their labels in a CSV file: a row for each, such as `1.jpg,cat`."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from cnnlab.data.dataset import Dataset
from cnnlab.data.images import reading
from cnnlab.data.images.gathered import Decoded
from cnnlab.data.images.reading import Fitting, ImageShape
from cnnlab.data.sources import layout, table_columns, table_labels, table_rows
from cnnlab.data.sources.table_columns import Chosen, Columns
from cnnlab.data.sources.table_files import Finder
from cnnlab.data.sources.table_labels import show_rows
from cnnlab.data.sources.table_rows import Row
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
    sheet = table_rows.read(path, finder, columns.file_column)
    chosen = table_columns.choose(sheet, columns)
    try:
        y, classes, notes = table_labels.read(sheet, chosen, columns)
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
    named = {cell: layout.split_named(cell) or "" for cell in {row.at(column) for row in rows}}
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
