"""Muon's step, a matrix on each thread. cnnlab/optim/muon.py explains the formulas."""

import math
from collections.abc import Sequence

import numpy as np

from cnnlab.backends.numpy.threads import each_chunk
from cnnlab.backends.numpy.update import flush_now_and_then
from cnnlab.backends.types import NEWTON_SCHULZ, Matrix, MuonOptions, Segment, Tick


def muon(
    weights: np.ndarray,
    gradients: np.ndarray,
    velocity: np.ndarray,
    matrices: Sequence[Matrix],
    clock: Tick,
    options: MuonOptions,
    loss_scale: None = None,
) -> None:
    def step(matrix: Matrix) -> None:
        shape, lr = (matrix.rows, matrix.columns), clock.lr * matrix.lr_factor
        some = slice(matrix.start, matrix.start + math.prod(shape))
        w, g, v = (flat[some].reshape(shape) for flat in (weights, gradients, velocity))
        v *= options.momentum
        v += g
        x = newton_schulz(g + options.momentum * v if options.nesterov else v, options.steps)
        if options.renormalize and (norm := _norm(w)):
            w *= math.sqrt(matrix.rows) / norm
        w *= 1 - lr * matrix.weight_decay
        w -= lr * x
        flush_now_and_then([velocity], [Segment(some.start, some.stop, 0, 0)], clock)

    each_chunk(lambda some: step(matrices[some.start]), len(matrices), 1)


def newton_schulz(x: np.ndarray, steps: int) -> np.ndarray:
    """x with all its singular values moved towards 1."""
    if x.shape[0] > x.shape[1]:  # the result is the same, and X Xᵀ is the smaller square
        return newton_schulz(x.T, steps).T
    a, b, c = NEWTON_SCHULZ
    x = x / (_norm(x) + 1e-7)
    for _ in range(steps):
        square = x @ x.T
        x = a * x + (b * square + c * square @ square) @ x
    return x


def _norm(x: np.ndarray) -> float:
    return float(np.linalg.norm(x.astype(np.float64)))  # a huge value's square must not overflow
