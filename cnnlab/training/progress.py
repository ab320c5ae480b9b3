"""What training tells its user as it goes, on standard error."""

import time
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

from cnnlab.formats.run_folder import OWN_COLUMNS
from cnnlab.support.log import is_watched, tell
from cnnlab.tasks.scores import TITLES, main_name, show_score
from cnnlab.training.callbacks import Callback
from cnnlab.training.history import Row, show_value

EPOCH_BAR = "{l_bar}{bar}| {remaining} left, {rate_noinv_fmt}{postfix}"
KNOWN_COLUMNS = OWN_COLUMNS | {f"validation_{name}" for name in TITLES}


class TuningProgress(Callback):
    """A bar while a GPU times its plans, on a terminal, and a line before and after."""

    def __init__(self) -> None:
        self._bar: tqdm | None = None

    def during_tuning(self, done: int, total: int) -> None:
        if done == 0:
            tell(f"tuning: timing the plans of {total} products on this card")
            self._began = time.perf_counter()
        self._show(done, total, desc="tuning")
        if done == total:
            tell(f"tuning: done in {time.perf_counter() - self._began:.1f} s")

    def after_last_step(self) -> None:
        self._close()

    def _show(self, done: int, total: int, note: str = "", **looks: Any) -> None:
        """Moves the bar, which opens at the first call and closes when it is full."""
        if not is_watched():  # logs must stay readable
            return
        if self._bar is None:
            self._bar = tqdm(total=total, leave=False, **looks)
        self._bar.set_postfix_str(note, refresh=False)
        self._bar.update(done - self._bar.n)
        if done == total and not note:
            self._close()

    def _close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None


class Progress(TuningProgress):
    """Also a bar during each epoch, and a line after it."""

    def __init__(self, epochs: int, monitor: str) -> None:
        super().__init__()
        self._monitor = monitor
        self._epochs = epochs

    def during_features(self, done: int, total: int) -> None:
        self._show(done, total, desc="features")

    def during_epoch(self, epoch: int, done: int, total: int, scores: Row) -> None:
        note = show_scores(scores) if scores else ""
        title = f"epoch {epoch}/{self._epochs}"
        self._show(
            done, total, note, desc=title, unit=" images", unit_scale=True, bar_format=EPOCH_BAR
        )

    def after_epoch(self, trainer: Any, row: Row) -> None:
        self._close()
        parts = [show_scores(row)]
        if "validation_loss" in row:
            parts.append(f"validation {show_scores(row, 'validation_', [self._monitor])}")
        parts += [f"{key} {show_value(row[key])}" for key in row if key not in KNOWN_COLUMNS]
        parts.append(f"{row['images_per_second']:,.0f} images/s, {row['seconds']:.1f} s")
        tell(f"epoch {row['epoch']}/{self._epochs}: {'; '.join(parts)}")


def show_scores(scores: Row, prefix: str = "", also: Iterable[str] = ()) -> str:
    """The loss, the main score and those named `also`, whose keys start with `prefix`."""
    parts = []
    for name in filter(None, dict.fromkeys(["loss", main_name(scores, prefix), *also])):
        parts.append(f"{TITLES.get(name, name)} {show_score(name, scores[prefix + name])}")
        plain = scores.get(f"plain_{prefix}{name}")
        if plain is not None:
            parts[-1] += f" ({show_score(name, plain)} without test-time augmentation)"
    return ", ".join(parts)


def show_result(result: Row) -> str:
    """A run's scores on the splits that it has, from its result.json."""
    parts = [
        f"{split} {show_scores(result, f'{split}_')}"
        for split in ("test", "validation")
        if result.get(f"{split}_loss") is not None
    ]
    return "; ".join(parts if result["test_loss"] is not None else [*parts, "no test split"])
