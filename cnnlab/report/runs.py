"""What is compared: runs read from their folders, and histories from Python."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import yaml

from cnnlab.config import HEADER, load_config
from cnnlab.config.reader import read_content, read_file
from cnnlab.formats import run_folder
from cnnlab.formats.run_folder import CONFIG, METRICS
from cnnlab.support.errors import Error, InputError
from cnnlab.support.files import as_path
from cnnlab.tasks.scores import TITLES
from cnnlab.training.history import Row, best_epoch

TRAINING = ("epochs", "loss", "accuracy", "seconds")
VALIDATION = tuple(f"validation_{name}" for name in (*TITLES, "loss"))
TEST = tuple(f"test_{name}" for name in (*TITLES, "loss"))
RESULTS = (*TRAINING, *VALIDATION, *TEST)
WITHOUT_EFFECT = ("name", "tensorboard")  # keys that change no result


@dataclass(frozen=True)
class Trial:
    """One training. A bare history has no folder, and nothing is known of its settings."""

    name: str
    history: list[Row]
    folder: Path | None = None
    settings: dict[str, Any] | None = None
    result: dict[str, Any] | None = None

    @property
    def finished(self) -> bool:
        return self.folder is None or self.result is not None

    @property
    def seed(self) -> Any:
        return self.setting("seed")

    @property
    def fold(self) -> Any:
        return self.setting("data", "fold")

    def setting(self, *key: str) -> Any:
        """None if it is not known."""
        value: Any = self.settings
        for name in key:
            value = value.get(name) if isinstance(value, dict) else None
        return value

    def results(self) -> dict[str, float | None]:
        """Of the epoch that gave the model. A score that the run does not have is None."""
        result = self.result or {}
        row = chosen_row(self.history, self.setting("train", "monitor") or "loss")
        seconds = [row["seconds"] for row in self.history if row.get("seconds") is not None]
        return {
            "epochs": len(self.history),
            "loss": row.get("loss"),
            "accuracy": row.get("accuracy"),
            "seconds": sum(seconds) if seconds else None,
            **{key: result.get(key, row.get(key)) for key in VALIDATION},
            **{key: result.get(key) for key in TEST},
        }


def is_epoch(row: object) -> bool:
    return isinstance(row, Mapping) and {"epoch", "loss"} <= row.keys()


def chosen_row(history: list[Row], monitor: str = "loss") -> Row:
    """The epoch that gave the model: the best on the validation set, or else the last."""
    best = best_epoch(history, monitor)
    return next((row for row in reversed(history) if best in (None, row["epoch"])), {})


def find_trials(given: Any, name: str) -> list[Trial]:
    """Those of a history, a run, a folder, or a list of these. A bare history gets the `name`."""
    given = getattr(given, "folder", given)  # what cnnlab.fit returns
    if isinstance(given, str | PathLike):
        return _in_folder(as_path(given))
    if isinstance(given, Mapping | bytes) or not isinstance(given, Iterable):
        raise InputError(
            f"{name}: expected a history or a run's folder, but got a {type(given).__name__}."
        )
    items = list(given)
    if not items:
        raise InputError(f"{name}: is empty, so there is nothing to compare.")
    if all(map(is_epoch, items)):
        return [Trial(name, [dict(row) for row in items])]  # a copy, as training may go on
    found = [find_trials(item, f"{name} {number}") for number, item in enumerate(items, start=1)]
    return _told_apart([trial for some in found for trial in some])


def _in_folder(folder: Path) -> list[Trial]:
    """The run that it is, or else those directly under it."""
    if not folder.exists():
        raise InputError(f"{folder}: there is no such folder.")
    runs = [folder] if _is_run(folder) else list(filter(_is_run, sorted(folder.glob("*"))))
    if not runs:
        raise InputError(f"{folder}: is neither a run's folder nor a folder of runs.")
    return [_read(run) for run in runs]


def _is_run(folder: Path) -> bool:
    """A user's own folder may hold a config.yaml too."""
    config = folder / CONFIG
    return config.is_file() and (
        (folder / METRICS).exists() or read_file(config).startswith(HEADER)
    )


def _read(folder: Path) -> Trial:
    history = run_folder.read_history(folder)
    result = run_folder.read_result(folder)
    if result is not None and result.get("epochs") != len(history):
        result = None  # the run has been resumed since
    return Trial(folder.resolve().name, history, folder, _settings(folder / CONFIG), result)


def _settings(file: Path) -> dict[str, Any]:
    """As plain data, so that a run with a user's own layers needs none of their code."""
    content = read_file(file)
    if not isinstance(read_content(content, str(file))[0], dict):  # which also applies the limits
        raise InputError(f"{file}: is damaged, or was not written by cnnlab.")
    try:
        settings = yaml.safe_load(content)
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{file}: is damaged, or was not written by cnnlab ({error}).") from error
    with suppress(Error):  # an earlier release wrote fewer keys, and the others have their defaults
        settings = yaml.safe_load(load_config(file)[0].as_yaml())
    return {key: value for key, value in settings.items() if key not in WITHOUT_EFFECT}


def _told_apart(trials: list[Trial]) -> list[Trial]:
    """A folder that is named twice counts once. Folders of one name go by their paths."""
    once = {one.folder.resolve() if one.folder else id(one): one for one in trials}.values()
    names = [one.name for one in once]
    return [
        replace(one, name=str(one.folder)) if one.folder and names.count(one.name) > 1 else one
        for one in once
    ]


# ---- Runs that differ only in their seed or their fold, taken together ----


class Spread(NamedTuple):
    mean: float
    deviation: float | None  # the sample standard deviation, which a single run does not have
    runs: int  # that have the score. A fold in which nobody is ill has no AUC.


@dataclass
class Group:
    name: str
    trials: list[Trial]

    @property
    def seeds(self) -> list[Any]:
        return sorted({trial.seed for trial in self.trials} - {None})

    @property
    def folds(self) -> list[Any]:
        return sorted({trial.fold for trial in self.trials} - {None})

    @property
    def settings(self) -> dict[str, Any] | None:
        """Its first run's, with a list of the seeds or the folds if there are several."""
        first = self.trials[0].settings
        if first is None:
            return None
        seed = self.seeds if len(self.seeds) > 1 else self.trials[0].seed
        return _with(first, seed, self.folds if len(self.folds) > 1 else self.trials[0].fold)

    def results(self) -> dict[str, Spread | None]:
        each = [trial.results() for trial in self.trials]
        return {key: _spread([results[key] for results in each]) for key in RESULTS}


def _spread(values: list[Any]) -> Spread | None:
    known = np.array([value for value in values if isinstance(value, int | float)])
    if not len(known):
        return None
    deviation = float(known.std(ddof=1)) if len(known) > 1 else None
    return Spread(float(known.mean()), deviation, len(known))


def by_experiment(trials: list[Trial]) -> list[Group]:
    """A group for each config. An unfinished run stays alone, as it would pull a mean down."""
    found: list[list[Trial]] = []
    for trial in trials:
        for others in found:
            if all(_is_repetition(trial, other) for other in others):
                others.append(trial)
                break
        else:
            found.append([trial])
    return [Group(_shared_name(some), some) for some in found]


def under_name(name: str, trials: list[Trial]) -> list[Group]:
    """What a user has given one name. Bare histories are taken to be seeds of one experiment."""
    groups = by_experiment(trials)
    if len(groups) == 1 or all(trial.settings is None for trial in trials):
        return [Group(name, trials)]
    return [Group(f"{name}: {group.name}", group.trials) for group in groups]


def _is_repetition(one: Trial, other: Trial) -> bool:
    if one.settings is None or other.settings is None or not (one.finished and other.finished):
        return False
    is_other_draw = (one.seed, one.fold) != (other.seed, other.fold)
    return is_other_draw and _with(one.settings, 0, 0) == _with(other.settings, 0, 0)


def _with(settings: dict[str, Any], seed: Any, fold: Any) -> dict[str, Any]:
    data = settings.get("data")
    has_folds = isinstance(data, dict) and data.get("folds")
    return (
        settings
        | {"seed": seed}
        | ({"data": settings["data"] | {"fold": fold}} if has_folds else {})
    )


def _shared_name(trials: list[Trial]) -> str:
    """A sweep's folders "optimizer.lr=0.1,seed=1" and "optimizer.lr=0.1,seed=2" share a part."""
    if len(trials) == 1:
        return trials[0].name
    shared = {re.sub(r"(^|,)(seed|data\.fold)=\d+", "", one.name).lstrip(",") for one in trials}
    if len(shared) == 1:
        return shared.pop() or ("all seeds" if trials[0].fold is None else "cross-validation")
    return f"{trials[0].name} and {len(trials) - 1} more"
