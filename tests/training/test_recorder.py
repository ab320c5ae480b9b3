"""When a run saves, and what it does about files that are held, foreign or the user's own."""

import logging
import os
import shlex
import shutil
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import cnnlab
from cnnlab.formats import model_file, run_folder
from cnnlab.run import recorder
from cnnlab.run.folder import config_text
from cnnlab.run.interruption import Interruption
from cnnlab.training.loop import Loop
from tests.running import assert_same_bits, command, scores, write_tiny

# One step an epoch. With this rate the validation loss goes up and down.
QUICK = {"data.limit": 12, "data.validation": 0.2, "schedule": "constant", "optimizer.lr": 0.05}


@pytest.fixture
def config(tmp_path):
    return write_tiny(tmp_path)


def after_each_epoch(monkeypatch, action):
    """Calls `action` with the epoch's number, once the recorder has had its turn."""
    monkeypatch.setattr(Interruption, "after_epoch", lambda _, trainer, row: action(row["epoch"]))


def epochs_take(monkeypatch, seconds):
    """On the clock that the recorder reads."""
    clock, epoch = SimpleNamespace(now=0.0), Loop._epoch

    def timed(*arguments):
        clock.now += seconds
        return epoch(*arguments)

    monkeypatch.setattr(Loop, "_epoch", timed)
    monkeypatch.setattr(recorder, "time", SimpleNamespace(monotonic=lambda: clock.now))


def saved_epochs(folder="out"):
    return len(model_file.read(Path(folder, "last.safetensors")).training["history"])


def watch_renames(monkeypatch, action):
    replace = Path.replace
    monkeypatch.setattr(Path, "replace", lambda old, new: (replace(old, new), action(Path(new))))


def follow(capsys, message):
    """Runs the command on a message's last line."""
    python, _, module, *words = shlex.split(message.splitlines()[-1].rpartition(": ")[2])
    assert python == "python"
    return command(capsys, *module.split(".")[1:], *words)


def contents(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


# ---- Growth ----


@pytest.mark.parametrize("seconds", [0.001, 0.1])
def test_the_bytes_written_grow_with_the_epochs_and_not_their_square(config, monkeypatch, seconds):
    sizes = []
    epochs_take(monkeypatch, seconds)
    watch_renames(monkeypatch, lambda file: sizes.append(file.stat().st_size))
    cnnlab.fit(config, QUICK | {"train.epochs": 40}, quiet=True)
    few = sum(sizes)
    run = cnnlab.fit(config, QUICK | {"train.epochs": 240}, quiet=True)
    assert sum(sizes) - few < 6 * few
    assert run_folder.read_history(run.folder) == run.history
    assert saved_epochs(run.folder) == 240


def test_epochs_of_a_second_are_each_saved(config, monkeypatch):
    saved = []
    epochs_take(monkeypatch, 1)
    after_each_epoch(monkeypatch, lambda epoch: saved.append(saved_epochs()))
    cnnlab.fit(config, QUICK | {"train.epochs": 15}, "out")
    assert saved == list(range(1, 16))


def test_however_long_the_history_a_kill_costs_at_most_three_minutes(config, monkeypatch):
    lost = []
    monkeypatch.setattr(recorder, "SECONDS_PER_ROW", 1000)  # as if there were a million rows
    epochs_take(monkeypatch, 50)

    def count_unsaved_steps(epoch):
        lost.append(50 * (epoch - model_file.read(Path("out/last.safetensors")).training["steps"]))

    after_each_epoch(monkeypatch, count_unsaved_steps)
    cnnlab.fit(config, QUICK | {"train.epochs": 20}, "out")
    assert 0 < max(lost) <= 180


def test_a_kill_after_any_write_resumes_to_the_same_best_model(config, monkeypatch):
    options, copies = QUICK | {"train.epochs": 14}, []
    monkeypatch.setattr(recorder, "FIRST_EPOCHS", 1)
    epochs_take(monkeypatch, 0.015)
    with monkeypatch.context() as patch:
        watch_renames(patch, lambda _: copies.append(shutil.copytree("out", f"kill{len(copies)}")))
        whole = cnnlab.fit(config, options, "out")
    with monkeypatch.context() as patch:
        patch.setattr(recorder, "FIRST_EPOCHS", 99)
        plain = cnnlab.fit(config, options, "saved every epoch")
    assert_same_bits(whole.model.state_dict(), plain.model.state_dict())
    assert len(copies) < 2 * 14
    for copy in copies[1:]:
        # It ends where it stands, so that no later epoch can mend a wrong best model.
        epochs = saved_epochs(copy)
        resumed = cnnlab.fit(config, options | {"train.epochs": epochs}, copy, resume=True)
        unbroken = cnnlab.fit(config, options | {"train.epochs": epochs})
        assert_same_bits(resumed.model.state_dict(), unbroken.model.state_dict())


@pytest.mark.parametrize("stop", [lambda: 1 / 0, lambda: signal.raise_signal(signal.SIGINT)])
def test_epochs_that_wait_are_saved_when_the_run_is_stopped(config, monkeypatch, stop):
    options = QUICK | {"train.epochs": 20}
    epochs_take(monkeypatch, 0)
    with monkeypatch.context() as patch, pytest.raises((ZeroDivisionError, KeyboardInterrupt)):
        after_each_epoch(patch, lambda epoch: epoch == 17 and stop())
        cnnlab.fit(config, options, "out")
    assert saved_epochs() == len(run_folder.read_history(Path("out"))) == 17
    resumed, unbroken = cnnlab.fit(config, options, "out", resume=True), cnnlab.fit(config, options)
    assert scores(resumed.history) == scores(unbroken.history)
    assert_same_bits(resumed.model.state_dict(), unbroken.model.state_dict())


def test_resuming_clears_away_what_a_killed_save_left(config):
    cnnlab.fit(config, output="out")
    for name in (".last.safetensors.0123abcd.partial", ".best.safetensors.partial", ".my.partial"):
        Path("out", name).touch()
    cnnlab.fit(config, output="out", resume=True)
    assert [file.name for file in Path("out").glob(".*")] == [".my.partial"]


# ---- TensorBoard ----


def epochs_in_tensorboard():
    from tensorboardX.proto.event_pb2 import Event

    epochs = []
    for log in Path("out/tensorboard").iterdir():
        content = log.read_bytes()
        while content:  # a record is its length, a checksum, an event and another checksum
            end = 12 + int.from_bytes(content[:8], "little")
            event, content = Event.FromString(content[12:end]), content[end + 4 :]
            epochs += [event.step for value in event.summary.value if value.tag == "loss"]
    return sorted(epochs)


def test_tensorboard_has_an_epoch_before_its_checkpoint_does(config, monkeypatch):
    seen = []

    def look(file):
        if file.name == "last.safetensors":
            seen.append(epochs_in_tensorboard())

    watch_renames(monkeypatch, look)
    for epochs in (2, 3):  # as a rule within one second, for which the log is named
        options = {"tensorboard": True, "train.epochs": epochs}
        cnnlab.fit(config, options, "out", resume=True)
    assert seen == [[1], [1, 2], [1, 2, 3]]


# ---- Files that another program has open, as Windows treats them ----


def hold(monkeypatch, name):
    """Returns the set of held names. Clear it, and the program has closed the file."""
    held, replace, unlink = {name}, Path.replace, Path.unlink

    def check(path):
        if path.name in held and path.exists():
            raise PermissionError(13, "The file is being used by another process", str(path))

    monkeypatch.setattr(Path, "replace", lambda old, new: check(new) or replace(old, new))
    monkeypatch.setattr(Path, "unlink", lambda path, **more: check(path) or unlink(path, **more))
    return held


def test_metrics_that_are_held_for_a_while_catch_up(config, monkeypatch, capsys):
    held = hold(monkeypatch, "metrics.csv")
    after_each_epoch(monkeypatch, lambda epoch: epoch == 3 and held.clear())
    run = cnnlab.fit(config, output="out", quiet=True)
    assert capsys.readouterr().err.count("warning: ") == 1
    assert run_folder.read_history(run.folder) == run.history


def test_metrics_that_are_held_to_the_end_and_the_printed_remedy(config, monkeypatch, capsys):
    held = hold(monkeypatch, "metrics.csv")
    status, _, err = command(capsys, "train", "--config", config, "--output", "my run", "--quiet")
    assert (status, len(run_folder.read_history(Path("my run")))) == (0, 1)
    held.clear()
    assert follow(capsys, err).status == 0
    assert len(run_folder.read_history(Path("my run"))) == 3


def test_a_held_result_costs_no_training_and_the_printed_remedy(config, monkeypatch, capsys):
    cnnlab.fit(config, output="out")
    held = hold(monkeypatch, "result.json")
    status, _, err = command(capsys, "train", "--resume", "out", "--epochs", 5)
    assert (status, saved_epochs(), err.count("error: ")) == (1, 5, 1)
    held.clear()
    assert follow(capsys, err).status == 0
    assert run_folder.read_result(Path("out"))["epochs"] == 5


def test_the_resume_command_on_windows(config, monkeypatch, capsys):
    def stop(epoch):
        monkeypatch.setattr("cnnlab.support.errors.sys", SimpleNamespace(platform="win32"))
        signal.raise_signal(signal.SIGINT)

    after_each_epoch(monkeypatch, stop)
    err = command(capsys, "train", "--config", config, "--output", r"runs\shapes").err
    assert err.splitlines()[-1] == r"python -m cnnlab.train --resume runs\shapes"


# ---- The user's files ----


@pytest.mark.parametrize("name", ["report.html", "figures/loss.png", "figures/maps_conv1.png"])
@pytest.mark.parametrize("begun", ["no", "empty", "config"])
@pytest.mark.parametrize("resume", [False, True])
def test_a_users_file_is_never_replaced(config, name, begun, resume):
    Path("lab/figures").mkdir(parents=True)
    Path("lab", name).write_text("mine")
    if begun != "no":
        text = config_text(cnnlab.config.load_config(config)[0])
        Path("lab/config.yaml").write_bytes(text if begun == "config" else b"")
    before = contents("lab")
    with pytest.raises(cnnlab.Error, match=f"{Path(name).name}: is there already"):
        cnnlab.fit(config, output="lab", resume=resume)
    assert contents("lab") == before


def test_other_files_are_not_in_the_way_and_a_default_folder_steps_aside(config):
    Path("runs/tiny/figures").mkdir(parents=True)
    Path("runs/tiny/figures/cell.png").touch()
    Path("runs/tiny/report.html").touch()
    assert cnnlab.fit(config).folder == Path("runs/tiny-2")
    Path("runs/tiny/report.html").rename("moved away")
    assert cnnlab.fit(config, output="runs/tiny").result["epochs"] == 3


# ---- Another run's best model ----

OVERFITS = QUICK | {"train.epochs": 60, "train.patience": 2}


@pytest.mark.parametrize("other", [{"seed": 1}, {"optimizer.lr": 0.04}, {"train.epochs": 1}])
def test_another_runs_best_model_is_refused_and_the_printed_remedy(config, capsys, other):
    cnnlab.fit(config, OVERFITS, "out")
    shutil.copy(cnnlab.fit(config, OVERFITS | other).folder / "best.safetensors", "out")
    before = contents("out")
    with pytest.raises(cnnlab.Error, match=r"replaced by another.*copy last\.safetensors to that"):
        cnnlab.fit(config, OVERFITS, "out", resume=True)
    assert contents("out") == before
    shutil.copy("out/last.safetensors", "out/best.safetensors")
    status, _, err = command(capsys, "train", "--resume", "out")
    assert status == 0 and "stands in for" in err


def test_a_checkpoint_of_an_earlier_release_notices_other_settings(config):
    cnnlab.fit(config, OVERFITS, "out")
    content = model_file.read(Path("out/last.safetensors"))
    content.training["best"] = None  # as the migration leaves it
    model_file.write(Path("out/last.safetensors"), content)
    cnnlab.fit(config, OVERFITS, "out", resume=True)
    shutil.copy(cnnlab.fit(config, OVERFITS | {"seed": 1}).folder / "best.safetensors", "out")
    with pytest.raises(cnnlab.Error, match="replaced by another"):
        cnnlab.fit(config, OVERFITS, "out", resume=True)


def test_where_the_last_epoch_is_the_best_that_model_is_written_again(config, capsys):
    options = QUICK | {"train.epochs": 1}
    own = cnnlab.fit(config, options, "out").model.state_dict()
    cnnlab.fit(config, options | {"precision": "fp64"}, "out", resume=True)
    assert "warning" not in capsys.readouterr().err
    shutil.copy(cnnlab.fit(config, options | {"seed": 1}).folder / "best.safetensors", "out")
    cnnlab.fit(config, options, "out", resume=True)
    assert "is not the model of epoch 1" in capsys.readouterr().err
    assert_same_bits(cnnlab.load("out", "numpy").state_dict(), own)


def test_a_run_without_validation_takes_no_best_model(config):
    cnnlab.fit(config, output="out")
    shutil.copy(cnnlab.fit(config, QUICK).folder / "best.safetensors", "out")
    with pytest.raises(cnnlab.Error, match="is another run's"):
        cnnlab.fit(config, output="out", resume=True)


# ---- What is written reads back ----


@pytest.mark.skipif(sys.platform != "linux", reason="only there can a name have any bytes")
def test_a_run_in_a_folder_whose_name_is_not_utf8(config, monkeypatch):
    logger = logging.getLogger("cnnlab")  # pytest's workers cannot send a log that holds this name
    monkeypatch.setattr(logger, "handlers", logger.handlers[:1])
    folder = os.fsdecode(b"caf\xe9")
    cnnlab.fit(config, QUICK | {"tensorboard": True}, folder)
    run = cnnlab.fit(config, QUICK | {"train.epochs": 4}, folder, resume=True)
    assert_same_bits(cnnlab.load(folder, "numpy").state_dict(), run.model.state_dict())
