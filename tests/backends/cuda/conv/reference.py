"""Convolution in float64, and a comparison of any kernels with it."""

import numpy as np

from cnnlab.backends.cuda.conv.problem import DIRECTIONS, product_of
from cnnlab.backends.cuda.conv.verification import Trial
from cnnlab.backends.cuda.runtime.precision import FP32
from cnnlab.backends.geometry import Geometry, Window


def random_window(rng, multiple, most_stride=3):
    """Odd sizes, non-square kernels, strides past the kernel, and padding past it too."""

    def pair(low, high):
        return tuple(rng.integers(low, high + 1, 2).tolist())

    while True:
        padding = [pair(0, 3), "same", "valid", "full"][rng.integers(4)]
        geometry = Geometry.of(pair(1, 9), pair(1, 4), pair(1, most_stride), padding)
        if min(geometry.output) > 0:
            channels, filters = (multiple * count for count in pair(1, 6))
            return Window.of(geometry, int(rng.integers(1, 4)), channels, filters)


def random_trial(gpu, g):
    """Unlike the safety net's values, these use every bit of their format."""
    rng, real = np.random.default_rng(0), gpu.real
    arrays = [(real, g.x_shape), (real, g.w_shape), (FP32, (g.K,)), (real, g.y_shape)]
    arrays.append((FP32, (g.K,)))
    values = (kind.encode(rng.standard_normal(shape)) for kind, shape in arrays)
    return Trial(gpu, g, *map(gpu.upload, values))


def by_numpy(trial):
    """(y, dx, dw, db) from the definition, a tap at a time."""
    g = trial.g
    x, w, b, dy = (trial.gpu.download(array).astype(np.float64) for array in trial[2:6])
    # Each filter gets zeros for the channels of the other groups.
    own = np.arange(g.K)[:, None] * g.groups // g.K == np.arange(g.C) * g.groups // g.C
    own = np.broadcast_to(own[:, None, None], (g.K, g.R, g.S, g.C))
    w = np.where(own, np.tile(w, g.groups), 0)
    ends = (g.P * g.stride_h + g.R * g.dilation_h, g.Q * g.stride_w + g.S * g.dilation_w)
    padded = np.pad(x, [(0, 0), (g.top, ends[0]), (g.left, ends[1]), (0, 0)])
    y, dx, dw = np.zeros(g.y_shape) + b, np.zeros_like(padded), np.zeros_like(w)
    for r, s in np.ndindex(g.R, g.S):
        top, left = r * g.dilation_h, s * g.dilation_w
        rows = slice(top, top + g.P * g.stride_h, g.stride_h)
        columns = slice(left, left + g.Q * g.stride_w, g.stride_w)
        y += np.tensordot(padded[:, rows, columns], w[:, r, s].T, 1)
        dx[:, rows, columns] += np.tensordot(dy, w[:, r, s], 1)
        dw[:, r, s] = dy.reshape(-1, g.K).T @ padded[:, rows, columns].reshape(-1, g.C)
    dx = dx[:, g.top : g.top + g.H, g.left : g.left + g.W]
    return y, dx, dw[own].reshape(g.w_shape), dy.sum(axis=(0, 1, 2))


def truncation(real, depth):
    """How far tensor cores can pull sums of `depth` products to zero, as a share of the largest.

    They add 8 or 16 products at a time, and cut the running sum to float32 without rounding
    (emulator/mma.cc). Each cut loses less than a unit in the last place, at most 2⁻²³ of the
    sum. These losses all point the same way, so they grow with the depth and not with its root.
    The bits that the products lose have both signs, and largely cancel.
    """
    return 0.0 if real == FP32 else depth / 8 * 2.0**-23


def close(found, expected, real=FP32, drift=0.0):
    """Float32 sums, rounded once to the nearest `real`. `drift` is their `truncation`."""
    atol = max(1e-5, drift) * np.abs(expected).max()
    assert found.shape == expected.shape
    np.testing.assert_allclose(found, expected, real.epsilon / 2, atol, equal_nan=False)


def check(trial, kernels, *plan, directions=DIRECTIONS):
    """Forward runs twice: with the whole epilogue, and with only statistics. dx gets x added."""
    y, dx, dw, db = by_numpy(trial)
    drift = {one: truncation(trial.gpu.real, product_of(one, trial.g).depth) for one in directions}
    if "forward" in directions:
        stored, bare, sums, squares = trial.run(kernels, "forward", *plan)
        scale, b, shortcut = map(trial.gpu.download, (trial.scale, trial.b, trial.dy))
        whole = np.maximum(scale * (y - b) + b + shortcut, 0)
        close(stored, whole, trial.gpu.real, drift["forward"])
        close(sums, bare.sum(axis=(0, 1, 2), dtype=float))
        close(squares, np.square(bare, dtype=float).sum(axis=(0, 1, 2)))
        close(bare, y - b, trial.gpu.real, drift["forward"])
    if "dx" in directions:
        close(
            *trial.run(kernels, "dx", *plan),
            dx + trial.gpu.download(trial.x),
            trial.gpu.real,
            drift["dx"],
        )
    if "dw" in directions:
        wanted = (dw, db) if trial.has_db else (dw,)
        for found, expected in zip(trial.run(kernels, "dw", *plan), wanted, strict=True):
            close(found, expected, drift=drift["dw"])
