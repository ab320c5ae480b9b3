"""Well-known architectures, under timm's names. Each file teaches one family's idea."""

from collections import Counter
from collections.abc import Callable
from dataclasses import fields, replace
from difflib import get_close_matches
from itertools import groupby
from textwrap import fill
from typing import Any

from cnnlab.layers import Conv, Layer, ReLU, Repeat
from cnnlab.layers.base import Learner, walk
from cnnlab.layers.network import Architecture, is_skip
from cnnlab.support.errors import InputError
from cnnlab.support.options import as_yaml
from cnnlab.zoo import convnext, densenet, mobilenet, resnet, vgg

PREFIX = "timm/"  # for the names that a shipped config has too, such as vgg16

BUILDERS: dict[str, Callable[[int], list[Layer]]] = {
    **vgg.BUILDERS,
    **resnet.BUILDERS,
    **densenet.BUILDERS,
    **mobilenet.BUILDERS,
    **mobilenet.EFFICIENTNETS,
    **convnext.BUILDERS,
}


def knows(name: str) -> bool:
    return name.removeprefix(PREFIX) in BUILDERS


def architecture(name: str, classes: int = 1000) -> dict[str, Any]:
    """A config's `model` section: `input` and `layers`."""
    return _architecture(name, classes).plain()


def modules(name: str) -> list[tuple[str, str]]:
    """For each layer that has tensors, in reading order: its kind, and its name in timm."""
    return [(layer.kind, str(layer.name)) for layer in _with_tensors(_build(name, 1000))]


def listed() -> str:
    return fill(", ".join(BUILDERS), 100)


def _architecture(name: str, classes: int) -> Architecture:
    """With cnnlab's names for the layers in place of timm's."""
    layers = _build(name, classes)
    *hidden, head = _with_tensors(layers)
    for layer in hidden:
        layer.name = None
    head.name = "head"
    side = mobilenet.SIDES.get(name.removeprefix(PREFIX), 224)
    return Architecture([side, side, 3], layers)


def _with_tensors(layers: list[Layer]) -> list[Layer]:
    return [layer for layer in walk(layers) if isinstance(layer, Learner)]


def _build(name: str, classes: int) -> list[Layer]:
    if not knows(name):
        nearest = "".join(f" Did you mean {n}?" for n in get_close_matches(name, BUILDERS, 1, 0.85))
        raise InputError(
            f"cnnlab does not know the architecture {name}.{nearest} It knows:\n{listed()}"
        )
    return BUILDERS[name.removeprefix(PREFIX)](classes)


# ---- An architecture as a config that a person can read and edit ----

HEADING = """\
# The architecture that timm calls {}, untrained.
# To train it, add `data`, and give the head an output for each class.
"""


def config_text(name: str) -> str:
    name = name.removeprefix(PREFIX)
    model = _architecture(name, 1000)
    section = {"input": model.input, "layers": readable(_with_repeats(model.layers))}
    return HEADING.format(name) + as_yaml({"name": name, "model": section}, width=1000)


def readable(layers: list[Layer]) -> Any:
    """Without the options and the names that they would have anyway. It changes the layers."""
    counts = Counter[str]()
    for layer in walk(layers):
        counts[layer.kind] += 1
        if layer.name == f"{layer.kind}{counts[layer.kind]}":
            layer.name = None
        if isinstance(layer, Conv) and _pads_alike(layer):
            layer.padding = "same"
    return _brief(layers)


def _pads_alike(conv: Conv) -> bool:
    """Whether the default, `same`, would pad as it does."""
    is_centred = isinstance(conv.padding, int) and conv.kernel == 2 * conv.padding + 1
    return is_centred and conv.stride == conv.dilation == 1


def _with_repeats(layers: list[Layer]) -> list[Layer]:
    """Blocks that differ only in their number become one `repeat`, which counts the name on."""
    units: list[list[Layer]] = []  # a ResNet's block goes with the ReLU after it
    for layer in layers:
        if isinstance(layer, ReLU) and units[-1][0].name:
            units[-1].append(layer)
        else:
            units.append([layer])
    written: list[Layer] = []
    for _, run in groupby(units, lambda unit: [replace(one, name=None) for one in unit]):
        first, *rest = run
        written += [Repeat(1 + len(rest), first)] if rest else first
    return written


def _brief(value: Any, in_block: bool = False) -> Any:
    """As `plain`, less the defaults. A block's layers are tuples, which print as [a, b]."""
    if isinstance(value, list):
        items = [_brief(item, in_block) for item in value]
        return tuple(items) if in_block else items
    if not isinstance(value, Layer):
        return value
    options = {}
    is_block = bool(value.name) and not is_skip(value)
    for option in fields(value):
        setting = getattr(value, option.name)
        if setting not in (option.default, []):
            options[option.name] = _brief(setting, in_block or is_block)
    return {value.written_name(): options} if options else value.written_name()
