"""The fast paths for pointwise and depthwise layers and their blocks, against the plain way."""

from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from cnnlab import Model, Trainer
from cnnlab import layers as L
from cnnlab.backends.geometry import Geometry
from cnnlab.backends.numpy import (
    activations,
    blas,
    channels,
    conv,
    depthwise,
    folded,
    fourier,
    fused_conv,
    fused_norm,
    mlp,
    panels,
    pointwise,
    threads,
)
from tests import oracle
from tests.backends.sliding import Case
from tests.running import assert_same_bits


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


def assert_follows_the_oracle(case, kind, workers):
    generator = np.random.default_rng(0)
    shapes = case.x_shape, case.w_shape, (case.filters,), case.y_shape
    x, w, b, dy = (generator.standard_normal(shape) for shape in shapes)
    assert isinstance(conv.choose(w, case.geometry, case.count), kind)
    dw, db, alone = np.empty_like(w), np.empty_like(b), np.empty_like(w)
    with pytest.MonkeyPatch.context() as patch, threads.working(workers):
        patch.setattr(threads, "CHUNK_VALUES", 500)
        y = conv.conv(x, w, b, case.geometry)
        dx = conv.conv_backward(dy, x, w, case.geometry, dw, db, True)
        conv.conv_backward(dy, x, w, case.geometry, alone, None, False)
        frozen = conv.conv_backward(dy, x, w, case.geometry, None, None, True)
    for found, expected in zip((y, dx, dw, db), oracle.conv(case, x, w, b, dy), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-10)
    np.testing.assert_array_equal(alone, dw)
    np.testing.assert_array_equal(frozen, dx)


@given(
    window=st.tuples(pairs(1, 5), pairs(1, 4), pairs(0, 5) | st.just("same")),
    size=pairs(1, 14),
    dilation=pairs(1, 3),
    by_rows=st.booleans(),
    workers=st.integers(1, 3),
)
def test_depthwise_with_any_window(window, size, dilation, by_rows, workers):
    case = Case(3, size, 5, *window, filters=5, dilation=dilation, groups=5)
    assume(min(case.geometry.output) >= 1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fourier, "wins", lambda *_: False)
        patch.setattr(depthwise, "MANY_CHANNELS", 100 if by_rows else 0)
        assert_follows_the_oracle(case, depthwise.Depthwise, workers)


@given(
    kernel=st.sampled_from([(5, 5), (7, 7), (3, 9), (13, 5), (1, 25)]),
    size=pairs(1, 50),
    depth=st.sampled_from([2, 5, 19]),
    workers=st.integers(1, 3),
)
def test_large_depthwise_kernels_by_fourier(kernel, size, depth, workers):
    case = Case(3, size, depth, kernel, padding="same", filters=depth, groups=depth)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fourier, "POINT_VALUES", 5000)
        assert_follows_the_oracle(case, fourier.Fourier, workers)


@pytest.mark.parametrize("small_kernel", [False, True])
@pytest.mark.parametrize(("depth", "filters"), [(3, 5), (16, 128), (128, 16), (70, 192), (1, 64)])
@pytest.mark.parametrize(
    ("count", "size"), [(1, (1, 1)), (3, (7, 7)), (8, (14, 14)), (1, (1, 521))]
)
def test_pointwise(monkeypatch, count, size, depth, filters, small_kernel):
    monkeypatch.setattr(blas, "has_small_kernel", lambda: small_kernel)
    monkeypatch.setattr(panels, "SMALL_PRODUCT", 300_000)
    monkeypatch.setattr(pointwise, "LEAST_PIXELS", 100)
    case = Case(count, size, depth, (1, 1), filters=filters)
    assert_follows_the_oracle(case, pointwise.Pointwise, workers=2)


def test_each_declines_an_option_that_it_does_not_know():
    @dataclass(frozen=True)
    class Later(Geometry):
        unheard_of: int = 1

    large = vars(Geometry.of((9, 9), (5, 5), (1, 1), "same", groups=4))
    w, single = np.zeros((4, 5, 5, 1)), vars(Geometry.of((9, 9), (1, 1), (1, 1), "same"))
    for value in 1, 2:
        geometry = Later(**large, unheard_of=value)
        assert depthwise.takes(w, geometry) == fourier.wins(w, geometry) == (value == 1)
        assert pointwise.takes(Later(**single, unheard_of=value)) == (value == 1)


def test_exact_gelu_in_float32_is_within_a_millionth():
    x = np.linspace(-8, 8, 20_001, dtype=np.float32)
    expected_y, expected_slopes = oracle.activation("exact_gelu", x.astype(np.float64), 1)
    activations.apply_with_slopes("exact_gelu", y := x.copy(), 0, slopes := np.empty_like(x))
    assert (abs(y - expected_y) <= 1e-6 * abs(x)).all()
    np.testing.assert_allclose(slopes, expected_slopes, rtol=0, atol=1e-6)


def normed(filters, kernel=1, *after, frozen=(), scale=True, **options):
    first = L.Conv(filters, kernel, trainable="conv" not in frozen, **options)
    return [first, L.BatchNorm(scale=scale, trainable="norm" not in frozen), *after]


def two_layers(activation, *after, first=True, second=True, bias=True):
    widen = L.Conv(12, 1, bias=bias, trainable=first)
    return [widen, activation, L.Conv(4, 1, bias=bias, trainable=second), *after]


def residual(layers, shortcut=(), activation="relu"):
    return [L.Residual(layers, list(shortcut)), activation]


NORM, FOLDED, MLP = fused_norm.FusedNorm, folded.FoldedNorm, mlp.FusedMlp
BOTTLENECK = normed(2, 1, "relu") + normed(1, 3, "relu") + normed(4)
GATE = L.Gate(["global_avgpool", L.Dense(2), "silu", L.Dense(4), "hardsigmoid"])
BLOCKS = {
    **{
        f"depthwise, {one.function}": (NORM, normed(4, 3, one, groups=4))
        for one in (L.ReLU6(), L.SiLU(), L.HardSwish(), L.Tanh(), L.LeakyReLU(0.3))
    },
    "depthwise, halving": (NORM, normed(4, 5, "relu", stride=2, groups=4, bias=False)),
    "depthwise, large": (NORM, normed(4, 7, groups=4, scale=False)),
    "narrowing": (NORM, normed(3)),
    "narrowing, frozen norm": (NORM, normed(3, 1, "silu", frozen=["norm"])),
    "norm alone": (NORM, ["batchnorm", L.GELU(exact=True)]),
    "widening": (FOLDED, normed(16, 1, "relu6")),
    "widening, nothing after": (FOLDED, normed(17, bias=False, scale=False)),
    "widening, frozen filters": (FOLDED, normed(16, 1, "silu", frozen=["conv"])),
    "widening, frozen norm": (FOLDED, normed(16, 1, "relu", frozen=["norm"])),
    "bottleneck": (FOLDED, residual(BOTTLENECK)),
    "bottleneck, silu": (FOLDED, residual(BOTTLENECK, normed(4), "silu")),
    "residual": (NORM, residual(normed(4, 3, stride=2), [L.MaxPool(2, 2, "same")])),
    "residual, norm first": (NORM, residual(["batchnorm", "relu", "batchnorm"], [], "hardswish")),
    "frozen": (fused_conv.FusedConv, residual(normed(4, frozen=["conv", "norm"]), [], "silu")),
    "conv and gelu": (fused_conv.FusedConv, [L.Conv(5), L.GELU(), L.Conv(5, 1), L.Sigmoid()]),
    "mlp": (MLP, two_layers(L.GELU(exact=True), L.ChannelScale())),
    "mlp, bare": (MLP, two_layers(L.ReLU(), bias=False)),
    "mlp, only its scale learns": (
        MLP,
        two_layers("silu", "channel_scale", first=False, second=False),
    ),
    "mlp, only its start learns": (
        MLP,
        two_layers("tanh", L.ChannelScale(trainable=False), second=False),
    ),
    "gate": (NORM, [*normed(4, 3, groups=4), GATE]),
}


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(threads, "CHUNK_VALUES", 700)
    monkeypatch.setattr(channels, "RUN_PIXELS", 30)
    monkeypatch.setattr(pointwise, "LEAST_PIXELS", 1)


def trained(layers, count, fuse=True, precision="fp64", start=()):
    """After two steps: its tensors, running statistics included, and what it predicts."""
    generator = np.random.default_rng(0)
    x, y = generator.standard_normal((count, 8, 7, 4)), generator.integers(3, size=count)
    network = [*start, *layers, "flatten", L.Dense(3, init="uniform")]
    model = Model(network, x.shape[1:], backend="numpy", precision=precision, fuse=fuse)
    state = model.state_dict()
    for name in (name for name in state if state[name].ndim == 1):  # scales of both signs
        state[name] = generator.uniform(0.5 if "var" in name else -1, 1, state[name].shape)
    model.load_state_dict(state)
    Trainer(model, {"name": "sgd", "lr": 0.01}, count).fit(x, y, epochs=2)
    return model.state_dict() | {"predictions": model.predict(x)}


@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize(
    ("count", "start"), [(1, [L.Conv(4, 1)]), (7, [L.Conv(4, 1)]), (5, [])], ids=["1", "7", "no_dx"]
)
def test_a_fused_block_trains_like_its_layers(monkeypatch, small_chunks, block, count, start):
    (kind, layers), ran = BLOCKS[block], []
    forward = kind.forward
    monkeypatch.setattr(kind, "forward", lambda *given: ran.append(kind) or forward(*given))
    found = trained(layers, count, start=start)
    assert ran
    for name, expected in trained(layers, count, fuse=False, start=start).items():
        np.testing.assert_allclose(found[name], expected, atol=1e-10, err_msg=name)


@pytest.mark.parametrize("workers", [1, 3])
def test_all_of_them_repeat_bit_for_bit(monkeypatch, small_chunks, workers):
    monkeypatch.setenv("CNNLAB_THREADS", str(workers))
    chosen = "depthwise, large", "bottleneck", "mlp", "gate"
    layers = [layer for name in chosen for layer in (*BLOCKS[name][1], "layernorm")]
    assert_same_bits(*(trained(layers, 9, precision="fp32") for _ in range(2)))


@pytest.mark.parametrize("filters", [3, 16], ids=["measured", "folded"])
def test_statistics_when_the_mean_dwarfs_the_spread(small_chunks, filters):
    x, variances = np.random.default_rng(0).normal(1e3, 1, (8, 8, 8, 4)).astype(np.float32), []
    for precision in "fp32", "fp64":
        layers = [L.Conv(filters, 1), L.BatchNorm(momentum=1), "global_avgpool"]
        model = Model(layers, x.shape[1:], backend="numpy", precision=precision)
        Trainer(model, "sgd", 8).fit(x, np.zeros(8, int))
        variances.append(model.state_dict()["batchnorm1.running_var"])
    np.testing.assert_allclose(*variances, rtol=1e-3)
