"""What a run's messages tell the user to type is taken from the message, and works."""

import ast
import re
import shlex
import sys
from importlib.metadata import files, packages_distributions, requires
from pathlib import Path
from types import ModuleType

import pytest

import cnnlab
from cnnlab.config import load_config
from cnnlab.report import page
from cnnlab.support import cluster
from tests.running import command, write_tiny
from tests.training.test_recorder import follow


@pytest.fixture
def config(tmp_path):
    return write_tiny(tmp_path)


def advised(capsys, pattern, *words):
    """The words that the pattern's group finds in the error of a command."""
    status, _, err = command(capsys, *words)
    assert status != 0
    return shlex.split(re.search(pattern, err)[1])


def test_a_report_that_failed(config, reports, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr(page, "write_report", lambda record: 1 / 0)
        err = command(capsys, "train", "--config", config, "--output", "my run").err
    assert follow(capsys, err).status == 0
    assert Path("my run/report.html").exists()


def test_a_folder_that_holds_a_run(config, capsys):
    words = ["train", "--config", config, "--output", "out"]
    assert command(capsys, *words).status == 0
    more = advised(capsys, r"continue that run with (\S+)\.", *words)
    assert command(capsys, *words, *more).status == 0
    flag, _ = advised(capsys, "give (.*) alone", *words, *more, "--lr", 0.5)
    assert command(capsys, "train", flag, "out").status == 0


def test_resuming_without_a_folder(config, capsys):
    words = ["train", "--config", config, "--resume"]
    assert command(capsys, *words, *advised(capsys, r", or (\S+)\.", *words), "out").status == 0


def test_a_missing_config(capsys):
    assert command(capsys, "summary", *advised(capsys, "Try (.*);", "summary")).status == 0
    assert command(capsys, *advised(capsys, "`cnnlab (.*)`", "summary")).status == 0


def test_an_empty_config(capsys):
    Path("c.yaml").touch()
    words = ["summary", "--config", "c.yaml"]
    text = command(capsys, *advised(capsys, "`cnnlab (.*)`", *words)).out
    Path("c.yaml").write_text(text, encoding="utf-8")
    assert command(capsys, *words).status == 0


def test_the_examples_of_an_override(capsys):
    words = ["train", "--config", "shapes", "--print-config", "--set"]
    example = advised(capsys, r"as in (.*)\.", *words, "epochs")
    assert "epochs: 3," in command(capsys, *words, *example).out
    with pytest.raises(cnnlab.Error) as refusal:
        load_config("shapes", "epochs")
    example = ast.literal_eval(re.search("{.*}", str(refusal.value))[0])
    assert load_config("shapes", example)[0].train.epochs == 3


def test_a_key_in_the_wrong_place(capsys):
    words = ["summary", "--config", "shapes", "--set"]
    for key in ("epochs", "lr", "limit"):
        (right,) = advised(capsys, r", as (.*)\.", *words, f"{key}=2")
        assert command(capsys, *words, f"{right}=2").status == 0


def test_an_option_without_its_layers_kind(config, capsys):
    words = ["summary", "--config", config, "--set"]
    (right,) = advised(capsys, r"as in (.*)\.", *words, "model.layers.0.filters=2")
    assert command(capsys, *words, f"{right}=2").status == 0


def test_a_loss_that_diverges(config, capsys):
    words = ["train", "--config", config, "--set", "optimizer={name: sgd, lr: 1e30}"]
    (key,) = advised(capsys, r"or set (.*)\.", *words)
    assert command(capsys, *words, "--set", f"{key}=1e-32").status == 0


def test_the_package_for_tensorboard(config, monkeypatch, capsys):
    words = ["train", "--config", config, "--set", "tensorboard=true"]
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "tensorboardX", None)
        (package,) = advised(capsys, "pip install (.*)", *words)
    assert package.lower() in map(str.lower, packages_distributions()["tensorboardX"])
    assert command(capsys, *words).status == 0


def test_the_extra_for_mpi(config, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    monkeypatch.setenv(cluster.SIZE_VARIABLES[0], "2")
    (extra,) = advised(capsys, r'pip install "\.\[(\w+)\]"', "train", "--config", config)
    assert any(re.match(f'mpi4py.*extra == "{extra}"', line) for line in requires("cnnlab"))


@pytest.mark.skipif(sys.platform == "win32", reason="mpich has no wheel for Windows")
def test_the_package_for_a_machine_without_mpi(config, monkeypatch, capsys):
    def find_no_library(name):
        raise (RuntimeError if name == "MPI" else AttributeError)("cannot load MPI library")

    monkeypatch.setitem(sys.modules, "mpi4py", mpi4py := ModuleType("mpi4py"))
    mpi4py.__getattr__ = find_no_library
    monkeypatch.setenv(cluster.SIZE_VARIABLES[0], "2")
    (package,) = advised(capsys, r"pip install (\S+)", "train", "--config", config)
    assert "mpiexec" in {file.name for file in files(package)}
