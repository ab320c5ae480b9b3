"""What surrounds the kernels: their choice, the checks before them, and what is kept between."""

import gc
import re
from dataclasses import dataclass
from typing import get_args

import numpy as np
import pytest

from cnnlab import Model, Trainer
from cnnlab import layers as L
from cnnlab.api.model import core_of
from cnnlab.backends.block import Affine, Block, MaxPool
from cnnlab.backends.cpu import CpuBackend, build, plans, structures
from cnnlab.backends.cpu.runtime import Arena, Cpu
from cnnlab.backends.geometry import Geometry
from cnnlab.backends.types import Function, Segment, Tick
from cnnlab.config import load_config
from cnnlab.layers.base import walk
from cnnlab.optim import Optimizer
from tests.devices import kernels


@pytest.fixture(autouse=True)
def ops():
    return CpuBackend(kernels())


@pytest.fixture
def calls(monkeypatch):
    """The names of the kernels that run."""
    names = []

    def run(cpu, kernel, *arguments, run=Cpu.run):
        names.append(kernel)
        run(cpu, kernel, *arguments)

    monkeypatch.setattr(Cpu, "run", run)
    return names


LAYERS = [L.Conv(24), L.BatchNorm(), L.ReLU(), L.Conv(24), L.ReLU(), L.GlobalAvgPool(), L.Dense(2)]
X, Y = np.random.default_rng(0).standard_normal((4, 16, 16, 3)), [0, 1, 0, 1]


def new_model(layers=LAYERS, **options):
    return Model(layers, X.shape[1:], backend="numpy", **options)


# ---- What runs ----


@pytest.mark.parametrize(
    ("options", "setting", "note"),
    [
        ({}, "", r"numpy in fp32 \((AVX-512|AVX2|NEON) kernels, \d+ threads?\)$"),
        ({"fuse": False}, "", r"numpy in fp32 \(plain NumPy\)$"),
        ({"precision": "fp64"}, "", r"numpy in fp64 \(plain NumPy\)$"),
        ({}, "none", r".*\(plain NumPy\); no compiled kernels because CNNLAB_KERNELS is none"),
    ],
)
def test_the_note_says_what_runs(monkeypatch, calls, options, setting, note):
    monkeypatch.setenv("CNNLAB_KERNELS", setting)
    model = new_model(**options)
    Trainer(model, "adam").fit(X, Y)
    model.predict(X)
    assert re.match(note, core_of(model).backend_note) and model.backend == "numpy"
    assert bool(calls) == ("plain" not in note)


def test_a_norm_between_two_convolutions_takes_no_pass_of_its_own(calls):
    block = [L.Conv(16, bias=False), L.BatchNorm(), L.GELU()]
    model = new_model([*block, *block, L.MaxPool(2), L.Conv(2, 8, padding="valid"), L.Flatten()])
    model.gradients(X, Y)
    assert not [name for name in calls if name.startswith("pointwise")]


def test_kernels_decline_an_option_that_they_do_not_know(ops):
    @dataclass(frozen=True)
    class Later(Geometry):
        unheard_of: int = 1

    w = np.zeros((32, 3, 3, 32), np.float32)
    for value in 1, 2:
        g = Later(**vars(Geometry.of((16, 16), (3, 3), (1, 1), "same")), unheard_of=value)
        for stage in Affine(w, None, None, None, g), MaxPool(g):
            assert (ops.fuse(Block((stage,))) is not None) == (value == 1)
        problem = plans.Problem(g, 8, 32, 32, True, False, 16, 2)
        assert any(takes(problem) for takes in plans.KERNELS.values()) == (value == 1)


@pytest.mark.parametrize("network", ["cnn4", "vgg16", "resnet18_imagenet"])
@pytest.mark.parametrize("images", [1, 32])
def test_no_layer_leaves_one_of_16_threads_without_a_band(network, images):
    for layer in walk(load_config(network)[0].network.layers):
        if isinstance(layer, L.Conv):
            sizes = images, layer.input_shape[2], layer.filters
            plan = plans.convolution(
                plans.Problem(layer.geometry, *sizes, True, False, 16, 16)
            ).plan
            bands = -(-images // plan.band_images) * -(-plan.down.output // plan.band_rows)
            assert plan.together or bands >= 16, layer.name


# ---- Python and C++ must agree ----


def source():
    files = sorted([*build.SOURCE.glob("*.cpp"), *build.SOURCE.glob("*.h")])
    return "\n".join(file.read_text(encoding="utf-8") for file in files)


def test_every_signature_is_that_of_the_source():
    def word(parameter):
        kind = parameter.replace("const", "").split("*")[0].split()[0]
        if "*" not in parameter:
            return kind.lower()
        return kind if kind in structures.TYPES and kind != "float" else "array"

    exports = re.findall(r"^EXPORT \w+ (\w+)\(([^)]*)\)", source(), re.MULTILINE)
    found = {name: " ".join(map(word, filter(None, given.split(",")))) for name, given in exports}
    assert found == structures.SIGNATURES


def test_the_activations_are_numbered_alike():
    names = re.search(r"enum class Function : Int {(.*?)}", source(), re.DOTALL)[1]
    assert re.findall(r"\w+", names) == ["identity", *get_args(Function)]


def floats(*shape):
    return np.ones(shape, np.float32)


def read_only(array):
    array.flags.writeable = False
    return array


G = Geometry.of((4, 4), (3, 3), (1, 1), "same")
W, MAP = floats(2, 3, 3, 2), floats(1, 4, 4, 2)
ROW, ORDER = floats(2), np.arange(3, dtype=np.int32)
MISUSES = {
    "a map of another size": lambda ops: ops.conv(floats(1, 4, 3, 2), W, None, G),
    "other channels": lambda ops: ops.conv(floats(1, 4, 4, 3), W, None, G),
    "another kernel": lambda ops: ops.conv(MAP, floats(2, 1, 1, 2), None, G),
    "a short bias": lambda ops: ops.conv(MAP, W, floats(1), G),
    "float64": lambda ops: ops.conv(MAP.astype(float), W, None, G),
    "the other byte order": lambda ops: ops.conv(MAP.astype(">f4"), W, None, G),
    "a view with gaps": lambda ops: ops.conv(floats(1, 4, 4, 4)[..., ::2], W, None, G),
    "no images": lambda ops: ops.conv(MAP[:0], W, None, G),
    "fewer images in x": lambda ops: ops.conv_backward(
        floats(2, 4, 4, 2), MAP, W, G, W + 0, None, True
    ),
    "a read-only result": lambda ops: ops.conv_backward(
        MAP, MAP, W, G, read_only(W + 0), None, True
    ),
    "another pool's winners": lambda ops: ops.max_pool_backward(MAP, np.zeros(3, np.uint16), G),
    "unequal terms": lambda ops: ops.add(MAP, floats(1, 4, 4, 1)),
    "unequal parts": lambda ops: ops.concat([MAP, floats(1, 4, 3, 2)]),
    "too wide a split": lambda ops: ops.split(MAP, [2, 1]),
    "a segment past the end": lambda ops: ops.sgd(
        ROW, ROW, None, [Segment(0, 3, 1, 0)], Tick(), 0, 0
    ),
    "a row past the end": lambda ops: ops.gather_inputs(MAP, ORDER, 2, Tick(), ROW, ROW, None),
    "an order that is too short": lambda ops: ops.gather_inputs(
        MAP, ORDER[:1], 2, Tick(), ROW, ROW, None
    ),
}


@pytest.mark.parametrize("misuse", MISUSES)
def test_no_kernel_gets_an_array_that_it_does_not_expect(ops, calls, misuse):
    with pytest.raises((ValueError, IndexError)):
        MISUSES[misuse](ops)
    assert not calls


# ---- Accuracy at the edges ----


def test_a_fused_norm_keeps_its_digits_where_the_mean_dwarfs_the_spread():
    layers = [L.Conv(4, 1), L.BatchNorm(momentum=1), L.Flatten(), L.Dense(2)]
    variances = []
    for precision in "fp32", "fp64":
        model = new_model(layers, precision=precision)
        model.load_state_dict(model.state_dict() | {"conv1.bias": np.full(4, 1e4)})
        Trainer(model, "sgd").step(X, Y, lr=0)
        variances.append(model.state_dict()["batchnorm1.running_var"])
    np.testing.assert_allclose(*variances, rtol=1e-4)


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_the_averages_of_a_gradient_that_stops_reach_zero(ops, optimizer):
    weights, gradients, segments = floats(2), 0 * floats(2), [Segment(0, 2, 1.0, 0.0)]
    mean, square = 1e-36 * floats(2), 1e-36 * floats(2)
    for step in range(1, 101):
        if optimizer == "sgd":
            ops.sgd(weights, gradients, mean, segments, Tick(step), 0.9, False)
        else:
            ops.adam(weights, gradients, mean, square, segments, Tick(step), (0.9, 0.9), 1, False)
    assert not mean.any() and (optimizer == "sgd" or not square.any())
    assert np.float32(1e-38) / np.float32(10) > 0  # the caller's own arithmetic is as it was


# ---- What is kept ----

CHANGES = {
    **{kind: lambda model, kind=kind: Trainer(model, kind).fit(X, Y) for kind in Optimizer.kinds},
    "statistics": lambda model: Trainer(model, "sgd").step(X, Y, lr=0),
    "loading": lambda model: model.load_state_dict(new_model(seed=1).state_dict()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_filters_are_prepared_once_and_never_outlive_their_weights(calls, change):
    model, fresh = new_model(), new_model()
    before = model.predict(X)
    assert "direct_filters" in calls
    calls.clear()
    np.testing.assert_array_equal(model.predict(X), before)
    assert not [name for name in calls if name.endswith("filters")]
    CHANGES[change](model)
    fresh.load_state_dict(model.state_dict())
    np.testing.assert_array_equal(model.predict(X), fresh.predict(X))
    assert (model.predict(X) != before).any()


@pytest.mark.parametrize("optimizer", Optimizer.kinds)
def test_a_callback_predicts_with_the_newest_weights(optimizer):
    layers = [one for one in LAYERS if one.kind != "batchnorm"]
    model, fresh, seen = new_model(layers), new_model(layers), []

    def compare(trainer, row):
        seen.append(model.predict(X))
        fresh.load_state_dict(model.state_dict())
        np.testing.assert_array_equal(seen[-1], fresh.predict(X))

    Trainer(model, optimizer).fit(X, Y, epochs=2, callbacks=[compare])
    assert (seen[0] != seen[1]).any()


def test_nothing_is_kept_for_the_blocks_of_one_call():
    model = new_model()
    model.embed(X)
    gc.collect()
    assert not core_of(model).ops.cpu.prepared


def test_steps_keep_their_memory_and_a_fit_gives_it_back():
    model = new_model()
    trainer, memory = Trainer(model, "sgd"), core_of(model).ops.cpu._memory
    trainer.step(X, Y)
    blocks = [id(block) for block in memory.arena._blocks]
    trainer.step(X, Y)
    assert blocks and blocks == [id(block) for block in memory.arena._blocks]
    trainer.fit(X, Y)
    assert not memory.arena._blocks and not memory.workspace.size
    with pytest.raises(ZeroDivisionError):
        trainer.fit(X, Y, validation=(X, Y), callbacks=[lambda trainer, row: 1 / 0])
    assert not memory.arena._blocks and not core_of(model).ops.cpu.prepared


def test_models_share_their_idle_memory_whatever_their_threads(monkeypatch):
    sizes = []
    for threads in "1", "1", "4":
        monkeypatch.setenv("CNNLAB_THREADS", threads)
        model = new_model()
        np.testing.assert_allclose(model.predict(X), new_model(fuse=False).predict(X), atol=1e-5)
        sizes.append(core_of(model).ops.cpu._memory.arena._blocks[:])
    assert sizes[0] and [id(block) for block in sizes[0]] == [id(block) for block in sizes[1]]


def test_filters_that_were_prepared_during_an_update_do_not_outlast_it(monkeypatch):
    model, fresh = new_model(), new_model()

    def run(cpu, kernel, *arguments, run=Cpu.run):
        if kernel == "sgd":
            model.predict(X)  # as another thread might
        run(cpu, kernel, *arguments)

    monkeypatch.setattr(Cpu, "run", run)
    Trainer(model, "sgd").step(X, Y)
    fresh.load_state_dict(model.state_dict())
    np.testing.assert_array_equal(model.predict(X), fresh.predict(X))


def test_an_own_layer_may_return_an_array_at_an_odd_address(ops):
    odd = np.frombuffer(bytes(1) + MAP.tobytes(), np.float32, offset=1).reshape(MAP.shape)
    np.testing.assert_array_equal(ops.add(ops.from_xp(odd), MAP), 2 * MAP)


def test_memory_is_used_again_only_when_every_view_has_gone():
    arena = Arena()
    view = arena.empty((100, 100), np.float32).reshape(-1)[5:]
    start = view.ctypes.data - 20
    assert start % 64 == 0 and arena.empty((100, 100), np.float32).ctypes.data != start
    del view
    assert arena.empty((90, 100), np.float32).ctypes.data == start
