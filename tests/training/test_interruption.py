"""Signals, saves in mid-epoch, kills and a full disk."""

import itertools
import os
import shlex
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

import cnnlab
from cnnlab.formats import model_file, run_folder
from cnnlab.training.step import Step
from scripts import kill_and_resume
from tests.devices import use_backend
from tests.running import assert_same_bits, command, scores, tinted, write_tiny

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="it needs POSIX signals")

OPTIONS = {"data.validation": 0.2, "train.patience": 5}  # 72 samples: five steps an epoch


@pytest.fixture
def config(tmp_path):
    return write_tiny(tmp_path)


def during_step(monkeypatch, number, action):
    """Calls `action` as the step of that number is about to run, once."""
    run, waiting = Step.run, [action]

    def run_after_action(step, samples, tick, *others):
        if tick.step == number and waiting:
            waiting.pop()()
        run(step, samples, tick, *others)

    monkeypatch.setattr(Step, "run", run_after_action)


def checkpoint_of(folder):
    return model_file.read(Path(folder, "last.safetensors"))


def assert_same_run(first, second):
    assert scores(first.history) == scores(second.history)
    assert scores([first.result]) == scores([second.result])
    assert_same_bits(first.model.state_dict(), second.model.state_dict())
    ours, theirs = checkpoint_of(first.folder), checkpoint_of(second.folder)
    assert_same_bits(ours.tensors | ours.training_tensors, theirs.tensors | theirs.training_tensors)


@pytest.mark.parametrize("step", [1, 3, 5, 7, 15])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_that_step_and_the_run_resumes_exactly(config, monkeypatch, step, number):
    unbroken, handler = cnnlab.fit(config, OPTIONS), signal.getsignal(number)
    during_step(monkeypatch, step, lambda: signal.raise_signal(number))
    with pytest.raises(KeyboardInterrupt, match="and saved"):
        cnnlab.fit(config, OPTIONS, "out")
    assert checkpoint_of("out").training["steps"] == step
    assert signal.getsignal(number) is handler
    assert_same_run(cnnlab.fit(config, OPTIONS, "out", resume=True), unbroken)


@pytest.mark.parametrize(
    ("backend", "options"),
    [
        ("numpy", {"train.accumulate": 2, "train.drop_last": True, "train.batch_size": 10}),
        ("numpy", {"train.patience": 1, "train.epochs": 30, "optimizer.lr": 0.3}),
        ("emulator", {"precision": "fp16", "data.limit": 40, "train.epochs": 2}),
        ("gpu", {"precision": "fp16"}),
    ],
)
def test_a_run_that_is_stopped_at_every_other_step(config, monkeypatch, backend, options):
    options = OPTIONS | options | {"backend": use_backend(monkeypatch, backend, "fp16")}
    unbroken = cnnlab.fit(config, options)
    assert len(unbroken.history) < 30
    for step in range(1, checkpoint_of(unbroken.folder).training["steps"] + 1, 2):
        during_step(monkeypatch, step, lambda: signal.raise_signal(signal.SIGTERM))
        with pytest.raises(KeyboardInterrupt):
            cnnlab.fit(config, options, "out", resume=True)
    assert_same_run(cnnlab.fit(config, options, "out", resume=True), unbroken)


def test_the_printed_command_resumes(config, monkeypatch, capsys):
    Path("mine.py").touch()
    during_step(monkeypatch, 8, lambda: signal.raise_signal(signal.SIGTERM))
    stopped = command(
        capsys, "train", "--config", config, "--output", "my run", "--import", "mine.py"
    )
    assert stopped.status == 143
    words = shlex.split(stopped.err.splitlines()[-1])
    assert words == ["python", "-m", "cnnlab.train", "--resume", "my run", "--import", "mine.py"]
    too_few = command(capsys, "train", *words[3:], "--epochs", 1)
    assert (too_few.status, "begun 2 epochs" in too_few.err) == (2, True)
    resumed = command(capsys, "train", *words[3:])
    assert (resumed.status, "after step 2 of epoch 2" in resumed.err) == (0, True)


@pytest.mark.parametrize(("gap", "saved_steps"), [(0.0, 8), (1.0, 6)])
def test_a_second_signal_stops_at_once_but_an_echo_does_not(
    config, monkeypatch, capsys, gap, saved_steps
):
    def twice():
        with monkeypatch.context() as patch:
            patch.setattr(time, "monotonic", itertools.count(0.0, gap).__next__)
            signal.raise_signal(signal.SIGINT)
            signal.raise_signal(signal.SIGINT)

    during_step(monkeypatch, 8, twice)
    assert command(capsys, "train", "--config", config, "--output", "out").status == 130
    assert checkpoint_of("out").training["steps"] == saved_steps


def test_a_signal_during_the_test_leaves_a_run_that_finishes(config, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr("cnnlab.run.running.examine", lambda *_: signal.raise_signal(signal.SIGTERM))
        stopped = command(capsys, "train", "--config", config, "--output", "out")
    assert (stopped.status, "--resume out" in stopped.err) == (143, True)
    assert_same_run(cnnlab.fit(config, output="out", resume=True), cnnlab.fit(config))


def test_a_long_epoch_saves_by_itself(config, monkeypatch):
    unbroken = cnnlab.fit(config, OPTIONS)
    monkeypatch.setattr("cnnlab.run.recorder.SAVE_SECONDS", -1)
    during_step(monkeypatch, 9, lambda: sys.exit("the power fails"))
    with pytest.raises(SystemExit):
        cnnlab.fit(config, OPTIONS, "out")
    assert checkpoint_of("out").training["steps"] == 8
    assert_same_run(cnnlab.fit(config, OPTIONS, "out", resume=True), unbroken)


@pytest.mark.parametrize("other", ["emulator", "gpu"])
def test_a_run_moves_to_another_backend_in_mid_epoch(config, monkeypatch, other):
    options = {"train.epochs": 1, "optimizer": "sgd"}
    unbroken, backend = cnnlab.fit(config, options), use_backend(monkeypatch, other)
    during_step(monkeypatch, 3, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        cnnlab.fit(config, options, "out")
    moved = cnnlab.fit(config, options | {"backend": backend}, "out", resume=True)
    assert moved.result["backend"] == "cuda"
    assert scores(moved.history)[0] == pytest.approx(scores(unbroken.history)[0], rel=1e-5)


def test_a_run_in_another_thread_leaves_signals_alone(config):
    thread = threading.Thread(target=cnnlab.fit, args=(config, None, "out"))
    thread.start()
    thread.join()
    assert Path("out/result.json").exists()


def test_kills_at_random_moments(tmp_path):
    kill_and_resume.check(kills=3, seed=0, folder=tmp_path)


def test_a_full_disk_leaves_the_last_checkpoint_whole(config):
    import resource

    cnnlab.fit(config, {"train.epochs": 1}, "out")
    before = Path("out/last.safetensors").read_bytes()
    limit = (len(before) // 2,) * 2  # no file can grow past it
    failed = subprocess.run(
        [sys.executable, "-B", "-m", "cnnlab.train", "--resume", "out", "--epochs", "2", "--quiet"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limit),
        capture_output=True,
        text=True,
    )
    assert failed.returncode == 1
    _, error = failed.stderr.splitlines()  # after the note on the longer schedule
    assert error.startswith(f"error: out{os.sep}last.safetensors: cannot be written")
    assert Path("out/last.safetensors").read_bytes() == before
    assert len(cnnlab.fit(config, {"train.epochs": 2}, "out", resume=True).history) == 2


def test_one_changed_pixel_is_a_changed_data_set(tmp_path):
    x, y = tinted(300)
    config = write_tiny(tmp_path, x_train=x, y_train=y)
    cnnlab.fit(config, {"train.epochs": 1}, "out")
    x[297, 5, 5, 2] ^= 1
    write_tiny(tmp_path, x_train=x, y_train=y)
    with pytest.raises(cnnlab.Error, match="the data has changed"):
        cnnlab.fit(config, output="out", resume=True)


def test_a_closed_terminal_saves_but_not_under_nohup(config, monkeypatch):
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    try:
        monkeypatch.setattr("cnnlab.run.interruption.ECHO_SECONDS", -1)
        during_step(monkeypatch, 3, lambda: [signal.raise_signal(signal.SIGHUP) for _ in "ab"])
        with pytest.raises(KeyboardInterrupt, match="and saved"):
            cnnlab.fit(config, output="out")
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        during_step(monkeypatch, 5, lambda: signal.raise_signal(signal.SIGHUP))
        assert len(cnnlab.fit(config, output="out", resume=True).history) == 3
    finally:
        signal.signal(signal.SIGHUP, before)


def test_sigusr1_saves_and_stops_unless_the_program_has_a_use_for_it(config, monkeypatch, capsys):
    monkeypatch.setattr("cnnlab.run.interruption.ECHO_SECONDS", -1)
    during_step(monkeypatch, 3, lambda: [signal.raise_signal(signal.SIGUSR1) for _ in "ab"])
    stopped = command(capsys, "train", "--config", config, "--output", "out")
    assert (stopped.status, checkpoint_of("out").training["steps"]) == (128 + signal.SIGUSR1, 3)
    heard = []
    before = signal.signal(signal.SIGUSR1, lambda *_: heard.append(True))
    try:
        during_step(monkeypatch, 5, lambda: signal.raise_signal(signal.SIGUSR1))
        resumed = cnnlab.fit(config, output="out", resume=True)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert heard
    assert_same_run(resumed, cnnlab.fit(config))


def test_ctrl_c_that_also_ends_the_reader_of_a_pipe(config):
    words = [sys.executable, "-m", "cnnlab.train", "--config", config, "--output", "out"]
    words += ["--epochs", "9999", "--quiet"]
    with subprocess.Popen(words, stderr=subprocess.PIPE) as process:
        while process.poll() is None and not Path("out/metrics.csv").exists():
            time.sleep(0.02)
        process.stderr.close()
        process.send_signal(signal.SIGINT)
    assert process.returncode == 130


@pytest.mark.parametrize("file", ["last.safetensors", "best.safetensors", "metrics.csv"])
def test_a_crash_between_the_files_of_an_epoch(config, monkeypatch, file):
    """The second epoch is the best, and the run is then finished with the epochs that it has."""
    options, replace, written = OPTIONS | {"schedule": "constant"}, Path.replace, []

    def crash_at_the_second(partial, path):
        written.append(path.name)
        return sys.exit("the power fails") if written.count(file) == 2 else replace(partial, path)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Path, "replace", crash_at_the_second)
        cnnlab.fit(config, options, "out")
    options["train.epochs"] = len(checkpoint_of("out").training["history"])
    resumed, unbroken = cnnlab.fit(config, options, "out", resume=True), cnnlab.fit(config, options)
    assert_same_run(resumed, unbroken)
    assert scores(run_folder.read_history(resumed.folder)) == scores(unbroken.history)


@pytest.mark.parametrize("file", ["last.safetensors", "best.safetensors"])
def test_a_lost_file_is_named_before_any_training(config, monkeypatch, file):
    during_step(monkeypatch, 8, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        cnnlab.fit(config, OPTIONS, "out")
    Path("out", file).unlink()
    before = {path: path.read_bytes() for path in Path("out").iterdir()}
    with pytest.raises(cnnlab.Error, match=f"its {file}.* is missing"):
        cnnlab.fit(config, OPTIONS, "out", resume=True)
    assert {path: path.read_bytes() for path in Path("out").iterdir()} == before
