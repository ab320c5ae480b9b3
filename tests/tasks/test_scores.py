"""Each task's scores, against worked examples and against scikit-learn."""

import pickle
from typing import get_args

import numpy as np
import pytest

from cnnlab import Model
from cnnlab.api.model import core_of
from cnnlab.tasks import TASKS
from cnnlab.tasks import scores as formulas
from cnnlab.tasks.masks import MaskCard
from cnnlab.tasks.scorecards import ClassCard, TagCard, ValueCard
from cnnlab.tasks.scores import show_score
from tests.needs import missing


def score(task, y, predictions):
    predictions = np.array(predictions, np.float32)
    core = core_of(Model(["relu"], predictions.shape[1:], backend="numpy", task=task))
    card = core.task.scorecard()
    card.add(core.checked_targets(y, len(y)), predictions)
    assert tuple(card.scores()) == core.task.score_names
    return card.scores()[core.task.score_names[0]]


def test_accuracy():
    assert score("classes", [0, 1, 1, 1], [[0.9, 0.1], [0.6, 0.4], [0.2, 0.8], [0, 1]]) == 0.75


def test_average_precision_takes_ties_together_and_skips_a_tag_that_never_occurs():
    y = np.transpose([[0, 0, 1, 1], [1, 0, 1, 0], [0, 0, 0, 0]])
    p = np.transpose([[0.1, 0.4, 0.35, 0.8], [0.7, 0.7, 0.2, 0.1], [0.9, 0.1, 0.1, 0.1]])
    each = [(1 + 2 / 3) / 2, (1 / 2 + 2 / 3) / 2]
    assert score("tags", y, p) == pytest.approx(np.mean(each))
    assert score("tags", 0 * y, p) is None


def test_mean_iou_skips_ignored_pixels_and_absent_classes():
    truth = [[[0, 0, 0], [1, 1, 255]]]
    guesses = np.eye(4)[[[[0, 0, 2], [1, 0, 3]]]]
    assert score("masks", truth, guesses) == pytest.approx((2 / 4 + 1 / 2 + 0) / 3)


def test_r2_skips_a_column_that_never_varies():
    y = [[1.0, 10, 5], [2, 20, 5], [3, 30, 5]]
    predictions = [[1, 30, 4], [2, 20, 5], [4, 10, 6]]
    assert score("values", y, predictions) == pytest.approx((1 - 1 / 2 + 1 - 800 / 200) / 2)
    assert score("values", y[:1], predictions[:1]) is None


def test_every_score_has_a_title_and_can_be_monitored():
    names = {name for task in TASKS.values() for name in task.score_names}
    assert names == set(formulas.TITLES) == set(get_args(formulas.Monitor)) - {"loss"}
    for task in TASKS.values():
        assert formulas.main_name(dict.fromkeys(task.score_names, 0.5)) == task.score_names[0]


# ---- Against scikit-learn ----


@pytest.fixture
def metrics():
    try:
        from sklearn import metrics
    except ImportError:
        missing("scikit-learn is not installed")
    return metrics


def cases(count=25):
    """A generator, and the numbers of samples and of outputs. Small ones lack some classes."""
    for seed in range(count):
        generator = np.random.default_rng(seed)
        yield generator, int(generator.choice([2, 7, 60])), int(generator.integers(2, 7))


def tied(generator, *shape):
    return (generator.integers(11, size=shape) / 10).astype(np.float32)


def assert_scores(new_card, y, predictions, expected):
    """In one batch, and in uneven ones on three ranks, of which the last has no samples."""
    whole = new_card()
    whole.add(y, predictions)
    ranks = [new_card() for _ in range(3)]
    for rows in filter(len, np.array_split(np.arange(len(y)), 4)):
        ranks[int(rows[0] >= len(y) / 2)].add(y[rows], predictions[rows])
    joined = new_card()
    for card in ranks:
        joined.join(pickle.loads(pickle.dumps(card)))
    for card in whole, joined:
        assert card.scores() == pytest.approx(expected, abs=1e-10)


def mean(values):
    return np.mean(values) if values else None


@pytest.mark.filterwarnings("ignore::UserWarning:sklearn")
def test_classes_equal_scikit_learns(metrics):
    for generator, count, classes in cases():
        y = generator.integers(max(classes - 1, 2), size=count)
        p = tied(generator, count, classes)
        guesses = p.argmax(axis=1)
        asked = [k for k in range(classes == 2, classes) if 0 < (y == k).sum() < count]
        expected = {
            "accuracy": metrics.accuracy_score(y, guesses),
            "balanced_accuracy": metrics.balanced_accuracy_score(y, guesses),
            "f1": metrics.f1_score(y, guesses, average="macro"),
            "auc": mean([metrics.roc_auc_score(y == k, p[:, k]) for k in asked]),
        }
        assert_scores(ClassCard, y, p, expected)
        assert_scores(ClassCard, np.eye(classes)[y], p, expected)


def test_one_output_is_ranked_by_itself_though_its_complement_rounds_to_1():
    card = ClassCard()
    card.add(np.array([0, 0, 1, 1]), np.array([[1e-12], [1e-11], [1e-10], [0.9]], np.float32))
    assert card.scores()["auc"] == 1


def test_tags_equal_scikit_learns(metrics):
    for generator, count, tags in cases():
        y = (generator.random((count, tags)) < generator.choice([0, 0.1, 0.5, 1], tags)) * 1.0
        y[generator.random(y.shape) < generator.choice([0, 0.3, 1], tags)] = np.nan
        p = tied(generator, count, tags)
        thresholds = generator.choice([0.25, 0.5, 1], tags).tolist()
        each = {name: [] for name in ("average_precision", "auc", "f1", "accuracy")}
        for k, known in enumerate(~np.isnan(y.T)):
            has = y[known, k] == 1
            given = p[known, k] > thresholds[k]
            if has.any():
                each["average_precision"] += [metrics.average_precision_score(has, p[known, k])]
            if has.any() and not has.all():
                each["auc"] += [metrics.roc_auc_score(has, p[known, k])]
            if has.any() or given.any():
                each["f1"] += [metrics.f1_score(has, given)]
            if known.any():
                each["accuracy"] += [metrics.accuracy_score(has, given)]
        expected = {name: mean(values) for name, values in each.items()}
        assert_scores(lambda chosen=thresholds: TagCard(chosen), y, p, expected)


def test_masks_equal_scikit_learns(metrics):
    for generator, count, classes in cases(10):
        y = generator.choice([*range(classes - 1), 255], (count, 3, 4)).astype(np.uint8)
        p = tied(generator, count, 3, 4, classes + 1) * (np.arange(classes + 1) < classes)
        pixels = y[y != 255], p.argmax(axis=-1)[y != 255]
        expected = {
            "mean_iou": metrics.jaccard_score(*pixels, average="macro"),
            "dice": metrics.f1_score(*pixels, average="macro"),
            "accuracy": metrics.accuracy_score(*pixels),
        }
        assert_scores(lambda size=classes + 1: MaskCard(size), y, p, expected)


def test_masks_of_any_size_each_get_their_own_iou():
    card = MaskCard(20)
    card.add_image(np.array([[19, 19, 0]], np.uint8), np.array([[19, 0, 0]], np.uint8))
    card.add_image(np.full((2, 2), 255, np.uint8), np.zeros((2, 2), np.uint8))
    assert card.image_ious == [0.5, None]
    assert card.confusion[19, [0, 19]].tolist() == [1, 1] and card.confusion.sum() == 3


def test_values_equal_scikit_learns(metrics):
    for generator, count, columns in cases():
        y = 1000 + generator.standard_normal((count, columns))
        y[:, -1] = 0.1
        predictions = y + generator.standard_normal(y.shape)
        expected = {
            "r2": metrics.r2_score(y[:, :-1], predictions[:, :-1]),
            "mae": metrics.mean_absolute_error(y, predictions),
            "rmse": metrics.root_mean_squared_error(y, predictions),
        }
        assert_scores(lambda size=columns: ValueCard(size), y, predictions, expected)


def test_the_curves_equal_scikit_learns(metrics):
    for generator, _, _ in cases(5):
        has = generator.random(40) < 0.3
        p = tied(generator, 40)
        expected = metrics.roc_curve(has, p, drop_intermediate=False)
        np.testing.assert_allclose(formulas.roc_curve(has, p), expected)
        precision, recall, thresholds = metrics.precision_recall_curve(has, p)
        expected = precision[:-1], recall[:-1], thresholds  # its last point has no threshold
        np.testing.assert_allclose(formulas.precision_recall_curve(has, p), expected)


def test_no_threshold_has_a_higher_f1_than_the_chosen_one(metrics):
    for generator, _, _ in cases(10):
        p = tied(generator, 30)
        has = generator.random(30) < p**2
        best = max(metrics.f1_score(has, p > t) for t in np.arange(0.05, 1, 0.1))
        assert metrics.f1_score(has, p > formulas.best_threshold(has, p)) == pytest.approx(best)


@pytest.mark.parametrize(
    "has, expected",
    [([0, 1, 1], 0.25), ([0, 0, 1], 0.5), ([0, 0, 0], 0.5), ([1, 1, 1], 0.5)],
)
def test_a_threshold_lies_between_two_samples_or_stays_a_half(has, expected):
    p = np.array([0.125, 0.375, 0.875], np.float32)
    assert formulas.best_threshold(np.array(has, bool), p) == expected


def test_an_error_shows_four_digits_and_no_bare_point():
    assert [show_score("mae", value) for value in (0.5, 5618.2)] == ["0.5000", "5618"]
