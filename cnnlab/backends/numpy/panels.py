"""A matrix product of many rows with few weights, cut into products that BLAS does in place.

BLAS usually clears the result and rearranges both operands before it multiplies. That is a third of
the time if the sums are short. On processors with AVX-512, OpenBLAS skips it for small products.
"""

import numpy as np

from cnnlab.backends.numpy import blas
from cnnlab.backends.numpy.channels import largest_divisor
from cnnlab.backends.numpy.im2col import SMALL_MATRIX, SMALL_PRODUCT

PANEL = 64  # columns: as many as that kernel keeps in its registers
LEAST_ROWS = 48


def rows_in_block(rows: int, weights: int) -> int | None:
    """A divisor of `rows` that makes a small product with so many weights, if that is quicker."""
    block = largest_divisor(rows, SMALL_PRODUCT // weights)
    return block if block >= LEAST_ROWS and blas.has_small_kernel() else None


class Product:
    """Multiplies by a matrix (C, K). It is given a multiple of `rows` rows at a time."""

    def __init__(self, matrix: np.ndarray, rows: int) -> None:
        depth, columns = matrix.shape
        width = columns if columns % PANEL else PANEL
        self.block = rows_in_block(rows, depth * width) if depth < 4 * columns else None
        if self.block:
            self.panels = matrix.reshape(depth, -1, width).swapaxes(0, 1).copy()
        else:  # BLAS is quicker on small matrices that are not transposed
            self.panels = (matrix.copy() if matrix.size < SMALL_MATRIX else matrix)[None]

    def __call__(self, x: np.ndarray, out: np.ndarray) -> None:
        """out (…, K) = x (…, C) · matrix"""
        panels, depth, width = self.panels.shape
        block = self.block or x.size // depth
        by_panel = out.reshape(-1, block, panels, width).swapaxes(1, 2)
        np.matmul(x.reshape(-1, 1, block, depth), self.panels, out=by_panel)
