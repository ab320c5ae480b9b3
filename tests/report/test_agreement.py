"""A report says so when a run's files and its data no longer belong together."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import cnnlab
from cnnlab.report.record import read_record
from tests.report.test_page import Page
from tests.running import TINY, command, tinted, write_tiny

OPTIONS = {"data.validation": 0.2}


@pytest.fixture
def run(tmp_path):
    return cnnlab.fit(write_tiny(tmp_path), OPTIONS, "out", quiet=True)


def test_an_untouched_run_has_no_notice(run):
    record = read_record(run.folder)
    assert (record.notices, record.result, record.history) == ([], run.result, run.history)


def test_after_the_test_set_changes_the_page_shows_todays_score_and_says_so(run, tmp_path, capsys):
    x, y = tinted(31, seed=1)
    write_tiny(tmp_path, y_test=(y + 1) % 3)
    status, _, err = command(capsys, "report", "out")
    page, today = Page("out"), run.model.evaluate(x, (y + 1) % 3)["accuracy"]
    assert status == 0 and all("test data or the model has changed" in t for t in (err, page.text))
    assert f"{today:.2%}" in page.texts
    assert f"{run.result['test_accuracy']:.2%}" not in page.texts


def test_other_test_images_with_the_same_accuracy(run, tmp_path):
    x, y = tinted(31, seed=1)
    x[0] = x[3]
    assert run.model.evaluate(x, y)["accuracy"] == run.result["test_accuracy"]
    write_tiny(tmp_path, x_test=x)
    (notice,) = read_record(run.folder).notices
    assert "test data or the model has changed" in notice


def test_other_training_data(run, tmp_path):
    write_tiny(tmp_path, x_train=np.roll(tinted(90)[0], 3, axis=0))
    (notice,) = read_record(run.folder).notices
    assert "training or validation data has changed" in notice


def test_another_runs_best_model(run):
    other = cnnlab.fit("tiny.yaml", OPTIONS | {"optimizer.lr": 0.02})
    shutil.copy(other.folder / "best.safetensors", "out")
    assert "not the model that this run picked" in read_record(run.folder).notices[0]


def test_metrics_and_a_result_that_are_behind_the_checkpoint(run):
    shutil.copytree("out", "earlier")
    longer = cnnlab.fit("tiny.yaml", OPTIONS | {"train.epochs": 4}, "out", resume=True)
    for name in ("metrics.csv", "result.json"):
        shutil.copy(Path("earlier", name), "out")
    record = read_record(run.folder)
    assert (record.history, record.result) == (longer.history, None)
    assert [text.split()[0] for text in record.notices] == ["metrics.csv", "result.json"]


def test_a_users_own_report_beside_their_own_config_is_left_alone(capsys):
    Path("config.yaml").write_text(TINY)
    assert [command(capsys, "report", ".").status for _ in "ab"] == [0, 0]
    Path("report.html").write_text("mine")
    assert command(capsys, "report", ".").status == 2
    assert Path("report.html").read_text() == "mine"
