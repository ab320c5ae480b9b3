"""Weights from the Hugging Face Hub, and what their config.json says about them."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from cnnlab.data.normalization import Normalization
from cnnlab.support.errors import InputError, RunError
from cnnlab.support.extras import require
from cnnlab.support.options import Text, checked

PREFIX = "hf:"
WEIGHTS, CONFIG = "model.safetensors", "config.json"

# By way of the cache, since the weights' file alone would not say how to normalise the inputs.
HOW_TO_CARRY = """\
Or run this in Python on a computer that can reach the hub:
    from huggingface_hub import snapshot_download
    snapshot_download({repository!r}, allow_patterns={files!r}, cache_dir="hub-cache")
Copy the folder hub-cache to this computer, and set two environment variables:
HF_HUB_CACHE to that folder, and CNNLAB_OFFLINE to 1."""


def fetch(source: str) -> tuple[Path, Path | None]:
    """The weights of hf:OWNER/NAME, and its config if it has one, in the hub's own cache."""
    weights = _download(source, WEIGHTS)
    if weights is None and _offline():
        raise InputError(
            f"{source} is not in the hub's cache, and CNNLAB_OFFLINE forbids a download.\n"
            f"Unset that. {_how_to_carry(source)}"
        )
    if weights is None:
        raise InputError(f"{source} has no {WEIGHTS}, the only form of weights that cnnlab reads.")
    return weights, _download(source, CONFIG)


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
        yield json.loads(config.read_bytes())
    except (InputError, OSError, ValueError, TypeError, AttributeError) as error:
        raise InputError(f"{config}: cannot be used: {error}") from error


def _download(source: str, name: str) -> Path | None:
    """None if the model has no such file or, offline, if the cache has none."""
    hub, errors = require("huggingface_hub", "hub"), require("huggingface_hub.errors", "hub")
    try:
        repository = source.removeprefix(PREFIX)
        return Path(hub.hf_hub_download(repository, name, local_files_only=_offline()))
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


def _offline() -> bool:
    return os.environ.get("CNNLAB_OFFLINE", "") not in ("", "0")
