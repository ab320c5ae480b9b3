"""Writing files, and the commands that messages print."""

import os
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from cnnlab import Error
from cnnlab.support.errors import as_command
from cnnlab.support.files import write_atomically

posix = pytest.mark.skipif(os.name != "posix", reason="it needs POSIX modes or a POSIX shell")


def test_two_writers_to_one_path_each_put_their_own_content_there(monkeypatch):
    replace, seen = Path.replace, []

    def let_another_write_first(partial, path):
        monkeypatch.setattr(Path, "replace", replace)
        write_atomically(path, b"theirs")
        seen.append(path.read_bytes())
        replace(partial, path)

    monkeypatch.setattr(Path, "replace", let_another_write_first)
    write_atomically(Path("model"), b"ours")
    assert (seen, Path("model").read_bytes()) == ([b"theirs"], b"ours")
    assert list(Path().iterdir()) == [Path("model")]


@posix
@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o002, 0o664), (0o077, 0o600)])
def test_a_file_gets_the_umasks_mode(umask, mode):
    before = os.umask(umask)
    try:
        write_atomically(Path("f"), b"")
    finally:
        os.umask(before)
    assert stat.S_IMODE(Path("f").stat().st_mode) == mode


@posix
@pytest.mark.parametrize("name", ["x" * 255, "猫" * 85])
def test_the_longest_name_can_be_written(name):
    write_atomically(Path(name), b"new")
    assert Path(name).read_bytes() == b"new"


def test_a_folder_that_refuses_new_files_is_tried_once(monkeypatch):
    tries = []

    def refuse(path, mode):
        tries.append(path)
        raise PermissionError(13, "Access is denied")

    with monkeypatch.context() as patch, pytest.raises(Error, match="written: Access is denied"):
        patch.setattr(Path, "open", refuse)
        write_atomically(Path("f"), b"")
    assert len(tries) == 1


@posix
@pytest.mark.parametrize("word", ["my run", "it's", "$HOME", "кот"])
def test_sh_gets_each_word_of_a_pasted_command_back(word):
    pasted = as_command("printf", "%s", word).encode()
    assert subprocess.check_output(pasted, shell=True) == os.fsencode(word)


def test_a_folder_is_not_taken_for_a_flag():
    assert as_command("--resume", Path("-a")) == "--resume ./-a"


@pytest.mark.parametrize(
    ("word", "quoted"),
    [
        (r"runs\shapes", r"runs\shapes"),
        (r"C:\My runs\it's", r'''"C:\My runs\it's"'''),
        ("D:\\my data\\", r'"D:\my data\\"'),
    ],
)
def test_quoting_for_cmd_exe(monkeypatch, word, quoted):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        written = as_command("--resume", word)
    assert written == f"--resume {quoted}"
