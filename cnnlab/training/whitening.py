"""`init: whitening`: a first convolution whose outputs are uncorrelated and of equal size.

Neighbouring pixels are nearly equal, so a patch varies a lot in a few directions and little in the
rest. Gradient descent is quicker where all directions are alike. With the patches' covariance
C = mean(p pᵀ) = Σ λᵢ vᵢ vᵢᵀ, the filters vᵢ / √λᵢ make it so.
"""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from cnnlab.layers import Conv
from cnnlab.model.core import ModelCore

IMAGES = 5000
PATCH_VALUES = 1 << 26  # large images or kernels make do with fewer images
CHUNK_VALUES = 1 << 14  # of the images at a time, so that their patches stay in the cache
FLOOR = 5e-4  # added to each λ, so that a direction with only noise is not blown up


def whiten(core: ModelCore, x: np.ndarray) -> None:
    """Fits the first layer to the training images, if it asks for that and still has stand-ins."""
    first = core.network.layers[0]
    ops = core.ops
    if not (isinstance(first, Conv) and first.init == "whitening"):
        return
    if not np.array_equal(ops.download(first.w.value), first.w.initial_value(core.seed)):
        return  # it has been fitted, trained or loaded
    count = min(IMAGES, len(x), PATCH_VALUES // (first.macs() // first.filters) + 1)
    rows = np.arange(count) * len(x) // count
    scale, offset = (
        values[:, None, None, None] for values in core.preprocessing.scale_and_offset(x)
    )
    covariance: Any = 0
    for some in np.array_split(rows, min(count * x[0].size // CHUNK_VALUES + 1, count)):
        planes = np.ascontiguousarray(x[some].transpose(3, 0, 1, 2)) * scale + offset
        p = _patches(planes, first.geometry.kernel)
        covariance += p @ p.T * (len(some) / count / p.shape[1])
    ops.write(first.w.value, _filters(covariance, first.filters).reshape(first.w.shape))


def _patches(planes: np.ndarray, kernel: tuple[int, int]) -> np.ndarray:
    """From images (C, N, H, W), a column (r, s, c) for each window that lies wholly inside one."""
    windows = sliding_window_view(planes, kernel, axis=(2, 3)).transpose(4, 5, 0, 1, 2, 3)
    return windows.reshape(kernel[0] * kernel[1] * len(planes), -1)


def _filters(covariance: np.ndarray, count: int) -> np.ndarray:
    """Strongest direction first; then their negatives, whose halves an activation would drop."""
    values, vectors = np.linalg.eigh(covariance)
    filters = (vectors / np.sqrt(values.clip(0) + FLOOR)).T[::-1]
    return np.concatenate([filters, -filters])[:count]
