"""cnnlab evaluate"""

import json
import sys
from argparse import Namespace

from cnnlab.cli.arguments import overrides, set_test_augment
from cnnlab.cli.printing import print_csv
from cnnlab.model import core_of
from cnnlab.model.evaluation import score
from cnnlab.model.sample_losses import COLUMNS, worst_first
from cnnlab.model.splits import load_with_split
from cnnlab.support.tables import show_share, table
from cnnlab.training.progress import show_scores


def run(arguments: Namespace) -> None:
    model, samples, origins = load_with_split(
        arguments.model, overrides(arguments), arguments.split
    )
    set_test_augment(model, arguments)
    print(f"backend: {core_of(model).backend_note}", file=sys.stderr)
    if arguments.csv:
        print_csv(COLUMNS, worst_first(model, samples, origins))
        return
    scores = score(model, samples, arguments.split)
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
