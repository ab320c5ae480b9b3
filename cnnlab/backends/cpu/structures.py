"""The kernels' structures and signatures as ctypes sees them, and the check of every array.

A kernel trusts its pointers, and would write over other memory if an array were not what it
expects. So no pointer comes from anywhere but `address`.
"""

import ctypes
from ctypes import c_float, c_int64, c_void_p

import numpy as np

from cnnlab.backends.types import Shape

FLOAT = np.dtype(np.float32)


def address(
    array: np.ndarray | None, shape: Shape, dtype: np.dtype = FLOAT, output: bool = False
) -> int | None:
    """Where the array starts, once it is known to be just as described. None stands for null."""
    if array is None:
        return None
    flags = array.flags
    if array.shape != shape or array.dtype != dtype or not (flags.c_contiguous and flags.aligned):
        raise ValueError(
            f"a kernel needs a contiguous {dtype} array of shape {shape}, but got {array.dtype} "
            f"of shape {array.shape} with strides {array.strides}"
        )
    if flags.writeable and array.size:  # the same as below, in a third of the time
        return ctypes.addressof(ctypes.c_char.from_buffer(array))  # type: ignore[arg-type]
    if output and array.size:
        raise ValueError("a kernel cannot write to a read-only array")
    return array.ctypes.data


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Call(ctypes.Structure):
    """threads.h, with the fields of its two Rooms written out"""

    _fields_ = _fields(
        c_int64, "pool threads common common_size common_taken own own_size own_taken"
    )


class Formula(ctypes.Structure):
    """pointwise.h"""

    _fields_ = (
        *_fields(c_void_p, "mean scale shift gain other"),
        ("function", c_int64),
        ("slope", c_float),
    )


class Reader(ctypes.Structure):
    """pointwise.h"""

    _fields_ = (("values", c_void_p), ("formula", Formula), ("winners", c_void_p))


class Writer(ctypes.Structure):
    """pointwise.h"""

    _fields_ = (
        ("formula", Formula),
        ("kept", c_void_p),
        ("forward", Formula),
        *_fields(c_int64, "kept_is_output pools"),
        *_fields(c_void_p, "winners values sums z mean"),
    )


class Slide(ctypes.Structure):
    """bands.h"""

    _fields_ = _fields(c_int64, "input kernel stride padding output dilation")


class Plan(ctypes.Structure):
    """bands.h"""

    _fields_ = (
        *_fields(Slide, "down across"),
        *_fields(c_int64, "images channels filters groups"),
        *_fields(c_int64, "band_images band_rows together is_padded"),
    )


class Gradients(ctypes.Structure):
    """bands.h"""

    _fields_ = (*_fields(Reader, "dy x"), ("dx", Writer), ("dy_sums", c_void_p))


class Stencil(ctypes.Structure):
    """maps.cpp"""

    _fields_ = (*_fields(c_int64, "input output width"), *_fields(c_void_p, "first counts weights"))


class Segment(ctypes.Structure):
    """update.cpp"""

    _fields_ = (*_fields(c_int64, "start stop"), *_fields(c_float, "lr_factor weight_decay"))


class Update(ctypes.Structure):
    """update.cpp"""

    _fields_ = (
        *_fields(c_void_p, "weights gradients"),
        ("segments", ctypes.POINTER(Segment)),
        *_fields(c_int64, "count size"),
        ("lr", c_float),
    )


class Places(ctypes.Structure):
    """batch.cpp"""

    _fields_ = _fields(c_void_p, "source is_outside is_cut")


class Batch(ctypes.Structure):
    """batch.cpp"""

    _fields_ = (
        *_fields(c_int64, "samples height width channels"),
        *_fields(c_void_p, "rows scale offset"),
        *_fields(Places, "down across"),
        ("values", c_void_p),
    )


TYPES = {
    "int": c_int64,
    "float": c_float,
    "array": c_void_p,
    **{
        kind.__name__: ctypes.POINTER(kind)
        for kind in (Call, Reader, Writer, Plan, Gradients, Stencil, Update, Batch)
    },
}

CONVOLUTION = {
    "filters_size": "Plan",
    "filters": "Call Plan array array",
    "forward": "Call Plan Reader array array Writer",
    "backward": "Call Plan Gradients array array",
}

SIGNATURES = {
    "serve": "array int",
    "pool_bytes": "",
    "vector_lanes": "",
    **{
        f"{algorithm}_{part}": signature
        for algorithm in ("direct", "winograd", "depthwise")
        for part, signature in CONVOLUTION.items()
    },
    "matmul": "Call int int int array int array int array",
    "max_pool_forward": "Call Plan Reader array Writer",
    "max_pool_backward": "Call Plan Gradients array",
    "pointwise": "Call int int array Writer",
    "pointwise_by_image": "Call int int int array Writer",
    "resample": "Call int int Stencil Stencil array array",
    "batch_statistics": "Call int int array array float array array array float",
    "batch_norm_gradients": "Call int int array array array array array array",
    "layer_norm": "Call int int array array array float array array",
    "layer_norm_backward": "Call int int array array array array array array",
    "copy_parts": "Call int int array int array array int",
    "dropout": "Call int int array int int int int int float array",
    "sgd": "Call Update array float int",
    "adam": "Call Update array array float float float float float float float int",
    "rmsprop": "Call Update array array float float float float",
    "blend": "Call int array float array float",
    "sum_of_squares": "Call int array array",
    "label_cross_entropy": "Call int int array array array float float float array array",
    "softmax_dice": "Call int int int array array array float array array",
    "pixel_cross_entropy": "Call int int array array array float float float array array",
    "gather_bytes": "Call Batch array",
    "gather_floats": "Call Batch array",
}
"""The arguments of each exported function. Those without a Call, but for `serve`, give an int."""


def declare(functions: ctypes.CDLL) -> None:
    """From now on ctypes refuses a call with the wrong number or types of arguments."""
    for name, signature in SIGNATURES.items():
        function = getattr(functions, name)
        function.argtypes = [TYPES[word] for word in signature.split()]
        function.restype = None if name == "serve" or "Call" in signature else c_int64
