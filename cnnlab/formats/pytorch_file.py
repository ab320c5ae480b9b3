"""A PyTorch state_dict, read from a safetensors file without PyTorch."""

from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from cnnlab.formats import model_file
from cnnlab.support.errors import InputError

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


def read(path: Path) -> dict[str, np.ndarray]:
    """Every tensor that takes part in the network's sums, by its PyTorch name."""
    tensors = {
        name: _as_floats(name, entry)
        for name, entry in _entries(path)
        if not name.endswith(".num_batches_tracked")  # batch norm's count of training steps
    }
    if not tensors:
        raise InputError("it holds no weights.")
    while wrapper := next((w for w in WRAPPERS if all(n.startswith(w) for n in tensors)), None):
        tensors = {name.removeprefix(wrapper): tensor for name, tensor in tensors.items()}
    return tensors


def _entries(path: Path) -> list[tuple[str, Any]]:
    """Each tensor as raw bytes, since NumPy has no bfloat16 to read them as."""
    try:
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
    except MemoryError as error:
        raise InputError("does not fit in the memory that is free.") from error
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror or error}.") from error
    except safetensors.SafetensorError as error:
        raise InputError(f"is cut short, damaged or not a safetensors file ({error}).") from error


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
