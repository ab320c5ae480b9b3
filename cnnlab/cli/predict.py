"""cnnlab predict"""

import csv
import json
import sys
from argparse import Namespace
from pathlib import Path

from cnnlab.evaluation import classify_files
from cnnlab.model import load
from cnnlab.options import Count, checked
from cnnlab.tables import table


def run(arguments: Namespace) -> None:
    top = checked("--top", Count, arguments.top)
    model = load(arguments.model, arguments.backend or "auto", arguments.precision)
    print(f"backend: {model._backend_note}", file=sys.stderr)
    results = list(classify_files(model, [Path(name) for name in arguments.images], top))
    if arguments.json:
        print(json.dumps(results, indent=2))
        return
    header = ["file", "class", "probability"]
    rows = [
        (result["file"], guess["class"], guess["probability"])
        for result in results
        for guess in result["predictions"]
    ]
    if arguments.csv:
        writer = csv.writer(sys.stdout, lineterminator="\n")
        writer.writerows([header, *((_as_text(file), _as_text(name), p) for file, name, p in rows)])
    else:
        print(table(header, [[file, name, f"{p:.2%}"] for file, name, p in rows], left=2))


def _as_text(cell: str) -> str:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell
