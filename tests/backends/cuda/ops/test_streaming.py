"""A data set that passes through the GPU step by step gives the bits of one that stays there."""

from functools import partial

import numpy as np
import pytest

from cnnlab import Model, Trainer
from cnnlab import layers as L
from cnnlab.api.model import core_of
from cnnlab.backends import cuda
from cnnlab.data.dataset import Rows
from cnnlab.model import memory
from tests.backends.cuda.small_run import calls_of, images, outcome, trainer
from tests.devices import open_backend, use_backend
from tests.simulation.emulator import EmulatedDevice, KernelFault


@pytest.mark.parametrize("device", ["emulator", "gpu"])
@pytest.mark.parametrize(("accumulate", "count"), [(1, 14), (2, 22)])  # 4 and 3 steps an epoch
def test_streamed_equals_resident(monkeypatch, device, accumulate, count):
    backend = use_backend(monkeypatch, device)
    resident, streamed = (trainer(backend, "mixed", accumulate=accumulate) for _ in range(2))
    copies = calls_of(monkeypatch, core_of(streamed.model).ops.device, "copy_in_beside")
    resident.fit(*images(count), epochs=2)
    assert not copies
    monkeypatch.setattr(memory, "SAFE_SHARE", 0)
    streamed.fit(*images(count), epochs=2)
    assert len(copies) == 2 * streamed._loop.steps_done
    assert outcome(streamed) == outcome(resident)


def test_a_set_larger_than_the_gpu_trains(monkeypatch):
    rng = np.random.default_rng(0)
    x, y = rng.random((600, 16, 16, 1), np.float32)[::2], rng.random((300, 2))
    outcomes = []
    for size in 1 << 30, x.nbytes - 1:
        monkeypatch.setattr(
            cuda, "open_gpu", partial(cuda.CudaBackend, EmulatedDevice(memory=size))
        )
        layers = [L.MaxPool(8), L.Flatten(), L.Dense(2)]
        training = Trainer(Model(layers, x.shape[1:], "quadratic", "cuda"), "sgd", 32)
        training.fit(x, y)
        outcomes.append(outcome(training))
    assert outcomes[0] == outcomes[1]


def test_a_copy_waits_only_for_the_last_step_that_read_its_half(monkeypatch):
    gpu, waits = open_backend("emulator"), []
    streamed, copy = gpu.stream(np.arange(6, dtype=np.int32), 2), gpu.device.copy_in_beside

    def watched(address, pinned, after):
        waits.append(after.launches)
        return copy(address, pinned, after)

    monkeypatch.setattr(gpu.device, "copy_in_beside", watched)
    for position in 0, 2, 4, 0, 2:  # halves 0, 1, 0, 0, 1
        gpu.fetch(streamed, np.arange(2), position)
        gpu.zeros((1,))  # a step of one launch
    assert waits == [0, 0, 1, 3, 2]
    with pytest.raises(ValueError, match="not one step"):
        gpu.fetch(streamed, np.arange(2), 1)


def test_the_emulator_catches_a_careless_copy():
    device = EmulatedDevice()
    target, pinned = device.allocate(8), device.allocate_pinned(8)[:]
    with pytest.raises(KernelFault, match="not pinned"):
        device.copy_in_beside(target.ptr, np.zeros(8, np.uint8), device.mark())
    arrived = device.copy_in_beside(target.ptr, pinned, device.mark())
    pinned[0] = 1
    with pytest.raises(KernelFault, match="pinned memory changed"):
        arrived.synchronize()


def test_the_estimate_counts_16_bit_activations_as_such():
    network, per_sample = core_of(trainer("numpy").model).network, {}
    for precision in "fp32", "bf16":
        needed = partial(memory.needed_bytes, open_backend("emulator", precision), network)
        per_sample[precision] = needed(2, True) - needed(1, True)
    assert per_sample["fp32"] == 2 * per_sample["bf16"] == 4 * memory.sample_values(network, True)


def test_a_set_on_disk_is_read_one_step_at_a_time(monkeypatch):
    monkeypatch.setattr(Rows, "__array__", lambda *_, **__: pytest.fail("it is read whole"))
    gpu, base = open_backend("emulator"), np.arange(0, 100, 10, dtype=np.int32)
    streamed = gpu.stream(Rows(base, np.array([9, 7, 5, 3, 1])), 2)
    gpu.fetch(streamed, np.array([3, 0]), 2)
    assert gpu.download(streamed.ring[2:4]).tolist() == [30, 90]


def test_a_set_on_disk_is_uploaded_in_slabs(monkeypatch):
    monkeypatch.setattr(Rows, "__array__", lambda *_, **__: pytest.fail("it is read whole"))
    monkeypatch.setattr("cnnlab.backends.cuda.runtime.gpu.SLAB_BYTES", 2 * 3 * 4)
    gpu, base = open_backend("emulator"), np.arange(30, dtype=np.int32).reshape(10, 3)
    rows, copies = np.array([9, 7, 5, 3, 1]), calls_of(monkeypatch, gpu.device, "copy_in")
    np.testing.assert_array_equal(gpu.download(gpu.upload(Rows(base, rows))), base[rows])
    assert len(copies) == 3
