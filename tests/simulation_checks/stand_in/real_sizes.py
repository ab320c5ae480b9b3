"""Memory at real sizes. test_real_sizes.py runs these on a hollow T4."""

import re
from pathlib import Path

import numpy as np
import pytest

from cnnlab import Error, Model, Trainer
from cnnlab import layers as L
from cnnlab.data.dataset import Rows
from cnnlab.model import memory
from scripts.benchmarks.memory import FINETUNE, UNET, count
from tests.simulation.stand_in import hollow


def host_bytes(name):
    return 1024 * int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


@pytest.mark.parametrize("streamed", [False, True])
def test_a_folder_passes_through_little_of_the_hosts_memory(monkeypatch, tmp_path, streamed):
    shape = (3000, 224, 224, 3)  # 450 MB
    with (tmp_path / "pixels").open("wb") as file:
        file.truncate(np.prod(shape))
    pixels = np.asarray(np.memmap(tmp_path / "pixels", np.uint8, "r", shape=shape))
    x, y = Rows(pixels, np.arange(len(pixels))), np.zeros(len(pixels), int)
    model = Model([L.GlobalAvgPool(), L.Dense(2)], shape[1:], backend="cuda")
    monkeypatch.setattr(memory, "SAFE_SHARE", 0 if streamed else 1)

    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again
    before, uploaded = host_bytes("VmRSS"), hollow.counts().uploaded
    Trainer(model, "sgd").fit(x, y, validation=(x, y))
    if not streamed:
        model.predict(pixels)  # as a user's own map
    assert hollow.counts().uploaded - uploaded > (2 if streamed else 3) * x.nbytes
    assert host_bytes("VmHWM") - before < 300e6


@pytest.mark.parametrize(
    ("network", "batch", "overrides", "most"),
    [
        ("resnet50", 128, FINETUNE, 2),
        ("resnet50", 256, {}, 11),
        ("convnext_tiny", 256, {}, 14),
        ("efficientnet_b0", 64, {}, 2.25),
        ("unet", 64, UNET, 3.75),
    ],
)
def test_it_trains_in_graphs_and_within_its_estimate(network, batch, overrides, most):
    estimate, peak, replays = count(network, batch, overrides)
    assert peak < most and estimate == pytest.approx(peak, rel=0.1)
    assert replays > 4  # the second epoch's three steps, one of the first's, and validation


@pytest.mark.parametrize(("batch", "needed"), [(400, r"1\d"), (100_000, r"3,\d\d\d")])
def test_a_batch_that_cannot_fit_is_refused_before_any_step(batch, needed):
    model = Model.from_config("resnet50", {"backend": "cuda", "precision": "mixed"})
    x = np.broadcast_to(np.uint8(0), (batch, *model.input_shape))
    with pytest.raises(Error, match=rf"batch_size: .* {needed}\.\d GiB .* there is 14\.6 GiB"):
        Trainer(model, "adamw", batch).fit(x, np.zeros(batch, int))
