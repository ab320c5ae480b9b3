"""The CPU's benchmark, at a tiny size."""

import re
from pathlib import Path

from scripts.benchmarks import cpu, turns, workloads
from scripts.benchmarks.workloads import Workload
from tests.scripts.tiny_benchmark import TINY


def in_this_process(contestants, rounds):
    """A process for each would take most of a minute just to import PyTorch."""
    for contestant in contestants.values():
        with contestant.prepare() as call:
            call()
    return {name: turns.Result([1, 1], [0]) for name in contestants}


def test_a_race_against_onnx_runtime(monkeypatch, capsys):
    Path("tiny.yaml").write_text(TINY.format(optimizer="adam"))
    monkeypatch.setattr(cpu, "PREDICTIONS", [Workload("tiny.yaml", 1, False)])
    cpu.main(["onnx", "--rounds", "2"])
    row = capsys.readouterr().out.splitlines()[-1]
    assert re.fullmatch(
        r"tiny.yaml, inference at 1( +[\d.]+ ±\d+%){2} +[\d.]+× +(\d+%|unknown)", row
    )


def test_pytorchs_contestants_run_and_each_row_is_printed_at_once(torch, monkeypatch, capsys):
    Path("tiny.yaml").write_text(TINY.format(optimizer="adam"))
    printed, compiled = [], []

    def race(contestants, rounds):
        printed.append(capsys.readouterr().out)
        return in_this_process(contestants, rounds)

    monkeypatch.setenv("CNNLAB_THREADS", "1")
    for name, value in {"THREADS": 1, "MATRIX": 8, "race": race}.items():
        monkeypatch.setattr(cpu, name, value)
    monkeypatch.setattr(cpu, "WORKLOADS", [workloads.Workload("tiny.yaml", n) for n in (2, 3)])
    monkeypatch.setattr(torch, "compile", lambda module, **_: compiled.append(module) or module)
    cpu.main(["peers", "compiled"])
    assert [text.count("training at 2") for text in printed] == [0, 1, 0, 1] and len(compiled) == 2
