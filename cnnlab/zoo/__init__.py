"""Well-known architectures, under timm's names. Each file teaches one family's idea."""

import re
from collections.abc import Callable
from difflib import get_close_matches
from itertools import groupby
from textwrap import fill
from typing import Any

import yaml

from cnnlab.layers import Layer
from cnnlab.support.errors import InputError
from cnnlab.zoo import convnext, densenet, mobilenet, resnet, vgg
from cnnlab.zoo.parts import Part, as_config, with_weights

PREFIX = "timm/"  # for the names that a shipped config has too, such as vgg16

BUILDERS: dict[str, Callable[[int], list[Part]]] = {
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
    side = mobilenet.SIDES.get(name.removeprefix(PREFIX), 224)
    return {"input": [side, side, 3], "layers": as_config(_parts(name, classes))}


def modules(name: str) -> list[tuple[str, str]]:
    """For each layer that has tensors, in reading order: its kind, and its name in timm."""
    parts = with_weights(_parts(name, 1000))
    return [(part.kind, str(part.module)) for part in parts]


def listed() -> str:
    return fill(", ".join(BUILDERS), 100)


def _parts(name: str, classes: int) -> list[Part]:
    if not knows(name):
        nearest = "".join(f" Did you mean {n}?" for n in get_close_matches(name, BUILDERS, 1, 0.85))
        raise InputError(
            f"cnnlab does not know the architecture {name}.{nearest} It knows:\n{listed()}"
        )
    return BUILDERS[name.removeprefix(PREFIX)](classes)


# ---- An architecture as a config that a person can read and edit ----

USUAL = {"stride": 1, "groups": 1, "bias": True, "shortcut": []}  # options that need no saying


def config_text(name: str) -> str:
    name = name.removeprefix(PREFIX)
    model = architecture(name)
    lines = [
        f"# The architecture that timm calls {name}, untrained.",
        "# To train it, add `data`, and give the head an output for each class.",
        f"name: {name}",
        "model:",
        f"  input: {model['input']}",
        "  layers:",
        *(
            f"    {line}"
            for one in _with_repeats(_trimmed(model["layers"]))
            for line in _lines(one)
        ),
    ]
    return "\n".join(lines) + "\n"


def _trimmed(value: Any) -> Any:
    if isinstance(value, list):
        return [_trimmed(item) for item in value]
    if not isinstance(value, dict):
        return value
    usual = USUAL | ({"padding": value["kernel"] // 2} if value.get("stride") == 1 else {})
    return {key: _trimmed(item) for key, item in value.items() if usual.get(key, None) != item}


def _with_repeats(layers: list[Any]) -> list[Any]:
    """Blocks that differ only in their number become one `repeat`, which counts the name on."""
    units: list[list[Any]] = []  # a ResNet's block goes with the ReLU after it
    for layer in layers:
        if layer == "relu" and _name(units[-1][0]):
            units[-1].append(layer)
        else:
            units.append([layer])
    written: list[Any] = []
    for _, run in groupby(units, lambda unit: str(unit).replace(_name(unit[0]), "")):
        first, *rest = run
        written += (
            [{Layer.built_in_name("repeat"): {"times": 1 + len(rest), "layers": first}}]
            if rest
            else first
        )
    return written


def _name(layer: Any) -> str:
    return next(iter(layer.values())).get("name", "") if isinstance(layer, dict) else ""


def _lines(layer: Any) -> list[str]:
    """One of the model's layers. A block has a line for each option, and for each convolution."""
    if isinstance(layer, str):
        return [f"- {layer}"]
    ((kind, options),) = layer.items()
    if not _holds(layer):
        return [f"- {_flow(layer)}"]
    lines = [f"- {kind}:"]
    for key, value in options.items():
        if not isinstance(value, list):
            lines.append(f"    {key}: {value}")
        elif options.get("times", 1) > 1:
            lines += [f"    {key}:", *(f"      {line}" for one in value for line in _lines(one))]
        else:
            lines += [f"    {key}:", *(f"      {line}" for line in _listed(value))]
    return lines


def _listed(layers: list[Any]) -> list[str]:
    """[a, b, c], with a new line before each layer that has options."""
    text = ""
    for layer in layers:
        words = "\n ".join(_listed(layer)) if isinstance(layer, list) else _flow(layer)
        text += ("" if not text else ", " if isinstance(layer, str) else ",\n ") + words
    return f"[{text}]".splitlines()


def _holds(layer: dict[str, Any]) -> bool:
    return any(isinstance(value, list) for value in next(iter(layer.values())).values())


def _flow(layer: Any) -> str:
    if isinstance(layer, str):
        return layer
    text = yaml.safe_dump(layer, default_flow_style=True, sort_keys=False, width=10**6)
    return re.sub(r"\{dense: \{units: (\d+)\}\}", r"dense: \1", text.strip()[1:-1])
