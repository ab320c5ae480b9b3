"""Data-parallel training on real MPI ranks, against one process."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cnnlab
from cnnlab.data import download
from cnnlab.formats import model_file
from cnnlab.formats.run_folder import read_history, read_result
from cnnlab.optim import Optimizer
from cnnlab.support import cluster, machine
from tests.backends.cuda.conv import planted
from tests.devices import use_backend
from tests.needs import missing
from tests.running import TINY, assert_same_bits, command, scores, tinted, write_tiny
from tests.simulation.stand_in import child
from tests.training.test_own_optimizers import SOURCE as OWN_OPTIMIZERS

NO_NORM = TINY.replace("    - batchnorm\n", "")


@pytest.fixture
def mpiexec():
    mpiexec = shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")
    if not (mpiexec and find_spec("mpi4py")):
        missing("mpi4py or mpiexec is not installed (pip install mpi4py mpich)")
    return mpiexec


@pytest.fixture
def launch(mpiexec):
    def launch(ranks, *runs, environment=None):
        Path("runs.json").write_text(json.dumps(runs))
        words = [
            mpiexec,
            "-n",
            str(ranks),
            sys.executable,
            "-m",
            "tests.training.rank",
            "runs.json",
        ]
        return subprocess.run(words, env=environment, capture_output=True, text=True, timeout=240)

    return launch


def flags(config, output, *settings):
    return ["--config", config, "--output", output, *(w for s in settings for w in ("--set", s))]


def tensors(folder):
    content = model_file.read(Path(folder, "last.safetensors"))
    return content.tensors | content.training_tensors


def figures(folder):
    test = {key: value for key, value in read_result(folder).items() if key.startswith("test_")}
    rows = [*scores(read_history(folder)), test]
    return [{key: value for key, value in row.items() if value is not None} for row in rows]


def assert_alike(first, second, tolerance):
    ours, theirs = tensors(first), tensors(second)
    for name in theirs:
        np.testing.assert_allclose(ours[name], theirs[name], 0, tolerance, err_msg=name)
    for row, expected in zip(figures(Path(first)), figures(Path(second)), strict=True):
        assert row == pytest.approx(expected, rel=tolerance)


@given(st.integers(1, 20), st.integers(0, 100))
def test_shares_cover_everything_once(size, count):
    ranks = cluster.Cluster()
    ranks.size = size
    shares = [ranks.share(count, rank) for rank in range(size)]
    assert [index for share in shares for index in share] == list(range(count))
    assert {len(shares[0]) - len(share) for share in shares} <= {0, 1}


def test_ranks_add_up_each_part_of_a_sum(launch, tmp_path, capsys):
    text = "backend: numpy\ndata: {name: npz, path: tiny.npz}\nloss: [focal, dice]\n"
    text += "model: {input: [6, 6, 3], layers: [conv: 3]}\ntrain: {epochs: 2, batch_size: 16}\n"
    masks = {"y_train": tinted(90)[0].argmax(-1), "y_test": tinted(31, seed=1)[0].argmax(-1)}
    config = str(write_tiny(tmp_path, text, **masks))
    assert launch(2, flags(config, "two")).returncode == 0
    assert command(capsys, "train", *flags(config, "one")).status == 0
    assert_alike("two", "one", 1e-5)


@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_learn_what_one_process_does(launch, tmp_path, capsys, monkeypatch, ranks):
    monkeypatch.setattr(Optimizer, "kinds", dict(Optimizer.kinds))
    Path("mine.py").write_text(OWN_OPTIMIZERS)
    write_tiny(tmp_path, NO_NORM)
    x, _ = tinted(60)
    y = (x[:, 0, 0] > 140) * 1.0
    np.savez("tags.npz", x_train=x[:45], y_train=y[:45], x_test=x[45:], y_test=y[45:])
    columns = "tiny.yaml", "data.path=tags.npz", "data.validation=0.3"
    cases = {
        "tags": [*columns, "loss=binary_cross_entropy", "train.monitor=f1"],
        "values": [*columns, "loss=mse", "task=values"],
        # cnn4's network. Its last batch is one sample, so some ranks get none.
        "cnn4": ["shapes", "data.limit=71", "train.batch_size=35", "train.epochs=2"],
        "options": [
            *("tiny.yaml", "data.validation=0.13", "train.batch_size=7", "train.accumulate=3"),
            *("train.clip_norm=0.5", "loss.class_weights=balanced", "loss.reduction=sum"),
            "model.layers.0=conv: {filters: 12, kernel: 2, init: whitening}",
        ],
        "own": ["tiny.yaml", "optimizer.name=my_adam", "train.average=0.5"],
        "few to validate": ["tiny.yaml", "data.validation=0.02", "train.batch_size=full"],
    }

    def runs(kind):
        exact = "backend=numpy", "precision=fp64"
        each = [flags(c, f"{kind}/{name}", *more, *exact) for name, (c, *more) in cases.items()]
        return [[*words, "--import", "mine.py"] for words in each]

    job = launch(ranks, *runs("together"))
    assert job.returncode == 0, job.stderr
    assert job.stdout.count("saved in") == job.stderr.count(f"each of {ranks} ranks") == len(cases)
    for name, alone in zip(cases, runs("alone"), strict=True):
        assert command(capsys, "train", *alone).status == 0
        assert_alike(f"together/{name}", f"alone/{name}", 1e-9)
    thresholds = [cnnlab.load(f"{kind}/tags").thresholds for kind in ("together", "alone")]
    np.testing.assert_allclose(*thresholds)


@pytest.mark.parametrize("ranks", [2, 3])
def test_the_cuda_step_in_the_emulator(launch, tmp_path, capsys, monkeypatch, ranks):
    write_tiny(tmp_path, NO_NORM)
    settings = "optimizer={name: sgd, lr: 0.05, momentum: 0.9}", "data.limit=23", "backend=cuda"
    settings += ("train.batch_size=11",)
    use_backend(monkeypatch, "emulator")
    assert command(capsys, "train", *flags("tiny.yaml", "alone", *settings)).status == 0
    job = launch(ranks, [*flags("tiny.yaml", "together", *settings), "emulator"])
    assert job.returncode == 0, job.stderr
    assert_alike("together", "alone", 1e-5)


def test_two_ranks_on_two_stand_in_cards(launch, tmp_path, capsys, monkeypatch):
    write_tiny(tmp_path, NO_NORM)
    settings = "optimizer={name: sgd, lr: 0.05, momentum: 0.9}", "data.limit=23", "precision=fp32"
    settings += ("train.batch_size=11",)
    assert command(capsys, "train", *flags("tiny.yaml", "alone", *settings)).status == 0
    monkeypatch.setenv("CNNLAB_THREADS", "2")  # so that other threads compile
    run = flags("tiny.yaml", "together", *settings, "backend=cuda")
    job = launch(2, run, environment=child.environment("t4", cards=2))
    assert job.returncode == 0, job.stderr
    assert_alike("together", "alone", 1e-5)
    for rank in 0, 1:
        used = json.loads(Path(f"cards-{rank}.json").read_text())
        assert used["open"] == [rank] and used["sums"] >= 9 and used["replays"] > 0


def test_two_stand_in_cards_share_rank_0s_tuned_plans_and_resume_with_them(launch, monkeypatch):
    def run(output, epochs, *fastest):
        return [
            *flags(planted.write(), output, "tune=true", f"train.epochs={epochs}"),
            "--resume",
            fastest,
        ]

    small, large = ["64x64", 1], ["128x128", 2]
    job = launch(
        2,
        run("whole", 2, large, small),
        run("parts", 1, small, small),
        environment=child.environment("t4", cards=2),
    )
    assert job.returncode == 0, job.stderr
    assert job.stderr.count("tuning: timing") == 1  # the second run found them in the cache
    monkeypatch.setenv("CNNLAB_PLANS", "nowhere")
    job = launch(2, run("parts", 2, small, large), environment=child.environment("t4", cards=2))
    assert job.returncode == 0 and "tuning" not in job.stderr, job.stderr
    assert_same_bits(tensors("parts"), tensors("whole"))
    plans = model_file.read(Path("parts/last.safetensors")).training["plans"]
    assert "128x128 /2" in plans.values()
    assert json.loads(Path("cards-1.json").read_text())["tiles"] == ["128x128"]


@pytest.mark.parametrize(
    ("host", "cause"),
    [({"cards": 1}, "2 ranks for 1 GPU"), ({"cards": 2, "nccl": 0}, 'pip install ".[nccl1')],
)
def test_ranks_that_cannot_use_nccl(launch, tmp_path, host, cause):
    run = flags(str(write_tiny(tmp_path)), "out", "backend=cuda")
    job = launch(2, run, environment=child.environment("t4", **host))
    assert (job.returncode, job.stderr.count(cause)) == (2, 1), job.stderr


def test_one_ranks_signal_stops_all_and_they_resume_exactly(launch, tmp_path):
    # The last batch of 3 gives rank 1 one sample, so its last batch norm reads running averages.
    write_tiny(tmp_path, TINY.replace("- dense: 3", "- dense: 5\n    - batchnorm\n    - dense: 3"))
    settings = "data.validation=0.2", "train.batch_size=23"
    job = launch(
        2,
        flags("tiny.yaml", "unbroken", *settings),
        [*flags("tiny.yaml", "out", *settings), {"step": 6, "rank": 1, "signal": signal.SIGTERM}],
        ["--resume", "out"],
    )
    assert job.returncode == 143
    assert job.stderr.count("--resume out") == job.stderr.count("after step 2 of epoch 2") == 1
    assert_same_bits(tensors("out"), tensors("unbroken"))
    assert_alike("out", "unbroken", 0)


def test_a_killed_rank_ends_the_job_and_it_resumes_on_fewer(launch, tmp_path):
    config, settings = write_tiny(tmp_path, NO_NORM), ["precision=fp64"]
    kill = {"step": 9, "rank": 2, "signal": signal.SIGKILL}
    assert launch(3, [*flags("tiny.yaml", "out", *settings), kill]).returncode != 0
    assert len(read_history(Path("out"))) == 1
    stop = {"step": 14, "rank": 0, "signal": signal.SIGINT}
    assert launch(2, ["--resume", "out", stop]).returncode == 130
    cnnlab.fit("out/config.yaml", output="out", resume=True)
    assert_alike("out", cnnlab.fit(config, {"precision": "fp64"}).folder, 1e-9)


def test_one_ranks_error_reaches_all_and_the_next_run_goes_on(launch, tmp_path):
    cnnlab.fit(write_tiny(tmp_path), output="taken")
    shutil.copy("tiny.npz", "0.npz")
    job = launch(
        2,
        flags("tiny.yaml", "taken"),
        flags("tiny.yaml", "out", "data.path=RANK.npz"),
        flags("tiny.yaml", "out", "seed=RANK"),
        flags("tiny.yaml", "diverged", "optimizer={name: sgd, lr: 1e30}"),
        flags("tiny.yaml", "out"),
    )
    assert job.returncode == 2
    errors = [line for line in job.stderr.splitlines() if line.startswith("error: ")]
    causes = "never overwritten", "rank 1: .*1.npz", "rank 1: .*seed = 0, not 1", "NaN"
    for error, cause in zip(errors, causes, strict=True):
        assert re.search(cause, error)
    assert len(read_history(Path("out"))) == 3


@pytest.mark.parametrize("runs", [1, 2])
def test_a_rank_that_fails_alone_in_training_ends_the_job(launch, tmp_path, runs):
    write_tiny(tmp_path)
    Path("out").mkdir()
    Path("out/tensorboard").touch()  # where rank 0 needs a folder after the first epoch
    failing = flags("tiny.yaml", "out", "tensorboard=true")
    job = launch(2, *[failing, flags("tiny.yaml", "next")][:runs])
    assert (job.returncode, "cannot be written" in job.stderr) == (1, True)
    assert not Path("next").exists()


@pytest.mark.parametrize("variable", cluster.SIZE_VARIABLES)
def test_copies_without_mpi4py_are_refused(tmp_path, monkeypatch, capsys, variable):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    monkeypatch.setenv(variable, "4")
    refused = command(capsys, "train", "--config", write_tiny(tmp_path))
    assert (refused.status, "need mpi4py" in refused.err) == (2, True)
    assert not Path("runs").exists()
    monkeypatch.setenv("CNNLAB_MPI", "0")
    assert command(capsys, "train", "--config", "tiny.yaml").status == 0


def test_a_launcher_of_another_mpi_is_refused(launch, tmp_path):
    words = [sys.executable, "-m", "cnnlab.train", "--config", write_tiny(tmp_path)]
    environment = os.environ | {"OMPI_COMM_WORLD_SIZE": "2"}
    refused = subprocess.run(words, env=environment, capture_output=True, text=True)
    assert (refused.returncode, "mpi4py sees 1" in refused.stderr) == (2, True)


@pytest.mark.parametrize(
    ("cores", "rivals", "quota", "threads"), [(16, 4, [], 4), (4, 1, [], 4), (64, 4, [8], 2)]
)
def test_ranks_on_a_host_share_its_cores(monkeypatch, cores, rivals, quota, threads):
    for name in ("CNNLAB_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "OMP_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(machine, "place", machine.Place(1, 1, host_ranks=4, rivals=rivals))
    monkeypatch.setattr(machine, "own_cores", lambda: set(range(cores)))
    monkeypatch.setattr(machine, "_cpu_quotas", lambda: quota)
    assert machine.thread_count() == threads


def test_only_rank_0_downloads(monkeypatch):
    monkeypatch.delenv("CNNLAB_OFFLINE")
    monkeypatch.setattr(download, "_try_download", lambda *_: pytest.fail("it downloads"))
    monkeypatch.setattr(machine, "place", machine.Place(rank=1))
    with pytest.raises(cnnlab.Error, match="rank 1 finds no set"):
        download.fetch("set.gz", "0" * 64, ["http://127.0.0.1"])


def test_the_ranks_share_out_a_sweeps_runs(mpiexec, monkeypatch, tmp_path):
    words = ["-m", "cnnlab", "sweep", "--config", write_tiny(tmp_path), "--vary", "seed=0,1"]
    words = [mpiexec, "-n", "2", sys.executable, *words, "--output", "out"]
    monkeypatch.setenv("CNNLAB_THREADS", "1")  # for the run here too, as the bits depend on it
    done = subprocess.run(words, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0 and done.stdout.count("training loss") == 1
    assert "(2 runs)" in done.stdout
    assert "run 1 of 2 on rank 0" in done.stderr and "run 2 of 2 on rank 1" in done.stderr
    assert_alike("out/seed=1", cnnlab.fit("tiny.yaml", {"seed": 1}, quiet=True).folder, 0)
