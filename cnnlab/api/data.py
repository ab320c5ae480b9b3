"""`load_data`: a config's data sources, as arrays."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cnnlab.data import windows
from cnnlab.data.dataset import Split
from cnnlab.data.holdout import Seen, with_fair_test
from cnnlab.data.sources import DataSource
from cnnlab.support.errors import InputError
from cnnlab.support.files import as_path
from cnnlab.support.log import warn
from cnnlab.support.options import Count, Seed, checked


@dataclass(frozen=True, repr=False)
class Data:
    """Each split is a pair (x, y), or None."""

    train: Split
    validation: Split | None
    test: Split | None
    classes: list[str] | None

    def __repr__(self) -> str:
        splits = {"train": self.train, "validation": self.validation, "test": self.test}
        sizes = [f"{name}={split and split.x.shape}" for name, split in splits.items()]
        return f"Data({', '.join(sizes)}, classes={self.classes})"


def load_data(name: str, *, input: Sequence[int] | None = None, seed: int = 0, **keys: Any) -> Data:
    """A data set in memory, with its pixels as they are stored. `keys` are those of `data`.

    data = cnnlab.load_data("cifar10", classes=["cat", "dog"], validation=0.1)
    data = cnnlab.load_data("folder", path="photos", input=(64, 64, 3))
    x, y = data.train

    `input` is the shape that image files are fitted to. `seed` picks the validation split.
    """
    source = DataSource.parse({"name": name, **keys})
    source.resolve_paths(lambda path, _: str(as_path(path).resolve()))
    if source.reads_files and input is None:
        raise InputError("a folder's images need a size, as in input=(64, 64, 3).")
    if source.augment or not isinstance(source.normalize, bool):
        warn("warning: load_data neither augments nor normalises. Trainer takes augment.")
    shape = tuple(checked("input", list[Count] | None, input) or ())
    if source.reads_files and (len(shape) != 3 or shape[2] not in (1, 3)):
        raise InputError("input must be (height, width, 3), or (height, width, 1) for grey images.")
    dataset = source.read(shape)
    dataset = source.divide(dataset, checked("seed", Seed, seed), dataset.classes is not None)
    dataset = with_fair_test(dataset, Seen.of(dataset)) if dataset.test else dataset
    if shape and dataset.train.x.shape[1:] != shape:
        raise InputError(
            f"only image files are fitted to input, and {name} is {dataset.train.x.shape}."
        )
    for note in dataset.notes:
        warn(f"note: {note}")
    dataset = dataset.map(lambda split: windows.as_arrays(split, source.fitting))
    return Data(dataset.train, dataset.validation, dataset.test, dataset.classes)
