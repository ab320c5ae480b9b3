import copy
import math
import pickle

import numpy as np
import pytest

import cnnlab
from cnnlab import Error, Model, Trainer, optim
from cnnlab import layers as L
from cnnlab.support import machine
from tests.devices import BACKENDS, use_backend
from tests.running import assert_same_bits, tinted

LAYERS = [L.Conv(4), L.BatchNorm(), L.ReLU(), L.MaxPool(2), L.Flatten(), L.Dropout(), L.Dense(3)]


def small(layers=LAYERS, shape=(6, 6, 3), **options):
    return Model(layers, shape, **{"backend": "numpy", **options})


def test_the_public_names():
    assert set(cnnlab.__all__) >= {"Error", "Model", "Trainer", "fit", "layers", "load", "optim"}
    assert all(getattr(cnnlab, name) for name in cnnlab.__all__)


def test_tensors_are_named_in_reading_order_through_nested_layers():
    block = L.Residual([L.Conv(5, (3, 2)), L.BatchNorm()], [L.Conv(5, 1, name="side")])
    model = small([L.Conv(4, bias=False), block, L.Conv(2), L.Flatten(), L.Dense(3)])
    shapes = {name: value.shape for name, value in model.state_dict().items()}
    assert shapes == {
        "conv1.weight": (4, 3, 3, 3),
        "conv2.weight": (5, 3, 2, 4),
        "conv2.bias": (5,),
        **{
            f"batchnorm1.{name}": (5,) for name in ("weight", "bias", "running_mean", "running_var")
        },
        "side.weight": (5, 1, 1, 4),
        "side.bias": (5,),
        "conv4.weight": (2, 3, 3, 5),
        "conv4.bias": (2,),
        "dense1.weight": (3, 72),
        "dense1.bias": (3,),
    }


def test_one_layer_object_can_serve_twice_and_in_two_models():
    dense = L.Dense(4)
    first, second = small([dense, dense], (4,)), small([dense], (2,))
    assert list(first.state_dict())[::2] == ["dense1.weight", "dense2.weight"]
    assert second.state_dict()["dense1.weight"].shape == (4, 2)
    assert dense.name is None


@pytest.mark.parametrize(("init", "variance"), [("he", 2 / 900), ("glorot", 2 / (900 + 450))])
def test_initial_weights(init, variance):
    state = small([L.Conv(50, init=init)], (4, 4, 100)).state_dict()
    assert state["conv1.weight"].var() == pytest.approx(variance, rel=0.03)
    assert not state["conv1.bias"].any()


def test_the_seed_decides_the_weights():
    assert_same_bits(small(seed=3).state_dict(), small(seed=3).state_dict())
    assert (small(seed=3).forward(tinted(2)[0]) != small(seed=4).forward(tinted(2)[0])).all()


def test_the_courses_cross_entropy():
    model = small([L.Scale(1)], (4,), precision="fp64")
    scores = model.evaluate(np.log([[0.2, 0.5, 0.1, 0.2]]), [1])
    assert scores["loss"] == pytest.approx(math.log(2)) and scores["accuracy"] == 1


@pytest.mark.parametrize(
    ("loss", "final"), [("cross_entropy", L.Softmax()), ("binary_cross_entropy", L.Sigmoid())]
)
def test_the_final_function_is_applied_once(loss, final):
    x, y = tinted(5)
    listed, unlisted = small([*LAYERS, final], loss=loss), small(loss=loss)
    np.testing.assert_array_equal(listed.predict(x), unlisted.predict(x))
    np.testing.assert_allclose(listed.predict(x), listed.forward(x / 255), atol=1e-6)
    assert listed.evaluate(x, y) == unlisted.evaluate(x, y)


@pytest.mark.parametrize("loss", ["cross_entropy", "binary_cross_entropy"])
def test_huge_logits_give_a_finite_loss_and_gradients(loss):
    model = small([L.Dense(2, bias=False)], (2,), loss=loss)
    model.load_state_dict({"dense1.weight": np.eye(2)})
    value, gradients = model.gradients([[1e4, -1e4]], [1])
    assert value == 2e4
    np.testing.assert_array_equal(gradients["dense1.weight"], [[1e4, -1e4], [-1e4, 1e4]])


def test_uint8_is_divided_by_255():
    model, (x, _) = small(), tinted(4)
    np.testing.assert_allclose(model.predict(x), model.predict(x / 255), atol=1e-6)
    np.testing.assert_allclose(model.forward(x), model.forward(x / 255), atol=1e-6)


def test_predictions_do_not_depend_on_the_batch():
    model, (x, y) = small(), tinted(513)
    p = model.predict(x)
    np.testing.assert_allclose(p[-1:], model.predict(x[-1:]), atol=1e-6)
    scores = model.evaluate(x, y)
    assert scores["loss"] == pytest.approx(-np.log(p[np.arange(513), y]).mean(), rel=1e-5)
    assert scores["accuracy"] == (p.argmax(axis=1) == y).mean()


def test_activations_are_those_of_the_layers_as_written():
    model, x = small(), tinted(2)[0] / 255
    outputs = model.activations(x)
    assert list(outputs) == [row["name"] for row in model.summary().as_dict()["layers"][1:]]
    np.testing.assert_array_equal(outputs["relu1"], np.maximum(outputs["batchnorm1"], 0))
    np.testing.assert_allclose(outputs["dense1"], model.forward(x), atol=1e-5)


def test_gradients_change_nothing():
    model, (x, y) = small(), tinted(8)
    before, first = model.state_dict(), model.gradients(x / 255, y)
    assert_same_bits(model.state_dict(), before)
    assert_same_bits(model.gradients(x / 255, y)[1], first[1])


@pytest.mark.parametrize("backend", BACKENDS[1:])
def test_the_cuda_backend_trains_to_numpys_losses(monkeypatch, backend):
    (x, y), runs = tinted(41), []
    for name in ("numpy", use_backend(monkeypatch, backend)):
        model = small(backend=name)
        augment = {"flip": True, "shift": 1, "cutout": 2}
        trainer = Trainer(model, optim.SGD(0.02, 0.9), 8, schedule="cosine", augment=augment)
        history = trainer.fit(x, y, epochs=3, validation=tinted(9, seed=1))
        runs.append((model, [(row["loss"], row["validation_loss"]) for row in history]))
    (ours, expected), (theirs, losses) = runs
    assert (ours.backend, theirs.backend) == ("numpy", "cuda")
    assert expected[-1][0] < 0.7 * expected[0][0]
    np.testing.assert_allclose(losses, expected, rtol=1e-4)
    np.testing.assert_allclose(theirs.predict(x), ours.predict(x), atol=1e-4)


NAN = np.where(np.arange(4)[:, None, None, None] == 2, np.nan, np.zeros((4, 6, 6, 3)))


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (tinted(4)[0], [1, 2, 3, 1], "labels from 1 to 3.*Subtract 1"),
        (tinted(4)[0], [0, -1, 0, 1], "labels from -1"),
        (tinted(4)[0], [0, 0.5, 0, 1], "fractions"),
        (tinted(4)[0], [0, np.nan, 0, 1], "NaN.*sample 1"),
        (tinted(4)[0], [0, 1, 2], "3 targets for 4 samples"),
        (tinted(4)[0], list("abca"), "not real numbers"),
        (tinted(4)[0], np.ones((4, 3)), "do not add up to 1"),
        (tinted(4)[0], np.ones((4, 2)), "gives a vector of 3"),
        (NAN, [0, 1, 2, 0], "NaN.*sample 2"),
        (np.full((1, 6, 6, 3), 1e300), [0], "infinite values .as float32"),
        (np.zeros((4, 3, 6, 6)), [0, 1, 2, 0], "Channels go last"),
        (np.zeros((6, 6, 3)), [0], r"x\[None\]"),
        (np.zeros((0, 6, 6, 3)), [], "no samples"),
        ([np.zeros((6, 6, 3)), np.zeros((5, 6, 3))], [0, 1], "differ in shape"),
    ],
)
def test_bad_samples_are_refused_before_the_first_step(x, y, message):
    model = small()
    before = model.state_dict()
    with pytest.raises(Error, match=message):
        Trainer(model, "sgd").fit(x, y)
    with pytest.raises(Error, match=message):
        model.evaluate(x, y)
    assert_same_bits(model.state_dict(), before)


@pytest.mark.parametrize("convert", [lambda x: x, lambda x: x / 255])
@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_pixels_up_to_255_are_refused_by_a_model_trained_on_images(convert, dtype):
    model, (x, y) = small(), tinted(8)
    Trainer(model, "sgd").fit(convert(x), y)
    model.save("model.safetensors")
    with pytest.raises(Error, match="divide by 255"):
        cnnlab.load("model.safetensors").predict(x.astype(dtype))


def test_uint8_is_refused_by_a_model_trained_on_floats_up_to_255():
    model, (x, y) = small(), tinted(8)
    Trainer(model, "sgd").fit(x.astype(float), y)
    with pytest.raises(Error, match="trained on floats"):
        model.predict(x)
    with pytest.raises(Error, match="Multiply by 255"):
        model.predict(x / 255)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_trains_as_the_model_does_and_apart_from_it(duplicate):
    model = small(seed=2)
    twin, before = duplicate(model), model.state_dict()
    Trainer(twin, "adam").fit(*tinted(8))
    assert_same_bits(model.state_dict(), before)
    Trainer(model, "adam").fit(*tinted(8))
    assert_same_bits(model.state_dict(), twin.state_dict())
    np.testing.assert_array_equal(model.predict(tinted(2)[0]), twin.predict(tinted(2)[0]))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: L.Conv(0), "filters: 0 is not a whole number"),
        (lambda: L.Conv(True), "filters: True"),
        (lambda: L.Conv(4, (3, 3, 3)), "kernel"),
        (lambda: L.Dropout(1), "rate"),
        (lambda: optim.SGD(nesterov=True), "needs a momentum"),
        (lambda: small([L.Dense(3)]), "dense1 gets 6×6×3.*flatten"),
        (lambda: small([L.MaxPool(2, padding=2)]), "nothing but padding"),
        (lambda: small([L.Residual([L.Conv(4)])]), "6×6×4.*6×6×3"),
        (lambda: small([L.Product(2)]), "groups of 2"),
        (lambda: small([L.ReLU(name="relu2"), L.ReLU()]), "'relu2' is taken"),
        (lambda: small([L.ReLU]), r"Call it: ReLU\("),
        (lambda: small([3]), "not one layer"),
        (lambda: small([*LAYERS, L.Softmax(), L.Dropout()]).predict(tinted(1)[0]), "twice"),
        (lambda: small().save("."), "is a folder"),
        (lambda: small().save("x" * 300), "cannot be written"),
        (lambda: cnnlab.load("x" * 300), "cannot be read"),
        (lambda: small().load_state_dict("m.safetensors"), "takes a dict"),
        (lambda: cnnlab.fit("cnn4", "runs/x"), "overrides is a dict"),
        (lambda: copy.deepcopy(Trainer(small(), "sgd")), "cannot be copied"),
        (lambda: small([]), "at least one layer"),
        (lambda: small(shape=(6, 6)), "height, width, channels"),
        (lambda: small(loss="hinge"), "not a loss"),
        (lambda: small(backend="gpu"), "auto, numpy, cuda"),
        (lambda: small(precision="bf16"), "bf16"),
        (lambda: small([L.Conv(2)]).evaluate(*tinted(2)), "needs a vector"),
        (lambda: small([*LAYERS, L.Sigmoid()]).predict(tinted(1)[0]), "goes with softmax"),
        (lambda: small([L.Dense(1)], (2,)).predict([[0, 1]]), "always 1"),
        (lambda: Trainer(small([L.Flatten()]), "sgd"), "no layer has trainable"),
        (lambda: Trainer(small(), optim.SGD(groups=[{"match": "bn*"}])), "matches no"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(Error, match=message):
        make()


def test_numpy_integers_are_whole_numbers():
    model = small([L.Dense(np.int64(3))], np.array([2, 2])[:1], seed=np.uint8(1))
    assert model.predict([[0, 1]]).shape == (1, 3)


def test_too_large_a_model_or_batch_is_refused_with_the_estimate(monkeypatch):
    monkeypatch.setattr(machine, "memory_limit", lambda: 2**30)
    with pytest.raises(Error, match=r"about 7\.5 GiB of memory, and there is 1\.0 GiB"):
        small([L.Dense(100_000)], (10_000,))
    trainer = Trainer(small([L.Conv(512), L.GlobalAvgPool()], (64, 64, 1)), "sgd", "full")
    with pytest.raises(Error, match=r"a batch of 64 needs about 2\.0 GiB.*train\.accumulate"):
        trainer.fit(np.zeros((64, 64, 64, 1), np.uint8), np.zeros(64, int))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"conv1.bias": np.zeros(5)}, r"conv1.bias has shape \(5,\), not \(4,\)"),
        ({"conv9.bias": np.zeros(4)}, "conv9.bias is not in the model"),
        ({"dense1.bias": np.full(3, 1e300)}, "not finite"),
    ],
)
def test_a_state_dict_that_does_not_fit_changes_nothing(change, message):
    model = small()
    with pytest.raises(Error, match=message):
        model.load_state_dict(small(seed=1).state_dict() | change)
    assert_same_bits(model.state_dict(), small().state_dict())
