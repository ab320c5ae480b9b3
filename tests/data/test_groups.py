"""No group is ever on two sides, and folds hold out each sample once."""

import csv
import io
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import cnnlab
from cnnlab.config.overrides import parse
from cnnlab.data.dataset import Dataset, Split
from cnnlab.data.groups import named_by
from tests.data.loading import source
from tests.running import command, tinted

X, Y = tinted(3000)
MODEL = {"input": [6, 6, 3], "layers": ["flatten", {"dense": 3}]}


def divided(y, groups=(), x=X, seed=0, classes=None, **keys):
    split = Split(x[: len(y)], np.asarray(y)).numbered()
    dataset = Dataset(split, None, classes=classes, groups=[str(one) for one in groups])
    return source("npz", **keys).divide(dataset, seed, np.ndim(y) == 1)


def folds_of(y, groups=(), folds=5, **keys):
    return [divided(y, groups, folds=folds, fold=k, **keys).validation.rows for k in range(folds)]


def patients(count, seed=0):
    """Each has 1 to 19 scans, and every fifth is ill."""
    groups = np.repeat(np.arange(count), np.random.default_rng(seed).integers(1, 20, count))
    return (groups % 5 == 0).astype(int), groups


def save(name, rows):
    """`name` is such as "photos/{y}/p{p}_{row}.png". Six neighbouring rows are one patient's."""
    for row in rows:
        file = Path(name.format(y=Y[row], p=row // 6, row=row))
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(X[row]).save(file)


def train(output="run", **data):
    data = {"name": "folder", "path": "photos", "group_pattern": r"^[^_]+"} | data
    config = {"backend": "numpy", "data": data, "model": MODEL, "train": {"epochs": 1}}
    return cnnlab.fit(config, None, output, quiet=True)


def scored(capsys, *words):
    outcome = command(capsys, "evaluate", *words, "--csv")
    assert outcome.status == 0, outcome.err
    files = [row["file"] for row in csv.DictReader(io.StringIO(outcome.out))]
    return np.array([int(Path(file).stem.split("_")[-1]) for file in files])


# ---- Patterns ----


@pytest.mark.parametrize(
    ("pattern", "group"),
    [
        (r"^[^_]+", "p07"),
        (r"_(\w+)_", "left"),
        (r"^(p\d+)_\w+_(\d)", "p07/3"),
        (r"(q\d+)|(p\d+)", "p07"),
        (r"([^/]+)/[^/]+$", "Zo\xe9"),  # which the path has with a separate accent
        (r"^[^/]+/", "ill/"),
        (r"ill", ""),
        (r"x*", ""),
    ],
)
def test_a_pattern_sees_the_name_or_with_a_slash_the_path(pattern, group):
    file = Path("/data/scans/ill/Zoe\u0301/p07_left_3.png")
    assert named_by(pattern, [file], Path("/data/scans")) == [group]


def test_a_pattern_is_taken_as_typed():
    texts = ["[a-z]+", r"\d{3}: #", "'^p'", "null"]
    found = [parse([f"data.group_pattern={text}"])["data.group_pattern"] for text in texts]
    assert found == ["[a-z]+", r"\d{3}: #", "^p", None]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"group_pattern": "(p"}, "no regular expression"),
        ({"folds": 1}, "at least two"),
        ({"fold": 5}, "5 folds, which count from 0 to 4"),
    ],
)
def test_impossible_keys_are_refused(keys, message):
    with pytest.raises(cnnlab.Error, match=message):
        source("folder", **keys)


# ---- Holding out a share ----


@pytest.mark.parametrize("seed", range(5))
def test_whole_groups_are_held_out_with_the_classes_in_proportion(seed):
    y, groups = patients(100, seed)
    data = divided(y, groups, seed=seed, validation=0.2)
    assert not set(groups[data.train.rows]) & set(groups[data.validation.rows])
    assert sorted(data.train.rows + data.validation.rows) == list(range(len(y)))
    assert np.bincount(data.validation.y) / np.bincount(y) == pytest.approx([0.2, 0.2], abs=0.02)


def test_tags_are_held_out_in_proportion():
    _, groups = patients(200)
    y = (np.random.default_rng(0).random((200, 4)) < [0.05, 0.1, 0.5, 0.95])[groups].astype(float)
    y[::7, 2] = np.nan
    for seed in range(5):
        held = divided(y, groups, seed=seed, validation=0.2).validation.y
        for answer in (0, 1):
            shares = (held == answer).sum(0) / (y == answer).sum(0)
            assert shares == pytest.approx([0.2] * 4, abs=0.08)


def test_a_rare_class_is_on_both_sides_if_it_has_two_groups():
    groups = np.arange(300) // 10
    for seed in range(5):
        data = divided((groups < 2).astype(int), groups, seed=seed, validation=0.1)
        assert data.train.y.sum() == data.validation.y.sum() == 10


def test_new_photos_and_another_order_move_few_groups():
    y, groups = patients(100)
    for seed in range(5):
        before = set(groups[divided(y, groups, seed=seed, validation=0.2).validation.rows])
        back = divided(y[::-1], groups[::-1], seed=seed, validation=0.2)
        assert set(groups[::-1][back.validation.rows]) == before
        more = np.r_[groups, 3, 40, 41, 200, 200]
        after = divided(np.r_[y, 0, 1, 0, 0, 0], more, seed=seed, validation=0.2)
        assert len(before - set(more[after.validation.rows])) <= 3


def test_groups_that_share_an_image_stay_together():
    groups = np.arange(120) // 6
    x = X[:120].copy()
    x[[6, 13, 60]] = x[[0, 7, 119]]  # which chains 0, 1 and 2, and joins 10 and 19
    sides = folds_of(Y[:120], groups, x=x)
    sides += [divided(Y[:120], groups, x, n, validation=0.5).validation.rows for n in range(8)]
    for rows in sides:
        assert len(set(groups[rows]) & {0, 1, 2}) in (0, 3)
        assert len(set(groups[rows]) & {10, 19}) in (0, 2)
    with pytest.raises(cnnlab.Error, match=r"17 groups \(20, of which .* at most 17"):
        divided(Y[:120], groups, x, folds=18)


def test_a_class_is_never_held_out_whole():
    with pytest.raises(cnnlab.Error, match="none of the data's 3 groups can be held out"):
        divided(Y[:30], Y[:30], validation=0.3)
    tags = np.eye(3)[Y[:30]] + np.eye(3)[(Y[:30] + 1) % 3]
    assert len(divided(tags, Y[:30], validation=0.3).validation.y) == 10


# ---- Folds ----


@pytest.mark.parametrize("seed", range(3))
def test_folds_hold_out_each_group_once_and_in_proportion(seed):
    y, groups = patients(60, seed)
    folds = folds_of(y, groups)
    assert sorted(np.concatenate(folds)) == list(range(len(y)))
    assert sum(len(set(groups[rows])) for rows in folds) == 60
    for rows in folds:
        assert np.bincount(y[rows]) / np.bincount(y) == pytest.approx([0.2, 0.2], abs=0.04)
    assert folds_of(y, groups, seed=9, validation=0.1) == folds


def test_without_groups_each_class_is_dealt_evenly_and_copies_stay_together():
    y = np.repeat([0, 1, 2], [83, 12, 5])
    folds = folds_of(y)
    assert sorted(np.concatenate(folds)) == list(range(100))
    counts = np.array([np.bincount(y[rows]) for rows in folds])
    assert np.ptp(counts, axis=0).tolist() == [1, 1, 0]
    assert counts.sum(axis=1).tolist() == [20] * 5
    more = folds_of(np.r_[y, 0, 0])
    assert sum(len(set(old) - set(new)) for old, new in zip(folds, more, strict=True)) <= 10
    for rows in folds_of(y, x=X[np.arange(100) % 50]):
        assert sorted(rows) == sorted((row + 50) % 100 for row in rows)


def test_a_rare_tag_is_in_every_fold():
    y = np.random.default_rng(0).random((200, 3)) < 0.5
    y[:, 1] = np.arange(200) < 5
    assert [y[rows, 1].sum() for rows in folds_of(y)] == [1] * 5


@pytest.mark.parametrize("shape", [(2,), (6, 6)])
def test_values_and_masks_have_folds_of_one_size(shape):
    y = np.random.default_rng(0).random((40, *shape))
    for groups in ((), np.arange(40) // 4):
        assert [len(rows) for rows in folds_of(y, groups)] == [8] * 5


def test_the_folds_of_a_limit_divide_the_same_samples():
    whole = divided(Y[:90], limit=30).train.rows
    assert sorted(np.concatenate(folds_of(Y[:90], limit=30))) == whole


def test_a_fold_says_which_classes_it_lacks():
    groups = np.arange(30) // 10
    y = np.where(groups == 0, 2, np.arange(30) % 2)
    each = [divided(y, groups, classes=list("abc"), folds=3, fold=k).notes for k in range(3)]
    notes = "\n".join(note for some in each for note in some)
    assert notes.count("only the validation split has c,") == 1
    assert notes.count("the validation split has no c,") == 2
    with pytest.raises(cnnlab.Error, match=r"5 are too many, as the data has 3 groups.*at most 3"):
        divided(y, groups, fold=0)


# ---- Runs ----


@pytest.mark.parametrize("keys", [{"validation": 0.3}, {"fold": 1}])
def test_evaluate_scores_the_groups_that_the_run_held_out(capsys, keys):
    save("photos/{y}/Smith{p}_{row}.png", range(60))
    run = train(**keys)
    held = scored(capsys, "run", "--split", "validation")
    trained = scored(capsys, "run", "--split", "train")
    assert sorted([*held, *trained]) == list(range(60))
    assert not set(held // 6) & set(trained // 6)
    loss = run.model.evaluate(X[held], Y[held])["loss"]
    assert loss == pytest.approx(run.history[-1]["validation_loss"], rel=1e-5)
    for name in ("best.safetensors", "last.safetensors"):
        assert b"Smith" not in Path("run", name).read_bytes()
    save("other/{y}/{row}.png", range(60, 66))
    other = ["--set", "data.path=other", "--set", "data.group_pattern=Smith"]
    assert len(scored(capsys, "run", *other)) == 6


def test_after_the_data_has_changed_no_trained_group_is_scored(capsys):
    save("photos/{y}/p{p}_{row}.png", range(60))
    train(validation=0.3)
    trained = set(scored(capsys, "run", "--split", "train") // 6)
    for group in trained:
        save(f"photos/{{y}}/p{group}_{{row}}.png", [600 + group])
    held = scored(capsys, "run", "--split", "validation", "--set", "data.validation=0.7")
    assert set(held // 6) == set(range(10)) - trained


def test_a_pattern_that_lists_its_groups_stays_in_the_run(capsys):
    save("photos/{y}/Smith_{row}.png", range(6))
    save("photos/{y}/Jones_{row}.png", range(6, 12))
    train(group_pattern="Smith|Jones", folds=2)
    assert b"Smith" not in Path("run/best.safetensors").read_bytes()
    assert len(set(scored(capsys, "run", "--split", "validation") // 6)) == 1
    Path("run/best.safetensors").rename("shared.safetensors")
    words = "shared.safetensors", "--split", "validation", "--set", "data.path=photos"
    assert "data.group_pattern: '(not stored)'" in command(capsys, "evaluate", *words).err


def test_a_file_without_a_group_is_named():
    save("photos/{y}/p{p}_{row}.png", range(12))
    save("photos/{y}/stray.png", [12])
    with pytest.raises(cnnlab.Error, match=r"no group for 1 of the 13 images:\n.*stray\.png"):
        train(group_pattern=r"p\d+")


def test_given_splits_that_share_a_group_are_refused():
    save("photos/train/{y}/p{p}_{row}.png", range(15))
    save("photos/test/{y}/p{p}_{row}.png", range(15, 24))
    with pytest.raises(cnnlab.Error, match=r"The group 'p2' is in train \(.*\) and in test \("):
        train()


def test_folds_take_in_val_and_leave_test_alone(capsys):
    save("photos/train/{y}/p{p}/{row}.png", range(12))
    save("photos/val/{y}/p{p}/{row}.png", range(12, 18))
    save("photos/test/{y}/p{p}/{row}.png", range(18, 24))
    held = []
    for fold in range(3):
        train(f"run{fold}", group_pattern="([^/]+)/[^/]+$", folds=3, fold=fold)
        held.append(sorted(scored(capsys, f"run{fold}", "--split", "validation")))
    assert sorted(held) == np.arange(18).reshape(3, 6).tolist()
    assert sorted(scored(capsys, "run0")) == list(range(18, 24))


def test_masks_have_groups():
    save("roads/images/p{p}_{row}.png", range(24))
    Path("roads/masks").mkdir()
    for row in range(24):
        mask = np.arange(36).reshape(6, 6) < 1 + row // 6  # its size tells the group
        Image.fromarray(mask.astype(np.uint8)).save(f"roads/masks/p{row // 6}_{row}.png")
    keys = {"path": "roads", "input": (6, 6, 3), "group_pattern": "^p."}
    for held in ({"validation": 0.25}, {"folds": 4}):
        y = np.asarray(cnnlab.load_data("masks", **keys, **held).validation.y)
        assert len(y) == 6
        assert len(set(y.sum(axis=(1, 2)))) == 1


@pytest.mark.parametrize("keys", [{"group_column": "who"}, {"group_pattern": "^[^/]+"}])
def test_a_table_of_tags_has_the_same_folds_in_a_run_and_afterwards(capsys, keys):
    save("scans/p{p}/{row}.png", range(24))
    rows = [f"p{n // 6}/{n}.png,{n % 2},{n % 3 - 1},{int(n < 9)},p{n // 6}" for n in range(24)]
    Path("t.csv").write_text("\n".join(["file,a,b,c,who", *rows]))
    table = {"name": "table", "path": "t.csv", "images": "scans", "label_column": list("abc")}
    data = table | {"unknown": "ignore", "folds": 2, "fold": 1} | keys
    config = {"backend": "numpy", "task": "tags", "loss": "auto", "data": data, "model": MODEL}
    run = cnnlab.fit(config, {"train.epochs": 1}, "run", quiet=True)
    held = scored(capsys, "run", "--split", "validation")
    assert len(held) == 12 and len(set(held // 6)) == 2
    y = np.column_stack([held % 2, np.array([np.nan, 0, 1])[held % 3], held < 9])
    loss = run.model.evaluate(X[held], y)["loss"]
    assert loss == pytest.approx(run.history[-1]["validation_loss"], rel=1e-5)
