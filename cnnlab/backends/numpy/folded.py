"""Training batch norm after a widening 1×1 convolution, without ever storing that one's output.

Each pixel's output is z = W x. So its statistics follow from those of the narrower x, which has the
mean μ and the covariance matrix Σ:

    mean of z = W μ          variance of z = the diagonal of W Σ Wᵀ

They are known before z is, so the norm folds into the filters as in inference: y = a z + c.

Going back, let g = ∂L/∂y. Batch norm hands on dz = a (g − mean(g)) + b W (x − μ), where a and
b have a value for each filter (norm.py). With G = Σ g (x − μ)ᵀ over the m pixels, that gives

    Σ g (z − mean of z) = the row sums of W ⊙ G, from which b follows
    dW = Σ dz xᵀ = a G + m b W Σ
    dx = Wᵀ dz = (a W)ᵀ (g − mean(g)) + Wᵀ b W (x − μ)

G and (a W)ᵀ g are what the folded convolution's own backward gives. All else is narrow.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from cnnlab.backends.base import Backend
from cnnlab.backends.block import Affine, Fused, NormBlock, ResidualBlock
from cnnlab.backends.geometry import Geometry
from cnnlab.backends.numpy import conv, norm, pointwise, scratch
from cnnlab.backends.numpy.channels import along, column_sums, in_each_row, in_runs, long_rows
from cnnlab.backends.numpy.fused_conv import FusedConv
from cnnlab.backends.numpy.panels import Product
from cnnlab.backends.numpy.prepared import Prepared
from cnnlab.backends.numpy.threads import each_chunk, per_chunk, sum_chunks

LEAST_WIDENING = 4
MOST_CHANNELS = 128  # with more, Σ costs more than the passes over z that it saves
LEAST_PIXELS = 16  # for each channel; with fewer, so do the products with W


def takes(w: np.ndarray, geometry: Geometry) -> bool:
    return pointwise.takes(geometry) and w.shape[3] <= min(len(w) / LEAST_WIDENING, MOST_CHANNELS)


class Saved(NamedTuple):
    x: np.ndarray
    mu: np.ndarray
    w_sigma: np.ndarray  # W Σ
    variance: np.ndarray
    folded: FusedConv
    dw: np.ndarray  # where it writes Σ g xᵀ
    db: np.ndarray  # and Σ g
    of_folded: Any  # what that saved


class FoldedNorm(Fused):
    """1×1 convolution → batch norm → (+ shortcut) → activation

    A frozen norm and a small batch go to the block `otherwise`.
    """

    def __init__(
        self,
        ops: Backend,
        block: NormBlock | ResidualBlock,
        affine: Affine,
        geometry: Geometry,
        otherwise: Fused,
    ) -> None:
        self.ops, self.block, self.affine, self.geometry = ops, block, affine, geometry
        self.w, self.otherwise = affine.w.reshape(len(affine.w), -1), otherwise

    def forward(self, x: Any, training: bool, learning: bool) -> tuple[np.ndarray, Any]:
        inputs, n, a = (
            x[0] if isinstance(self.block, ResidualBlock) else x,
            self.block.norm,
            self.affine,
        )
        channels = inputs.shape[3]
        m = inputs.size // channels
        if m < LEAST_PIXELS * channels or not n.from_batch(training, m):
            return self.otherwise.forward(x, training, learning)
        mu, sigma = _mean_and_covariance(inputs)
        w_sigma = conv.dense(self.w, sigma, None)
        mean, variance = self.w @ mu, np.maximum(np.vecdot(w_sigma, self.w), 0)
        if learning:  # a bias moves the mean, and has no other effect
            self.ops.remember(n, mean if a.b is None else mean + a.b, variance, m)
        block = replace(self.block, norm=replace(n, running_mean=mean, running_var=variance))
        dw, db = np.empty_like(a.w), np.empty_like(mean)
        folded = FusedConv(
            block, Affine(a.w, None, dw, db, self.geometry), self.geometry, Prepared()
        )
        y, saved = folded.forward(x, training, learning)
        return y, Saved(inputs, mu, w_sigma, variance, folded, dw, db, saved)

    def backward(self, dy: np.ndarray, saved: Any, need_dx: bool) -> Any:
        if not isinstance(saved, Saved):
            return self.otherwise.backward(dy, saved, need_dx)
        result = saved.folded.backward(dy, saved.of_folded, need_dx)
        w, a, n, m = self.w, self.affine, self.block.norm, dy.size // len(self.w)
        G = saved.dw.reshape(w.shape) - np.outer(saved.db, saved.mu)
        sums, centre = np.array([saved.db, np.vecdot(w, G)], np.float64), np.zeros(len(w))
        slopes = norm.Slopes.of(sums, m, centre, saved.variance, n.gamma, n.eps, n.dgamma, n.dbeta)
        scale, b, c = (values.astype(w.dtype) for values in slopes)
        if a.dw is not None:
            a.dw.reshape(w.shape)[...] = scale[:, None] * G + (m * b)[:, None] * saved.w_sigma
        if a.db is not None:
            a.db[...] = 0
        if need_dx:
            matrix = conv.dense(w.T * b, w.T, None)
            dx = result[0] if isinstance(self.block, ResidualBlock) else result
            _add_product(dx, saved.x, matrix, c @ w - saved.mu @ matrix)
        return result


def _mean_and_covariance(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From the sums of d = x − guess and of d dᵀ, as in norm.moments."""
    runs, channels = in_runs(x), x.shape[3]
    guesses = along(long_rows(runs[:1]), norm.rough_mean(x))

    def sums(some: slice) -> np.ndarray:
        in_each_row(np.subtract, runs[some], guesses, out=(d := scratch.empty_like(runs[some])))
        d = d.reshape(-1, channels)
        return np.vstack([column_sums(d), d.T @ d], dtype=np.float64)

    means = sum_chunks(sums, len(runs), _runs_at_once(runs)) / (x.size // channels)
    mean, covariance = guesses[:channels] + means[0], means[1:] - np.outer(means[0], means[0])
    return mean.astype(x.dtype), covariance.astype(x.dtype)


def _add_product(dx: np.ndarray, x: np.ndarray, matrix: np.ndarray, shift: np.ndarray) -> None:
    """dx += x · matrix + shift, for each pixel."""
    runs, targets = in_runs(x), in_runs(dx)
    times_matrix, shifts = Product(matrix, runs.shape[2]), along(long_rows(runs[:1]), shift)

    def work(some: slice) -> None:
        times_matrix(runs[some], product := scratch.empty_like(runs[some]))
        in_each_row(np.add, product, shifts, out=product)
        targets[some] += product

    each_chunk(work, len(runs), _runs_at_once(runs))


def _runs_at_once(runs: np.ndarray) -> int:
    return per_chunk(2 * runs[0].size)
