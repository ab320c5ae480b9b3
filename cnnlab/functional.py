"""Correlation and convolution of two 2-D arrays, written as they are defined.

They are for checking a hand calculation. Layers use the backends' faster ops.
"""

from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from cnnlab.backends.geometry import Geometry
from cnnlab.support.errors import InputError
from cnnlab.support.options import checked

__all__ = ["convolve2d", "correlate2d"]

Mode = Literal["full", "same", "valid"]


def correlate2d(x: ArrayLike, w: ArrayLike, mode: Mode = "full") -> np.ndarray:
    """y[p, q] = Σ x[p + r, q + s] · w[r, s], with zeros around x. A conv layer computes this.

    full    every position where w touches x: (Rx + Rw − 1) × (Cx + Cw − 1) values
    same    the middle of that, as large as x; an odd extra row or column of zeros goes at the end
    valid   only the positions where w lies within x

    Example: correlate2d([[1, 2], [3, 4]], [[1, -1]], "valid")  # [[-1], [-1]]
    """
    x = _as_matrix(x, "x")
    w = _as_matrix(w, "w")
    geometry = Geometry.of(x.shape, w.shape, (1, 1), checked("mode", Mode, mode))
    height, width = geometry.output
    top, left = geometry.padding
    if min(height, width) < 1:
        raise InputError(f"in valid mode w {w.shape} must fit within x {x.shape}.")
    padded = np.pad(x, ((top, w.shape[0]), (left, w.shape[1])))
    y = np.zeros((height, width), np.result_type(x, w))
    for (r, s), weight in np.ndenumerate(w):
        y += weight * padded[r : r + height, s : s + width]
    return y


def convolve2d(x: ArrayLike, w: ArrayLike, mode: Mode = "full") -> np.ndarray:
    """y[p, q] = Σ x[p − r, q − s] · w[r, s]: correlation with w turned by half a circle.

    Example: convolve2d([[1, 2], [3, 4]], [[1, -1]], "valid")  # [[1], [1]]
    """
    mode = checked("mode", Mode, mode)
    full = correlate2d(x, _as_matrix(w, "w")[::-1, ::-1], "full" if mode == "same" else mode)
    if mode != "same":
        return full
    # With an even filter there are two middles. This is SciPy's, as is correlate2d's.
    height, width = np.shape(x)
    rows, columns = np.shape(w)
    return full[(rows - 1) // 2 :, (columns - 1) // 2 :][:height, :width]


def _as_matrix(values: ArrayLike, name: str) -> np.ndarray:
    try:
        matrix = np.asarray(values)
    except ValueError as error:
        raise InputError(f"the rows of {name} differ in length.") from error
    if matrix.ndim != 2 or matrix.size == 0 or matrix.dtype.kind not in "biuf":
        raise InputError(
            f"{name} must be a 2-D array of numbers, not {matrix.dtype} {matrix.shape}."
        )
    # Sums of uint8 pixels would wrap around at 256.
    return matrix if matrix.dtype.kind == "f" else matrix.astype(np.int64)
