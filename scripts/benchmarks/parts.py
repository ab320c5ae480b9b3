"""The parts of scripts/gpu-check: each stage's command and time limit, and what it needs."""

import os
import re
import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path

from scripts.benchmarks.stages import ROOT, Stage

# Each part's stages, with their seconds.
USUAL = {
    "doctor": {"doctor": 110},  # it compiles about a hundred variants, one after another
    "tests": {"tests": 105},
    "train": {"shapes": 20, "cnn4": 15, "vgg16": 20},
    "steps": {"steps": 70},
    "accuracy": {"accuracy": 45},
    "convolutions": {"convolutions": 35},
    "kernels": {"kernels": 15},
    "start": {"start": 40},
}
PARTS = USUAL | {
    "zoo": {"zoo": 240},
    "compiled": {"compiled": 420},
    "accuracy-compiled": {"accuracy-compiled": 420},
    "tuning": {"tuning": 120},
    "sanitizer": {"memcheck": 90, "variants": 120, "racecheck": 210},
}
# These are against PyTorch, and the summary shows their tables.
RACES = ("steps", "zoo", "compiled", "accuracy", "accuracy-compiled")

# A stand-in card is far too slow for whole runs. It goes through each stage at a tiny size.
CUT_DOWN = ["--epochs=1", "--set=data.limit=12", "--set=train.batch_size=4"]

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


def stages_of(parts: list[str], scratch: Path, is_real: bool = True) -> Iterator[Stage]:
    for part in parts:
        for name, seconds in PARTS[part].items():
            yield Stage(name, seconds, _command(name, scratch, is_real), _obstacle(name, is_real))


def _command(name: str, scratch: Path, is_real: bool = True) -> list[str]:
    python = [sys.executable, "-m"]
    on_the_gpu = ["--backend", "cuda", "--output", str(scratch / name)]
    train = [*python, "cnnlab.train", *on_the_gpu, *([] if is_real else CUT_DOWN)]
    match name:
        case "doctor":
            return [*python, "cnnlab", "doctor"]
        case "tests":
            # Each worker has one core's share, and idle BLAS threads would spin on the others.
            return ["env", "OPENBLAS_NUM_THREADS=1", *python, "pytest", *pytest_arguments(scratch)]
        case "shapes" | "cnn4":
            return [*train, "--config", name]
        case "vgg16":
            return [*train, "--config", name, *(["--epochs", "5"] if is_real else [])]
        case "memcheck" | "racecheck":
            settings = [f"--set={setting}" for setting in SANITIZED]
            return _sanitized(name, "train", *on_the_gpu, "--config", "shapes", *settings)
        case "variants":
            return _sanitized("memcheck", "doctor")
    return [*python, "scripts.benchmarks.gpu" if is_real else "tests.scripts.tiny_benchmark", name]


def _sanitized(tool: str, *arguments: str) -> list[str]:
    # Libraries try CUDA calls to see whether they fail. A real failure raises anyway.
    options = ["--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
    return ["compute-sanitizer", *options, sys.executable, "-c", CNNLAB_WITHOUT_POOLS, *arguments]


def _obstacle(name: str, is_real: bool) -> str:
    if name in PARTS["sanitizer"] and not is_real:
        return "compute-sanitizer needs a real card"
    data = os.environ.get("CNNLAB_DATA")
    has_cifar = data and any(Path(data).expanduser().glob("cifar-10-*"))
    if name in ("cnn4", "vgg16", "accuracy", "accuracy-compiled") and not has_cifar:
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
