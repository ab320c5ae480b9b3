"""JSON that comes from outside, within the limits of docs/data.md."""

import json
from collections.abc import Iterator
from pathlib import Path
from stat import S_ISREG
from typing import Any

MAX_BYTES = 10_000_000  # room for 22,000 classes, with 400 letters to name and describe each
MAX_DEPTH = 100


def read_json(path: Path) -> Any:
    """It raises a ValueError that names the limit, or an OSError. The caller names the file."""
    status = path.stat()
    if not S_ISREG(status.st_mode):  # a pipe or a device might never end
        raise ValueError("it is not an ordinary file")
    if status.st_size > MAX_BYTES:
        raise ValueError(f"it takes more than {MAX_BYTES:,} bytes")
    too_deep = ValueError(f"it nests deeper than {MAX_DEPTH} levels")
    try:
        content = json.loads(path.read_bytes())
    except RecursionError as error:  # json gives up before the levels can be counted
        raise too_deep from error
    if depth_of([content]) > MAX_DEPTH:
        raise too_deep
    return content


def depth_of(values: list[Any]) -> int:
    return sum(1 for _ in levels(values))


def levels(values: list[Any]) -> Iterator[list[Any]]:
    """These JSON values, then all that they hold, then all that those hold, and so on."""
    while values:
        yield values
        lists = [value for value in values if isinstance(value, list)]
        lists += [list(value.values()) for value in values if isinstance(value, dict)]
        values = [item for items in lists for item in items]
