"""A list of layers with their names and shapes worked out. It holds no weights yet."""

import math
import re
from collections import Counter
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import takewhile

from cnnlab.layers.base import Layer, walk
from cnnlab.layers.chain import build_all
from cnnlab.layers.containers import Concat, Repeat, written_out
from cnnlab.layers.conv import Conv, ConvTranspose
from cnnlab.layers.dense import Dense
from cnnlab.layers.pool import GlobalAvgPool, Pool, Upsample
from cnnlab.support.errors import OptionError, under
from cnnlab.support.options import Count, Options, copied

MOST_LAYERS = 100_000  # with every repeat written out
SMALL = 0.2  # of what `he` draws
TINY = 0.005


@dataclass
class Architecture(Options):
    """A config's `model` section."""

    input: list[Count]
    layers: list[Layer]

    def check(self) -> None:
        if len(self.input) not in (1, 3):
            raise OptionError(
                f"{self.input} is neither [height, width, channels] nor [features].", "input"
            )
        if not self.layers:
            raise OptionError("a model needs at least one layer.", "layers")
        if _count(self.layers) > MOST_LAYERS:
            raise OptionError(f"written out, there are more than {MOST_LAYERS:,} layers.", "layers")


class Network:
    """Every shape, and so every shape error, is known before data is read or memory is taken."""

    def __init__(self, architecture: Architecture) -> None:
        # Copies, so that one layer object can stand in several places and several models.
        self.architecture: Architecture = copied(architecture)
        self.layers = self.architecture.layers
        self.input_shape = tuple(self.architecture.input)
        with under("layers"):
            _give_names(self.layers, Counter(), {"input"})
            _check_whitening(self.layers)
            self.output_shape = build_all(self.layers, self.input_shape)
        _start_scores_small(self.layers)
        self.parameters = [p for layer in walk(self.layers) for p in layer.parameters]
        shapes = [layer.output_shape for layer in walk(self.layers) if layer.has_own_values]
        self.map_sizes = [math.prod(shape) for shape in [self.input_shape, *shapes]]  # per sample
        # A CUDA graph can hold the layers, unless a user's own needs Python at each step.
        self.capturable = all(one.built_in or one.capturable for one in walk(self.layers))

    def check_names(self, classes: list[str] | None) -> None:
        """There is a class for each output, or for each channel of a map. One tells two apart."""
        counts = [max(count, 2) for count in (self.output_shape[-1], math.prod(self.output_shape))]
        if classes is not None and len(classes) not in counts:
            raise OptionError(f"there are {len(classes)} names for {counts[0]} classes.")


def _start_scores_small(layers: list[Layer]) -> None:
    """`init: auto` gives the last layer with weights a small share of what `he` would.

    With large scores, the first guesses are sure and wrong. The first steps then push so hard that
    many ReLUs never fire again. With zeros, the layers before would get no gradient at first.

    A dense layer in a network without a norm starts tiny, as nothing else keeps that one's ReLUs
    alive. Elsewhere so tiny a start does harm: where one class is far commoner than the rest, as
    a mask's background is, the network learns to tell only that one from the others.
    """
    learners = [one for one in written_out(layers) if any(p.parameters for p in walk([one]))]
    if learners and learners[-1].built_in and getattr(learners[-1], "init", None) == "auto":
        has_norm = any(
            one.is_built_in("batchnorm", "layernorm", "groupnorm") for one in walk(layers)
        )
        is_tiny = learners[-1].is_built_in("dense") and not has_norm
        learners[-1].parameters[0].gain = TINY if is_tiny else SMALL


def _count(layers: list[Layer]) -> int:
    return sum(
        1 + (one.times if isinstance(one, Repeat) else 1) * sum(map(_count, one.inside().values()))
        for one in layers
    )


def _check_whitening(layers: list[Layer]) -> None:
    for index, layer in enumerate(layers):
        for one in walk([layer]):
            if getattr(one, "init", None) == "whitening" and one is not layers[0]:
                problem = "whitening is fitted to the images, so only the first layer can have it."
                raise OptionError(f"{one.name}: {problem}", index)


def _give_names(layers: list[Layer], counts: Counter[str], taken: set[str]) -> None:
    """Counts each kind from 1 in reading order: conv1, batchnorm1, conv2, relu6_1."""
    for index, layer in enumerate(layers):
        counts[layer.kind] += 1
        # A user's own kind gets no gap, as the tensors in their checkpoints carry its name.
        gap = "_" if layer.built_in and layer.kind[-1].isdigit() else ""
        layer.name = layer.name or f"{layer.kind}{gap}{counts[layer.kind]}"
        if layer.name in taken:
            raise OptionError(f"the name '{layer.name}' is taken. Give each layer its own.", index)
        taken.add(layer.name)
        if isinstance(layer, Repeat):
            layer.write_out()
        for key, branch in layer.inside().items():
            with under(index, layer.kind, *key):
                _give_names(branch, counts, taken)


STEM = "stem"
DECODER = "decoder"


def is_skip(layer: Layer) -> bool:
    """A U-Net's concats are named for their stride: skip2, skip4 and so on."""
    return isinstance(layer, Concat) and bool(re.fullmatch(r"skip\d+", layer.name or ""))


def named_by(network: Network, pattern: str) -> list[Layer]:
    """The layers with parameters among those whose names match, and inside those.

    `conv1.*` is taken too, as it covers all of a layer's parameters. Unless a layer has that name,
    `stem` is all that comes before the first block, and `decoder` is `decoder*` and the head.
    """

    def matches(layer: Layer) -> bool:
        names = [parameter.name for parameter in layer.parameters]
        whole = bool(names) and all(fnmatchcase(name, pattern) for name in names)
        return whole or fnmatchcase(str(layer.name), pattern.removesuffix(".*"))

    named = [layer for layer in walk(network.layers) if matches(layer)]
    if not named and pattern.removesuffix(".*") == STEM:
        named = _stem(network.layers)
    if not named and pattern.removesuffix(".*") == DECODER:
        head = head_of(network.layers)
        named = [*named_by(network, f"{DECODER}?*"), *([head] if head else [])]
    return [layer for layer in walk(named) if layer.parameters]


def members(network: Network, pattern: str) -> list[str]:
    """The names of the parameters of the layers that the pattern names."""
    return [parameter.name for one in named_by(network, pattern) for parameter in one.parameters]


def _stem(layers: list[Layer]) -> list[Layer]:
    """A U-Net's skips are no blocks: its encoder goes on inside them."""
    each = [one for one in walk(layers) if not is_skip(one)]
    stem = list(takewhile(lambda layer: not layer.inside(), each))
    return stem if len(stem) < len(each) else []


def head_of(layers: list[Layer]) -> Dense | Conv | ConvTranspose | None:
    """The layer that gives the outputs, if those after it only resize, activate and the like."""
    resizing = Upsample | Pool | GlobalAvgPool
    making = [one for one in layers if not (one.keeps_features or isinstance(one, resizing))]
    return making[-1] if making and isinstance(making[-1], Dense | Conv | ConvTranspose) else None
