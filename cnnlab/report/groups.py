"""Runs that differ only in their seed, taken together."""

import re
import statistics
from dataclasses import dataclass
from typing import Any, NamedTuple

from cnnlab.report.trials import RESULTS, Trial


class Spread(NamedTuple):
    mean: float
    deviation: float | None  # the sample standard deviation, which a single run does not have


@dataclass
class Group:
    name: str
    trials: list[Trial]

    @property
    def settings(self) -> dict[str, Any] | None:
        """Its first run's. The seed is that of each run."""
        first = self.trials[0].settings
        if first is None or len(self.trials) == 1:
            return first
        return first | {"seed": sorted(map(_seed, self.trials))}

    def results(self) -> dict[str, Spread | None]:
        each = [trial.results() for trial in self.trials]
        return {key: _spread([results[key] for results in each]) for key in RESULTS}


def _spread(values: list[Any]) -> Spread | None:
    if None in values:
        return None
    return Spread(statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else None)


def by_seed(trials: list[Trial]) -> list[Group]:
    """A group for each config. An unfinished run stays alone, as it would pull a mean down."""
    found: list[list[Trial]] = []
    for trial in trials:
        for others in found:
            if all(_is_other_seed(trial, other) for other in others):
                others.append(trial)
                break
        else:
            found.append([trial])
    return [Group(_shared_name(some), some) for some in found]


def under_name(name: str, trials: list[Trial]) -> list[Group]:
    """What a user has given one name. Bare histories are taken to be seeds of one experiment."""
    if all(trial.settings is None for trial in trials):
        return [Group(name, trials)]
    groups = by_seed(trials)
    if len(groups) == 1:
        return [Group(name, trials)]
    return [Group(f"{name}: {group.name}", group.trials) for group in groups]


def _is_other_seed(one: Trial, other: Trial) -> bool:
    if one.settings is None or other.settings is None or not (one.finished and other.finished):
        return False
    return _seed(one) != _seed(other) and one.settings | {"seed": 0} == other.settings | {"seed": 0}


def _seed(trial: Trial) -> Any:
    return (trial.settings or {}).get("seed", 0)


def _shared_name(trials: list[Trial]) -> str:
    """A sweep's folders "optimizer.lr=0.1,seed=1" and "optimizer.lr=0.1,seed=2" share a part."""
    if len(trials) == 1:
        return trials[0].name
    shared = {re.sub(r",seed=\d+|\bseed=\d+,?", "", trial.name) for trial in trials}
    if len(shared) == 1:
        return shared.pop() or "all seeds"
    return f"{trials[0].name} and {len(trials) - 1} more"
