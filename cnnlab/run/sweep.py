"""A run for each combination of some values. Under MPI, each run is one rank's."""

import traceback
from collections.abc import Callable
from contextlib import suppress
from copy import copy
from pathlib import Path

from cnnlab.config import Config, Source, load_config
from cnnlab.config.reader import read_file
from cnnlab.formats import run_folder
from cnnlab.formats.run_folder import CONFIG, METRICS, REPORT
from cnnlab.report.record import read_record
from cnnlab.run.folder import config_text, require_savable
from cnnlab.run.grid import Combination
from cnnlab.run.interruption import Interruption
from cnnlab.run.preparation import trainable_source
from cnnlab.support.cluster import Cluster, alone
from cnnlab.support.errors import Error, InputError, Interrupted
from cnnlab.support.log import tell, warn
from cnnlab.training.history import best_epoch, reason_to_stop
from cnnlab.training.progress import show_result


class Sweep:
    """Making one checks every run's config, and writes nothing. `fit` is `cnnlab.fit`."""

    def __init__(
        self, source: Source, runs: list[Combination], folder: Path, fit: Callable[..., object]
    ) -> None:
        self._fit = fit
        self.source = source
        self.runs = runs
        self.folder = folder
        self.configs: dict[str, Config] = {}
        first_with: dict[str, str] = {}
        for run in runs:
            self.configs[run.name] = config = _checked(source, run)
            text = config.as_yaml()
            if text in first_with:
                raise InputError(f"{first_with[text]} and {run.name} are the same run. Keep one.")
            first_with[text] = run.name
            _require_same_length(folder / run.name, config)

    def train(self, cluster: Cluster, quiet: bool) -> dict[str, str]:
        """Trains what is left to train. Returns, by name, why each run that failed did so."""
        if cluster.rank == 0:
            self._warn_of_missing_folds()
        if cluster.size > 1:
            with cluster.all_or_none():
                if cluster.rank == 0:
                    self._fetch_data()
        failures = {}
        signal = 0
        try:
            for index in range(cluster.rank, len(self.runs), cluster.size):
                problem = self._train_one(index, cluster, quiet)
                if problem:
                    failures[self.runs[index].name] = problem
        except KeyboardInterrupt as stop:
            signal = getattr(stop, "exit_status", 130) - 128
        return self._wait_for_all(cluster, failures, signal)

    def _warn_of_missing_folds(self) -> None:
        """`--vary data.fold=0,1,2` looks like three-fold cross-validation, but may be of five."""
        sources = [config.data for config in self.configs.values() if config.data]
        for folds in sorted({source.folds for source in sources if source.folds}):
            done = len({source.fold for source in sources if source.folds == folds})
            if done < folds:
                warn(
                    f"warning: the sweep runs {done} of {folds} folds, so it never holds out some "
                    f"samples. Vary data.fold from 0 to {folds - 1}, or set data.folds."
                )

    def _fetch_data(self) -> None:
        """Only rank 0 downloads. If it cannot, the runs that need that data will each say why."""
        sources = {
            (config.data.name, config.data.path): (config.data, config.network.input_shape)
            for config in self.configs.values()
            if config.data is not None
        }
        for source, shape in sources.values():
            with suppress(Error, OSError):
                copy(source).read_for_run(shape, None)

    def _train_one(self, index: int, cluster: Cluster, quiet: bool) -> str | None:
        """Returns what went wrong, if anything did."""
        name, overrides = self.runs[index]
        try:
            is_done = self._is_done(name)
            if not quiet:
                where = f" on rank {cluster.rank}" if cluster.size > 1 else ""
                state = " is done" if is_done else ""
                tell(f"run {index + 1} of {len(self.runs)}{where}: {name}{state}")
            if not is_done:
                silent = quiet or cluster.size > 1  # several ranks' bars would mix
                with alone():
                    self._fit(self.source, overrides, self.folder / name, resume=True, quiet=silent)
            result = None if quiet else run_folder.read_result(self.folder / name)
            if result:
                tell(f"{name}: {show_result(result)}")
        except Exception as error:  # even a bug in a user's own layer costs only this run
            is_explained = isinstance(error, Error)
            warn(f"{name} failed: {error if is_explained else traceback.format_exc()}")
            return str(error) if is_explained else repr(error)
        return None

    def _is_done(self, name: str) -> bool:
        """With just this config and today's data. About any other, `fit` decides."""
        folder = self.folder / name
        config = self.configs[name]
        result = run_folder.read_result(folder)
        history = run_folder.read_history(folder) if result else []
        if result is None or result.get("epochs") != len(history) or not (folder / REPORT).exists():
            return False
        is_same = read_file(folder / CONFIG) == config_text(config)
        stopped = reason_to_stop(history, best_epoch(history, config.train.monitor), config.train)
        has_ended = len(history) == config.train.epochs or bool(stopped)
        with alone():  # a notice says that its samples, its labels or its test set have changed
            return is_same and has_ended and not read_record(folder).notices

    def _wait_for_all(
        self, cluster: Cluster, failures: dict[str, str], signal: int
    ) -> dict[str, str]:
        """A rank that a signal killed here would take the others with it, before they saved."""
        waiting = Interruption(self.folder, cluster)
        with waiting.listening():
            each = cluster.gather(failures)
            signal = max(cluster.gather(signal or waiting.received))
        if signal:
            stop = Interrupted(signal, "", self.folder, together=True)
            stop.args = (f"interrupted. The same command continues the sweep in {self.folder}.",)
            raise stop
        found = {name: problem for some in each for name, problem in some.items()}
        return {run.name: found[run.name] for run in self.runs if run.name in found}


def _require_same_length(folder: Path, config: Config) -> None:
    """A run that is extended gets only the tail of its schedule, and so would compare unfairly."""
    if not (config.schedule.needs_length and (folder / METRICS).is_file()):
        return
    epochs = load_config(folder / CONFIG)[0].train.epochs
    if epochs != config.train.epochs:
        raise InputError(
            f"{folder}: its {config.schedule.kind} schedule spans {epochs} epochs. "
            "For another length, give the sweep another --output."
        )


def _checked(source: Source, run: Combination) -> Config:
    try:
        config, places = load_config(source, run.overrides)
        with places.blame():
            trainable_source(config)
        require_savable(config)
    except InputError as error:
        raise InputError(f"{run.name}: {error}") from error
    return config
