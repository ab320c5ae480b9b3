import csv
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import cnnlab
from cnnlab.backends import cuda
from cnnlab.backends.numpy import NumpyBackend
from cnnlab.support.files import shipped_configs
from tests.running import TINY, command, tinted, write_tiny

NAMES = ["=1+1", "<b>", "γάτα"]


@pytest.fixture
def run(tmp_path):
    return cnnlab.fit(write_tiny(tmp_path), {"data.classes": NAMES}, "run", quiet=True)


@pytest.fixture
def no_gpu(monkeypatch):
    def refuse(*_):
        raise cuda.NoGpu("CuPy is not installed", "Install the extra.")

    monkeypatch.setattr(cuda, "open_gpu", refuse)


def python(*arguments, **environment):
    return subprocess.run(
        [sys.executable, *arguments], capture_output=True, env=os.environ | environment, check=False
    )


def test_train_prints_the_result_apart_from_its_progress(capsys, tmp_path):
    done = command(
        capsys, "train", "--config", write_tiny(tmp_path), "--epochs", "2", "--lr", "2e-2"
    )
    assert done.status == 0
    assert done.out.startswith("test loss")
    assert "epoch 2/2: loss" in done.err and "images/s" in done.err
    assert "lr: 0.02" in Path("runs/tiny/config.yaml").read_text()
    assert command(capsys, "train", "--config", "tiny.yaml", "--quiet").err == ""


def test_print_config_trains_nothing(capsys):
    done = command(capsys, "train", "--config", "cnn4", "--batch-size", "7", "--print-config")
    assert "batch_size: 7" in done.out
    assert not Path("runs").exists()


def test_resume(capsys, run):
    done = command(capsys, "train", "--resume", "run", "--epochs", "4")
    assert "resumed after epoch 3" in done.err and "epoch 4/4" in done.err
    fresh = command(capsys, "train", "--config", "tiny.yaml", "--resume", "--output", "new")
    assert "epoch 1/3" in fresh.err


def test_data_dir(capsys):
    done = command(capsys, "train", "--config", "cnn4", "--data-dir", "elsewhere")
    assert done.status == 2 and "elsewhere" in done.err


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("train", 2, "--config is missing"),
        ("train --config tiny.yaml --epochs two", 2, "'two' is not a whole number"),
        ("train --config tiny.yaml --resume", 2, "--output"),
        ("train --resume nowhere", 2, "not a run's folder"),
        ("train --config tiny.yaml --output tiny.npz", 2, "cannot be a run's folder"),
        ("train --config tiny.yaml --backend cuda", 2, "CuPy is not installed\nInstall the extra"),
        ("train --config tiny.yaml --set optimizer=sgd --lr 1e38", 1, "infinite at step 2"),
        ("train --config vgg16_imagenet --set model.input=[32,32,3]", 2, "--set data.path"),
        ("evaluate nowhere", 2, "no model is there"),
        ("configs cnn5", 2, "Did you mean 'cnn4'"),
    ],
)
def test_errors_are_short_and_set_the_status(capsys, tmp_path, no_gpu, arguments, status, message):
    write_tiny(tmp_path)
    done = command(capsys, *arguments.split())
    assert (done.status, done.out) == (status, "")
    assert message in done.err and "Traceback" not in done.err
    assert not list(tmp_path.rglob("*.safetensors"))


def test_debug_adds_the_traceback(capsys):
    assert "Traceback" in command(capsys, "train", "--debug").err


def test_auto_says_which_backend_and_why(capsys, tmp_path, no_gpu):
    done = command(capsys, "train", "--config", write_tiny(tmp_path), "--backend", "auto")
    assert "backend: numpy in fp32" in done.err and "CuPy is not installed" in done.err


def test_summary(capsys):
    table = json.loads(command(capsys, "summary", "--config", "cnn4", "--json").out)
    counts = {"activations": 32768, "weights": 864, "biases": 32, "macs": 884736}
    counts |= {"padding": [[1, 1], [1, 1]], "receptive_field": [3, 3]}
    assert table["layers"][1] == {"name": "conv1", "output_shape": [32, 32, 32], **counts}
    assert table["layers"][0]["output_shape"] == [32, 32, 3]
    assert "544,324 parameters" in command(capsys, "summary", "--config", "cnn4").out


def test_summary_allocates_no_weights(capsys):
    huge = "model={input: [1000000], layers: [dense: 1000000]}"
    done = command(capsys, "summary", "--config", "cnn4", "--set", huge, "--set", "data=")
    assert "1,000,001,000,000 parameters" in done.out


def test_evaluate_repeats_the_runs_result(capsys, run):
    scores = json.loads(command(capsys, "evaluate", "run", "--backend", "numpy", "--json").out)
    assert (scores["loss"], scores["accuracy"]) == (
        run.result["test_loss"],
        run.result["test_accuracy"],
    )
    assert "γάτα" in command(capsys, "evaluate", "run").out


def test_evaluate_on_other_data_by_hand(capsys):
    model = cnnlab.Model([cnnlab.layers.Scale(1)], (3,))
    model.save("m.safetensors")
    x, y = np.eye(3)[[0, 0, 0, 1, 1]], [0, 0, 1, 1, 2]
    np.savez("d.npz", x_train=x, y_train=y, x_test=x, y_test=y)
    assert "no data set is recorded" in command(capsys, "evaluate", "m.safetensors").err
    sets = "--set data.name=npz --set data.path=d.npz --json"
    scores = json.loads(command(capsys, "evaluate", "m.safetensors", *sets.split()).out)
    assert scores["accuracy"] == 0.6
    found = [[row[key] for key in ("precision", "recall", "f1")] for row in scores["classes"]]
    np.testing.assert_allclose(found, [[2 / 3, 1, 0.8], [0.5, 0.5, 0.5], [0, 0, 0]])


def test_evaluate_matches_classes_by_name(capsys, run):
    x, y = tinted(31, seed=1)
    names = np.array(NAMES)[y]
    np.savez("named.npz", x_train=x, y_train=names, x_test=x, y_test=names)
    sets = ["--set", "data.path=named.npz", "--set", "data.classes=", "--json"]
    scores = json.loads(command(capsys, "evaluate", "run", *sets).out)
    assert scores["accuracy"] == run.result["test_accuracy"]


def test_evaluate_matches_numbered_classes_and_forgets_the_limit_for_other_data(capsys, tmp_path):
    cnnlab.fit(
        write_tiny(tmp_path),
        {"data.classes": [2, 1, 0], "data.limit": 30, "train.epochs": 8},
        "run",
    )
    assert "data.limit is 30" in command(capsys, "evaluate", "run").err
    sets = ["--set", "data.path=tiny.npz", "--set", "data.classes=", "--json"]
    scores = json.loads(command(capsys, "evaluate", "run", *sets).out)
    assert scores["samples"] == 31 and scores["accuracy"] > 0.8


def test_predict(capsys, run):
    x = tinted(3, seed=2)[0]
    Path("photos").mkdir()
    for index, image in enumerate(x):
        Image.fromarray(image).save(f"photos/{index}.png")
    results = json.loads(command(capsys, "predict", "run", "photos", "--top", "9", "--json").out)
    assert [result["predictions"][0]["class"] for result in results] == NAMES
    found = [[guess["probability"] for guess in result["predictions"]] for result in results]
    np.testing.assert_allclose(found, -np.sort(-run.model.predict(x)), atol=1e-6)

    rows = list(csv.reader(command(capsys, "predict", "run", "photos", "--csv").out.splitlines()))
    assert [row[1] for row in rows] == ["class", "'=1+1", "<b>", "γάτα"]
    assert "=1+1" in command(capsys, "predict", "run", "photos/0.png").out
    assert command(capsys, "predict", "run", "tiny.yaml").status == 2
    assert command(capsys, "predict", "run", "photos", "--top", "0").status == 2


def test_configs(capsys):
    listed = command(capsys, "configs").out
    assert all(name in listed for name in ("shapes", "cnn4", "vgg16", "vgg16_imagenet"))
    for path in shipped_configs().values():  # the list has only a first line, which must be whole
        assert not re.match("# [a-z(]", path.read_text("utf-8").splitlines()[1]), path
    Path("mine.yaml").write_text(command(capsys, "configs", "cnn4").out, encoding="utf-8")
    assert "544,324 parameters" in command(capsys, "summary", "--config", "mine.yaml").out


def test_doctor_passes_and_can_fail(capsys, no_gpu, monkeypatch):
    done = command(capsys, "doctor")
    assert done.status == 0 and "CuPy is not installed" in done.out
    dense = NumpyBackend.dense
    faulty = staticmethod(lambda x, w, b: dense(x, w, b) * (1.1 if x.dtype == np.float32 else 1))
    monkeypatch.setattr(NumpyBackend, "dense", faulty)
    done = command(capsys, "doctor")
    assert done.status == 1 and "FAILED" in done.out


def test_help_imports_nothing_heavy():
    done = python("-X", "importtime", "-m", "cnnlab.train", "--help")
    assert b"--config" in done.stdout
    assert b"numpy" not in done.stderr and b"pydantic" not in done.stderr


def test_a_locale_without_utf8(tmp_path):
    write_tiny(
        tmp_path,
        f"# Ένα δίκτυο\n{TINY}".replace("npz\n  path", "npz\n  classes: [α, β, γ]\n  path"),
    )
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    for arguments in ("train --config tiny.yaml", "evaluate runs/tiny", "summary --config cnn4"):
        done = python("-m", "cnnlab", *arguments.split(), **ascii_only)
        assert done.returncode == 0, done.stderr
    assert cnnlab.load("runs/tiny").classes == ["α", "β", "γ"]


@pytest.mark.skipif(os.name != "posix", reason="it sends a POSIX signal")
def test_ctrl_c_exits_with_130_and_leaves_a_checkpoint(tmp_path):
    arguments = ["-m", "cnnlab.train", "--config", write_tiny(tmp_path), "--epochs", "100000"]
    with subprocess.Popen(
        [sys.executable, *arguments],
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        next(line for line in process.stderr if line.startswith(b"epoch 2/"))
        process.send_signal(signal.SIGINT)
        assert b"Traceback" not in process.communicate()[1]
    assert process.returncode == 130
    assert cnnlab.load("runs/tiny").predict(tinted(1)[0]).shape == (1, 3)
