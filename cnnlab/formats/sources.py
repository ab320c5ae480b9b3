"""Wherever a model is asked for, it may be a file, a run's folder or a model on the hub."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from cnnlab import tasks, zoo
from cnnlab.data.preprocessing import Preprocessing
from cnnlab.formats import hub, model_file, pytorch
from cnnlab.formats.model_file import Description, ModelFile
from cnnlab.formats.pytorch_names import departure
from cnnlab.layers.base import Layer, walk
from cnnlab.layers.network import Architecture, Network
from cnnlab.losses import Loss, MeanSquaredError
from cnnlab.losses.base import parts_of
from cnnlab.support.errors import InputError, RunError
from cnnlab.support.files import as_path
from cnnlab.support.log import warn


def read(source: str | os.PathLike[str]) -> tuple[Path, ModelFile]:
    """The file that holds the weights, and the whole model."""
    path = as_path(source)
    name = source if isinstance(source, str) and source.startswith(hub.PREFIX) else str(path)
    if hub.is_source(name):
        return _from_hub(name)
    file = model_file.find(path)
    content = model_file.read(file)
    if file.name == model_file.BEST:
        content.seen = model_file.read_seen(file.with_name(model_file.LAST))
    return file, content


def architecture(source: str, download: bool) -> dict[str, Any] | None:
    """The `input` and `layers` that these weights are for, or None if they do not say.

    Without `download`, timm/ARCHITECTURE.TAG is known by its name alone, at its usual input size.
    """
    if not hub.is_source(source):
        saved = read(source)[1].description.model
        return _thawed(Architecture(saved.input, saved.layers + _missing_head(saved)))
    if source.startswith(hub.PREFIX + zoo.PREFIX) and not download:
        named = hub.split(source)[0].partition(".")[0]
        if zoo.knows(named):
            return zoo.architecture(named)
    card = _card(source)
    if card is None:
        return None
    # A backbone gets a head here, for `new_head` to fit to the data.
    headed = replace(card.under_a_head(), outputs=1000, purpose=hub.Purpose(final="softmax"))
    return _architecture(card if card.outputs else headed, source)


def _missing_head(saved: Architecture) -> list[Layer]:
    """If it is a known architecture's backbone. Its last dense layer may then be no head."""
    if saved.layers[-1].is_built_in("softmax", "sigmoid", "dense", "conv"):  # spares the search
        return []
    kinds = [layer.kind for layer in walk(Network(saved).layers) if layer.parameters]
    for name in zoo.BUILDERS:
        if kinds == [kind for kind, _ in zoo.modules(name)[:-1]]:
            head = Architecture.parse(zoo.architecture(name)).layers[-2:]
            with suppress(InputError):  # other layers may not go with that head
                if not departure(Network(Architecture(saved.input, saved.layers + head)), name):
                    return head
    return []


def _card(source: str) -> hub.Card | None:
    config = hub.fetch_config(source) or hub.fetch(source)[1]  # which says why it is missing
    return hub.card(config) if config else None


def _architecture(card: hub.Card, source: str) -> dict[str, Any]:
    with model_file.reading(source):
        *body, head, _ = zoo.architecture(card.architecture, card.outputs or 1)["layers"]
        card.require_plain()
    end = [card.purpose.final] if card.purpose.final else []
    return {"input": card.input, "layers": [*body, head, *end] if card.outputs else body}


def _thawed(saved: Architecture) -> dict[str, Any]:
    """What an earlier run kept frozen can learn again. Only a whitening layer is meant not to."""
    for layer in walk(saved.layers):
        if hasattr(layer, "trainable") and getattr(layer, "init", None) != "whitening":
            layer.trainable = True
    return saved.plain()


def _from_hub(source: str) -> tuple[Path, ModelFile]:
    card = _card(source)
    if card is None:  # before the weights, which may take long
        raise InputError(
            f"{source} names no architecture in a {hub.CONFIG}, as timm's models do. Describe its "
            f"layers in a config, and run cnnlab import. The known ones are:\n{zoo.listed()}"
        )
    network = Network(Architecture.parse(_architecture(card, source)))
    found = pytorch.read(source, network)
    if found.card != card:
        raise RunError(f"{source} changed while it was being read. Try again.")
    if found.normalization is None or found.fitting is None:
        raise InputError(f"{source}: its {hub.CONFIG} does not state the inputs' mean and std.")
    classes = found.classes
    if classes is None and card.knows_imagenet:
        classes = hub.imagenet_classes()
        if classes is None:
            warn(f"note: classes are numbers, as their names in {hub.IMAGENET_NAMES} cannot be had")
    how = Preprocessing(found.normalization, "0-1", input_range=[0, 1], images=found.fitting)
    how.value_names = found.value_names
    how.thresholds = card.purpose.thresholds
    loss = _loss(card.purpose, network)
    description = Description(
        network.architecture, loss, "fp32", 0, classes, how, None, card.purpose.task
    )
    return found.file, ModelFile(description, found.tensors)


def _loss(purpose: hub.Purpose, network: Network) -> Loss:
    """The kind that suits the network's end, with none of a run's options."""
    if purpose.final is None:
        return MeanSquaredError()
    return type(parts_of(tasks.choose_loss("auto", purpose.task, network))[0])()
