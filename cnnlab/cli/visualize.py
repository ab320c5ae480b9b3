"""cnnlab visualize"""

import sys
from argparse import Namespace
from pathlib import Path

from cnnlab.model import load
from cnnlab.report.visualize import visualize
from cnnlab.support.errors import InputError
from cnnlab.support.text import printable


def run(arguments: Namespace) -> None:
    if arguments.output is None:
        raise InputError("--output is missing. Name a folder for the pictures: --output pictures.")
    model = load(arguments.model, "numpy", "fp32")  # one image needs no GPU
    done = visualize(model, Path(arguments.image), Path(arguments.output))
    height, width = done.heat.shape
    print(f"Grad-CAM weighs the {height}×{width} maps of {done.layer}", file=sys.stderr)
    if not done.heat.any():
        print("no place in them speaks for the answer, so the overlay is even", file=sys.stderr)
    print(printable(done.answer), *done.files, sep="\n")
