"""The README's two commands, in a copy of the scripts. Windows and pip are emulated."""

import configparser
import importlib
import json
import os
import runpy
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent.parent
posix_only = pytest.mark.skipif(os.name != "posix", reason="it needs a POSIX shell")


@pytest.fixture
def clone(tmp_path):
    folder = tmp_path / "my café"
    shutil.copytree(ROOT / "scripts", folder / "scripts", ignore=shutil.ignore_patterns("bench*"))
    shutil.copy(ROOT / "setup.cfg", folder)
    return folder


@pytest.fixture
def commands(monkeypatch):
    """What the scripts would have run. Of that, only the making of a folder is done."""
    seen = []

    def call(command, **options):
        seen.append([str(word) for word in command])
        if command[1:3] == ("-m", "venv"):
            Path(command[-1]).mkdir(exist_ok=True)
        return 0 if {"venv", "pip"} & set(command) else 7

    monkeypatch.setattr(subprocess, "call", call)
    monkeypatch.setattr(os, "execv", lambda *_: pytest.fail("Windows has no true exec"))
    return seen


@pytest.fixture
def environment(clone, monkeypatch):
    """The clone's environment.py as it is on Windows, with no program on the PATH."""
    monkeypatch.syspath_prepend(clone / "scripts")
    monkeypatch.setenv("PATH", str(clone / "nothing"))
    with monkeypatch.context() as patches:
        patches.setattr(sys, "platform", "win32")
        module = importlib.import_module("environment")
    on_ctrl_c = signal.getsignal(signal.SIGINT)
    yield module
    signal.signal(signal.SIGINT, on_ctrl_c)
    del sys.modules["environment"]


@pytest.fixture
def start(clone, environment, monkeypatch):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        with pytest.raises(SystemExit) as stopped:
            runpy.run_path(str(clone / "scripts" / name), run_name="__main__")
        return stopped.value.code

    return run


def program(file, text):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text, encoding="utf-8")
    file.chmod(0o755)


@pytest.mark.parametrize(
    ("script", "folder", "extras", "module"),
    [("quickstart.py", ".venv", "", "cnnlab.train"), ("test.py", ".venv-test", "[test]", "pytest")],
)
def test_on_windows_it_installs_once_and_runs(
    clone, start, commands, script, folder, extras, module
):
    python = str(clone / folder / "Scripts/python.exe")
    assert [start(script, "an argument"), start(script, "an argument")] == [7, 7]
    venv, pip, first, second = commands
    assert venv == [sys.executable, "-m", "venv", str(clone / folder)]
    assert (pip[:4], pip[-1]) == ([python, "-m", "pip", "install"], f"{clone}{extras}")
    assert (first[:3], first[-1], second) == ([python, "-m", module], "an argument", first)


def test_on_windows_ctrl_c_waits_for_the_run_to_be_saved(environment, monkeypatch):
    def interrupted_run(command):
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            pytest.fail("it did not wait")
        return 130

    monkeypatch.setattr(subprocess, "call", interrupted_run)
    with pytest.raises(SystemExit, match="130"):
        environment.hand_over(Path("python.exe"))


@pytest.mark.parametrize(
    ("given", "default"),
    [("", True), ("--resume", True), ("--resume --quiet", True)]
    + [(words, False) for words in ("--resume run", "--quiet --resume=run")],
)
def test_a_named_run_keeps_its_own_config(start, commands, given, default):
    start("quickstart.py", *given.split())
    assert commands[-1][3:] == ["--config", "shapes"] * default + given.split()


def test_it_installs_again_after_a_change_and_afresh_for_another_cuda(clone, environment, commands):
    environment.prepare(".venv", "test", "cuda12")
    (clone / "setup.cfg").write_text("changed")
    environment.prepare(".venv", "test", "cuda12")
    environment.prepare(".venv", "test", "cuda13")
    assert ["--clear" in words for words in commands if "venv" in words] == [False, False, True]


@pytest.mark.parametrize(
    "name", ["kernels/cpu/a.cpp", "kernels/cpu/a.h", "cnnlab/backends/cpu/build.py", "setup.py"]
)
def test_it_builds_again_after_a_change_to_the_kernels(clone, environment, commands, name):
    (clone / name).parent.mkdir(parents=True, exist_ok=True)
    installs = []
    for text in ["first", "first", "second"]:
        (clone / name).write_text(text)
        environment.prepare(".venv")
        installs.append(sum("pip" in words for words in commands))
    assert installs == [1, 1, 2]


def test_a_failed_installation_ends_the_script_and_is_tried_again(clone, start, monkeypatch):
    (clone / ".venv").mkdir()
    monkeypatch.setattr(subprocess, "call", lambda command, **_: 3 if "pip" in command else 0)
    assert [start("quickstart.py"), start("quickstart.py")] == [3, 3]


def test_an_old_python_is_told_so(start, commands, monkeypatch, capsys):
    monkeypatch.setattr(sys, "version_info", (3, 9, 6))
    assert (start("quickstart.py"), commands) == (2, [])
    assert "needs Python 3.11" in capsys.readouterr().err


@posix_only
@pytest.mark.parametrize(
    ("script", "folder", "extras"), [("quickstart", ".venv", ""), ("test", ".venv-test", "test")]
)
def test_the_shell_script_becomes_the_run(clone, environment, monkeypatch, script, folder, extras):
    """In the same process, so that a signal reaches the run, which then saves itself."""
    tell = "import json, os, sys; print(json.dumps([os.getpid(), sys.argv[-1]])); sys.exit(7)"
    program(clone / folder / "bin/python", f"#!/bin/sh\nexec '{sys.executable}' -c '{tell}' \"$@\"")
    program(clone / "nothing/nvidia-smi", "#!/bin/sh\nexit 9")
    monkeypatch.setattr(environment, "install", lambda *_, **__: None)
    environment.prepare(folder, extras)
    monkeypatch.setenv("PATH", f"{clone / 'nothing'}:{os.defpath}")
    monkeypatch.setenv("PYTHON", sys.executable)
    with subprocess.Popen([clone / "scripts" / script, "a b"], stdout=subprocess.PIPE) as process:
        assert json.loads(process.communicate()[0]) == [process.pid, "a b"]
    assert process.returncode == 7


@pytest.mark.skipif(not shutil.which("bash") or os.name != "posix", reason="it needs bash")
@pytest.mark.parametrize(
    ("nvidia_smi", "extra"),
    [
        ("echo '580.65.06, 9.0'; echo '580.65.06, 9.0'", "cuda13"),
        ("echo '590.1, 12.0'", "cuda13"),
        ("echo '550.54.15, 7.5'", "cuda12"),
        ("echo '580.65.06, 6.1'", "cuda12"),
        ("echo '580.65.06, [N/A]'", "cuda12"),
        ("echo 'NVIDIA-SMI has failed'; exit 9", ""),
    ],
)
def test_the_scripts_pick_the_extra_for_the_driver(tmp_path, monkeypatch, nvidia_smi, extra):
    program(tmp_path / "bin/nvidia-smi", f"#!/bin/sh\n{nvidia_smi}")
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    monkeypatch.setenv("PYTHON", sys.executable)
    words = ["bash", "-c", 'set -eu; source "$0"; cuda_extra', ROOT / "scripts/environment.sh"]
    assert subprocess.check_output(words, text=True).strip() == extra


def test_the_check_of_the_lowest_versions_pins_all_that_users_install(start, commands, monkeypatch):
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg", encoding="utf-8")
    monkeypatch.setattr(sys, "version", setup["options"]["python_requires"].lstrip(">=") + ".0")
    assert (start("check_versions.py", "newest"), commands) == (2, [])
    assert start("check_versions.py", "lowest", "--quick") == 7
    venv, pip, tests = commands
    assert ("--clear" in venv, tests[-1]) == (True, "--quick")

    declared = setup["options"]["install_requires"].split()
    for extra, packages in setup["options.extras_require"].items():
        declared += [] if extra.startswith(("cuda", "nccl", "test", "lint")) else packages.split()
    assert {line.split(",")[0].replace(">=", "==") for line in declared} <= set(pip)


@pytest.mark.skipif(not shutil.which("git"), reason="it needs git")
def test_a_clone_with_the_line_ends_of_windows_has_the_same_bytes(clone, tmp_path):
    def git(*words):
        settings = ["core.autocrlf=true", "user.name=a", "user.email=a@b", "commit.gpgsign=false"]
        flags = [word for setting in settings for word in ("-c", setting)]
        subprocess.run(["git", *flags, *words], cwd=clone, check=True, capture_output=True)

    shutil.copytree(ROOT / "tests/formats", clone / "stored")
    shutil.copy(ROOT / ".gitattributes", clone)
    files = [file.relative_to(clone) for file in clone.rglob("*") if file.is_file()]
    git("init")
    git("add", "--force", ".")
    git("commit", "--message", "all")
    git("clone", ".", tmp_path / "theirs")
    for file in files:
        assert (tmp_path / "theirs" / file).read_bytes() == (clone / file).read_bytes(), file
