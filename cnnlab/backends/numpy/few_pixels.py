"""im2col for one small map with many weights, as in the last layers when one image is predicted.

With so few rows, BLAS would spend most of its time rearranging the weights, again for every image.
Here they are put in panels once (panels.py). The long sum over a window is cut into slabs, so that
each product is small and each weight is read just once.
"""

import math

import numpy as np

from cnnlab.backends.geometry import Geometry
from cnnlab.backends.numpy import panels, scratch
from cnnlab.backends.numpy.channels import column_sums, largest_divisor
from cnnlab.backends.numpy.im2col import SMALL_MATRIX, SMALL_PRODUCT, window_matrix
from cnnlab.backends.numpy.threads import each_share

LEAST_DEPTH = 64  # of a slab; with less, adding up the slabs takes what is saved
MOST_DEPTH = 1024


def wins(w: np.ndarray, geometry: Geometry) -> bool:
    depth = _slab_depth(w, geometry)
    return w.size >= SMALL_MATRIX and depth >= LEAST_DEPTH and panels.fit(depth, len(w))


def _slab_depth(w: np.ndarray, geometry: Geometry) -> int:
    fitting = SMALL_PRODUCT // (math.prod(geometry.output) * panels.PANEL)
    return largest_divisor(w[0].size, min(fitting, MOST_DEPTH))


class FewPixels:
    """Only the forward half of a Convolution (conv.py), for one image."""

    def __init__(self, w: np.ndarray, geometry: Geometry) -> None:
        slabs = w.reshape(len(w), -1, _slab_depth(w, geometry))
        self.panels, self.geometry = panels.of(slabs.transpose(1, 2, 0)).copy(), geometry

    def forward(self, x: np.ndarray, y: np.ndarray) -> None:
        count, slabs, depth, width = self.panels.shape
        windows = window_matrix(x, self.geometry, self.panels.size).reshape(-1, slabs, depth)
        by_panel = y.reshape(-1, count, width).swapaxes(0, 1)

        def work(some: slice) -> None:
            terms = scratch.empty((some.stop - some.start, slabs, len(windows), width), x.dtype)
            np.matmul(windows.swapaxes(0, 1), self.panels[some], out=terms)
            sums = column_sums(terms.reshape(len(terms), slabs, -1))
            by_panel[some] = sums.reshape(len(terms), -1, width)

        each_share(work, count, 1)
