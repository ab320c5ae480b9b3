"""Each instruction set against the plain ops in float64, on seeded random shapes and cuts.

scripts/check_kernels.py also runs this file under the sanitizers and under qemu, without
conftest.py. Every array has its exact size and starts as NaN, so a stray access shows.
"""

import os

import numpy as np
import pytest

from cnnlab import Model, Trainer
from cnnlab import layers as L
from cnnlab.backends.augmentation import Augment
from cnnlab.backends.cpu import CpuBackend, layers, library, plans
from cnnlab.backends.cpu.runtime import Cpu
from cnnlab.backends.geometry import Geometry
from cnnlab.backends.numpy import NumpyBackend
from cnnlab.backends.types import IGNORED, LossOptions, Tally, Tick
from cnnlab.support.errors import OptionError

CASES = int(os.environ.get("CNNLAB_TEST_CASES", "100"))
PLAIN = NumpyBackend("fp64")
ACTIVATIONS = [
    *(L.ReLU(), L.ReLU(), L.ReLU(), L.LeakyReLU(0.2), L.LeakyReLU(-0.5), L.ReLU6(), L.GELU()),
    *(L.GELU(exact=True), L.SiLU(), L.HardSwish(), L.Sigmoid(), L.HardSigmoid(), L.Tanh()),
]


class Draws:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def number(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def pair(self, low, high):
        return self.number(low, high), self.number(low, high)

    def channels(self):
        return self.pick(1, 3, 16, 32, self.number(2, 20), self.number(17, 70))

    def normal(self, *shape):
        return self.rng.standard_normal(shape, np.float32)


@pytest.fixture(params=library.available())
def instruction_set(request, monkeypatch):
    monkeypatch.setenv("CNNLAB_KERNELS", request.param)


@pytest.fixture
def draws(instruction_set, monkeypatch, seed):
    """It also draws the number of threads and each plan's bands, and makes memory unforgiving."""
    draws = Draws(seed)
    monkeypatch.setenv("CNNLAB_THREADS", str(draws.pick(1, 2, 3, 5)))

    def spoiled(cpu, shape, dtype=np.float32):
        return np.full(shape, np.nan if dtype == np.float32 else 999, dtype)

    def run(cpu, *arguments, run=Cpu.run):
        # NumPy would hand a smaller block out again, with the sanitizer's marks still on it.
        cpu._memory.call.common_taken = 2048
        cpu._memory.call.threads = cpu.threads
        cpu._memory.grow_workspace()
        cpu._memory.workspace.memory[...] = 255
        run(cpu, *arguments)

    def cut(problem, pixels, is_padded, together=False, tile=1, cut=plans._cut):
        own = Draws([seed, problem.channels, problem.filters])
        plan = cut(problem, own.pick(1, 30, 200, 10_000), is_padded, False, tile)
        plan.together = own.pick(False, True)
        return plan

    monkeypatch.setattr(Cpu, "empty", spoiled)
    monkeypatch.setattr(Cpu, "run", run)
    monkeypatch.setattr(plans, "_cut", cut)
    if draws.pick(False, True):
        monkeypatch.setattr(plans, "_winograd_cost", lambda problem: 0)
    if draws.pick(False, False, True):
        monkeypatch.setattr(plans, "_pads", lambda problem: False)
    for choose in "convolution", "max_pool":
        monkeypatch.setattr(plans, choose, getattr(plans, choose).__wrapped__)
    yield draws
    CpuBackend(library.load()).release()


def each_seed(share=1.0):
    return pytest.mark.parametrize("seed", range(max(round(CASES * share), 1)))


def assert_close(found, expected, tolerance=1e-5, size=0.0, name=""):
    assert found.shape == expected.shape and found.dtype == np.float32, name
    size = max(np.abs(expected).max(), size)
    assert np.abs(found - expected).max() <= tolerance * size, name


def exact(*arrays):
    return [array.astype(np.float64) for array in arrays]


def test_there_is_a_library_for_this_processor():
    assert library.available() == library.runnable()


def random_geometry(draws):
    """With the channels and the filters."""
    kind = draws.pick("square", "square", "depthwise", "grouped", "tiling", "any")
    channels, filters, groups = draws.channels(), draws.channels(), 1
    kernel, stride, dilation = draws.pair(1, 5), draws.pair(1, 3), draws.pick((1, 1), (2, 3))
    size = draws.pair(1, 22)
    padding = draws.pick("same", "valid", "full", draws.pair(0, 6))
    if kind == "square":
        kernel, stride, dilation = draws.pick((3, 3), (5, 5)), (1, 1), (1, 1)
    elif kind == "depthwise":
        filters = groups = channels
        kernel = draws.pick(kernel, (3, 3), (5, 5), (7, 7))
        dilation = draws.pick(dilation, (1, 1))
    elif kind == "grouped":
        groups = draws.number(2, 4)
        channels, filters = groups * draws.number(1, 18), groups * draws.number(1, 18)
    elif kind == "tiling":
        kernel = stride = draws.pick((1, 1), (1, 1), (2, 2), (3, 2))
        size, padding, dilation = (size[0] * kernel[0], size[1] * kernel[1]), "valid", (1, 1)
        channels = draws.pick(channels, 128, 150)
    geometry = Geometry.of(size, kernel, stride, padding, dilation, groups)
    return (geometry, channels, filters) if min(geometry.output) > 0 else random_geometry(draws)


@each_seed(3)
def test_a_convolution(draws):
    ops = CpuBackend(library.load())
    g, channels, filters = random_geometry(draws)
    images = draws.pick(1, 2, 3, 7)
    x, dy = draws.normal(images, *g.input, channels), draws.normal(images, *g.output, filters)
    w, b = draws.normal(filters, *g.kernel, channels // g.groups), draws.normal(filters)
    assert_close(ops.conv(x, w, b, g), PLAIN.conv(*exact(x, w, b), g))

    dw, db = np.full_like(w, np.nan), np.full_like(b, np.nan)
    right_dw, right_db = exact(dw, db)
    right_dx = PLAIN.conv_backward(*exact(dy, x, w), g, right_dw, right_db, True)
    dx = ops.conv_backward(dy, x, w, g, dw, db, True)
    assert_close(dx, right_dx)
    assert_close(dw, right_dw)
    assert_close(db, right_db, size=1)

    alone = np.full_like(w, np.nan)
    assert ops.conv_backward(dy, x, w, g, alone, None, False) is None
    np.testing.assert_array_equal(alone, dw)
    np.testing.assert_array_equal(ops.conv_transpose(dy, w, None, g), dx)


@each_seed(0.3)
def test_a_matrix_product(draws):
    rows, depth, columns = (draws.pick(1, 64, draws.number(2, 300)) for _ in range(3))
    a = draws.pick(draws.normal(rows, depth), draws.normal(depth, rows).T)
    b = draws.pick(draws.normal(depth, columns), draws.normal(columns, depth).T)
    assert_close(
        layers.matmul(CpuBackend(library.load()).cpu, a, b), np.matmul(*exact(a, b)), size=1
    )


def random_layers(draws, channels, depth=0):
    def maybe(*layers):
        return draws.pick([], [draws.pick(*layers)], [draws.pick(*layers)])

    def conv(filters, **options):
        options |= {"bias": draws.pick(True, False), "trainable": draws.pick(*[True] * 5, False)}
        return L.Conv(filters, draws.pick(1, 3, 3, 5), **options)

    def norm():  # with a tiny eps, a map of two values would blow up any float32's rounding
        return L.BatchNorm(
            eps=0.05, scale=draws.pick(True, False), trainable=draws.pick(*[True] * 3, False)
        )

    def pool():
        return L.MaxPool(*draws.pick((2,), (2,), (2,), (3, 2, 1), (2, 3, "same"), ((1, 2), 1)))

    filters = draws.pick(4, 16, draws.number(2, 40))
    activation = maybe(*ACTIVATIONS)
    same = [conv(channels), *maybe(norm())]
    match draws.pick("block", "block", "pool first", "depthwise", "residual", "gate", "other"):
        case "block":
            first = conv(filters, stride=draws.pick(1, 1, 2))
            return [first, *maybe(norm()), *activation, *maybe(pool())], filters
        case "pool first":
            return [conv(filters), pool(), norm(), *activation], filters
        case "depthwise":
            return [conv(channels, groups="depthwise"), *maybe(norm()), *activation], channels
        case "residual":
            main = [conv(filters), *maybe(norm()), *maybe(*ACTIVATIONS), *same]
            main = draws.pick(main, main, same, [norm()], [norm(), L.SiLU(), conv(channels)])
            return [L.Residual(main, draws.pick([], same)), *activation], channels
        case "gate":
            return [L.Gate([L.GlobalAvgPool(), L.Dense(channels), L.Sigmoid()])], channels
    groups = draws.pick(*(g for g in range(1, channels + 1) if channels % g == 0))
    return draws.pick(
        ([L.GroupNorm(groups, eps=0.1), L.ChannelScale(0.7)], channels),
        ([L.LayerNorm(eps=0.1), L.Dropout(0.3)], channels),
        ([norm(), *activation, *maybe(pool())], channels),
        ([L.AvgPool(3, draws.pick(1, 2, 4), 1), *activation], channels),
        ([L.Upsample(draws.pick(2, 3), draws.pick("nearest", "bilinear"))], channels),
        ([L.ConvTranspose(filters, draws.pick(2, 3)), *activation], filters),
        ([L.Concat([[], [conv(filters)]])], channels + filters),
    )


def random_models(draws):
    """The same network on the kernels and in float64, with weights of no special value."""
    shape = (*draws.pair(5, 13), draws.pick(1, 3, 16))
    layers, channels = [L.Conv(shape[2], 1)], shape[2]
    for _ in range(draws.number(1, 3)):
        more, channels = random_layers(draws, channels)
        layers += more
    layers += [
        L.Flatten(),
        L.Dense(18),
        *draws.pick([], [L.BatchNorm(eps=1), L.Tanh()]),
        L.Dense(3),
    ]
    try:
        models = [Model(layers, shape, "quadratic", "numpy", p) for p in ("fp32", "fp64")]
    except OptionError:  # the map has become too small
        return random_models(draws)
    state = models[0].state_dict()
    for name, values in state.items():
        if name.endswith("running_var"):
            values += np.abs(draws.normal(*values.shape))
        elif values.ndim == 1:
            values += draws.normal(*values.shape) * (1 if name.endswith("weight") else 0.3)
    for model in models:
        model.load_state_dict(state)
    return models


def smooth_batch(draws, model):
    """One that is not at a ReLU's bend or a pool's tie, where rounding changes the gradient."""
    while True:
        x = draws.normal(draws.pick(1, 2, 5), *model.input_shape)
        y, nudge = draws.normal(len(x), 3), 2e-5 * draws.normal(*x.shape).astype(np.float64)
        before, at, after = (model.gradients(x + way * nudge, y)[1] for way in (-1, 0, 1))
        size = max(np.abs(gradient).max() for gradient in at.values())
        if all(np.abs(before[k] + after[k] - 2 * at[k]).max() < 2e-6 * size for k in at):
            return x, y, at, size


@each_seed(2)
def test_a_network(draws):
    ours, plain = random_models(draws)
    x, y, expected, size = smooth_batch(draws, plain)
    for name, gradient in ours.gradients(x, y)[1].items():
        assert_close(gradient, expected[name], 1e-4, size=0.1 * size, name=name)
    for _ in range(2):  # the second finds the filters prepared
        assert_close(ours.predict(x), plain.predict(x), 5e-5, size=1)
    for model in ours, plain:
        Trainer(model, "sgd").step(x, y, lr=0)
    for name, values in plain.state_dict().items():  # the running averages have moved
        assert_close(ours.state_dict()[name], values, 5e-5, size=1, name=name)


@each_seed(0.3)
def test_the_updates(draws):
    optimizer = draws.pick(
        {"name": "sgd"},
        {"name": "sgd", "momentum": 0.9, "nesterov": draws.pick(True, False)},
        {"name": draws.pick("adam", "adamw"), "eps": 1e-3},
        {"name": "rmsprop", "momentum": draws.pick(0, 0.5), "eps": 1e-2},
    )
    groups = [{"match": "*.bias", "lr_factor": 2, "decay_factor": 0}]
    optimizer |= {"lr": 0.01, "weight_decay": 0.1, "groups": groups}
    layers = [L.Dense(draws.number(1, 300)), L.Tanh(), L.Dense(2)]
    x, y, states = draws.normal(12, draws.number(1, 90)), draws.normal(12, 2), []
    for precision in "fp32", "fp64":
        model = Model(layers, x.shape[1:], "mse", "numpy", precision)
        Trainer(model, optimizer, 4, clip_norm=1, average=0.5).fit(x, y)
        states.append(model.state_dict())
    for name, expected in states[1].items():
        assert_close(states[0][name], expected, size=0.5, name=name)


@each_seed(0.3)
def test_gathering_a_batch(draws):
    shape = (9, *draws.pair(4, 30), draws.pick(1, 3, 5))
    images = draws.pick(draws.rng.integers(256, size=shape, dtype=np.uint8), draws.normal(*shape))
    moves = draws.pick(True, False), draws.pick(0, 3), draws.pick("zero", "reflect")
    augment = Augment(*moves, draws.pick(0, 3), draws.pick(None, 0.3), draws.pick(False, True))
    order, settings = draws.rng.permutation(9).astype(np.int32), draws.normal(2, shape[3])
    for how in augment, None:
        which = order, 6, Tick(epoch=1, position=2)
        found = CpuBackend(library.load()).gather_inputs(images, *which, *settings, how, 7)
        assert_close(found, PLAIN.gather_inputs(images, *which, *exact(*settings), how, 7))


@each_seed(0.3)
def test_the_loss_of_masks(draws):
    classes = draws.pick(2, 5, 21, 255)
    logits = draws.pick(1, 30) * draws.normal(2, *draws.pair(1, 20), classes)
    masks = draws.rng.integers(classes, size=logits.shape[:3], dtype=np.uint8)
    masks[draws.rng.random(masks.shape) < 0.2] = IGNORED
    weights, smoothing = draws.pick(None, np.abs(draws.normal(classes))), draws.pick(0, 0.1)
    options, results = LossOptions("cross_entropy", smoothing, weights), []
    for ops in CpuBackend(library.load()), PLAIN:
        tally = Tally(np.zeros(4), Tick())
        results += [
            ops.pixel_loss(options, logits.astype(ops.dtype), masks, 2, False, tally),
            tally,
        ]
    assert_close(results[0], results[2], size=1)
    np.testing.assert_allclose(results[1].totals, results[3].totals, rtol=1e-5, atol=1e-6)
