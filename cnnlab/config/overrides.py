"""Single keys of a config: changing one, as in `--set train.epochs=3`, and comparing them."""

import re
from collections.abc import Iterator
from copy import copy
from typing import Any

from cnnlab.config.reader import MAX_DEPTH, Places, read_value
from cnnlab.layers import Layer
from cnnlab.losses.base import with_options
from cnnlab.optim import Optimizer
from cnnlab.support.errors import InputError, Key, OptionError
from cnnlab.support.options import BUILT_IN, OWN

# Where `x` is short for {name: x}
NAMED_SECTIONS = ("data", "data.augment", "loss", "optimizer", "optimizer.rest", "schedule")
_DOT = re.compile(r"(?<!\d\.own)(?<!\d\.cnnlab)\.")  # but not that in layers.3.own.mine


def parse(assignments: list[str]) -> dict[str, Any]:
    """KEY=VALUE texts as overrides. A value is YAML, except that a path is taken as typed."""
    overrides: dict[str, Any] = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not equals or not key:
            raise InputError(f"--set {assignment}: write KEY=VALUE, as in train.epochs=3.")
        overrides.pop(key, None)  # they apply in order
        as_typed = key in ("data.path", "model.weights") and text
        if key in ("data.images", "data.masks") and text != "null":
            as_typed = text
        if key in ("data.mask_values", "data.mask_ignore"):  # to YAML, a # begins a comment
            text = re.sub(r"(?<![\"'])#\w+", r'"\g<0>"', text)
        separator = assignment.partition("=")[2]
        if key == "data.tags" and len(separator) == 1:
            text = as_typed = separator  # YAML would take a space for nothing, and refuse a comma
        if key == "data.group_pattern" and not re.fullmatch(r"""|null|'.*'|".*\"""", text):
            as_typed = text  # YAML would take [a-z]+ for a list
        overrides[key] = text if as_typed else read_value(text, f"--set {key}")
    return overrides


def apply(config: dict[str, Any], dotted: str, value: Any, places: Places, place: str = "") -> None:
    """Sets the key that `dotted` names. A number picks from a list, counting from 0."""
    place = place or f"override {dotted}"
    *parents, last = _DOT.split(dotted)
    if len(parents) >= MAX_DEPTH:
        raise InputError(f"{place}: this nests deeper than {MAX_DEPTH} levels.")
    is_sum = isinstance(config.get("loss"), list | tuple)
    if is_sum and parents == ["loss"] and not last.isdecimal():
        _set_in_each_loss(config, last, value, places)
        return
    node: Any = config
    key: Key = ()
    for name in parents:
        slot = _slot(node, name, key, place)
        key = (*key, slot)
        child = node[slot] if isinstance(node, list) else node.get(slot)
        if child is None:
            places.replace(key, place)
        child = _spelled_out(child, key)
        # A copy, since the caller's dict must not change.
        node[slot] = list(child) if isinstance(child, tuple) else copy(child)
        node = node[slot]
    slot = _slot(node, last, key, place)
    node[slot] = value
    places.replace((*key, slot), place)


def _set_in_each_loss(config: dict[str, Any], option: str, value: Any, places: Places) -> None:
    place = f"override loss.{option}"
    try:
        config["loss"] = with_options(config["loss"], {option: value})
    except OptionError as error:
        raise InputError(f"{place}: {error.problem}") from error
    for index in range(len(config["loss"])):
        places.replace(("loss", index, option), place)


def _spelled_out(value: Any, key: Key) -> Any:
    """A short form as the set of options that it stands for, so that one of them can change."""
    in_layers = [part in ("layers", "shortcut") for part in key]
    if isinstance(value, dict) or (isinstance(value, list | tuple) and in_layers[-1]):
        return value
    if isinstance(value, list | tuple) and key == ("loss",):
        return value
    if value is None and key == ("optimizer", "rest"):
        return {"name": Optimizer.built_in_name("adamw")}
    if value is None or key == ("data", "normalize"):
        return {}
    is_part = key[:-1] == ("loss",) and isinstance(key[1], int)  # of a list of losses
    if isinstance(value, str) and (is_part or ".".join(map(str, key)) in NAMED_SECTIONS):
        return {"name": value}
    if isinstance(value, str) and in_layers[-2:-1] == [True]:
        return {value: None}
    if in_layers[-3:-2] == [True]:
        return Layer.lookup(key[-1]).spell_out(value)
    return value


def _slot(node: Any, name: str, key: Key, place: str) -> Any:
    where = ".".join(map(str, key))
    if isinstance(node, dict) and key == ("loss",) and name.isdecimal():
        raise InputError(
            f"{place}: loss is not written as a list. Set it as a whole, as in "
            '"loss=[cross_entropy, {name: dice, weight: 0.5}]".'
        )
    if isinstance(node, dict):
        name = next((exact for exact in (OWN + name, BUILT_IN + name) if exact in node), name)
        if key[-2:-1] in (("layers",), ("shortcut",)) and len(node) == 1 and name not in node:
            raise InputError(
                f"{place}: name the layer's kind too, as in {where}.{next(iter(node))}.{name}."
            )
        return name
    if not isinstance(node, list):
        raise InputError(f"{place}: {where} is a single value. Set it as a whole.")
    if not name.isdecimal() or int(name) >= len(node):
        raise InputError(f"{place}: {where} is a list, so pick from 0 to {len(node) - 1}.")
    return int(name)


Values = dict[int, Any]
"""One key's value, by the number of each config that has the key."""


def differences(
    values: Values, key: str = "", by_item: bool = False
) -> Iterator[tuple[str, Values]]:
    """Each key in which plain configs differ, with dots as for --set, and its values.

    A list counts as one value, unless all are layers of the same kinds or `by_item` is set.
    """
    first, *others = values.values()
    if all(other == first for other in others):
        return
    if _are_like_lists(list(values.values()), by_item):
        values = {number: dict(enumerate(items)) for number, items in values.items()}
    if not _are_like_sections(list(values.values())):
        yield key, values
        return
    # That Adam has no momentum is no news, once the names show that one optimizer is SGD.
    of_one_kind = len({str(section.get("name")) for section in values.values()}) == 1
    for name in dict.fromkeys(name for section in values.values() for name in section):
        inner = {number: section[name] for number, section in values.items() if name in section}
        dotted = f"{key}.{name}" if key else str(name)
        if of_one_kind and len(inner) < len(values):
            yield dotted, inner
        else:
            yield from differences(inner, dotted, by_item)


def _are_like_lists(values: list[Any], by_item: bool) -> bool:
    if not all(isinstance(value, list) and len(value) == len(values[0]) for value in values):
        return False
    kinds = [[list(one) if isinstance(one, dict) else one for one in value] for value in values]
    return by_item or all(some == kinds[0] for some in kinds)


def _are_like_sections(values: list[Any]) -> bool:
    """Two layers of different kinds share no key, and so differ as a whole."""
    are_sections = all(isinstance(value, dict) for value in values)
    return are_sections and bool(set.intersection(*map(set, values)))
