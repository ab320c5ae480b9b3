"""What older formats leave unsaid, or say in another way."""

from pathlib import Path

import pytest

import cnnlab
from cnnlab import layers as L
from cnnlab.api.model import core_of
from cnnlab.formats import migrations, model_file

VECTOR = [L.Flatten(), L.Dense(3)]


def old_description(layers=VECTOR, loss="cross_entropy", version=3, **changes):
    plain = core_of(cnnlab.Model(layers, (4, 4, 3), loss, "numpy")).state().description.plain()
    del plain["task"], plain["task_is_stated"]
    return model_file.parse_description(plain | changes, version)


@pytest.mark.parametrize(
    ("task", "options"),
    [
        ("classes", {}),
        ("classes", {"loss": "quadratic", "classes": ["a", "b", "c"]}),
        ("tags", {"loss": "binary_cross_entropy", "data": {"name": "npz", "targets": "tags"}}),
        ("masks", {"layers": [L.Conv(3)]}),
        ("values", {"loss": "mse"}),
        ("values", {"loss": "mse", "layers": [L.Conv(3)]}),
    ],
)
def test_an_older_model_gets_the_task_that_it_acted_on(task, options):
    description = old_description(**options)
    assert (description.task, description.task_is_stated) == (task, False)


@pytest.mark.parametrize(("classes", "is_unlabelled"), [(2, False), (3, True)])
def test_white_is_no_class_for_an_older_model_of_many(classes, is_unlabelled):
    assert old_description([L.Conv(classes)]).preprocessing.has_unlabelled is is_unlabelled


@pytest.mark.parametrize(("mean", "std", "pixels"), [(0.5, 0.29, "0-1"), (0.0, 0.58, "other")])
def test_a_model_without_a_range_is_judged_by_its_normalisation(mean, std, pixels):
    how = {"pixels": "other", "normalization": {"mean": [mean], "std": [std]}}
    assert old_description(version=2, preprocessing=how).preprocessing.pixels == pixels


def test_tuned_plans_get_the_keys_that_the_tuner_uses():
    old = "bf16 forward 2 5 6 8 3 2 5 6 8 1 1 1 0"
    plans = {old: "a", f"{old} sums auto": "b", f"{old} 1 1 2": "c"}
    config = model_file.read(Path(__file__).parent / "3/last.safetensors").training["config"]
    assert migrations.training({"config": config, "plans": plans}, 3)["plans"] == {
        f"{old} 1 1 1": "a",
        f"{old} 1 1 1 sums auto": "b",
        f"{old} 1 1 2": "c",
    }
