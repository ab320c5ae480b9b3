"""cnnlab predict. JSON and CSV are printed as they come, so memory does not grow with the files."""

import csv
import json
import sys
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from cnnlab.cli.arguments import set_test_augment
from cnnlab.model import core_of, load
from cnnlab.model.evaluation import predict_files
from cnnlab.support.tables import table

HEADER = ["file", "class", "probability"]


def run(arguments: Namespace) -> None:
    model = load(arguments.model, arguments.backend or "auto", arguments.precision)
    set_test_augment(model, arguments)
    print(f"backend: {core_of(model).backend_note}", file=sys.stderr)
    results = predict_files(model, arguments.images, arguments.top)
    if arguments.json:
        for index, result in enumerate(results):
            print(",\n " if index else "[", json.dumps(result), sep="", end="")
        print("]")
    elif arguments.csv:
        writer = csv.writer(sys.stdout, lineterminator="\n")
        for index, (file, name, p) in enumerate(_rows(results)):
            if index == 0:  # not before, so that an unreadable first file leaves no output
                writer.writerow(HEADER)
            writer.writerow([_as_text(file), _as_text(name), p])
    else:
        print(table(HEADER, [[file, name, f"{p:.2%}"] for file, name, p in _rows(results)], left=2))


def _rows(results: Iterator[dict[str, Any]]) -> Iterator[tuple[str, str, float]]:
    for result in results:
        for guess in result["predictions"]:
            yield result["file"], guess["class"], guess["probability"]


def _as_text(cell: str) -> str:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell
