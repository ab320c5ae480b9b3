"""When the operating system says no, the user gets one clear error."""

import errno
import io
import mmap
import os
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

import cnnlab
from cnnlab import layers as L
from cnnlab.cli.main import main
from tests.running import command, write_tiny


def refusing(code, *name):
    def refuse(*arguments, **keywords):
        raise OSError(code, os.strerror(code), *name)

    return refuse


@pytest.mark.parametrize(("code", "status"), [(errno.EACCES, 2), (errno.EIO, 1)])
def test_a_folder_that_cannot_be_read(monkeypatch, capsys, code, status):
    with monkeypatch.context() as patch:
        patch.setattr(Path, "is_file", refusing(code, "theirs"))
        refused = command(capsys, "report", "theirs")
    assert refused == (status, "", f"error: theirs: cannot be used: {os.strerror(code)}.\n")


def test_fit_raises_an_error_of_cnnlabs(tmp_path, monkeypatch):
    config = write_tiny(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(cnnlab.Error, match=r"^theirs: cannot be"):
        patch.setattr(Path, "is_dir", refusing(errno.EACCES, "theirs"))
        cnnlab.fit(config, output="theirs", resume=True)


def test_a_cache_that_cannot_be_mapped(monkeypatch, capsys):
    for shade, name in enumerate("ab"):
        Path("images", name).mkdir(parents=True)
        Image.new("RGB", (6, 6), (shade, 0, 0)).save(f"images/{name}/1.png")
    text = (
        "data: {name: folder, path: images}\nmodel: {input: [6, 6, 3], layers: [flatten, dense: 2]}"
    )
    Path("c.yaml").write_text(text)
    monkeypatch.setattr(mmap, "mmap", refusing(errno.ENODEV))
    status, _, err = command(capsys, "train", "--config", "c.yaml")
    assert (status, err.count("error: ")) == (1, 1) and os.strerror(errno.ENODEV) in err


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="it needs Linux's /dev/full")
@pytest.mark.parametrize("words", [["--version"], ["configs"], ["schema"]])
def test_a_full_standard_output(monkeypatch, words):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    with Path("/dev/full").open("w") as full:
        words = [sys.executable, "-m", "cnnlab", *words]
        done = subprocess.run(words, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert done.stderr.startswith("error: ") and os.strerror(errno.ENOSPC) in done.stderr


@pytest.mark.parametrize("failing", [1, 3], ids=["the config", "the first checkpoint"])
def test_a_disk_that_is_full_at_the_start_does_not_block_the_retry(
    tmp_path, monkeypatch, capsys, failing
):
    words, syncs = ["train", "--config", write_tiny(tmp_path), "--output", "out", "--quiet"], []

    def fsync(descriptor):
        syncs.append(descriptor)
        if len(syncs) >= failing:
            refusing(errno.ENOSPC)()

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        status, _, err = command(capsys, *words)
    assert (status, err.count("\n")) == (1, 1) and os.strerror(errno.ENOSPC) in err
    assert command(capsys, *words).status == 0


def test_an_empty_config_that_was_left_behind_does_not_block_it_either(tmp_path):
    Path("out").mkdir()
    Path("out/config.yaml").touch()
    assert cnnlab.fit(write_tiny(tmp_path), output="out").result["epochs"] == 3


@pytest.mark.parametrize(
    ("terminal", "name"), [(False, "кот".encode()), (True, rb"\u043a\u043e\u0442")]
)
def test_output_is_utf8_unless_a_terminal_shows_it(monkeypatch, terminal, name):
    class Output(io.BytesIO):
        def isatty(self):
            return terminal

    cnnlab.Model([L.Flatten(), L.Dense(2)], (4, 4, 3), backend="numpy").save("m.safetensors")
    Image.new("RGB", (4, 4)).save("кот.jpg")
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", stream := io.TextIOWrapper(Output(), "cp1252"))
        assert main(["predict", "m.safetensors", "кот.jpg", "--csv", "--backend", "numpy"]) == 0
    assert stream.buffer.getvalue().splitlines()[1].startswith(name + b".jpg,")
