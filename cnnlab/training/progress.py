"""What training tells its user as it goes, on standard error."""

import time
from typing import Any

from tqdm import tqdm

from cnnlab.formats.run_folder import OWN_COLUMNS
from cnnlab.support.log import is_watched, tell
from cnnlab.training.callbacks import Callback
from cnnlab.training.history import Row, show_value

EPOCH_BAR = "{l_bar}{bar}| {remaining} left, {rate_noinv_fmt}{postfix}"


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

    def __init__(self, epochs: int) -> None:
        super().__init__()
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
            parts.append(f"validation {show_scores(row, 'validation_')}")
        parts += [f"{key} {show_value(row[key])}" for key in row if key not in OWN_COLUMNS]
        parts.append(f"{row['images_per_second']:,.0f} images/s, {row['seconds']:.1f} s")
        tell(f"epoch {row['epoch']}/{self._epochs}: {'; '.join(parts)}")


def show_scores(scores: Row, prefix: str = "") -> str:
    """The loss and the accuracy whose keys start with `prefix`."""
    text = f"loss {scores[f'{prefix}loss']:#.4g}"
    accuracy = scores[f"{prefix}accuracy"]
    if accuracy is not None:
        text += f", accuracy {accuracy:.2%}"
    plain = scores.get(f"plain_{prefix}accuracy")
    if plain is not None:
        text += f" ({plain:.2%} without test-time augmentation)"
    return text
