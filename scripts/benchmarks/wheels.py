"""Lends a machine with no network the packages that it lacks, from the folder wheels/."""

import configparser
import json
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from urllib.parse import urlparse
from urllib.request import url2pathname

from scripts.benchmarks.stages import ROOT

FOLDER = ROOT / "wheels"
FOR_TESTS = ["hypothesis", "pytest>=8", "pytest-xdist"]


class Unavailable(Exception):
    """The message says what is wrong and what to do."""


def requirements() -> list[str]:
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg", encoding="utf-8")
    return [*setup["options"]["install_requires"].split(), *FOR_TESTS]


def fetch(python_version: str, processor: str) -> None:
    """Fills the folder for a Linux machine with that Python."""
    # pip matches a wheel's glibc version exactly, so each must be named.
    systems = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 29))]
    _pip(
        *("download", "--dest", str(FOLDER), "--only-binary=:all:"),
        *("--python-version", python_version),
        *(f"--platform={system}_{processor}" for system in systems),
        *requirements(),
    )
    for wheel in FOLDER.glob("numpy-*.whl"):  # it is large, and wherever CuPy is, so is NumPy
        wheel.unlink()


def lend(target: Path) -> list[str]:
    """Puts the missing packages in `target`, and returns them."""
    missing = [requirement for requirement in requirements() if not _installed(requirement)]
    if not missing:
        return []
    version = "{}.{}".format(*sys.version_info)
    problem = (
        f"this Python lacks {', '.join(missing)}. Install what is missing; or, on a machine with a "
        f"network, run scripts/gpu-check --fetch-wheels {version} and bring {FOLDER} along."
    )
    if not FOLDER.is_dir():
        raise Unavailable(problem)
    offline = ["install", "--no-index", "--find-links", str(FOLDER)]
    try:
        # With --target, pip overlooks what is installed. So first ask it what is really needed.
        needed = json.loads(_pip(*offline, "--dry-run", "--report", "-", *missing))["install"]
        files = [url2pathname(urlparse(item["download_info"]["url"]).path) for item in needed]
        _pip(*offline, "--no-deps", "--target", str(target), *files)
    except Unavailable as error:
        raise Unavailable(f"{problem}\n{error}") from error
    return missing


def _installed(requirement: str) -> bool:
    return any(metadata.distributions(name=re.split(r"[^\w.-]", requirement)[0]))


def _pip(*arguments: str) -> str:
    command = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check", *arguments]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", check=False)
    if done.returncode:
        raise Unavailable(f"pip failed: {done.stderr.strip()}")
    return done.stdout
