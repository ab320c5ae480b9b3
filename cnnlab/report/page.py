"""A run's report.html: one page that needs no other file, with its figures beside it as PNG."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike

from cnnlab.config import Config
from cnnlab.data.dataset import Dataset
from cnnlab.data.download import data_folder
from cnnlab.formats.run_folder import EARLIER_REPORT, FIGURES, REPORT, REPORT_TITLE
from cnnlab.model.core import ModelCore
from cnnlab.model.evaluation import FLATTERED, examine, require_finite
from cnnlab.model.summary import COUNTS, HEADER, Summary
from cnnlab.report import charts, gallery, pictures, scores
from cnnlab.report.markup import (
    Html,
    image,
    name,
    save_page,
    section,
    table,
    tag,
    tiles,
    write_page,
)
from cnnlab.report.record import LEFT_OUT, Record
from cnnlab.report.runs import chosen_row, is_epoch
from cnnlab.support.errors import InputError, under
from cnnlab.support.files import write_atomically
from cnnlab.support.log import warn
from cnnlab.support.options import as_yaml
from cnnlab.support.text import without_folders
from cnnlab.tasks import Answers
from cnnlab.tasks.scores import TITLES, show_score
from cnnlab.training.history import Row, at_its_best, best_epoch

MOST_TRAINING_SAMPLES = 2000  # to score, in a run that holds none out


def write_report(record: Record) -> Path:
    page = record.folder / REPORT
    if record.dataset is None:
        _keep_fuller_report(page)
    write_page(page, record.config.name + REPORT_TITLE, _parts(record, record.folder / FIGURES))
    return page


def _keep_fuller_report(page: Path) -> None:
    """What it shows of the data cannot be drawn again while that is gone."""
    content = page.read_bytes() if page.is_file() else b""
    if content and LEFT_OUT.encode() not in content:
        write_atomically(page.with_name(EARLIER_REPORT), content)
        warn(f"note: the earlier report shows more, and is kept as {EARLIER_REPORT}")


def write_model_report(
    core: ModelCore,
    x: ArrayLike,
    y: ArrayLike,
    page: Path,
    history: Sequence[Row] | None,
) -> None:
    """The page for a model without a run, scored on those samples. It writes no other file."""
    if not isinstance(history, Sequence | None) or not all(map(is_epoch, history or [])):
        raise InputError("history must be what Trainer.fit returned, or None.")
    with under("classes"):
        core.network.check_names(core.classes)
    answers = examine(core, core.checked_samples(x, y))
    require_finite(answers.scores["loss"])
    save_page(page, "A model", REPORT_TITLE, _model_parts(core, answers, list(history or [])))


def _model_parts(core: ModelCore, answers: Answers, history: list[Row]) -> Iterator[Html]:
    summary = Summary(core.network)
    samples = f"the {len(answers.x):,} given samples"
    values = _shown(answers.scores, "", "")
    values["parameters"] = f"{summary.total['parameters']:,}"
    explanation = tag("p.explanation", f"The scores are those on {samples}.")
    yield tag("header", tag("h1", "A model"), explanation, tiles(values))
    if history:
        yield _learning_curves(history, {}, "loss", None)
    yield from scores.sections(core, answers, samples, None)
    yield _architecture(summary)
    if len(core.network.input_shape) == 3:
        yield gallery.filters(core, None)
        yield gallery.feature_maps(core, answers.x[:1], None, "the first image")


def _parts(record: Record, figures: Path) -> Iterator[Html]:
    core = record.core
    dataset = record.dataset
    yield _heading(record)
    if record.history:
        yield _learning_curves(record.history, record.scores, record.config.train.monitor, figures)
    if core is not None and dataset is not None:
        yield from _scores(record, core, dataset, figures)
    yield _architecture(Summary(record.config.network))
    if core is not None and len(core.network.input_shape) == 3:
        yield from _gallery(record, core, figures)
    yield _settings(record.config)


def _settings(config: Config) -> Html:
    plain = config.plain()
    for (part, key), path in config.paths().items():
        plain[part][key] = without_folders(path, [path])
    text = tag("details", tag("summary", "config.yaml"), tag("pre", as_yaml(plain)))
    explanation = "Training with this config repeats the run. Only config.yaml has the whole paths."
    return section("Settings", explanation, text)


def _heading(record: Record) -> Html:
    paths = [*record.config.paths().values(), str(record.folder), str(data_folder())]
    notices = [without_folders(notice, paths) for notice in record.notices]
    notices += _notices_on_copies(record.dataset)
    if record.result is None:
        done = f"{len(record.history):,} of its {record.config.train.epochs:,} epochs"
        notices.insert(0, f"This run has not finished: it has done {done}. --resume continues it.")
    return tag(
        "header",
        tag("h1", record.config.name),
        tag("p.explanation", _description(record)),
        *(tag("p.notice", notice) for notice in notices),
        tiles(_headlines(record)),
    )


def _notices_on_copies(dataset: Dataset | None) -> list[str]:
    originals = {"validation": "training", "test": "training or validation"}
    return [
        f"Left out of the {split} score: {count:,} samples that are copies of {originals[split]} "
        f"samples.{'' if getattr(dataset, split) else ' None is left to score.'}"
        for split, count in (dataset.copies if dataset else {}).items()
    ]


def _description(record: Record) -> str:
    sentences = []
    data = record.dataset
    if data is not None and record.config.data is not None:
        splits = {"training": data.train, "validation": data.validation, "test": data.test}
        sizes = ", ".join(f"{len(split.x):,} {kind}" for kind, split in splits.items() if split)
        sentences.append(f"Data: {record.config.data.name}, with {sizes} samples.")
    result = record.result
    if result is not None:
        speed = f"{result['images_per_second']:,.0f} samples a second"
        sentences.append(f"Trained on {result['backend']} in {result['precision']}, at {speed}.")
    monitor = record.config.train.monitor
    epoch = best_epoch(record.history, monitor)
    if epoch:
        sentences.append(f"The model is that of epoch {epoch:,}, which had {at_its_best(monitor)}.")
    return " ".join(sentences)


def _headlines(record: Record) -> dict[str, str]:
    """The test scores, or else those of the model's own epoch."""
    found = record.scores
    split, key = "test", "test_"
    if found.get("test_loss") is None:
        found = chosen_row(record.history, record.config.train.monitor)
        split, key = (
            ("validation", "validation_") if "validation_loss" in found else ("training", "")
        )
    return {
        **_shown(found, key, f"{split} "),
        "parameters": f"{Summary(record.config.network).total['parameters']:,}",
        "epochs": f"{len(record.history):,}",
        "training time": _duration(sum(row["seconds"] for row in record.history)),
    }


def _shown(scores: dict[str, Any], prefix: str, split: str) -> dict[str, str]:
    """The scores whose keys start with `prefix`, by their labels."""
    labels = {}
    for key in (*TITLES, "loss"):
        if isinstance(scores.get(prefix + key), int | float):
            labels[split + TITLES.get(key, key)] = show_score(key, scores[prefix + key])
        if prefix and scores.get(f"plain_{prefix}{key}") is not None:
            plain = scores[f"plain_{prefix}{key}"]
            labels["without test-time augmentation"] = show_score(key, plain)
    return labels


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def _learning_curves(
    history: list[Row], scores: dict[str, Any], monitor: str, figures: Path | None
) -> Html:
    plots = []
    epoch = chosen_row(history, monitor)["epoch"]
    for key in charts.curves_of(history):
        test = scores.get(f"test_{key}")
        png = charts.learning_curve(history, key, None if test is None else (epoch, test))
        title = TITLES.get(key, key)
        plots.append(image(pictures.save(figures, key, png), f"the {title} in each epoch"))
    explanation = (
        "A training score is the mean over an epoch, while the weights are still changing. If it "
        "keeps improving while the score on unseen samples does not, the model is overfitting."
    )
    return section("Learning curves", explanation, tag("div.pair", *plots))


def _scores(record: Record, core: ModelCore, dataset: Dataset, figures: Path) -> list[Html]:
    if record.test_answers is not None:
        answers = record.test_answers
        split = "the test set"
    elif dataset.validation is not None:
        answers = examine(core, dataset.validation)
        caveat = f", and {FLATTERED}" if core.preprocessing.thresholds else ""
        split = f"the validation set (there is no test set{caveat})"
    else:
        rows = gallery.evenly(len(dataset.train.x), MOST_TRAINING_SAMPLES)
        answers = examine(core, dataset.train.take(rows))
        split = "training samples (there is no test set, so this flatters the model)"
    return scores.sections(core, answers, split, figures)


def _architecture(summary: Summary) -> Html:
    rows = [
        [name(row.name), "×".join(map(str, row.output_shape))]
        + [f"{getattr(row, key):,}" if getattr(row, key) else "" for key in COUNTS]
        for row in summary.rows
    ]
    total = ["total", "", *(f"{summary.total[key]:,}" for key in COUNTS)]
    explanation = (
        "Shapes and counts for one sample. A layer that only reshapes values or applies a "
        "function to each is counted as holding none of its own."
    )
    return section("Architecture", explanation, table(HEADER, rows, total))


def _gallery(record: Record, core: ModelCore, figures: Path) -> list[Html]:
    filters = gallery.filters(core, figures)
    if record.dataset is None or record.config.data is None:
        return [filters]
    x = record.dataset.train.x
    batch = gallery.training_images(core, x, record.config.data.augment, figures)
    return [batch, filters, gallery.feature_maps(core, x[:1], figures, "this training image")]
