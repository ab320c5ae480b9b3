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


# ---- Folds ----


def test_folds_share_a_row_and_hold_out_each_sample_once_under_any_seed(sweep, capsys):
    outcome = sweep("--vary", "data.fold=0,1,2", "--vary", "seed=0,1", "--set", "data.folds=3")
    assert "cross-validation (3 folds, 6 runs)" in outcome.out and "warning" not in outcome.err
    held = []
    for name in ("data.fold=0,seed=0", "data.fold=1,seed=1", "data.fold=2,seed=0"):
        rows = command(capsys, "evaluate", f"out/{name}", "--split", "validation", "--csv").out
        held += [int(line.split(",")[0]) for line in rows.splitlines()[1:]]
    assert sorted(held) == list(range(90))

    (group,) = cnnlab.compare("out").as_dict()["groups"]
    scores = [cnnlab.compare(f"out/{name}").as_dict()["groups"][0] for name in folders()]
    losses = [one["runs"][0]["validation_loss"] for one in scores]
    expected = {"mean": statistics.mean(losses), "deviation": statistics.stdev(losses)}
    assert group["results"]["validation_loss"] == pytest.approx(expected)
    assert [run["fold"] for run in group["runs"]] == [0, 0, 1, 1, 2, 2]


def test_a_sweep_over_some_of_the_folds_says_so(sweep):
    outcome = sweep("--vary", "data.fold=0,1", "--epochs", "1")
    assert "runs 2 of 5 folds" in outcome.err and "(2 of 5 folds)" in outcome.out


def finished(name, settings, **result):
    """A run's folder with just what `compare` reads."""
    Path(name).mkdir(parents=True)
    Path(name, "config.yaml").write_text(json.dumps(settings))
    Path(name, "metrics.csv").write_text("epoch,loss,accuracy,lr,seconds\n1,0.5,0.5,0.1,1.0\n")
    result = {"epochs": 1, "test_loss": None, "test_accuracy": None} | result
    Path(name, "result.json").write_text(json.dumps(result))
    Path(name, "report.html").write_text("")


def test_a_score_that_some_folds_lack_is_the_mean_of_the_others():
    for fold, auc in enumerate([0.5, None, 0.7]):
        data = {"folds": 3, "fold": fold}
        finished(f"out/{fold}", {"data": data}, validation_auc=auc, validation_mae=100 * fold)
    table = str(cnnlab.compare("out"))
    assert "60.00% ± 14.14% (2 of 3)" in table and "100.0 ± 100" in table


# ---- The page ----


def page_of(capsys, *runs, page="page.html"):
    assert command(capsys, "compare", *runs, "--output", page).status == 0
    return Path(page).read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("monitor", "first", "second", "best"),
    [
        ("loss", {"validation_r2": 0.2, "test_r2": 0.9}, {"validation_r2": 0.3, "test_r2": 0}, "b"),
        (
            "mae",
            {"validation_r2": 0, "validation_mae": 1},
            {"validation_r2": 1, "validation_mae": 2},
            "a",
        ),
        ("loss", {"validation_loss": 0.1}, {"validation_loss": 0.2, "validation_r2": 0.9}, "a"),
        ("loss", {"test_accuracy": 0.5}, {"test_accuracy": 0.6}, "b"),
    ],
)
def test_the_best_row_is_marked_by_what_all_rows_have(capsys, monitor, first, second, best):
    finished("a", {"size": 1, "train": {"monitor": monitor}}, **first)
    finished("b", {"size": 2, "train": {"monitor": monitor}}, **second)
    assert re.findall(r'<td>(\w)<span class="badge">', page_of(capsys, "a", "b")) == [best]


def test_a_split_that_leaks_is_not_marked_best(capsys):
    finished("a", {"data": {"group_pattern": "^p."}}, validation_auc=0.5)
    finished("b", {"data": {"group_pattern": None}}, validation_auc=0.9)
    assert 'class="badge"' not in page_of(capsys, "a", "b")


def test_rows_link_to_their_reports_unless_that_names_a_home(capsys, monkeypatch):
    finished("ann/runs/a #1", {"seed": 0})
    finished("ann/runs/b", {"seed": 1})
    monkeypatch.setenv("HOME", str(Path("ann").resolve()))
    monkeypatch.setenv("USERPROFILE", str(Path("ann").resolve()))
    links = re.findall(r'<a href="(.*?)">(.*?)<', page_of(capsys, "ann/runs", page="ann/p.html"))
    assert links == [("runs/a%20%231/report.html", "seed 0"), ("runs/b/report.html", "seed 1")]
    assert "<a " not in page_of(capsys, "ann/runs")


def test_the_first_epoch_does_not_flatten_the_curves():
    def limits(*losses):
        history = [{"epoch": n, "loss": loss} for n, loss in enumerate(losses, start=1)]
        return cnnlab.compare({"run": history}).plot().axes[0].get_ylim()

    assert limits(9, 1.4, 1.2, 1) == pytest.approx((0.95, 1.45))
    assert limits(1.6, 1.4, 1.2, 1)[1] > 1.6


def test_in_the_dark_charts_are_turned_over_and_photos_are_not(tmp_path, reports):
    cnnlab.fit(write_tiny(tmp_path), output="run", quiet=True)
    page = Path("run/report.html").read_text(encoding="utf-8")
    images = re.findall(r'<img src="[^"]*" alt="([^"]*)"( class="chart")?', page)
    assert {alt for alt, is_chart in images if is_chart} >= {"the loss in each epoch"}
    assert all("filter" not in alt for alt, is_chart in images if is_chart)
    assert not all(is_chart for _, is_chart in images) and "prefers-color-scheme: dark" in page
