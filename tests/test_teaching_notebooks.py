"""The notebooks that teach run in a real kernel, and the exercises catch the usual slips."""

import re
import runpy
import shutil
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from PIL import Image

import cnnlab
from cnnlab.layers import Layer
from cnnlab.losses import Loss
from cnnlab.optim import Optimizer
from tests.running import tinted

NOTEBOOKS = Path(__file__).parents[1] / "docs/notebooks"
SOLUTIONS = (NOTEBOOKS / "solutions.py").read_text(encoding="utf-8")
CHECKS = {
    "MyDense": "dense",
    "MyCrossEntropy": "cross_entropy",
    "MyConv": "conv",
    "MyMaxPool": "max_pool",
    "MyBatchNorm": "batch_norm",
    "MyAdam": "adam",
}


@pytest.fixture(autouse=True)
def _as_a_student(monkeypatch):
    monkeypatch.delenv("MPLBACKEND", raising=False)
    for family in Layer, Loss, Optimizer:
        monkeypatch.setattr(family, "kinds", dict(family.kinds))
    shutil.copy(NOTEBOOKS / "checks.py", ".")  # a student is not given the solutions


def read(name):
    notebook = nbformat.read(NOTEBOOKS / f"{name}.ipynb", as_version=4)
    nbformat.validate(notebook)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    return notebook


def cell_of(notebook, name):
    return next(cell for cell in notebook.cells if cell.id == name)


def run(notebook, *more_cells):
    """The number of pictures. Jupyter paints stderr red, so a healthy notebook has none."""
    notebook.cells += map(nbformat.v4.new_code_cell, more_cells)
    NotebookClient(notebook, timeout=300).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert [output.text for output in outputs if output.get("name") == "stderr"] == []
    assert "warning" not in "".join(output.get("text", "") for output in outputs).lower()
    return sum("image/png" in output.get("data", {}) for output in outputs)


def text_of(notebook, name):
    outputs = cell_of(notebook, name).outputs
    return "".join(output.get("text") or output.data["text/plain"] for output in outputs)


@pytest.mark.parametrize("name", ["course", "exercises", "finetune"])
def test_a_notebooks_links_lead_somewhere(name):
    prose = "".join(cell.source for cell in read(name).cells if cell.cell_type == "markdown")
    targets = re.findall(r"\]\(([^)]+)\)", prose)
    assert targets and all((NOTEBOOKS / target).exists() for target in targets)


# ---- course.ipynb and finetune.ipynb ----

CLAIMS = """
low, good, high = (one[-1]["validation_accuracy"] for one in histories.values())
assert good > 0.9 and high < 0.3 < low < 0.7, (low, good, high)
assert "dead" in rushed.health(x[:128], y[:128]).notes[0]
assert accuracies["cnn", "shuffled"] < accuracies["cnn", "images"] - 0.2, accuracies
assert abs(accuracies["dense", "shuffled"] - accuracies["dense", "images"]) < 0.1, accuracies
assert shares["squares"] < 0.2 and shares["marked circles"] > 0.8, shares
heat = cheat.gradcam(some, SQUARE, layer="relu3")
assert heat[:, :8, :8].mean() > 5 * heat[:, 8:, 8:].mean()
"""


def test_the_experiments_come_out_as_their_text_says_and_the_tasks_run_as_written():
    notebook = read("course")
    tasks = re.findall(r"```python\n(.*?)```", cell_of(notebook, "try").source, re.DOTALL)
    assert len(tasks) == 3
    assert run(notebook, CLAIMS, "EPOCHS = 1", *tasks) == 9


def write_photos_and_weights():
    for index, (image, label) in enumerate(zip(*tinted(30), strict=True)):
        Path(f"photos/{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(f"photos/{label}/{index}.png")
    blocks = [{"residual": {"name": f"block{n}_1", "layers": [{"conv": 4}]}} for n in (1, 2, 3)]
    layers = [{"conv": 4}, *blocks, "global_avgpool", {"dense": {"units": 9, "name": "head"}}]
    cnnlab.Model(layers, (6, 6, 3)).save("base.safetensors")


def test_fine_tuning_runs_and_shows_each_plot_once():
    notebook = read("finetune")
    cell_of(notebook, "settings").source += "\nWEIGHTS, EPOCHS = 'base.safetensors', 2"
    write_photos_and_weights()
    assert run(notebook) == 3
    assert "epoch 2/2:" in text_of(notebook, "cell-7")
    assert Path("runs/finetune/model.onnx").exists()


# ---- exercises.ipynb ----


def solution(name):
    return re.search(rf"@dataclass\nclass {name}\b.*?(?=\n\n\n|\Z)", SOLUTIONS, re.DOTALL)[0]


def solve(notebook, names):
    """Each cell keeps its last line, the check. Its given part must be the solution's too."""
    for name in names:
        cell = cell_of(notebook, name)
        assert solution(name).startswith(re.split("def forward|def apply", cell.source)[0])
        cell.source = f"{solution(name)}\n{cell.source.splitlines()[-1]}"


def test_unsolved_exercises_say_so_and_nothing_stands_in_for_them():
    notebook = read("exercises")
    last_step = cell_of(notebook, "train").source
    run(notebook, *map(solution, list(CHECKS)[:-1]), last_step, "assert 'model' not in dir()")
    for name in CHECKS:
        assert text_of(notebook, name).startswith("Not solved yet. Write ")
    assert f"First solve {', '.join(CHECKS)}." in text_of(notebook, "train")
    assert "First solve MyAdam." in text_of(notebook, notebook.cells[-2].id)


def test_the_solutions_pass_and_train_a_network():
    notebook = read("exercises")
    solve(notebook, CHECKS)
    run(notebook)
    for name in CHECKS:
        assert text_of(notebook, name).startswith("Solved. ")
    assert float(re.search(r"names ([\d.]+)%", text_of(notebook, "train"))[1]) > 90


def verdict(name, right, wrong):
    """What the check says of the solution with that change."""
    assert right in solution(name)
    changed = SOLUTIONS.replace(solution(name), solution(name).replace(right, wrong))
    Path("student.py").write_text(changed, encoding="utf-8")
    return runpy.run_path("checks.py")[CHECKS[name]](runpy.run_path("student.py")[name])


SLIPS = {
    "MyDense": [
        ("self.w.value.T", "self.w.value", "return x @ self.w.value + self.b.value"),
        ("self.w.value.T", "self.w.value", "x is (1, 2), self.w.value is (3, 2)"),
        (" + self.b.value", "", "[5.0, 11.0, 17.0] in place of [5, 11, 27]"),
        ("dy.T @ x", "x.T @ dy", "transpose"),
        ("dy.T @ x", "dy.T @ x / len(x)", "weight wrong"),
        ("dy.sum(axis=0)", "dy", "Sum the gradient over the samples"),
        ("dy.sum(axis=0)", "dy.mean(axis=0)", "bias wrong"),
        ("self.b.grad = dy.sum(axis=0)", "pass", "bias wrong"),
        ("return dy @ self.w.value", "return 0 * x", "dx wrong"),
        ("return dy @", "dy @", "return statement"),
    ],
    "MyCrossEntropy": [
        (" - scores.max(axis=1, keepdims=True)", "", "largest score"),
        ("scores.max(axis=1, keepdims=True)", "scores.max()", "each row's largest"),
        ("return shifted - np.log(", "return np.log(np.exp(shifted) / ", "rounds to 0"),
        ("output)).sum(axis=1)", "output)).sum(axis=1).mean()", "one loss for each sample"),
        ("target * self.log_softmax(output)", "target * output", "Divide by each row's sum"),
        ("- target", "/ len(target) - target / len(target)", "Do not divide"),
        ("np.exp(self.log_softmax(output))", "output", "needs the probabilities"),
        (
            "np.exp(self.log_softmax(output))",
            "np.exp(output) / np.exp(output).sum(axis=1, keepdims=True)",
            "backward fails for scores near 1000",
        ),
    ],
    "MyConv": [
        ("value[:, r, s].T", "value[:, -1 - r, -1 - s].T", "Do not flip"),
        ("value[:, r, s].T", "value[:, s, r].T", "or transpose"),
        ("y += ", "y = ", "For the example above"),
        ("border, (0, 0)])", 'border, (0, 0)], "edge")', "with zeros"),
        ("[...] += dy", "[...] = dy", "use +="),
        ("dy @ self.w.value[:, r, s]", "dy @ self.w.value[:, -1 - r, -1 - s]", "unflipped"),
        ("dpadded[:, self.padding :, self.padding :]", "dpadded", "Cut the border"),
        ("self.w.grad[:, r, s]", "self.w.grad[:, s, r]", "weight wrong"),
        ("dy.sum(axis=pixels)", "dy.sum(axis=0)", "Sum the gradient"),
        ("dy.sum(axis=pixels)", "dy[0].sum(axis=(0, 1))", "bias wrong"),
        ("r :: self.stride, s :: self.stride", "r:, s:", "With a stride"),
    ],
    "MyMaxPool": [
        ("[...] += dy", "[...] = dy", "use +="),
        ("cells.max(axis=0)", "cells.max(axis=0, initial=0)", "may be negative"),
        ("cells.max(axis=0)", "cells.mean(axis=0)", "largest value"),
        ("(winners == number)", "0.25", "gets all of its dy"),
        ("cells.argmax(axis=0)", "cells.argmin(axis=0)", "gets all of its dy"),
    ],
    "MyBatchNorm": [
        (" - dy.mean(axis=pixels)", "", "three terms"),
        (" - x_hat * (dy * x_hat).mean(axis=pixels)", "", "three terms"),
        ("self.gamma.value / sigma", "1 / sigma", "three terms"),
        ("(dy * x_hat).sum(", "dy.sum(", "weight wrong"),
        ("x.mean(axis=pixels)", "x.mean(axis=0)", "each channel's mean"),
        ("x.var(", "x.std(", "each channel's mean"),
        (" + self.eps", "", "Add eps"),
        ("if ctx.learning", "if False", "After a training step"),
        ("if ctx.learning", "if ctx.training", "only if ctx.learning"),
        ("self.momentum * (mean", "(1 - self.momentum) * (mean", "a tenth of the way"),
        ("(variance - ", "(np.sqrt(variance) - ", "After a training step"),
        (" if ctx.training else self.running_mean.value", "", "must use the running mean"),
        ("if ctx.training:", "if True:", "only its first term"),
    ],
    "MyAdam": [
        (' ** state["t"]', " * 0", "3.16 times lr"),
        (' ** state["t"]', "", "later ones are not"),
        ("m[...] =", "m =", "later ones are not"),
        ("w -= ", "w = w - ", "in place"),
        ("w -= ", "w += ", "uphill"),
        ("w -= lr", "w -= self.lr", "Use the argument lr"),
        ("grad**2", "grad", "NaN"),
        ("np.sqrt(v_hat) + self.eps", "np.sqrt(v_hat + self.eps)", "after taking the root"),
        (" + self.eps", "", "after taking the root"),
    ],
}


@pytest.mark.parametrize(
    ("name", "right", "wrong", "hint"), [(name, *slip) for name in SLIPS for slip in SLIPS[name]]
)
def test_a_usual_slip_fails_with_a_hint_that_fits_it(name, right, wrong, hint, capfd):
    found = verdict(name, right, wrong)
    assert capfd.readouterr().err == ""
    assert not found and found.state == "Not right yet."
    assert hint in found.reason and len(found.reason) < 500


def pool_that_marks_every_maximum(marks):
    body = solution("MyMaxPool")
    changed = body.replace("cells.argmax(axis=0)", marks)
    return verdict("MyMaxPool", body, changed.replace("(winners == number)", "winners[number]"))


def test_tied_values_may_share_a_gradient_but_not_multiply_it():
    marks = "(cells == cells.max(axis=0))"
    assert "choose one winner" in pool_that_marks_every_maximum(marks).reason
    assert pool_that_marks_every_maximum(f"{marks} / {marks}.sum(axis=0)")


def test_the_running_variance_may_be_unbiased():
    assert verdict("MyBatchNorm", "(variance - ", "(x.var(axis=pixels, ddof=1) - ")


def test_loops_over_the_pixels_are_right_but_slow():
    loops = (
        "y = np.zeros((len(x), *self.output_shape))\n"
        "        for n, p, q, c in np.ndindex(y.shape):\n"
        "            y[n, p, q, c] = cells[:, n, p, q, c].max()\n"
        "        return y"
    )
    found = verdict("MyMaxPool", "return cells.max(axis=0)", loops)
    assert found and "slow" in found.reason
    for name in "MyMaxPool", "MyConv":
        assert "slow" not in verdict(name, "", "").reason


@pytest.mark.parametrize("name", list(CHECKS)[:-1])
def test_a_right_forward_is_not_enough(name):
    start = re.search(r"def backward.*\n", solution(name))[0]
    found = verdict(name, start, f"{start}        raise NotImplementedError\n")
    assert not found and repr(found).startswith("Not solved yet. Write backward")
