"""Makes a virtual environment in the clone, and runs its Python. The other scripts build on this.

It needs only the standard library, and an old Python must get far enough to be told that it is old.
"""

import os
import re
import signal
import subprocess
import sys
import zlib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
WINDOWS = sys.platform == "win32"


def cuda_extra() -> str:
    """The extra that suits this machine's NVIDIA driver and card, or "" if there is none."""
    question = ["nvidia-smi", "--query-gpu=driver_version,compute_cap", "--format=csv,noheader"]
    try:
        answer = subprocess.check_output(question, stderr=subprocess.DEVNULL, encoding="utf-8")
    except (OSError, subprocess.CalledProcessError):
        return ""
    card = re.match(r"(\d+)[\d.]*, *(\d+\.\d+)", answer)
    # CUDA 13 needs driver 580 and a card from Turing (7.5) on.
    return "cuda13" if card and int(card[1]) >= 580 and float(card[2]) >= 7.5 else "cuda12"


def python_in(folder: Path) -> Path:
    return folder / ("Scripts/python.exe" if WINDOWS else "bin/python")


def _checksum() -> int:
    """Of all that an install depends on: the list of packages, and the kernels that it builds."""
    patterns = ["setup.*", "cnnlab/backends/cpu/build.py", "kernels/cpu/*.cpp", "kernels/cpu/*.h"]
    files = [file for pattern in patterns for file in sorted(ROOT.glob(pattern))]
    return zlib.crc32(b"".join(os.fsencode(file.name) + file.read_bytes() for file in files))


def prepare(name: str, *extras: str) -> Path:
    """Installs cnnlab in the folder `name`, unless that is done already, and gives its Python."""
    folder, listed = ROOT / name, ",".join(extras).strip(",")
    stamp = folder / "installed"
    wanted = f"{str(ROOT)!a} {listed} {_checksum()}"
    had = stamp.read_text(encoding="ascii", errors="replace") if stamp.exists() else ""
    if had != wanted:
        # Two CuPys spoil each other, and pip removes neither. So a change of CUDA starts afresh.
        cuda = re.search(r"[ ,]cuda1\d ", had)
        install(folder, listed, afresh=cuda is not None and cuda[0] not in wanted)
        stamp.write_text(wanted, encoding="ascii")
    return python_in(folder)


def install(folder: Path, extras: str, *pins: str, afresh: bool) -> None:
    if sys.version_info < (3, 11):  # noqa: UP036 (any Python may start these scripts)
        print(
            f"cnnlab needs Python 3.11 or later, and this is {sys.version.split()[0]}. Start the "
            ".py script with a newer one, or name one for a shell script, as in PYTHON=python3.12",
            file=sys.stderr,
        )
        sys.exit(2)
    brackets = f"[{extras}]" if extras else ""
    print(f"Installing cnnlab{brackets} in {folder}", file=sys.stderr, flush=True)
    _step(sys.executable, "-m", "venv", *(["--clear"] if afresh else []), str(folder))
    pip = [str(python_in(folder)), "-m", "pip", "install", "--quiet"]
    _step(*pip, "--editable", f"{ROOT}{brackets}", *pins)


def _step(*command: str) -> None:
    """A step that fails has said why, so a traceback would only hide that."""
    status = subprocess.call(command, stdout=sys.stderr)
    if status:
        sys.exit(status)


def hand_over(python: Path, *arguments: str) -> None:
    """Ends this script by running `python`, which gets the signals and gives the exit status."""
    command = [str(python), *arguments]
    if WINDOWS:
        # There, exec would give the prompt back at once. Ctrl-C reaches both processes, and
        # this one must wait while the other saves its run.
        signal.signal(signal.SIGINT, lambda *_: None)
        sys.exit(subprocess.call(command))
    os.execv(command[0], command)


if __name__ == "__main__":  # for environment.sh
    print({"cuda_extra": cuda_extra, "prepare": prepare}[sys.argv[1]](*sys.argv[2:]))
