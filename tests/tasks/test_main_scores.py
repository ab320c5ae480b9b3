"""Each task's main score, against examples that are worked out by hand."""

import numpy as np
import pytest

from cnnlab import Model
from cnnlab.api.model import core_of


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
