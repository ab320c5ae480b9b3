"""Taking a folder for a run: a new one, or its own again. Nothing in it is ever overwritten."""

import itertools
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from cnnlab.config import HEADER, Config, load_config
from cnnlab.config.reader import read_content, read_file
from cnnlab.data.dataset import Dataset
from cnnlab.formats import migrations, model_file
from cnnlab.formats.model_file import BEST, LAST, ModelFile, reading
from cnnlab.formats.run_folder import (
    CONFIG,
    METRICS,
    RESULT,
    files_in_the_way,
    is_best_of,
    require_room,
)
from cnnlab.support.errors import InputError, RunError, worded
from cnnlab.support.files import remove_partials
from cnnlab.support.log import warn
from cnnlab.support.options import Text, checked
from cnnlab.training import checkpoint
from cnnlab.training.loop import Loop


def config_text(config: Config) -> bytes:
    return HEADER + config.as_yaml().encode()


def require_savable(config: Config) -> None:
    """Written out in full, a config is longer and deeper. It must still open, or no run resumes."""
    read_content(config_text(config), f"with every default written out, the run's {CONFIG}")
    Config.parse(config.plain())  # as a checkpoint's is, with the paths now made absolute


def require_no_samples(output: Path, dataset: Dataset, config: Config) -> None:
    """No images are looked for in a run's folder, so the data would lose those that are there."""
    folder = output.resolve()
    if config.data is None or not folder.is_dir():
        return
    root = config.data.paths().get("images") or config.data.path
    if root is None or Path(root) not in folder.parents:
        return
    splits = (split for split in (dataset.train, dataset.validation, dataset.test) if split)
    if any(folder in file.parents for split in splits for file in split.files or []):
        advice = f"Choose another {worded('--output', 'output')}."
        raise InputError(f"{output}: holds images of the data, so it cannot hold a run. {advice}")


def claim(output: Path | None, name: str) -> Path:
    """A folder that no other run has: `output`, or else runs/NAME, runs/NAME-2 and so on."""
    if output is None:
        names = (name if number == 1 else f"{name}-{number}" for number in itertools.count(1))
        folders = (Path("runs", name) for name in names)
        return next(one for one in folders if not files_in_the_way(one) and _try_to_claim(one))
    _make(output)
    if not _has_results(output):
        require_room(output)
        if _try_to_claim(output) or _has_empty_config(output):
            return output
    raise InputError(
        f"{output}: holds a run or a {CONFIG} already, which is never overwritten. "
        f"Choose another {worded('--output', 'output')}"
        + (
            f", or continue that run with {worded('--resume', 'resume=True')}."
            if (output / LAST).exists()
            else "."
        )
    )


def _make(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{folder}: cannot be a run's folder: {error.strerror}.") from error


def _has_results(folder: Path) -> bool:
    return any(os.path.lexists(folder / file) for file in (METRICS, RESULT, LAST, BEST))


def _has_empty_config(folder: Path) -> bool:
    """A run that was killed as it began leaves one."""
    return (folder / CONFIG).is_file() and (folder / CONFIG).stat().st_size == 0


def _try_to_claim(folder: Path) -> bool:
    _make(folder)
    if _has_results(folder):
        return False
    try:
        (folder / CONFIG).touch(exist_ok=False)  # of two runs that race, only one can create it
    except FileExistsError:
        return False
    except OSError as error:
        raise InputError(f"{folder}: cannot be written to: {error.strerror}.") from error
    return True


def migrate(folder: Path, config: Config) -> None:
    """Leaves out of the config what a run that has begun may have, but a new one may not."""
    if (folder / LAST).exists() or _has_only_begun(folder):
        optimizer = migrations.without_dead_groups(config.optimizer, config.network)
        if optimizer != config.optimizer:
            warn("note: an optimizer group that earlier ones cover does nothing, and is left out")
        config.optimizer = optimizer
    if (folder / LAST).exists() and config.data and config.data.name == "table":
        migrations.keep_table_reading(config.data, model_file.read(folder / LAST).description.data)


def reopen(folder: Path, loop: Loop, config: Config) -> None:
    """Continues the run in `folder` from its checkpoint, or from the start if it has none yet."""
    if (folder / LAST).exists():
        last = model_file.read(folder / LAST)
        with reading(folder / LAST):
            checkpoint.restore(last, loop, config)
            expected = checked("best", Text | None, (last.training or {})["best"])
        best = _best_model(folder, last, expected, loop)
        if best:
            loop.weights.best = best.tensors
            loop.weights.best_thresholds = best.description.preprocessing.thresholds
    elif (folder / METRICS).exists():
        raise InputError(
            f"{folder}: has finished epochs, but its {LAST} is missing. Put that back, or start a "
            "new run in another folder."
        )
    elif _has_only_begun(folder):
        saved, _ = load_config(folder / CONFIG)
        with reading(folder / CONFIG):
            checkpoint.require_same_run(saved, config)
        require_room(folder)
    else:
        claim(folder, config.name)
    for name in (CONFIG, METRICS, RESULT, LAST, BEST):
        remove_partials(folder / name)


def _best_model(
    folder: Path, last: ModelFile, expected: str | None, loop: Loop
) -> ModelFile | None:
    """The run may end with an earlier epoch's model. If that is lost, the time to say so is now."""
    epoch = loop.weights.best_epoch
    file = folder / BEST
    if epoch is None:
        if file.exists():  # it would be taken for the run's model
            problem = "is another run's, as this one has picked none. Move it away."
            raise InputError(f"{file}: {problem}")
        return None
    if checkpoint.stands_at_best(loop):
        return _mended_best(file, last, expected, epoch)
    problem = "is missing"
    if file.exists():
        found = model_file.read(file)
        rows = (found.training or {}).get("history")  # no other run has the same timings
        if isinstance(rows, list) and rows and rows == loop.history[: len(rows)]:
            warn(f"warning: {file} is a copy of {LAST}, and stands in for epoch {epoch}'s model.")
            return found
        if is_best_of(found, last, expected):
            return found
        problem = "has been replaced by another"
    raise InputError(
        f"{folder}: its {BEST}, the model of epoch {epoch}, {problem}. Put that back, or to do "
        f"without it, copy {LAST} to that name."
    )


def _mended_best(file: Path, last: ModelFile, expected: str | None, epoch: int) -> ModelFile:
    """For a checkpoint that holds the best model too. A crash may have come between the two."""
    with suppress(InputError):  # a file that is missing or damaged holds nothing
        found = model_file.read(file)
        if is_best_of(found, last, expected or model_file.checksum({}, last.tensors)):
            return found
    if file.exists():
        warn(f"warning: {file} is not the model of epoch {epoch}, so it is written again.")
    model_file.write(file, ModelFile(last.description, last.tensors))
    return last


def _has_only_begun(folder: Path) -> bool:
    """Whether it holds a config that cnnlab wrote, unlike a user's own, and nothing later."""
    config = folder / CONFIG
    return not _has_results(folder) and config.is_file() and read_file(config).startswith(HEADER)


@contextmanager
def given_up_if_unwritable(folder: Path) -> Iterator[None]:
    """A new run that could save nothing, as on a full disk, must not block the next try."""
    try:
        yield
    except RunError as error:
        if isinstance(error.__cause__, OSError) and not (folder / LAST).exists():
            (folder / CONFIG).unlink(missing_ok=True)
        raise


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keeps a second live run out. The system lifts the lock however this process ends."""
    if sys.platform == "win32":  # which cannot lock a folder
        yield
        return
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise InputError(f"{folder}: another run is writing to it right now.") from error
        except OSError as error:
            warn(f"warning: {folder} cannot be locked: {error.strerror}.")
        yield
    finally:
        os.close(descriptor)
