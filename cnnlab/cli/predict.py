"""cnnlab predict. JSON and CSV are printed as they come, so memory does not grow with the files."""

import json
import sys
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from cnnlab.cli.arguments import set_test_augment
from cnnlab.cli.printing import print_csv
from cnnlab.model import Model, core_of, load
from cnnlab.model.evaluation import predicts_values
from cnnlab.model.image_files import predict_files
from cnnlab.support.tables import table


def run(arguments: Namespace) -> None:
    model = load(arguments.model, arguments.backend or "auto", arguments.precision)
    set_test_augment(model, arguments)
    print(f"backend: {core_of(model).backend_note}", file=sys.stderr)
    results = predict_files(model, arguments.images, arguments.top, output=arguments.output)
    header = _header(model)
    # After the last image comes an error if some could not be read. The output is whole even so.
    if arguments.json:
        _print_json(results)
    elif arguments.csv:
        print_csv(header, _rows(results))
    else:
        _print_table(header, results)


def _print_json(results: Iterator[dict[str, Any]]) -> None:
    print("[", end="")
    try:
        for index, result in enumerate(results):
            print(",\n " * bool(index), json.dumps(result), sep="", end="")
    finally:
        print("]")


def _print_table(header: list[str], results: Iterator[dict[str, Any]]) -> None:
    rows = []
    form = ".2%" if header[-1] == "probability" else ".6g"
    try:
        for row in _rows(results):
            rows.append([cell if isinstance(cell, str) else format(cell, form) for cell in row])
    finally:
        if rows:
            print(table(header, rows, left=1 if header[1].startswith("value") else 2))


def _header(model: Model) -> list[str]:
    if core_of(model).segments:
        return ["file", "mask"]
    if not predicts_values(model):
        return ["file", "class", "probability"]
    count = core_of(model).outputs
    return ["file", *(f"value {n + 1}" if count > 1 else "value" for n in range(count))]


def _rows(results: Iterator[dict[str, Any]]) -> Iterator[list[Any]]:
    for result in results:
        if "predictions" in result:
            yield from ([result["file"], *guess.values()] for guess in result["predictions"])
        else:
            yield [result["file"], *result.get("values", [result.get("mask")])]
