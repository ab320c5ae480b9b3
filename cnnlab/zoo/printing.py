"""An architecture as a config that a person can read and edit."""

from itertools import groupby
from typing import Any

import yaml

from cnnlab import zoo

WIDTH = 100
USUAL = {"stride": 1, "groups": 1, "bias": True, "shortcut": []}  # options that need no saying


def config_text(name: str) -> str:
    name = name.removeprefix(zoo.PREFIX)
    model = zoo.architecture(name)
    lines = [
        f"# The architecture that timm calls {name}, untrained.",
        "# To train it, add `data`, and give the head an output for each class.",
        f"name: {name}",
        "model:",
        f"  input: {model['input']}",
        "  layers:",
        *_lines(_with_repeats(_trimmed(model["layers"])), indent=4),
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
        written += [{"cnnlab.repeat": {"times": 1 + len(rest), "layers": first}}] if rest else first
    return written


def _name(layer: Any) -> str:
    return next(iter(layer.values())).get("name", "") if isinstance(layer, dict) else ""


def _lines(items: list[Any], indent: int) -> list[str]:
    """Each layer on one line if it fits there. Otherwise each of its options has its own."""
    lines, margin = [], " " * indent
    for item in items:
        if isinstance(item, list):  # one of concat's branches
            lines += [f"{margin}-", *_lines(item, indent + 2)] if item else [f"{margin}- []"]
            continue
        if isinstance(item, str):
            lines.append(f"{margin}- {item}")
            continue
        ((kind, options),) = item.items()
        holds = any(isinstance(value, list) for value in options.values())
        if len(line := f"{margin}- {kind}: {_flow(options)}") <= WIDTH or not holds:
            lines.append(line)
            continue
        lines.append(f"{margin}- {kind}:")
        for key, value in options.items():
            if isinstance(value, list):
                lines += [f"{margin}    {key}:", *_lines(value, indent + 6)]
            else:
                lines.append(f"{margin}    {key}: {value}")
    return lines


def _flow(options: dict[str, Any]) -> str:
    return yaml.safe_dump(options, default_flow_style=True, sort_keys=False, width=10**6).strip()
