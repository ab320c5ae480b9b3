"""The pass forward saves only what the pass back will read."""

import tracemalloc
from dataclasses import dataclass

import numpy as np
import pytest

from cnnlab import Model
from cnnlab import layers as L
from cnnlab.api.model import core_of
from cnnlab.backends import cuda
from cnnlab.layers.base import Context, Layer, walk
from cnnlab.layers.chain import backward_all, build_all, forward_all
from tests.devices import use_backend
from tests.simulation.emulator import EmulatedDevice

SHAPE = (4, 4, 8)


@dataclass
class TanhThenScale(Layer, kind="tanh_then_scale"):
    """A user's own layer, which takes a gradient through a layer inside it."""

    trainable: bool = True

    def build(self, shape):
        self.inner = [L.Tanh(name=f"{self.name}.tanh")]
        self.w = self.declare("weight", (1,), 2.0)
        return build_all(self.inner, shape)

    def forward(self, x, ctx):
        h = ctx.ops.to_xp(forward_all(self.inner, ctx.ops.from_xp(x), ctx))
        ctx.save(self, h)
        return self.w.value * h

    def backward(self, dy, ctx):
        (h,) = ctx.restore(self)
        self.w.grad[...] = (dy * h).sum()
        dh = ctx.ops.from_xp(self.w.value * dy)
        return ctx.ops.to_xp(backward_all(self.inner, dh, ctx, need_dx=True))


def every_container():
    def block():
        return [L.Conv(8, 1, bias=False), L.BatchNorm()]

    return [
        *(L.Conv(8, 1), L.ReLU(), TanhThenScale()),
        *(L.Residual([*block(), L.ReLU(), *block()], shortcut=block()), L.ReLU()),
        L.Concat([[L.ChannelScale()], [L.MaxPool(2), L.ConvTranspose(8)], [L.Tanh()]]),
        L.Repeat(1, [L.Conv(8, 1), L.MaxPool(2)]),
        L.Gate([L.GlobalAvgPool(), L.Dense(8), L.Sigmoid()]),
        *(L.Flatten(), L.Dense(8)),
    ]


def model_of(layers, learning, shape=SHAPE, **options):
    """Of the layers with parameters, only those whose numbers are in `learning` learn."""
    for number, layer in enumerate(one for one in walk(layers) if hasattr(one, "trainable")):
        layer.trainable = number in learning
    return Model(layers, shape, **options)


def batch(count, shape=SHAPE):
    rng = np.random.default_rng(0)
    return rng.standard_normal((count, *shape), np.float32), rng.integers(8, size=count)


@pytest.mark.parametrize(
    ("backend", "fuse"), [("numpy", True), ("numpy", False), ("emulator", True), ("gpu", True)]
)
def test_whichever_layer_learns_all_that_is_saved_is_read(monkeypatch, backend, fuse):
    """The gradient is that of a trace, which goes through every layer and keeps everything."""
    options = {"backend": use_backend(monkeypatch, backend), "fuse": fuse}
    contexts, save = [], Context.save
    monkeypatch.setattr(
        Context, "save", lambda ctx, *what: contexts.append(ctx) or save(ctx, *what)
    )
    for number in range(13):
        model = model_of(every_container(), {number}, **options)
        _, found = model.gradients(*batch(2))
        assert not contexts[-1]._saved

        model.trace(*batch(2))
        parameters = core_of(model).parameters
        for name, view in parameters.views(parameters.gradients).items():
            expected = core_of(model).ops.download(view)
            np.testing.assert_allclose(found[name], expected, rtol=1e-4, atol=1e-5, err_msg=name)
            assert expected.any()


def deep(*others: type[Layer]):
    layers = [kind(8, 1) if kind is L.Conv else kind() for kind in (L.Conv, *others) * 12]
    return [*layers, L.GlobalAvgPool(), L.Dense(8)]


@pytest.mark.parametrize("fuse", [True, False])
def test_frozen_layers_save_memory_on_the_cpu(fuse):
    shape, peaks = (32, 32, 8), []
    x, y = batch(32, shape)
    for learning in range(25), {24}:
        model = model_of(deep(L.BatchNorm, L.ReLU), learning, shape, backend="numpy", fuse=fuse)
        core_of(model).ops.release()
        tracemalloc.start()
        model.gradients(x, y)
        peaks.append(tracemalloc.get_traced_memory()[1] / x.nbytes)
        tracemalloc.stop()
    assert peaks[0] > 12 and peaks[1] < 7  # maps


@pytest.mark.parametrize("fuse", [True, False])
def test_a_frozen_convolution_after_one_that_learns_does_not_keep_its_input(monkeypatch, fuse):
    shape, peaks = (8, 8, 8), []
    x, y = batch(8, shape)
    norms = range(1, 25, 2)
    for learning in range(25), norms:
        device = EmulatedDevice()
        monkeypatch.setattr(cuda, "open_gpu", lambda precision, d=device: cuda.CudaBackend(d))
        model_of(deep(L.BatchNorm), learning, shape, backend="cuda", fuse=fuse).gradients(x, y)
        peaks.append(device.peak / x.nbytes)
    assert peaks[1] < peaks[0] - 10  # maps
