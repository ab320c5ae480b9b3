"""A run's report.html: one page that needs no other file, with its figures beside it as PNG."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from cnnlab.config import Config
from cnnlab.data import windows
from cnnlab.data.dataset import Dataset, Split
from cnnlab.data.download import data_folder
from cnnlab.formats.run_folder import EARLIER_REPORT, FIGURES, REPORT, REPORT_TITLE
from cnnlab.layers.network import Network
from cnnlab.model.core import ModelCore
from cnnlab.model.evaluation import FLATTERED, examine, require_finite
from cnnlab.model.health import MOST_SAMPLES, Health, chosen_rows
from cnnlab.model.summary import Summary
from cnnlab.report import charts, gallery, layers, pictures, scores
from cnnlab.report.markup import (
    Html,
    contents,
    folded,
    image,
    link,
    save_page,
    section,
    tag,
    tiles,
    write_page,
)
from cnnlab.report.record import LEFT_OUT, Record
from cnnlab.report.runs import chosen_row, is_epoch
from cnnlab.support.errors import Error, InputError, under
from cnnlab.support.files import write_atomically
from cnnlab.support.log import warn
from cnnlab.support.options import as_yaml
from cnnlab.support.text import without_folders
from cnnlab.tasks import Answers
from cnnlab.tasks.scores import MAIN_SCORES, TITLES, show_score
from cnnlab.training.history import Row, at_its_best, best_epoch

MOST_TRAINING_SAMPLES = 2000  # to score, in a run that holds none out

Maker = Callable[[Path | None], Html]
"""Makes a section, and saves its figures in that folder."""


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


def _model_parts(core: ModelCore, answers: Answers, history: list[Row]) -> list[Html]:
    samples = f"the {len(answers.x):,} given samples"
    body = _Body(None)
    if history:
        body.sections.append(_learning_curves(history, {}, "loss", None))
    body.add_answers(core, answers, samples)
    body.add_layers(core.network)
    body.add_health(core, Split(answers.x, answers.y))
    body.add_pictures(core, answers.x, "the first image")
    values = _shown(answers.scores, "", "")
    values["parameters"] = f"{Summary(core.network).total['parameters']:,}"
    return body.below("A model", f"The scores are those on {samples}.", tiles(values))


def _parts(record: Record, figures: Path) -> list[Html]:
    config = record.config
    core = record.core
    dataset = record.dataset
    body = _Body(figures)
    description = _description(record)
    headlines = _stored_scores(record)
    if record.history:
        curves = _learning_curves(record.history, record.scores, config.train.monitor, figures)
        body.sections.append(curves)
    if core and dataset:
        answers, split = _answers(record, core, dataset)
        description += _caveat(split, core)
        headlines = headlines if split == "test" else _shown(answers.scores, "", f"{split} ")
        body.add_answers(
            core, answers, "training samples" if split == "training" else f"the {split} set"
        )
    body.add_layers(config.network)
    if core and dataset and config.data:
        size = config.train.batch_size
        body.add_health(core, dataset.train, MOST_SAMPLES if size == "full" else size)
        batch = partial(gallery.training_images, core, dataset.train.x, config.data.augment)
        body.attempt_for_images(core, "Training images", batch)
    if core:
        body.add_pictures(core, dataset.train.x if dataset else None, "this training image")
    body.sections.append(_settings(config))
    return body.below(config.name, description, tiles(headlines), *_notices(record))


class _Body:
    """The sections so far. One that looks inside the model may fail, and costs only itself."""

    def __init__(self, figures: Path | None) -> None:
        self.sections: list[Html] = []
        self._figures = figures
        self._alarms: list[str] = []
        self._missing: dict[str, list[str]] = {}  # the titles, by the reason

    def add_answers(self, core: ModelCore, answers: Answers, split: str) -> None:
        self.sections += scores.sections(core, answers, split, self._figures)
        self.attempt_for_images(core, "Grad-CAM", partial(gallery.grad_cam, core, answers, split))

    def add_layers(self, network: Network) -> None:
        self._attempt("Network", partial(layers.drawing, network))
        self.sections.append(layers.architecture(network))

    def add_health(self, core: ModelCore, samples: Split, batch: int = MOST_SAMPLES) -> None:
        def make(figures: Path | None) -> Html:
            found = Health(core, _for_health(core, samples), batch)
            self._alarms = found.notes
            return layers.check_up(core.network, found, figures)

        self._attempt("Health", make)

    def add_pictures(self, core: ModelCore, x: np.ndarray | None, which: str) -> None:
        self.attempt_for_images(core, "First-layer filters", partial(gallery.filters, core))
        if x is not None:
            maps = partial(gallery.feature_maps, core, x[:1], which)
            self.attempt_for_images(core, "Feature maps", maps)

    def attempt_for_images(self, core: ModelCore, title: str, make: Maker) -> None:
        if len(core.network.input_shape) == 3:
            self._attempt(title, make)
        else:
            self._missing.setdefault("the model's input is not an image.", []).append(title)

    def _attempt(self, title: str, make: Maker) -> None:
        try:
            self.sections.append(make(self._figures))
        except Exception as error:  # a user's own layer may raise anything
            reason = str(error) if isinstance(error, Error) else f"{error!r}."
            if not isinstance(error, InputError):
                warn(f"warning: the report has no section '{title}': {reason}")
            self._missing.setdefault(without_folders(reason), []).append(title)

    def below(self, title: str, description: str, *top: Html) -> list[Html]:
        """The whole page, under a header that ends in what ails the model and in the contents."""
        sections = list(self.sections)
        if self._missing:
            lines = (tag("li", f"{', '.join(some)}: {why}") for why, some in self._missing.items())
            explanation = "These sections cannot be made for this model."
            sections.append(section("Not shown", explanation, tag("ul", *lines)))
        alarms = (tag("p.notice", link("Health"), f": {alarm}") for alarm in self._alarms)
        heading = tag("h1", title), tag("p.explanation", description)
        return [tag("header", *heading, *top, *alarms, contents(sections)), *sections]


def _for_health(core: ModelCore, samples: Split) -> Split:
    """With tiles, some from all over the images, whose corners alone may well be blank."""
    some = samples.take(chosen_rows(core, len(samples.x)))
    fed = windows.for_scoring(some, core.preprocessing.images)
    return fed.take(chosen_rows(core, len(fed.x)))


def _settings(config: Config) -> Html:
    plain = config.plain()
    for (part, key), path in config.paths().items():
        plain[part][key] = without_folders(path, [path])
    text = folded("config.yaml", tag("pre", as_yaml(plain)))
    explanation = "Training with this config repeats the run. Only config.yaml has the whole paths."
    return section("Settings", explanation, text)


def _notices(record: Record) -> list[Html]:
    paths = [*record.config.paths().values(), str(record.folder), str(data_folder())]
    notices = [without_folders(notice, paths) for notice in record.notices]
    notices += _notices_on_copies(record.dataset)
    if record.result is None:
        done = f"{len(record.history):,} of its {record.config.train.epochs:,} epochs"
        notices.insert(0, f"This run has not finished: it has done {done}. --resume continues it.")
    # An indented one goes on from the one before.
    lines = [note if note.startswith(" ") else f"Note: {note}" for note in record.notes]
    listed = [tag("p.notes", "\n".join(lines))] if lines else []
    return [*(tag("p.notice", notice) for notice in notices), *listed]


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
    parameters = Summary(record.config.network).total["parameters"]
    epochs = "1 epoch" if len(record.history) == 1 else f"{len(record.history):,} epochs"
    duration = _duration(sum(row["seconds"] for row in record.history))
    sentences.append(f"Model: {parameters:,} parameters, trained for {epochs} in {duration}.")
    result = record.result
    if result is not None:
        speed = f"{result['images_per_second']:,.0f} samples a second"
        sentences.append(f"Backend: {result['backend']} in {result['precision']}, at {speed}.")
    monitor = record.config.train.monitor
    epoch = best_epoch(record.history, monitor)
    if epoch:
        sentences.append(f"The model is that of epoch {epoch:,}, which had {at_its_best(monitor)}.")
    return " ".join(sentences)


def _stored_scores(record: Record) -> dict[str, str]:
    """The test scores, or else those of the model's own epoch."""
    found = record.scores
    split, key = "test", "test_"
    if found.get("test_loss") is None:
        found = chosen_row(record.history, record.config.train.monitor)
        split, key = (
            ("validation", "validation_") if "validation_loss" in found else ("training", "")
        )
    return _shown(found, key, f"{split} ")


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
    """The main score comes first."""
    plots = []
    epoch = chosen_row(history, monitor)["epoch"]
    keys = sorted(charts.curves_of(history), key=(*MAIN_SCORES, *TITLES, "loss").index)
    for key in [*keys, "lr"] if charts.by_epoch(history, "lr") else keys:
        test = scores.get(f"test_{key}")
        png = charts.learning_curve(history, key, None if test is None else (epoch, test))
        save = pictures.save if key in keys else pictures.offer
        title = charts.CURVE_TITLES.get(key, key)
        plots.append(image(save(figures, key, png), f"the {title} in each epoch"))
    explanation = (
        "A training score is the mean over an epoch, while the weights are still changing. If it "
        "keeps improving while the score on unseen samples does not, the model is overfitting."
    )
    if not charts.by_epoch(history, "validation_loss"):
        explanation += " For a curve of the score on unseen samples, set data.validation."
    grid = "div.trio" if len(plots) == 3 else "div.pair"
    return section("Learning curves", explanation, tag(grid, *plots))


def _answers(record: Record, core: ModelCore, dataset: Dataset) -> tuple[Answers, str]:
    """Those on the fairest split that there is, and its name."""
    if record.test_answers is not None:
        return record.test_answers, "test"
    if dataset.validation is not None:
        return examine(core, dataset.validation), "validation"
    rows = gallery.evenly(len(dataset.train.x), MOST_TRAINING_SAMPLES)
    return examine(core, dataset.train.take(rows)), "training"


def _caveat(split: str, core: ModelCore) -> str:
    if split == "test":
        return ""
    if split == "training":
        return " As there is no test set, the scores are on training samples, which flatters them."
    thresholds = f" Also, {FLATTERED}." if core.preprocessing.thresholds else ""
    return f" As there is no test set, the scores are on the validation set.{thresholds}"
