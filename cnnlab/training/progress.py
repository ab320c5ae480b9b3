"""What training tells its user as it goes: by bars and lines, or by a notebook's one display."""

import time
from base64 import b64encode
from collections.abc import Iterable
from typing import Any
from weakref import WeakKeyDictionary

from tqdm import tqdm

from cnnlab.formats.run_folder import OWN_COLUMNS
from cnnlab.support import notebook
from cnnlab.support.log import is_silenced, is_watched, tell
from cnnlab.tasks.scores import TITLES, main_name, show_score
from cnnlab.training.callbacks import Callback
from cnnlab.training.history import Row, show_value
from cnnlab.training.loop import Loop

EPOCH_BAR = "{l_bar}{bar}| {remaining} left, {rate_noinv_fmt}{postfix}"
KNOWN_COLUMNS = OWN_COLUMNS | {f"validation_{name}" for name in TITLES}
CURVES = {"loss": ("training", "#1f77b4"), "validation_loss": ("validation", "#e8710a")}
MOST_POINTS = 150  # of a curve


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
        if notebook.shell() or not is_watched():  # logs must stay readable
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
        tell(_epoch_line(row, self._epochs, self._monitor))


_displays: WeakKeyDictionary[Loop, notebook.Live] = WeakKeyDictionary()


class LiveProgress(TuningProgress):
    """In a notebook: a bar, the newest epoch's line and the loss's curve, redrawn in one place."""

    def __init__(self, loop: Loop, epochs: int) -> None:
        super().__init__()
        self._loop = loop
        self._epochs = epochs
        self._first = len(loop.history)
        self._started = time.perf_counter()
        # A loop that calls `fit` for one epoch at a time still gets only one.
        if loop not in _displays or not _displays[loop].is_in_this_cell:
            _displays[loop] = notebook.Live()
        self._live = _displays[loop]

    def during_features(self, done: int, total: int) -> None:
        if self._live.is_due:
            self._draw(f"features: {done:,} of {total:,} images", done / total)

    def during_epoch(self, epoch: int, done: int, total: int, scores: Row) -> None:
        if self._live.is_due:
            share = (epoch - 1 - self._first + done / total) / (self._epochs - self._first)
            spent = time.perf_counter() - self._started
            left = f", {tqdm.format_interval(spent / share - spent)} left" if share else ""
            note = f": {show_scores(scores)}" if scores else ""
            self._draw(f"epoch {epoch}/{self._epochs}{left}{note}", share)

    def after_epoch(self, trainer: Any, row: Row) -> None:
        tell(_epoch_line(row, self._epochs, self._loop.weights.monitor), is_shown=True)

    def after_last_step(self) -> None:
        self._draw("" if self._loop.history else "no epoch was finished", None)

    def _draw(self, status: str, share: float | None) -> None:
        history = self._loop.history
        last = [_epoch_line(row, self._epochs, self._loop.weights.monitor) for row in history[-1:]]
        text = "\n".join(filter(None, [status, *last]))
        self._live.show(text, share, _curves(history) if len(history) > 1 else "")


def progress_of(loop: Loop, epochs: int) -> Callback:
    """For training up to that epoch."""
    if notebook.shell() and not is_silenced():
        return LiveProgress(loop, epochs)
    return Progress(epochs, loop.weights.monitor)


def _epoch_line(row: Row, epochs: int, monitor: str) -> str:
    parts = [show_scores(row)]
    if "validation_loss" in row:
        parts.append(f"validation {show_scores(row, 'validation_', [monitor])}")
    parts += [f"{key} {show_value(row[key])}" for key in row if key not in KNOWN_COLUMNS]
    parts.append(f"{row['images_per_second']:,.0f} images/s, {row['seconds']:.1f} s")
    return f"epoch {row['epoch']}/{epochs}: {'; '.join(parts)}"


def _curves(history: list[Row]) -> str:
    """The loss by epoch, as SVG, since matplotlib takes longer to draw than many an epoch to run.

    It is an image, as Jupyter strips bare SVG from a notebook that it does not trust.
    """
    rows = [*history[: -1 : len(history) // MOST_POINTS + 1], history[-1]]
    losses = [row[key] for row in rows for key in CURVES if key in row]
    low = min(0, *losses)
    high = max(losses)

    def point(row: Row, key: str) -> str:
        across = (row["epoch"] - 1) / max(history[-1]["epoch"] - 1, 1)
        return f"{50 + 300 * across:.1f},{110 - 100 * (row[key] - low) / (high - low or 1):.1f}"

    parts = [
        '<path d="M50 10V110H350" fill="none" stroke="gray"/>',
        f'<text x="45" y="14" text-anchor="end">{high:.3g}</text>',
        '<text x="45" y="64" text-anchor="end">loss</text>',
        f'<text x="45" y="113" text-anchor="end">{low:.3g}</text>',
        f'<text x="350" y="124" text-anchor="end">epoch {len(history)}</text>',
    ]
    for index, (key, (title, colour)) in enumerate(CURVES.items()):
        points = " ".join(point(row, key) for row in rows if key in row)
        if points:
            parts.append(f'<polyline points="{points}" fill="none" stroke="{colour}"/>')
            parts.append(f'<text x="358" y="{14 + 14 * index}" fill="{colour}">{title}</text>')
    looks = 'width="420" height="130" font-family="sans-serif" font-size="11" fill="gray"'
    svg = f'<svg xmlns="http://www.w3.org/2000/svg" {looks}>{"".join(parts)}</svg>'
    source = f"data:image/svg+xml;base64,{b64encode(svg.encode()).decode()}"
    return f'<img alt="the loss by epoch" src="{source}">'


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
