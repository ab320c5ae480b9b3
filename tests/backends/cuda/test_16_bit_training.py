"""Whole models in bf16 and fp16: choosing the precision, learning, and fp16's loss scale."""

from functools import partial

import numpy as np
import pytest

from cnnlab import Model, Trainer, backends, optim
from cnnlab import layers as L
from cnnlab.api.model import core_of
from cnnlab.backends import cuda
from cnnlab.backends.types import Segment, Tick
from cnnlab.checks import selftest
from cnnlab.support.errors import OptionError, RunError
from tests.backends.cuda.rounding import floats
from tests.devices import open_backend, use_backend
from tests.running import hand_over
from tests.simulation.emulator import EmulatedDevice

FIRST_FACTOR = 2.0**16


@pytest.fixture(params=["emulator", "gpu"])
def device(request):
    return request.param


@pytest.fixture
def model_in(device, monkeypatch):
    """model_in(precision) is a small network with each kind of fused block."""

    def make(precision, where=device):
        layers = [
            *(L.Conv(8), L.ReLU(), L.MaxPool(2)),
            *(L.Conv(8, bias=False), L.BatchNorm(), L.ReLU(), L.MaxPool(2)),
            *(L.Flatten(), L.Dense(8), L.Softmax()),
        ]
        backend = use_backend(monkeypatch, where, precision)
        return Model(layers, (4, 4, 8), backend=backend, precision=precision)

    return make


def samples(count=32):
    """The class is the channel that is brightest."""
    rng = np.random.default_rng(0)
    y = np.arange(count) % 4
    return rng.normal(0, 0.3, (count, 4, 4, 8)) + np.eye(8)[y, None, None], y


def loss_scale(trainer):
    """[the factor, good steps, skipped steps]"""
    return core_of(trainer.model).ops.download(trainer._loop.step.loss_scale)[:3].tolist()


def set_loss_scale(trainer, factor, good_steps=0):
    core_of(trainer.model).ops.write(
        trainer._loop.step.loss_scale, np.array([factor, good_steps, 0, 0])
    )


def state(trainer):
    return trainer._loop.step.state() | trainer.model.state_dict()


def weights(model):
    return core_of(model).ops.download(core_of(model).parameters.weights)


# ---- Choosing ----


def use_card(monkeypatch, capability):
    device = EmulatedDevice(capability=capability)
    monkeypatch.setattr(cuda, "open_gpu", partial(cuda.CudaBackend, device))


@pytest.mark.parametrize(
    ("capability", "best"), [((9, 0), "bf16"), ((8, 0), "bf16"), ((7, 5), "fp16"), ((7, 0), "fp32")]
)
def test_mixed_takes_the_cards_best_type(monkeypatch, capability, best):
    use_card(monkeypatch, capability)
    core = core_of(Model([L.Dense(2)], 2, precision="mixed"))
    assert (core.ops.precision, core.ops.dtype) == (best, np.float32)
    assert core.backend_note.startswith(f"cuda in {best}")


@pytest.mark.parametrize(
    ("name", "best"),
    [
        ("NVIDIA GeForce GTX 1650 Ti with Max-Q Design", "fp32"),
        ("NVIDIA GeForce GTX 1660 SUPER", "fp32"),
        ("NVIDIA GeForce MX450", "fp32"),
        ("NVIDIA T400 4GB", "fp32"),
        ("Quadro T2000", "fp32"),
        ("Tesla T4", "fp16"),
        ("Tesla T10", "fp16"),
        ("Quadro RTX 4000", "fp16"),
        ("NVIDIA GeForce RTX 2060", "fp16"),
    ],
)
def test_mixed_is_fp32_on_a_turing_card_without_tensor_cores(name, best):
    device = EmulatedDevice(capability=(7, 5))
    device.name = name
    assert cuda.CudaBackend(device, "mixed").precision == best
    assert cuda.CudaBackend(device, "fp16").precision == "fp16"


@pytest.mark.parametrize(("capability", "precision"), [((7, 5), "bf16"), ((6, 1), "fp16")])
def test_a_type_that_the_card_lacks_is_refused(monkeypatch, capability, precision):
    use_card(monkeypatch, capability)
    with pytest.raises(OptionError, match=f"cannot compute in {precision}") as caught:
        backends.select("auto", precision)
    assert caught.value.key == ("precision",)


@pytest.mark.parametrize(("name", "why"), [("numpy", "is numpy. "), ("auto", "it is unplugged")])
def test_16_bits_on_numpy_are_refused(monkeypatch, name, why):
    def no_gpu(precision):
        raise cuda.NoGpu("it is unplugged", "Plug it in.")

    monkeypatch.setattr(cuda, "open_gpu", no_gpu)
    assert backends.select(name, "mixed")[0].precision == "fp32"
    with pytest.raises(OptionError, match=f"bf16 needs a GPU.*{why}") as caught:
        backends.select(name, "bf16")
    assert caught.value.key == ("precision",)


# ---- Learning ----


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_small_network_learns_and_its_weights_can_be_replaced(model_in, precision):
    model, (x, y) = model_in(precision), samples()
    first_weights, first_score = model.state_dict(), model.evaluate(x, y)
    history = Trainer(model, optim.Adam(0.03), batch_size=16).fit(x, y, epochs=10)
    assert history[-1]["loss"] < history[0]["loss"] / 5
    assert model.evaluate(x, y)["accuracy"] == 1

    model.load_state_dict(first_weights)
    assert model.evaluate(x, y) == first_score


@pytest.mark.parametrize("clip_norm", [None, 0.01])
def test_the_update_and_clipping_undo_the_loss_scale(model_in, clip_norm):
    moves = []
    for model in model_in("fp16"), model_in("fp32", "numpy"):
        before = weights(model)
        Trainer(model, optim.SGD(1.0), 16, accumulate=2, clip_norm=clip_norm).fit(*samples())
        moves.append(np.linalg.norm(weights(model) - before))
    assert moves[0] == pytest.approx(moves[1], rel=0.01)


@pytest.mark.parametrize("size", [1e-9, 1.0, 1e4], ids=["would_vanish", "usual", "would_overflow"])
def test_gradients_are_unscaled_and_finite(device, monkeypatch, size):
    backend = use_backend(monkeypatch, device, "fp16")
    model = Model([L.Dense(8)], (8,), "quadratic", backend, "fp16")
    model.load_state_dict({name: 0 * values for name, values in model.state_dict().items()})
    trainer = Trainer(model, "sgd")
    before = state(trainer)
    _, gradients = model.gradients(np.ones((1, 8)), np.full((1, 8), size))
    for gradient in gradients.values():
        np.testing.assert_allclose(gradient, -size, rtol=2**-10)
    np.testing.assert_equal(state(trainer), before)


# ---- The loss scale ----


@pytest.mark.parametrize("optimizer", [optim.Adam(0.01), optim.SGD(0.1, 0.9)], ids=["adam", "sgd"])
def test_an_overflowing_step_is_skipped_as_if_it_had_not_been(model_in, optimizer):
    spoiled, clean = (Trainer(model_in("fp16"), optimizer, 32, shuffle=False) for _ in range(2))
    before = weights(spoiled.model)
    set_loss_scale(spoiled, 2.0**24, good_steps=7)
    spoiled.fit(*samples())
    assert loss_scale(spoiled) == [2.0**23, 0, 1]
    np.testing.assert_array_equal(weights(spoiled.model), before)

    # Step 2 of the one must now be step 1 of the other: no averages moved, and Adam did not count.
    core_of(spoiled.model).ops.write(spoiled._loop.step.loss_scale[:1], np.array([FIRST_FACTOR]))
    spoiled.fit(*samples()), clean.fit(*samples())
    assert loss_scale(spoiled) == [FIRST_FACTOR, 1, 1]
    assert not np.array_equal(weights(clean.model), before)
    np.testing.assert_array_equal(weights(spoiled.model), weights(clean.model))


@pytest.mark.parametrize(("factor", "grown"), [(4.0, 8.0), (2.0**24, 2.0**24)])
def test_a_long_good_run_doubles_the_factor_up_to_a_limit(device, factor, grown):
    gpu = open_backend(device, "fp16")
    w, gradients = gpu.zeros((5,)), floats(gpu, np.full(5, factor))
    scale, found = floats(gpu, [factor, 1998, 0, 0]), []
    for _ in range(2):
        gpu.adjust_loss_scale(scale, gradients)
        gpu.sgd(w, gradients, None, [Segment(0, 5, 1, 0)], gpu.clock(Tick(lr=1)), 0, False, scale)
        found.append(gpu.download(scale)[:2].tolist())
    assert found == [[factor, 1999], [grown, 0]]
    assert gpu.download(w).tolist() == [-2] * 5  # by the factor that the gradients were made with


def test_evaluation_leaves_the_loss_scale_alone(model_in):
    trainer = Trainer(model_in("fp16"), "sgd", 16)
    trainer.fit(*samples(), epochs=2, validation=samples(8))
    assert loss_scale(trainer) == [FIRST_FACTOR, 4, 0]


def test_a_collapsed_loss_scale_stops_the_run(device, monkeypatch):
    """The loss is finite, but its gradient is too large for fp16 at any factor."""
    model = Model([L.Dense(8)], (8,), "quadratic", use_backend(monkeypatch, device, "fp16"), "fp16")
    trainer = Trainer(model, "sgd", batch_size=1)
    with pytest.raises(RunError, match="the loss became NaN or infinite at step 28"):
        trainer.fit(np.ones((40, 8)), np.full((40, 8), 1e12))


# ---- Checkpoints ----


@pytest.fixture
def resume():
    """resume(trainer, model) is a new trainer of the model, from the other's checkpoint."""
    return lambda trainer, model: hand_over(trainer, Trainer(model, optim.Adam(0.01), 16))


def test_an_fp16_resume_gives_the_same_bits(model_in, resume):
    trainer = Trainer(model_in("fp16"), optim.Adam(0.01), 16)
    set_loss_scale(trainer, 2.0**20)
    trainer.fit(*samples(), epochs=3)
    assert 0 < loss_scale(trainer)[2] < 6
    resumed = resume(trainer, model_in("fp16"))
    trainer.fit(*samples()), resumed.fit(*samples())
    np.testing.assert_equal(state(resumed), state(trainer))


def test_a_run_resumes_with_or_without_a_loss_scale(model_in, resume):
    trainer = Trainer(model_in("fp16"), optim.Adam(0.01), 16)
    trainer.fit(*samples())
    on_numpy = resume(trainer, model_in("fp32", "numpy"))
    back = resume(on_numpy, model_in("fp16"))
    assert loss_scale(back) == [FIRST_FACTOR, 0, 0]
    for other in on_numpy, back:
        np.testing.assert_equal(
            state(other) | {"loss_scale": 0}, state(trainer) | {"loss_scale": 0}
        )


# ---- The doctor ----


def test_the_self_test_covers_each_precision_and_notices_a_mismatch(monkeypatch):
    use_card(monkeypatch, (7, 5))
    wrong = {"fp32": {"fp32 dx a": 0.0}, "fp16": {"fp16 dx a": 0.0, "fp16 dw b": np.nan}}
    monkeypatch.setattr(selftest, "differences", lambda gpu: wrong[gpu.precision])
    grouped = {"fp32": {"fp32 dx c": 1.0}, "fp16": {"fp16 dx c": 0.0}}
    monkeypatch.setattr(selftest, "grouped_differences", lambda gpu: grouped[gpu.precision])
    monkeypatch.setattr(selftest, "block_differences", lambda gpu: {"sum": gpu.real.epsilon})
    monkeypatch.setattr(selftest, "_gradient_difference", lambda *_: 0.01)
    monkeypatch.setattr(selftest, "_training_difference", lambda backend: 0.01)
    failed = [check.name for check in selftest.cuda_checks() if not check.passed]
    assert failed == [
        "the grouped, depthwise and dilated ones: fp32 dx c",
        "the GPU's gradients in fp32 for a smooth network",
        "the GPU's gradients in fp32 for ReLUs and max pools",
        "the GPU's gradients in fp32 for groups, gates and branches",
        "the tuned convolutions against the plain one: fp16 dw b",
        "the fused blocks against the plain ops: sum",
        "the GPU's gradients in fp16 for a smooth network",
        "the GPU's gradients in fp16 for groups, gates and branches",
        "the GPU's replayed steps in fp32, with SGD and Adam",
    ]


def test_the_self_tests_networks_pass(device, monkeypatch):
    use_backend(monkeypatch, device)
    for trials in "differences", "grouped_differences", "block_differences":
        monkeypatch.setattr(selftest, trials, lambda gpu: {"tested elsewhere": 0.0})
    assert [check for check in selftest.cuda_checks() if not check.passed] == []
