"""The verbs that run a saved model: evaluate and predict."""

import json
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from cnnlab.cli.arguments import overrides, set_test_augment
from cnnlab.config.reader import read_value
from cnnlab.model import evaluation
from cnnlab.model.core import ModelCore
from cnnlab.model.prediction import predict_images
from cnnlab.model.saved_data import load_with_split
from cnnlab.support.log import tell_notes
from cnnlab.support.options import Number, checked
from cnnlab.support.text import csv_line, printable, show_share, table
from cnnlab.tasks import Task
from cnnlab.tasks.base import CLASS_SCORES, Cells
from cnnlab.tasks.scores import TITLES, show_score
from cnnlab.training.progress import show_scores

# ---- cnnlab evaluate ----


def run_evaluate(arguments: Namespace) -> None:
    chosen = load_with_split(arguments.model, overrides(arguments), arguments.split)
    core, samples, origins, copies = chosen
    set_test_augment(core, arguments)
    print(f"backend: {core.backend_note}", file=sys.stderr)
    if arguments.csv:
        header, *rows = evaluation.worst_first(core, samples, origins)
        _print_csv(header, rows)
        return
    answers = evaluation.score(core, samples, arguments.split)
    scores = evaluation.as_json(answers, copies)
    if arguments.split == "validation" and core.preprocessing.thresholds:
        tell_notes([evaluation.FLATTERED])
    if arguments.json:
        print(json.dumps(scores, indent=2))
    else:
        _print_scores(scores, answers.task)


def _print_scores(scores: dict[str, Any], task: Task) -> None:
    print(f"{show_scores(scores, also=task.score_names)} on {scores['samples']:,} samples")
    if scores["columns"]:
        names = task.score_names
        rows = [
            [row["column"], *(show_score(name, row[name]) for name in names)]
            for row in scores["columns"]
        ]
        print(table(["column", *(TITLES[name] for name in names)], rows))
    if scores["classes"]:
        shares = {key: title for key, title in CLASS_SCORES.items() if key in scores["classes"][0]}
        rows = [
            [row["class"], *(show_share(row[key]) for key in shares), f"{row['samples']:,}"]
            for row in scores["classes"]
        ]
        print(table(["class", *shares.values(), task.unit], rows))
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
    if arguments.threshold is not None:
        given = checked("--threshold", Number, read_value(arguments.threshold, "--threshold"))
        core.task.set_thresholds(given, "--threshold")
    print(f"backend: {core.backend_note}", file=sys.stderr)
    results = predict_images(
        core, arguments.images, arguments.top, arguments.output, arguments.overlay
    )
    task = core.task
    header = ["file", *task.header()]
    rows = ([result["file"], *cells] for result in results for cells in task.rows(result))
    # After the last image comes an error if some could not be read. The output is whole even so.
    if arguments.json:
        _print_json(results)
    elif arguments.csv:
        _print_csv(header, rows)
    else:
        _print_table(header, rows, ".2%" if "probability" in task.columns else ".6g")


def _print_json(results: Iterator[dict[str, Any]]) -> None:
    print("[", end="")
    try:
        for index, result in enumerate(results):
            print(",\n " if index else "", json.dumps(result), sep="", end="")
    finally:
        print("]")


def _print_table(header: list[str], rows: Iterable[Cells], form: str) -> None:
    lines = []
    try:
        for row in rows:
            lines.append([cell if isinstance(cell, str) else format(cell, form) for cell in row])
    finally:
        if lines:
            print(table(header, lines, left=sum(isinstance(cell, str) for cell in row)))


# ---- What both share ----


def _print_csv(header: Sequence[str | float], rows: Iterable[Sequence[str | float]]) -> None:
    print(csv_line(header))
    for row in rows:
        print(printable(csv_line(row)) if sys.stdout.isatty() else csv_line(row))
