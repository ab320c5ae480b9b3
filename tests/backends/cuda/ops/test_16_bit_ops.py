"""Every op in bf16 and fp16 against NumPy in float64, on inputs that 16 bits hold exactly."""

import numpy as np
import pytest

from cnnlab.backends.augmentation import Augment
from cnnlab.backends.geometry import Geometry
from cnnlab.backends.numpy import NumpyBackend
from cnnlab.backends.types import KEEPS_OUTPUT, LossOptions, Segment, Tally, Tick
from tests.backends.cuda.rounding import (
    activations,
    check_activations,
    check_floats,
    floats,
    rounded,
)
from tests.devices import open_backend

SHAPE = (3, 7, 5, 6)  # 630 values, which end in the middle of a pack


@pytest.fixture(params=[f"{d}-{p}" for d in ("emulator", "gpu") for p in ("bf16", "fp16")])
def gpu(request):
    return open_backend(*request.param.split("-"))


@pytest.fixture
def cpu():
    backend = NumpyBackend("fp64")
    with backend.working():
        yield backend


@pytest.fixture
def draw(gpu):
    """draw(shape) gives the same random activations twice: for NumPy, and on the GPU."""
    rng = np.random.default_rng(0)

    def both(shape=SHAPE):
        values = rounded(gpu, rng.normal(0.5, 2, shape))
        return values, activations(gpu, values)

    return both


@pytest.mark.parametrize("function", KEEPS_OUTPUT)
def test_activations(gpu, cpu, draw, function):
    (x, gpu_x), (dy, gpu_dy) = draw(), draw()
    y, gpu_y = cpu.activate(function, x, 0.1), gpu.activate(function, gpu_x, 0.1)
    check_activations(gpu, gpu_y, y)
    kept, gpu_kept = (rounded(gpu, y), None) if KEEPS_OUTPUT[function] else (x, gpu_x)
    found = gpu.activate_backward(function, gpu_dy, gpu_kept or activations(gpu, kept), 0.1)
    check_activations(gpu, found, cpu.activate_backward(function, dy, kept, 0.1))


@pytest.mark.parametrize("start", [0, 1], ids=["aligned", "between_boundaries"])
def test_scale_add_dropout_and_product(gpu, cpu, draw, start):
    (a, gpu_a), (b, gpu_b) = ([array[start:] for array in draw()] for _ in range(2))
    check_activations(gpu, gpu.scale(gpu_a, 0.3), 0.3 * a)
    check_activations(gpu, gpu.add(gpu_a, gpu_b), a + b)
    tick = Tick(epoch=2, position=5)
    found = gpu.dropout(gpu_a, 0.3, 7, gpu.clock(tick))
    check_activations(gpu, found, cpu.dropout(a, 0.3, 7, cpu.clock(tick)))
    check_activations(gpu, gpu.product(gpu_a, 3), cpu.product(a, 3))
    dy, gpu_dy = draw((*a.shape[:-1], 2))
    check_activations(gpu, gpu.product_backward(gpu_dy, gpu_a, 3), cpu.product_backward(dy, a, 3))


def test_softmax_and_probabilities(gpu, cpu, draw):
    (x, gpu_x), (dy, gpu_dy) = draw((9, 37)), draw((9, 37))
    check_activations(gpu, gpu.softmax(gpu_x), cpu.softmax(x))
    y = rounded(gpu, cpu.softmax(x))
    found = gpu.softmax_backward(gpu_dy, activations(gpu, y))
    check_activations(gpu, found, cpu.softmax_backward(dy, y))

    for function in "softmax", "sigmoid":
        check_floats(gpu, gpu.probabilities(function, gpu_x), cpu.probabilities(function, x))
    sums = gpu.download(gpu.probabilities("softmax", gpu_x)).sum(axis=1)
    np.testing.assert_allclose(sums, 1, rtol=1e-6)


def test_pools(gpu, cpu, draw):
    geometry = Geometry.of(SHAPE[1:3], (3, 2), (2, 1), (1, 0))
    (x, gpu_x), (dy, gpu_dy) = draw(), draw((3, *geometry.output, 6))
    (y, winners), (gpu_y, gpu_winners) = cpu.max_pool(x, geometry), gpu.max_pool(gpu_x, geometry)
    check_activations(gpu, gpu_y, y)
    found = gpu.max_pool_backward(gpu_dy, gpu_winners, geometry)
    check_activations(gpu, found, cpu.max_pool_backward(dy, winners, geometry))
    check_activations(gpu, gpu.avg_pool(gpu_x, geometry), cpu.avg_pool(x, geometry))
    found = gpu.avg_pool_backward(gpu_dy, geometry)
    check_activations(gpu, found, cpu.avg_pool_backward(dy, geometry))


def test_batch_normalisation(gpu, cpu, draw):
    (x, gpu_x), (dy, gpu_dy), (gamma, _), (beta, _) = draw(), draw(), draw(6), draw(6)
    moments, gpu_moments = cpu.moments(x), gpu.moments(gpu_x)
    y = gpu.normalize(gpu_x, *gpu_moments, floats(gpu, gamma), floats(gpu, beta), 1e-3)
    check_activations(gpu, y, cpu.normalize(x, *moments, gamma, beta, 1e-3))

    sums, gpu_sums = (np.zeros(6), np.zeros(6)), (gpu.gpu.empty((6,)), gpu.gpu.empty((6,)))
    dx = gpu.normalize_backward(
        gpu_dy, gpu_x, *gpu_moments, floats(gpu, gamma), 1e-3, True, *gpu_sums
    )
    check_activations(gpu, dx, cpu.normalize_backward(dy, x, *moments, gamma, 1e-3, True, *sums))
    for array, expected in zip((*gpu_moments, *gpu_sums), (*moments, *sums), strict=True):
        check_floats(gpu, array, expected)


@pytest.mark.parametrize(
    ("shape", "groups"),
    [((70, 1, 40), 1), ((3, 1, 776), 1), ((3, 150, 40), 10), ((5, 1, 16), 2)],
    ids=["short_rows", "long_rows", "groups", "groups_of_a_vector"],
)
def test_norms_within_a_sample(gpu, cpu, draw, shape, groups):
    (x, gpu_x), (dy, gpu_dy), channels = draw(shape), draw(shape), shape[-1]
    (gamma, _), (beta, _) = draw(channels), draw(channels)
    y, statistics = cpu.group_norm(x, groups, gamma, beta, 1e-3)
    gpu_y, kept = gpu.group_norm(gpu_x, groups, floats(gpu, gamma), floats(gpu, beta), 1e-3)
    check_activations(gpu, gpu_y, y)

    sums, gpu_sums = np.zeros((2, channels)), [gpu.gpu.empty((channels,)) for _ in range(2)]
    dx = gpu.group_norm_backward(gpu_dy, gpu_x, groups, kept, floats(gpu, gamma), *gpu_sums)
    check_activations(gpu, dx, cpu.group_norm_backward(dy, x, groups, statistics, gamma, *sums))
    for array, expected in zip(gpu_sums, sums, strict=True):
        check_floats(gpu, array, expected)


def test_a_number_for_each_channel(gpu, draw):
    """Two blocks share each sample's map."""
    shape = 2, 11, 13, 40
    (x, gpu_x), (dy, gpu_dy), (g, gpu_g) = draw(shape), draw(shape), draw((2, 40))
    w, dw, factors = floats(gpu, g[0]), gpu.gpu.empty((40,)), g[:, None, None]
    check_activations(gpu, gpu.scale_channels(gpu_x, w), x * g[0])
    check_activations(gpu, gpu.scale_channels_backward(gpu_dy, gpu_x, w, dw), dy * g[0])
    check_floats(gpu, dw, (dy * x).sum(axis=(0, 1, 2)))

    check_activations(gpu, gpu.gate(gpu_x, gpu_g), x * factors)
    check_activations(gpu, gpu.gate(gpu_x, gpu_dy), x * dy)
    dx, dg = gpu.gate_backward(gpu_dy, gpu_x, gpu_g)
    check_activations(gpu, dx, dy * factors)
    check_activations(gpu, dg, (dy * x).sum(axis=(1, 2)))

    whole = Geometry.of(shape[1:3], shape[1:3], (1, 1), "valid")
    check_activations(gpu, gpu.avg_pool(gpu_x, whole), x.mean(axis=(1, 2), keepdims=True))
    dx = gpu.avg_pool_backward(gpu_g.reshape(2, 1, 1, 40), whole)
    check_activations(gpu, dx, np.broadcast_to(factors / (11 * 13), shape))


@pytest.mark.parametrize("widths", [(8, 24, 16), (8, 3, 5)], ids=["wide", "narrow"])
def test_concat_and_split(gpu, draw, widths):
    parts, gpu_parts = zip(*(draw((3, 7, width)) for width in widths), strict=True)
    whole = gpu.concat(gpu_parts)
    np.testing.assert_array_equal(gpu.download(whole), np.concatenate(parts, axis=-1))
    np.testing.assert_equal([gpu.download(part) for part in gpu.split(whole, widths)], list(parts))


def test_a_dense_layer_rounds_its_weights_but_not_its_bias_or_their_gradients(gpu, draw):
    (x, gpu_x), (dy, gpu_dy) = draw((5, 16)), draw((5, 8))
    w, b = (np.random.default_rng(1).standard_normal(s, np.float32) for s in [(8, 16), 8])
    gpu_w, dw, db = floats(gpu, w), gpu.gpu.empty(w.shape), gpu.gpu.empty(b.shape)
    check_activations(gpu, gpu.dense(gpu_x, gpu_w, floats(gpu, b)), x @ rounded(gpu, w).T + b)
    dx = gpu.dense_backward(gpu_dy, gpu_x, gpu_w, dw, db, need_dx=True)
    check_activations(gpu, dx, dy @ rounded(gpu, w))
    check_floats(gpu, dw, dy.T @ x)
    check_floats(gpu, db, dy.sum(axis=0))


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_a_batch(gpu, cpu, dtype):
    images = np.random.default_rng(0).integers(256, size=SHAPE).astype(dtype)
    order, scale, offset = np.int32([2, 0, 1]), np.full(6, 1 / 60), np.linspace(-2, -1, 6)
    tick, changes = Tick(epoch=1, position=1), Augment(flip=True, shift=1, cutout=2)
    arrays = gpu.upload(images), gpu.upload(order), 2, gpu.clock(tick)
    found = gpu.gather_inputs(*arrays, floats(gpu, scale), floats(gpu, offset), changes, 3)
    images = images if dtype == np.uint8 else images.astype(np.float64)
    expected = cpu.gather_inputs(images, order, 2, cpu.clock(tick), scale, offset, changes, 3)
    check_activations(gpu, found, expected)


@pytest.mark.parametrize("shape", [(128, 10), (17, 1000)], ids=["one_block", "many_blocks"])
@pytest.mark.parametrize("kind", ["cross_entropy", "binary_cross_entropy", "quadratic"])
def test_loss(gpu, cpu, draw, kind, shape):
    z, gpu_z = draw(shape)
    labels = np.where(np.arange(len(z)) % 3, z.argmax(axis=1), 1).astype(np.int32)
    totals, gpu_totals = np.zeros(4), gpu.zeros((4,), np.float64)
    options = LossOptions(kind)
    found = gpu.loss(options, gpu_z, gpu.upload(labels), 0.37, Tally(gpu_totals, gpu.clock(Tick())))
    expected = cpu.loss(options, z, labels, 0.37, Tally(totals, cpu.clock(Tick())))
    check_activations(gpu, found, expected)
    np.testing.assert_allclose(gpu.download(gpu_totals), totals, rtol=1e-6)


def test_the_mirror_follows_every_change_of_the_weights_in_place(gpu):
    rng = np.random.default_rng(0)
    weights, gradients, mean = (floats(gpu, rng.standard_normal(203)) for _ in range(3))
    view = weights[64:203].reshape(139, 1)
    mirror = gpu.gpu.as_real(view)
    segments, clock = [Segment(0, 70, 1.0, 0.1), Segment(70, 203, 2.0, 0.0)], gpu.clock(Tick(lr=1))
    adam = (mean, gpu.zeros((203,)), segments, clock, (0.9, 0.99), 1e-8, False)
    before = None
    for change in [
        lambda: None,
        lambda: gpu.write(weights[100:110], np.arange(10) / 7),
        lambda: gpu.sgd(weights, gradients, None, segments, clock, 0.0, False),
        lambda: gpu.adam(weights, gradients, *adam),
        lambda: gpu.blend(weights, 0.5, gradients, 0.5),
    ]:
        change()
        now = gpu.download(mirror)
        np.testing.assert_array_equal(now, rounded(gpu, gpu.download(view)))
        assert not np.array_equal(now, before)
        assert gpu.gpu.as_real(view).address == mirror.address
        before = now


def test_a_mirror_is_made_on_first_use_and_freed_with_its_weights():
    gpu = open_backend("emulator", "bf16")
    idle = gpu.device.allocated
    weights = gpu.zeros((1000,))
    assert gpu.device.allocated == idle + 4000
    gpu.gpu.as_real(weights[:64]), gpu.gpu.as_real(weights[64:])
    assert gpu.device.allocated == idle + 6000
    del weights
    assert gpu.device.allocated == idle
