"""Your own pictures, with their labels in a CSV file: a row for each, such as `1.jpg,cat`."""

import csv
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache, reduce
from itertools import compress, starmap
from pathlib import Path
from typing import Annotated, Literal

import numpy as np

from cnnlab.data.classes import as_tags, composed, notes_on_classes, numbered, with_unknown_tags
from cnnlab.data.dataset import Dataset
from cnnlab.data.images import cache, listing
from cnnlab.data.sources import sheet as sheets
from cnnlab.data.sources.base import ImageFiles, Request
from cnnlab.data.splits import (
    furthest,
    notes_on_held_out_folder,
    only_names_a_split,
    split_named,
    splits_by_folder,
)
from cnnlab.support.errors import InputError, OptionError, setting
from cnnlab.support.options import Flag, Text, rule
from cnnlab.support.text import ungrouped, untypeset

Names = Annotated[Text | list[Text], rule("a column's name, or a list of them")]
Unknown = Literal["0", "1", "ignore"]
Targets = tuple[np.ndarray, list[str] | None]  # labels, tags or values by row, and any classes

SPLIT_HEADER = re.compile(r"(?i)split|(sub|data ?)?set|usage|partition|phase")
LABEL_HEADER = re.compile(
    r"(?i)((finding )?label|class|classes|category|tag|target)s?([ _-]?names?)?"
)
YES = re.compile(r"(?i)1([.,]0+)?|[txy✓]|true|yes|wahr|ja|vrai|oui|verdade(ro|iro)|vero|waar")
NO = re.compile(r"(?i)0([.,]0+)?|[fn]|fals[eo]|no|falsch|nein|faux|non|onwaar")
MINUS_ONE = re.compile(r"-1([.,]0+)?")
# What pandas, R and spreadsheets write for an empty cell, or for a formula that failed.
NOTHING = re.compile(r"|(?i:nan|n/a|null|<na>)|NA|#(N/A|NV|[A-Z/0]+[!?])")
TICKS = YES, NO, MINUS_ONE, re.compile(r"(?i)\?|unsure|uncertain|unknown"), NOTHING
LIST = re.compile(r"[\[({]\s*((?:['\"\d].*)?)[\])}]")  # as Python prints one
NUMBER = re.compile(r"(?i)[+-]?(\d+([.,]\d*)?|[.,]\d+)(e[+-]?\d{1,2})?")


@dataclass
class Table(ImageFiles, kind="table"):
    """Your own pictures, with labels, tags or numbers in a CSV file."""

    file_column: Text | None = None
    label_column: Names | None = None
    images: Text | None = None  # the folder that they are under, if it is not the table's
    tags: Text | None = None  # what stands between those of one cell
    split_column: Text | None = None
    group_column: Text | None = None
    unknown: Unknown | None = None  # what a blank or unsure tag counts as
    blank: Unknown | None = None  # where a blank one differs
    infer: Flag = True  # the splits that is_valid or folders imply, and what parts the tags

    offers = ("tags", "values")

    def resolve_paths(self, absolute: Callable[[str, str], str]) -> None:
        super().resolve_paths(absolute)
        self.images = self.images and absolute(self.images, "data.images")

    @property
    def image_folder(self) -> Path:
        return Path(self.images) if self.images else super().image_folder

    def load(self, request: Request) -> Dataset:
        usual = csv.field_size_limit(sheets.MOST_BYTES)  # a run-length mask is a long cell
        try:
            tables = starmap(self._read, sheets.tables_at(self.location).items())
            return _Reader(self, request, reduce(sheets.Sheet.joined, tables)).dataset()
        except OptionError:  # the config adds its own file and line
            raise
        except InputError as error:
            raise InputError(f"{self.path}: {error}") from error
        finally:
            csv.field_size_limit(usual)

    def _read(self, split: str, path: Path) -> sheets.Sheet:
        finder = sheets.Finder(Path(self.images or path.parent), split)
        of = f" of {path.relative_to(self.location)}" if split else ""
        return sheets.read(path, finder, self.file_column, self.tags, of)


class _Reader:
    """From a sheet to a data set. A column is `free` until it has a use."""

    def __init__(self, keys: Table, request: Request, sheet: sheets.Sheet) -> None:
        self.keys = keys
        self.request = request
        self.wants_tags = keys.targets == "tags" or keys.expected == "labels or tags"
        self.layout: list[str] = []
        self.notes: list[str] = []
        self.sheet = sheet
        tidy = untypeset if keys.infer else str
        self.free = {name: list(map(tidy, cells)) for name, cells in self.sheet.columns.items()}

    def dataset(self, labels: list[str] | None = None) -> Dataset:
        keys = self.keys
        self._take([self.sheet.file], "files")
        chosen = labels or self._named("label_column")
        group_column = self._take(self._named("group_column"), "groups")
        stated, marked = self._split_columns(chosen)
        names = chosen or self._find_labels()
        columns = self._take(names, "labels")
        splits = self._splits(stated, marked, [*names, *columns[0]])
        is_test = [split == "test" for split in splits]
        answers = (cell for cells in columns for cell in compress(cells, is_test))
        if keys.infer and len(set(is_test)) == 2 and all(map(NOTHING.fullmatch, answers)):
            rest = _Reader(keys, self.request, self.sheet.only([not one for one in is_test]))
            rest.notes.append(f"the {sum(is_test):,} test rows have no labels, and are left out")
            return rest.dataset(names)
        groups = [""] * len(splits)
        for cells in group_column:
            self.sheet.refuse(map(NOTHING.fullmatch, cells), f"no {keys.group_column}")
            groups = list(map(_as_name, cells))
        y, classes = self._targets(names, columns)
        self._take(list(self.free), "not used")
        rows, problems = self._first_rows(y, splits, groups, y.dtype == bool and len(names) == 1)
        files = [self.sheet.files[row][0] for row in rows]
        images = cache.load(keys.location, files, self.request.shape, self.request.fitting)
        problems |= {rows[index]: problem for index, problem in images.problems.items()}
        lines = {row: f"Row {self.sheet.rows[row]}: {problem}" for row, problem in problems.items()}
        splits = [splits[row] for row in rows]
        groups = [groups[row] for row in rows if groups[row]]
        notes = keys.report(lines, len({*rows, *problems})) + self.notes
        dataset = keys.assemble(images, y[rows], splits, self.request.testing, notes, groups)
        dataset = replace(dataset, classes=classes, value_names=None if classes else names)
        dataset.notes.extend(notes_on_classes(dataset, trains=not self.request.testing))
        return replace(dataset, layout="table: " + "; ".join(self.layout))

    def _first_rows(
        self, y: np.ndarray, splits: list[str], groups: list[str], joins: bool
    ) -> tuple[list[int], dict[int, str]]:
        """Of each file, and why other rows have none. `joins` gives it the tags of all its rows."""
        advice = f"Write more of the name, or run with {setting('data.images', 'FOLDER')}."
        rows_of: dict[Path, list[int]] = {}
        problems = {}
        for row, name in enumerate(self.sheet.columns[self.sheet.file]):
            files = self.sheet.files[row]
            if len(files) > 1:
                where = f"'{name}' in row {self.sheet.rows[row]}"
                raise InputError(f"{where} could be {files[0]} or {files[1]}. {advice}")
            if not files:
                problems[row] = f"there is no image '{name}'."
            elif y.ndim > 1 or y[row] >= 0:
                rows_of.setdefault(files[0], []).append(row)
        for file, rows in rows_of.items():
            if joins:
                y[rows] = y[rows].any(axis=0)
            if len({(y[row].tobytes(), splits[row], groups[row]) for row in rows}) > 1:
                raise InputError(
                    f"{file.name} is in {self.sheet.show(np.isin(range(len(y)), rows))}, which "
                    f"disagree. For a tag in each row, run with {setting('task', 'tags')}."
                )
        return [rows[0] for rows in rows_of.values()], problems

    def _named(self, key: str) -> list[str]:
        names = np.atleast_1d(getattr(self.keys, key) or []).tolist()
        if self.request.testing and key != "label_column":  # other data may have no such column
            names = [name for name in names if name.lower() in map(str.lower, self.sheet.columns)]
        return [sheets.named(name, list(self.sheet.columns), key) for name in names]

    def _take(self, names: list[str], use: str) -> list[list[str]]:
        """Their cells. A column has only one use."""
        if len(set(names) & set(self.free)) < len(names):
            raise OptionError(f"a column of the {use} is named twice, or has another use.")
        if names:
            self.layout.append(f"{listing.first_of(names, 20)} ({use})")
        return [self.free.pop(name) for name in names]

    def _find_labels(self) -> list[str]:
        free = [name for name in self.free if any(self.free[name]) or name in self.request.known]
        free = [name for name in free if sheets.UNNAMED not in name]
        if not free:
            raise OptionError("the table has no column of labels beside that of the files.", "path")
        ticks = [name for name in free if _are_ticks(self.free[name])]
        for names in list(filter(LABEL_HEADER.fullmatch, free)), free:
            if len(names) == 1:
                return names
        spellings = {cell for name in ticks for cell in self.free[name]} - {""}
        for name in free if len(ticks) > 1 or self.wants_tags else []:  # a tag may be mistyped
            odd = [_tick(cell) is None for cell in self.free[name]]
            if sum(cell in spellings for cell in self.free[name]) >= sum(odd):
                advice = "Mend that, or list the tags' columns in data.label_column."
                self.sheet.refuse(odd, f"no yes or no as {name}", advice)
        if len(ticks) > 1 and (ticks == free or self.wants_tags):
            return ticks
        raise sheets.unclear("labels", free, "label_column")

    def _split_columns(self, labels: list[str]) -> tuple[list[str], list[str]]:
        """Each row's split as it is stated, and as columns such as fastai's is_valid imply it."""
        free = [name for name in self.free if name not in labels]
        stating = self._named("split_column") or [n for n in free if _states(n, self.free[n])][:1]
        by_column = map(self._as_splits, stating, self._take(stating, "splits"))
        stated = furthest(self.sheet.splits, *by_column)
        flags = [name for name in free if re.match("[Ii][Ss][ _.A-Z-]", name)]
        marks = [name for name in flags if only_names_a_split(name[2:])]
        marks = [name for name in marks if self.keys.infer or _are_ticks(self.free[name])]
        if marks != flags:  # beside is_bus, is_train is a tag
            marks = [name for name in marks if split_named(name) != "train"]
        if stating or (marks == free and not labels):
            return stated, stated
        cells = self._take(marks, "splits") if self.keys.infer else [self.free[n] for n in marks]
        return stated, furthest(stated, *map(self._as_splits, marks, cells))

    def _as_splits(self, name: str, cells: list[str]) -> list[str]:
        """From words, or from a yes or no to the split that the column is named for."""
        if not any(map(split_named, set(cells))):
            self.sheet.refuse((_tick(c) is None for c in cells), f"no yes or no or split as {name}")
            yes = split_named(name) or "val"
            no = "test" if yes == "train" else "train"
            return [yes if YES.fullmatch(cell) else no for cell in cells]
        splits = [split_named(cell) or "" for cell in cells]
        self.sheet.refuse((not one for one in splits), f"a {name} that is not train, val or test")
        return splits

    def _splits(self, stated: list[str], marked: list[str], classes: list[str]) -> list[str]:
        """Folders count only if nothing is stated, as validation rows often lie under train/."""
        folders = [files[0].parent if files else None for files in self.sheet.files]
        shown = marked if any(stated) else furthest(marked, splits_by_folder(folders, classes))
        held = [one not in (given, "train") for one, given in zip(shown, stated, strict=True)]
        if any(held) and self.keys.infer and {"", "train"} & set(shown):
            self.layout += ["splits by the images' folders"] if shown != marked else []
            return shown
        if any(held) and not self.request.testing:
            self.notes.append(f"{self.sheet.show(held)}: marked as held out, but trained on")
        elif not (any(shown) or self.request.testing):
            self.notes += notes_on_held_out_folder(folders, self.keys.location)
        return stated

    def _targets(self, names: list[str], columns: list[list[str]]) -> Targets:
        keys = self.keys
        several = len(names) > 1
        may_be_ticks = keys.targets != "values" and (several or keys.unknown or keys.blank)
        if may_be_ticks and all(map(_are_ticks, columns)):
            y = self._ticks(columns)
            labels = np.nan_to_num(y[:, 0], nan=-1).astype(np.int32)  # the ignored are left out
            tags = with_unknown_tags(y, list(map(composed, names)), self.request.known)
            return tags if several else (labels, ["0", "1"])
        if not several and (keys.tags or not _are_values(columns[0], keys.targets)):
            return self._classes_or_tags(names[0], list(map(_as_name, columns[0])))
        return np.column_stack(list(map(self._values, names, columns))), None

    def _ticks(self, columns: list[list[str]]) -> np.ndarray:
        """−1 is a no, as in CelebA, unless 0 is, as in CheXpert. An ignored tag is NaN."""
        unknown = self.keys.unknown
        kinds = np.array([list(map(_tick, cells)) for cells in columns]).T
        yes, no, minus, unsure, blank = (kinds == kind for kind in range(len(TICKS)))
        if no.any() and (unknown or blank.any() or (no.any(0) & minus.any(0)).any()):
            unsure |= minus
        y = yes.astype(np.float32, order="C")
        empty = self.keys.blank or unknown or (None if (no | minus).any() else "0")
        advice = f"Say what it counts as, with {setting('data.unknown', 'ignore')}, or 0, or 1."
        for what, cells, count in ("empty", blank, empty), ("unsure", unsure, unknown):
            self.sheet.refuse(cells.any(axis=1) & (count is None), f"an {what} label", advice)
            if count and cells.any():
                y[cells] = np.nan if count == "ignore" else int(count)
                self.layout.append(f"{cells.sum():,} {what} cells ({count})")
        return y if np.isnan(y).any() else y.astype(bool)

    def _classes_or_tags(self, name: str, cells: list[str]) -> Targets:
        """The task decides. Where it does not say, cells that hold several tags are refused."""
        keys = self.keys
        is_open = keys.infer and not keys.tags and "labels" not in (keys.targets, keys.expected)
        separator = self._separator(name, set(cells)) if is_open else None
        if keys.tags or keys.targets == "tags" or (separator and self.wants_tags):
            lists = [_split(cell, keys.tags or separator) for cell in cells]
            if not all(lists):
                bare = self.sheet.show(not tags for tags in lists)
                self.notes.append(f"{bare}: taken to have no tags")
            return as_tags(lists)
        if separator:
            raise InputError(
                f"the label '{max(cells, key=lambda cell: cell.count(separator))}' looks like "
                f"several tags. If it is, run with {setting('data.tags', separator)}. If it is "
                f"one class, run with {setting('data.targets', 'labels')}."
            )
        kept = "NA" if keys.targets == "labels" else None  # it may be North America
        self.sheet.refuse((NOTHING.fullmatch(c) and c != kept for c in cells), f"no {name}")
        label_of = numbered(set(cells))
        return np.array([label_of[cell] for cell in cells], np.int32), list(label_of)

    def _separator(self, column: str, cells: set[str]) -> str | None:
        """A sign parts tags if they occur alone too or, where tags are expected, if they recur."""
        alone = cells | set(self.request.known)
        least_uses = 1 if "tags" in column.lower() else 1.5 if self.wants_tags else np.inf
        has_list = any(cell.startswith("[") and LIST.fullmatch(cell) for cell in cells)
        for sign in "|;, ":
            lists = [_split(cell, sign) for cell in cells.difference(self.request.known)]
            joined = [tags for tags in lists if len(tags) > 1]
            are_alone = any(tags <= alone if sign == " " else tags & alone for tags in joined)
            recur = len(cells) > 2 and sum(map(len, lists)) > least_uses * len(set().union(*lists))
            if has_list or are_alone or (joined and (recur or (sign in "|;" and self.wants_tags))):
                return sign
        return None

    def _values(self, name: str, column: list[str]) -> list[float]:
        cells = list(map(ungrouped, column))
        self.sheet.refuse((not NUMBER.fullmatch(cell) for cell in cells), f"no number as {name}")
        are_groups = all(re.fullmatch(r"[^,]*|-?[1-9]\d?\d?,\d{3}", cell) for cell in cells)
        if (are_groups and self.sheet.delimiter != ";") or "." in "".join(cells):
            advice = "Write all decimals in one way, and thousands without any sign."
            self.sheet.refuse(("," in cell for cell in cells), "an unclear comma", advice)
        return [float(cell.replace(",", ".")) for cell in cells]


def _states(name: str, cells: list[str]) -> bool:
    splits = set(map(split_named, set(cells)))
    return any(splits) if SPLIT_HEADER.fullmatch(name) else len(splits) > 1 and all(splits)


@lru_cache(1024)
def _tick(cell: str) -> int | None:
    return next((kind for kind, form in enumerate(TICKS) if form.fullmatch(cell)), None)


def _are_ticks(cells: list[str]) -> bool:
    return None not in map(_tick, cells)


def _are_values(cells: list[str], targets: str | None) -> bool:
    """Even a loss for values can learn classes, so names are always those."""
    if targets == "values":  # 10% or $5 is then meant as a number, and is to be named
        return 2 * sum(bool(re.match(r"\W*\d", cell)) for cell in cells) > len(cells)
    numbers = [float(c.replace(",", ".")) for c in map(ungrouped, cells) if NUMBER.fullmatch(c)]
    return targets is None and 2 * len(numbers) > len(cells) and any(n % 1 for n in numbers)


def _as_name(cell: str) -> str:
    """pandas writes the class 3 as 3.0, once any cell of its column has been empty."""
    return composed(re.sub(r"^(-?\d+)\.0$", r"\1", cell))


def _split(cell: str, separator: str | None) -> set[str]:
    """Its tags. It may also hold a list as Python prints it."""
    tags = cell.strip("[]").split(separator) if separator else [cell]
    found = LIST.fullmatch(cell)
    if found:
        quoted = re.findall(r"""'([^']*)'|"([^"]*)\"""", found[1])
        tags = ["".join(either) for either in quoted] or re.split("[ ,]", found[1])
    return {_as_name(tag.strip()) for tag in tags if not NOTHING.fullmatch(tag.strip())}
