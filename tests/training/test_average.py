"""`train.average`, and resuming with it and every augmentation."""

import numpy as np
import pytest

import cnnlab
from cnnlab import Trainer
from cnnlab.run.recorder import Recorder
from tests.backends.test_augment import COLOURS, MOVES
from tests.devices import BACKENDS, use_backend
from tests.running import assert_same_bits, scores, tinted, write_tiny

SGD = {"name": "sgd", "lr": 0.05, "momentum": 0.9}


@pytest.fixture
def new_model(tmp_path):
    return lambda **keys: cnnlab.Model.from_config(write_tiny(tmp_path), keys)


@pytest.mark.parametrize("device", BACKENDS)
def test_the_model_is_the_weighted_mean_of_an_ordinary_runs_steps(monkeypatch, new_model, device):
    backend, (x, y), seen = use_backend(monkeypatch, device), tinted(24), []

    class Watch(cnnlab.Callback):
        def after_step(self, trainer):
            seen.append(trainer.model.state_dict())

    plain = Trainer(new_model(backend=backend), SGD, 8).fit(x, y, 2, callbacks=[Watch()])
    trainer = Trainer(model := new_model(backend=backend), SGD, 8, average=0.7)
    for _ in range(2):
        history = trainer.fit(x, y, validation=(x, y))
    assert history["loss"] == plain["loss"]
    for name, found in model.state_dict().items():
        expected = np.average([one[name] for one in seen], 0, 0.7 ** np.arange(6)[::-1])
        np.testing.assert_allclose(found, expected, atol=1e-6)
    assert history[-1]["validation_loss"] == model.evaluate(x, y)["loss"]


def test_steps_and_keep_best_leave_the_training_alone(new_model):
    (x, y), models = tinted(16), [new_model(**{"model.layers.5": "relu"}) for _ in range(3)]
    Trainer(models[0], SGD, 16, False, average=0.5).fit(x, y, 3)
    stepping = Trainer(models[1], SGD, average=0.5)
    keeping = Trainer(models[2], SGD, 16, False, average=0.5, keep_best=True)
    for _ in range(3):
        stepping.step(x, y)
        history = keeping.fit(x, y, validation=(x, y))
    assert history["validation_loss"] == sorted(history["validation_loss"], reverse=True)
    for model in models[1:]:
        assert_same_bits(model.state_dict(), models[0].state_dict())


def test_it_starts_afresh_from_weights_that_a_user_loads(new_model):
    trainer, other = Trainer(new_model(), "sgd", average=0.9), new_model(seed=1).state_dict()
    trainer.fit(*tinted(16))
    trainer.model.load_state_dict(other)
    trainer.step(*tinted(16), lr=0)
    np.testing.assert_allclose(
        trainer.model.state_dict()["conv1.weight"], other["conv1.weight"], 1e-6
    )


@pytest.mark.parametrize("with_masks", [False, True])
@pytest.mark.parametrize("device", BACKENDS)
def test_a_run_resumes_mid_epoch_with_the_same_bits(monkeypatch, tmp_path, device, with_masks):
    (x, y), augment = tinted(30), MOVES | COLOURS | {"cutmix": 1, "mixup": 0 if with_masks else 1}
    y = x.argmax(-1) if with_masks else y
    config = write_tiny(tmp_path, x_train=x, y_train=y, x_test=x[:4] // 2, y_test=y[:4])
    keys = {"train": {"epochs": 2, "batch_size": 8, "average": 0.8}, "data.augment": augment}
    keys |= {"backend": use_backend(monkeypatch, device), "data.validation": 0.2}
    keys |= {"model.layers": [{"conv": 4}, "batchnorm", {"conv": 3}]} if with_masks else {}
    whole = cnnlab.fit(config, keys, "whole", quiet=True)

    def save_and_fail(recorder, save=Recorder.during_pause):
        save(recorder)
        if recorder.loop.steps_done == 5:
            raise ZeroDivisionError

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("cnnlab.run.recorder.SAVE_SECONDS", 0)
        patch.setattr(Recorder, "during_pause", save_and_fail)
        cnnlab.fit(config, keys, "cut", quiet=True)
    resumed = cnnlab.fit(config, keys, "cut", resume=True, quiet=True)
    assert scores(resumed.history) == scores(whole.history)
    last = [cnnlab.load(f"{name}/last.safetensors", keys["backend"]) for name in ("cut", "whole")]
    assert_same_bits(*(model.state_dict() for model in last))
