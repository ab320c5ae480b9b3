"""Reading a pickle of byte arrays without letting it run any code."""

import io
import pickle
from typing import Any

import numpy as np


def load(content: bytes) -> Any:
    """The pickled value. Text comes as bytes, and each array as a description for `byte_array`."""
    return _ArrayUnpickler(io.BytesIO(content), encoding="bytes").load()


def byte_array(description: Any) -> np.ndarray:
    _version, shape, dtype, by_column, values = description.state
    if dtype.arguments[0] not in (b"u1", "u1"):
        raise ValueError("its values are not bytes")
    return np.frombuffer(values, np.uint8).reshape(shape, order="F" if by_column else "C")


class _ArrayUnpickler(pickle.Unpickler):
    """A pickle may call any function that it names. Here it can only describe arrays."""

    def find_class(self, module: str, name: str) -> type:
        if module.startswith("numpy") and name in ("_reconstruct", "ndarray", "dtype"):
            return _Description
        raise pickle.UnpicklingError(f"it calls {module}.{name}, and only arrays are allowed")


class _Description:
    """Notes what a pickle says about an array or a dtype. NumPy itself would believe all of it."""

    def __init__(self, *arguments: object) -> None:
        self.arguments = arguments

    def __setstate__(self, state: object) -> None:
        self.state = state
