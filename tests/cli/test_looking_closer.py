"""`cnnlab profile`, and `cnnlab evaluate` with --split and --csv."""

import csv
import io
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import cnnlab
from tests.devices import use_backend
from tests.running import command, tinted, write_tiny

CONV, DENSE = 6 * 6 * 4 * 27, 36 * 3  # the tiny network's multiply-adds for one sample


@pytest.fixture
def profile(capsys, tmp_path):
    words = "profile", "--config", write_tiny(tmp_path), "--json"
    return lambda *more: json.loads(command(capsys, *words, *more).out)


@pytest.mark.parametrize(("fuse", "blocks"), [("true", 5), ("false", 7)])
def test_profile_counts_the_work_of_each_block(profile, fuse, blocks):
    found = profile("--set", f"fuse={fuse}")
    assert len(found["blocks"]) == blocks
    assert sum(len(block["layers"]) for block in found["blocks"]) == 7
    forward, backward = found["total"]["forward"], found["total"]["backward"]
    assert forward["flops"] == 2 * 16 * (CONV + DENSE)
    assert backward["flops"] == 2 * 16 * (CONV + 2 * DENSE)  # the image needs no gradient
    assert forward["gflops_per_second"] == forward["flops"] / forward["seconds"] / 1e9


def test_nothing_goes_backward_through_a_frozen_start(profile):
    first = profile("--set", "model.freeze=[conv1, batchnorm1]")["blocks"][0]
    assert first["backward"] is None


@pytest.mark.parametrize("device", ["emulator"])
def test_an_emulated_card_gets_no_times(profile, monkeypatch, device):
    found = profile("--backend", use_backend(monkeypatch, device))
    assert found["backend"] == "cuda" and found["total"]["forward"]["seconds"] is None


def rows_of(capsys, run, split):
    outcome = command(capsys, "evaluate", run.folder, "--split", split, "--csv")
    assert outcome.out.startswith("file,label,prediction,probability,loss")
    return list(csv.DictReader(io.StringIO(outcome.out)))


def test_the_rows_are_the_runs_own_splits_with_each_samples_loss(capsys, tmp_path):
    run = cnnlab.fit(write_tiny(tmp_path), {"data.validation": 0.2}, quiet=True)
    train, held = (rows_of(capsys, run, split) for split in ("train", "validation"))
    assert sorted(int(row["file"]) for row in train + held) == list(range(90))
    losses = [float(row["loss"]) for row in held]
    assert losses == sorted(losses, reverse=True)
    assert np.mean(losses) == pytest.approx(min(run.history["validation_loss"]), rel=1e-4)
    x, y = tinted(90)
    where = [int(row["file"]) for row in held]
    np.testing.assert_allclose(losses, -np.log(run.model.predict(x)[where, y[where]]), atol=1e-5)


def test_a_photo_in_the_wrong_folder_comes_first_and_the_report_names_it(capsys, tmp_path, reports):
    for index, (image, label) in enumerate(zip(*tinted(60), strict=True)):
        folder = Path("photos", "bgr"[(label + (index == 7)) % 3])
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"photo{index}.png")
    run = cnnlab.fit(
        write_tiny(tmp_path), {"data": {"name": "folder", "path": "photos"}, "train.epochs": 6}
    )
    first = rows_of(capsys, run, "train")[0]
    assert Path(first["file"]).name == "photo7.png"
    assert (first["label"], first["prediction"]) == ("r", "g")
    assert "photo7.png" in (run.folder / "report.html").read_text(encoding="utf-8")
    outcome = command(capsys, "evaluate", run.folder, "--split", "validation")
    assert outcome.status == 2 and "no validation split" in outcome.err
