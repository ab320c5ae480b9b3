"""Which layers a pattern such as `block2_*` names, in `freeze` and in an optimizer's `groups`."""

from fnmatch import fnmatchcase
from itertools import takewhile

from cnnlab.layers.base import Layer, walk
from cnnlab.layers.network import Network

STEM = "stem"


def named_by(network: Network, pattern: str) -> list[Layer]:
    """The layers with parameters among those whose names match, and inside those.

    `conv1.*` is taken too, as it covers all of a layer's parameters. Unless a layer has that name,
    `stem` is all that comes before the first block.
    """

    def matches(layer: Layer) -> bool:
        names = [parameter.name for parameter in layer.parameters]
        whole = bool(names) and all(fnmatchcase(name, pattern) for name in names)
        return whole or fnmatchcase(str(layer.name), pattern.removesuffix(".*"))

    named = [layer for layer in walk(network.layers) if matches(layer)]
    if not named and pattern.removesuffix(".*") == STEM:
        named = _stem(network.layers)
    return [layer for layer in walk(named) if layer.parameters]


def _stem(layers: list[Layer]) -> list[Layer]:
    stem = list(takewhile(lambda layer: not layer.inside(), layers))
    return stem if len(stem) < len(layers) else []
