"""What a training step asks of an H100, seen by a device that runs nothing."""

from functools import partial

import numpy as np
import pytest

from cnnlab import Model, Trainer, optim
from cnnlab.api.model import core_of
from cnnlab.backends import cuda
from cnnlab.backends.augmentation import Augment
from cnnlab.backends.types import Tick
from cnnlab.data.batches import Samples
from cnnlab.data.preprocessing import Preprocessing
from scripts.benchmarks.launches import Recorder

BATCH = 128


def second_step(monkeypatch, config, precision, optimizer="adam", **options):
    device = Recorder()
    monkeypatch.setattr(cuda, "open_gpu", partial(cuda.CudaBackend, device))
    model = Model.from_config(config, {"backend": "cuda", "precision": precision})
    step = Trainer(model, optimizer, **options)._loop.step
    x, y = np.zeros((BATCH, *model.input_shape), np.uint8), np.zeros(BATCH, np.int32)
    samples = Samples(core_of(model).ops, x, y, Preprocessing(), Augment(flip=True))
    for number in 1, 2:
        device.launches, device.others = [], []
        step.run(samples, Tick(step=number), BATCH, BATCH)
    return device


@pytest.mark.parametrize(("config", "most"), [("cnn4", 25), ("vgg16", 100)])
def test_launches_of_a_bf16_step(monkeypatch, config, most):
    device = second_step(monkeypatch, config, "bf16")
    assert len(device.launches) <= most
    assert device.others == []


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_one_update_for_all_segments_and_no_waiting(monkeypatch, precision):
    optimizer = optim.SGD(groups=[optim.Group("*.bias", lr_factor=2)])
    device = second_step(monkeypatch, "cnn4", precision, optimizer, clip_norm=1.0)
    assert device.launches.count("sgd") == device.launches.count("loss") == 1
    assert not {"to_reals", "add_to_totals"} & set(device.launches)
    assert device.others == []
