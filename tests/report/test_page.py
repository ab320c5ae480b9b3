import re
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import cnnlab
from cnnlab.api.model import core_of
from cnnlab.backends.augmentation import Augment
from cnnlab.report import charts, gallery
from tests.running import TINY, command, tinted, write_tiny


class Page(HTMLParser):
    """A report as a browser takes it: its elements, its text and its tables' rows."""

    def __init__(self, folder):
        super().__init__()
        self.elements, self.texts, self.rows = [], [], []
        self.source = Path(folder, "report.html").read_text("utf-8")
        self.feed(self.source)
        self.text = " ".join(self.texts)
        self.figures = {file.stem for file in Path(folder, "figures").glob("*.png")}

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))
        if tag == "tr":
            self.rows.append([])

    def handle_data(self, text):
        self.texts.append(text)
        if self.rows and text.strip():
            self.rows[-1].append(text)

    def has_row(self, *cells):
        return any(row[: len(cells)] == list(cells) for row in self.rows)


def dense(inputs, outputs, loss, **arrays):
    np.savez("data.npz", **arrays)
    return {
        "backend": "numpy",
        "data": {"name": "npz", "path": "data.npz"},
        "model": {"input": [inputs], "layers": [{"dense": outputs}]},
        "loss": loss,
        "train": {"epochs": 1},
    }


@pytest.mark.filterwarnings("error")  # such as matplotlib's for a letter that its font lacks
def test_a_run_ends_with_a_true_and_self_contained_page(tmp_path, reports):
    x, y = tinted(31, seed=1)
    y[:3] = 1  # two of these were not, so there are mistakes to show
    names = ["<script>", r"$\x$", "猫"]
    run = cnnlab.fit(write_tiny(tmp_path, y_test=y), {"data.classes": names})
    page, guesses = Page(run.folder), run.model.predict(x).argmax(axis=1)
    assert f"{run.result['test_accuracy']:.2%}" in page.texts
    for k, name in enumerate(names):
        counts = np.bincount(guesses[y == k], minlength=3)
        assert page.has_row(str(k), name, *map(str, counts))
        precision, recall = counts[k] / (guesses == k).sum(), counts[k] / counts.sum()
        assert page.has_row(str(k), name, f"{precision:.1%}", f"{recall:.1%}")
    assert page.has_row("conv1", "6×6×4", "144", "108", "4", "3,888")
    shown = {more["alt"] for _, more in page.elements if more.get("alt", "").startswith("sample")}
    assert shown == {f"sample {row}" for row in np.flatnonzero(guesses != y)}
    assert page.figures >= {"loss", "confusion", "mistakes", "batch", "filters", "maps_conv1"}

    assert "script" not in dict(page.elements)
    links = [more[key] for _, more in page.elements for key in ("src", "href") if key in more]
    assert links and all(link.startswith("data:") for link in links)
    assert not re.search(r"url\(|@import", page.source)


def test_regression_leaves_the_users_matplotlib_alone():
    x = np.linspace(-1, 1, 20)
    config = dense(1, 1, "quadratic", x_train=x, y_train=2 * x, x_test=x, y_test=2 * x)
    program = f"""
import sys, cnnlab
fit = cnnlab.fit
assert "matplotlib" not in sys.modules
import matplotlib
matplotlib.use("svg")
matplotlib.rcParams["text.usetex"] = True
fit({config!r}, output="out")
assert matplotlib.rcParams["text.usetex"] and matplotlib.get_backend() == "svg"
assert "matplotlib.pyplot" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)
    page, errors = Page("out"), cnnlab.load("out", "numpy").predict(x).ravel() - 2 * x
    assert page.figures == {"loss", "predictions", "fit"}
    assert f"{np.sqrt(np.mean(errors**2)):.4g}" in page.texts


def test_a_thousand_classes(reports):
    x, y = np.random.default_rng(0).normal(size=(1000, 2)), np.arange(1000)
    run = cnnlab.fit(dense(2, 1000, "cross_entropy", x_train=x, y_train=y, x_test=x, y_test=y))
    page = Page(run.folder)
    assert {"The commonest confusions", "All 1,000 classes"} <= set(page.texts)
    assert len(page.source) < 1_500_000


def test_one_logistic_output_on_grey_images_with_no_test_split(reports):
    for row, image in enumerate(tinted(6)[0]):
        Path("images", "ab"[row % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(Path("images", "ab"[row % 2], f"{row}.png"))
    config = {
        "backend": "numpy",
        "data": {"name": "folder", "path": "images"},
        "model": {"input": [200, 150, 1], "layers": ["flatten", {"dense": 1}]},
        "loss": "binary_cross_entropy",
        "train": {"epochs": 1},
    }
    page = Page(cnnlab.fit(config).folder)
    assert "there is no test set" in page.text
    assert "training accuracy" in page.texts
    assert page.figures >= {"confusion", "batch", "filters"}


def test_an_interrupted_run_whose_data_has_gone(tmp_path, capsys):
    cnnlab.fit(write_tiny(tmp_path), output="out", quiet=True)
    Path("out/result.json").unlink()
    Path("tiny.npz").unlink()
    status, out, err = command(capsys, "report", "out")
    assert (status, out.strip()) == (0, str(Path("out/report.html")))
    page = Page("out")
    assert page.figures == {"loss", "accuracy", "filters"}
    assert "has not finished" in page.text
    assert all(re.search(r"left out.*tiny\.npz", text) for text in (err, page.text))


def test_a_run_that_never_finished_an_epoch(capsys):
    Path("out").mkdir()
    assert "not a run's folder" in command(capsys, "report", "out").err
    Path("out/config.yaml").write_text(TINY)
    assert command(capsys, "report", "out").status == 0
    assert Page("out").has_row("dense1", "3")
    Path("out/metrics.csv").write_text("epoch,loss\none,two\n")
    assert "metrics.csv: is damaged" in command(capsys, "report", "out").err


def test_a_failure_to_draw_costs_only_the_report(tmp_path, reports, monkeypatch, capsys):
    def fail(*arguments):
        raise ValueError("no ink")

    monkeypatch.setattr(charts, "learning_curve", fail)
    config = write_tiny(tmp_path)
    status, _, err = command(capsys, "train", "--config", config, "--output", "out", "--quiet")
    assert status == 0 and re.match("warning: .*no ink", err)
    assert Path("out/result.json").exists() and cnnlab.load("out", "numpy")
    status, _, err = command(capsys, "report", "out")
    assert status == 1 and re.match("error: .*no ink", err)


def test_the_batch_shown_is_augmented_but_not_normalised(tmp_path):
    model, x = cnnlab.fit(write_tiny(tmp_path)).model, tinted(8)[0]
    plan = Augment(flip="alternate")
    both = gallery.augmented(core_of(model), x, plan, 0) + gallery.augmented(
        core_of(model), x, plan, 1
    )
    np.testing.assert_allclose(both, x.astype(int) + x[:, :, ::-1], atol=0.01)


def test_names_inside_pictures():
    names = ["γάτα", "$x$", "猫", "a" * 40]
    expected = ["γάτα", "$x$", "class 2", "aaaaaaaaaa… (3)"]
    assert [charts.drawable(name, k) for k, name in enumerate(names)] == expected
