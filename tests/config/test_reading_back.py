"""The config that a run writes means what the run meant."""

from pathlib import Path

import pytest
import yaml
from hypothesis import example, given
from hypothesis import strategies as st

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
