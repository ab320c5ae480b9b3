"""Matrix products, cut into small ones that BLAS does in place.

BLAS usually clears the result and rearranges both operands before it multiplies. That is a third of
the time if the sums are short. On processors with AVX-512, OpenBLAS skips it for small products.
Those are quickest if the weights lie in panels: 64 columns at a time, each panel in one piece.
"""

import numpy as np

from cnnlab.backends.numpy import blas
from cnnlab.backends.numpy.channels import largest_divisor
from cnnlab.backends.numpy.im2col import SMALL_MATRIX, SMALL_PRODUCT

PANEL = 64  # columns: as many as that kernel keeps in its registers
PANEL_ROWS = 6  # of the result, likewise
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


def fit(depth: int, columns: int) -> bool:
    """Whether `multiply` is the quicker way for weights (depth, columns)."""
    is_shallow = 2 * PANEL_ROWS * depth * PANEL <= SMALL_PRODUCT
    return blas.has_small_kernel() and is_shallow and columns % PANEL == 0


def of(matrices: np.ndarray) -> np.ndarray:
    """A view (panels, M, C, 64) of M matrices (M, C, K)."""
    return np.moveaxis(matrices.reshape(*matrices.shape[:2], -1, PANEL), 2, 0)


def multiply(a: np.ndarray, panels: np.ndarray, out: np.ndarray) -> None:
    """out[m] = a[m] · (matrix m), for a (M, rows, C) and panels (panels, M, C, 64)."""
    count, rows, depth = a.shape
    block = _rows_at_once(rows, SMALL_PRODUCT // (depth * PANEL))
    whole, right = rows - rows % block, panels.swapaxes(0, 1)[:, :, None]
    for some, size in (slice(whole), block), (slice(whole, rows), rows - whole):
        if size:
            by_panel = out[:, some].reshape(count, -1, size, len(panels), PANEL)
            left = a[:, some].reshape(count, 1, -1, size, depth)
            np.matmul(left, right, out=by_panel.transpose(0, 3, 1, 2, 4))


def _rows_at_once(rows: int, most: int) -> int:
    """A divisor if there is a good one, because the rows left over read all the weights again."""
    divisor = largest_divisor(rows, most)
    return divisor if 2 * divisor >= min(most, rows) else most - most % PANEL_ROWS
