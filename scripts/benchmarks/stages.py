"""Runs commands one after another, each within its time, whatever became of the one before."""

import os
import re
import signal
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple, TextIO

ROOT = Path(__file__).resolve().parents[2]
STAND_IN = "Stand-in"  # in the name of a card that is emulated (scripts/stand-in)
_DURATION = re.compile(r"(; trained for| in) [\d.]+ ?s\b.*")  # of `cnnlab train`, or of pytest


class Stage(NamedTuple):
    name: str
    seconds: float
    command: Sequence[str]
    left_out: str = ""  # why it cannot run on this machine


class Outcome(NamedTuple):
    name: str
    verdict: Literal["ok", "left out", "FAILED", "TIMED OUT"]
    seconds: float
    lines: list[str]  # what it printed

    @property
    def failed(self) -> bool:
        return self.verdict not in ("ok", "left out")

    def row(self, timed: bool = True) -> str:
        """For the table. Every stage sums itself up in its last line."""
        last = self.lines[-1].partition("; saved in ")[0].strip("= ") if self.lines else ""
        if not timed:
            return f"{self.name:<14}{self.verdict:<10}{_DURATION.sub('', last)}".rstrip()
        return f"{self.name:<14}{self.verdict:<10}{self.seconds:4.0f} s  {last}".rstrip()


def run_all(
    stages: Sequence[Stage], log: Path, environment: Mapping[str, str], spare: float = 0
) -> Iterator[Outcome]:
    """A stage may also use the time that earlier ones have left over, and `spare` seconds."""
    deadline = time.monotonic() + spare
    for stage in stages:
        deadline += stage.seconds
        yield run(stage._replace(seconds=deadline - time.monotonic()), log, environment)


def run(stage: Stage, log: Path, environment: Mapping[str, str]) -> Outcome:
    """Its output goes straight to the end of the log, so none is lost if anything is killed."""
    if stage.left_out:
        return Outcome(stage.name, "left out", 0, [stage.left_out])
    began = time.monotonic()
    with log.open("a", encoding="utf-8") as file:
        print(f"\n======== {stage.name} ========", file=file, flush=True)
        start = file.tell()
        status = _status(stage, file, environment)
    text = log.read_bytes()[start:].decode(errors="replace")
    verdict = {0: "ok", None: "TIMED OUT"}.get(status, "FAILED")
    return Outcome(stage.name, verdict, time.monotonic() - began, text.strip().splitlines())


def _status(stage: Stage, output: TextIO, environment: Mapping[str, str]) -> int | None:
    """The command's exit status, or None if its time ran out."""
    streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
    try:
        process = subprocess.Popen(
            stage.command, cwd=ROOT, env=environment, start_new_session=True, **streams
        )
    except OSError as error:
        print(f"cannot start {stage.command[0]}: {error.strerror}", file=output)
        return 127
    try:
        status = process.wait(stage.seconds)
    except subprocess.TimeoutExpired:
        return None
    finally:
        with suppress(ProcessLookupError):  # its children too, or they would spoil later timings
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    if status < 0:
        print(f"killed: {signal.strsignal(-status)}", file=output)
    return status
