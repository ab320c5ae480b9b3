"""predict among bad files, odd names and diverged weights."""

import csv
import io
import json
import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import cnnlab
from tests.running import command

posix_only = pytest.mark.skipif(os.name != "posix", reason="Windows has no such names or files")


@pytest.fixture
def model():
    model = cnnlab.Model(["flatten", {"dense": 2}], (2, 2, 1), backend="numpy")
    model.save("m.safetensors")
    Path("photos/0").mkdir(parents=True)
    for name in "az":
        Image.new("L", (2, 2), 200).save(f"photos/0/{name}.png")
    return model


def files_in(out, form):
    if form == "--json":
        return [row["file"] for row in json.loads(out)]
    if form == "--csv":
        return [row["file"] for row in csv.DictReader(io.StringIO(out))]
    return [line.split()[0] for line in out.splitlines()[1:]]


@posix_only
@pytest.mark.parametrize("form", ["--json", "--csv", "--top=1"])
def test_it_goes_on_past_bad_files_and_names_them(model, capsys, form):
    Path("photos/0/empty.png").touch()
    os.mkfifo("photos/0/pipe.jpg")
    done = command(capsys, "predict", "m.safetensors", "missing.png", "photos", form)
    assert (done.status, files_in(done.out, form)) == (2, ["photos/0/a.png", "photos/0/z.png"])
    for name in ("missing.png: there is no", "empty.png: it is empty", "pipe.jpg: it is a pipe"):
        assert name in done.err
    done = command(capsys, "predict", "m.safetensors", "photos/0/empty.png", form)
    assert (done.status, files_in(done.out, form)) == (2, [])


@posix_only
def test_names_stay_text(model, capsys):
    names = ["a\r=2+2.png", "b;=2+2.png", " =2+2.png", "\x1b[2J.png"]
    for name in names:
        Image.new("L", (2, 2)).save(name)
    Path("\x1b]0;bad.png").touch()
    out = command(capsys, "predict", "m.safetensors", *names, "--csv").out
    rows = list(csv.reader(io.StringIO(out, newline="")))
    assert [row[0] for row in rows[1:]] == [*names[:2], "' =2+2.png", names[3]]
    assert '"b;=2+2.png"' in out
    done = command(capsys, "predict", "m.safetensors", ".")
    assert "\\x1b[2J.png" in done.out and "\\x1b]0;bad.png" in done.err
    assert not {"\x1b", "\r"} & set(done.out + done.err)


def test_after_divergence(model, capsys):
    model.load_state_dict({name: t * 0 + 3e38 for name, t in model.state_dict().items()})
    model.save("m.safetensors")
    x = np.ones((1, 2, 2, 1))
    model.predict(x), model.evaluate(x, [0])
    assert capsys.readouterr().err.count("warning: the model gives NaN") == 2
    folder = ["--set", "data={name: folder, path: photos}"]
    for verb, rest in (("predict", ["photos"]), ("evaluate", folder)):
        done = command(capsys, verb, "m.safetensors", *rest)
        assert (done.status, done.out, "gives NaN" in done.err) == (1, "", True)
