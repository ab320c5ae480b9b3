"""The keys in which several configs differ."""

from collections.abc import Iterator
from typing import Any

Values = dict[int, Any]
"""One key's value, by the number of each config that has the key."""


def differences(values: Values, key: str = "") -> Iterator[tuple[str, Values]]:
    """Each key that differs, with dots as for --set, and its values."""
    first, *others = values.values()
    if all(other == first for other in others):
        return
    if _are_like_layers(list(values.values())):
        values = {number: dict(enumerate(layers)) for number, layers in values.items()}
    if not all(isinstance(value, dict) for value in values.values()):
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
            yield from differences(inner, dotted)


def _are_like_layers(values: list[Any]) -> bool:
    """Whether all are lists of the same kinds in the same order, so that only options differ."""
    if not all(isinstance(value, list) for value in values):
        return False
    kinds = [[list(one) if isinstance(one, dict) else one for one in value] for value in values]
    return all(some == kinds[0] for some in kinds)
