"""Each fused block against NumPy's plain ops (block_reference.py)."""

import numpy as np
import pytest

from cnnlab.backends import block
from cnnlab.backends.geometry import Geometry
from cnnlab.config import load_config
from cnnlab.layers import BatchNorm, Conv, Dense, MaxPool, Residual
from cnnlab.layers.activations import Activation
from cnnlab.layers.base import walk
from cnnlab.model import fusion
from cnnlab.support.files import shipped_folder
from tests.backends.cuda.fused.block_reference import Case, build, compare
from tests.devices import open_backend

pytestmark = pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning")  # from planted NaN


@pytest.fixture(params=["emulator", "gpu"])
def device(request):
    return request.param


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


@pytest.mark.parametrize(("precision", "wide"), [("fp32", False), ("bf16", True)])
def test_overlapping_and_padded_pools_of_random_shapes(device, precision, wide):
    gpu = open_backend(device, precision)
    for seed in range(16):
        rng = np.random.default_rng(seed)
        kernel = rng.integers(1, 4, 2)
        stride, padding = rng.integers((kernel + 1) // 2, kernel + 1), rng.integers(kernel)
        pool = tuple(tuple(pair.tolist()) for pair in (kernel, stride, padding))
        pool = ((3, 3), (2, 2), ["same", (1, 1)][seed % 2]) if seed < 4 else pool
        case = random_case(rng, wide, pool=pool, affine=True, norm=seed % 3 > 0)
        compare(gpu, case, seed)


HALVE = ((2, 2), (2, 2))
SPECIAL = {
    "one_value_a_channel": Case((1, 16)),
    "past_a_small_map": Case((3, 27, 27, 8), affine=False),
    "past_a_small_map_pooled": Case((3, 27, 27, 8), pool=((3, 3), (2, 2), (1, 1))),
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
    for path in shipped_folder("configs").glob("*.yaml"):
        top = load_config(path)[0].network.layers
        for layers in [top, *(b for layer in walk(top) for b in layer.inside().values())]:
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
    return case._replace(pool_first=fusion.pools_first(run))


def test_the_blocks_of_the_shipped_configs(device):
    gpu, cases = open_backend(device, "bf16"), shipped_cases()
    assert Case((1, 32, 32, 64), pool=HALVE) in cases  # vgg16's second
    assert POOLED._replace(shape=(1, 31, 31, 64), gamma=False) in cases  # cifar10_fast's first
    assert ADDED._replace(shape=(1, 4, 4, 512)) in cases  # resnet18's last
    for case in cases:
        compare(gpu, case)


@pytest.mark.parametrize(
    ("pool", "can_end_a_block"),
    [
        (Geometry.of((8, 8), (3, 3), (2, 2), "valid"), True),
        (Geometry.of((8, 8), (2, 2), (2, 2), (1, 0)), True),
        (Geometry.of((8, 7), (2, 2), (2, 2), "same"), True),
        (Geometry.of((8, 8), (3, 3), (1, 1), "valid"), False),
        (Geometry.of((16, 16), (16, 16), (16, 16), "valid"), False),
    ],
    ids=["overlapping", "padded", "padded_at_the_end", "three_deep", "too_many_cells"],
)
def test_other_pools_are_declined(pool, can_end_a_block):
    gpu = open_backend("emulator")
    _, built = build(Case((1, *pool.input, 8)), np.random.default_rng(0))
    affine, norm, relu = built.stages
    pool_last = block.Block((affine, norm, relu, block.MaxPool(pool)))
    assert (gpu.fuse(pool_last) is not None) == can_end_a_block
    assert gpu.fuse(block.Block((affine, block.MaxPool(pool), norm))) is None


def test_lone_layers_and_other_residual_ends_are_declined():
    gpu = open_backend("emulator")
    _, built = build(Case((1, 8, 8, 8), pool=HALVE), np.random.default_rng(0))
    affine, norm, relu, pool = built.stages
    shortcut = block.Shortcut()
    declined = [
        (affine,),
        (norm,),
        (pool,),
        (affine, shortcut),
        (affine, shortcut, relu),
        (affine, norm, shortcut),
        (affine, norm, shortcut, block.Activation("gelu")),
    ]
    for stages in declined:
        assert gpu.fuse(block.Block(stages)) is None


@pytest.mark.parametrize(
    ("precision", "bias", "own_pass"),
    [("bf16", False, False), ("bf16", True, True), ("fp32", False, True)],
)
def test_where_the_epilogue_supplies_the_statistics(precision, bias, own_pass):
    gpu = open_backend("emulator", precision)
    compare(gpu, Case((2, 4, 4, 8), bias=bias))
    assert ("distance_sums" in gpu.device.launches) == own_pass
