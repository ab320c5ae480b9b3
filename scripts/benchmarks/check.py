"""Tests, trains and benchmarks cnnlab on this machine's GPU, within eight minutes.

Exit status: 0 if no stage failed, 1 if one did, 2 if none could start.
"""

# The machine may lack what cnnlab needs, so this imports only the standard library.
import argparse
import os
import platform
import re
import signal
import sys
import tempfile
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path

from scripts.benchmarks import wheels
from scripts.benchmarks.stages import ROOT, Outcome, Stage, run, run_all

# Each part's stages, with their seconds.
USUAL = {
    "doctor": {"doctor": 50},
    "tests": {"tests": 105},
    "train": {"shapes": 20, "cnn4": 15, "vgg16": 20},
    "steps": {"steps": 70},
    "accuracy": {"accuracy": 45},
    "convolutions": {"convolutions": 35},
    "kernels": {"kernels": 15},
    "start": {"start": 40},
}
PARTS = USUAL | {
    "compiled": {"compiled": 420},
    "sanitizer": {"memcheck": 90, "variants": 120, "racecheck": 210},
}
RACES = ("steps", "compiled", "accuracy")  # against PyTorch; the summary shows their tables
PROBE_SECONDS = 60  # a new machine may be slow to read CUDA's libraries from its disk

PROBE = """
import sys
from cnnlab.backends import cuda
try:
    print(cuda.open_gpu().describe())
except cuda.NoGpu as error:
    sys.exit(f"no GPU because {error}. {error.fix}")
"""

# memcheck knows only the bounds of each cudaMalloc, and a pool puts many arrays in one. A graph
# needs a pool, so steps are launched op by op.
CNNLAB_WITHOUT_POOLS = """
import sys
import cupy
from cnnlab.backends.base import Backend
from cnnlab.backends.cuda import CudaBackend
from cnnlab.cli.main import main
cupy.cuda.set_allocator(None)
CudaBackend.replayer = Backend.replayer
sys.exit(main())
"""

# Every kind of fused block. 40 samples make two whole batches and a short one.
SANITIZED = [
    "model.layers=[{conv: 32}, relu, maxpool, {conv: {filters: 64, bias: false}}, batchnorm, relu,"
    " {residual: [{conv: {filters: 64, bias: false}}, batchnorm]}, relu,"
    " {conv: {filters: 64, bias: false}}, maxpool, batchnorm, gelu,"
    " {conv: {filters: 128, bias: false}}, batchnorm, relu, maxpool, flatten, {dense: 128}, relu,"
    " {dense: 4}, softmax]",
    "data.limit=40",
    "train.batch_size=16",
    "train.epochs=1",
]


def chosen_stages(parts: list[str], scratch: Path) -> Iterator[Stage]:
    for part in parts:
        for name, seconds in PARTS[part].items():
            yield Stage(name, seconds, _command(name, scratch), _obstacle(name))


def _command(name: str, scratch: Path) -> list[str]:
    python = [sys.executable, "-m"]
    on_the_gpu = ["--backend", "cuda", "--output", str(scratch / name)]
    train = [*python, "cnnlab.train", *on_the_gpu]
    match name:
        case "doctor":
            return [*python, "cnnlab", "doctor"]
        case "tests":
            # Each worker has one core's share, and idle BLAS threads would spin on the others.
            return ["env", "OPENBLAS_NUM_THREADS=1", *python, "pytest", *pytest_arguments(scratch)]
        case "shapes" | "cnn4":
            return [*train, "--config", name]
        case "vgg16":
            return [*train, "--config", name, "--epochs", "5"]
        case "memcheck" | "racecheck":
            settings = [f"--set={setting}" for setting in SANITIZED]
            return _sanitized(name, "train", *on_the_gpu, "--config", "shapes", *settings)
        case "variants":
            return _sanitized("memcheck", "doctor")
    return [*python, "scripts.benchmarks.gpu", name]


def _sanitized(tool: str, *arguments: str) -> list[str]:
    # Libraries try CUDA calls to see whether they fail. A real failure raises anyway.
    options = ["--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
    return ["compute-sanitizer", *options, sys.executable, "-c", CNNLAB_WITHOUT_POOLS, *arguments]


def _obstacle(name: str) -> str:
    data = os.environ.get("CNNLAB_DATA")
    has_cifar = data and any(Path(data).expanduser().glob("cifar-10-*"))
    if name in ("cnn4", "vgg16", "accuracy") and not has_cifar:
        return "CNNLAB_DATA does not name a folder that holds CIFAR-10"
    if name in (*RACES, "convolutions") and not PathFinder.find_spec("torch"):
        return "PyTorch is not installed"
    return ""


def pytest_arguments(scratch: Path) -> list[str]:
    """A test uses the GPU if one of its parameters is "gpu", or such as "gpu-bf16"."""
    workers = ["--numprocesses", "auto", "--maxprocesses", "12", "--dist", "worksteal"]
    files = [str(file) for file in device_tests() if not absent_imports(file, scratch)]
    # With -v the log names each failure at once, even if the time runs out.
    return ["-v", "--tb=short", "-p", "no:cacheprovider", *workers, "-k", "[gpu or -gpu", *files]


def device_tests() -> list[Path]:
    """The test modules that can open a GPU. Others may need packages that only CI has."""
    return [
        file
        for file in sorted(ROOT.glob("tests/**/test_*.py"))
        if file.is_relative_to(ROOT / "tests/backends") or "tests.devices" in _imports(file)
    ]


def absent_imports(file: Path, scratch: Path) -> list[str]:
    places = [str(ROOT), str(scratch / "packages"), *sys.path]
    packages = {module.partition(".")[0] for module in _imports(file)} - sys.stdlib_module_names
    return sorted(package for package in packages if not PathFinder.find_spec(package, places))


def _imports(file: Path) -> list[str]:
    return re.findall(r"^(?:import|from) ([\w.]+)", file.read_text(encoding="utf-8"), re.MULTILINE)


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


def report(parts: list[str], patience: float, log: Path, scratch: Path) -> Iterator[str | Outcome]:
    """What there is to say, as it becomes known."""
    if lent := wheels.lend(scratch / "packages"):
        yield f"Taken from {wheels.FOLDER}: {', '.join(lent)}"
    probe = Stage("GPU", PROBE_SECONDS * patience, [sys.executable, "-c", PROBE])
    found = run(probe, log, environment(scratch))
    if found.failed:
        silence = f"the GPU did not answer within {probe.seconds:g} s. Try --patience 2."
        raise wheels.Unavailable(
            silence if found.verdict == "TIMED OUT" else "\n".join(found.lines)
        )
    yield found
    for file in device_tests() if "tests" in parts else []:
        if absent := absent_imports(file, scratch):
            yield f"{file.relative_to(ROOT)} is left out: it needs {', '.join(absent)}"

    stages = [s._replace(seconds=s.seconds * patience) for s in chosen_stages(parts, scratch)]
    outcomes = []
    for outcome in run_all(stages, log, environment(scratch), probe.seconds - found.seconds):
        outcomes.append(outcome)
        yield outcome
    for outcome in outcomes:
        if outcome.failed or (outcome.verdict == "ok" and outcome.name in RACES):
            yield "\n".join(["", f"{outcome.name}:", *(line[:160] for line in outcome.lines[-15:])])


def check(parts: list[str], patience: float, output: Path) -> int:
    output.mkdir(parents=True, exist_ok=True)
    log, failed = output / "details.txt", False
    log.write_text("")
    with (
        tempfile.TemporaryDirectory() as scratch,
        (output / "summary.txt").open("w", encoding="utf-8") as summary,
    ):
        for entry in report(parts, patience, log, Path(scratch)):
            failed |= isinstance(entry, Outcome) and entry.failed
            for file in (sys.stdout, summary):
                print(entry, file=file, flush=True)
    print(f"\nAll that the stages printed is in {log}")
    return int(failed)


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("scripts/gpu-check", description=__doc__)
    add = parser.add_argument
    optional = " and ".join(part for part in PARTS if part not in USUAL)
    add("parts", nargs="*", metavar="PART", help=f"{', '.join(USUAL)}; only if named, {optional}")
    add("--output", type=Path, default=ROOT / "runs/gpu-check", metavar="DIR", help="for the logs")
    add("--patience", type=float, default=1, metavar="FACTOR", help="multiplies every time limit")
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
    if not 0 < arguments.patience <= 1000:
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
