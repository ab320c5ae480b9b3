"""A step that is replayed as a graph does what one that is launched op by op does."""

import gc
from functools import partial

import numpy as np
import pytest

from cnnlab import Model, Trainer
from cnnlab import layers as L
from cnnlab.api.model import core_of
from cnnlab.backends import cuda
from cnnlab.backends.cuda.runtime.replay import STEPS_AHEAD
from cnnlab.backends.types import Tick
from cnnlab.data.batches import Samples
from cnnlab.training.callbacks import Callback
from tests.backends.cuda.small_run import calls_of, images, outcome, trainer
from tests.devices import open_backend, use_backend
from tests.simulation.emulator import EmulatedDevice, KernelFault

DEVICES = ["emulator", "gpu"]


class Rewind(Callback):
    """Loads the first weights again after each epoch."""

    def __init__(self, model):
        self.model, self.first = model, model.state_dict()

    def after_epoch(self, trainer, row):
        self.model.load_state_dict(self.first)


def use(monkeypatch, device):
    monkeypatch.setattr(cuda, "open_gpu", partial(cuda.CudaBackend, device))
    return device


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("precision", "accumulate", "count"),
    [("fp32", 1, 14), ("bf16", 1, 14), ("fp16", 1, 14), ("fp16", 2, 22)],
)
def test_a_replayed_run_equals_an_eager_one(monkeypatch, device, precision, accumulate, count):
    backend, outcomes = use_backend(monkeypatch, device, precision), []
    for replays in False, True:
        training = trainer(backend, precision, replays, accumulate=accumulate, clip_norm=0.5)
        in_python = calls_of(monkeypatch, training._loop.step, "_find_gradient")
        training.fit(*images(count), epochs=4, validation=images(3, seed=1))
        outcomes.append(outcome(training))
        # Two dry runs count the memory. Then each of two shapes has a dry run, a run and a
        # recording, and the first is recorded again.
        assert len(in_python) == 2 + (7 if replays else training._loop.steps_done)
    assert outcomes[0] == outcomes[1]


@pytest.mark.parametrize("device", DEVICES)
def test_a_replay_sees_loaded_weights_and_other_data(monkeypatch, device):
    backend, outcomes = use_backend(monkeypatch, device), []
    for replays in False, True:
        training = trainer(backend, "mixed", replays)
        training.fit(*images(8), epochs=2, callbacks=[Rewind(training.model)])
        training.fit(*images(12, seed=1))
        outcomes.append(outcome(training))
    assert outcomes[0] == outcomes[1]


@pytest.mark.parametrize("device", DEVICES)
def test_replayed_accumulation_equals_a_larger_batch(monkeypatch, device):
    backend, weights = use_backend(monkeypatch, device), []
    for batch_size, accumulate in (6, 1), (2, 3):
        model = Model([L.Flatten(), L.Dense(8)], (3, 3, 8), backend=backend)
        Trainer(model, "sgd", batch_size, accumulate=accumulate).fit(*images(18))
        weights.append(model.state_dict()["dense1.weight"])
    np.testing.assert_allclose(*weights, atol=1e-6)


def test_a_step_is_the_clock_and_one_graph_and_the_host_stays_near(monkeypatch):
    device, training = use(monkeypatch, EmulatedDevice()), trainer("cuda")
    model, (x, y) = training.model, images(4)
    samples = Samples(core_of(model).ops, x, y.astype(np.int32), core_of(model).preprocessing)
    step = partial(training._loop.step.run, samples, Tick(), 4, 4)
    step(), step()
    launches, ends = calls_of(monkeypatch, device, "launch"), []
    for _ in range(STEPS_AHEAD + 2):
        step()
        ends.append(len(device.launches))
    assert len(launches) == len(ends) == device.replays - 1
    assert device.waited_for == ends[-1 - STEPS_AHEAD]


def test_graphs_take_no_second_helping_of_memory_and_end_with_the_fit(monkeypatch):
    taken = []
    for replays in False, True:
        device, training = use(monkeypatch, EmulatedDevice()), trainer("cuda", replays=replays)
        before = device.allocated
        training.fit(*images(11), epochs=2)
        taken.append((device.peak - before, device.allocated - before))
    (eager_peak, eager_left), (peak, left) = taken
    assert peak < 1.25 * eager_peak
    assert left == eager_left


def test_the_first_step_compiles_before_it_launches_and_the_safety_net_holds(monkeypatch):
    device = use(monkeypatch, EmulatedDevice(safety_net=True))
    training, (x, y) = trainer("cuda", "bf16"), images(4)
    samples = Samples(
        core_of(training.model).ops, x, y.astype(np.int32), core_of(training.model).preprocessing
    )
    moments, compile_, before = {}, device.compile, len(device.launches)
    device.compile = lambda *job: (
        moments.update({job[1][0]: len(device.launches)}) or compile_(*job)
    )
    monkeypatch.setenv("CNNLAB_THREADS", "2")
    for _ in range(2):
        training._loop.step.run(samples, Tick(), 4, 4)
    late = {kernel for kernel, moment in moments.items() if moment > before + 1}  # past the clock
    assert len(moments) > 8
    assert late == {"distance_sums", "norm_gradient_sums", "to_reals", "fold"}  # for trials alone
    assert "plain_forward" in device.launches and device.replays == 1


def test_a_capture_that_fails_can_be_tried_again(gpu):
    total, one, replay = gpu.zeros((1,)), gpu.upload(np.ones(1, np.float32)), gpu.replayer()
    add = partial(gpu.blend, total, 1, one, 1)

    def interrupted():
        add()
        assert not gc.isenabled()
        raise KeyboardInterrupt

    replay("key", add)
    with pytest.raises(KeyboardInterrupt):
        replay("key", interrupted)
    assert gc.isenabled() and gpu.download(total) == 1
    replay("key", add), replay("key", add)
    assert gpu.download(total) == 3


# ---- What the emulator catches ----


@pytest.mark.parametrize(
    "forbidden",
    [
        lambda gpu, x: gpu.download(x),
        lambda gpu, x: gpu.write(x, np.ones(4)),
        lambda gpu, x: gpu.device.synchronize(),
        lambda gpu, x: gpu.gpu.launch.compile("probe.squares"),
    ],
)
def test_a_capture_refuses_what_cuda_refuses(forbidden):
    gpu = open_backend("emulator")
    x = gpu.zeros((4,))
    with pytest.raises(KernelFault, match="while a graph is being captured"):
        gpu.device.capture(lambda: forbidden(gpu, x))
    forbidden(gpu, x)


def test_a_graph_that_outlives_its_memory_is_caught():
    gpu = open_backend("emulator")
    arrays = [gpu.scale(gpu.zeros((8,)), 2.0)[4:]]
    graph = gpu.device.capture(lambda: gpu.scale(arrays[0], 2.0))
    graph.launch()
    arrays.clear()
    with pytest.raises(KernelFault, match="scale: its memory was freed"):
        graph.launch()


# ---- Between epochs ----


def test_evaluation_waits_for_each_slab_and_not_for_each_batch(monkeypatch):
    device, (x, y) = use(monkeypatch, EmulatedDevice()), images(11)
    model = trainer("cuda").model
    monkeypatch.setattr("cnnlab.model.inference.BATCH", 2)
    model.evaluate(x, y)  # which makes room for a slab
    waits = calls_of(monkeypatch, device, "synchronize")
    model.evaluate(x[:2], y[:2])
    for_one_batch = len(waits)
    scores = model.evaluate(x, y)
    assert len(waits) == 2 * for_one_batch

    monkeypatch.setattr(core_of(model).ops, "slab_values", x[:5].size)
    assert model.evaluate(x, y) == scores
    assert len(waits) > 4 * for_one_batch


@pytest.mark.parametrize("bad", [np.nan, -np.inf])
def test_all_finite(gpu, bad):
    values = [np.full(size, 3e38, np.float32) for size in (5000, 1, 2049)]
    arrays = [gpu.upload(one) for one in values]
    assert gpu.all_finite(arrays)
    for array in arrays:
        gpu.write(array[-1:], np.array([bad]))
        assert not gpu.all_finite(arrays)
        gpu.write(array[-1:], np.zeros(1))
