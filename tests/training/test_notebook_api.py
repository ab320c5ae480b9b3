"""Training from Python: total_epochs, step, callbacks, keep_best, find_lr and plateau."""

import csv
import sys

import numpy as np
import pytest

import cnnlab
from cnnlab.optim.schedules import Plateau
from tests.devices import use_backend
from tests.running import assert_same_bits, scores, tinted, write_tiny

X, Y = tinted(20)
LAYERS = [{"conv": 4}, "batchnorm", "relu", "flatten", {"dropout": 0.2}, {"dense": 3}]
everywhere = pytest.mark.parametrize("device", ["numpy", "emulator", "gpu"])


def trainer(backend="numpy", layers=LAYERS, optimizer="adam", **options):
    model = cnnlab.Model(layers, X.shape[1:], backend=backend)
    return cnnlab.Trainer(model, optimizer, 8, **options)


def backend_of(monkeypatch, device):
    return "numpy" if device == "numpy" else use_backend(monkeypatch, device)


def assert_same(first, second):
    assert_same_bits(first.model.state_dict(), second.model.state_dict())


@everywhere
def test_ten_calls_are_one_with_total_epochs(monkeypatch, capsys, device):
    options = {"schedule": {"name": "cosine", "warmup": 0.2}, "augment": {"flip": True}}
    whole = trainer(backend := backend_of(monkeypatch, device), **options, keep_best=True)
    whole.fit(X, Y, 10, (X, np.roll(Y, 1)))
    parts = trainer(backend, **options, keep_best=True, total_epochs=10)
    for _ in range(10):
        parts.fit(X, Y, 1, (X, np.roll(Y, 1)))
    assert_same(whole, parts)
    assert scores(whole.history) == scores(parts.history) and capsys.readouterr().err == ""
    with pytest.raises(cnnlab.Error, match="would pass total_epochs=10"):
        parts.fit(X, Y, 1, 0.2)


@everywhere
@pytest.mark.parametrize(("epochs", "accumulate"), [(1, 1), (3, 1), (3, 2)])
def test_a_loop_of_steps_is_an_unshuffled_fit(monkeypatch, device, epochs, accumulate):
    """A loop does not say where its epochs end, so dropout's masks agree only in the first."""
    layers = LAYERS if epochs == 1 else [one for one in LAYERS if "dropout" not in one]
    backend, size = backend_of(monkeypatch, device), 8 * accumulate
    fitted, stepped = (trainer(backend, layers, shuffle=False, accumulate=accumulate) for _ in "ab")
    history = fitted.fit(X, Y, epochs)
    for _ in range(epochs):
        batches = [(X[at : at + size], Y[at : at + size]) for at in range(0, 20, size)]
        total = sum(stepped.step(x, y) * len(y) for x, y in batches)
    assert_same(fitted, stepped)
    assert total / 20 == pytest.approx(history[-1]["loss"])


def test_steps_replay_a_graph(monkeypatch):
    from cnnlab.model.core import ModelCore

    one = trainer(use_backend(monkeypatch, "emulator"))
    one.step(X[:8], Y[:8]), one.step(X[8:16], Y[8:16])
    monkeypatch.delattr(ModelCore, "backpropagate")
    assert one.step(X[:8], Y[:8], lr=0) != one.step(X[8:16], Y[8:16], lr=0)


@pytest.mark.parametrize("options", [{}, {"layers": LAYERS[3::2], "augment": {"shift": 2}}])
def test_each_step_draws_afresh_and_takes_its_rate(options):
    one = trainer(**options)
    before = one.model.state_dict()["dense1.weight"]
    assert len({one.step(X, Y, lr=0) for _ in range(3)}) == 3
    np.testing.assert_array_equal(one.model.state_dict()["dense1.weight"], before)


def test_keep_best_ends_with_the_lowest_validation_loss():
    one = trainer(optimizer={"name": "adam", "lr": 0.03}, keep_best=True, patience=2)
    losses = one.fit(X, Y, 30, (X, np.roll(Y, 1)))["validation_loss"]
    assert min(losses) < losses[-1]
    assert one.model.evaluate(X, np.roll(Y, 1))["loss"] == pytest.approx(min(losses))
    with pytest.raises(cnnlab.Error, match="give fit a validation"):
        one.fit(X, Y)


def test_a_share_is_held_out_and_never_trained_on():
    seen = []
    one = trainer()
    one.fit(X, Y, 2, 0.25, callbacks=[lambda trainer, row: seen.append(trainer.steps)])
    assert seen == [2, 4] and all(
        value * 5 % 1 < 1e-9 for value in one.history["validation_accuracy"]
    )


class StopAt(cnnlab.Callback):
    def __init__(self, step):
        self.step, self.losses = step, []

    def after_step(self, trainer):
        self.losses.append(trainer.loss)
        trainer.model.predict(X[:3])
        if trainer.steps == self.step:
            trainer.stop()

    def after_epoch(self, trainer, row):
        row["norm"] = np.linalg.norm(trainer.model.state_dict()["dense1.weight"])


@everywhere
def test_callbacks_watch_without_changing_anything(monkeypatch, device):
    plain, watched = (trainer(backend_of(monkeypatch, device)) for _ in "ab")
    plain.fit(X, Y, 3)
    history = watched.fit(X, Y, 9, callbacks=[stop := StopAt(9)])
    assert_same(plain, watched)
    assert stop.losses[2::3] == history["loss"] and type(history[0]["norm"]) is float
    assert len(watched.fit(X, Y, 9, callbacks=[StopAt(10)])) == 4 and watched.steps == 10


@pytest.mark.parametrize("method", ["after_step", "after_epoch"])
def test_an_exception_in_a_callback_leaves_the_trainer_usable(method):
    one, faulty = (
        trainer(progress=True),
        type("Faulty", (cnnlab.Callback,), {method: lambda *_: 1 / 0}),
    )
    with pytest.raises(ZeroDivisionError):
        one.fit(X, Y, 2, callbacks=[faulty()])
    assert one.fit(X, Y, 2)["epoch"] == ([1, 2] if method == "after_step" else [1, 2, 3])


@pytest.mark.parametrize(
    ("callbacks", "message"),
    [
        (print, "is a list"),
        ([StopAt], "is a class"),
        ([3], "neither"),
        ([lambda t, _: t.fit(X, Y)], "cannot call fit"),
    ],
)
def test_wrong_callbacks(callbacks, message):
    with pytest.raises(cnnlab.Error, match=message):
        trainer().fit(X, Y, callbacks=callbacks)


def test_a_run_saves_its_callbacks_columns_and_resumes(tmp_path, reports):
    def log(trainer, row):
        if row["epoch"] == 2:
            row["remark"], row["count"] = "=2+2", 7
            trainer.stop()

    config = write_tiny(tmp_path)
    cnnlab.fit(config, {"train.epochs": 2}, "run", quiet=True, callbacks=[log])
    run = cnnlab.fit(config, None, "run", resume=True, quiet=True)
    assert run.history["count"] == [None, 7, None]
    with (run.folder / "metrics.csv").open() as file:
        assert [row["remark"] for row in csv.DictReader(file)] == ["", "'=2+2", ""]
    from cnnlab.report.record import read_record

    assert read_record(run.folder).history[1]["count"] == 7


@pytest.mark.parametrize(
    ("progress", "terminal", "lines", "bars"),
    [
        (None, False, 0, False),
        (None, True, 2, True),
        (True, False, 2, False),
        (False, True, 0, False),
    ],
)
def test_progress(monkeypatch, capsys, progress, terminal, lines, bars):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    trainer(progress=progress).fit(X, Y, 2)
    err = capsys.readouterr().err
    assert (err.count(": loss "), "%|" in err) == (lines, bars)


def test_a_plot_of_chosen_columns():
    def log(trainer, row):
        row["mood"] = "fine"
        if row["epoch"] != 2:
            row["size"] = np.float32(10 * row["epoch"])

    history = trainer().fit(X, Y, 3, validation=(X, Y), callbacks=[log])
    loss, size, f1 = history.plot("loss", "size", "f1").axes
    assert [list(line.get_ydata()) for line in (*loss.lines, *f1.lines)] == [
        history[name] for name in ("loss", "validation_loss", "validation_f1")
    ]
    assert size.lines[0].get_xydata().tolist() == [[1, 10], [3, 30]]
    assert not any("%" in label.get_text() for label in size.get_yticklabels())
    for column, words in ("sise", "mean 'size'"), ("mood", "a number"), (["loss"], "names of"):
        with pytest.raises(cnnlab.Error, match=words):
            history.plot(column)


def test_a_historys_columns_and_plot():
    history = trainer().fit(X, Y, 3)
    assert (
        history.plot().axes[0].lines[0].get_ydata()[-1]
        == history["loss"][-1]
        == history[-1]["loss"]
    )
    with pytest.raises(KeyError, match="Did you mean 'loss'"):
        history["los"]


def test_find_lr_changes_nothing_and_suggests_a_rate_that_learns():
    one, untouched = (trainer(optimizer={"name": "sgd", "lr": 1e-5}) for _ in "ab")
    search = one.find_lr(X, Y)
    assert search.plot().axes[0].get_xscale() == "log"
    one.fit(X, Y), untouched.fit(X, Y)
    assert_same(one, untouched)
    suggested = trainer(optimizer={"name": "sgd", "lr": search.suggestion})
    assert suggested.fit(X, Y, 10)[-1]["loss"] < 0.3 * one.fit(X, Y, 9)[-1]["loss"]


@pytest.mark.parametrize("patience", [0, 2])
def test_plateau_is_pytorchs(torch, patience):
    losses = (np.linspace(1, 0.5, 40) + np.random.default_rng(0).random(40) / 3).tolist()
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1)
    theirs = torch.optim.lr_scheduler.ReduceLROnPlateau(
        optimizer, factor=0.5, patience=patience, eps=0
    )
    for epoch, loss in enumerate(losses, start=1):
        theirs.step(loss)
        rows = [{"validation_loss": loss} for loss in losses[:epoch]]
        levels = Plateau(0.5, patience).levels(rows, 0, lambda row: row["validation_loss"])
        assert next(levels) == optimizer.param_groups[0]["lr"]


def test_plateau_lowers_the_rate_and_needs_validation():
    one = trainer(
        optimizer={"name": "adam", "lr": 0.03}, schedule={"name": "plateau", "patience": 0}
    )
    assert one.fit(X, Y, 6, (X, np.roll(Y, 1)))["lr"][-1] < 0.003
    with pytest.raises(cnnlab.Error, match="follows the validation loss"):
        one.fit(X, Y)


def test_steps_widen_the_range_that_the_model_knows(capsys):
    model = cnnlab.Model([{"conv": 2}, "flatten", {"dense": 2}], (1, 8, 1), backend="numpy")
    trainer, quiet = cnnlab.Trainer(model, "adam"), np.random.default_rng(0).random((2, 1, 8, 1))
    for x in quiet, 5 * quiet:
        trainer.step(x, [0, 1])
    model.predict(5 * quiet)
    assert capsys.readouterr().err == ""


def test_keep_best_starts_again_on_other_validation_samples():
    model, (x, y) = cnnlab.Model(["flatten", {"dense": 3}], (6, 6, 3), backend="numpy"), tinted(30)
    trainer, other = cnnlab.Trainer(model, "adam", 5, keep_best=True), (y + 1) % 3
    trainer.fit(x, y, 20, (x, y))
    history = trainer.fit(x, other, 2, (x, other))
    assert model.evaluate(x, other)["loss"] == min(history[-2:]["validation_loss"])


def test_a_callback_with_other_arguments_is_refused_at_once():
    trainer = cnnlab.Trainer(cnnlab.Model([{"dense": 2}], (1,), backend="numpy"), "sgd")
    with pytest.raises(cnnlab.Error, match=r"\(trainer, row\)"):
        trainer.fit([0.5], [0], callbacks=[lambda row: None])
    assert trainer.steps == 0
