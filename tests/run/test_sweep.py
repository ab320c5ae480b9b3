"""`cnnlab sweep` and `cnnlab compare`."""

import json
import re
import shutil
import statistics
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import cnnlab
from cnnlab.formats.run_folder import read_result
from cnnlab.run.grid import folder_name, split_values
from tests.running import assert_same_bits, command, tinted, write_tiny

RATES_AND_SEEDS = "--vary", "optimizer.lr=0.01,0.001", "--vary", "seed=0,1"


@pytest.fixture
def sweep(capsys, tmp_path):
    config = write_tiny(tmp_path)
    return lambda *more: command(capsys, "sweep", "--config", config, "--output", "out", *more)


def folders():
    return sorted(path.name for path in Path("out").iterdir() if path.is_dir())


def test_each_run_is_what_train_gives_and_seeds_are_averaged(sweep, capsys):
    outcome = sweep(*RATES_AND_SEEDS)
    assert outcome.status == 0 and "optimizer.lr=0.001 (2 runs)" in outcome.out
    assert folders() == [f"optimizer.lr={r},seed={s}" for r in (0.001, 0.01) for s in (0, 1)]
    alone = cnnlab.fit("tiny.yaml", {"optimizer.lr": 0.001, "seed": 1}, quiet=True)
    swept = cnnlab.load("out/optimizer.lr=0.001,seed=1")
    assert_same_bits(swept.state_dict(), alone.model.state_dict())

    found = json.loads(command(capsys, "compare", "out", "--json").out)
    assert set(found["keys"]) - {"seed"} == {"optimizer.lr"}
    losses = [read_result(Path("out", name))["test_loss"] for name in folders()[:2]]
    expected = {"mean": statistics.mean(losses), "deviation": abs(losses[0] - losses[1]) / 2**0.5}
    assert found["groups"][0]["results"]["test_loss"] == pytest.approx(expected)


def test_the_same_command_trains_only_what_is_left(sweep, monkeypatch, reports):
    def stop_in_the_second_run(*arguments, **keywords):
        def interrupt(trainer, row):
            if row["epoch"] == 2 and len(folders()) == 2:
                raise KeyboardInterrupt

        return cnnlab.fit(*arguments, **keywords, callbacks=[interrupt])

    with monkeypatch.context() as patch:
        patch.setattr("cnnlab.cli.training.fit", stop_in_the_second_run)
        assert sweep("--vary", "seed=0,1,2").status == 130
    saved = Path("out/seed=0/last.safetensors").stat().st_mtime_ns
    outcome = sweep("--vary", "seed=0,1,2")
    assert outcome.status == 0 and outcome.err.count("is done") == 1
    assert Path("out/seed=0/last.safetensors").stat().st_mtime_ns == saved
    whole = cnnlab.fit("tiny.yaml", {"seed": 1}, quiet=True).model
    assert_same_bits(cnnlab.load("out/seed=1").state_dict(), whole.state_dict())


def test_it_goes_on_past_a_run_that_fails_and_names_it(sweep):
    outcome = sweep("--vary", "data.path=absent.npz,tiny.npz")
    assert outcome.status == 1 and "data.path=tiny.npz" in outcome.out
    assert re.search(r"1 of the 2 runs failed.\s+data.path=absent.npz: ", outcome.err)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--vary", "optimizer.lr=0.1,fast"], "optimizer.lr=fast: "),
        (["--vary", "optimizer.lr=0.1,1e-1"], "are the same run"),
        (["--vary", "seed=1,"], "write KEY=A,B"),
        (["--vary", "seed=1,2", "--seed", "3"], "set already"),
        ([], "--vary is missing"),
    ],
)
def test_a_wrong_sweep_is_refused_before_any_run(sweep, words, message):
    outcome = sweep(*words)
    assert outcome.status == 2 and message in outcome.err and not Path("out").exists()


def test_values_may_hold_commas():
    texts = ["[1, 2]", "{a: 1, b: [2, 3]}", "'x, y'", "it's"]
    assert split_values(", ".join(texts)) == texts


@given(st.sets(st.text(min_size=1), min_size=2, max_size=2))
def test_folders_differ_and_suit_every_system(values):
    names = {folder_name({"key": value}).lower() for value in values}
    assert len(names) == 2
    assert all(re.fullmatch(r"[\w=~.+-]{1,119}[\w~+-]", name, re.ASCII) for name in names)


def test_the_page_keeps_names_as_text_and_spares_other_files(capsys, tmp_path):
    for name, seed in (("<b>one", 0), ("$two$", 0)):
        cnnlab.fit(write_tiny(tmp_path), {"seed": seed}, name, quiet=True)
    words = "compare", "<b>one", "$two$", "--output", "page.html"
    assert command(capsys, *words).status == 0 == command(capsys, *words).status
    page = Path("page.html").read_text(encoding="utf-8")
    assert "&lt;b&gt;one" in page and "<b>one" not in page and "data:image/png" in page
    Path("page.html").write_text("mine")
    assert command(capsys, *words).status == 2 and Path("page.html").read_text() == "mine"


def test_histories_and_runs_side_by_side(tmp_path):
    run = cnnlab.fit(write_tiny(tmp_path), quiet=True)
    history = cnnlab.Trainer(cnnlab.Model.from_config("tiny.yaml"), "sgd").fit(*tinted(30), 2)
    comparison = cnnlab.compare({"slow": history, "fast": run.folder})
    slow, fast = (group["results"] for group in comparison.as_dict()["groups"])
    assert slow["loss"]["mean"] == history[-1]["loss"] and slow["test_loss"] is None
    assert fast["test_loss"]["mean"] == run.result["test_loss"]
    assert "<table" in comparison._repr_html_()
    curves = [list(line.get_ydata()) for line in comparison.plot().axes[0].lines]
    assert history["loss"] in curves and run.history["loss"] in curves


@pytest.mark.parametrize("runs", [{}, [], "absent", {"one": 3}, "."])
def test_what_is_no_run_is_refused(runs):
    with pytest.raises(cnnlab.Error):
        cnnlab.compare(runs)


def test_a_decaying_schedule_is_not_extended(sweep):
    assert sweep("--vary", "seed=0").status == 0
    outcome = sweep("--vary", "seed=0,1", "--epochs", "5")
    assert outcome.status == 2 and "spans 3 epochs" in outcome.err and folders() == ["seed=0"]


def test_a_run_that_stopped_early_is_done(sweep, reports):
    words = "--vary", "seed=0", "--set", "train.tolerance=100"
    assert "is done" not in sweep(*words).err and "is done" in sweep(*words).err


def test_an_earlier_releases_run_differs_in_no_key_that_it_lacked():
    shutil.copytree(Path(__file__).parents[1] / "formats/2", "old")
    new = cnnlab.fit("old/config.yaml", {"seed": 5}, quiet=True)
    assert cnnlab.compare(["old", new]).as_dict()["keys"] == ["seed"]
