"""The logic of the CPU's benchmark, at a tiny size. Nothing here depends on how fast it runs."""

import json
import mmap
import multiprocessing
import os
import re
import sys
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

import cnnlab
from scripts.benchmarks import cpu, cpu_conditions, cpu_contestants, turns, workloads
from scripts.benchmarks.cpu_tables import Runs
from scripts.benchmarks.turns import Contestant, Result
from scripts.benchmarks.workloads import Workload
from tests.scripts.tiny_benchmark import TINY

NETWORKS = sorted({workload.network for workload in cpu.WORKLOADS + cpu.PREDICTIONS})
PAGES = 100
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


@pytest.fixture
def tiny(monkeypatch):
    Path("tiny.yaml").write_text(TINY.format(optimizer="adam"))
    workload = Workload("tiny.yaml", 2)
    monkeypatch.setattr(cpu, "WORKLOADS", [workload])
    monkeypatch.setattr(cpu, "BASICS", [workload])
    monkeypatch.setattr(cpu, "PREDICTIONS", [Workload("tiny.yaml", 1, training=False)])
    monkeypatch.setattr(cpu_contestants, "MOST_DATA_BYTES", 3 * 2 * 48)  # three batches
    monkeypatch.setattr(cpu_contestants, "MATRIX", 8)
    monkeypatch.setenv("CNNLAB_THREADS", "1")
    return workload


@pytest.fixture
def races(tiny, monkeypatch):
    """Each race's contestants with their environments. They run here, to save starting PyTorch."""
    seen = []

    def race(contestants, rounds):
        seen.append({name: os.environ | one.settings for name, one in contestants.items()})
        for contestant in contestants.values():
            contestant.prepare()()
        return {name: Result([1], [0], [0]) for name in contestants}

    monkeypatch.setattr(cpu, "race", race)
    monkeypatch.setattr(cpu_conditions, "in_a_child", lambda question: question())
    monkeypatch.setattr(cpu_conditions, "has_bf16", lambda: True)
    monkeypatch.setattr(cpu_conditions, "backend_note", lambda: "a note")
    return seen


# ---- Real processes. A child imports these functions by the name of this module. ----


def note_the_first_environment():
    """/proc has the one that the process was started with, which is all that glibc heeds."""
    entries = Path("/proc/self/environ").read_text().split("\0")
    Path("seen.json").write_text(json.dumps([one for one in entries if one.startswith("MALLOC")]))
    return int


def touch_fresh_pages():
    with mmap.mmap(-1, PAGES * mmap.PAGESIZE) as memory:
        for page in range(PAGES):
            memory[page * mmap.PAGESIZE] = 1


def faulting():
    return touch_fresh_pages


def filling(size):
    return partial(np.ones, size, np.uint8)


def failing():
    raise SystemExit(1)


@on_linux
@pytest.mark.parametrize("as_installed", [False, True])
def test_a_child_starts_with_the_allocators_settings(as_installed, monkeypatch):
    monkeypatch.setenv("MALLOC_MMAP_MAX_", "7")
    with turns.environment(cpu_conditions.shared_settings(1, as_installed, avx2=False)):
        turns.race({"child": Contestant(note_the_first_environment, ())}, rounds=1)
    seen = set(json.loads(Path("seen.json").read_text()))
    for setting in ("MALLOC_MMAP_MAX_=0", "MALLOC_TRIM_THRESHOLD_=10000000000"):
        assert (setting in seen) != as_installed
    assert "MALLOC_MMAP_MAX_=7" not in seen
    assert os.environ["MALLOC_MMAP_MAX_"] == "7"


@on_linux
def test_faults_are_counted_for_a_step_and_the_peak_is_the_childs_own():
    np.ones(300_000_000, np.uint8)  # a parent's peak, which must not hide its child's
    contestants = {
        "faulting": Contestant(faulting, (), steps=4),
        "large": Contestant(partial(filling, 50_000_000), ()),
        "idle": Contestant(partial(filling, 1), ()),
    }
    results = turns.race(contestants, rounds=2)
    assert results["faulting"].faults == pytest.approx([PAGES / 4] * 2, rel=0.2)
    assert results["idle"].faults[-1] < 1
    assert results["large"].peak_bytes[-1] == pytest.approx(50e6, rel=0.2)
    assert results["idle"].peak_bytes[-1] < 10e6


def test_a_contestants_death_ends_the_race_and_the_others():
    before = multiprocessing.active_children()
    with pytest.raises(EOFError):
        turns.race({"a": Contestant(failing, ()), "b": Contestant(faulting, ())}, rounds=1)
    assert multiprocessing.active_children() == before


def test_a_race_against_onnx_runtime(tiny, capsys):
    cpu.main(["onnx", "--rounds", "1"])
    lines = capsys.readouterr().out.splitlines()
    assert f"backend: {cpu_conditions.backend_note()}" in lines
    row = r"tiny.yaml, inference at 1( +[\d.]+){2} +[\d.]+×( +[\d,]+ / [\d,]+){2} +(\d+%|unknown)"
    assert re.fullmatch(row, lines[-1])


# ---- The tables ----


def test_cells_are_medians_and_speed_ups_are_taken_within_each_run():
    def race(ours, default, channels_last):
        return {
            "ours": Result([ours], [10 * ours], [1e6 * ours]),
            "default": Result([default]),
            "channels_last": Result([channels_last]),
        }

    runs = Runs([race(1, 5, 4), race(2, 3, 9), race(9, 18, 27)])
    assert runs.time("ours").startswith("2,000.0 ±")
    assert runs.speed_up("ours", "default", "channels_last") == "2.00× (1.50–4.00)"
    assert runs.faults("ours") == "20"
    assert runs.megabytes("ours") == "2"
    assert Runs([race(1, 5, 4)]).speed_up("ours", "default") == "5.00×"


@pytest.mark.parametrize(
    ("flags", "names"),
    [
        ("", ["default", "channels_last", "bf16"]),
        ("--peers float32", ["default", "channels_last"]),
        ("--peers bf16 channels_last", ["channels_last", "bf16"]),
        ("--peers none", []),
    ],
)
def test_each_run_races_the_chosen_peers(flags, names, torch, races, capsys):
    cpu.main(["peers", "--runs", "2", *flags.split()])
    assert [list(race) for race in races] == [["cnnlab", *names]] * 2
    assert all(one["MALLOC_MMAP_MAX_"] == "0" for one in races[0].values())
    assert ("speed-up over bf16" in capsys.readouterr().out) == ("bf16" in names)


def test_avx2_holds_both_sides_and_leaves_out_bf16(torch, races, monkeypatch):
    monkeypatch.setattr(cpu_contestants, "_fit", Mock())  # this processor may have no AVX2
    monkeypatch.setattr(cpu_contestants, "_pytorch", Mock())
    cpu.main(["peers", "--avx2"])
    assert list(races[0]) == ["cnnlab", "default", "channels_last"]
    assert races[0]["cnnlab"]["CNNLAB_KERNELS"] == "avx2"
    assert races[0]["default"]["ONEDNN_MAX_CPU_ISA"] == "AVX2"


def test_the_other_parts_run_under_their_own_settings(torch, races, monkeypatch):
    monkeypatch.setattr(torch, "compile", Mock(side_effect=lambda module, **_: module))
    monkeypatch.setattr(cpu, "first_step_seconds", Mock(return_value=1))
    monkeypatch.setattr(cpu, "step_seconds_on_ranks", Mock(return_value=[1]))
    cpu.main(["plain", "threads", "compiled", "ranks", "growth", "overhead"])
    assert races[0]["cnnlab"]["CNNLAB_KERNELS"] == "none"
    for name in ("CNNLAB_THREADS", "OPENBLAS_NUM_THREADS"):
        assert [one[name] for one in races[1].values()] == ["1", "2", "1", "2"]
    torch.compile.assert_called_once()


@pytest.mark.parametrize("flags", ["--runs 0", "--rounds 0", "onnx --avx2"])
def test_what_cannot_be_measured_is_refused(flags):
    with pytest.raises(SystemExit):
        cpu.parse(flags.split())


# ---- The contestants ----


def test_both_sides_take_the_steps_that_their_time_is_divided_by(torch, tiny, monkeypatch):
    mine = cpu_contestants.ours(tiny)
    fit = mine.prepare()
    fit()
    assert isinstance(fit.func.__self__, cnnlab.Trainer)
    assert fit.args[0].dtype == np.uint8

    step = Mock()
    monkeypatch.setattr(workloads, "pytorch", Mock(return_value=step))
    theirs = cpu_contestants.pytorch(tiny, channels_last=True)
    theirs.prepare()()
    assert fit.func.__self__.steps == mine.steps == step.call_count == theirs.steps == 3
    workloads.pytorch.assert_called_once_with(tiny, channels_last=True, fused=True)


def test_an_optimizer_that_pytorch_cannot_fuse_still_runs(torch, tiny):
    Path("tiny.yaml").write_text(TINY.format(optimizer="rmsprop"))
    cpu_contestants.pytorch(tiny, channels_last=True).prepare()()


def test_a_call_has_at_least_two_steps_and_little_data():
    assert cpu_contestants.steps_in_a_call(Workload("resnet50", 32)) == 2
    assert 10 < cpu_contestants.steps_in_a_call(Workload("cnn4", 128)) <= 20


@pytest.mark.parametrize("network", NETWORKS)
def test_the_twin_gives_the_same_outputs(network, torch):
    from scripts.benchmarks.twin import Twin

    workload = Workload(network, 1)
    model = workload.model()
    pixels, _ = workload.data(model)
    x = torch.from_numpy(model.preprocess(pixels)).movedim(-1, 1)
    with torch.no_grad():
        theirs = Twin(model).eval()(x).softmax(1).movedim(1, -1).numpy()
    model.test_augment = None
    np.testing.assert_allclose(model.predict(pixels), theirs, rtol=2e-3, atol=1e-6)
