"""A small block of each modern family trains on the GPU as it does on NumPy."""

from functools import partial

import numpy as np
import pytest

from cnnlab import Model, Trainer, optim
from cnnlab import layers as L
from cnnlab.api.model import core_of
from cnnlab.backends import cuda
from scripts.benchmarks.launches import Recorder
from tests.backends.cuda.small_run import calls_of, outcome
from tests.devices import use_backend
from tests.running import hand_over


def normed(filters, kernel, *after, **options):
    return [L.Conv(filters, kernel, bias=False, **options), L.BatchNorm(), *after]


def inverted(phi, kernel, stride=1, gate=()):
    """Widens, filters each channel by itself, and narrows again."""
    depthwise = normed(16, kernel, phi(), stride=stride, groups="depthwise")
    return [*normed(16, 1, phi()), *depthwise, *gate, *normed(8, 1)]


def excite(phi, last):
    return [L.Gate([L.GlobalAvgPool(), L.Dense(4), phi(), L.Dense(16), last()])]


CONVNEXT = [L.Conv(8, 7, groups="depthwise"), L.LayerNorm(), L.Conv(16, 1), L.GELU(exact=True)]
BLOCKS = {
    "mobilenet_v2": [L.Residual(inverted(L.ReLU6, 3))],
    "mobilenet_v3": inverted(L.HardSwish, 5, 2, excite(L.ReLU, L.HardSigmoid)),
    "efficientnet": [L.Residual(inverted(L.SiLU, 3, 1, excite(L.SiLU, L.Sigmoid)), drop=0.25)],
    "convnext": [L.Residual([*CONVNEXT, L.Conv(8, 1), L.ChannelScale(0.5)], drop=0.25)],
    "densenet": [L.Repeat(2, [L.Concat([[], [L.BatchNorm(), L.ReLU(), L.Conv(8, bias=False)]])])],
    "resnext": [L.Residual([*normed(16, 3, L.ReLU(), groups=4), *normed(8, 1)]), L.ReLU()],
}

# The emulator compiles each kernel anew for each precision, so it gets only some of the pairs.
EMULATED = ["bf16", "bf16", "bf16", "fp32", "fp32", "fp16"]
CASES = [("emulator", *pair) for pair in zip(BLOCKS, EMULATED, strict=True)]
CASES += [("gpu", name, precision) for name in BLOCKS for precision in ("fp32", "bf16", "fp16")]

X = np.random.default_rng(0).standard_normal((8, 4, 4, 8))
Y = np.arange(8)


def trainer(name, backend, precision):
    model = Model(
        [*BLOCKS[name], L.Flatten(), L.Dense(8)], X.shape[1:], backend=backend, precision=precision
    )
    return Trainer(model, optim.SGD(0.01, 0.9), 8)


def moved(training, epochs):
    before = core_of(training.model).ops.download(core_of(training.model).parameters.weights)
    training.fit(X, Y, epochs=epochs)
    return core_of(training.model).ops.download(core_of(training.model).parameters.weights) - before


@pytest.mark.parametrize(("device", "name", "precision"), CASES)
def test_it_trains_like_numpy_in_a_graph_and_resumes(monkeypatch, device, name, precision):
    backend = use_backend(monkeypatch, device, precision)
    ours, theirs = trainer(name, backend, precision), trainer(name, "numpy", "fp64")
    ops = core_of(ours.model).ops
    captures = calls_of(monkeypatch, ops.device, "capture")
    found, expected = moved(ours, 3), moved(theirs, 3)
    assert len(captures) == 1

    # As in the doctor's check of ReLUs: rounding flips a share ε of them.
    tolerance = 1e-4 if precision == "fp32" else ops.real.epsilon**0.5
    assert np.linalg.norm(found - expected) < tolerance * np.linalg.norm(expected)

    resumed = hand_over(ours, trainer(name, backend, precision))
    resumed._loop.step.replays = False
    ours.fit(X, Y, epochs=2), resumed.fit(X, Y, epochs=2)
    assert outcome(resumed) == outcome(ours)


@pytest.mark.parametrize("name", ["mobilenet_v2", "mobilenet_v3", "efficientnet", "resnext"])
def test_each_convolution_fuses_with_its_norm_and_sums_its_statistics(monkeypatch, name):
    monkeypatch.setattr(cuda, "open_gpu", partial(cuda.CudaBackend, device := Recorder()))
    trainer(name, "cuda", "bf16").model.gradients(X, Y)
    assert {"depthwise_forward", "band_of_channels"} & set(device.launches)
    assert not {"distance_sums", "moment_sums", "normalize", "plain_forward"} & set(device.launches)
