"""A class for each pixel: the loss against PyTorch, the scores, and whole training."""

import numpy as np
import pytest

import cnnlab
from cnnlab import Model, Trainer
from cnnlab import layers as L
from tests.devices import BACKENDS, use_backend


def scored(monkeypatch, device, z, y, loss):
    """The loss of the logits z, and its gradient."""
    model = Model([L.Scale(1)], z.shape[1:], loss, use_backend(monkeypatch, device))
    return model.evaluate(z, y), model.trace(z, y)["scale1"].output_gradient


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("device", BACKENDS)
def test_cross_entropy_is_pytorchs(torch, monkeypatch, device, seed):
    rng = np.random.default_rng(seed)
    size, classes = rng.integers(2, 24, 3), [2, 5, 21, 70][seed]
    ignore, reduction = [255, -100, 0, 255][seed], ["mean", "sum"][seed == 3]
    z, y = 3 * rng.standard_normal((*size, classes)), rng.integers(classes, size=size)
    y[rng.random(size) < 0.3], y[0] = ignore, ignore
    options = {"label_smoothing": 0.1 * (seed % 2), "reduction": reduction}
    weights = rng.random(classes) if seed == 3 else None
    loss = {"name": "cross_entropy", "ignore": ignore, "class_weights": weights, **options}
    scores, gradient = scored(monkeypatch, device, z, y, loss)

    logits = torch.tensor(z, requires_grad=True)
    given = logits.permute(0, 3, 1, 2), torch.tensor(y)
    theirs = torch.nn.functional.cross_entropy(*given, ignore_index=ignore, **options)
    if weights is not None:  # PyTorch's own weights would go by the smoothed target's classes
        options["reduction"] = "none"
        each = torch.nn.functional.cross_entropy(*given, ignore_index=ignore, **options)
        theirs = each[y != ignore] @ torch.tensor(weights[y[y != ignore]])
    theirs.backward()
    assert scores["loss"] == pytest.approx(theirs.item(), rel=1e-5)
    assert scores["accuracy"] == pytest.approx((z.argmax(-1) == y)[y != ignore].mean())
    np.testing.assert_allclose(gradient, logits.grad, atol=1e-5 * logits.grad.abs().max().item())


@pytest.mark.parametrize("form", ["mask", "shares", "tags"])
@pytest.mark.parametrize("device", BACKENDS)
def test_weighted_binary_cross_entropy_is_pytorchs(torch, monkeypatch, device, form):
    rng = np.random.default_rng(0)
    shape = {"mask": (3, 7, 9, 1), "shares": (3, 4, 5, 2), "tags": (9, 6)}[form]
    z, weights = 4 * rng.standard_normal(shape), 3 * rng.random(shape[-1])
    t = rng.random(shape) if form == "shares" else rng.integers(2, size=shape)
    counts = (rng.random(shape[:-1]) < 0.7) | (form != "mask")
    y = np.where(counts, t[..., 0], 255) if form == "mask" else t
    loss = {"name": "binary_cross_entropy", "class_weights": weights}
    scores, gradient = scored(monkeypatch, device, z, y, loss)

    logits = torch.tensor(z, requires_grad=True)
    each = torch.nn.functional.binary_cross_entropy_with_logits(
        logits, torch.tensor(t * 1.0), reduction="none", pos_weight=torch.tensor(weights)
    )
    (theirs := each.sum(-1)[counts].mean()).backward()
    assert scores["loss"] == pytest.approx(theirs.item(), rel=1e-5)
    np.testing.assert_allclose(gradient, logits.grad, atol=1e-6)


def test_mean_iou_by_hand_and_over_many_batches():
    truth, guess = [[0, 0, 1], [1, 2, 255]], [[0, 1, 1], [1, 0, 3]]
    z, y = np.eye(4)[[guess] * 300], np.array([truth] * 300)
    y[260:] = 255  # the last batch then counts for only four images
    scores = Model([L.Scale(1)], (2, 3, 4), backend="numpy").evaluate(z, y)
    assert scores["mean_iou"] == pytest.approx((1 / 3 + 2 / 3 + 0) / 3)
    assert scores["loss"] == pytest.approx(np.log(3 + np.e) - 3 / 5)


@pytest.mark.parametrize(
    ("loss", "y", "expected"),
    [
        ("cross_entropy", [[[0, 0], [0, 1]], [[255, 255], [0, 1]]], [0.75, 1.5]),
        ("binary_cross_entropy", [[1, 0], [0, 0], [0, 0], [1, 0]], [1, 1]),
        ("binary_cross_entropy", [[1, 1], [0, 1], [0, 1], [0, 0]], [3, 1 / 3]),
    ],
)
def test_balanced_weights(loss, y, expected):
    shape, balanced = (2, 2, 2) if np.ndim(y) == 3 else (2,), {"class_weights": "balanced"}
    model = Model([L.ChannelScale()], shape, {"name": loss, **balanced}, backend="numpy")
    Trainer(model, "sgd").fit(np.ones((len(y), *shape)), y)
    assert model._core.loss.class_weights == pytest.approx(expected)


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (np.full((2, 4, 4), 3), r"y\[0\] has pixels of value 3"),
        (np.full((2, 4, 4), -1), "value -1"),
        (np.zeros((2, 4, 5)), "masks of 4×4"),
        ([0, 1], "End in a dense layer"),
    ],
)
def test_wrong_masks(y, message):
    with pytest.raises(cnnlab.Error, match=message):
        Model([L.Conv(3)], (4, 4, 1), backend="numpy").evaluate(np.zeros((2, 4, 4, 1)), y)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("device", ["emulator", "gpu"])
def test_a_unet_trains_as_on_numpy(monkeypatch, device, precision):
    rng, losses = np.random.default_rng(0), []
    x = rng.integers(256, size=(12, 6, 8, 3), dtype=np.uint8)
    inner = [L.MaxPool(), L.Conv(8), L.Concat([[L.ConvTranspose(8)], [L.Upsample(2, "bilinear")]])]
    layers = [L.Conv(8), L.BatchNorm(), L.ReLU(), L.Concat([[], inner]), L.Conv(3, 1, init="he")]
    augment = {"flip": True, "rotate": 20, "contrast": 0.3, "cutmix": 1}
    for how in (use_backend(monkeypatch, device, precision), precision), ("numpy", "fp64"):
        model = Model(layers, (6, 8, 3), ["cross_entropy", "dice", "focal"], *how)
        trainer = Trainer(model, {"name": "sgd", "lr": 0.1}, 4, augment=augment, average=0.5)
        losses.append(
            [*trainer.fit(x, x.argmax(-1), 2)["loss"], model.evaluate(x, x.argmax(-1))["loss"]]
        )
    assert losses[1][1] < 0.9 * losses[1][0]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4 if precision == "fp32" else 2e-2)
