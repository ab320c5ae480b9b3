"""Convolution with any groups and dilation: im2col (im2col.py), with a matrix for each group."""

import math

import numpy as np

from cnnlab.backends.geometry import Geometry
from cnnlab.backends.numpy import scratch
from cnnlab.backends.numpy.pool import add_planes
from cnnlab.backends.numpy.threads import per_chunk
from cnnlab.backends.numpy.windows import copy_runs, padded, windows


class Grouped:
    """A Convolution (conv.py). Each of the G groups has C / G channels and K / G filters."""

    def __init__(self, w: np.ndarray, geometry: Geometry) -> None:
        self.geometry, self.groups = geometry, geometry.groups
        self.matrices = w.reshape(self.groups, len(w) // self.groups, -1)  # (G, K / G, R·S·C / G)
        values = self.groups * w[0].size + len(w)  # of a pixel's windows and outputs
        self.images_at_once = per_chunk(math.prod(geometry.output) * values)

    def prepare(self, backward: bool) -> None:
        """The filters serve as they are."""

    def forward(self, x: np.ndarray, y: np.ndarray) -> None:
        """y = windows · wᵀ"""
        np.matmul(self._window_matrices(x), self.matrices.swapaxes(1, 2), out=self._by_group(y))

    def backward(
        self, dy: np.ndarray, x: np.ndarray, dx: np.ndarray | None, need_dw: bool
    ) -> np.ndarray:
        """dw = dyᵀ · windows"""
        if dx is not None:
            self._input_gradient(dy, dx)
        if not need_dw:
            return np.zeros(0)
        return self._by_group(dy).swapaxes(1, 2) @ self._window_matrices(x)

    def finish(self, total: np.ndarray, dw: np.ndarray) -> None:
        dw[...] = total.reshape(dw.shape)

    def _input_gradient(self, dy: np.ndarray, dx: np.ndarray) -> None:
        """dy · w is the windows' gradient, and a cell of x gets that of each of its places."""
        taps = math.prod(self.geometry.kernel)
        planes = scratch.empty((taps, *dy.shape[:3], dx.shape[3]), dy.dtype)
        by_tap = self.matrices.reshape(*self.matrices.shape[:2], taps, -1)
        for tap, plane in enumerate(planes):
            np.matmul(self._by_group(dy), by_tap[:, :, tap], out=self._by_group(plane))
        add_planes(planes, self.geometry, dx)

    def _by_group(self, maps: np.ndarray) -> np.ndarray:
        """A view (G, pixels, C / G) of maps (N, H, W, C)."""
        return maps.reshape(-1, self.groups, maps.shape[3] // self.groups).swapaxes(0, 1)

    def _window_matrices(self, x: np.ndarray) -> np.ndarray:
        """(G, pixels, R·S·C / G)"""
        view = windows(padded(x, self.geometry), self.geometry)
        view = np.moveaxis(view.reshape(*view.shape[:5], self.groups, -1), 5, 0)
        matrices = scratch.empty_like(view)
        copy_runs(matrices, view)
        return matrices.reshape(self.groups, -1, self.matrices.shape[2])
