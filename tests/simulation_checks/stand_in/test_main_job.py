"""cnn4 on the real CIFAR-10, through the real CuPy, as a user starts it."""

import math
from pathlib import Path

import pytest

from cnnlab.formats.run_folder import read_result
from tests.running import command
from tests.simulation.stand_in import child

ARGUMENTS = ["train", "--config", "cnn4", "--epochs", "1", "--set", "data.limit=64"]
ARGUMENTS += ["--set", "train.batch_size=16"]
PROGRAM = """
import sys
from cnnlab.cli.main import main
from tests.simulation.stand_in import cards, graphs
status = main(sys.argv[1:])
print(graphs.replays, cards.visible()[0].emulator.launches.count("mma_dw"))
sys.exit(status)
"""
FROM_PTX = """
import sys
from cnnlab.cli.main import main
from tests.simulation.stand_in import cards
status = main(sys.argv[1:])
print({statement.split()[0] for statement in cards.visible()[0].emulator.assembly})
sys.exit(status)
"""


@pytest.mark.parametrize(("profile", "precision"), [("t4", "fp16"), ("h100", "bf16")])
def test_it_learns_what_numpy_does(real_cifar10, monkeypatch, capsys, profile, precision):
    monkeypatch.setenv("CNNLAB_DATA", str(real_cifar10))
    assert command(capsys, *ARGUMENTS, "--backend", "numpy", "--output", "cpu").status == 0
    done = child.python(profile, "-c", PROGRAM, *ARGUMENTS, "--backend", "cuda", "--output", "gpu")
    assert done.returncode == 0, done.stderr
    assert f"cuda in {precision} (Stand-in for a" in done.stdout + done.stderr
    replays, on_tensor_cores = map(int, done.stdout.split()[-2:])
    assert replays == 3 and on_tensor_cores >= 4 * 4
    ours, right = (read_result(Path(folder))["test_loss"] for folder in ("gpu", "cpu"))
    assert ours == pytest.approx(right, rel=0.02)


def test_it_does_so_from_the_real_ptx(real_cifar10, monkeypatch, capsys):
    monkeypatch.setenv("CNNLAB_DATA", str(real_cifar10))
    job = ["train", "--config", "cnn4", "--epochs", "1", "--batch-size", "8"]
    job += ["--set", "data.limit=16"]
    assert command(capsys, *job, "--backend", "numpy", "--output", "cpu").status == 0
    done = child.python("t4", "-c", FROM_PTX, *job, "--backend", "cuda", "--output", "gpu", ptx=1)
    assert done.returncode == 0, done.stderr
    assert "mma.sync.aligned.m16n8k8" in done.stdout
    ours, right = (read_result(Path(folder))["test_loss"] for folder in ("gpu", "cpu"))
    assert ours == pytest.approx(right, rel=0.01)
    # Two steps lead only a little way from guessing, which would itself come within 1%.
    guessing = math.log(4)
    assert ours - guessing == pytest.approx(right - guessing, rel=0.2)
