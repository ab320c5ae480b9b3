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
from cnnlab.report import charts, gallery, scores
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
    assert page.figures >= {"lr", "roc", "precision_recall", "grad_cam", "network", "health"}
    assert "Nothing looks wrong." in page.texts and "Not shown" not in page.texts

    assert "script" not in dict(page.elements)
    links = [more[key] for _, more in page.elements for key in ("src", "href") if key in more]
    anchors = [f"#{more['id']}" for tag, more in page.elements if tag == "section"]
    assert [link for link in links if not link.startswith("data:")] == anchors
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
    assert page.figures == {"loss", "lr", "predictions", "fit", "network", "health"}
    assert f"{np.sqrt(np.mean(errors**2)):.4g}" in page.texts


def test_a_thousand_classes(reports, curves):
    x, y = np.random.default_rng(0).normal(size=(1000, 2)), np.arange(1000)
    run = cnnlab.fit(dense(2, 1000, "cross_entropy", x_train=x, y_train=y, x_test=x, y_test=y))
    page = Page(run.folder)
    assert {"The commonest confusions", "All 1,000 classes"} <= set(page.texts)
    assert len(page.source) < 1_500_000
    assert [sum(bool(one.label) for one in curves[0]), len(curves[0])] == [6, 36]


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
    assert page.figures == {"loss", "accuracy", "lr", "network", "filters", "filters_learned"}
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


# ---- Curves ----


def area(points):
    x, y = points.T
    return abs(np.sum(np.diff(x) * (y[1:] + y[:-1]) / 2))


def test_the_curves_of_a_worked_example():
    has = np.array([0, 0, 1, 1], bool)
    roc, other = scores.both_curves(has, np.array([0.1, 0.4, 0.35, 0.8]), "cat", 0.35)
    assert roc.points.tolist() == [[0, 0], [0, 0.5], [0.5, 0.5], [0.5, 1], [1, 1]]
    assert area(other.points) == pytest.approx(5 / 6)
    assert (roc.label, other.label) == ("cat: AUC 75.0%", "cat: AP 83.3%")
    assert roc.mark == other.mark == (0.5, 0.5)  # a tag is given above its threshold, not at it


def test_a_million_samples_give_a_short_curve_of_the_right_area():
    generator = np.random.default_rng(0)
    has = generator.random(1_000_000) < 0.1
    roc, other = scores.both_curves(has, generator.normal(has * 2**0.5), "", None)
    assert area(roc.points) == pytest.approx(0.8413, abs=3e-3)  # Φ(1)
    assert len(roc.points) < 2000 and len(other.points) < 20_000


@pytest.fixture
def curves(monkeypatch):
    """Those of each plot that is drawn."""
    drawn = []
    draw = charts.unit_curves

    def spy(some, *more, **options):
        drawn.append(some)
        return draw(some, *more, **options)

    monkeypatch.setattr(charts, "unit_curves", spy)
    return drawn


def test_tags_are_shown_by_their_thresholds_and_without_the_unknown(curves):
    layers = [cnnlab.layers.Dense(3)]
    model = cnnlab.Model(layers, (3,), "binary_cross_entropy", "numpy", task="tags")
    model.load_state_dict({"dense1.weight": np.eye(3), "dense1.bias": np.zeros(3)})
    model.thresholds = [0.2, 0.5, 0.5]
    x = np.array([[-2, -1, 1, 9], [-1, -1, 1, 1], [-1, -1, -1, -1]], float).T
    y = np.array([[0, 1, 1, np.nan], [0, 0, 1, 1], [0, 0, 0, 0]]).T
    model.report(x, y, "report.html")
    page = Page(".")
    assert page.has_row("0", *["100.0%"] * 5, "20.0%", "2")
    assert [(one.label, one.mark) for one in curves[0]] == [
        ("0: AUC 100.0%", (0, 1)),
        ("1: AUC 100.0%", (0, 1)),
    ]
    for words in "Unknown tags, 1 in all", "has none: 1 here", "exactly its tags":
        assert words in page.text


def test_an_autoencoder_with_nothing_held_out_leads_with_its_main_score(reports):
    x = np.random.default_rng(0).random((6, 8, 8, 1))
    config = dense(0, 0, "quadratic", x_train=x, y_train=x, x_test=x, y_test=x)  # which are copies
    config["model"] = {"input": [8, 8, 1], "layers": [{"conv": 1}]}
    page = Page(cnnlab.fit(config).folder)
    assert re.search("<dt>(.*?)</dt>", page.source)[1] == "training R²"
    assert "health" in page.figures and "Grad-CAM: the model gives a map" in page.text


# ---- Looking inside ----


def header(page):
    return page.source.split("</header>")[0]


@pytest.mark.parametrize(
    ("layers", "alarm"),
    [
        ([{"repeat": {"times": 10, "layers": [{"dense": 8}, "sigmoid"]}}], "gradient vanishes"),
        ([{"dense": {"units": 8, "init": "zero"}}, "relu"], "8 of 8 in relu1"),
    ],
)
def test_what_ails_the_model_is_said_at_the_top(reports, layers, alarm):
    x = np.random.default_rng(0).normal(size=(64, 2))
    y = (x[:, 0] > 0).astype(int)
    config = dense(2, 2, "cross_entropy", x_train=x, y_train=y, x_test=x, y_test=y)
    config["model"]["layers"][:0] = layers
    page = Page(cnnlab.fit(config).folder)
    assert alarm in header(page)
    assert re.search("Grad-CAM, .*Feature maps: the model's input is not an image", page.text)


def test_blocks_come_before_their_contents_and_sum_them():
    block = {"residual": {"name": "block", "layers": [{"conv": 2}, "relu", {"conv": 2}]}}
    layers = [block, "flatten", {"dense": 3}]
    model = cnnlab.Model.from_config(
        {"model": {"input": [4, 4, 2], "layers": layers, "freeze": ["conv1"]}, "backend": "numpy"}
    )
    model.report(np.ones((2, 4, 4, 2), np.float32), [0, 1], "report.html")
    rows = Page(".").rows
    start = [row[0] for row in rows].index("block")
    assert rows[start][1:3] + rows[start][4:] == ["partly frozen", "4×4×2", "72", "4", "1,152"]
    assert [row[:2] for row in rows[start + 1 : start + 4]] == [
        ["conv1", "frozen"],
        ["relu1", "4×4×2"],
        ["conv2", "4×4×2"],
    ]


def test_filters_are_called_noise_until_they_have_left_their_start(tmp_path):
    model = cnnlab.fit(write_tiny(tmp_path)).model
    assert "mostly the noise" in gallery.filters(core_of(model), None)
    weights = model.state_dict()
    weights["conv1.weight"][:, 0] += 3  # each now finds an edge
    model.load_state_dict(weights)
    assert "noise" not in gallery.filters(core_of(model), None)


def test_a_layer_that_cannot_go_backward_costs_only_its_sections(capsys):
    class OneWay(cnnlab.layers.Layer, kind="one_way"):
        def forward(self, x, ctx):
            return x

        def backward(self, dy, ctx):
            raise ValueError("no way back from /home/me/secret/layer.py")

    layers = [cnnlab.layers.Conv(2), cnnlab.layers.Flatten(), OneWay(), cnnlab.layers.Dense(3)]
    cnnlab.Model(layers, (6, 6, 3), backend="numpy").report(*tinted(6), "report.html")
    page = Page(".")
    assert re.search("Grad-CAM, Health: .*no way back", page.text)
    assert "Feature maps" in page.texts and "secret" not in page.source


def test_a_users_own_plot_under_a_figures_name_stays(tmp_path, capsys):
    cnnlab.fit(write_tiny(tmp_path), output="out", quiet=True)
    Path("out/figures").mkdir()
    Path("out/figures/roc.png").write_bytes(b"mine")
    for _ in range(2):
        (note,) = command(capsys, "report", "out").err.splitlines()
        assert "roc.png is not cnnlab's" in note
    assert Path("out/figures/roc.png").read_bytes() == b"mine"


def test_the_runs_notes_outlast_a_resume_and_its_data(tmp_path, reports, capsys):
    config = write_tiny(tmp_path)
    stated = {"data.normalize": {"mean": [120] * 3, "std": [60] * 3}}
    cnnlab.fit(config, stated | {"train.epochs": 1}, output="out")
    assert "Divide the mean and the std by 255" in header(Page("out"))
    cnnlab.fit(config, stated | {"train.epochs": 2}, output="out", resume=True)
    Path("tiny.npz").unlink()
    command(capsys, "report", "out")
    assert header(Page("out")).count("Divide the mean and the std by 255") == 1
