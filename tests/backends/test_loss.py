"""The loss op: its gradient and sum against the oracle, and its count of right answers."""

import numpy as np
import pytest

from cnnlab.backends.types import LossOptions, Tally, Tick
from tests import oracle
from tests.backends.bench import differentiate, shape_name

KINDS = ["cross_entropy", "binary_cross_entropy", "quadratic", "mse", "mae"]
SHAPES = [(1, 2), (7, 4), (128, 10), (5, 33), (1031, 3), (3, 1000)]
SCALE = 0.37


def run_loss(bench, kind, outputs, targets, totals=None, step=1, **options):
    """(the gradient on the backend, the totals as a NumPy array)"""
    backend = bench.backend
    totals = backend.zeros((4,), np.float64) if totals is None else totals
    if "class_weights" in options:
        options["class_weights"] = bench.input(options["class_weights"])
    outputs, targets = bench.input(outputs), bench.input(targets)
    tally = Tally(totals, backend.clock(Tick(step=step)))
    gradient = backend.loss(LossOptions(kind, **options), outputs, targets, SCALE, tally)
    return gradient, backend.download(totals)


def as_values(targets, classes):
    if targets.ndim == 2:
        return targets
    return targets[:, None].astype(float) if classes == 1 else np.eye(classes)[targets]


def check_loss(bench, kind, outputs, targets, **options):
    t = as_values(targets, outputs.shape[1])
    expected_sum, expected_gradient = oracle.loss(kind, outputs, t, **options)
    gradient, totals = run_loss(bench, kind, outputs, targets, **options)
    bench.check(gradient, SCALE * expected_gradient)
    assert totals[0] == pytest.approx(expected_sum, rel=bench.tolerance)
    assert totals[1] == pytest.approx(right_answers(kind, outputs, targets), rel=bench.tolerance)
    assert totals[2] == 0


def right_answers(kind, outputs, targets):
    classes = outputs.shape[1]
    t = as_values(targets, classes)
    if classes == 1 or (kind == "binary_cross_entropy" and targets.ndim == 2):
        threshold = 0 if kind.endswith("cross_entropy") else 0.5
        return np.sum((outputs > threshold) == (t > 0.5)) / classes
    return np.sum(outputs.argmax(axis=1) == t.argmax(axis=1))


def random_targets(bench, form, count, classes):
    if form == "labels":
        return bench.rng.integers(max(classes, 2), size=count, dtype=np.int32)
    # The rows do not sum to 1, which "softmax − t" would take for granted.
    return bench.rng.random((count, classes), np.float32).astype(float)


@pytest.mark.parametrize("shape", SHAPES, ids=shape_name)
@pytest.mark.parametrize("form", ["labels", "values"])
@pytest.mark.parametrize("kind", KINDS)
def test_loss_gradient_and_totals(bench, kind, form, shape):
    outputs = bench.normal(*shape, spread=2)
    check_loss(bench, kind, outputs, random_targets(bench, form, *shape))


@pytest.mark.parametrize("form", ["labels", "values"])
@pytest.mark.parametrize("kind", KINDS[1:])
def test_a_single_output_is_a_yes_or_no(bench, kind, form):
    check_loss(bench, kind, bench.normal(101, 1), random_targets(bench, form, 101, 1))


@pytest.mark.parametrize("form", ["labels", "values"])
@pytest.mark.parametrize(("smoothing", "weighted"), [(0.1, False), (0.0, True), (0.3, True)])
def test_label_smoothing_and_class_weights(bench, form, smoothing, weighted):
    options = {"smoothing": smoothing}
    if weighted:
        options["class_weights"] = np.array([0.5, 2, 0, 1, 3.25])
    targets = random_targets(bench, form, 19, 5)
    check_loss(bench, "cross_entropy", bench.normal(19, 5), targets, **options)


def test_a_common_class_is_best_answered_by_its_own_smoothed_label(bench):
    """Whatever a rare class weighs. With its weight on the smoothing, it would get 72%."""
    options = {"smoothing": 0.1, "class_weights": np.array([0.5, 25.0])}
    best = np.log([[0.95, 0.05], [0.5, 0.5]])
    gradient, _ = run_loss(bench, "cross_entropy", best, np.int32([0, 1]), **options)
    bench.check(gradient, SCALE * 25 * np.array([[0, 0], [0.45, -0.45]]))


def test_a_row_with_no_target_has_a_weight_of_1(bench):
    options = {"smoothing": 0.1, "class_weights": np.array([0.5, 25.0])}
    check_loss(bench, "cross_entropy", bench.normal(2, 2), np.diag([0.0, 1.0]), **options)


def test_the_absolute_error_has_no_slope_at_0_and_passes_nan_on(bench):
    gradient, _ = run_loss(bench, "mae", np.array([[1, np.nan, 3, -1]]), np.ones((1, 4)))
    bench.check(gradient, SCALE / 4 * np.array([[0, np.nan, 1, -1]]))


@pytest.mark.parametrize(("kind", "function"), [("mse", "mse_loss"), ("mae", "l1_loss")])
def test_the_oracles_mean_errors_are_pytorchs(torch, kind, function):
    z, t = np.random.default_rng(0).standard_normal((2, 9, 4))
    z[0] = t[0]
    mean = getattr(torch.nn.functional, function)
    theirs = differentiate(torch, lambda z: len(z) * mean(z, torch.tensor(t)), [z], 1.0)
    for ours, expected in zip(oracle.loss(kind, z, t), theirs, strict=True):
        np.testing.assert_allclose(ours, expected, rtol=1e-12)


@pytest.mark.parametrize("shape", [(9, 1), (5, 33), (17, 1000)], ids=shape_name)
@pytest.mark.parametrize("form", ["labels", "values"])
def test_a_users_own_loss_is_scaled_and_recorded(backend, bench, form, shape):
    outputs, targets = bench.normal(*shape), random_targets(bench, form, *shape)
    bench.check_exactly(
        backend.target_values(bench.input(targets), shape[1]), as_values(targets, shape[1])
    )
    losses, gradient = bench.normal(shape[0], mean=3), bench.normal(*shape)
    totals, clock = backend.zeros((4,), np.float64), backend.clock(Tick())
    given = backend.xp.asarray(losses), backend.xp.asarray(np.asfortranarray(gradient))
    arrays = bench.input(outputs), bench.input(targets)
    bench.check(backend.own_loss(*given, *arrays, SCALE, Tally(totals, clock)), SCALE * gradient)
    expected = [losses.sum(), right_answers("quadratic", outputs, targets), 0, 0]
    assert backend.download(totals) == pytest.approx(expected, rel=bench.tolerance)


@pytest.mark.parametrize("kind", KINDS)
def test_huge_logits(bench, kind):
    outputs = np.array([[1e4, -1e4, 0], [1e4, -1e4, 0], [-1e4, -1e4, -1e4], [1e4, 1e4 - 1, 0]])
    check_loss(bench, kind, outputs, np.int32([0, 1, 2, 1]))


def test_a_small_loss_is_not_lost_among_huge_logits(bench):
    outputs = bench.normal(9, 4, mean=1e4)
    check_loss(bench, "cross_entropy", outputs, random_targets(bench, "labels", 9, 4))


@pytest.mark.parametrize("classes", [3, 70])
@pytest.mark.parametrize("form", ["labels", "values"])
def test_the_first_largest_output_and_target_count(bench, form, classes):
    outputs = bench.rng.integers(2, size=(200, classes)).astype(float)
    if form == "labels":
        targets = bench.rng.integers(3, size=200, dtype=np.int32)
    else:
        targets = bench.rng.integers(2, size=(200, classes)).astype(float)
    _, totals = run_loss(bench, "quadratic", outputs, targets)
    assert totals[1] == right_answers("quadratic", outputs, targets)


@pytest.mark.parametrize(("kind", "threshold"), [("binary_cross_entropy", 0), ("quadratic", 0.5)])
def test_a_value_on_the_threshold_is_a_no(bench, kind, threshold):
    outputs = threshold + np.array([[0.0], [0.0], [0.125]])
    _, totals = run_loss(bench, kind, outputs, np.array([[0.0], [0.5], [1.0]]))
    assert totals[1] == 3


def test_totals_add_up_in_float64(backend, bench):
    totals = backend.zeros((4,), np.float64)
    backend.write(totals, np.array([2.0**40, 2.0**30, 0, 0]))
    for _ in range(2):
        _, result = run_loss(bench, "quadratic", np.array([[2.0, 0]]), np.int32([0]), totals)
    assert result.tolist() == [2**40 + 1, 2**30 + 2, 0, 0]


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("kind", KINDS)
def test_totals_keep_the_first_step_whose_loss_was_not_finite(backend, bench, kind, bad):
    totals, labels = backend.zeros((4,), np.float64), np.int32([0, 0])
    first_bad = []
    for step, value in [(6, 1.0), (7, bad), (8, 1.0), (9, bad)]:
        _, result = run_loss(bench, kind, np.array([[0, 1], [0, value]]), labels, totals, step)
        first_bad.append(result[2])
    assert first_bad == [0, 7, 7, 7]
    assert not np.isfinite(result[0])
