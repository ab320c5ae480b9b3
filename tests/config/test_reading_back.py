"""The config that a run writes means what the run meant."""

import os
import sys
from pathlib import Path

import pytest
import yaml
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image

import cnnlab
from cnnlab.config import HEADER, load_config
from cnnlab.config.reader import read_content
from tests.running import command, write_tiny

AWKWARD = st.text("a '\"#\\:~\t\r\n\0\x1b\x7f\x85\xa0\u2028\u2029\ufeff猫😀", min_size=1)


@given(AWKWARD | st.text(min_size=1))
@example("a\x85b")
@example("null")
def test_any_name_of_a_class_survives(name):
    config, _ = load_config("shapes", {"data.classes": [name, f"other {name}"]})
    text = config.as_yaml()
    for data in (read_content(text.encode(), "c")[0], yaml.safe_load(text)):
        assert data["data"]["classes"] == [name, f"other {name}"]


@pytest.mark.parametrize("name", ["a\x85b", "\x85", "a\x85\x85b\nc"])
def test_a_run_that_an_earlier_release_wrote_with_u0085_resumes(tmp_path, capsys, name):
    options = {"data.classes": [name, "b", "c"], "train.epochs": 1}
    cnnlab.fit(write_tiny(tmp_path), options, "out")
    plain = load_config("tiny.yaml", options)[0].plain()
    text = yaml.safe_dump(plain, sort_keys=False, default_flow_style=None, allow_unicode=True)
    assert "\x85" in text
    Path("out/config.yaml").write_bytes(HEADER + text.encode())
    assert command(capsys, "train", "--resume", "out", "--epochs", 2).status == 0


@pytest.mark.skipif(sys.platform != "linux", reason="only there can a name have any bytes")
def test_bytes_that_are_not_utf8_in_the_datas_path_and_the_runs_name(capsys):
    odd = os.fsdecode(b"caf\xe9")
    for shade, name in enumerate(["milk", "tea"]):
        for split in ("train", "test"):
            Path(odd, "images", split, name).mkdir(parents=True)
            image = Image.new("L", (2, 2), 100 * shade + len(split))
            image.save(Path(odd, "images", split, name, "1.png"))
    config = Path(odd, f"{odd}.yaml")
    config.write_text(
        "data: {name: folder, path: images}\nmodel: {input: [2, 2, 1], layers: [flatten, dense: 2]}"
    )
    run = cnnlab.fit(config, {"train.epochs": 1}, quiet=True)
    assert cnnlab.load(run.folder, "numpy").classes == ["milk", "tea"]
    assert (
        len(
            cnnlab.fit(
                run.folder / "config.yaml", {"train.epochs": 2}, run.folder, resume=True, quiet=True
            ).history
        )
        == 2
    )
    for verb in ("evaluate", "report"):
        assert command(capsys, verb, run.folder).status == 0
