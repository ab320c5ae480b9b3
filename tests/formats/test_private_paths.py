"""Only a run's config and its checkpoint say where the data lies."""

import pickle
import re
import shutil
from pathlib import Path

import pytest
from PIL import Image

import cnnlab
from cnnlab.formats import model_file
from cnnlab.support.text import without_folders
from tests.formats.test_model_file import parts_of, sealed
from tests.running import command, tinted

SECRET = "zelda"
HOME = Path(f"dr {SECRET} x")  # a space hides where a path ends in a sentence
LAYERS = ["flatten", {"dense": 3}]


@pytest.fixture
def config():
    (HOME / "scans").mkdir(parents=True)
    rows = ["file,label"]
    for number, (image, label) in enumerate(zip(*tinted(12), strict=True)):
        Image.fromarray(image).save(HOME / "scans" / f"{number}.png")
        rows.append(f"{number}.png,{'abc'[label]}")
    (HOME / "t.csv").write_text("\n".join(rows))
    cnnlab.Model(LAYERS, (6, 6, 3)).save(HOME / "base.safetensors")
    paths = {"path": str(HOME / "t.csv"), "images": str(HOME / "scans")}
    return {
        "backend": "numpy",
        "data": {"name": "table", "validation": 0.25, **paths},
        "model": {"input": [6, 6, 3], "layers": LAYERS, "weights": str(HOME / "base.safetensors")},
        "train": {"epochs": 1},
    }


def leaks(folder):
    files = filter(Path.is_file, Path(folder).rglob("*"))
    return {file.name for file in files if SECRET.encode() in file.read_bytes()}


def test_a_run_keeps_them_in_two_files(config, capsys, reports):
    cnnlab.fit(config, output="run", quiet=True)
    model = cnnlab.load("run/last.safetensors")
    model.save("run/shared.safetensors")
    export = "export", "run/best.safetensors", "--output", "run/m.onnx"
    assert command(capsys, *export, "--int8", "--accept-loss").status == 0
    Path("run/pickled").write_bytes(pickle.dumps(model))
    assert leaks("run") == {"config.yaml", "last.safetensors"}
    assert "…/t.csv" in Path("run/report.html").read_text("utf-8")

    whole = Path("run/report.html").read_bytes()
    shutil.rmtree(HOME)  # the page now quotes an error, and shows less
    for _ in range(2):
        assert SECRET in command(capsys, "report", "run").err
        assert Path("run/report-earlier.html").read_bytes() == whole
    assert leaks("run") == {"config.yaml", "last.safetensors"}


def test_a_note_on_the_page_names_no_folder(config, reports):
    next((HOME / "scans").rglob("*.png")).write_bytes(b"")
    config["data"]["skip_unreadable"] = True
    cnnlab.fit(config, output="run", quiet=True)
    assert re.search(r"Note: skipped.*\n.*\d\.png", Path("run/report.html").read_text("utf-8"))
    assert "report.html" not in leaks("run")


@pytest.mark.parametrize("lost", ["config.yaml", "last.safetensors"])
def test_either_file_finds_the_data(config, capsys, lost):
    cnnlab.fit(config, output="run", quiet=True)
    Path("run", lost).unlink()
    for model in ("run", "run/best.safetensors"):
        assert "on 9 samples" in command(capsys, "evaluate", model, "--split", "train").out


def test_a_lone_model_asks_for_its_data(config, capsys):
    cnnlab.fit(config, output="run", quiet=True)
    shutil.copy("run/best.safetensors", ".")
    done = command(capsys, "evaluate", "best.safetensors")
    assert done.status == 2 and "Add --set data.path=PATH" in done.err
    shutil.copy(HOME / "t.csv", HOME / "scans")
    named = f"data.path={HOME / 'scans/t.csv'}"
    assert "on 12 samples" in command(capsys, "evaluate", "best.safetensors", "--set", named).out


def test_an_older_model_uses_its_path_but_does_not_pass_it_on(config, capsys):
    cnnlab.fit(config, output="run", quiet=True)
    metadata, _ = parts_of(Path("run/last.safetensors"))
    tensors = model_file.read(Path("run/best.safetensors")).tensors
    older = {"cnnlab_format": "3", "description": metadata["description"]}
    Path("older.safetensors").write_bytes(sealed(older, tensors))
    assert command(capsys, "evaluate", "older.safetensors", "--split", "train").status == 0
    cnnlab.load("older.safetensors").save("again.safetensors")
    assert SECRET.encode() not in Path("again.safetensors").read_bytes()


def test_a_sweep_over_paths(config, capsys):
    tables = [(HOME / name / "t.csv").resolve() for name in "ab"]
    for table in tables:
        table.parent.mkdir()
        shutil.copy(HOME / "t.csv", table)
    cnnlab.fit(config, output="run", quiet=True)
    vary = "data.path={},{}".format(*tables)
    done = command(capsys, "sweep", "--config", "run/config.yaml", "--vary", vary, "--output", "s")
    page = Path("s/comparison.html").read_text("utf-8")
    assert done.status == 0 and SECRET not in page
    assert "…/t.csv (1)" in page and "…/t.csv (2)" in page


def test_other_slashes_stay():
    text = "train/ and/or a/b/c lack '/mnt/ann/1.png' (C:\\Users\\ann\\2.png), says https://a.b/c/d"
    expected = "train/ and/or a/b/c lack '…/1.png' (…/2.png), says https://a.b/c/d"
    assert without_folders(text) == expected
