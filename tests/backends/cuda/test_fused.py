"""Each fused block against NumPy's plain ops, one after another in float64.

Inputs and weights are eighths, so a convolution's sums are exact in float32 and round to 16 bits
just as the reference's do. That also makes ties between a window's cells common.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytest

from cnnlab import fusion, resources
from cnnlab.backends.block import Affine, Block, Norm
from cnnlab.backends.geometry import Geometry
from cnnlab.backends.numpy import NumpyBackend
from cnnlab.config import load_config
from cnnlab.layers import BatchNorm, Conv, Dense, MaxPool, Residual
from cnnlab.layers.activations import Activation
from cnnlab.layers.base import walk
from tests.backends.cuda.rounding import (
    FLOAT32,
    activations,
    check,
    check_activations,
    check_floats,
    floats,
    rounded,
)
from tests.devices import open_backend

pytestmark = pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning")  # from planted NaN


@pytest.fixture(params=["emulator", "gpu"])
def device(request):
    return request.param


class Case(NamedTuple):
    shape: tuple  # of the norm's or the pool's input
    affine: bool = True
    norm: bool = True
    function: str | None = "relu"
    pool: tuple | None = None  # (kernel, stride)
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
        pool = Geometry.of(tuple(outer[1:]), *case.pool, "valid")
    if case.nan:
        x.flat[0] = np.nan
    variant = {"pool_first": case.pool_first, "residual": case.residual}
    return x, Block(affine, norm, case.function, 0.1, pool, **variant)


def on_gpu(gpu, block):
    def moved(part):
        arrays = {name: v for name, v in vars(part).items() if isinstance(v, np.ndarray)}
        return replace(part, **{name: floats(gpu, values) for name, values in arrays.items()})

    affine, norm = (part and moved(part) for part in (block.affine, block.norm))
    return replace(block, affine=affine, norm=norm)


def plain(cpu, gpu, block, x, shortcut, dy, case):
    """(y, dx, the shortcut's gradient).

    What passes between the affine and the rest is rounded, as the GPU stores it.
    """
    a, n, function, pool = block.affine, block.norm, block.function, block.pool
    v = x
    if a:
        v = cpu.conv(x, a.w, a.b, a.geometry) if a.geometry else cpu.dense(x, a.w, a.b)
    z = v = rounded(gpu, v)
    if block.pool_first:
        _, winners = cpu.max_pool(np.nan_to_num(v, nan=np.inf), pool)  # on a GPU, a NaN wins
        v, _ = cpu.max_pool(v, pool)
    if n:
        count = v.size // v.shape[-1]
        from_batch = n.from_batch(case.training, count)
        mean, variance = cpu.moments(v) if from_batch else (n.running_mean, n.running_var)
        mean = mean.astype(np.float32).astype(np.float64)  # as every backend in float32 keeps it
        z = cpu.normalize(v, mean, variance, n.gamma, n.beta, n.eps)
        if from_batch and case.learning:
            cpu.blend(n.running_mean, 1 - n.momentum, mean, n.momentum)
            cpu.blend(n.running_var, 1 - n.momentum, variance, n.momentum * count / (count - 1))
    if block.residual:
        z = cpu.add(z, shortcut)
    y = activated = cpu.activate(function, z, block.slope) if function else z
    if pool and not block.pool_first:
        y, winners = cpu.max_pool(activated, pool)
        dy = cpu.max_pool_backward(dy, winners, pool)
    if function:
        kept = z if function in ("leaky_relu", "gelu") else activated
        dy = cpu.activate_backward(function, dy, kept, block.slope)
    dz = dy
    if n:
        settings = (n.gamma, n.eps, from_batch, n.dgamma, n.dbeta)
        dy = cpu.normalize_backward(dy, v, mean, variance, *settings)
    if block.pool_first:  # NumPy multiplies by a mask, which would hand a NaN to the losers too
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
    fused = gpu.fuse(ours)
    given, shortcut = activations(gpu, x), None
    if case.residual:
        shortcut = eighths(rng, *case.shape)
        given = given, activations(gpu, shortcut)
    y, saved = fused.forward(given, case.training, case.learning)
    dy = rounded(gpu, rng.normal(0.5, 1, y.shape))
    with cpu.working():
        expected_y, expected_dx, expected_dz = plain(cpu, gpu, block, x, shortcut, dy, case)
    check_activations(gpu, y, expected_y)
    if block.norm:
        check_floats(gpu, ours.norm.running_mean, block.norm.running_mean)
        check_floats(gpu, ours.norm.running_var, block.norm.running_var)
    if not case.training:
        return

    dx = fused.backward(activations(gpu, dy), saved, need_dx=True)
    if case.residual:
        dx, dz = dx
        np.testing.assert_array_equal(gpu.download(dz), expected_dz)
    # Between a norm and an affine, a gradient may round the other way than the reference's.
    ulp = gpu.real.epsilon if block.norm and block.affine else 0.0
    check(gpu, dx, expected_dx, gpu.real.dtype, gpu.real.epsilon / 2, FLOAT32 + ulp)
    for part, names, slack in [("affine", ("dw", "db"), ulp), ("norm", ("dgamma", "dbeta"), 0)]:
        for name in names:
            if (expected := getattr(getattr(block, part), name, None)) is not None:
                # Before a norm db is 0, from terms of the size of dw's that cancel.
                size = np.abs(block.affine.dw).max() if name == "db" and block.norm else None
                found = getattr(getattr(ours, part), name)
                check_floats(gpu, found, expected, share=FLOAT32 + slack, size=size)


def random_case(rng, wide, **fixed):
    channels = 8 * rng.integers(1, 10) if wide else 2 * rng.integers(35) + 1
    kernel = tuple(rng.integers(1, 4, 2).tolist())
    stride = tuple((kernel + (rng.random(2) < 0.25)).tolist())
    shape = (rng.integers(1, 4), *rng.integers(3, 12, 2), channels)
    bias, gamma, affine, pooled, learning, unfrozen, training = rng.random(7) < 0.75
    case = Case(tuple(map(int, shape)), affine, True, "relu", (kernel, stride) if pooled else None)
    flags = {"bias": not bias, "gamma": gamma, "frozen": not unfrozen, "training": bool(training)}
    return case._replace(learning=bool(learning), **flags)._replace(**fixed)


# Each of these is compiled by itself, so together they cover each choice rather than each product.
NORM_VARIANTS = [
    ("fp32", True, "relu"),
    ("fp32", False, "tanh"),
    ("bf16", True, "relu"),
    ("bf16", True, "gelu"),
    ("bf16", False, None),
    ("fp16", True, "leaky_relu"),
    ("fp16", False, "sigmoid"),
]


@pytest.mark.parametrize(("precision", "wide", "function"), NORM_VARIANTS)
def test_norm_blocks_of_random_shapes(device, precision, wide, function):
    gpu = open_backend(device, precision)
    for seed in range(16):
        compare(gpu, random_case(np.random.default_rng(seed), wide, function=function), seed)


@pytest.mark.parametrize(
    ("precision", "wide", "function"),
    [("fp32", False, "tanh"), ("bf16", True, "gelu"), ("fp16", True, "leaky_relu")],
)
def test_pool_first_blocks_of_random_shapes(device, precision, wide, function):
    gpu, rng = open_backend(device, precision), np.random.default_rng(0)
    cases = (random_case(rng, wide, function=function, pool_first=True) for _ in range(20))
    for seed, case in enumerate(case for case in cases if case.pool):
        compare(gpu, case, seed)


@pytest.mark.parametrize(("precision", "wide"), [("fp32", True), ("bf16", True), ("fp16", False)])
def test_residual_blocks_of_random_shapes(device, precision, wide):
    gpu, rng = open_backend(device, precision), np.random.default_rng(0)
    for seed in range(16):
        compare(gpu, random_case(rng, wide, pool=None, residual=True), seed)


@pytest.mark.parametrize("wide", [True, False], ids=["wide", "odd_channels"])
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_affine_blocks_of_random_shapes(device, precision, wide):
    gpu = open_backend(device, precision)
    for seed in range(10):
        case = random_case(np.random.default_rng(seed), wide, affine=True, norm=False)
        function = None if case.pool and seed % 3 == 0 else "relu"
        compare(gpu, case._replace(function=function, bias=seed % 4 > 0), seed)


HALVE = ((2, 2), (2, 2))
SPECIAL = {
    "one_value_a_channel": Case((1, 16)),
    "dense": Case((9, 40), bias=True),
    "dense_without_norm": Case((9, 40), norm=False, bias=True),
    "left_over_row": Case((1, 31, 31, 8), pool=HALVE),
    "left_over_row_without_norm": Case((1, 31, 31, 8), norm=False, pool=HALVE),
    "largest_window": Case((8, 15, 17, 8), norm=False, pool=((15, 17), (15, 17))),
    "nan": Case((2, 4, 4, 8), affine=False, pool=HALVE, nan=True),
    "nan_frozen": Case((2, 4, 4, 8), affine=False, pool=HALVE, nan=True, frozen=True),
    "nan_without_norm": Case((2, 4, 4, 8), norm=False, pool=HALVE, nan=True),
}


@pytest.mark.parametrize("name", SPECIAL)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_special_blocks(device, precision, name):
    compare(open_backend(device, precision), SPECIAL[name])


POOLED = Case((2, 4, 4, 8), function="gelu", pool=HALVE, pool_first=True)
ADDED = Case((2, 4, 4, 8), residual=True)
SPECIAL_VARIANTS = {
    "pool_first_one_window": POOLED._replace(shape=(1, 3, 3, 8)),
    "pool_first_largest_window": POOLED._replace(shape=(8, 16, 18, 8), pool=((15, 17), (15, 17))),
    "pool_first_many_windows_a_thread": POOLED._replace(shape=(3, 63, 61, 8), affine=False),
    "pool_first_nan": POOLED._replace(affine=False, nan=True),
    "pool_first_nan_frozen": POOLED._replace(affine=False, nan=True, frozen=True),
    "residual_dense": ADDED._replace(shape=(9, 40), bias=True),
    "residual_one_value_a_channel": ADDED._replace(shape=(1, 16)),
    "residual_many_pixels_a_thread": ADDED._replace(shape=(3, 31, 30, 8), affine=False),
    "residual_nan": ADDED._replace(affine=False, nan=True),
}


@pytest.mark.parametrize("name", SPECIAL_VARIANTS)
def test_special_pool_first_and_residual_blocks(device, name):
    compare(open_backend(device, "bf16"), SPECIAL_VARIANTS[name])


def test_a_mean_that_dwarfs_the_spread_after_a_pool(device):
    compare(
        open_backend(device),
        POOLED._replace(shape=(3, 9, 9, 7), function="tanh", mean=1e4, affine=False),
    )


@pytest.mark.parametrize("affine", [True, False], ids=["from_a_bias", "in_the_input"])
def test_a_mean_that_dwarfs_the_spread(device, affine):
    compare(open_backend(device), Case((3, 9, 9, 8), affine, bias=True, mean=1e4))


def shipped_cases():
    """The blocks of every shipped config at a small batch. A large map is cut to a strip."""
    cases = set()
    for path in resources.folder("configs").glob("*.yaml"):
        top = load_config(path)[0].network.layers
        for layers in [top, *(b for layer in walk(top) for b in layer.branches().values())]:
            while layers:
                count = max(fusion._block_length(layers), 1)
                run, layers = layers[:count], layers[count:]
                cases.add(_case_of(run))
        for residual in (layer for layer in walk(top) if isinstance(layer, Residual)):
            cases.add(_case_of(residual.layers[-2:])._replace(function="relu", residual=True))
    return sorted(cases - {None}, key=repr)


def _case_of(run):
    def find(kind):
        return next((layer for layer in run if isinstance(layer, kind)), None)

    affine, norm, function, pool = map(find, (Conv | Dense, BatchNorm, Activation, MaxPool))
    g = pool and pool.geometry
    window = (g.kernel, g.stride) if g and g.kernel <= g.stride else None
    function = function and function.kind
    if len(run) < 2 or not (norm or function == "relu" or (window and not function)):
        return None
    *size, channels = run[0].output_shape
    side = max(size, default=1)
    shape = (1, 4, size[1], 8) if side > 32 else (1 if side > 2 else 4, *size, channels)
    bias, gamma = bool(affine and affine.b), bool(norm and norm.scale)
    case = Case(shape, bool(affine), bool(norm), function, window, bias, gamma)
    return case._replace(pool_first=fusion._pools_first(run))


def test_the_blocks_of_the_shipped_configs(device):
    gpu, cases = open_backend(device, "bf16"), shipped_cases()
    assert Case((1, 32, 32, 64), pool=HALVE) in cases  # vgg16's second
    assert POOLED._replace(shape=(1, 31, 31, 64), gamma=False) in cases  # cifar10_fast's first
    assert ADDED._replace(shape=(1, 4, 4, 512)) in cases  # resnet18's last
    for case in cases:
        compare(gpu, case)


@pytest.mark.parametrize(
    "pool",
    [
        Geometry.of((8, 8), (3, 3), (2, 2), "valid"),
        Geometry.of((8, 8), (2, 2), (2, 2), (1, 0)),
        Geometry.of((8, 7), (2, 2), (2, 2), "same"),
        Geometry.of((16, 16), (16, 16), (16, 16), "valid"),
    ],
    ids=["overlapping", "padded", "padded_at_the_end", "too_many_cells"],
)
def test_other_pools_are_declined(pool):
    gpu = open_backend("emulator")
    _, block = build(Case((1, *pool.input, 8)), np.random.default_rng(0))
    assert gpu.fuse(block) is not None
    assert gpu.fuse(replace(block, pool=pool)) is None
    assert gpu.fuse(replace(block, pool=pool, pool_first=True)) is None


@pytest.mark.parametrize(
    ("precision", "bias", "own_pass"),
    [("bf16", False, False), ("bf16", True, True), ("fp32", False, True)],
)
def test_where_the_epilogue_supplies_the_statistics(precision, bias, own_pass):
    gpu = open_backend("emulator", precision)
    compare(gpu, Case((2, 4, 4, 8), bias=bias))
    assert ("distance_sums" in gpu.device.launches) == own_pass
