"""A config with `model.weights` may leave out `input` and `layers`, and borrow the weights' own."""

from collections.abc import Callable, Mapping
from typing import Any

from cnnlab.config import overrides as override
from cnnlab.config.model_section import head_of
from cnnlab.config.places import Places
from cnnlab.formats import sources
from cnnlab.layers.network import Architecture
from cnnlab.support.errors import InputError, OptionError, under
from cnnlab.support.options import Flag, Text, checked

BORROWED = ("input", "layers")


def apply_overrides(
    data: dict[str, Any],
    overrides: Mapping[str, Any],
    places: Places,
    locate: Callable[[str], str],
    download: bool,
) -> None:
    """Those that change a single layer must wait until the layers are there."""
    own = _section(data).get("weights")
    waiting = {}
    for key, value in overrides.items():
        if any(key.startswith(f"model.{k}.") and k not in _section(data) for k in BORROWED):
            waiting[key] = value
        else:
            override.apply(data, key, value, places)
    if any(key not in _section(data) for key in BORROWED):
        with places.blame():
            _borrow(data, own, locate, download)
    for key, value in waiting.items():
        override.apply(data, key, value, places)


def _section(data: dict[str, Any]) -> dict[str, Any]:
    return data["model"] if isinstance(data.get("model"), dict) else {}


def _borrow(data: dict[str, Any], own: Any, locate: Callable[[str], str], download: bool) -> None:
    """From the weights in use. If there are none, or they do not say, from the config's `own`."""
    model = _section(data)
    try:
        weights = checked("weights", Text | None, model.get("weights"))
        own = checked("weights", Text | None, own)
        found = weights and sources.architecture(locate(weights), download)
        if not found and own and own != weights:
            found = sources.architecture(locate(own), download=False)
        if weights and not found:
            raise InputError(f"{weights} names no architecture, so give model.input and layers.")
    except InputError as error:
        problem = error.problem if isinstance(error, OptionError) else str(error)
        raise OptionError(problem, "model", "weights") from error
    if not found:
        return
    architecture = Architecture.parse(found)
    head = head_of(architecture.layers)
    with under("model"):
        new_head = checked("new_head", Flag, model.get("new_head", False))
    if weights and head and new_head:
        # A random head would send large, meaningless gradients into the trained layers.
        head.init = "zero"
    data["model"] = architecture.plain() | model
