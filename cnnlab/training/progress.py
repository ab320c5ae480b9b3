"""What a run tells its user as it goes, on standard error."""

import time

from tqdm import tqdm

from cnnlab.support.log import is_watched, tell
from cnnlab.training.history import OWN, Row, show_value
from cnnlab.training.listener import Listener


class TuningProgress(Listener):
    """A bar while a GPU times its plans, on a terminal, and a line before and after."""

    def __init__(self, quiet: bool = False) -> None:
        self.quiet, self.has_no_bars = quiet, quiet or not is_watched()  # logs must stay readable
        self.bar: tqdm | None = None

    def note(self, text: str) -> None:
        if not self.quiet:
            tell(text)

    def tuned(self, done: int, total: int) -> None:
        if done == 0:
            self.note(f"tuning: timing the plans of {total} products on this card")
            self._began = time.perf_counter()
            self.bar = tqdm(desc="tuning", total=total, leave=False, disable=self.has_no_bars)
        elif self.bar is not None:
            self.bar.update()
        if done == total:
            self.close()
            self.note(f"tuning: done in {time.perf_counter() - self._began:.1f} s")

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()


class Progress(TuningProgress):
    """Also a bar during each epoch, and a line after it."""

    def __init__(self, epochs: int, quiet: bool) -> None:
        super().__init__(quiet)
        self.epochs = epochs

    def computed_features(self, done: int, total: int) -> None:
        if self.bar is None or self.bar.disable:  # a bar that has been closed is disabled
            self.bar = tqdm(desc="features", total=total, leave=False, disable=self.has_no_bars)
        self.bar.update(done - self.bar.n)
        if done == total:
            self.close()

    def epoch_begins(self, epoch: int, samples: int) -> None:
        self.bar = tqdm(
            desc=f"epoch {epoch}/{self.epochs}",
            total=samples,
            unit=" images",
            bar_format="{l_bar}{bar}| {remaining} left, {rate_noinv_fmt}{postfix}",
            unit_scale=True,
            leave=False,
            disable=self.has_no_bars,
        )

    def progressed(self, samples: int, loss: float, accuracy: float | None) -> None:
        if self.bar is not None:
            self.bar.set_postfix_str(show_scores(loss, accuracy), refresh=False)
            self.bar.update(samples - self.bar.n)

    def epoch_ends(self, row: Row) -> None:
        self.close()
        parts = [show_scores(row["loss"], row["accuracy"])]
        if "validation_loss" in row:
            scores = show_scores(row["validation_loss"], row["validation_accuracy"])
            parts.append(f"validation {scores}")
        parts += [f"{key} {show_value(value)}" for key, value in row.items() if key not in OWN]
        parts.append(f"{row['images_per_second']:,.0f} images/s, {row['seconds']:.1f} s")
        self.note(f"epoch {row['epoch']}/{self.epochs}: {'; '.join(parts)}")


def show_scores(loss: float, accuracy: float | None, plain_accuracy: float | None = None) -> str:
    text = f"loss {loss:#.4g}" + ("" if accuracy is None else f", accuracy {accuracy:.2%}")
    if plain_accuracy is not None:
        text += f" ({plain_accuracy:.2%} without test-time augmentation)"
    return text
