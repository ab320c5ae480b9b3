"""A block against NumPy's plain ops, one after another in float64.

Inputs and weights are eighths, so a convolution's sums are exact in float32 and round to 16 bits
just as the reference's do. That also makes ties between a window's cells common.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from cnnlab.backends.block import Activation, Affine, Block, MaxPool, Norm, Shortcut
from cnnlab.backends.cuda.fused import can_fold, fused_kernels
from cnnlab.backends.geometry import Geometry
from cnnlab.backends.numpy import NumpyBackend
from cnnlab.backends.types import KEEPS_OUTPUT
from tests.backends.cuda.rounding import (
    FLOAT32,
    activations,
    check,
    check_activations,
    check_floats,
    floats,
    rounded,
)


class Case(NamedTuple):
    shape: tuple  # of the norm's or the pool's input
    affine: bool = True
    norm: bool = True
    function: str | None = "relu"
    pool: tuple | None = None  # (kernel, stride), and perhaps a padding
    bias: bool = False
    gamma: bool = True
    frozen: bool = False
    training: bool = True
    learning: bool = True
    nan: bool = False
    mean: float = 0.0  # of the bias, or with no affine of the input
    pool_first: bool = False
    residual: bool = False


def eighths(rng, *shape):
    return rng.integers(-8, 9, shape) / 8


def build(case, rng):
    """(x, a Block of NumPy arrays). An affine is 1×1 on 8 channels: convolution has other tests."""
    *outer, channels = case.shape

    def place(*shape):
        return None if case.frozen else np.full(shape, 12345.0)

    affine = norm = pool = None
    x = eighths(rng, *outer, 8) if case.affine else eighths(rng, *case.shape) + case.mean
    if case.affine:
        geometry = Geometry.of(tuple(outer[1:]), (1, 1), (1, 1), "valid") if outer[1:] else None
        w = eighths(rng, channels, *[1] * len(outer[1:]), 8)
        b, db = (eighths(rng, channels) + case.mean, place(channels)) if case.bias else (None, None)
        affine = Affine(w, b, place(*w.shape), db, geometry)
    if case.norm:
        gamma, beta, mean, spread = rng.standard_normal((4, channels), np.float32).astype(float)
        gamma, dgamma = (gamma, place(channels)) if case.gamma else (None, None)
        norm = Norm(gamma, beta, dgamma, place(channels), mean, 0.5 + np.abs(spread), 0.25, 1e-3)
    if case.pool:
        pool = MaxPool(Geometry.of(tuple(outer[1:]), *(*case.pool, "valid")[:3]))
    if case.nan:
        x.flat[0] = np.nan
    activation = Activation(case.function, 0.1) if case.function else None
    if case.residual:
        stages = [affine, norm, Shortcut(), activation]
    elif case.pool_first:
        stages = [affine, pool, norm, activation]
    else:
        stages = [affine, norm, activation, pool]
    return x, Block(tuple(stage for stage in stages if stage))


def on_gpu(gpu, block):
    def moved(stage):
        arrays = {name: v for name, v in vars(stage).items() if isinstance(v, np.ndarray)}
        return replace(stage, **{name: floats(gpu, values) for name, values in arrays.items()})

    return Block(tuple(moved(stage) for stage in block.stages))


def fuse(gpu, block):
    """The backend leaves a lone norm to its plain ops, but the fused kernels can compute one."""
    return gpu.fuse(block) if len(block.stages) > 1 else fused_kernels(gpu.convolutions, block)


def max_pool(cpu, x, pool):
    """(y, winners). On a GPU a NaN wins its window, which NumPy's op does not promise."""
    y, _ = cpu.max_pool(x, pool)
    _, winners = cpu.max_pool(np.nan_to_num(x, nan=np.inf), pool)
    return y, winners


def plain(cpu, gpu, block, x, shortcut, dy, case):
    """(y, dx, the shortcut's gradient).

    What passes between the affine and the rest is rounded, if the GPU stores it.
    """
    a = block.find(Affine)
    n = block.find(Norm)
    phi = block.find(Activation)
    pool = block.find(MaxPool).geometry if case.pool else None
    v = x
    if a:
        v = cpu.conv(x, a.w, a.b, a.geometry) if a.geometry else cpu.dense(x, a.w, a.b)
    is_folded = not case.training and can_fold(gpu.convolutions, block)
    z = v = v if is_folded else rounded(gpu, v)
    if case.pool_first:
        v, winners = max_pool(cpu, v, pool)
    if n:
        count = v.size // v.shape[-1]
        from_batch = n.from_batch(case.training, count)
        mean, variance = cpu.moments(v) if from_batch else (n.running_mean, n.running_var)
        mean = mean.astype(np.float32).astype(np.float64)  # as every backend in float32 keeps it
        z = cpu.normalize(v, mean, variance, n.gamma, n.beta, n.eps)
        if from_batch and case.learning:
            cpu.blend(n.running_mean, 1 - n.momentum, mean, n.momentum)
            cpu.blend(n.running_var, 1 - n.momentum, variance, n.momentum * count / (count - 1))
    if case.residual:
        z = cpu.add(z, shortcut)
    y = activated = cpu.activate(phi.function, z, phi.slope) if phi else z
    if pool and not case.pool_first:
        y, winners = max_pool(cpu, activated, pool)
        dy = cpu.max_pool_backward(dy, winners, pool)
    if phi:
        kept = activated if KEEPS_OUTPUT[phi.function] else z
        dy = cpu.activate_backward(phi.function, dy, kept, phi.slope)
    dz = dy
    if n:
        settings = (n.gamma, n.eps, from_batch, n.dgamma, n.dbeta)
        dy = cpu.normalize_backward(dy, v, mean, variance, *settings)
    if case.pool_first:  # NumPy multiplies by a mask, which would hand a NaN to the losers too
        won = cpu.max_pool_backward(np.ones_like(dy), winners, pool)
        dy = np.where(won, cpu.max_pool_backward(dy, winners, pool), 0)
    if a and a.geometry:
        dy = cpu.conv_backward(rounded(gpu, dy), x, a.w, a.geometry, a.dw, a.db, True)
    elif a:
        dy = cpu.dense_backward(rounded(gpu, dy), x, a.w, a.dw, a.db, True)
    return y, dy, dz


def compare(gpu, case, seed=0):
    rng, cpu = np.random.default_rng(seed), NumpyBackend("fp64")
    x, block = build(case, rng)
    ours = on_gpu(gpu, block)
    fused = fuse(gpu, ours)
    shortcut = eighths(rng, *case.shape) if case.residual else None
    our_shortcut = activations(gpu, shortcut) if case.residual else None
    y, saved = fused.forward(activations(gpu, x), case.training, case.learning, our_shortcut)
    dy = rounded(gpu, rng.normal(0.5, 1, y.shape))
    with cpu.working():
        expected_y, expected_dx, expected_dz = plain(cpu, gpu, block, x, shortcut, dy, case)
    check_activations(gpu, y, expected_y)
    if case.norm:
        check_floats(gpu, ours.find(Norm).running_mean, block.find(Norm).running_mean)
        check_floats(gpu, ours.find(Norm).running_var, block.find(Norm).running_var)
    if not case.training:
        return

    dx, dz = fused.backward(activations(gpu, dy), saved, need_dx=True)
    if case.residual:
        np.testing.assert_array_equal(gpu.download(dz), expected_dz)
    # Between a norm and an affine, a gradient may round the other way than the reference's.
    ulp = gpu.real.epsilon if case.norm and case.affine else 0.0
    check(gpu, dx, expected_dx, gpu.real.dtype, gpu.real.epsilon / 2, FLOAT32 + ulp)
    for kind, names, slack in [(Affine, ("dw", "db"), ulp), (Norm, ("dgamma", "dbeta"), 0)]:
        for name in names:
            expected = getattr(block.find(kind), name, None)
            if expected is not None:
                # Before a norm db is 0, from terms of the size of dw's that cancel.
                size = np.abs(block.find(Affine).dw).max() if name == "db" and case.norm else None
                found = getattr(ours.find(kind), name)
                check_floats(gpu, found, expected, share=FLOAT32 + slack, size=size)
