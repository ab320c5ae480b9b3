"""The verbs that run a saved model: evaluate and predict."""

import json
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from cnnlab.cli.arguments import overrides, set_test_augment
from cnnlab.model.core import ModelCore
from cnnlab.model.evaluation import predicts_values, score
from cnnlab.model.image_files import predict_images
from cnnlab.model.sample_losses import COLUMNS, worst_first
from cnnlab.model.splits import load_with_split
from cnnlab.support.text import csv_line, printable, show_share, table
from cnnlab.training.progress import show_scores

# ---- cnnlab evaluate ----


def run_evaluate(arguments: Namespace) -> None:
    core, samples, origins = load_with_split(arguments.model, overrides(arguments), arguments.split)
    set_test_augment(core, arguments)
    print(f"backend: {core.backend_note}", file=sys.stderr)
    if arguments.csv:
        _print_csv(COLUMNS, worst_first(core, samples, origins))
        return
    scores = score(core, samples, arguments.split)
    if arguments.json:
        print(json.dumps(scores, indent=2))
        return
    headline = show_scores(scores["loss"], scores["accuracy"], scores.get("plain_accuracy"))
    if "mean_iou" in scores:
        headline += f", mean IoU {show_share(scores['mean_iou'])}"
    print(f"{headline} on {scores['samples']:,} samples")
    if scores["classes"]:
        shares = {"precision": "precision", "recall": "recall", "f1": "F1"}
        shares |= {"iou": "IoU"} if "mean_iou" in scores else {}
        rows = [
            [row["class"], *(show_share(row[key]) for key in shares), f"{row['samples']:,}"]
            for row in scores["classes"]
        ]
        print(table(["class", *shares.values(), "pixels" if "iou" in shares else "samples"], rows))
    mistakes = scores["misclassified"]
    if mistakes:
        rows = [
            [m["file"], m["class"], m["predicted"], f"{m['probability']:.2%}"] for m in mistakes
        ]
        print(f"\n{table(['misclassified', 'class', 'taken for', 'probability'], rows, left=3)}")


# ---- cnnlab predict ----


def run_predict(arguments: Namespace) -> None:
    """JSON and CSV are printed as they come, so memory does not grow with the files."""
    core = ModelCore.load(arguments.model, arguments.backend or "auto", arguments.precision)
    set_test_augment(core, arguments)
    print(f"backend: {core.backend_note}", file=sys.stderr)
    results = predict_images(core, arguments.images, arguments.top, arguments.output)
    header = _header(core)
    # After the last image comes an error if some could not be read. The output is whole even so.
    if arguments.json:
        _print_json(results)
    elif arguments.csv:
        _print_csv(header, _rows(results))
    else:
        _print_table(header, results)


def _print_json(results: Iterator[dict[str, Any]]) -> None:
    print("[", end="")
    try:
        for index, result in enumerate(results):
            print(",\n " if index else "", json.dumps(result), sep="", end="")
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


def _header(core: ModelCore) -> list[str]:
    if core.segments:
        return ["file", "mask"]
    if not predicts_values(core):
        return ["file", "class", "probability"]
    count = core.outputs
    return ["file", *(f"value {n + 1}" if count > 1 else "value" for n in range(count))]


def _rows(results: Iterator[dict[str, Any]]) -> Iterator[list[Any]]:
    for result in results:
        if "predictions" in result:
            yield from ([result["file"], *guess.values()] for guess in result["predictions"])
        else:
            yield [result["file"], *result.get("values", [result.get("mask")])]


# ---- What both share ----


def _print_csv(header: Sequence[str], rows: Iterable[Sequence[str | float]]) -> None:
    print(csv_line(header))
    for row in rows:
        print(printable(csv_line(row)) if sys.stdout.isatty() else csv_line(row))
