"""Which PyTorch module holds each layer's tensors.

A tensor `layer1.0.conv2.weight` belongs to the module `layer1.0.conv2`. Only the names can say
where a module stands in the network: a file keeps its tensors sorted, with 10 before 2.
"""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import fields
from itertools import pairwise
from typing import Any

from cnnlab import zoo
from cnnlab.layers import BatchNorm, ChannelScale, Conv, Dense, Dropout, Flatten, Layer, Residual
from cnnlab.layers.base import walk
from cnnlab.layers.containers import written_out
from cnnlab.layers.network import Architecture, Network
from cnnlab.support.errors import InputError, Key

Pairs = list[tuple[Layer, str]]

# The parts of a network without branches, from input to output. "" is a bare nn.Sequential.
PARTS = ["", "features", "pre_logits.fc1", "pre_logits.fc2", "classifier", "head.fc"]


def pair(network: Network, modules: Collection[str], architecture: str | None = None) -> Pairs:
    """Each layer that has tensors, with its module's name. Every one must have a name.

    `architecture` is the one that the weights say they are for, if they do.
    """
    if architecture and zoo.knows(architecture):
        layers = [layer for layer in walk(network.layers) if layer.parameters]
        kinds, names = zip(*zoo.modules(architecture), strict=True)
        if tuple(layer.kind for layer in layers) in (kinds, kinds[:-1]):  # a backbone has no head
            return list(zip(layers, names, strict=False))
    if any(isinstance(layer, Residual) for layer in network.layers):
        return _resnet(network)
    return _numbered(network, modules)


def of_tensor(layer: Layer, module: str, parameter: str) -> str:
    """PyTorch's name for a parameter. A channel scale is a tensor by itself, in no module."""
    return module if isinstance(layer, ChannelScale) else f"{module}.{parameter.rpartition('.')[2]}"


# ---- Whether a network is one of the zoo's, however its config words it ----

NOT_IN_INFERENCE = {"name", "trainable", "init", "momentum", "drop", "start"}
IN_GEOMETRY = {"kernel", "size", "stride", "padding", "dilation", "groups"}


def departure(network: Network, architecture: str) -> Layer | None:
    """The first layer at which its scores are computed otherwise than that architecture's."""
    layers = zoo.architecture(architecture, network.output_shape[-1])["layers"]
    try:
        known = Network(Architecture.parse({"input": network.input_shape, "layers": layers}))
    except InputError:  # the input is too small for it
        return network.layers[0]
    ours = list(_arithmetic(_up_to_scores(network)))
    theirs = [step for _, step in _arithmetic(_up_to_scores(known))]
    for (layer, step), other in zip(ours, [*theirs, None], strict=False):
        if step != other:
            return layer
    return None if len(ours) == len(theirs) else network.layers[-1]


def _up_to_scores(network: Network) -> list[Layer]:
    layers = network.layers
    return layers[:-1] if layers[-1].is_built_in("softmax", "sigmoid") else layers


def _arithmetic(layers: list[Layer], place: Key = ()) -> Iterator[tuple[Layer, Any]]:
    """Each layer that does something in inference, with all that decides what it does."""
    for layer in written_out(layers):
        if layer.is_built_in("dropout") or (
            layer.is_built_in("flatten") and len(layer.input_shape) == 1
        ):
            continue
        left_out = NOT_IN_INFERENCE | IN_GEOMETRY | {key[0] for key in layer.inside()}
        options = {o.name: getattr(layer, o.name) for o in fields(layer) if o.name not in left_out}
        yield layer, (place, type(layer), options, getattr(layer, "geometry", None))
        for key, branch in layer.inside().items():
            yield from _arithmetic(branch, (*place, *key))


# ---- ResNet, in torchvision and in timm: the config says what the names must be ----


def _resnet(network: Network) -> Pairs:
    """conv1, bn1, then the blocks layer1.0, layer1.1, layer2.0 and so on, then fc."""
    pairs = _counted(network.layers, "")
    stage = 0
    index = 0
    for block in (layer for layer in network.layers if isinstance(layer, Residual)):
        strides = [layer.geometry.stride for layer in block.layers if isinstance(layer, Conv)]
        opens_stage = stage == 0 or any(stride != (1, 1) for stride in strides)
        stage += opens_stage
        index = 0 if opens_stage else index + 1
        prefix = f"layer{stage}.{index}."
        pairs += _counted(block.layers, prefix)
        shortcut = enumerate(block.shortcut)
        pairs += [(layer, f"{prefix}downsample.{i}") for i, layer in shortcut if layer.parameters]
    dense = [layer for layer in network.layers if isinstance(layer, Dense)]
    return pairs + [(layer, "fc") for layer in dense[-1:]]


def _counted(layers: list[Layer], prefix: str) -> Pairs:
    """conv1, bn1, conv2, bn2 and so on."""
    pairs = Pairs()
    counts = Counter[str]()
    for layer in layers:
        if isinstance(layer, Conv | BatchNorm):
            word = "conv" if isinstance(layer, Conv) else "bn"
            counts[word] += 1
            pairs.append((layer, f"{prefix}{word}{counts[word]}"))
    return pairs


# ---- VGG and nn.Sequential: the numbers in the names give the order ----


def _numbered(network: Network, modules: Collection[str]) -> Pairs:
    layers = [layer for layer in network.layers if layer.parameters]
    ordered = sorted(modules, key=_place)
    if len(layers) != len(ordered):
        raise InputError(
            f"it has weights for {len(ordered)} layers, but the config has {len(layers)} that "
            f"need some.\n  In the file: {', '.join(ordered)}\n"
            f"  In the config: {', '.join(str(layer.name) for layer in layers)}"
        )
    pairs = list(zip(layers, ordered, strict=True))
    _check_gaps(network, pairs)
    return pairs


def _place(module: str) -> tuple[int, list[int]]:
    """features.10 is at (1, [10])."""
    words = module.split(".")
    numbers: list[str] = []
    while words and words[-1].isdecimal():
        numbers.append(words.pop())
    part = ".".join(words)
    if part not in PARTS:
        raise InputError(
            f"the name '{module}' does not say where that layer stands. A config without residual "
            "blocks takes the names of VGG (features.0, classifier.0) or of nn.Sequential (0, 1)."
        )
    return PARTS.index(part), [int(number) for number in reversed(numbers)]


def _check_gaps(network: Network, pairs: Pairs) -> None:
    """nn.Sequential numbers its ReLUs and pools too, so two numbers show how many fit between."""
    # Dropout does nothing in inference, and flatten need not be a module in PyTorch.
    names = [layer.name for layer in network.layers if not isinstance(layer, Dropout | Flatten)]
    for (first, before), (second, after) in pairwise(pairs):
        parent, _, start = before.rpartition(".")
        other, _, end = after.rpartition(".")
        if parent != other or not (start.isdecimal() and end.isdecimal()):
            continue
        between = names[names.index(first.name) + 1 : names.index(second.name)]
        room = int(end) - int(start) - 1
        if len(between) > room:
            raise InputError(
                f"its modules {before} and {after} have {room} between them, but the config has "
                f"{', '.join(map(str, between))} between {first.name} and {second.name}. "
                "List the layers as the PyTorch model has them."
            )
