"""Tests, trains and benchmarks cnnlab on this machine's GPU.

Each stage has its own process and time limit, and one that fails does not stop the others. A slow
result is no failure. scripts/benchmarks/gpu.py says what the benchmarks measure, and how.

For a machine with no network, run --fetch-wheels on another, and copy wheels/ with the clone. That
brings all but NumPy, CuPy and PyTorch.

Exit status: 0 if no stage failed, 1 if one did, 2 if none could start.
"""

# The machine may lack what cnnlab needs, so this imports only the standard library.
import argparse
import os
import platform
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from scripts.benchmarks import wheels
from scripts.benchmarks.parts import PARTS, RACES, USUAL, absent_imports, device_tests, stages_of
from scripts.benchmarks.stages import ROOT, STAND_IN, Outcome, Stage, run, run_all

PROBE_SECONDS = 60  # a new machine may be slow to read CUDA's libraries from its disk
MODEST_PATIENCE = 6  # for such as a free notebook: a T4 and 2 cores
STAND_IN_PATIENCE = 20

PROBE = """
import sys
from cnnlab.backends import cuda
try:
    gpu = cuda.open_gpu("mixed")
    print(gpu.device.versions())
    print("{} (sm_{}{}), in {}".format(gpu.describe(), *gpu.device.capability, gpu.precision))
except cuda.NoGpu as error:
    sys.exit(f"no GPU because {error}. {error.fix}")
"""


def environment(scratch: Path) -> dict[str, str]:
    paths = [str(ROOT), str(scratch / "packages"), os.environ.get("PYTHONPATH")]
    data = Path(os.environ.get("CNNLAB_DATA") or scratch / "data").expanduser().resolve()
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "PYTHONUNBUFFERED": "1",
        "PYTHONUTF8": "1",
        "CNNLAB_DATA": str(data),
        "CNNLAB_OFFLINE": "1",
        "CNNLAB_TEST_GPU": "1",
        # The machine's other pytest plugins would load in every worker, and may not work.
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTEST_PLUGINS": "xdist.plugin",
    }


def find_card(patience: float, log: Path, scratch: Path) -> Outcome:
    """Its last two lines name the versions and the card."""
    probe = Stage("GPU", PROBE_SECONDS * patience, [sys.executable, "-c", PROBE])
    found = run(probe, log, environment(scratch))
    if found.verdict == "TIMED OUT":
        raise wheels.Unavailable(
            f"the GPU did not answer within {probe.seconds:g} s. Try --patience {2 * patience:g}."
        )
    if found.failed:
        raise wheels.Unavailable("\n".join(found.lines))
    return found


def patience_for(card: str) -> float:
    """The limits suit a recent card on a large host, whose cores compile and test side by side."""
    if STAND_IN in card:
        return STAND_IN_PATIENCE
    return 1 if card.endswith("bf16") and len(os.sched_getaffinity(0)) >= 8 else MODEST_PATIENCE


def describe_host() -> str:
    try:
        commit = subprocess.check_output(
            ["git", "describe", "--always", "--dirty"], cwd=ROOT, text=True, stderr=subprocess.PIPE
        ).strip()
    except (OSError, subprocess.CalledProcessError):  # a copy of the files alone
        commit = "an unknown commit"
    system = f"{platform.system()} {platform.machine()}, {len(os.sched_getaffinity(0))} cores"
    return f"cnnlab at {commit}, Python {platform.python_version()} on {system}"


def report(
    parts: list[str], patience: float | None, log: Path, scratch: Path
) -> Iterator[tuple[str, bool]]:
    """What there is to say, as it becomes known, and whether it tells of a failure."""
    lent = wheels.lend(scratch / "packages")
    found = find_card(patience or MODEST_PATIENCE, log, scratch)
    *_, versions, card = found.lines
    patience, is_real = patience or patience_for(card), STAND_IN not in card
    notes = [describe_host(), versions]
    notes += [f"Taken from wheels/: {', '.join(lent)}"] if lent else []
    notes += [] if is_real else ["This card is emulated. The stages are cut down, and not timed."]
    for file in device_tests() if "tests" in parts else []:
        if absent := absent_imports(file, scratch):
            notes.append(f"{file.relative_to(ROOT)} is left out: it needs {', '.join(absent)}")
    yield "\n".join([*notes, "", found.row(is_real)]), False

    stages = [s._replace(seconds=s.seconds * patience) for s in stages_of(parts, scratch, is_real)]
    spare, outcomes = max(PROBE_SECONDS * patience - found.seconds, 0), []
    for outcome in run_all(stages, log, environment(scratch), spare):
        outcomes.append(outcome)
        yield outcome.row(is_real), outcome.failed
    for outcome in outcomes:
        if outcome.failed or (is_real and outcome.verdict == "ok" and outcome.name in RACES):
            last_lines = (line[:160] for line in outcome.lines[-15:])
            yield "\n".join(["", f"{outcome.name}:", *last_lines]), False


def check(parts: list[str], patience: float | None, output: Path) -> int:
    output.mkdir(parents=True, exist_ok=True)
    log, summary, failed = output / "details.txt", output / "summary.txt", False
    log.write_text("")
    with tempfile.TemporaryDirectory() as scratch, summary.open("w", encoding="utf-8") as file:
        for text, fails in report(parts, patience, log, Path(scratch)):
            failed |= fails
            print(text, file=file, flush=True)
            if not text.startswith("\n"):  # the tables can wait
                print(text, file=sys.stderr, flush=True)
    print(f"\nAll that the stages printed is in {log}. For a report, paste this:\n")
    print(f"```text\n{summary.read_text(encoding='utf-8')}```")
    return int(failed)


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("scripts/gpu-check", description=__doc__)
    add = parser.add_argument
    optional = " and ".join(part for part in PARTS if part not in USUAL)
    add("parts", nargs="*", metavar="PART", help=f"{', '.join(USUAL)}; only if named, {optional}")
    add("--output", type=Path, default=ROOT / "runs/gpu-check", metavar="DIR", help="for the logs")
    add("--patience", type=float, metavar="FACTOR", help="multiplies every time limit")
    add(
        "--fetch-wheels",
        nargs="?",
        const=platform.python_version(),
        metavar="PYTHON_VERSION",
        help="only fill wheels/, for a machine with that Python and no network",
    )
    add("--processor", default="x86_64", choices=["x86_64", "aarch64"], help="that machine's")
    arguments = parser.parse_args(argv)
    if unknown := [part for part in arguments.parts if part not in PARTS]:
        parser.error(f"there is no part '{unknown[0]}'. Choose from {', '.join(PARTS)}.")
    if arguments.patience is not None and not 0 < arguments.patience <= 1000:
        parser.error("--patience must be above 0, and at most 1000.")
    return arguments


def main(argv: list[str] | None = None) -> int:
    arguments = parse(argv)
    try:
        if arguments.fetch_wheels:
            wheels.fetch(arguments.fetch_wheels, arguments.processor)
            print(f"Saved in {wheels.FOLDER}")
            return 0
        parts = list(dict.fromkeys(arguments.parts or USUAL))
        return check(parts, arguments.patience, arguments.output)
    except (wheels.Unavailable, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 128 + signal.SIGINT


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="backslashreplace")  # for a locale that lacks "×"
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the stage is ended too
    sys.exit(main())
