"""The model file: plain safetensors, with a JSON description in its metadata.

docs/runs.md gives the format. Reading one never runs code.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from cnnlab.backends import Precision
from cnnlab.errors import InputError, RunError
from cnnlab.files import write_atomically
from cnnlab.losses import Loss
from cnnlab.network import Architecture
from cnnlab.options import Options, Seed, Text
from cnnlab.preprocessing import Preprocessing

FORMAT_VERSION = 1
BEST, LAST = "best.safetensors", "last.safetensors"
TRAINING_PREFIX = "training/"  # no layer's name has a slash


@dataclass
class Description(Options):
    """All that a model needs besides its tensors."""

    model: Architecture
    loss: Loss
    precision: Precision
    seed: Seed
    classes: list[Text] | None
    preprocessing: Preprocessing
    data: Any  # the `data` section of the config that trained it, if one did


@dataclass
class ModelFile:
    description: Description
    tensors: dict[str, np.ndarray]
    # Only in a checkpoint:
    training: dict[str, Any] | None = None
    training_tensors: dict[str, np.ndarray] | None = None


def find(path: Path) -> Path:
    """The file itself, or a run folder's best model if it has one, else its last."""
    with reading(path):
        for file in [path / BEST, path / LAST] if path.is_dir() else [path]:
            if file.is_file():
                return file
    raise InputError(f"{path}: no model is there. Give a .safetensors file or a run's folder.")


def write(path: Path, content: ModelFile) -> None:
    extra = content.training_tensors or {}
    tensors = content.tensors | {TRAINING_PREFIX + name: value for name, value in extra.items()}
    for name, tensor in tensors.items():
        if not np.isfinite(tensor).all():
            raise RunError(f"{name} holds NaN or infinite values, so {path} was not written.")
    metadata = {
        "cnnlab_format": str(FORMAT_VERSION),
        "description": json.dumps(content.description.plain()),
    }
    if content.training is not None:
        metadata["training"] = json.dumps(content.training)
    write_atomically(path, safetensors.numpy.save(tensors, metadata))


def read(path: Path) -> ModelFile:
    with reading(path), safetensors.safe_open(path, framework="numpy") as file:
        metadata = file.metadata() or {}
        if "cnnlab_format" not in metadata:
            raise InputError("this safetensors file was not written by cnnlab.")
        if (version := int(metadata["cnnlab_format"])) > FORMAT_VERSION:
            raise InputError(
                f"it has format {version}, and this cnnlab reads up to {FORMAT_VERSION}. "
                "Upgrade cnnlab."
            )
        content = ModelFile(Description.parse(json.loads(metadata["description"])), {})
        content.training, content.training_tensors = (
            json.loads(metadata.get("training", "null")),
            {},
        )
        for name in file.keys():  # noqa: SIM118 (it is not a dict)
            own = content.training_tensors if name.startswith(TRAINING_PREFIX) else content.tensors
            own[name.removeprefix(TRAINING_PREFIX)] = file.get_tensor(name)
        return content


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Names the file in whatever its contents make go wrong."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error}") from error
    except (safetensors.SafetensorError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(f"{path}: is cut short, damaged or not a model file ({error}).") from error
