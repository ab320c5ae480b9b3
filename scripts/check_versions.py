"""Runs the tests at either end of the versions that setup.cfg declares.

python3.11 scripts/check_versions.py lowest    the oldest Python, and every package at its floor
python3.14 scripts/check_versions.py newest    the newest Python, and the newest packages

Other arguments, such as --quick, go to pytest. It installs afresh each time, so CI does not run it.
"""

import argparse
import configparser
import os
import re
import sys
from pathlib import Path

from environment import ROOT, hand_over, install, python_in

EXTRAS = ["heic", "hub", "mpi", "onnx", "tensorboard", "test"]  # all that need no GPU


def floors(setup: configparser.ConfigParser) -> list[str]:
    """`numpy==2.0` for `numpy>=2.0`, and so on."""
    lists = [setup["options"]["install_requires"]]
    lists += [setup["options.extras_require"][extra] for extra in EXTRAS]
    found = re.findall(r"^([\w-]+)>=([\d.]+)", "\n".join(lists), re.MULTILINE)
    return sorted({f"{name}=={version}" for name, version in found})


def python_for(end: str, setup: configparser.ConfigParser) -> str:
    pythons = re.findall(r"Python :: (3\.\d+)", setup["metadata"]["classifiers"])
    return pythons[0] if end == "lowest" else pythons[-1]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("end", choices=["lowest", "newest"])
    parser.add_argument("--inside", type=Path, default=ROOT, help="where to make .venv-END")
    arguments, for_pytest = parser.parse_known_args()
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg", encoding="utf-8")

    version = python_for(arguments.end, setup)
    if not sys.version.startswith(f"{version}."):
        parser.error(f"start the check of the {arguments.end} versions with Python {version}")
    folder = arguments.inside.resolve() / f".venv-{arguments.end}"
    pins = floors(setup) if arguments.end == "lowest" else []
    install(folder, ",".join(EXTRAS), *pins, afresh=True)
    os.chdir(ROOT)
    hand_over(python_in(folder), "-m", "pytest", "--quiet", *for_pytest)


if __name__ == "__main__":
    main()
