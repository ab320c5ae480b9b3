"""Initialisations, the linear schedule, dropping the last batch, and test-time augmentation."""

import json

import numpy as np
import pytest
from PIL import Image
from scipy.signal import correlate
from scipy.special import softmax

import cnnlab
from cnnlab import Error, Model, Trainer, optim
from cnnlab import layers as L
from cnnlab.optim.schedules import Linear
from tests.devices import BACKENDS, use_backend
from tests.running import assert_same_bits, command, tinted, write_tiny


def model_of(*layers, shape=(6, 6, 3), backend="numpy", **options):
    return Model(layers, shape, backend=backend, **options)


def whitening_model(filters=24, **options):
    stem = L.Conv(filters, 2, padding="valid", init="whitening", trainable=False)
    return model_of(stem, L.Flatten(), L.Dense(3), **options)


@pytest.mark.parametrize(
    ("init", "variance"), [("he", 2 / 576), ("glorot", 2 / (576 + 1152)), ("uniform", 1 / 3 / 576)]
)
def test_a_rule_gives_its_variance(init, variance):
    w = model_of(L.Conv(128, init=init), shape=(4, 4, 64)).state_dict()["conv1.weight"]
    assert abs(w.mean()) < 0.02 * w.std()
    assert w.var() == pytest.approx(variance, rel=0.02)
    assert (abs(w).max() <= 1 / 24) == (init == "uniform")


@pytest.mark.parametrize("kernel", [1, 2, 3, [4, 5]])
@pytest.mark.parametrize("filters", [2, 3, 5])
def test_identity_filters_copy_their_channels(kernel, filters):
    x = np.random.default_rng(0).standard_normal((2, 6, 6, 3))
    y = model_of(L.Conv(filters, kernel, init="identity")).forward(x)
    np.testing.assert_allclose(y[..., :3], x[..., :filters], atol=1e-6)
    assert y[..., 3:].all()


def test_a_dense_identity():
    w = model_of(L.Dense(3, init="identity"), shape=[4]).state_dict()["dense1.weight"]
    np.testing.assert_array_equal(w, np.eye(3, 4))


@pytest.mark.parametrize("backend", BACKENDS)
def test_whitened_outputs_are_uncorrelated_and_of_equal_size(monkeypatch, backend):
    (x, y), model = tinted(30), whitening_model(backend=use_backend(monkeypatch, backend))
    Trainer(model, optim.SGD(0.01)).fit(x, y)
    w = model.state_dict()["conv1.weight"].astype(float)
    np.testing.assert_array_equal(w[12:], -w[:12])
    z = np.stack([correlate(x / 255, one[None], "valid").ravel() for one in w[:12]])
    # With w = v / √(λ + 5e-4), each output has the mean square λ / (λ + 5e-4) = 1 − 5e-4 |w|².
    expected = np.diag(1 - 5e-4 * np.square(w[:12]).sum(axis=(1, 2, 3)))
    np.testing.assert_allclose(z @ z.T / z.shape[1], expected, atol=1e-5)


def test_whitening_happens_once_even_across_files():
    whitening_model(12).save("untrained.safetensors")
    model = cnnlab.load("untrained.safetensors", "numpy")
    weights = [model.state_dict()["conv1.weight"]]
    for seed in (0, 1):
        Trainer(model, "sgd").fit(*tinted(30, seed))
        weights.append(model.state_dict()["conv1.weight"])
    assert not np.allclose(weights[0], weights[1])
    np.testing.assert_array_equal(weights[1], weights[2])


def test_whitening_is_refused_where_it_cannot_work():
    with pytest.raises(Error, match="Set filters to 12, or to 24"):
        whitening_model(16)
    with pytest.raises(Error, match="only the first layer"):
        model_of(L.ReLU(), L.Conv(27, init="whitening"))
    with pytest.raises(Error, match="fits inside"):
        model_of(L.Conv(147, 7, init="whitening"))


def test_the_linear_schedule_runs_from_start_to_end():
    schedule = Linear(start=0.2, end=0.4, warmup=0.4)
    rates = [schedule.at(done, 5, 2) for done in range(10)]
    assert rates == pytest.approx([0.4, 0.6, 0.8, 1, 1, 0.9, 0.8, 0.7, 0.6, 0.5])
    with pytest.raises(Error, match="set warmup too"):
        Linear(start=0.2)


@pytest.mark.parametrize(
    ("batch_size", "accumulate", "kept"), [(4, 1, 20), (4, 2, 20), (50, 1, 23)]
)
def test_dropping_the_last_batch_is_training_without_it(batch_size, accumulate, kept):
    (x, y), found = tinted(23), []
    for drop_last, count in ((True, 23), (False, kept)):
        model = model_of(L.Flatten(), L.Dense(3))
        options = {"accumulate": accumulate, "drop_last": drop_last, "schedule": "linear"}
        history = Trainer(model, "adam", batch_size, False, **options).fit(x[:count], y[:count], 2)
        found.append(model.state_dict() | {"loss": history[-1]["loss"]})
    assert_same_bits(*found)


def by_hand(model, x, flip, shift):
    """The probabilities from the mean logits, with the views cut out of a padded image."""

    def logits(images):
        return (model.forward(images) + model.forward(images[:, :, ::-1] if flip else images)) / 2

    padded = np.pad(x / 255, [(0, 0), (shift, shift), (shift, shift), (0, 0)], "reflect")
    up, down = padded[:, :5, :7], padded[:, -5:, -7:]
    return softmax(logits(x / 255) / 2 + logits(up) / 4 + logits(down) / 4, axis=1)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("flip", "shift"), [(True, 0), (False, 2), (True, 1)])
def test_predictions_average_the_views(monkeypatch, backend, flip, shift):
    monkeypatch.setattr("cnnlab.model.inference.BATCH", 8)
    x, y = np.random.default_rng(0).integers(256, size=(21, 5, 7, 3), dtype="u1"), np.arange(21) % 3
    backend = use_backend(monkeypatch, backend)
    model = model_of(L.Conv(4), L.ReLU(), L.Flatten(), L.Dense(3), shape=(5, 7, 3), backend=backend)
    plain, expected = model.evaluate(x, y), by_hand(model, x, flip, shift)
    model.test_augment = {"flip": flip, "shift": shift}
    np.testing.assert_allclose(model.predict(x), expected, atol=1e-5)
    scores = model.evaluate(x, y)
    assert scores["loss"] == pytest.approx(-np.log(expected[range(21), y]).mean(), rel=1e-5)
    assert scores["accuracy"] == (expected.argmax(1) == y).mean()
    assert scores["plain_accuracy"] == plain["accuracy"]
    model.test_augment = None
    assert model.evaluate(x, y) == plain


def test_views_need_images_that_are_large_enough():
    with pytest.raises(Error, match="takes images"):
        model_of(L.Dense(3), shape=[4]).test_augment = {"flip": True}
    with pytest.raises(Error, match=r"test_augment\.shift: 6 pixels"):
        model_of(L.Flatten(), L.Dense(3)).test_augment = {"shift": 6}


def test_views_go_with_the_model_to_evaluate_predict_and_onnx(tmp_path, capsys):
    import onnxruntime

    options = ["--set", "test_augment={flip: true, shift: 1}", "--output", "out", "--epochs", 1]
    trained = command(capsys, "train", "--config", write_tiny(tmp_path), *options)
    assert "without test-time augmentation" in trained.out
    result = json.loads((tmp_path / "out/result.json").read_text())
    on = json.loads(command(capsys, "evaluate", "out", "--json").out)
    off = json.loads(command(capsys, "evaluate", "out", "--json", "--test-augment", "false").out)
    assert (on["accuracy"], on["loss"]) == (result["test_accuracy"], result["test_loss"])
    assert off["accuracy"] == on["plain_accuracy"] == result["plain_test_accuracy"]
    assert off["loss"] != on["loss"]

    x, _ = tinted(5)
    expected = cnnlab.load("out").predict(x)
    Image.fromarray(x[0]).save("first.png")
    (found,) = json.loads(command(capsys, "predict", "out", "first.png", "--json").out)
    assert found["predictions"][0]["probability"] == pytest.approx(expected[0].max())
    assert command(capsys, "export", "out", "--output", "model.onnx").status == 0
    session = onnxruntime.InferenceSession("model.onnx", providers=["CPUExecutionProvider"])
    np.testing.assert_allclose(session.run(None, {"input": x})[0], expected, atol=1e-5)
