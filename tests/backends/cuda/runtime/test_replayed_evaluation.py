"""Evaluation replays a graph for each batch, and gives the bits of the ops one by one."""

from functools import partial
from itertools import pairwise

import numpy as np
import pytest

from cnnlab.api.model import core_of
from cnnlab.backends import cuda
from cnnlab.backends.cuda.runtime.device import Arena
from cnnlab.backends.cuda.runtime.gpu import NOWHERE
from cnnlab.backends.cuda.runtime.replay import MOST_GRAPHS
from cnnlab.data.preprocessing import Normalization
from tests.backends.cuda.small_run import calls_of, images, outcome, trainer
from tests.devices import use_backend
from tests.simulation.emulator import EmulatedDevice


@pytest.fixture
def device(monkeypatch):
    device = EmulatedDevice()
    monkeypatch.setattr(cuda, "open_gpu", partial(cuda.CudaBackend, device))
    return device


def eventful_life(training):
    """All that a model answers, while whatever a graph might hold on to changes."""
    model, (x, y) = training.model, images(7, seed=1)
    first, answers = model.state_dict(), []

    def ask(inputs=x):
        answers.extend([model.predict(inputs).tobytes(), model.evaluate(inputs, y)])

    ask()
    training.fit(*images(6), epochs=3, validation=(x, y))
    ask()
    training.step(*images(4), lr=0.1), ask()
    model.load_state_dict(first), ask()
    core_of(model).preprocessing.normalization = Normalization([0.25], [0.5])
    ask(), ask(x / np.float32(255))
    core_of(model).set_test_augment({"flip": True})
    ask()
    with core_of(model).working():  # two at once, whose batches are read only at the end
        pairs = list(zip(core_of(model).infer(x), core_of(model).infer(x[::-1]), strict=True))
    answers += [core_of(model).ops.download(one.outputs).tobytes() for two in pairs for one in two]
    return answers, outcome(training)


@pytest.mark.parametrize("backend", ["emulator", "gpu"])
def test_replayed_equals_eager_whatever_changes_between_calls(monkeypatch, backend):
    backend, lives = use_backend(monkeypatch, backend), []
    monkeypatch.setattr("cnnlab.model.inference.BATCH", 2)
    for replays in False, True:
        training = trainer(backend, "mixed", replays)
        core_of(training.model).network.capturable = replays
        monkeypatch.setattr(core_of(training.model).ops, "slab_values", images(5)[0].size)
        lives.append(eventful_life(training))
    assert lives[0] == lives[1]


def test_a_batch_is_the_clock_one_graph_a_copy_and_the_loss(monkeypatch, device):
    monkeypatch.setattr("cnnlab.model.inference.BATCH", 2)
    model = trainer("cuda").model
    core, (x, y) = core_of(model), images(10)
    model.evaluate(x, y)
    meter, before = core.meter(), device.replays
    launches = calls_of(monkeypatch, device, "launch")
    for batch in core.infer(x, y.astype(np.int32)):
        meter.add(batch.outputs, batch.targets, 1.0, batch.clock)
    assert (device.replays - before, len(launches)) == (5, 5 * 3)


def test_batches_of_many_sizes_keep_few_graphs(device):
    model, x = trainer("cuda").model, images(MOST_GRAPHS + 2)[0]
    gpu, sizes = core_of(model).ops.gpu, range(len(x), 0, -1)
    for size in [*sizes, *sizes]:
        model.predict(x[:size])
    assert len(gpu.all_graphs()) == MOST_GRAPHS
    before = device.replays
    model.predict(x[:1])  # the same size twice running is worth a graph
    assert device.replays == before + 1 and len(gpu.all_graphs()) == 1


def test_arrays_in_one_block_give_the_same_bits(monkeypatch, device):
    outcomes = []
    for device.packs_arrays in False, True:
        training = trainer("cuda", "mixed")
        training.fit(*images(10), epochs=3, validation=images(3, seed=1))
        outcomes.append(outcome(training))
    assert outcomes[0] == outcomes[1]


def test_an_arena_never_overlaps_its_arrays_and_needs_what_its_dry_run_found():
    def run(arena):
        rng, held, places = np.random.default_rng(0), {}, []
        for size in rng.integers(1, 5000, 500).tolist():
            held[int(rng.integers(20))] = arena.take(size), size  # which frees the one before
            spans = sorted((place.ptr, place.ptr + size) for place, size in held.values())
            assert all(a[1] <= b[0] for a, b in pairwise(spans))
            places.append(spans)
        return places

    endless = Arena(NOWHERE)
    places = run(endless)
    assert endless.reached < 21 * 5000
    exact = Arena(NOWHERE, endless.reached)
    assert run(exact) == places
    assert exact.take(endless.reached + 1) is None
    assert exact.take(endless.reached).ptr == NOWHERE.ptr  # all the gaps have joined
