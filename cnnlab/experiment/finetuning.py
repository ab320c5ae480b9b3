"""Starting a run from a model that was trained on something else."""

from pathlib import Path

from cnnlab.config import Config
from cnnlab.config.model_section import head_of
from cnnlab.data.normalization import Normalization
from cnnlab.interop import hub, pytorch
from cnnlab.layers.base import Layer
from cnnlab.losses import BinaryCrossEntropy
from cnnlab.model import Model, model_file
from cnnlab.support.errors import InputError, OptionError


def fit_head(config: Config, classes: int) -> None:
    """Gives the config's last dense layer an output for each class."""
    head = head_of(config.model.layers)
    assert head is not None  # ModelSection.check has seen to that
    if not (isinstance(config.loss, BinaryCrossEntropy) and (head.units, classes) == (1, 2)):
        head.units = classes
        config.check()


def start_from(source: str, model: Model, new_head: bool) -> Normalization | None:
    """Loads the weights, and returns the normalisation that they were trained with, if known."""
    head = head_of(model._network.layers) if new_head else None
    try:
        if not source.startswith(hub.PREFIX):
            return _load_own(Path(source), model, head)
        pretrained = pytorch.read(source, model._network, without=head)
        model.load_state_dict(model.state_dict() | pretrained.tensors)
        return pretrained.normalization and _rescaled(pretrained.normalization, "0-1", model)
    except InputError as error:
        raise OptionError(str(error), "model", "weights") from error


def _load_own(path: Path, model: Model, head: Layer | None) -> Normalization:
    content = model_file.read(model_file.find(path))
    tensors, prefix = content.tensors, head and f"{head.name}."
    if prefix:
        fresh = {name: t for name, t in model.state_dict().items() if name.startswith(prefix)}
        tensors = {name: t for name, t in tensors.items() if not name.startswith(prefix)} | fresh
    try:
        model.load_state_dict(tensors)
    except InputError as error:
        hint = "" if head else " For other classes, set model.new_head to true."
        raise InputError(f"{path}: {error}{hint}") from error
    theirs, was = content.description.classes, content.description.preprocessing
    if not head and theirs != model.classes and sorted(theirs or []) == sorted(model.classes or []):
        raise InputError(
            f"{path}: has the same classes in another order. Set data.classes to {theirs}."
        )
    return _rescaled(was.normalization or Normalization([0], [1]), was.pixels, model)


def _rescaled(normalization: Normalization, pixels: str | None, model: Model) -> Normalization:
    """A normalisation for those pixels, made to suit the range of the model's own."""
    ranges = pixels, model._preprocessing.pixels
    factor = 255 if ranges == ("0-1", "0-255") else 1 / 255 if ranges == ("0-255", "0-1") else 1
    mean, std = normalization.mean, normalization.std
    return Normalization([factor * value for value in mean], [factor * value for value in std])
