"""Which of a table's columns hold the files, the labels and the splits."""

import re
from typing import NamedTuple

from cnnlab.data.sources import layout
from cnnlab.data.sources.table_rows import FILE_HEADER, Sheet, has_suffixes
from cnnlab.support.errors import OptionError, suggest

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


def choose(sheet: Sheet, given: Columns) -> Chosen:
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
    splits = set(map(layout.split_named, values))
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
