"""Dice, focal, lists of losses and a user's own loss on masks, as users reach them."""

import pickle
from dataclasses import dataclass
from pathlib import Path

import jsonschema
import numpy as np
import pytest

import cnnlab
from cnnlab import Error, Model, Trainer
from cnnlab import layers as L
from cnnlab.api.model import core_of
from cnnlab.config import load_config
from cnnlab.config.json_schema import config_schema
from cnnlab.formats import migrations
from cnnlab.losses import CrossEntropy, Dice, Focal, Loss
from tests.devices import BACKENDS, use_backend
from tests.running import assert_same_bits, command, write_tiny

RNG = np.random.default_rng(0)
X = RNG.standard_normal((6, 4, 5, 3))
MASKS = np.where(RNG.random(X.shape[:3]) < np.linspace(0, 0.8, 6)[:, None, None], 9, X.argmax(-1))
TAGS = np.array([[1, 1, np.nan], [0, np.nan, 1], [0, 0, 0], [np.nan] * 3, [0, 1, 0], [0, 1, 0]])
CONFIG = """\
backend: numpy
data: {name: npz, path: tiny.npz, augment: {shift: 1, cutmix: 1}}
model: {input: [4, 5, 3], layers: [conv: 3, softmax]}
loss: [cross_entropy, {name: dice, weight: 0.5}]
train: {epochs: 2, batch_size: 4}
"""


@pytest.fixture
def Squares(monkeypatch):
    monkeypatch.setattr(Loss, "kinds", dict(Loss.kinds))

    @dataclass
    class Squares(Loss, kind="squares"):
        def forward(self, output, target, xp):
            return ((output - target) ** 2).reshape(len(output), -1).sum(axis=1)

        def backward(self, output, target, xp):
            return 2 * (output - target)

    return Squares


def segmenter(loss, *end, outputs=3, backend="numpy", precision="fp64", **options):
    layers = [L.Conv(outputs, init="he"), *end]
    return Model(layers, X.shape[1:], loss, backend, precision, **options)


def classifier(loss, *end, outputs=3, **options):
    layers = [L.Flatten(), L.Dense(outputs, init="he"), *end]
    return Model(layers, X.shape[1:], loss, "numpy", "fp64", **options)


def loss_of(text, **overrides):
    Path("c.yaml").write_text(CONFIG.replace(CONFIG.splitlines()[3], f"loss: {text}"))
    return load_config("c.yaml", {k.replace("_", ".", 2): v for k, v in overrides.items()})[0].loss


# ---- What they compute ----


@pytest.mark.parametrize("device", BACKENDS)
def test_a_sum_is_pytorchs(torch, monkeypatch, Squares, device):
    """The user's part gets the last layer's output, as it would alone."""
    parts = [{"name": "cross_entropy", "ignore": 9}, Dice(weight=0.5), Squares(weight=0.25)]
    model = Model([L.Scale(1), L.Softmax()], X.shape[1:], parts, use_backend(monkeypatch, device))
    z, labelled = torch.tensor(X, requires_grad=True), torch.tensor(MASKS != 9)[..., None]
    t, p = torch.tensor(1.0 * (MASKS[..., None] == np.arange(3))), z.softmax(-1)
    given = z.permute(0, 3, 1, 2), torch.tensor(MASKS)
    shown = t.sum((1, 2)) > 0
    dice = 2 * (p * t).sum((1, 2)) / (p * labelled + t).sum((1, 2))
    squares = (torch.where(labelled, p, p.detach()) - t).square().sum() / len(X)
    loss = torch.nn.functional.cross_entropy(*given, ignore_index=9) + 0.25 * squares
    loss = loss + 0.5 * (1 - (dice * shown).sum(1) / shown.sum(1)).mean()
    loss.backward()
    scores = model.evaluate(X, MASKS)
    assert scores["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert scores["accuracy"] == 1
    np.testing.assert_allclose(model.trace(X, MASKS)["scale1"].output_gradient, z.grad, atol=1e-6)


def test_dice_does_not_depend_on_how_the_images_fall_into_batches():
    model = segmenter(Dice(ignore=9))
    each = [model.evaluate(X[n : n + 1], MASKS[n : n + 1])["loss"] for n in range(6)]
    assert model.evaluate(X, MASKS)["loss"] == pytest.approx(np.mean(each), rel=1e-12)
    other = segmenter(Dice(ignore=9))
    Trainer(model, "sgd", 6).fit(X, MASKS)
    Trainer(other, "sgd", 2, accumulate=3).fit(X, MASKS)
    np.testing.assert_allclose(other.predict(X), model.predict(X), rtol=1e-12)


def test_parts_that_are_values_keep_the_targets_units():
    y = 100 * X[:, 0, 0]
    both, mse, mae = (
        classifier(loss).evaluate(X, y)["loss"]
        for loss in (["mse", {"name": "mae", "weight": 3}], "mse", "mae")
    )
    assert both == pytest.approx(mse + 3 * mae)


@pytest.mark.parametrize("outputs", [1, 3])
@pytest.mark.parametrize("end", [[], [L.Sigmoid()]], ids=["scores", "sigmoid"])
def test_gradcheck_covers_every_part(Squares, outputs, end):
    parts = [Focal(0.5), Dice(class_weights=[2] * outputs), Squares(weight=0.1)]
    assert cnnlab.gradcheck(segmenter(parts, *end, outputs=outputs)).ok
    assert cnnlab.gradcheck(classifier("focal", *end, outputs=outputs)).ok
    Squares.backward = lambda self, output, target, xp: output - target
    assert cnnlab.gradcheck(segmenter(parts, *end, outputs=outputs)).wrong == ["loss"]


# ---- Softmax or sigmoid ----


@pytest.mark.parametrize(
    ("make", "final"),
    [
        (lambda: classifier("focal"), "softmax"),
        (lambda: classifier("focal", L.Sigmoid()), "sigmoid"),
        (lambda: classifier("focal", outputs=1), "sigmoid"),
        (lambda: classifier("focal", task="tags"), "sigmoid"),
        (lambda: segmenter("dice"), "softmax"),
        (lambda: segmenter(["dice", "binary_cross_entropy"]), "sigmoid"),
        (lambda: segmenter("auto", outputs=1, task="masks"), "sigmoid"),
    ],
)
def test_the_task_or_the_networks_end_decides_and_the_file_remembers(make, final):
    model = make()
    model.save("model.safetensors")
    for one in model, cnnlab.load("model.safetensors"), pickle.loads(pickle.dumps(model)):
        assert core_of(one).loss.final == final
        np.testing.assert_array_equal(one.predict(X), model.predict(X))


def test_in_a_run_tags_give_focal_a_sigmoid(capsys, tmp_path):
    text = "data: {name: npz, path: tiny.npz}\nloss: focal\ntrain: {epochs: 1}\n"
    text += "model: {input: [4, 5, 3], layers: [flatten, dense: 3]}\n"
    tags = np.nan_to_num(TAGS)
    config = write_tiny(tmp_path, text, x_train=X, y_train=tags, x_test=-X, y_test=tags)
    assert command(capsys, "train", "--config", config, "--output", "run").status == 0
    assert cnnlab.load("run/last.safetensors").task == "tags"


@pytest.mark.parametrize(
    ("loss", "problem"),
    [
        (["cross_entropy", "binary_cross_entropy"], "goes with softmax, but .* with sigmoid"),
        (["dice", "mse"], "mse is for values"),
        ([CrossEntropy(ignore=9), Dice(ignore=2)], "ignore 9 and 2"),
        (["cross_entropy", Dice(reduction="sum")], "reduction mean and sum"),
        ([], "1 to 8 losses, not 0"),
        (["dice"] * 9, "1 to 8 losses, not 9"),
        (["dice", ["focal"]], "cannot hold another list"),
        (["dice", "dise"], r"loss\.1: 'dise' is not a loss"),
        ([{"name": "dice", "weight": -1}], r"loss\.0\.weight"),
        (["focal", Dice(class_weights=[1, 2])], "2 weights for 3 outputs"),
        ({"name": "mse", "ignore": 3}, "unknown option"),
    ],
)
def test_wrong_losses(loss, problem):
    with pytest.raises(Error, match=problem):
        segmenter(loss).predict(X)


def test_dice_needs_a_map():
    with pytest.raises(Error, match="must end in a map"):
        classifier(["cross_entropy", "dice"]).predict(X)


# ---- Configs and runs ----


def test_an_option_reaches_every_part_that_has_it():
    parts = loss_of("[cross_entropy, dice, focal]", loss_ignore=9, loss_gamma=1, loss_1_weight=3)
    expected = [CrossEntropy(ignore=9), Dice(ignore=9, weight=3), Focal(1, ignore=9)]
    assert parts.plain() == [part.decided("softmax").plain() for part in expected]
    auto = loss_of("{name: auto, label_smoothing: 0.2}", loss_ignore=9, task="masks")
    assert auto.parts == [CrossEntropy(0.2, ignore=9), Dice(ignore=9, activation="softmax")]
    with pytest.raises(Error, match=r"override loss.gama: no loss in the list has .*gamma"):
        loss_of("[focal, dice]", loss_gama=1)
    with pytest.raises(Error, match=r"override loss.ignore: .*not a whole number"):
        loss_of("[focal, dice]", loss_ignore="sky")
    with pytest.raises(Error, match="loss is not written as a list"):
        loss_of("auto", loss_1_weight=2)


def test_the_schema_takes_a_list():
    validator = jsonschema.Draft7Validator(config_schema())
    for part, valid in ({"name": "dice", "weight": 0.5}, True), ({"name": "dise"}, False):
        config = {"model": {"input": [2], "layers": ["relu"]}, "loss": ["focal", part]}
        assert validator.is_valid(config) == valid


@pytest.mark.parametrize("loss", [[], ["--set", "loss=auto"], ["--set", "loss=squares"]])
def test_a_run_on_masks_resumes_to_the_same_bits(capsys, tmp_path, Squares, loss):
    config = write_tiny(tmp_path, CONFIG, x_train=X, y_train=MASKS, x_test=-X, y_test=MASKS)
    start = ["train", "--config", config, *loss, "--set", "loss.ignore=9", "--output"]
    assert command(capsys, *start, "whole").status == 0
    assert command(capsys, *start, "parts", "--epochs", 1).status == 0
    assert command(capsys, "train", "--resume", "parts", "--epochs", 2).status == 0
    whole, parts = (cnnlab.load(f"{run}/last.safetensors") for run in ("whole", "parts"))
    assert_same_bits(whole.state_dict(), parts.state_dict())
    assert whole.task == "masks"
    assert 0 < whole.evaluate(X, MASKS)["mean_iou"] < 1


def test_a_stored_part_keeps_its_meaning_when_a_user_takes_its_name(Squares):
    segmenter(["cross_entropy", "dice"]).save("model.safetensors")
    type("Mine", (Squares,), {"__module__": __name__}, kind="dice")
    assert core_of(cnnlab.load("model.safetensors")).loss.built_in


def test_an_old_checkpoint_within_an_epoch_gains_the_last_total():
    old = {"config": {}, "unfinished": {"totals": [[1, 2, 0], [3, 4, 0, 5]]}}
    assert migrations.training(old, 4)["unfinished"]["totals"] == [[1, 2, 0, 0], [3, 4, 0, 5]]


# ---- A user's own loss ----


@pytest.mark.parametrize("outputs", [1, 3])
def test_a_users_own_loss_learns_masks(Squares, outputs):
    masks = MASKS if outputs > 1 else np.where(MASKS == 9, 9, X[..., 0] > 0)
    model = segmenter(
        Squares(ignore=9), L.Softmax() if outputs > 1 else L.Sigmoid(), outputs=outputs
    )
    history = Trainer(model, {"name": "adam", "lr": 0.1}, 6).fit(X, masks, 40)
    assert model.task == "masks"
    assert history[-1]["accuracy"] > 0.9
    assert model.evaluate(X, masks)["mean_iou"] > 0.8


def test_targets_with_the_outputs_shape_are_still_values(Squares):
    model = segmenter(Squares(), outputs=1)
    Trainer(model, "sgd").fit(X, np.ones((*X.shape[:3], 1), int))
    assert model.task == "values"


def test_a_sum_with_a_part_for_values_takes_no_masks(Squares):
    with pytest.raises(Error, match=r"masks need .* a loss for classes"):
        segmenter(["mse", Squares()], task="masks").predict(X)


def test_a_users_option_cannot_be_called_weight(Squares):
    @dataclass
    class Weighted(Squares, kind="weighted"):
        weight: float = 2

    with pytest.raises(Error, match="Give yours another name"):
        Weighted()


# ---- Unknown tags ----


@pytest.mark.parametrize("name", ["binary_cross_entropy", "focal"])
def test_unknown_tags_are_not_counted(name):
    model = classifier({"name": name, "class_weights": "balanced"}, task="tags")
    right = ((model.predict(X) > 0.5) == TAGS)[~np.isnan(TAGS)]
    row = Trainer(model, "sgd", 6).fit(X, TAGS)[0]
    assert row["accuracy"] == pytest.approx(right.mean())
    assert core_of(model).loss.class_weights == pytest.approx([4, 1 / 3, 3])


@pytest.mark.parametrize("device", BACKENDS)
def test_a_tag_that_is_never_known_is_never_learned_even_with_mixup(monkeypatch, device):
    layers, tags = [L.Flatten(), L.Dense(3)], TAGS * [1, 1, np.nan]
    model = Model(layers, X.shape[1:], backend=use_backend(monkeypatch, device), task="tags")
    history = Trainer(model, "sgd", 6, augment={"mixup": 1}).fit(X, tags, 3)
    assert np.isfinite(history["loss"]).all()
    assert (model.state_dict()["dense1.bias"] != 0).tolist() == [True, True, False]
