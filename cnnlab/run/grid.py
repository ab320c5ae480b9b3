"""The combinations of a sweep, and the folders that are named for them."""

import hashlib
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from cnnlab.config.overrides import parse
from cnnlab.config.reader import read_value
from cnnlab.support.errors import InputError

MOST_RUNS = 10_000
LONGEST_VALUE, LONGEST_NAME = 40, 120  # Windows allows 260 letters for a whole path
QUOTED = r"""'(?:[^']|'')*'|"(?:[^"\\]|\\.)*\""""


class Combination(NamedTuple):
    name: str  # of its folder
    overrides: dict[str, Any]


def combinations(fixed: Mapping[str, Any], varied: Sequence[str]) -> list[Combination]:
    """For texts such as "optimizer.lr=0.1,0.01". The last key changes fastest."""
    choices: dict[str, list[str]] = {}
    for assignment in varied:
        key, texts = _key_and_texts(assignment)
        if key in choices or key in fixed:
            raise InputError(f"--vary {key}: that key is set already. Give all its values here.")
        choices[key] = texts
    grid = list(itertools.islice(itertools.product(*choices.values()), MOST_RUNS + 1))
    if len(grid) > MOST_RUNS:
        raise InputError(f"--vary: there are more than {MOST_RUNS:,} combinations.")
    picks = [dict(zip(choices, texts, strict=True)) for texts in grid]
    return [Combination(folder_name(pick), _overrides(fixed, pick)) for pick in picks]


def _key_and_texts(assignment: str) -> tuple[str, list[str]]:
    key, _, values = (part.strip() for part in assignment.partition("="))
    texts = split_values(values)
    if not key or not all(texts):
        raise InputError(f"--vary {assignment}: write KEY=A,B as in optimizer.lr=0.1,0.01.")
    return key, texts


def split_values(text: str) -> list[str]:
    """At each comma that is neither in brackets nor in quotes: "[1, 2],[3]" is two values."""
    values = [""]
    depth = 0
    for piece in re.findall(rf"(?<!\w)(?:{QUOTED})|.", text, re.DOTALL):
        depth += (piece in ("[", "{")) - (piece in ("]", "}"))
        if piece == "," and depth == 0:
            values.append("")
        else:
            values[-1] += piece
    return [value.strip() for value in values]


def _overrides(fixed: Mapping[str, Any], pick: dict[str, str]) -> dict[str, Any]:
    """They apply in order, so `optimizer` must come before `optimizer.lr`, or it would undo it."""
    inside = {key: fixed[key] for key in fixed if any(key.startswith(f"{k}.") for k in pick)}
    late = {key: _value(key, text) for key, text in pick.items()} | inside
    early = {key: value for key, value in fixed.items() if key not in inside}
    return early | {key: late[key] for key in sorted(late, key=lambda key: key.count("."))}


def _value(key: str, text: str) -> Any:
    """As for --set. But a path too may stand in quotes here, as it may have a comma."""
    if re.fullmatch(QUOTED, text):
        return read_value(text, f"--vary {key}")
    try:
        return parse([f"{key}={text}"])[key]
    except InputError as error:
        raise InputError(str(error).replace("--set", "--vary", 1)) from error


def folder_name(pick: dict[str, str]) -> str:
    """Such as "optimizer.lr=0.1,seed=2". It depends on no other run, so a sweep can be extended."""
    name = ",".join(f"{_safe(key)}={_safe(text)}" for key, text in pick.items())
    return name if len(name) <= LONGEST_NAME else f"{name[: LONGEST_NAME - 9]}~{_digest(name)}"


def _safe(text: str) -> str:
    """Only what every system allows. Where that loses something, a digest keeps names apart.

    Capitals count as lost, as most disks of Windows and macOS take "A" for "a".
    """
    safe = re.sub(r"[^a-z0-9_.+-]+", "_", text.lower()).strip("_")[-LONGEST_VALUE:].rstrip(".")
    return safe if safe == text else f"{safe}~{_digest(text)}"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:8]
