"""PyTorch weights for a cnnlab network. Every tensor must have its place, and every place one."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from cnnlab import zoo
from cnnlab.data.images.reading import Fitting
from cnnlab.data.preprocessing import Normalization
from cnnlab.formats import hub, model_file, pytorch_layout, pytorch_names
from cnnlab.layers.base import Layer, walk
from cnnlab.layers.network import Network
from cnnlab.support.errors import InputError

PROBLEMS_SHOWN = 8


@dataclass(frozen=True)
class Pretrained:
    tensors: dict[str, np.ndarray]  # by cnnlab's names, in cnnlab's layout
    file: Path  # where the tensors were
    # Only a config.json says the rest.
    normalization: Normalization | None = None
    fitting: Fitting | None = None
    classes: list[str] | None = None
    value_names: list[str] | None = None
    card: hub.Card | None = None


def read(source: str, network: Network, without: Layer | None = None) -> Pretrained:
    """The weights in a safetensors file, or at hf:OWNER/NAME.

    `without` is the network's last dense layer, if that is to be trained anew. The file's may then
    have any number of outputs, or be missing. Its tensors and class names are left out.
    """
    pytorch_layout.check(network)
    file, config = hub.fetch(source) if hub.is_source(source) else (Path(source), None)
    card = hub.card(config) if config else None
    with model_file.reading(source):
        if card:
            _check_card(card, network, without)
        tensors = _convert(
            read_tensors(file), network, without, card.architecture if card else None
        )
    if config is None:
        return Pretrained(tensors, file)
    is_named = not without and not (card and card.outputs == 0)
    labels = hub.labels(config, math.prod(network.output_shape)) if is_named else None
    normalization = hub.normalization(config, network.input_shape[-1])
    found = Pretrained(tensors, file, normalization, hub.fitting(config), card=card)
    purpose = card.purpose if card else hub.Purpose()
    if purpose.names_values:
        return replace(found, value_names=labels)
    if labels and len(labels) == 1:  # one output tells two classes apart
        labels = [purpose.other_class or f"not {labels[0]}", *labels]
    return replace(found, classes=labels)


def _check_card(card: hub.Card, network: Network, without: Layer | None) -> None:
    """A config whose layers differ from the architecture's may well follow the card's changes."""
    if not zoo.knows(card.architecture):
        return
    has_head = pytorch_names.departure(network, card.architecture) is None
    if has_head and card.outputs == 0 and not without:
        raise InputError("it is a backbone, which has no head. Set model.new_head to true.")
    if has_head:
        card.under_a_head().require_plain()
    if card.architecture.startswith("vgg"):
        pytorch_layout.check_vgg(network)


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
            name = pytorch_names.of_tensor(layer, module, parameter.name)
            shape = pytorch_layout.their_shape(layer, parameter.shape, module, flattened)
            tensor = theirs.pop(name, None)
            if tensor is not None and not flattened:
                tensor = pytorch_layout.as_layer_has_it(tensor, shape)
            if replaced and tensor is not None:
                shape = (*tensor.shape[:1], *shape[1:])
            if tensor is None and replaced:
                continue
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


# ---- A state_dict, read from a safetensors file without PyTorch ----


FLOATS = {"F16": "<f2", "F32": "<f4", "F64": "<f8"}
# DataParallel, torch.compile and Lightning wrap a model, and so put these before each of its names.
WRAPPERS = ("module.", "_orig_mod.", "model.")

# A checkpoint keeps the weights beside the epoch and the optimizer, under a key of its author's
# choosing. `clone` parts tensors that share their memory, which safetensors refuses.
HOW_TO_CONVERT = """\
it is a PyTorch pickle, and reading one can run code. Convert it where PyTorch is installed:
    import torch, safetensors.torch
    saved = torch.load({path!r}, map_location="cpu", weights_only=True)
    parts = [part for part in [saved, *saved.values()] if isinstance(part, dict)]
    weights = max(parts, key=lambda part: sum(map(torch.is_tensor, part.values())))
    weights = {{name: t.contiguous().clone() for name, t in weights.items() if torch.is_tensor(t)}}
    safetensors.torch.save_file(weights, "weights.safetensors")
Of a checkpoint, that takes the first part with the most tensors. For another: weights = saved[KEY].
If torch.load refuses a file that you trust, write weights_only=False.
If the file is a whole model, also put .state_dict() at the end of that line."""


def read_tensors(path: Path) -> dict[str, np.ndarray]:
    """Every tensor that takes part in the network's sums, by its PyTorch name."""
    tensors = {
        name: _as_floats(name, entry)
        for name, entry in _entries(path)
        if not name.endswith(".num_batches_tracked")  # batch norm's count of training steps
    }
    if not tensors:
        raise InputError("it holds no weights.")
    return _unwrapped(tensors)


def _unwrapped(tensors: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    for wrapper in WRAPPERS:
        if all(name.startswith(wrapper) for name in tensors):
            return _unwrapped({name.removeprefix(wrapper): one for name, one in tensors.items()})
    return tensors


def _entries(path: Path) -> list[tuple[str, Any]]:
    """Each tensor as raw bytes, since NumPy has no bfloat16 to read them as."""
    with path.open("rb") as stream:
        start = stream.read(9)
    # A safetensors file starts with 8 bytes of length, then JSON. torch.save writes a zip.
    if start[8:] != b"{" and start.startswith((b"PK", b"\x80")):
        raise InputError(HOW_TO_CONVERT.format(path=str(path)))
    model_file.check_size(path)
    with safetensors.safe_open(path, framework="numpy") as file:
        if "cnnlab_format" in (file.metadata() or {}):
            raise InputError("it is a cnnlab model already, not PyTorch weights.")
    return safetensors.deserialize(path.read_bytes())


def _as_floats(name: str, entry: dict[str, Any]) -> np.ndarray:
    if entry["dtype"] == "BF16":  # the upper half of a float32
        values = (np.frombuffer(entry["data"], "<u2").astype(np.uint32) << 16).view(np.float32)
    elif entry["dtype"] in FLOATS:
        values = np.frombuffer(entry["data"], FLOATS[entry["dtype"]])
    else:
        raise InputError(
            f"{name} holds {entry['dtype']} values. Save the weights as floats of 16 bits or more."
        )
    if not np.isfinite(values).all():
        raise InputError(f"{name} holds NaN or infinite values.")
    try:
        values = values.reshape(entry["shape"])
    except ValueError as error:  # safetensors allows any number of axes, and any size beside a 0
        raise InputError(f"{name} has a shape that no array can have.") from error
    return values.astype(np.promote_types(values.dtype, np.float32), copy=False)
