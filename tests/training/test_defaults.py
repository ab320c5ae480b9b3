"""What training does unasked: its first weights, a second fit, stopping, and raw inputs."""

import math
import sys
from pathlib import Path

import numpy as np
import pytest

import cnnlab
from cnnlab import layers as L
from cnnlab.formats import model_file
from tests.running import assert_same_bits, tinted, write_tiny

X, Y = tinted(48)


def new_model(*layers):
    layers = layers or [L.Flatten(), L.Dense(16), L.ReLU(), L.Dense(3), L.Softmax()]
    return cnnlab.Model(layers, (6, 6, 3), backend="numpy")


def rates(trainer, *epochs):
    return [trainer.fit(X, Y, count)["lr"] for count in epochs][-1]


# ---- The first weights ----


@pytest.mark.parametrize(
    ("layers", "small"),
    [
        ([L.Conv(8), L.Flatten(), L.Dense(3), L.Softmax()], {"dense1": 0.005}),
        ([L.Conv(8), L.BatchNorm(), L.Flatten(), L.Dense(3)], {"dense1": 0.2}),
        ([L.Conv(8), L.Conv(3), L.GlobalAvgPool()], {"conv2": 0.2}),
        ([L.Conv(8), L.ConvTranspose(3)], {"conv_transpose1": 0.2}),
        ([L.Flatten(), L.Dense(3), L.BatchNorm()], {}),
    ],
)
def test_auto_is_he_but_for_the_layer_that_gives_the_scores(layers, small):
    plain = [layer.plain() for layer in layers]
    for options in (one for layer in plain if isinstance(layer, dict) for one in layer.values()):
        options |= {"init": "he"} if "init" in options else {}
    expected = new_model(*plain).state_dict()
    for name, found in new_model(*layers).state_dict().items():
        gain = small.get(name.removesuffix(".weight"), 1)
        np.testing.assert_allclose(found, gain * expected[name], rtol=1e-6, err_msg=name)


def test_the_first_loss_is_that_of_guessing_and_every_layer_gets_a_gradient():
    x = np.random.default_rng(0).standard_normal((8, 32, 32, 3))
    model = cnnlab.Model.from_config("cnn4", {"backend": "numpy"})
    loss, gradients = model.gradients(x, np.arange(8) % 4)
    assert loss == pytest.approx(math.log(4), rel=0.05)
    assert all(gradient.any() for gradient in gradients.values())


def test_a_number_is_the_deviation():
    weights = new_model(L.Flatten(), {"dense": {"units": 200, "init": "3e-2"}}).state_dict()
    assert weights["dense1.weight"].std() == pytest.approx(0.03, rel=0.02)


def test_a_run_that_began_with_he_resumes_with_a_config_that_says_nothing(tmp_path):
    config, keys = write_tiny(tmp_path), {"data.validation": 0.2, "schedule": "constant"}
    he = keys | {"model.layers.6.dense.init": "he"}
    whole = cnnlab.fit(config, he, quiet=True)
    cnnlab.fit(config, he | {"train.epochs": 1}, "run", quiet=True)
    for _ in range(2):
        resumed = cnnlab.fit(config, keys, "run", resume=True, quiet=True)
        assert_same_bits(resumed.model.state_dict(), whole.model.state_dict())


# ---- Schedules ----


def test_each_fit_runs_the_whole_schedule_unless_there_is_a_total():
    def trainer(**options):
        return cnnlab.Trainer(new_model(), {"name": "sgd", "lr": 0.01}, 48, **options)

    linear = [0.01, 0.0075, 0.005, 0.0025]
    assert rates(trainer(schedule="linear"), 2, 4)[2:] == pytest.approx(linear)
    assert rates(trainer(schedule="linear", total_epochs=4), 1, 3) == pytest.approx(linear)
    halving = {"name": "step", "every": 1, "factor": 0.5}
    assert rates(trainer(schedule=halving), 1, 2) == pytest.approx([0.01, 0.005, 0.0025])


@pytest.mark.parametrize("schedule", ["cosine", "step", {"name": "constant", "warmup": 0.1}])
def test_a_step_needs_a_rate_where_there_is_a_schedule(schedule):
    trainer = cnnlab.Trainer(new_model(), "sgd", schedule=schedule)
    with pytest.raises(cnnlab.Error, match="schedule"):
        trainer.step(X, Y)
    assert trainer.step(X, Y, lr=0.1) > 0


def test_an_extended_run_says_at_what_rate_it_goes_on(tmp_path, capsys):
    cnnlab.fit(config := write_tiny(tmp_path), output="run", quiet=True)
    cnnlab.fit(config, {"train.epochs": 4}, "run", resume=True, quiet=True)
    rate = 1e-2 * (1 + math.cos(math.pi * 3 / 4)) / 2
    assert f"epoch 4 starts at a rate of {rate:.2g}" in capsys.readouterr().err


# ---- Stopping ----


@pytest.mark.parametrize(("keep_best", "epoch"), [(None, 0), (False, -1)])
def test_patience_ends_with_the_best_weights(keep_best, epoch):
    wrong = X, (Y + 1) % 3  # so that learning makes it worse
    trainer = cnnlab.Trainer(new_model(), "adam", 8, patience=2, keep_best=keep_best)
    losses = trainer.fit(X, Y, 9, wrong)["validation_loss"]
    assert len(losses) == 3
    assert trainer.model.evaluate(*wrong)["loss"] == pytest.approx(losses[epoch])


def test_other_validation_samples_start_patience_and_plateau_afresh():
    plateau = {"name": "plateau", "patience": 1}
    optimizer = {"name": "adam", "lr": 0.003}
    trainer = cnnlab.Trainer(new_model(), optimizer, 8, patience=2, schedule=plateau)
    trainer.fit(X, Y, 10, (X, Y))
    other = X, (Y + 1) % 3
    history = trainer.fit(*other, 5, other)
    assert history["lr"] == pytest.approx([0.003] * 15)
    assert history["validation_loss"][12] > history["validation_loss"][9]


def test_other_training_samples_or_weights_get_the_whole_patience():
    model = new_model()
    trainer = cnnlab.Trainer(model, {"name": "sgd", "lr": 0}, patience=3)
    validation = X[40:], Y[40:]
    assert len(trainer.fit(X[:20], Y[:20], 9, validation)) == 4
    assert len(trainer.fit(X[20:40], Y[20:40], 9, validation)) == 7
    model.load_state_dict(model.state_dict())
    assert len(trainer.fit(X[20:40], Y[20:40], 9, validation)) == 10
    assert len(trainer.fit(X[20:40], Y[20:40], 9, validation)) == 11


def test_a_run_that_a_callback_stopped_goes_on_only_for_more_epochs(tmp_path):
    config = write_tiny(tmp_path)

    def fit(epochs, *callbacks):
        keys = {"train.epochs": epochs}
        return cnnlab.fit(config, keys, "run", resume=True, quiet=True, callbacks=callbacks)

    assert [len(fit(3, lambda trainer, row: trainer.stop()).history) for _ in range(2)] == [1, 1]
    assert len(fit(4).history) == 4
    assert model_file.read(Path("run/last.safetensors")).training["stopped"] is False


def test_weights_loaded_after_an_interruption_start_a_new_average():
    class Interrupt(cnnlab.Callback):
        def after_step(self, trainer):
            if trainer.steps == 8:
                raise KeyboardInterrupt

    trainer = cnnlab.Trainer(new_model(), "adam", 8, average=0.9)
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(X, Y, 3, callbacks=[Interrupt()])
    trainer.model.load_state_dict(first := new_model().state_dict())
    trainer.step(X, Y, lr=0)
    for name, found in trainer.model.state_dict().items():
        np.testing.assert_allclose(found, first[name], rtol=1e-6)


def test_a_divergence_advises_a_new_model():
    model = cnnlab.Model([L.Flatten(), L.Dense(8), L.Dense(1)], (6, 6, 3), "mse", "numpy")
    with pytest.raises(cnnlab.Error, match="train a new model"):
        cnnlab.Trainer(model, {"name": "sgd", "lr": 50}, 8).fit(X, Y + 0.5, 20)


# ---- Odd surroundings ----


def test_a_callbacks_text_may_be_a_file_name_that_is_no_utf8(tmp_path):
    name = b"caf\xe9.png".decode("utf-8", "surrogateescape")
    callbacks = [lambda trainer, row: row.update(worst=name)]
    cnnlab.fit(write_tiny(tmp_path), output="run", quiet=True, callbacks=callbacks)
    assert Path("run/metrics.csv").read_text("utf-8").count("caf\\udce9.png") == 3


def test_standard_error_needs_only_write_and_flush(monkeypatch):
    written = []
    stream = type("Log", (), {"write": staticmethod(written.append), "flush": lambda self: None})
    monkeypatch.setattr(sys, "stderr", stream())
    cnnlab.Trainer(new_model(), "adam", progress=True).fit(X, Y)
    assert "epoch 1/1" in "".join(written)


# ---- Raw inputs ----


@pytest.mark.parametrize("shape", [(6, 6, 3), (108,)])
def test_looking_inside_takes_bytes_as_predict_does_and_refuses_raw_floats(tmp_path, shape):
    x = X.reshape(-1, *shape)
    config = write_tiny(tmp_path, x_train=x, y_train=Y, x_test=x[:3] // 2, y_test=Y[:3])
    layers = ["flatten", {"dense": 3}, "softmax"]
    keys = {"model": {"input": shape, "layers": layers}, "data.augment": {}}
    model = cnnlab.fit(config, keys, quiet=True).model
    for given in x, model.preprocess(x):
        np.testing.assert_allclose(model.forward(given), model.predict(x), atol=1e-6)
        np.testing.assert_allclose(
            model.activations(given)["softmax1"], model.predict(x), atol=1e-6
        )
        np.testing.assert_allclose(
            model.trace(given, Y)["softmax1"].output, model.predict(x), atol=1e-6
        )
        assert model.gradients(given, Y)[0] == pytest.approx(model.evaluate(x, Y)["loss"], rel=1e-4)
    for raw in x / 255, x * 1.0:
        with pytest.raises(cnnlab.Error, match="not been normalised"):
            model.forward(raw)
    with pytest.raises(cnnlab.Error, match="Only uint8 is divided"):
        model.predict(x.astype(int))
    model.forward(model.preprocess(np.full((1, *shape), 125, np.uint8) + x[:1] // 50))  # all over 0


def test_a_bright_image_of_floats_passes_once_it_is_preprocessed(tmp_path):
    noise = np.random.default_rng(0).random(X.shape)
    x = np.linspace(0.1, 0.8, len(X))[:, None, None, None] + noise / 20
    config = write_tiny(tmp_path, x_train=x, y_train=Y, x_test=x[:3] / 2, y_test=Y[:3])
    model = cnnlab.fit(config, {"train.epochs": 1}, quiet=True).model
    ready = model.preprocess(x)
    assert any(one.min() > 0 and one.max() < 1 for one in ready)
    found = np.concatenate([model.forward(one[None]) for one in ready])
    np.testing.assert_allclose(found, model.forward(ready), atol=1e-5)
    for raw in x, noise[:1], X[:1] // 4 / 255:
        with pytest.raises(cnnlab.Error, match="not been normalised"):
            model.forward(raw)


def test_raw_features_are_normalised_for_a_look_inside(tmp_path, capsys):
    x = np.random.default_rng(0).normal(170, 10, (48, 2))
    config = write_tiny(tmp_path, x_train=x, y_train=Y, x_test=x[:3], y_test=Y[:3])
    keys = {"model": {"input": [2], "layers": [{"dense": 3}, "softmax"]}, "data.augment": {}}
    model = cnnlab.fit(config, keys, quiet=True).model
    for given, warnings in (model.preprocess(x), 0), (x, 1):
        np.testing.assert_allclose(model.forward(given), model.predict(x), atol=1e-6)
        assert capsys.readouterr().err.count("plainly raw") == warnings
