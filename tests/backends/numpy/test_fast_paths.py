"""Each fast path of the NumPy backend against the plain way."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cnnlab import Model
from cnnlab import layers as L
from cnnlab.backends.block import Affine, AffineBlock
from cnnlab.backends.geometry import Geometry
from cnnlab.backends.numpy import NumpyBackend, conv, im2col, pooled, scratch, threads, winograd
from cnnlab.layers.base import walk
from cnnlab.model import core_of, fusion
from tests import oracle
from tests.backends.sliding import Case


def by_taps(x, w, dy, geometry):
    """y, dx and dw at stride 1, straight from the definition."""
    (top, left), (height, width), (p, q) = geometry.padding, geometry.input, geometry.output
    frame = np.pad(x, ((0, 0), (top, 3), (left, 3), (0, 0)))
    y, dframe, dw = np.zeros_like(dy), np.zeros_like(frame), np.zeros_like(w)
    for r, s in np.ndindex(geometry.kernel):
        cells = np.s_[:, r : r + p, s : s + q]
        y += frame[cells] @ w[:, r, s].T
        dframe[cells] += dy @ w[:, r, s]
        dw[:, r, s] = np.einsum("npqk,npqc->kc", dy, frame[cells])
    return y, dframe[:, top : top + height, left : left + width], dw


@pytest.mark.parametrize("algorithm", ["narrow winograd", "wide winograd", "im2col"])
@given(
    size=st.tuples(st.integers(3, 45), st.integers(3, 45)) | st.sampled_from([(2, 2), (4, 4)]),
    padding=st.tuples(st.integers(0, 2), st.integers(0, 2)) | st.just((1, 1)),
    count=st.integers(1, 7),
    workers=st.integers(1, 3),
)
def test_convolution_in_small_chunks_on_several_threads(algorithm, size, padding, count, workers):
    geometry = Geometry.of(size, (3, 3), (1, 1), padding if size != (2, 2) else (1, 1))
    generator = np.random.default_rng(0)
    shapes = (count, *size, 3), (2, 3, 3, 3), (count, *geometry.output, 2)
    x, w, dy = (generator.standard_normal(shape) for shape in shapes)
    with pytest.MonkeyPatch.context() as patch, threads.working(workers):
        patch.setattr(winograd, "wins", lambda *_: algorithm != "im2col")
        patch.setattr(winograd, "NARROW", 0 if "wide" in algorithm else 100)
        patch.setattr(winograd, "WIDE_TILES", 40)
        patch.setattr(im2col, "LEAST_PIXELS", 1)
        patch.setattr(threads, "CHUNK_VALUES", 2000)
        dw = np.empty_like(w)
        y, dx = (
            conv.conv(x, w, None, geometry),
            conv.conv_backward(dy, x, w, geometry, dw, None, True),
        )
    for found, expected in zip((y, dx, dw), by_taps(x, w, dy, geometry), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-9)


BLOCKS = {
    "conv relu": [L.Conv(24), L.ReLU()],
    "conv pool": [L.Conv(24, bias=False), L.MaxPool(2)],
    "conv relu pool": [L.Conv(24), L.ReLU(), L.MaxPool(2)],
    "strided conv, overlapping pool": [L.Conv(5, (2, 3), 2), L.ReLU(), L.MaxPool(3, 2, 1)],
    "conv norm relu pool": [L.Conv(24), L.BatchNorm(), L.ReLU(), L.MaxPool(2)],
    "conv norm gelu pool": [L.Conv(24), L.BatchNorm(scale=False), L.GELU(), L.MaxPool(2)],
    "more weights than outputs": [L.MaxPool(4), L.Conv(24, 5), L.BatchNorm(), L.LeakyReLU(0.3)],
    "frozen": [L.Conv(24, trainable=False), L.ReLU(), L.BatchNorm(trainable=False), L.ReLU()],
    "a first layer's pool": [L.Conv(3, 1), L.Conv(8), L.ReLU(), L.MaxPool(2)],
    "the same with a norm": [L.Conv(3, 1), L.Conv(8), L.BatchNorm(), L.ReLU(), L.MaxPool(2)],
    "whole tiles": [L.MaxPool((2, 4), 1), L.Conv(24), L.ReLU(), L.MaxPool(2)],
    "whole tiles, norm": [L.MaxPool((2, 4), 1), L.Conv(24), L.BatchNorm(), L.MaxPool(2)],
    "few outputs to pool": [L.MaxPool(3), L.Conv(4, 1), L.Conv(8, 7), L.BatchNorm(), L.MaxPool(2)],
    "vectors": [L.Flatten(), L.Dense(6), L.BatchNorm(), L.ReLU()],
}


@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize("count", [1, 2, 37])
def test_a_fused_block_equals_its_layers(monkeypatch, block, count):
    monkeypatch.setattr(threads, "CHUNK_VALUES", 5000)
    generator = np.random.default_rng(0)
    x, y = generator.integers(-1, 2, (count, 9, 7, 2)), generator.integers(3, size=count)
    layers = [L.Conv(24, 1), *BLOCKS[block], L.Flatten(), L.Dense(3)]
    fused = Model(layers, x.shape[1:], backend="numpy", precision="fp64")
    monkeypatch.setattr(NumpyBackend, "fuse", lambda *_: None)
    plain = Model(layers, x.shape[1:], backend="numpy", precision="fp64")
    assert any(
        isinstance(layer, fusion.FusedLayer) for layer in walk(core_of(fused).inference_plan)
    )
    assert not any(
        isinstance(layer, fusion.FusedLayer) for layer in walk(core_of(plain).inference_plan)
    )

    # Scales of both signs, and running statistics that are not the initial ones.
    state = {k: generator.standard_normal(v.shape) for k, v in fused.state_dict().items()}
    state = {k: abs(v) if "running_var" in k else v / 10 for k, v in state.items()}
    results = []
    for model in (fused, plain):
        model.load_state_dict(state)
        results.append(model.gradients(x, y)[1] | {"predictions": model.predict(x)})
    for name, expected in results[1].items():
        np.testing.assert_allclose(results[0][name], expected, atol=1e-10, err_msg=name)


def pairs(numbers):
    return st.tuples(numbers, numbers)


def pooled_cases(channels, kernels, outputs):
    def case(count, channels, kernel, padding, output):
        size = tuple(o + k - 1 - 2 * p for o, k, p in zip(output, kernel, padding, strict=True))
        return Case(count, size, channels, kernel, padding=padding, filters=3)

    paddings = pairs(st.integers(0, 2))
    return st.builds(case, st.integers(2, 9), channels, pairs(kernels), paddings, pairs(outputs))


POOLED_CASES = {
    pooled.Patches: pooled_cases(st.integers(1, 4), st.integers(3, 7), st.integers(3, 19)),
    pooled.Tiles: pooled_cases(st.just(5), st.just(3), st.sampled_from(range(4, 52, 4))),
}


@pytest.mark.parametrize("kind", POOLED_CASES)
@given(data=st.data(), workers=st.integers(1, 3), frozen=st.booleans())
def test_a_convolution_into_the_pools_planes(kind, data, workers, frozen):
    case = data.draw(POOLED_CASES[kind])
    pool = Geometry.of(case.geometry.output, (2, 2), (2, 2), "valid")
    generator = np.random.default_rng(0)
    shapes = case.x_shape, case.w_shape, (3,), (case.count, *pool.output, 3)
    x, w, b, dy = (generator.standard_normal(shape) for shape in shapes)
    if kind is pooled.Patches:  # whole numbers make ties, which Winograd's rounding would break
        x, w = x.round(), w.round()
    dw, db = (None, None) if frozen else (np.empty_like(w), np.empty_like(b))

    with pytest.MonkeyPatch.context() as patch, threads.working(workers):
        patch.setattr(winograd, "wins", lambda *_: True)
        patch.setattr(threads, "CHUNK_VALUES", 3000)
        stages = AffineBlock(Affine(w, b, dw, db, case.geometry), pool, function="relu")
        block = NumpyBackend("fp64").fuse(stages)
        y, saved = block.forward(x, training=True, learning=True)
        dx = block.backward(dy, saved, need_dx=True)
        np.testing.assert_array_equal(block.forward(x, training=False, learning=False)[0], y)
        assert isinstance(block._convolution(w, case.geometry, case.count), kind)
    z = oracle.conv(case, x, w, b, np.zeros(case.y_shape))[0]
    halving = Case(case.count, case.geometry.output, len(w), (2, 2), (2, 2))
    pooled_y, dz = oracle.max_pool(halving, np.maximum(z, 0), dy)
    expected = pooled_y, *oracle.conv(case, x, w, b, dz * (z > 0))[1:]
    for found, wanted in zip((y, dx, dw, db), expected, strict=True):
        if found is not None:
            np.testing.assert_allclose(found, wanted, atol=1e-9)


@pytest.mark.parametrize(
    ("layers", "shape"),
    [
        ([L.Conv(1, 7)], (128, 64, 64, 4)),
        ([L.Conv(4, 1), L.Conv(16, 7)], (32, 32, 32, 3)),
        ([L.Conv(2, 7)], (2, 512, 512, 3)),
    ],
    ids=["few filters", "with dx", "large images"],
)
def test_a_convolution_into_planes_takes_no_more_memory(monkeypatch, layers, shape):
    def peak():
        network = [*layers, L.ReLU(), L.MaxPool(2), L.Flatten(), L.Dense(2)]
        model = Model(network, shape[1:], backend="numpy")
        scratch._blocks.clear()  # what an earlier call has left would not be counted
        tracemalloc.start()
        try:
            model.gradients(np.ones(shape, np.float32), np.zeros(shape[0], int))
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    monkeypatch.setenv("CNNLAB_THREADS", "1")
    into_planes = peak()
    monkeypatch.setattr(pooled, "choose", lambda *_: None)
    assert into_planes <= 1.1 * peak()
