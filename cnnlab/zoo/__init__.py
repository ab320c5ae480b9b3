"""Well-known architectures, under timm's names. Each file teaches one family's idea."""

from collections.abc import Callable
from difflib import get_close_matches
from textwrap import fill
from typing import Any

from cnnlab.support.errors import InputError
from cnnlab.zoo import convnext, densenet, efficientnet, mobilenet, resnet, vgg
from cnnlab.zoo.parts import Part, as_config, with_weights

PREFIX = "timm/"  # for the names that a shipped config has too, such as vgg16

BUILDERS: dict[str, Callable[[int], list[Part]]] = {
    **vgg.BUILDERS,
    **resnet.BUILDERS,
    **densenet.BUILDERS,
    **mobilenet.BUILDERS,
    **efficientnet.BUILDERS,
    **convnext.BUILDERS,
}


def knows(name: str) -> bool:
    return name.removeprefix(PREFIX) in BUILDERS


def architecture(name: str, classes: int = 1000) -> dict[str, Any]:
    """A config's `model` section: `input` and `layers`."""
    side = efficientnet.SIDES.get(name.removeprefix(PREFIX), 224)
    return {"input": [side, side, 3], "layers": as_config(_parts(name, classes))}


def modules(name: str) -> list[tuple[str, str]]:
    """For each layer that has tensors, in reading order: its kind, and its name in timm."""
    parts = with_weights(_parts(name, 1000))
    return [(part.kind.removeprefix("cnnlab."), str(part.module)) for part in parts]


def listed() -> str:
    return fill(", ".join(BUILDERS), 100)


def _parts(name: str, classes: int) -> list[Part]:
    if not knows(name):
        nearest = "".join(f" Did you mean {n}?" for n in get_close_matches(name, BUILDERS, 1, 0.85))
        raise InputError(
            f"cnnlab does not know the architecture {name}.{nearest} It knows:\n{listed()}"
        )
    return BUILDERS[name.removeprefix(PREFIX)](classes)
