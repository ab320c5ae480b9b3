"""`init: whitening`: a first convolution whose outputs are uncorrelated and of equal size.

Neighbouring pixels are nearly equal, so a patch varies a lot in a few directions and little in the
rest. Gradient descent is quicker where all directions are alike. With the patches' covariance
C = mean(p pᵀ) = Σ λᵢ vᵢ vᵢᵀ, the filters vᵢ / √λᵢ make it so.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from cnnlab.layers import Conv
from cnnlab.model.core import ModelCore

IMAGES = 5000
PATCH_VALUES = 1 << 26  # large images or kernels make do with fewer images
FLOOR = 5e-4  # added to each λ, so that a direction with only noise is not blown up


def whiten(core: ModelCore, x: np.ndarray) -> None:
    """Fits the first layer to the training images, if it asks for that and still has stand-ins."""
    first, ops = core.network.layers[0], core.ops
    if not (isinstance(first, Conv) and first.init == "whitening"):
        return
    if not np.array_equal(ops.download(first.w.value), first.w.initial_value(core.seed)):
        return  # it has been fitted, trained or loaded
    count = min(IMAGES, len(x), PATCH_VALUES // (first.macs() // first.filters) + 1)
    images = (x[row] for row in np.arange(count) * len(x) // count)
    scale, offset = core.preprocessing.scale_and_offset(x)
    patches = (_patches(image * scale + offset, first.geometry.kernel) for image in images)
    covariance = sum(p.T @ p / len(p) for p in patches) / count
    ops.write(first.w.value, _filters(np.asarray(covariance), first.filters).reshape(first.w.shape))


def _patches(image: np.ndarray, kernel: tuple[int, int]) -> np.ndarray:
    """(places, height · width · channels): every window that lies wholly inside the image."""
    windows = sliding_window_view(image, (*kernel, image.shape[-1]))
    return windows.reshape(-1, windows[0, 0].size)


def _filters(covariance: np.ndarray, count: int) -> np.ndarray:
    """Strongest direction first; then their negatives, whose halves an activation would drop."""
    values, vectors = np.linalg.eigh(covariance)
    filters = (vectors / np.sqrt(values.clip(0) + FLOOR)).T[::-1]
    return np.concatenate([filters, -filters])[:count]
