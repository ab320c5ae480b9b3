"""Changes to single keys of a config: `--set train.epochs=3`."""

from copy import copy
from typing import Any

from cnnlab.config.places import Places
from cnnlab.config.reader import read_value
from cnnlab.errors import InputError, Key

NAMED_SECTIONS = ("data", "loss", "optimizer", "schedule")  # where `x` is short for {name: x}


def parse(assignments: list[str]) -> dict[str, Any]:
    """KEY=VALUE texts as overrides. A value is YAML, except that a path is taken as typed."""
    overrides: dict[str, Any] = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not equals or not key:
            raise InputError(f"--set {assignment}: write KEY=VALUE, as in train.epochs=3.")
        overrides.pop(key, None)  # they apply in order
        as_typed = key in ("data.path", "model.weights") and text
        overrides[key] = text if as_typed else read_value(text, f"--set {key}")
    return overrides


def apply(config: dict[str, Any], dotted: str, value: Any, places: Places) -> None:
    """Sets the key that `dotted` names. A number picks from a list, counting from 0."""
    place = f"override {dotted}"
    *parents, last = dotted.split(".")
    node: Any = config
    key: Key = ()
    for name in parents:
        slot = _slot(node, name, key, place)
        key = (*key, slot)
        child = node[slot] if isinstance(node, list) else node.get(slot)
        if isinstance(child, str) and key in [(section,) for section in NAMED_SECTIONS]:
            child = {"name": child}
        elif child is None or (key == ("data", "normalize") and not isinstance(child, dict)):
            child = {}
            places.replace(key, place)
        # A copy, since the caller's dict must not change.
        node[slot] = list(child) if isinstance(child, tuple) else copy(child)
        node = node[slot]
    slot = _slot(node, last, key, place)
    node[slot] = value
    places.replace((*key, slot), place)


def _slot(node: Any, name: str, key: Key, place: str) -> Any:
    if isinstance(node, dict):
        return name
    where = ".".join(map(str, key))
    if not isinstance(node, list):
        raise InputError(f"{place}: {where} is a single value. Set it as a whole.")
    if not name.isdecimal() or int(name) >= len(node):
        raise InputError(f"{place}: {where} is a list, so pick from 0 to {len(node) - 1}.")
    return int(name)
