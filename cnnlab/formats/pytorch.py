"""PyTorch weights for a cnnlab network. Every tensor must have its place, and every place one."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cnnlab.data.preprocessing import Normalization
from cnnlab.formats import hub, pytorch_file, pytorch_layout, pytorch_names
from cnnlab.layers import ChannelScale
from cnnlab.layers.base import Layer, walk
from cnnlab.layers.network import Network
from cnnlab.support.errors import InputError

PROBLEMS_SHOWN = 8


@dataclass(frozen=True)
class Pretrained:
    tensors: dict[str, np.ndarray]  # by cnnlab's names, in cnnlab's layout
    normalization: Normalization | None  # only the hub says this, or the classes
    classes: list[str] | None
    file: Path  # where the tensors were


def read(source: str, network: Network, without: Layer | None = None) -> Pretrained:
    """The weights in a safetensors file, or at hf:OWNER/NAME.

    `without` is the network's last dense layer, if that is to be trained anew. The file's may then
    have any number of outputs, and its tensors and class names are left out.
    """
    pytorch_layout.check(network)
    file, config = hub.fetch(source) if hub.is_source(source) else (Path(source), None)
    architecture = hub.architecture(config) if config else None
    try:
        tensors = _convert(pytorch_file.read(file), network, without, architecture)
    except InputError as error:
        raise InputError(f"{source}: {error}") from error
    if config is None:
        return Pretrained(tensors, None, None, file)
    classes = None if without else hub.classes(config, math.prod(network.output_shape))
    return Pretrained(tensors, hub.normalization(config, network.input_shape[-1]), classes, file)


def _convert(
    theirs: dict[str, np.ndarray], network: Network, without: Layer | None, architecture: str | None
) -> dict[str, np.ndarray]:
    """Takes each tensor out of `theirs`, so that what stays there is left over."""
    modules = sorted({name.rpartition(".")[0] for name in theirs})
    pairs = pytorch_names.pair(network, modules, architecture)
    maps = pytorch_layout.flattened_maps(network)
    ours = {}
    problems = _unnamed(network, pairs)
    for layer, module in pairs:
        replaced = without is not None and layer.name == without.name
        flattened = maps.get(layer.name)
        if replaced:
            theirs.pop(f"{module}.bias", None)
        for parameter in layer.parameters[:1] if replaced else layer.parameters:
            name = f"{module}.{parameter.name.rpartition('.')[2]}"
            name = module if isinstance(layer, ChannelScale) else name  # a tensor by itself
            shape = pytorch_layout.their_shape(layer, parameter.shape, module, flattened)
            tensor = theirs.pop(name, None)
            if tensor is not None and not flattened:
                tensor = pytorch_layout.as_layer_has_it(tensor, shape)
            if replaced and tensor is not None:
                shape = (*tensor.shape[:1], *shape[1:])
            if tensor is None:
                problems.append(f"{name} is missing, for {parameter.name}")
            elif tensor.shape != shape:
                problems.append(f"{name} has shape {tensor.shape}, but {layer.name} needs {shape}")
            elif not replaced:
                values = pytorch_layout.rearrange(layer, tensor, flattened)
                ours[parameter.name] = np.ascontiguousarray(values).reshape(parameter.shape)
    _refuse(problems, [f"{name} is left over" for name in sorted(theirs)])
    return ours


def _unnamed(network: Network, pairs: pytorch_names.Pairs) -> list[str]:
    named = {layer.name for layer, _ in pairs}
    return [
        f"{layer.name} has no counterpart in a ResNet"
        for layer in walk(network.layers)
        if layer.parameters and layer.name not in named
    ]


def _refuse(*kinds_of_problem: list[str]) -> None:
    """Shows the first few of each kind, so that a long list of one cannot hide the other."""
    lines = []
    for problems in kinds_of_problem:
        lines += problems[:PROBLEMS_SHOWN]
        if len(problems) > PROBLEMS_SHOWN:
            lines.append(f"and {len(problems) - PROBLEMS_SHOWN} more")
    if lines:
        raise InputError("\n  ".join(["the weights do not fit the config's layers:", *lines]))
