"""hf:OWNER/NAME, with the hub's real client on a cache of our making, or else with a stand-in."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
from huggingface_hub import constants, errors

import cnnlab
from cnnlab.api.model import core_of
from cnnlab.config import load_config
from cnnlab.data.images.reading import Fitting
from cnnlab.data.preprocessing import Normalization
from cnnlab.formats import hub, pytorch
from tests.formats.loopback_hub import hub_serving
from tests.formats.test_import import SMALL, code_in, refusal, run, write_config, write_small
from tests.running import command, tinted, write_tiny

SOURCE = "hf:someone/small"
TIMM = {"pretrained_cfg": {"mean": [0.1, 0.2, 0.3], "std": [0.4, 0.5, 0.6]}}
THEIRS = Normalization([0.1, 0.2, 0.3], [0.4, 0.5, 0.6])


@pytest.fixture(autouse=True)
def snapshot(monkeypatch, tmp_path):
    """The folder of the one model in the cache. Like every test, these run with CNNLAB_OFFLINE."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    model, commit = tmp_path / "cache" / "models--someone--small", "a" * 40
    for folder in (model / "refs", model / "snapshots" / commit):
        folder.mkdir(parents=True)
    (model / "refs" / "main").write_text(commit)
    write_config(SMALL, normalize=True)
    write_small()
    Path("theirs.safetensors").rename(folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(TIMM))
    return folder


def imported(capsys, *more):
    outcome = run(capsys, *more, weights=SOURCE)
    assert outcome.status == 0, outcome.err
    return cnnlab.load("ours.safetensors", "numpy"), outcome.err


@pytest.mark.parametrize(
    ("config", "classes"),
    [
        (TIMM, None),
        (TIMM["pretrained_cfg"] | {"label_names": ["x", "y", "z"]}, ["x", "y", "z"]),
        (TIMM | {"id2label": {"2": "z", "0": "x", "1": "y"}}, ["x", "y", "z"]),
    ],
)
def test_the_hubs_config_gives_normalisation_and_classes(capsys, snapshot, config, classes):
    (snapshot / "config.json").write_text(json.dumps(config))
    model, _ = imported(capsys)
    assert (core_of(model).preprocessing.normalization, model.classes) == (THEIRS, classes)


def test_the_users_config_wins_with_a_note(capsys, snapshot):
    (snapshot / "config.json").write_text(json.dumps(TIMM | {"label_names": ["x", "y", "z"]}))
    write_config(SMALL, normalize=False, classes=["a", "b", "c"])
    model, notes = imported(capsys)
    assert (core_of(model).preprocessing.normalization, model.classes) == (None, ["a", "b", "c"])
    assert "overrides the hub's mean [0.1, 0.2, 0.3]" in notes


def test_class_names_go_with_the_head(snapshot):
    (snapshot / "config.json").write_text(json.dumps(TIMM | {"label_names": ["x", "y", "z"]}))
    write_config([*SMALL[:3], {"dense": 2}])
    network = load_config("net.yaml")[0].network
    found = pytorch.read(SOURCE, network, without=network.layers[-1])
    assert (found.normalization, found.classes) == (THEIRS, None)


def test_without_a_config_the_normalisation_must_be_stated(capsys, snapshot):
    (snapshot / "config.json").unlink()
    assert "data.normalize=false means none" in refusal(capsys, weights=SOURCE)


@pytest.mark.parametrize(
    "text",
    ["{", "[]", '{"mean": [0.5]}', '{"mean": [0, 0], "std": [1]}', '{"label_names": ["x", "y"]}'],
)
def test_a_bad_config_is_named(capsys, snapshot, text):
    (snapshot / "config.json").write_text(text)
    assert "config.json: cannot be used" in refusal(capsys, weights=SOURCE)


def test_wrong_names(capsys):
    assert "CNNLAB_OFFLINE forbids a download" in refusal(capsys, weights="hf:someone/other")
    assert "not of the form hf:OWNER/NAME" in refusal(capsys, weights="hf:a/b/c")


@pytest.mark.parametrize("variable", ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"])
def test_the_hubs_own_switch_is_named(capsys, monkeypatch, variable):
    monkeypatch.setenv(variable, "true")
    assert f"Unset CNNLAB_OFFLINE and {variable}." in refusal(capsys, weights="hf:someone/other")
    monkeypatch.delenv("CNNLAB_OFFLINE")
    assert f"{variable} forbids a download" in refusal(capsys, weights="hf:someone/other")


def test_an_import_takes_the_configs_fit_and_keeps_each_outputs_class(capsys, snapshot):
    (snapshot / "config.json").write_text(json.dumps(TIMM | {"label_names": ["x", "y", "z"]}))
    model, _ = imported(capsys, "--set", "data.fit=pad", "--set", "data.classes=[x, why, z]")
    assert core_of(model).preprocessing.images.fit == "pad"
    swapped = run(capsys, "--set", "data.classes=[y, x, z]", weights=SOURCE)
    assert swapped.status == 2 and "'y' as output 1, and not 0" in swapped.err


def test_an_import_replaces_only_an_earlier_import(capsys):
    imported(capsys)
    model, _ = imported(capsys)
    model.save("ours.safetensors")  # which may have been trained since
    for content in (Path("ours.safetensors").read_bytes(), b"someone else's weights"):
        Path("ours.safetensors").write_bytes(content)
        done = run(capsys, weights=SOURCE)
        assert done.status == 2 and "only an earlier import" in done.err
        assert Path("ours.safetensors").read_bytes() == content


def test_nothing_takes_the_place_of_a_runs_model(capsys, tmp_path):
    model = cnnlab.fit(write_tiny(tmp_path), {"train.epochs": 1}, "run", quiet=True).model
    before = {file: file.read_bytes() for file in Path("run").iterdir()}
    Path("hard.safetensors").hardlink_to("run/last.safetensors")
    outputs = ["run/last.safetensors", "run/best.safetensors", "hard.safetensors"]
    if sys.platform != "win32":  # where a symbolic link takes a privilege
        Path("soft.safetensors").symlink_to("run/last.safetensors")
        outputs.append("soft.safetensors")
    for output in outputs:
        words = "import", "--config", "net.yaml", "--weights", SOURCE, "--output", output
        done = command(capsys, *words)
        assert done.status == 2 and "hoose another" in done.err
    for name in "last", "best":
        with pytest.raises(cnnlab.Error, match=f"a run's own {name}"):
            model.save(f"run/{name}.safetensors")
    assert before == {file: file.read_bytes() for file in Path("run").iterdir()}


def fine_tuned(x, y):
    np.savez("tiny.npz", x_train=x[:, :4], y_train=y, x_test=x[:, :4], y_test=y)
    write_config(SMALL, name="npz", path="tiny.npz", normalize=True)
    return cnnlab.fit("net.yaml", {"model.weights": SOURCE, "train.epochs": 1}, quiet=True).model


def test_going_on_keeps_each_outputs_class(snapshot):
    (snapshot / "config.json").write_text(json.dumps(TIMM | {"label_names": ["1", "0", "2"]}))
    with pytest.raises(cnnlab.Error, match=r'another order.*\["1", "0", "2"\]'):
        fine_tuned(*tinted(12))


def test_floats_that_are_not_pixels_get_their_own_normalisation():
    x, y = tinted(12)
    x = x.astype(np.float32) * 10 - 1000
    inputs = fine_tuned(x, y).preprocess(x[:, :4])
    np.testing.assert_allclose([inputs.mean(), inputs.std()], [0, 1], atol=1e-3)


@pytest.mark.parametrize(("offline", "only_local"), [("1", True), ("0", False)])
def test_offline_asks_only_the_cache(capsys, monkeypatch, snapshot, offline, only_local):
    calls = []

    def download(repository, name, revision, local_files_only):
        calls.append((repository, local_files_only))
        return snapshot / name

    monkeypatch.setenv("CNNLAB_OFFLINE", offline)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    imported(capsys)
    assert calls == [("someone/small", only_local)] * 2


@pytest.mark.parametrize(
    ("failure", "status", "words"),
    [
        (errors.RepositoryNotFoundError, 2, "is not on the hub"),
        (errors.EntryNotFoundError, 2, "has no model.safetensors"),
        (errors.LocalEntryNotFoundError, 1, "cannot be reached"),
        (errors.LocalEntryNotFoundError, 1, "snapshot_download('someone/small', "),
        (ConnectionResetError, 1, "the download of model.safetensors failed"),
    ],
)
def test_a_download_that_fails(capsys, monkeypatch, failure, status, words):
    def download(*arguments, **options):
        raise failure.__new__(failure)  # some could only be made from an HTTP response

    monkeypatch.delenv("CNNLAB_OFFLINE")
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    outcome = run(capsys, weights=SOURCE)
    assert outcome.status == status
    assert words in outcome.err


def test_fine_tuning_without_a_connection_as_the_error_describes_it(capsys, monkeypatch, snapshot):
    files = {file.name: file.read_bytes() for file in snapshot.iterdir()}
    shutil.rmtree("cache")
    x, y = tinted(12)
    np.savez("tiny.npz", x_train=x[:, :4], y_train=y, x_test=x[:, :4], y_test=y)
    write_config(SMALL, name="npz", path="tiny.npz", normalize=True)
    train = ["train", "--config", "net.yaml", "--epochs", "1", "--backend", "numpy"]
    train += ["--output", "out", "--set", f"model.weights={SOURCE}", "--set", "model.new_head=true"]
    error = command(capsys, *train).err
    assert "CNNLAB_OFFLINE forbids a download" in error

    with hub_serving(files) as variables:
        subprocess.run([sys.executable, "-c", code_in(error)], env=variables, check=True)
    shutil.copytree("hub-cache", "carried")
    shutil.rmtree("hub-cache")
    assert "HF_HUB_CACHE to that folder, and CNNLAB_OFFLINE to 1" in error
    monkeypatch.setattr(constants, "HF_HUB_CACHE", "carried")  # read from the variable on import
    assert command(capsys, *train).status == 0
    assert core_of(cnnlab.load("out", "numpy")).preprocessing.normalization == THEIRS


def test_the_missing_extra_is_named(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert 'pip install ".[hub]"' in refusal(capsys, weights=SOURCE)


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ([], ("squash", 0.8)),
        (["--set", "data.fit=border"], ("border", 0.8)),
        (["--set", "data.fit=crop"], ("crop", 0.8)),
        (["--set", "data.fit=pad"], ("pad", 1)),
    ],
)
def test_an_import_with_a_config_keeps_the_crop(capsys, snapshot, more, expected):
    how = TIMM["pretrained_cfg"] | {"crop_mode": "squash", "crop_pct": 0.8, "interpolation": "box"}
    (snapshot / "config.json").write_text(json.dumps({"pretrained_cfg": how}))
    images = core_of(imported(capsys, *more)[0]).preprocessing.images
    assert images == Fitting(expected[0], None, "box", expected[1], [26, 51, 76])


FETCH = """
import sys
from cnnlab import Error
from cnnlab.formats import hub
for source in sys.argv[1:]:
    try:
        print(*(file.read_text() for file in hub.fetch(source)))
    except Error as error:
        print(error)
"""


def test_revisions_are_never_mixed(monkeypatch):
    old, new = "1" * 40, "2" * 40
    commits = {
        commit: {hub.WEIGHTS: b"weights " + age, hub.CONFIG: b"config " + age}
        for commit, age in ((old, b"old"), (new, b"new"))
    }
    names = {"main": [new], "v1.0": [old], "refs/pr/1": [old], "moving": [old, old, new]}

    def find(revision):
        """`moving` gets a new commit as soon as one file has been asked about and sent."""
        queue = names.get(revision, [revision])
        commit = queue.pop(0) if len(queue) > 1 else queue[0]
        return commit, commits.get(commit)

    revisions = ["@moving", "", "@v1.0", f"@{new}", f"@{old}", "@refs/pr/1"]
    sources = [SOURCE + revision for revision in revisions]
    ages = ["old", "new", "old", "new", "old", "old"]
    expected = [f"weights {age} config {age}" for age in ages]
    with hub_serving(None, find) as variables:
        variables |= {"CNNLAB_OFFLINE": "0"}
        words = [sys.executable, "-c", FETCH, *sources, f"{SOURCE}@v9"]
        done = subprocess.run(words, env=variables, capture_output=True, text=True, check=True)
    *fetched, refused = done.stdout.splitlines()
    assert fetched == expected
    assert "someone/small has no commit, tag or branch of that name" in refused

    monkeypatch.setattr(constants, "HF_HUB_CACHE", "hub-home/hub")  # and now offline
    assert [" ".join(file.read_text() for file in hub.fetch(one)) for one in sources] == expected
    with pytest.raises(cnnlab.Error, match=r"(?s)not in the hub's cache.*revision='v2'"):
        hub.fetch(f"{SOURCE}@v2")


@pytest.mark.parametrize("revision", ["", "../main", "a@b", "/main", "a b"])
def test_what_is_no_revision(capsys, revision):
    assert "must come a commit, a tag" in refusal(capsys, weights=f"{SOURCE}@{revision}")
