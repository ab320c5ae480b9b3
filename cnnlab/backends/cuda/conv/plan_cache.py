"""Keeps the tuner's winners between runs. Losing them costs only the time to find them again."""

import hashlib
import json
import os
from pathlib import Path

from cnnlab.backends.cuda.runtime import source
from cnnlab.backends.cuda.runtime.device import Device
from cnnlab.support.errors import Error
from cnnlab.support.files import write_atomically
from cnnlab.support.log import warn

MAX_BYTES = 1 << 24  # room for over 100,000 plans


def path_for(device: Device) -> Path:
    """Another card, compiler or kernel would give other times, so each has a file of its own."""
    import pooch

    kernels = [file.read_bytes() for file in source.files().values()]
    machine = repr((device.name, device.multiprocessors, device.versions())).encode()
    name = hashlib.sha256(b"".join([machine, *kernels])).hexdigest()[:16]
    return Path(
        os.environ.get("CNNLAB_PLANS") or pooch.os_cache("cnnlab") / "plans", f"{name}.json"
    )


def read(path: Path) -> dict[str, str]:
    """The name of each problem's plan. The tuner takes one only if it is among its candidates."""
    try:
        with path.open("rb") as file:
            return {**json.loads(file.read(MAX_BYTES))}
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError, TypeError, RecursionError):
        warn(f"note: the tuned plans in {path} cannot be read, so they are left aside.")
        return {}


def write(path: Path, plans: dict[str, str]) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, json.dumps(plans, indent=0).encode())
    except (OSError, Error):
        warn(f"note: the tuned plans cannot be kept in {path.parent}. CNNLAB_PLANS names a folder.")
