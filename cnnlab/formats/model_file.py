"""The model file: plain safetensors, with JSON in its metadata. Reading one never runs code.

The tensors have the names of `Model.state_dict`. docs/data.md has the limits. The metadata holds:

cnnlab_format   FORMAT_VERSION; migrations.py says what the earlier ones lack
checksum        of everything else, as `checksum` defines it
description     a `Description` as JSON. Only a checkpoint's keeps the data's paths.
training        JSON, only in a checkpoint:
    config          the run's
    steps, history  the updates and the epochs so far
    stopped         whether a callback has ended the run
    unfinished      in mid-epoch, its steps, its seconds and each rank's running totals
    data, inputs    two fingerprints of the data set
    notes           what the run has said about its data
    best            the checksum of the best model's tensors alone, if there is one
    plans           a GPU's tuned plans
    averaged_steps  how many steps the moving average of the weights has seen

A checkpoint also has tensors whose names begin with "training/":

velocity/conv1.weight and the like   the optimizer's averages; state/… for a user's own optimizer
seen/training, seen/validation       the samples' digests, to know copies of them by
loss_scale                           in fp16
latest/…, average/…                  with `train.average`, the weights that training goes on from,
                                     and the average's sums. The model's tensors are the average.
"""

import json
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from stat import S_ISDIR, S_ISREG
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from cnnlab.backends import Precision
from cnnlab.data.holdout import Seen, SplitRule
from cnnlab.data.preprocessing import Preprocessing
from cnnlab.data.sources import DataSource
from cnnlab.formats import migrations
from cnnlab.formats.json_file import MAX_DEPTH, depth_of, levels
from cnnlab.layers.network import Architecture, Network
from cnnlab.layers.parameters import require_fit
from cnnlab.losses import Loss
from cnnlab.support import machine
from cnnlab.support.errors import InputError, OptionError, RunError, under
from cnnlab.support.files import write_atomically
from cnnlab.support.options import Flag, Options, Seed, Text, show
from cnnlab.tasks import TaskName

FORMAT_VERSION = 5
BEST = "best.safetensors"
LAST = "last.safetensors"
TRAINING_PREFIX = "training/"  # no layer's name has a slash
WITHHELD = "(not stored)"  # in place of each of the data's paths
SEEN = [f"seen/{split}" for split in Seen._fields]  # among the training tensors

MAX_HEADER_BYTES = 50_000_000  # the tensors' names and shapes, and all the metadata
MAX_MODEL_VALUES = 100_000  # in the JSON of the layers, where a convolution takes 9
NUMPY_TYPES = {"BOOL", "F16", "F32", "F64", "I8", "I16", "I32", "I64", "U8", "U16", "U32", "U64"}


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
    task: TaskName = "auto"
    task_is_stated: Flag = False  # by the user, so that other targets cannot change it
    imported: Flag = False  # by `cnnlab import`, and not saved since
    split_rule: SplitRule = "content"
    split_seed: Seed | None = None  # if another than `seed` picked the held-out samples

    @property
    def holdout_seed(self) -> int:
        return self.seed if self.split_seed is None else self.split_seed

    def for_sharing(self) -> dict[str, Any]:
        """`plain`, without the data's paths. They may name a person, a patient or a customer."""
        plain = self.plain()
        if self.data is not None:
            plain["data"] = self.data | dict.fromkeys(
                DataSource.parse(self.data).private(), WITHHELD
            )
        return plain


@dataclass
class ModelFile:
    description: Description
    tensors: dict[str, np.ndarray]
    # Only in a checkpoint:
    training: dict[str, Any] | None = None
    training_tensors: dict[str, np.ndarray] | None = None
    seen: Seen | None = None


def find(path: Path) -> Path:
    """The file itself, or a run folder's best model if it has one, else its last."""
    # `stat` says why a path cannot be looked at, where `is_file` would only say no.
    with reading(path), suppress(FileNotFoundError, NotADirectoryError):
        for file in [path / BEST, path / LAST] if S_ISDIR(path.stat().st_mode) else [path]:
            if os.path.lexists(file) and S_ISREG(file.stat().st_mode):
                return file
    raise InputError(f"{path}: no model is there. Give a .safetensors file or a run's folder.")


def write(path: Path, content: ModelFile) -> None:
    extra = content.training_tensors or {}
    if content.training and content.seen:  # digests could show that a photo was trained on
        extra = extra | dict(zip(SEEN, content.seen, strict=True))
    tensors = content.tensors | {TRAINING_PREFIX + name: value for name, value in extra.items()}
    for name, tensor in tensors.items():
        if not np.isfinite(tensor).all():
            raise RunError(f"{name} holds NaN or infinite values, so {path} was not written.")
    saved = content.description
    try:
        description = saved.for_sharing() if content.training is None else saved.plain()
        encoded = _encode(description, content.training, tensors)
    except InputError as error:
        raise RunError(f"{path}: was not written, as it could not be read back: {error}") from error
    write_atomically(path, encoded)


def read(path: Path) -> ModelFile:
    """The file's contents, checked before anything that they merely declare takes memory."""
    with reading(path):
        metadata, tensors = _read_whole(path)
        description = json.loads(metadata["description"])
        training = json.loads(metadata.get("training", "null"))
        _check_json(description, training)
        version = _version(metadata)
        if training is not None:
            training = migrations.training(training, version)
        weights: dict[str, np.ndarray] = {}
        training_tensors: dict[str, np.ndarray] = {}
        for name, tensor in tensors.items():
            own = training_tensors if name.startswith(TRAINING_PREFIX) else weights
            own[name.removeprefix(TRAINING_PREFIX)] = tensor
        description = parse_description(description, version)
        seen = _as_seen([training_tensors.pop(name) for name in SEEN if name in training_tensors])
        content = ModelFile(description, weights, training, training_tensors, seen)
        _check_parts_agree(content)
        return content


def read_seen(path: Path) -> Seen | None:
    """The `seen` of a checkpoint, if there is one. None of its other tensors is read."""
    with suppress(OSError, InputError, safetensors.SafetensorError):  # a model opens without it
        if path.is_file():
            check_size(path)
            with safetensors.safe_open(path, framework="numpy") as file:
                names = [TRAINING_PREFIX + name for name in SEEN]
                if all(file.get_slice(name).get_dtype() == "U64" for name in names):
                    return _as_seen([file.get_tensor(name) for name in names])
    return None


def _as_seen(digests: list[np.ndarray]) -> Seen | None:
    return Seen(*digests) if digests else None


def parse_description(plain: dict[str, Any], version: int) -> Description:
    """One that was stored in that format, in a file or a pickle."""
    description = Description.parse(migrations.description(plain, version))
    migrations.complete(description, version)
    return description


@contextmanager
def reading(path: str | Path) -> Iterator[None]:
    """Names the file in whatever its contents make go wrong."""
    wrong_values = (ValueError, TypeError, LookupError, OverflowError)
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror or error}.") from error
    except MemoryError as error:
        raise InputError(f"{path}: does not fit in the memory that is free.") from error
    except RecursionError as error:  # json gives up before the levels can be counted
        raise InputError(f"{path}: its metadata nests deeper than {MAX_DEPTH} levels.") from error
    except (safetensors.SafetensorError, *wrong_values) as error:
        raise InputError(f"{path}: is cut short, damaged or not a model file ({error}).") from error


def checksum(metadata: dict[str, str], tensors: dict[str, np.ndarray]) -> str:
    """The CRC-32, as 8 hex digits, of the other metadata and then the tensors, each by name.

    A metadata entry counts as "KEY\\nVALUE\\n" in UTF-8. A tensor counts as a line such as
    "conv1.bias float32 [4]\\n", then its little-endian bytes.
    """
    crc = 0
    for key in sorted(metadata.keys() - {"checksum"}):
        crc = zlib.crc32(f"{key}\n{metadata[key]}\n".encode(), crc)
    for name, tensor in sorted(tensors.items()):
        crc = zlib.crc32(f"{name} {tensor.dtype.name} {list(tensor.shape)}\n".encode(), crc)
        crc = zlib.crc32(np.ascontiguousarray(tensor, tensor.dtype.newbyteorder("<")).data, crc)
    return f"{crc:08x}"


def check_size(path: Path) -> None:
    """Refuses a safetensors file, ours or another's, that is too large to read."""
    with path.open("rb") as file:
        _check_header_size(file.read(9))
    size = path.stat().st_size
    memory = machine.memory_limit()
    if memory is not None and size > memory:
        raise InputError(f"it takes {size:,} bytes, and there are {memory:,} bytes of memory.")


def _encode(description: Any, training: Any, tensors: dict[str, np.ndarray]) -> bytes:
    _check_json(description, training)
    metadata = {"cnnlab_format": str(FORMAT_VERSION), "description": json.dumps(description)}
    if training is not None:
        metadata["training"] = json.dumps(training)
    # safetensors stores an array's memory as it lies, whatever its strides.
    tensors = {name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}
    encoded = safetensors.numpy.save(tensors, metadata | {"checksum": checksum(metadata, tensors)})
    _check_header_size(encoded[:9])
    return encoded


def _read_whole(path: Path) -> tuple[dict[str, str], dict[str, np.ndarray]]:
    """The metadata and the tensors, if they are of a known format and are as they were written."""
    check_size(path)
    with safetensors.safe_open(path, framework="numpy") as file:
        metadata = file.metadata() or {}
        names = file.keys()
        version = _version(metadata)
        for name in names:
            dtype = file.get_slice(name).get_dtype()
            if dtype not in NUMPY_TYPES:
                raise InputError(f"it is damaged: {name} holds {dtype} values.")
        tensors = {name: file.get_tensor(name) for name in names}
    is_checked = not migrations.lacks_checksum(metadata, version)
    if is_checked and metadata.get("checksum") != checksum(metadata, tensors):
        raise InputError("it is damaged: it does not match its checksum. Use another copy.")
    return metadata, tensors


def _version(metadata: dict[str, str]) -> int:
    if "cnnlab_format" not in metadata:
        raise InputError(
            "this safetensors file was not written by cnnlab. If it is from the Hugging Face Hub, "
            "put its config.json beside it and name their folder. Otherwise use cnnlab import."
        )
    version = int(metadata["cnnlab_format"])
    if version > FORMAT_VERSION:
        raise InputError(
            f"it has format {version}, and this cnnlab reads up to {FORMAT_VERSION}. "
            "Upgrade cnnlab."
        )
    return version


def _check_header_size(start: bytes) -> None:
    """A safetensors file starts with 8 bytes that give its header's length, then that JSON."""
    if start[8:] == b"{" and int.from_bytes(start[:8], "little") > MAX_HEADER_BYTES:
        raise InputError(f"its header is damaged, or takes more than {MAX_HEADER_BYTES:,} bytes.")


def _check_json(description: Any, training: Any) -> None:
    if depth_of([description, training]) > MAX_DEPTH:
        raise InputError(f"its metadata nests deeper than {MAX_DEPTH} levels.")
    if not isinstance(description, dict) or not isinstance(training, dict | None):
        raise InputError("it is damaged: its metadata is not a set of 'key: value' entries.")
    if sum(map(len, levels([description.get("model")]))) > MAX_MODEL_VALUES:
        raise InputError(f"its layers take more than {MAX_MODEL_VALUES:,} values to describe.")


def _check_parts_agree(content: ModelFile) -> None:
    description = content.description
    with under("model"):
        network = Network(description.model)  # shapes only
    # So a model never takes much more memory than its file does.
    require_fit(content.tensors, {one.name: one.shape for one in network.parameters})
    with under("classes"):
        network.check_names(description.classes)
    normalization = description.preprocessing.normalization
    if normalization:
        with under("preprocessing", "normalization"):
            normalization.check_channels(network.input_shape[-1])
    if description.preprocessing.targets:
        with under("preprocessing", "targets"):
            description.preprocessing.targets.check_channels(network.output_shape[-1])
    if description.data is not None:
        with under("data"):
            if not isinstance(description.data, dict):  # a config's short form will not do
                raise OptionError(f"{show(description.data)} is not a set of options.")
            DataSource.parse(description.data)
