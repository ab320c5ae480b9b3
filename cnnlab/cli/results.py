"""The verbs that show what training made: compare, report and visualize."""

import json
import sys
from argparse import Namespace
from pathlib import Path

from cnnlab.model.core import ModelCore
from cnnlab.report.comparison import compare, write_comparison
from cnnlab.report.record import read_record
from cnnlab.report.visualize import visualize
from cnnlab.support.errors import Error, InputError, RunError
from cnnlab.support.files import as_path
from cnnlab.support.text import printable

# ---- cnnlab compare ----


def run_compare(arguments: Namespace) -> None:
    comparison = compare(arguments.runs)
    if arguments.output is not None:
        page = as_path(arguments.output)
        if page.suffix.lower() not in (".html", ".htm"):
            raise InputError(f"--output {page}: the page's name must end in .html.")
        write_comparison(comparison, page)
    print(json.dumps(comparison.as_dict(), indent=2, default=str) if arguments.json else comparison)


# ---- cnnlab report ----


def run_report(arguments: Namespace) -> None:
    record = read_record(Path(arguments.run))
    for notice in record.notices:
        print(f"warning: {notice}", file=sys.stderr)
    try:
        from cnnlab.report.page import write_report

        page = write_report(record)
    except Error:
        raise
    except Exception as error:
        raise RunError(f"the report cannot be drawn: {error!r}.") from error
    print(page)


# ---- cnnlab visualize ----


def run_visualize(arguments: Namespace) -> None:
    if arguments.output is None:
        raise InputError("--output is missing. Name a folder for the pictures: --output pictures.")
    core = ModelCore.load(arguments.model, "numpy", "fp32")  # one image needs no GPU
    done = visualize(core, Path(arguments.image), Path(arguments.output))
    height, width = done.heat.shape
    print(f"Grad-CAM weighs the {height}×{width} maps of {done.layer}", file=sys.stderr)
    if not done.heat.any():
        print("no place in them speaks for the answer, so the overlay is even", file=sys.stderr)
    print(printable(done.answer), *done.files, sep="\n")
