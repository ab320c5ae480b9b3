"""cnnlab predict. JSON and CSV are printed as they come, so memory does not grow with the files."""

import json
import sys
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from cnnlab.cli.arguments import set_test_augment
from cnnlab.cli.printing import print_csv
from cnnlab.model import core_of, load
from cnnlab.model.image_files import predict_files
from cnnlab.support.tables import table

HEADER = ("file", "class", "probability")


def run(arguments: Namespace) -> None:
    model = load(arguments.model, arguments.backend or "auto", arguments.precision)
    set_test_augment(model, arguments)
    print(f"backend: {core_of(model).backend_note}", file=sys.stderr)
    results = predict_files(model, arguments.images, arguments.top)
    # After the last image comes an error if some could not be read. The output is whole even so.
    if arguments.json:
        _print_json(results)
    elif arguments.csv:
        print_csv(HEADER, _rows(results))
    else:
        _print_table(results)


def _print_json(results: Iterator[dict[str, Any]]) -> None:
    print("[", end="")
    try:
        for index, result in enumerate(results):
            print(",\n " * bool(index), json.dumps(result), sep="", end="")
    finally:
        print("]")


def _print_table(results: Iterator[dict[str, Any]]) -> None:
    rows = []
    try:
        for file, name, p in _rows(results):
            rows.append([file, name, f"{p:.2%}"])
    finally:
        if rows:
            print(table(HEADER, rows, left=2))


def _rows(results: Iterator[dict[str, Any]]) -> Iterator[tuple[str, str, float]]:
    for result in results:
        for guess in result["predictions"]:
            yield result["file"], guess["class"], guess["probability"]
