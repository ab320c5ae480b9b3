"""A model as the folder that timm opens and the hub takes: config.json and model.safetensors.

timm builds a network from its name alone, so only the zoo's architectures can go there.
"""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from cnnlab import tasks, zoo
from cnnlab.data.preprocessing import Normalization, Preprocessing
from cnnlab.formats import hub, model_file, pytorch_layout, pytorch_names
from cnnlab.formats.json_file import read_json
from cnnlab.formats.model_file import Description, ModelFile
from cnnlab.layers import BatchNorm
from cnnlab.layers.base import walk
from cnnlab.layers.network import Network
from cnnlab.support.errors import InputError, RunError, setting, worded
from cnnlab.support.files import write_atomically
from cnnlab.support.log import warn

METADATA = {"format": "pt", "producer": "cnnlab"}  # the hub's libraries ask for the first
CROP_MODES = {"crop": "center", "stretch": "squash", "pad": "border"}  # the nearest to each fit


def write(folder: Path, content: ModelFile) -> str:
    """Says what timm cannot do alike, and returns the architecture and its outputs in words."""
    _require_room(folder)
    saved = content.description
    network = Network(saved.model)
    architecture = _architecture_of(network)
    tasks.named(saved.task, network, saved.loss).check_model()
    pairs = pytorch_names.pair(network, [], architecture)
    purpose = _purpose(saved, network)
    config = {
        "architecture": architecture,
        "num_classes": network.output_shape[0],
        "global_pool": "avg",
        **_labels(saved, network.output_shape[0]),
        "pretrained_cfg": _pretrained_cfg(saved.preprocessing, network, pairs),
        hub.OWN_SECTION: purpose.plain(),
    }
    tensors = _tensors(content, network, pairs, architecture)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise RunError(f"{folder}: cannot be made: {error.strerror}.") from error
    write_atomically(folder / hub.WEIGHTS, safetensors.numpy.save(tensors, METADATA))
    write_atomically(folder / hub.CONFIG, f"{json.dumps(config, indent=2)}\n".encode())
    for note in _differences(saved.preprocessing, network.input_shape[-1]):
        warn(f"note: {note}")
    if purpose.final:
        return f"{architecture}; the {purpose.final} of its outputs gives the predictions"
    return f"{architecture}; its outputs are the predictions"


# ---- The network and its tensors ----


def _architecture_of(network: Network) -> str:
    """By what it computes, as a model's file does not say where its layers came from."""
    advice = "Export it as ONNX instead."
    if len(network.output_shape) != 1:
        raise InputError(f"the model gives a map, and timm's networks have no decoder. {advice}")
    layers = list(walk(network.layers))
    kinds = [layer.kind for layer in layers if layer.parameters]
    departures = {}
    for name in zoo.BUILDERS:
        if kinds != [kind for kind, _ in zoo.modules(name)]:
            continue
        layer = pytorch_names.departure(network, name)
        if layer is None:
            pytorch_layout.check_vgg(network)
            return name
        departures[name] = [one.name for one in layers].index(layer.name)
    if departures:
        nearest = max(departures, key=departures.__getitem__)
        raise InputError(
            f"the model differs from {nearest} at its layer {layers[departures[nearest]].name}, "
            f"and timm builds a network by its name alone. {advice}"
        )
    raise InputError(
        f"timm builds a network by its name alone, and the model's layers are none of these:\n"
        f"{zoo.listed()}\n{advice}"
    )


def _tensors(
    content: ModelFile, network: Network, pairs: pytorch_names.Pairs, architecture: str
) -> dict[str, np.ndarray]:
    ours = content.tensors | _head_in_units(content, str(pairs[-1][0].name))
    maps = pytorch_layout.flattened_maps(network)
    theirs = {}
    for layer, module in pairs:
        for parameter in layer.parameters:
            with np.errstate(over="ignore"):
                tensor = ours[parameter.name].astype(np.float32)
            if not np.isfinite(tensor).all():
                raise RunError(f"{parameter.name} holds NaN or infinite values, as float32.")
            name = pytorch_names.of_tensor(layer, module, parameter.name)
            tensor = pytorch_layout.for_timm(tensor, module, maps.get(layer.name), architecture)
            theirs[name] = np.ascontiguousarray(tensor)
        if isinstance(layer, BatchNorm):
            theirs[f"{module}.num_batches_tracked"] = np.zeros((), np.int64)
    return theirs


def _head_in_units(content: ModelFile, head: str) -> dict[str, np.ndarray]:
    """timm knows no scale of the targets, but std · (W x + b) + mean is a dense layer too."""
    scale = content.description.preprocessing.targets
    if scale is None:
        return {}
    std = np.array(scale.std)
    return {
        f"{head}.weight": std[:, None] * content.tensors[f"{head}.weight"],
        f"{head}.bias": std * content.tensors[f"{head}.bias"] + scale.mean,
    }


# ---- config.json ----


def _purpose(saved: Description, network: Network) -> hub.Purpose:
    last = network.layers[-1]
    final: Any = last.kind if last.is_built_in("softmax", "sigmoid") else saved.loss.final
    purpose = hub.Purpose(saved.task, final, thresholds=saved.preprocessing.thresholds)
    purpose.names_values = not saved.classes and bool(saved.preprocessing.value_names)
    if saved.classes and len(saved.classes) > network.output_shape[0]:
        purpose.other_class = saved.classes[0]
    return purpose


def _labels(saved: Description, outputs: int) -> dict[str, list[str]]:
    """A single output stands for the second of its two classes."""
    names = saved.classes or saved.preprocessing.value_names
    return {"label_names": names[-outputs:]} if names else {}


def _pretrained_cfg(
    how: Preprocessing, network: Network, pairs: pytorch_names.Pairs
) -> dict[str, Any]:
    height, width, channels = network.input_shape
    if how.images.is_tiled:
        raise InputError("timm cannot read an image in tiles. Export the model as ONNX instead.")
    normalization = _normalization(how, channels)
    return {
        "input_size": [channels, height, width],
        "fixed_input_size": False,
        "interpolation": how.images.interpolation,
        "crop_pct": how.images.central_share,
        "crop_mode": CROP_MODES.get(how.images.fit, how.images.fit),
        "mean": normalization.mean,
        "std": normalization.std,
        "num_classes": network.output_shape[0],
        # Given its name, an older timm would draw anew a layer that takes 2 or 4 channels.
        "first_conv": pairs[0][1] if channels in (1, 3) else None,
        "classifier": pairs[-1][1],
    }


def _normalization(how: Preprocessing, channels: int) -> Normalization:
    """For each channel, and for timm's pixels, which run from 0 to 1."""
    own = how.normalization or Normalization([0], [1])
    white = 255 if how.pixels == "0-255" else 1
    mean, std = (np.resize(values, channels) / white for values in (own.mean, own.std))
    return Normalization(mean.tolist(), std.tolist())


def _differences(how: Preprocessing, channels: int) -> list[str]:
    """Where timm's transform gives other inputs than `predict` would."""
    if how.pixels == "other":
        return ["the model learned from values that are no pixels. Give timm those, normalised"]
    notes = []
    images = how.images
    border = images.with_mean(_normalization(how, channels).mean).border
    own = np.resize(images.border if images.fit == "border" else 0, channels).tolist()
    if images.fit in ("pad", "border") and own != border:
        notes.append(
            f"timm pads an image of other proportions with the colour {border}, but the model "
            f"knows {own}. For the same answers, pad it first, or train with "
            f"{setting('data.fit', 'border')} and a stated data.normalize"
        )
    if images.fit == "crop":
        notes.append(
            "timm rounds its centre crop to whole pixels, so it may lie a fraction of one apart. "
            f"For the very same answers, train with {setting('data.fit', 'center')}"
        )
    if images.white_level:
        notes.append(f"timm knows no white level. Scale 16-bit files by 255/{images.white_level}")
    if how.test_augment:
        notes.append("timm looks at each image once, without the model's test-time augmentation")
    return notes


# ---- The folder ----


def _require_room(folder: Path) -> None:
    """An earlier export can be made again. Any other files may be the only copy there is."""
    advice = f"Choose another {worded('--output', 'path')}."
    if os.path.lexists(folder) and not folder.is_dir():
        raise InputError(f"{folder}: is a file, and timm's format is a folder. {advice}")
    if any(os.path.lexists(folder / name) for name in (model_file.BEST, model_file.LAST)):
        raise InputError(f"{folder}: is a run's folder, which must keep its own model. {advice}")
    for file in (folder / hub.WEIGHTS, folder / hub.CONFIG):
        if os.path.lexists(file) and not _is_export(file):
            raise InputError(
                f"{file}: is there already, and only an earlier export is ever replaced. {advice}"
            )


def _is_export(file: Path) -> bool:
    with suppress(OSError, ValueError, TypeError, InputError, safetensors.SafetensorError):
        if file.name == hub.CONFIG:
            return {"architecture", hub.OWN_SECTION} <= set(read_json(file))
        if file.is_file():
            model_file.check_size(file)
            with safetensors.safe_open(file, framework="numpy") as opened:
                return opened.metadata() == METADATA
    return False
