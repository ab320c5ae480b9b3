"""scripts/gpu-check, with small programs for its stages."""

import os
import re
import subprocess
import sys
import time
import zipfile
from pathlib import Path
from unittest.mock import Mock

import pytest

from cnnlab.backends.cuda import CudaBackend
from cnnlab.cli.arguments import overrides, parser
from cnnlab.config import load_config
from scripts.benchmarks import check, gpu, parts, wheels
from scripts.benchmarks.stages import ROOT, Outcome, Stage, run, run_all
from tests.simulation.stand_in import child


def python(code):
    return [sys.executable, "-S", "-c", code]


@pytest.fixture
def with_a_card(monkeypatch):
    monkeypatch.setattr(check, "PROBE", "print('CuPy 1'); print('Test Card, in bf16')")


@pytest.mark.parametrize(
    ("name", "verb"), [("memcheck", "train"), ("variants", "doctor"), ("racecheck", "train")]
)
def test_the_sanitizer_sees_no_pool_and_no_graph(monkeypatch, tmp_path, name, verb):
    command = parts._command(name, tmp_path)
    program, first_argument = command[command.index("-c") + 1 :][:2]
    assert (command[0], first_argument) == ("compute-sanitizer", verb)
    cupy, step = Mock(), Mock()

    def main():
        cupy.cuda.set_allocator.assert_called_once_with(None)
        CudaBackend.replayer(None)("key", step)  # with no device, only an eager step can run
        return 7

    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setattr("cnnlab.cli.main.main", main)
    monkeypatch.setattr(CudaBackend, "replayer", CudaBackend.replayer)  # to be put back
    with pytest.raises(SystemExit, match="7"):
        exec(program, {})
    step.assert_called_once()


def test_every_stage_runs_and_is_reported(with_a_card, monkeypatch, capsys):
    commands = {
        "doctor": python("print('first'); raise SystemExit('it broke')"),
        "shapes": python("import os; print('flag', os.environ['CNNLAB_TEST_GPU'])"),
        "kernels": python("import os; os.kill(os.getpid(), 15)"),
        "memcheck": ["./no-such-program"],
    }
    monkeypatch.setattr(parts, "_command", lambda name, *_: commands.get(name, python("")))
    assert check.main(["doctor", "kernels", "sanitizer", "train", "--output", "out"]) == 1
    summary = Path("out/summary.txt").read_text()
    assert capsys.readouterr().out.endswith(f"paste this:\n\n```text\n{summary}```\n")
    assert summary.startswith("cnnlab at ") and summary.splitlines()[1] == "CuPy 1"
    assert [
        (line[:14].strip(), line[14:24].strip(), line[32:]) for line in summary.split("\n")[3:12]
    ] == [
        ("GPU", "ok", "Test Card, in bf16"),
        ("doctor", "FAILED", "it broke"),
        ("kernels", "FAILED", "killed: Terminated"),
        ("memcheck", "FAILED", "cannot start ./no-such-program: No such file or directory"),
        ("variants", "ok", ""),
        ("racecheck", "ok", ""),
        ("shapes", "ok", "flag 1"),
        ("cnn4", "left out", "CNNLAB_DATA does not name a folder that holds CIFAR-10"),
        ("vgg16", "left out", "CNNLAB_DATA does not name a folder that holds CIFAR-10"),
    ]
    assert "doctor:\nfirst\nit broke" in summary
    assert "== doctor ========\nfirst\nit broke" in Path("out/details.txt").read_text()
    assert check.main(["train", "--output", "out"]) == 0


def test_a_stage_that_hangs_is_ended_with_its_children():
    beating = "(while :; do echo beat; sleep 0.02; done) & wait"
    outcome = run(Stage("hang", 0.3, ["bash", "-c", beating]), Path("log"), os.environ)
    assert outcome.verdict == "TIMED OUT" and outcome.failed
    size = Path("log").stat().st_size
    time.sleep(0.2)
    assert Path("log").stat().st_size == size


def test_time_left_over_goes_to_later_stages():
    stages = [Stage("quick", 60, ["true"]), Stage("slow", 0.01, ["sleep", "0.1"])]
    assert [outcome.verdict for outcome in run_all(stages, Path("log"), os.environ)] == ["ok"] * 2


def test_the_usual_stages_fit_nine_minutes():
    seconds = sum(seconds for part in check.USUAL.values() for seconds in part.values())
    assert seconds + check.PROBE_SECONDS < 540


@pytest.mark.parametrize(
    ("card", "cores", "patience"),
    [("H100, in bf16", 16, 1), ("H100, in bf16", 4, 6), ("Tesla T4, in fp16", 16, 6)],
)
def test_a_modest_machine_gets_more_time(monkeypatch, card, cores, patience):
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(cores))
    assert check.patience_for(card) == patience


def test_on_a_t4_both_sides_are_in_fp16(torch, real_cifar10):
    environment = child.environment("t4") | {"PYTHON": sys.executable}
    environment["CNNLAB_DATA"] = str(real_cifar10)
    races = ["steps", "accuracy", "convolutions"]
    command = [ROOT / "scripts/gpu-check", *races, "kernels", "--output", "out"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    block = done.stdout.split("```")[1]
    assert [" ".join(line.split()) for line in block.splitlines()[-5:]] == [
        "GPU ok Stand-in for a T4 (sm_75), in fp16",
        *(f"{part} ok cuda in fp16; PyTorch in float16 on the CPU" for part in races),
        "kernels ok cuda in fp16",
    ]
    assert not re.search(r"\d ?(µs|s\b|×)", block + Path("out/details.txt").read_text())


@pytest.mark.parametrize(
    "last", ["done; trained for 1.5 s; saved in runs/x", "== done in 82.10s (0:01:22) =="]
)
def test_a_row_without_its_time(last):
    assert Outcome("stage", "ok", 9, [last]).row(timed=False).split() == ["stage", "ok", "done"]


def test_without_a_card_it_says_why_and_stops():
    environment = os.environ | {"PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": ""}
    command = [ROOT / "scripts/gpu-check", "--output", "out"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.startswith("error: no GPU because ")


@pytest.mark.parametrize("arguments", [["stepz"], ["--patience", "0"], ["--patience", "nan"]])
def test_bad_arguments(arguments):
    with pytest.raises(SystemExit, match="2"):
        check.main(arguments)


def test_the_commands_are_understood(tmp_path):
    (tmp_path / "data/cifar-10-batches-bin").mkdir(parents=True)
    stages = {stage.name: stage for stage in parts.stages_of(list(check.PARTS), tmp_path)}
    assert [stages[part].command[-1] for part in gpu.PARTS] == list(gpu.PARTS)
    for name in ("shapes", "cnn4", "vgg16", "memcheck", "racecheck"):
        command = stages[name].command
        verb = command.index("train" if name in check.PARTS["sanitizer"] else "cnnlab.train")
        arguments = parser().parse_args(["train", *command[verb + 1 :]])
        assert load_config(arguments.config, overrides(arguments))[0].backend == "cuda"
        assert not stages[name].left_out


def test_the_race_to_accuracy_needs_cifar(tmp_path):
    [stage] = parts.stages_of(["accuracy"], tmp_path)
    assert "CIFAR-10" in stage.left_out
    (tmp_path / "data/cifar-10-batches-bin").mkdir(parents=True)
    [stage] = parts.stages_of(["accuracy"], tmp_path)
    assert "CIFAR-10" not in stage.left_out


def test_which_tests_run(with_a_card, monkeypatch, tmp_path, capsys):
    files = {
        "backends/test_ops.py": "",
        "test_model.py": "from tests.devices import BACKENDS",
        "backends/test_more.py": "import absent.part",
        "test_other.py": "raise ImportError",
        "devices.py": "BACKENDS = []",
    }
    test = """
import pytest
@pytest.mark.parametrize("where", ["numpy", "gpu", "gpu-bf16", "bf16-gpu", "emulator"])
def test_on_gpu_or_not(where):
    assert "gpu" in where
"""
    (tmp_path / "tests/backends").mkdir(parents=True)
    for name, head in files.items():
        (tmp_path / "tests" / name).write_text(head + test)
    monkeypatch.setattr(check, "ROOT", tmp_path)
    monkeypatch.setattr(parts, "ROOT", tmp_path)
    monkeypatch.setattr("scripts.benchmarks.stages.ROOT", tmp_path)
    monkeypatch.setenv("PYTEST_XDIST_AUTO_NUM_WORKERS", "1")
    assert check.main(["tests", "--output", "out"]) == 0
    printed = capsys.readouterr().out
    assert "tests/backends/test_more.py is left out: it needs absent" in printed
    assert " 6 passed" in printed


def make_wheel(folder, name, *needs):
    with zipfile.ZipFile(folder / f"{name}-1-py3-none-any.whl", "w") as wheel:
        lines = ["Metadata-Version: 2.1", f"Name: {name}", "Version: 1"]
        lines += [f"Requires-Dist: {need}" for need in needs]
        wheel.writestr(f"{name}.py", "")
        wheel.writestr(f"{name}-1.dist-info/METADATA", "\n".join(lines))
        wheel.writestr(f"{name}-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr(f"{name}-1.dist-info/RECORD", "")


def test_missing_packages_come_from_the_wheels(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(wheels, "FOLDER", tmp_path / "my wheels")
    monkeypatch.setattr(wheels, "FOR_TESTS", ["lacking>=1"])
    assert check.main(["--output", "out"]) == 2
    error = capsys.readouterr().err
    assert "lacks lacking>=1." in error and "scripts/gpu-check --fetch-wheels 3." in error

    wheels.FOLDER.mkdir()
    make_wheel(wheels.FOLDER, "lacking", "numpy", "its_helper")
    make_wheel(wheels.FOLDER, "its_helper")
    assert wheels.lend(tmp_path / "lent") == ["lacking>=1"]
    assert {file.name for file in tmp_path.glob("lent/*.py")} == {"lacking.py", "its_helper.py"}


def test_fetching_wheels(monkeypatch, tmp_path):
    for name in ("numpy", "wanted"):
        make_wheel(tmp_path, name, *["numpy"] * (name == "wanted"))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    monkeypatch.setattr(wheels, "FOLDER", tmp_path / "wheels")
    monkeypatch.setattr(wheels, "requirements", lambda: ["wanted"])
    assert check.main(["--fetch-wheels", "3.12"]) == 0
    assert [file.name for file in wheels.FOLDER.iterdir()] == ["wanted-1-py3-none-any.whl"]
