"""The report's sections on the model's answers: which are wrong, and how."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from cnnlab.model.core import ModelCore
from cnnlab.report import charts, gallery, masks, pictures
from cnnlab.report.markup import Html, folded, image, join, name, section, table, tag, tiles
from cnnlab.support.files import remove
from cnnlab.support.text import printable
from cnnlab.tasks import Answers, Task
from cnnlab.tasks.base import CLASS_SCORES
from cnnlab.tasks.masks import MaskCard
from cnnlab.tasks.scorecards import RankingCard, by_class, labels_from
from cnnlab.tasks.scores import (
    TITLES,
    auc,
    average_precision,
    precision_recall_curve,
    roc_curve,
    show_score,
)

FEW_CLASSES = 20  # up to here a table of every class, or of every pair, can be read
SHORT_LIST = 10
MISTAKES = 16
MOST_BARS = 4  # in a row of a table, which more would make too wide
NAMED_CURVES = 6  # where there are more than colours
FAINT_CURVES = 30
CURVE_PIXELS = 800


def sections(core: ModelCore, answers: Answers, split: str, figures: Path | None) -> list[Html]:
    """`split` says in words which samples were answered."""
    makers = {
        "confusion": _confusion,
        "each_class": _each_class,
        "curves": _curves,
        "mistakes": _mistakes,
        "wrong_tags": _wrong_tags,
        "masks": _masks,
        "pixel_confusion": _pixel_confusion,
        "regression": _regression,
    }
    return [makers[one](core, answers, split, figures) for one in answers.task.sections]


def _class(label: int, text: str) -> Html:
    """A class's label and name. The label is what identifies it in a crowded figure."""
    return name(text) if text == str(label) else join([tag("span.label", str(label)), name(text)])


# ---- The confusion matrix ----


def _confusion(core: ModelCore, answers: Answers, split: str, figures: Path | None) -> Html:
    labels = labels_from(answers.y)
    guesses = labels_from(answers.predictions)
    # Only the cells that are not empty: with 1,000 classes, nearly all of the million are.
    classes = len(answers.task.names)
    places, counts = np.unique(labels.astype(np.int64) * classes + guesses, return_counts=True)
    cells = np.column_stack(np.divmod(places, classes))
    return _confusion_section(answers.task, cells, counts, split, figures)


def _pixel_confusion(core: ModelCore, answers: Answers, split: str, figures: Path | None) -> Html:
    matrix = cast(MaskCard, answers.card).confusion
    return _confusion_section(answers.task, np.argwhere(matrix), matrix[matrix > 0], split, figures)


def _confusion_section(
    task: Task, cells: np.ndarray, counts: np.ndarray, split: str, figures: Path | None
) -> Html:
    """Each of the `cells` is a true class and a predicted one."""
    names = task.names
    shares = counts / np.bincount(cells[:, 0], counts)[cells[:, 0]]
    if len(names) <= FEW_CLASSES:
        all_counts = np.zeros((len(names), len(names)), int)
        all_counts[tuple(cells.T)] = counts
        all_shares = all_counts / all_counts.sum(axis=1, keepdims=True).clip(1)
        pictures.save(figures, "confusion", charts.confusion_matrix(all_counts, all_shares, names))
        body = _confusion_table(all_counts, all_shares, names)
    else:
        png = pictures.save(figures, "confusion", charts.confusion_dots(cells, shares, len(names)))
        body = tag("div.pair", image(png, "confusion matrix"), _commonest(cells, counts, task))
    explanation = (
        f"On {split}. Each row is a true class, and each column is what the model took it for, "
        "so the right answers lie on the diagonal. Bluer is a larger share of the row."
    )
    return section("Confusion matrix", explanation, body)


def _confusion_table(counts: np.ndarray, shares: np.ndarray, names: Sequence[str]) -> Html:
    names_fit = sum(map(len, names)) <= 32  # across a phone
    heads = [tag("th", text if names_fit else str(k), title=text) for k, text in enumerate(names)]
    rows = [
        tag("tr", tag("th", _class(k, text)), *map(_confusion_cell, counts[k], shares[k]))
        for k, text in enumerate(names)
    ]
    header = tag("thead", tag("tr", tag("th", "true\N{NBSP}↓ predicted\N{NBSP}→"), *heads))
    return tag("div.scroll", tag("table.confusion", header, tag("tbody", *rows)))


def _confusion_cell(count: int, share: float) -> Html:
    style = f"background:color-mix(in srgb, var(--blue) {share:.0%}, var(--paper))"
    style += ";color:var(--paper)" if share > 0.65 else ""
    return tag("td", _short(count), style=style, title=f"{count:,}, or {share:.1%} of the row")


def _short(count: int) -> str:
    """Pixels run into millions, which would make the table too wide to read."""
    if count < 10_000:
        return f"{count:,}"
    return f"{count / 1e3:.0f}k" if count < 999_500 else f"{count / 1e6:,.1f}M"


def _commonest(cells: np.ndarray, counts: np.ndarray, task: Task) -> Html:
    names = task.names
    wrong = np.flatnonzero(cells[:, 0] != cells[:, 1])
    worst = wrong[np.argsort(-counts[wrong], kind="stable")[:SHORT_LIST]]
    rows = [[*(_class(k, names[k]) for k in cells[i]), f"{counts[i]:,}"] for i in worst]
    if not rows:
        return Html()
    listed = table(["true class", "predicted", task.unit], rows)
    return tag("div", tag("h3", "The commonest confusions"), listed)


# ---- Precision, recall and F1 ----


def _each_class(core: ModelCore, answers: Answers, split: str, figures: Path | None) -> Html:
    scores = answers.task.class_scores(answers)
    shares = {key: title for key, title in CLASS_SCORES.items() if key in scores[0]}
    show = _share_with_bar if len(shares) <= MOST_BARS else _share
    rows = [
        [_class(label, row["class"]), *(show(row[key]) for key in shares), f"{row['samples']:,}"]
        for label, row in enumerate(scores)
    ]
    present = [label for label, row in enumerate(scores) if row["samples"]]
    means = ["" if key == "threshold" else show(_mean(scores, key)) for key in shares]
    header = ["class", *shares.values(), answers.task.unit]
    body = table(header, rows, ["mean", *means, ""])
    if len(rows) > FEW_CLASSES:
        hardest = sorted(present, key=lambda label: scores[label]["f1"])[:SHORT_LIST]
        short = table(header, [rows[label] for label in hardest])
        everything = folded(f"All {len(rows):,} classes", body)
        body = join([tag("h3", "The hardest classes"), short, everything])
    explanation = (
        f"On {split}. Precision: of the samples taken for a class, the share that belong to it. "
        "Recall: of those that belong to it, the share taken for it. F1 is their harmonic mean."
    )
    if "iou" in shares:
        explanation += (
            " Each pixel is a sample. IoU, intersection over union, is the pixels that both masks "
            "give the class, as a share of those that either does."
        )
    if "threshold" in shares:
        explanation += " A tag is given where its probability is above its threshold."
        unknown = np.isnan(answers.y).sum()
        explanation += f" Unknown tags, {unknown:,} in all, count for nothing." if unknown else ""
    return section("Each class", explanation, body)


def _mean(scores: list[dict[str, Any]], key: str) -> float:
    """Over the classes that have samples. For F1 and IoU, one that is only predicted counts too."""
    rows = [
        row for row in scores if row[key] is not None and (row["samples"] or key in ("f1", "iou"))
    ]
    return sum(row[key] for row in rows) / max(len(rows), 1)


def _share(share: float | None) -> str:
    return "n/a" if share is None else f"{share:.1%}"


def _share_with_bar(share: float | None) -> str:
    return join([_share(share), tag("span.bar", style=f"--share:{share or 0:.0%}")])


# ---- ROC and precision-recall curves ----


def _curves(core: ModelCore, answers: Answers, split: str, figures: Path | None) -> Html:
    title = "ROC and precision-recall curves"
    card = cast(RankingCard, answers.card)
    task = answers.task
    precisions = {
        k: average_precision(has, p)
        for k, (has, p) in enumerate(card.questions())
        if has.any() and not has.all()
    }
    if not precisions:
        return section(title, f"There are none, as no class is both present and absent in {split}.")
    named, faint, words = _choose_curves(precisions, answers)
    thresholds = task.thresholds
    rocs = []
    precision_recalls = []
    for k, (has, p) in enumerate(card.questions()):
        if k in named or k in faint:
            label = charts.drawable(task.names[k], k) if k in named else ""
            roc, steps = both_curves(has, p, label, thresholds[k] if thresholds else None)
            rocs.append(roc)
            precision_recalls.append(steps)
    plots = {
        "roc": charts.unit_curves(rocs, "false positive rate", "recall", has_chance=True),
        "precision_recall": charts.unit_curves(precision_recalls, "recall", "precision", False),
    }
    alts = "ROC curves", "precision-recall curves"
    shown = map(image, (pictures.offer(figures, *one) for one in plots.items()), alts)
    explanation = (
        f"On {split}. Each curve follows one class as the threshold on its probability falls. The "
        f"areas below them are the AUC and the average precision (AP). {words}"
    )
    explanation += " A dot marks each tag's threshold." if thresholds else ""
    return section(title, explanation, tag("div.pair", *shown))


def _choose_curves(
    precisions: dict[int, float], answers: Answers
) -> tuple[list[int], list[int], str]:
    """The classes to draw in colour, those to draw faintly, and a sentence that says which."""
    if answers.task.has_labels and len(answers.task.names) == 2:
        rarer = int(labels_from(answers.y).mean() <= 0.5)
        return [rarer], [], "Two classes pose one question, so only the rarer is drawn."
    missing = len(answers.task.names) - len(precisions)
    words = f"A class that no sample has, or all do, has none: {missing:,} here." if missing else ""
    if len(precisions) <= len(charts.COLOURS):
        return list(precisions), [], words
    hardest_first = sorted(precisions, key=precisions.__getitem__)
    others = hardest_first[NAMED_CURVES:]
    faint = [others[index] for index in gallery.evenly(len(others), FAINT_CURVES)]
    some = "the others" if len(faint) == len(others) else f"{len(faint)} others, from hard to easy,"
    words += f" The {NAMED_CURVES} with the lowest AP are named, and {some} are grey."
    return hardest_first[:NAMED_CURVES], faint, words


def both_curves(
    has: np.ndarray, p: np.ndarray, label: str, threshold: float | None
) -> tuple[charts.Curve, charts.Curve]:
    """The ROC and the precision-recall curve, each with the point of p > threshold."""
    false_rate, true_rate, _ = roc_curve(has, p)
    precision, recall, _ = precision_recall_curve(has, p)
    # Steps, each of which keeps its precision until the next recall: their area is the AP.
    steps = np.append(recall, 0).repeat(2)[1:-1], precision.repeat(2)
    roc = charts.Curve(label and f"{label}: AUC {auc(has, p):.1%}", _thinned(false_rate, true_rate))
    other = charts.Curve(label and f"{label}: AP {average_precision(has, p):.1%}", _thinned(*steps))
    if threshold is None:
        return roc, other
    taken = p > np.float64(threshold)
    found = taken[has].mean()
    mark = (found, has[taken].mean()) if taken.any() else None
    return roc._replace(mark=(taken[~has].mean(), found)), other._replace(mark=mark)


def _thinned(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The points (N, 2), without those that lie in the same pixel as the one before."""
    moves = np.diff(np.rint(CURVE_PIXELS * x)) != 0
    moves |= np.diff(np.rint(CURVE_PIXELS * y)) != 0
    kept = np.append(True, moves)
    return np.column_stack([x[kept], y[kept]])


# ---- The most confident mistakes ----


class Mistake(NamedTuple):
    row: int  # in its split
    true: int
    guess: int
    confidence: str
    origin: str  # its file, or else its row in words


def _mistakes(core: ModelCore, answers: Answers, split: str, figures: Path | None) -> Html:
    title = "The most confident mistakes"
    names = answers.task.names
    labels = labels_from(answers.y)
    guesses = labels_from(answers.predictions)
    confidence = by_class(answers.predictions).max(axis=1)
    wrong = np.flatnonzero(guesses != labels)
    if not len(wrong):
        if figures is not None:
            remove(figures / "mistakes.png")  # an earlier report's
        return section(title, f"The model makes no mistake on {split}.")
    worst = wrong[np.argsort(-confidence[wrong], kind="stable")[:MISTAKES]]
    # Under the quadratic loss an output is no probability: it may well pass 1.
    form = ".0%" if core.loss.gives_probabilities else ".2f"
    origins = _origins(answers, worst)
    mistakes = [
        Mistake(i, labels[i], guesses[i], format(confidence[i], form), origin)
        for i, origin in zip(worst, origins, strict=True)
    ]
    if answers.x.ndim == 4:
        body = _mistake_pictures(mistakes, pictures.of_images(answers.x[worst]), names, figures)
    else:
        rows = [
            [str(row), _class(true, names[true]), _class(guess, names[guess]), sure]
            for row, true, guess, sure, _ in mistakes
        ]
        body = table(["sample", "true class", "predicted", "confidence"], rows)
    explanation = (
        f"On {split}, {len(wrong):,} of {len(labels):,} answers are wrong. The model was surest "
        "of these. Each gives the true class, then the answer and the confidence in it."
    )
    return section(title, explanation, body)


def _wrong_tags(core: ModelCore, answers: Answers, split: str, figures: Path | None) -> Html:
    names = answers.task.names
    title = "The most confident mistakes"
    p = answers.predictions
    has = answers.y > 0.5
    is_wrong = ((p > np.array(answers.task.thresholds)) != has) & ~np.isnan(answers.y)
    wrong = np.flatnonzero(is_wrong.any(axis=1))
    if not len(wrong):
        return section(title, f"The model gives every sample of {split} exactly its tags.")
    errors = np.abs(p - has) * is_wrong
    worst = wrong[np.argsort(-errors.max(axis=1)[wrong], kind="stable")[:MISTAKES]]
    cards = []
    for row, origin in zip(worst, _origins(answers, worst), strict=True):
        lines = [
            tag("div", "missed " if has[row, k] else "added ", name(names[k]), f" {p[row, k]:.0%}")
            for k in np.argsort(-errors[row], kind="stable")[:SHORT_LIST]
            if is_wrong[row, k]
        ]
        shown = list(pictures.of_images(answers.x[row : row + 1])) if answers.x.ndim == 4 else []
        cards.append(_card(origin, lines, [pictures.resized(one, 192) for one in shown]))
    explanation = (
        f"On {split}, {len(wrong):,} of {len(p):,} samples have a tag missed or added. The "
        "accuracy counts each tag's yes or no. These give the model's probability of the tag."
    )
    return section(title, explanation, tag("div.gallery.tags", *cards))


def _masks(core: ModelCore, answers: Answers, split: str, figures: Path | None) -> Html:
    origins = _origins(answers, np.arange(len(answers.y)))
    return masks.overlays(core, answers, origins, split, figures)


def _card(origin: str, lines: Sequence[Html], photos: list[np.ndarray]) -> Html:
    """A sample's photo, if it has one, above some lines on it."""
    shown = [image(pictures.as_png(photo), origin) for photo in photos]
    caption = tag("figcaption", *lines, tag("bdi.origin", printable(origin)))
    return tag("figure", *shown, caption, title=origin)


def _origins(answers: Answers, rows: np.ndarray) -> list[str]:
    """A file is named from the folder that holds all of the split's."""
    if not answers.files:
        return [f"sample {row}" for row in rows]
    top = os.path.commonpath([file.parent for file in answers.files])
    return [answers.files[row].relative_to(top).as_posix() for row in rows]


def _mistake_pictures(
    mistakes: list[Mistake], images: np.ndarray, names: Sequence[str], figures: Path | None
) -> Html:
    shown = [pictures.resized(picture, 192) for picture in images]
    cards = []
    captions = []
    for picture, (_, true, guess, sure, origin) in zip(shown, mistakes, strict=True):
        lines = tag("div", "is ", name(names[true])), tag("div", f"{sure} ", name(names[guess]))
        cards.append(_card(origin, lines, [picture]))
        truth, answer = (charts.drawable(names[label], label) for label in (true, guess))
        captions.append(f"is {truth}\n{sure} {answer}")
    pictures.save(figures, "mistakes", charts.captioned(shown, captions))
    return tag("div.gallery", *cards)


# ---- Regression ----


def _regression(core: ModelCore, answers: Answers, split: str, figures: Path | None) -> Html:
    targets = answers.y.reshape(len(answers.y), -1).astype(np.float64)
    titles = {
        "r2": "variance explained, R²",
        "rmse": "root mean square error",
        "mae": "mean absolute error",
    }
    known = {key: title for key, title in titles.items() if answers.scores[key] is not None}
    numbers = {title: show_score(key, answers.scores[key]) for key, title in known.items()}
    if core.network.output_shape == core.network.input_shape and answers.x.ndim == 4:
        return gallery.reconstructions(answers, numbers, split, figures)
    png = charts.predictions_against_targets(targets, answers.predictions)
    plots = [image(pictures.save(figures, "predictions", png), "predictions against targets")]
    if core.network.input_shape == (1,):
        png = _fitted_curve(core, answers)
        plots.append(image(pictures.save(figures, "fit", png), "the fitted curve"))
    explanation = f"On {split}. A perfect model would put every point on the dashed line."
    body = tiles(numbers), tag("div.pair", *plots), _each_column(answers)
    return section("Predictions", explanation, *body)


def _each_column(answers: Answers) -> Html:
    keys = answers.task.score_names
    rows = [
        [name(row["column"]), *(show_score(key, row[key]) for key in keys)]
        for row in answers.task.column_scores(answers)
    ]
    body = table(["value", *(TITLES[key] for key in keys)], rows) if len(rows) > 1 else Html()
    return folded(f"All {len(rows):,} values", body) if len(rows) > FEW_CLASSES else body


def _fitted_curve(core: ModelCore, answers: Answers) -> bytes:
    grid = np.linspace(float(answers.x.min()), float(answers.x.max()), 400)
    unit = 255 if answers.x.dtype == np.uint8 else 1  # the model divides only uint8 by itself
    curve = core.predict(grid[:, None] / unit)
    return charts.fitted_curve(answers.x.ravel(), answers.y, grid, curve)
