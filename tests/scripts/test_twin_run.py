"""The PyTorch run that scripts/gpu-check races is the config's own recipe."""

import numpy as np
import pytest

from cnnlab.api.model import front_of
from cnnlab.api.runs import new_trainer
from cnnlab.config import load_config
from cnnlab.run.preparation import prepare
from cnnlab.support.cluster import Cluster
from cnnlab.support.errors import InputError


def small_cifar10_fast(**overrides):
    """Its recipe, on random images and a thinner network. Two samples make a short batch."""
    generator = np.random.default_rng(0)
    x, y = generator.integers(256, size=(30, 8, 10, 3), dtype=np.uint8), np.arange(30) % 10
    np.savez("data.npz", x_train=x[:18], y_train=y[:18], x_test=x[18:], y_test=y[18:])
    norm, conv = {"batchnorm": {"scale": False}}, {"conv": {"filters": 6, "bias": False}}
    stem = {"filters": 12, "kernel": 2, "padding": "valid", "init": "whitening", "trainable": False}
    layers = [{"conv": stem}, "gelu", conv, "maxpool", norm, "gelu", "flatten", {"dense": 10}]
    small = {
        **{"backend": "numpy", "precision": "fp64", "data.name": "npz", "data.path": "data.npz"},
        **{"model.input": [8, 10, 3], "model.layers": [*layers, {"scale": 1 / 9}]},
        **{"train.epochs": 3, "train.batch_size": 4},
    }
    return load_config("cifar10_fast", small | overrides)[0]


@pytest.mark.parametrize(
    "changes",
    [{}, {"data.augment.flip": True, "train.drop_last": False}, {"data.augment": {}}],
    ids=["as_shipped", "random_flips_and_a_short_batch", "no_augmentation"],
)
def test_it_ends_with_our_weights_and_predictions(torch, changes):
    from scripts.benchmarks.twin_run import TwinRun

    config = small_cifar10_fast(**changes)
    assert config.optimizer.rest.groups and config.loss.label_smoothing
    _, _, loop, data = prepare(config, None, Cluster(), new_trainer)
    model = front_of(loop.core)
    peer = TwinRun(config, model, "cpu", "fp32")

    loop.run(data.train, config.train.epochs, None)
    peer.train(data.train)
    for name, expected in model.state_dict().items():
        np.testing.assert_allclose(peer.twin.tensor(name), expected, atol=1e-9, err_msg=name)
    augmented, plain = (z.softmax(1) for z in peer.scores(data.test))
    scores = model.evaluate(*data.test)
    assert peer.accuracy(data.test) == pytest.approx((scores["accuracy"], scores["plain_accuracy"]))
    np.testing.assert_allclose(augmented, model.predict(data.test.x), atol=1e-9)
    model.test_augment = None
    np.testing.assert_allclose(plain, model.predict(data.test.x), atol=1e-9)


def test_it_whitens_as_we_do(torch):
    from scripts.benchmarks.twin_run import TwinRun

    _, _, loop, data = prepare(config := small_cifar10_fast(), None, Cluster(), new_trainer)
    peer = TwinRun(config, front_of(loop.core), "cpu", "fp32")
    peer.twin.tensor("conv1.weight").zero_()
    peer.whiten(data.train)
    ours = loop.core.weights()["conv1.weight"]  # an eigenvector's sign is arbitrary
    np.testing.assert_allclose(peer.twin.tensor("conv1.weight").abs(), abs(ours), atol=1e-9)


def test_it_refuses_what_it_cannot_do(torch):
    from scripts.benchmarks.twin_run import TwinRun

    with pytest.raises(InputError, match="cannot do cutout or crop, fill: zero"):
        TwinRun(load_config("resnet18")[0], None, "cpu", "fp32")
