"""Dice, focal, unknown tags and a user's own loss on masks. PyTorch differentiates each formula."""

import numpy as np
import pytest

from cnnlab.backends.types import IGNORED, TOTALS, LossOptions, Tally, Tick
from tests.backends.bench import differentiate, shape_name

SOFTMAX, SIGMOID = "cross_entropy", "binary_cross_entropy"
SCALE = 0.37


def run(bench, op, *arguments):
    backend = bench.backend
    totals = backend.zeros((TOTALS,), np.float64)
    gradient = getattr(backend, op)(*arguments, Tally(totals, backend.clock(Tick(step=7))))
    return gradient, backend.download(totals)


def random_masks(bench, shape):
    """The first has no label, the second is all background, and the last class is rare."""
    masks = bench.rng.integers(max(shape[-1] - 1, 2), size=shape[:-1], dtype=np.uint8)
    masks[bench.rng.random(masks.shape) < 0.2] = IGNORED
    masks[0] = IGNORED
    masks[1] = 0
    masks[-1, -1, -1] = max(shape[-1] - 1, 1)
    return masks


def one_hot(masks, classes):
    return 1.0 * (masks[..., None] == (np.arange(classes) if classes > 1 else 1))


def right_pixels(z, masks, threshold=0):
    return np.sum((z.argmax(-1) if z.shape[-1] > 1 else z[..., 0] > threshold) == masks)


def dice(torch, kind, z, t, labelled, weights):
    """The sum over the images, one image and one class at a time."""
    p = z.softmax(-1) if kind == SOFTMAX else z.sigmoid()
    t = torch.tensor(t)
    weights = np.ones(z.shape[-1]) if weights is None else weights
    if z.shape[-1] == 1:
        p, t, weights = torch.cat([1 - p, p], -1), torch.cat([1 - t, t], -1), [1, *weights]
    total = 0 * z.sum()
    for image, target, keep in zip(p, t, labelled, strict=True):
        pairs = zip(weights, image[keep].T, target[keep].T, strict=True)
        scores = [(c, 2 * (a * b).sum() / (a + b).sum()) for c, a, b in pairs if b.any()]
        if scores:
            total = total + 1 - sum(c * d for c, d in scores) / sum(c for c, _ in scores)
    return total


@pytest.mark.parametrize(
    ("kind", "shape", "weighted"),
    [
        (SOFTMAX, (3, 5, 7, 2), False),
        (SOFTMAX, (3, 67, 63, 3), False),
        (SOFTMAX, (4, 9, 6, 11), True),
        (SOFTMAX, (3, 4, 5, 255), False),
        (SIGMOID, (3, 5, 7, 1), False),
        (SIGMOID, (3, 5, 7, 1), True),
        (SIGMOID, (3, 5, 7, 9), True),
    ],
    ids=lambda value: shape_name(value) if type(value) is tuple else None,
)
def test_dice_of_masks(torch, bench, kind, shape, weighted):
    z, masks = bench.normal(*shape, spread=2), random_masks(bench, shape)
    weights = np.abs(bench.normal(shape[-1])) if weighted else None
    t, labelled = one_hot(masks, shape[-1]), masks != IGNORED
    loss, dz = differentiate(torch, lambda z: dice(torch, kind, z, t, labelled, weights), [z], 1.0)
    options = LossOptions(kind, class_weights=bench.input(weights))
    gradient, totals = run(bench, "dice_loss", options, bench.input(z), bench.input(masks), SCALE)
    bench.check(gradient, SCALE * dz)
    expected = [loss.item(), right_pixels(z, masks), 0, labelled.sum()]
    assert totals == pytest.approx(expected, rel=bench.tolerance)


@pytest.mark.parametrize(("kind", "classes"), [(SOFTMAX, 3), (SIGMOID, 3), (SIGMOID, 1)])
def test_dice_of_shares(torch, bench, kind, classes):
    z, t = bench.normal(2, 4, 5, classes), np.abs(bench.normal(2, 4, 5, classes)).clip(0, 1)
    t[0, ..., 0] = 0
    every = np.ones(z.shape[:-1], bool)
    loss, dz = differentiate(torch, lambda z: dice(torch, kind, z, t, every, None), [z], 1.0)
    arrays = bench.input(z), bench.input(t)
    gradient, totals = run(bench, "dice_loss", LossOptions(kind), *arrays, SCALE)
    bench.check(gradient, SCALE * dz)
    assert totals[[0, 3]] == pytest.approx([loss.item(), 40], rel=bench.tolerance)


def test_dice_by_hand_with_huge_logits(bench):
    """Class 0 has 2 · 2 / (3 + 2), class 1 has 0, and class 2 is predicted but not in the mask."""
    z, masks = 1e4 * np.eye(3)[[[[0, 0, 2, 2, 1]]]], np.uint8([[[0, 0, 0, 1, IGNORED]]])
    arrays = bench.input(z), bench.input(masks)
    gradient, totals = run(bench, "dice_loss", LossOptions(SOFTMAX), *arrays, SCALE)
    bench.check(gradient, np.zeros(z.shape), size=1)
    assert totals == pytest.approx([1 - (4 / 5 + 0) / 2, 2, 0, 4], rel=bench.tolerance)


def test_dice_names_the_step_at_which_it_is_not_finite(bench):
    z, masks = bench.normal(1, 2, 2, 3), np.zeros((1, 2, 2), np.uint8)
    z[0, 1, 1, 2] = np.nan
    _, totals = run(bench, "dice_loss", LossOptions(SOFTMAX), bench.input(z), bench.input(masks), 1)
    assert totals[2] == 7


def focal(torch, kind, z, t, gamma, weights):
    """Each row's loss. A target of NaN has no term."""
    known, t = torch.tensor(~np.isnan(t)), torch.tensor(np.nan_to_num(t))
    c = torch.tensor(weights)
    if kind == SOFTMAX:
        own = (c * t).sum(-1) / t.sum(-1).clamp(min=1e-9)
        return -own * (t * (1 - z.softmax(-1)) ** gamma * z.log_softmax(-1)).sum(-1)
    p = z.sigmoid()
    terms = c * t * (1 - p) ** gamma * p.log() + (1 - t) * p**gamma * (1 - p).log()
    return -(known * terms).sum(-1)


@pytest.mark.parametrize("gamma", [0.5, 2])
@pytest.mark.parametrize("form", ["labels", "values", "masks"])
@pytest.mark.parametrize(("kind", "classes"), [(SOFTMAX, 11), (SIGMOID, 5), (SIGMOID, 1)])
def test_focal(torch, bench, kind, classes, form, gamma):
    shape = (3, 5, 7, classes) if form == "masks" else (37, classes)
    z, weights = bench.normal(*shape, spread=2), np.abs(bench.normal(classes))
    if form == "masks":
        targets = random_masks(bench, shape)
    elif form == "labels":
        targets = bench.rng.integers(max(classes, 2), size=37, dtype=np.int32)
    else:
        targets = bench.rng.random(shape, np.float32).astype(float)
    t = targets if form == "values" else one_hot(targets, classes)
    counted = 1.0 * (targets != IGNORED) if form == "masks" else np.ones(37)
    each, dz = differentiate(
        torch, lambda z: focal(torch, kind, z, t, gamma, weights), [z], counted
    )
    options = LossOptions(kind, class_weights=bench.input(weights), gamma=gamma)
    arguments = options, bench.input(z), bench.input(targets), SCALE
    if form == "masks":
        gradient, totals = run(bench, "pixel_loss", *arguments, False)
    else:
        gradient, totals = run(bench, "loss", *arguments)
    bench.check(gradient, SCALE * dz)
    assert totals[0] == pytest.approx((each * counted).sum(), rel=bench.tolerance)


@pytest.mark.parametrize("gamma", [0.5, 2])
@pytest.mark.parametrize("kind", [SOFTMAX, SIGMOID])
def test_focal_is_nothing_where_surely_right_and_whole_where_surely_wrong(bench, kind, gamma):
    z, labels = bench.input([[1e4, -1e4], [1e4, -1e4]]), bench.input(np.int32([0, 1]))
    gradient, totals = run(bench, "loss", LossOptions(kind, gamma=gamma), z, labels, 1)
    bench.check(gradient, [[0, 0], [1, -1]])
    assert totals[0] == pytest.approx(2e4)


@pytest.mark.parametrize("gamma", [0, 2])
@pytest.mark.parametrize("shape", [(9, 4), (17, 1000)], ids=shape_name)
def test_an_unknown_tag_counts_for_nothing(torch, bench, shape, gamma):
    z, t = bench.normal(*shape), bench.rng.choice([0, 1, np.nan], shape)
    t[0] = np.nan
    weights, ones = np.abs(bench.normal(shape[1])), np.ones(len(z))
    each, dz = differentiate(
        torch, lambda z: focal(torch, SIGMOID, z, t, gamma, weights), [z], ones
    )
    options = LossOptions(SIGMOID, class_weights=bench.input(weights), gamma=gamma)
    gradient, totals = run(bench, "loss", options, bench.input(z), bench.input(t), SCALE)
    bench.check(gradient, SCALE * dz)
    expected = [each.sum(), np.sum((z > 0) == t) / shape[1], 0, np.isnan(t).sum()]
    assert totals == pytest.approx(expected, rel=bench.tolerance)


@pytest.mark.parametrize("classes", [1, 3, 20])
def test_a_users_own_loss_on_masks(backend, bench, classes):
    shape = (3, 5, 7, classes)
    z, masks = bench.normal(*shape), random_masks(bench, shape)
    bench.check_exactly(backend.own_targets(bench.input(masks), classes), one_hot(masks, classes))
    losses, dz, labelled = bench.normal(3, mean=3), bench.normal(*shape), masks != IGNORED
    given = backend.xp.asarray(losses), backend.xp.asarray(dz)
    gradient, totals = run(bench, "own_loss", *given, bench.input(z), bench.input(masks), SCALE)
    bench.check(gradient, SCALE * dz * labelled[..., None])
    expected = [losses.sum(), right_pixels(z, masks, 0.5), 0, labelled.sum()]
    assert totals == pytest.approx(expected, rel=bench.tolerance)


def test_a_users_own_loss_gets_0_for_an_unknown_tag_and_no_gradient_from_it(backend, bench):
    t = bench.input([[1, np.nan, 0.25]])
    bench.check_exactly(backend.own_targets(t, 3), [[1, 0, 0.25]])
    given = backend.xp.ones(1), backend.xp.ones((1, 3))
    gradient, _ = run(bench, "own_loss", *given, bench.input(np.zeros((1, 3))), t, 2)
    bench.check_exactly(gradient, [[2, 0, 2]])
