"""Breaks an installation in each way that cnnlab has advice for, and follows that advice with pip.

python -m scripts.follow_advice [WORD]

With a WORD, only the cases whose names have it. It downloads about 2 GB, so CI does not run it.
The card is a stand-in (scripts/stand-in).
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from tests.simulation import stand_in

CUDA_12, CUDA_13 = "install .[cuda12]", "install .[cuda13]"
TRAIN = "cnnlab train --config shapes --epochs 1 --set data.limit=8"
TRAIN += " --set 'model.layers=[flatten, dense: 4]'"
ON_THE_GPU = f"{TRAIN} --backend cuda"
LIBRARY = "python ../library.py"
PROGRAMS = {
    # The stand-in cannot run these libraries, so it is enough that CuPy gets as far as calling one.
    "library.py": """
import dataclasses, os, sys, numpy, cnnlab
from tests.simulation.stand_in import calls
calls.fault = lambda *_, **__: os._exit(0)
@dataclasses.dataclass
class Mine(cnnlab.layers.Layer, kind="mine"):
    def forward(self, x, ctx):
        return eval(sys.argv[1], {"x": x, "xp": ctx.xp})
cnnlab.Model([Mine()], (2,), "quadratic", "cuda").predict(numpy.eye(2, dtype="f"))
""",
    "nccl.py": """
import sys
from cupy.cuda import nccl
from cnnlab.backends.cuda import open_gpu
from cnnlab.backends.cuda.runtime import installation
if not nccl.available:
    sys.exit(installation.nccl_advice(open_gpu().device.cuda_version))
""",
    # Until there is an mpiexec, it plays one of two ranks that the machine's own has started.
    "ranks.py": f"""
import os, shlex, shutil, subprocess, sys
mpiexec = shutil.which("mpiexec", path=os.path.dirname(sys.executable))
start = [mpiexec, "-n", "2"] if mpiexec else ["env", "PMI_SIZE=2"]
sys.exit(subprocess.call([*start, *shlex.split({TRAIN!r}), "--backend", "numpy"]))
""",
    "hub.py": "from cnnlab.support.errors import require; require('huggingface_hub', 'hub')",
    "heic.py": """
import subprocess, importlib.util
open("photo.heic", "w").close()
if importlib.util.find_spec("pillow_heif"):
    import pillow_heif, PIL.Image
    pillow_heif.from_pillow(PIL.Image.new("RGB", (32, 32))).save("photo.heic")
raise SystemExit(subprocess.call(["cnnlab", "predict", "../model", "photo.heic"]))
""",
}


class Case(NamedTuple):
    name: str
    command: str
    breakage: tuple[str, ...] = ()  # arguments for pip
    card: str = "t4"
    settings: tuple[tuple[str, str], ...] = ()  # of the environment


CASES = [
    Case("no CuPy", ON_THE_GPU),
    Case("no CuPy, an old card", ON_THE_GPU, card="p100"),
    Case("CuPy without NVRTC", ON_THE_GPU, ("install cupy-cuda13x",)),
    Case("CUDA 13, an old card", ON_THE_GPU, (CUDA_13,), "p100"),
    Case("CUDA 13, an old driver", ON_THE_GPU, (CUDA_13,), "t4", (("STAND_IN_DRIVER", "12.4"),)),
    Case("CUDA 12 over 13", ON_THE_GPU, (CUDA_13, "uninstall -y cupy-cuda13x", CUDA_12), "p100"),
    Case("one of two CuPys removed", ON_THE_GPU, (CUDA_12, CUDA_13, "uninstall -y cupy-cuda12x")),
    Case("cuBLAS for CUDA 12", f"{LIBRARY} x@x", (CUDA_12,)),
    Case("cuBLAS for CUDA 13", f"{LIBRARY} x@x", (CUDA_13,)),
    Case("cuRAND", f"{LIBRARY} xp.random.rand(2,2)", (CUDA_13,)),
    Case("NCCL for CUDA 12", "python ../nccl.py", (CUDA_12,), "t4", (("STAND_IN_NCCL", "0"),)),
    Case("NCCL for CUDA 13", "python ../nccl.py", (CUDA_13,), "t4", (("STAND_IN_NCCL", "0"),)),
    Case("MPI", "python ../ranks.py"),
    Case("ONNX", "cnnlab export ../model --output model.onnx"),
    Case("the hub", "python ../hub.py"),
    Case("HEIC", "python ../heic.py"),
    Case("TensorBoard", f"{TRAIN} --backend numpy --set tensorboard=true"),
]
OPTIONAL = r"cupy|nvidia|nvmath|cuda|mpi|onnx|huggingface|pillow.heif|tensorboard"
MOST_ROUNDS = 2  # MPI takes two: first mpi4py, and then a library for it


class Place:
    """A copy of the clone, and an environment with only cnnlab in it."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.clone, self.bin = folder, folder / "clone", folder / "venv/bin"
        subprocess.run(["git", "clone", "-q", stand_in.ROOT, self.clone], check=True)
        subprocess.run([sys.executable, "-m", "venv", self.bin.parent], check=True)
        self.pip("install . pytest")  # the emulator imports pytest
        for name, text in PROGRAMS.items():
            (folder / name).write_text(text)
        self.run(Case("", f"{TRAIN} --backend numpy --output ../model")).check_returncode()

    def pip(self, arguments: str) -> None:
        words = [self.bin / "pip", "-q", "--disable-pip-version-check", *shlex.split(arguments)]
        subprocess.run(words, cwd=self.clone, check=True)

    def reset(self) -> None:
        listed = subprocess.check_output([self.bin / "pip", "freeze"], text=True).splitlines()
        if names := [line.split("==")[0] for line in listed if re.match(OPTIONAL, line)]:
            self.pip(f"uninstall -y {' '.join(names)}")

    def run(self, case: Case) -> subprocess.CompletedProcess[str]:
        shutil.rmtree(here := self.folder / "here", ignore_errors=True)
        here.mkdir()
        variables = stand_in.environment(case.card) | dict(case.settings) | {"CNNLAB_OFFLINE": "1"}
        variables["PATH"] = f"{self.bin}{os.pathsep}{variables['PATH']}"
        words = shlex.split(case.command)
        return subprocess.run(words, cwd=here, env=variables, capture_output=True, text=True)


def follow(place: Place, case: Case) -> bool:
    place.reset()
    for arguments in case.breakage:
        place.pip(arguments)
    done = place.run(case)
    if not done.returncode:
        print("    it was not broken")
        return False
    for _ in range(MOST_ROUNDS):
        for arguments in advice_in(done.stderr):
            print(f"    pip {arguments}", flush=True)
            place.pip(arguments)
        if not (done := place.run(case)).returncode:
            return True
    print(done.stderr)
    return False


def advice_in(error: str) -> list[str]:
    """Ours, and not that in an error of CuPy's which we quote."""
    return list(dict.fromkeys(re.findall(r"(?:^    |[rR]un |: )pip (\w*install .*)", error, re.M)))


def main() -> int:
    failed = []
    with tempfile.TemporaryDirectory() as folder:
        place = Place(Path(folder))
        for case in (case for case in CASES if "".join(sys.argv[1:]) in case.name):
            print(case.name, flush=True)
            failed += [] if follow(place, case) else [case.name]
    print(f"FAILED: {', '.join(failed)}" if failed else "All the advice worked.")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
