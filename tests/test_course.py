"""The course's ideas against outside references, and what docs/course.md quotes, states and draws.

test_docs.py runs that page's examples, and layers/test_gradients.py has the finite differences.
"""

import re
import sys
from pathlib import Path
from textwrap import dedent

import numpy as np
import pytest
import scipy.signal
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from cnnlab import Error, Model, Trainer, optim
from cnnlab import layers as L
from cnnlab.config import load_config
from cnnlab.functional import convolve2d, correlate2d
from cnnlab.model.summary import Summary
from scripts import course_pictures
from tests.devices import BACKENDS, use_backend

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs/course.md").read_text(encoding="utf-8")
QUOTES = re.findall(r'^```python quote="(.+?)"\n(.*?)^```', PAGE, re.MULTILINE | re.DOTALL)
EXACT = {"backend": "numpy", "precision": "fp64", "fuse": False}

sizes = st.tuples(st.integers(1, 7), st.integers(1, 7))


def last_line_of(quote, file):
    """Its number in the file, which must hold the quoted lines one after another."""
    lines = (ROOT / file).read_text(encoding="utf-8").splitlines(keepends=True)
    count = quote.count("\n")
    ends = range(count, len(lines) + 1)
    found = [end for end in ends if dedent("".join(lines[end - count : end])) == quote]
    assert found, f"docs/course.md quotes lines that {file} no longer has:\n{quote}"
    return found[0]


def lines_run_by(function):
    seen = set()

    def note(frame, event, argument):
        seen.add((frame.f_code.co_filename, frame.f_lineno))
        return note

    before = sys.gettrace()
    sys.settrace(note)
    try:
        function()
    finally:
        sys.settrace(before)
    return {(Path(file).as_posix().rpartition("/cnnlab/")[2], line) for file, line in seen}


def test_the_quoted_code_is_in_the_source_and_runs_in_a_training_step():
    assert len(QUOTES) == PAGE.count("```python") > 0
    layers = [L.Conv(2), L.BatchNorm(), L.MaxPool(2), L.Conv(2), L.Flatten(), L.Dense(3)]
    trainer = Trainer(Model(layers, (4, 4, 1), **EXACT), "adam")
    x = np.random.default_rng(0).random((3, 4, 4, 1))
    seen = lines_run_by(lambda: trainer.step(x, [0, 1, 2]))
    for file, quote in QUOTES:
        assert (file.removeprefix("cnnlab/"), last_line_of(quote, file)) in seen, quote


def test_the_script_draws_the_pictures_that_the_page_shows(monkeypatch):
    fit = Trainer.fit  # test_docs.py trains these models in full
    monkeypatch.setattr(Trainer, "fit", lambda self, x, y, epochs, *more: fit(self, x, y, 2, *more))
    course_pictures.main(Path("pictures"))
    shown = set(re.findall(r"\]\(pictures/(.+?)\)", PAGE))
    assert shown == {file.name for file in Path("pictures").iterdir()}
    for name in shown:
        file = ROOT / "docs/pictures" / name
        assert file.stat().st_size < 40_000
        with Image.open(file) as picture:  # its own white ground keeps it legible on a dark page
            assert picture.convert("RGBA").getpixel((0, 0)) == (255, 255, 255, 255)


def test_the_worked_backward_pass_of_a_convolution():
    model = Model([L.Conv(1, 2, padding="valid")], (3, 3, 1), "quadratic", **EXACT)
    w = np.reshape([1.0, 2, 3, 4], (1, 2, 2, 1))
    model.load_state_dict({"conv1.weight": w, "conv1.bias": [0.0]})
    x = np.arange(1.0, 10).reshape(1, 3, 3, 1)
    y = model.forward(x) - np.reshape([1, 0, 0, 2], (1, 2, 2, 1))  # so that this is Δ
    assert model.gradients(x, y)[1]["conv1.weight"].ravel().tolist() == [11, 14, 20, 23]
    assert model.trace(x, y)["conv1"].delta.ravel().tolist() == [1, 2, 0, 3, 6, 4, 0, 6, 8]


@pytest.mark.parametrize(
    ("pool", "dx"), [(L.MaxPool, [0, 12, 0, 0, 0, 0]), (L.AvgPool, [1, 3, 2, 1, 3, 2])]
)
def test_the_worked_backward_pass_of_a_pool(pool, dx):
    x = np.reshape([1.0, 5, 2, 3, 4, 0], (1, 2, 3, 1))
    model = Model([pool(2, stride=1)], (2, 3, 1), **EXACT)
    (trace,) = model.trace(x, output_gradient=np.reshape([4.0, 8], (1, 1, 2, 1))).values()
    assert trace.delta.ravel().tolist() == dx


def test_the_worked_losses():
    unchanged = Model([L.Scale(1)], [2], "quadratic", **EXACT)
    assert unchanged.evaluate([[3, 4], [1, 0]], [[0, 0], [0, 0]])["loss"] == (25 / 2 + 1 / 2) / 2
    softmax = Model([L.Softmax()], [4], **EXACT)
    assert softmax.evaluate(np.log([[0.2, 0.5, 0.1, 0.2]]), [1])["loss"] == pytest.approx(np.log(2))


def test_a_cross_entropys_delta_is_the_output_less_the_target():
    x = np.array([[1.0, 2, 0], [0, -1, 3]])
    logistic = Model([L.Dense(1), L.Sigmoid()], [3], "binary_cross_entropy", **EXACT)
    last = logistic.trace(x[:1], [1])["sigmoid1"]
    np.testing.assert_allclose(last.delta, last.output - 1)
    summed = {"name": "cross_entropy", "reduction": "sum"}
    model = Model([L.Dense(4), L.Softmax()], [3], summed, **EXACT)
    by_hand = (model.predict(x) - np.eye(4)[[1, 3]]).T @ x
    np.testing.assert_allclose(model.gradients(x, [1, 3])[1]["dense1.weight"], by_hand)


@pytest.mark.parametrize(("side", "dense"), [(32, 3_072), (200, 120_000)])
def test_a_filters_size_does_not_depend_on_the_images(side, dense):
    for layers, count in (([L.Flatten(), L.Dense(1)], dense), ([L.Conv(1)], 27)):
        assert Model(layers, (side, side, 3)).summary().as_dict()["total"]["weights"] == count


@pytest.mark.parametrize("mode", ["full", "same", "valid", "Same"])
@given(x_size=sizes, w_size=sizes)
def test_correlation_and_convolution_match_scipy(mode, x_size, w_size):
    generator = np.random.default_rng(0)
    x, w = generator.standard_normal(x_size), generator.standard_normal(w_size)
    for ours in (correlate2d, convolve2d):
        if mode == "valid" and (w_size[0] > x_size[0] or w_size[1] > x_size[1]):
            with pytest.raises(Error, match="must fit"):
                ours(x, w, mode)
        else:
            theirs = getattr(scipy.signal, ours.__name__)(x, w, mode.lower())
            np.testing.assert_allclose(ours(x, w, mode), theirs, atol=1e-12, strict=True)


def test_pixels_do_not_wrap_around():
    assert correlate2d(np.uint8([[200, 200]]), np.uint8([[1, 1]]), "valid").item() == 400


@pytest.mark.parametrize("bad", [[1, 2], [[1], [2, 3]], [[]], [["a"]], np.ones((2, 2, 3))])
def test_only_matrices_are_correlated(bad):
    with pytest.raises(Error, match=r"\bx\b"):
        convolve2d(bad, [[1]])


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_conv_layer_adds_up_scipys_correlations(monkeypatch, backend):
    model = Model([L.Conv(2, 15, 2, "full")], (9, 8, 3), backend=use_backend(monkeypatch, backend))
    x, w = np.random.default_rng(0).random((9, 8, 3)), model.state_dict()["conv1.weight"]
    maps = [sum(scipy.signal.correlate2d(x[..., c], f[..., c]) for c in range(3)) for f in w]
    np.testing.assert_allclose(model.forward([x])[0], np.dstack(maps)[::2, ::2], atol=1e-5)


def test_more_sigmoids_fit_a_smooth_function_at_least_ten_times_better():
    x, errors = np.linspace(-3, 3, 100), []
    for units in (2, 64):
        model = Model([L.Dense(units), L.Sigmoid(), L.Dense(1)], [1], "quadratic", "numpy")
        Trainer(model, optim.Adam(0.1, (0.9, 0.9)), "full", schedule="cosine").fit(
            x, np.sin(3 * x), 1500
        )
        between = (x[1:] + x[:-1]) / 2
        errors.append(np.std(model.predict(between).ravel() - np.sin(3 * between)))
    assert errors[0] > 10 * errors[1]


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_products_gradient_where_a_factor_is_zero(monkeypatch, backend):
    model = Model([L.Product(3)], [3], "quadratic", use_backend(monkeypatch, backend))
    np.testing.assert_array_equal(model.trace([[0, 2, 3]], [-1.0])["product1"].delta, [[6, 0, 0]])


@pytest.mark.parametrize("backend", BACKENDS)
def test_each_delta_follows_the_recursion(monkeypatch, backend):
    layers = [L.Dense(4), L.Tanh(), L.Dense(3), L.Sigmoid(), L.Dense(2), L.Softmax()]
    model = Model(layers, [5], backend=use_backend(monkeypatch, backend))
    x, w = np.random.default_rng(0).standard_normal((3, 5)), model.state_dict()
    trace = model.trace(x, [0, 1, 1])
    a1, a2, a3 = (trace[name].output for name in ("tanh1", "sigmoid1", "softmax1"))
    delta3 = (a3 - np.eye(2)[[0, 1, 1]]) / 3
    delta2 = a2 * (1 - a2) * (delta3 @ w["dense3.weight"])
    delta1 = (1 - a1**2) * (delta2 @ w["dense2.weight"])
    for name, delta in (("softmax1", delta3), ("sigmoid1", delta2), ("tanh1", delta1)):
        np.testing.assert_allclose(trace[name].delta, delta, atol=1e-6)
    np.testing.assert_allclose(trace["tanh1"].signal, x @ w["dense1.weight"].T, atol=1e-5)
    np.testing.assert_array_equal(trace["dense1"].output_gradient, trace["tanh1"].delta)


@pytest.mark.parametrize("backend", BACKENDS[1:])
@pytest.mark.parametrize(
    ("middle", "loss"),
    [
        ([L.Tanh()], "quadratic"),
        ([L.Sigmoid()], "binary_cross_entropy"),
        ([L.Sigmoid(), L.Product(2)], "quadratic"),
    ],
    ids=["regression", "logistic", "sigma-pi"],
)
def test_gradient_descent_on_vectors_stops_at_the_same_epoch(monkeypatch, backend, middle, loss):
    x = np.random.default_rng(0).standard_normal((11, 2))
    y, losses = (x[:, 0] if loss == "quadratic" else x[:, 0] > 0), []
    for name in ("numpy", use_backend(monkeypatch, backend)):
        model = Model([L.Dense(6), *middle, L.Dense(1, init="he")], [2], loss, name)
        history = Trainer(model, optim.SGD(0.3), "full", tolerance=2e-3).fit(x, y, 100)
        losses.append([row["loss"] for row in history])
    assert 3 < len(losses[0]) < 100
    np.testing.assert_allclose(losses[1], losses[0], rtol=1e-4)


def test_the_table_of_vgg16():
    summary = Summary(load_config("vgg16_imagenet")[0].network, batch_size=32)
    table = summary.as_dict()
    assert [row["weights"] for row in table["layers"] if row["weights"]] == [
        *(1_728, 36_864, 73_728, 147_456, 294_912, 589_824, 589_824, 1_179_648),
        *(2_359_296,) * 5,
        *(102_760_448, 16_777_216, 4_096_000),
    ]
    assert table["total"] == {
        "activations": 15_237_608,
        "weights": 138_344_128,
        "biases": 13_416,
        "parameters": 138_357_544,
        "macs": 15_470_264_320,
    }
    for name in ("activations", "weights", "biases", "macs"):
        assert f"{table['total'][name]:,}" in PAGE
    assert table["layers"][5]["output_shape"] == [112, 112, 64]
    assert "58.1 MiB for one sample, 1.8 GiB for a training batch of 32" in str(summary)


def test_a_summary_and_a_history_are_tables_in_a_notebook():
    model = Model([L.Dense(2), L.BatchNorm()], [3], backend="numpy")
    assert (
        "<td>batchnorm1</td><td>2</td><td>2</td><td>2</td><td>2</td>"
        in model.summary()._repr_html_()
    )
    page = Trainer(model, "sgd").fit(np.eye(3), [0, 1, 1], epochs=50)._repr_html_()
    assert "<th>loss</th>" in page and "<tr><td>50</td>" in page
    assert page.count("<tr>") == 1 + 5 + 1 + 5
