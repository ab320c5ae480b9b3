"""Weights from the Hugging Face Hub, and what their config.json says about them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cnnlab.data.images.reading import Fitting
from cnnlab.data.preprocessing import Normalization
from cnnlab.formats.json_file import read_json
from cnnlab.support.errors import Error, InputError, RunError, require
from cnnlab.support.options import Count, Text, checked

PREFIX = "hf:"
WEIGHTS = "model.safetensors"
CONFIG = "config.json"
IMAGENET_NAMES = "hf:microsoft/resnet-50"  # timm's models have none, and this one's are in order
FITS: dict[str, Any] = {"center": "crop", "squash": "stretch", "border": "pad"}

# By way of the cache, since the weights' file alone would not say how to normalise the inputs.
HOW_TO_CARRY = """\
Or run this in Python on a computer that can reach the hub:
    from huggingface_hub import snapshot_download
    snapshot_download({repository!r}, allow_patterns={files!r}, cache_dir="hub-cache")
Copy the folder hub-cache to this computer, and set two environment variables:
HF_HUB_CACHE to that folder, and CNNLAB_OFFLINE to 1.
A folder that holds just those two files also serves, in place of hf:{repository}."""


@dataclass(frozen=True)
class Card:
    """What the config.json of one of timm's models says about it."""

    architecture: str
    outputs: int
    input: list[int]
    fitting: Fitting
    knows_imagenet: bool


def is_source(source: str) -> bool:
    """Whether it is hf:OWNER/NAME, or a folder with a copy of such a model's two files."""
    return source.startswith(PREFIX) or all(
        os.path.lexists(Path(source, name)) for name in (WEIGHTS, CONFIG)
    )


def fetch(source: str) -> tuple[Path, Path | None]:
    """The weights of hf:OWNER/NAME, and its config if it has one, in the hub's own cache."""
    if not source.startswith(PREFIX):
        return Path(source, WEIGHTS), Path(source, CONFIG)
    weights = _download(source, WEIGHTS)
    if weights is None and _offline():
        raise InputError(
            f"{source} is not in the hub's cache, and {_offline()[0]} forbids a download.\n"
            f"Unset {' and '.join(_offline())}. {_how_to_carry(source)}"
        )
    if weights is None:
        raise InputError(f"{source} has no {WEIGHTS}, the only form of weights that cnnlab reads.")
    return weights, _download(source, CONFIG)


def fetch_config(source: str) -> Path | None:
    """None if it has none or, offline, if the cache has none."""
    return _download(source, CONFIG) if source.startswith(PREFIX) else Path(source, CONFIG)


def architecture(config: Path) -> str | None:
    with _reading(config) as settings:
        return checked("architecture", Text | None, settings.get("architecture"))


def card(config: Path) -> Card | None:
    """None if it names no architecture, as only timm's do."""
    with _reading(config) as settings:
        if "architecture" not in settings:
            return None
        if settings.get("model_args") or settings.get("global_pool", "avg") != "avg":
            raise InputError("its model_args or global_pool change the architecture.")
        section = settings.get("pretrained_cfg", settings)
        channels, *size = checked("input_size", list[Count], section.get("input_size"))
        fit = FITS[section.get("crop_mode", "center")]
        method = section.get("interpolation")
        fitting = Fitting(fit, None, method or "bicubic", min(section.get("crop_pct", 1), 1))
        outputs = checked("num_classes", Count, settings.get("num_classes"))
        imagenet = outputs == 1000 and "in1k" in section.get("tag", "in1k")
        name = checked("architecture", Text, settings["architecture"])
        return Card(name, outputs, [*size, channels], fitting, imagenet)


def imagenet_classes() -> list[str] | None:
    """None if the list cannot be had. A name that occurs twice gets its number the second time."""
    try:
        config = fetch_config(IMAGENET_NAMES)
    except Error:
        return None
    names = config and classes(config, 1000)
    if not names:
        return None
    return [f"{name} {k}" if name in names[:k] else name for k, name in enumerate(names)]


def normalization(config: Path, channels: int) -> Normalization | None:
    with _reading(config) as settings:
        section = settings.get("pretrained_cfg", settings)  # older timm has no such section
        if "mean" not in section and "std" not in section:
            return None
        found = Normalization(section.get("mean"), section.get("std"))
        found.check_channels(channels)
        return found


def classes(config: Path, outputs: int) -> list[str] | None:
    with _reading(config) as settings:
        names = settings.get("label_names") or settings.get("id2label")
        if not names:
            return None
        if len(names) != outputs:
            raise InputError(f"it names {len(names)} classes, but there are {outputs} outputs.")
        if isinstance(names, dict):
            names = [names.get(str(label)) for label in range(outputs)]
        return checked("class names", list[Text], names)


@contextmanager
def _reading(config: Path) -> Iterator[Any]:
    """Gives the file's settings, and names the file in whatever they make go wrong."""
    try:
        yield read_json(config)
    except (InputError, OSError, ValueError, TypeError, AttributeError, KeyError) as error:
        raise InputError(f"{config}: cannot be used: {error}") from error


def _download(source: str, name: str) -> Path | None:
    """None if the model has no such file or, offline, if the cache has none."""
    hub = require("huggingface_hub", "hub")
    errors = require("huggingface_hub.errors", "hub")
    try:
        repository = source.removeprefix(PREFIX)
        return Path(hub.hf_hub_download(repository, name, local_files_only=bool(_offline())))
    except errors.HFValidationError as error:
        raise InputError(f"{source} is not of the form hf:OWNER/NAME.") from error
    except errors.RepositoryNotFoundError as error:
        raise InputError(
            f"{source} is not on the hub, or is private or gated.\n"
            "Check the name, or set HF_TOKEN to a token that may read it."
        ) from error
    except errors.LocalEntryNotFoundError as error:
        if _offline():
            return None
        raise RunError(
            f"{source}: the hub cannot be reached, and {name} is not in its cache.\n"
            f"Check the connection. {_how_to_carry(source)}"
        ) from error
    except errors.EntryNotFoundError:
        return None
    except Exception as error:  # the hub passes on whatever its HTTP library raises
        raise RunError(f"{source}: the download of {name} failed: {error}") from error


def _how_to_carry(source: str) -> str:
    return HOW_TO_CARRY.format(repository=source.removeprefix(PREFIX), files=[WEIGHTS, CONFIG])


def _offline() -> list[str]:
    """The environment variables that forbid a download: ours, and those that the hub heeds."""
    ours = os.environ.get("CNNLAB_OFFLINE", "") not in ("", "0")
    theirs = "HF_HUB_OFFLINE" if os.environ.get("HF_HUB_OFFLINE") else "TRANSFORMERS_OFFLINE"
    is_set = os.environ.get(theirs, "").upper() in ("1", "ON", "YES", "TRUE")
    return [name for name, forbids in [("CNNLAB_OFFLINE", ours), (theirs, is_set)] if forbids]
