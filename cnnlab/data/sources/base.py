"""A config's `data` section: what all sources share, and what those of one family do."""

import re
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, Self, cast

import numpy as np

from cnnlab.backends.augmentation import Augment
from cnnlab.backends.types import Shape
from cnnlab.data import groups
from cnnlab.data.classes import allow_absent, choose_classes, composed, with_models_names
from cnnlab.data.dataset import Dataset, Rows, Split
from cnnlab.data.holdout import SplitRule, hold_out, limited, with_fair_validation
from cnnlab.data.images import cache, reading
from cnnlab.data.images.cache import Decoded
from cnnlab.data.images.mask_values import Expected
from cnnlab.data.images.reading import TIMM_FITS, Fit, Fitting, WhiteLevel
from cnnlab.data.preprocessing import Normalization
from cnnlab.support.errors import InputError, OptionError, setting, worded
from cnnlab.support.options import Choice, Count, Flag, Share, Text, Whole, checked

FOLDS = 5  # unless `data.folds` says otherwise


class Request(NamedTuple):
    """What a model asks of a source."""

    shape: Shape  # that image files are fitted to
    fitting: Fitting
    testing: bool = False  # nothing need then be there to train on
    known: Sequence[str] = ()  # the classes of the model that is to be tested


@dataclass
class DataSource(Choice, family="data source"):
    """A member says `class Npz(DataSource, kind="npz")`, and has its own options and `load`."""

    path: Text | None = None
    classes: list[Text] | None = None
    validation: Share = 0.0
    folds: Count | None = None
    fold: Whole | None = None
    limit: Count | None = None
    normalize: Any = field(default=True, metadata={"either": (Flag, Normalization)})
    augment: Augment = field(
        default_factory=Augment, metadata={"either": (Augment, Literal["auto"])}
    )
    # Every source has these two, since any model of images may be given files to predict.
    fit: Fit | None = None
    white_level: WhiteLevel | None = None
    targets: Literal["labels", "tags", "values", "masks", "inputs"] | None = None

    expected = ""  # what `expect` was last told
    reads_files = False
    expected_masks = Expected()  # what the model says about the values in masks' files
    fit_is_open = False  # whether the user has left `fit` to the default
    inherited = Fitting()  # that of the weights which a run starts from
    default_fit: ClassVar[Fit] = "crop"
    offers: ClassVar[Sequence[str]] = ()  # what it can read its targets as, besides labels

    def load(self, request: Request) -> Dataset:
        """All that the source holds, before classes are chosen or samples held out."""
        raise NotImplementedError

    # ---- The options ----

    @classmethod
    def from_mapping(cls, data: Any) -> Self:
        """Another source's option is dropped if it has its default, and is otherwise refused."""
        own = dict(data)
        for key in data:
            owners = [one for one in cls.kinds.values() if key in {f.name for f in fields(one)}]
            if not owners or cls in owners:
                continue
            if owners[-1](**{key: own.pop(key)}) != owners[-1]():
                names = ", ".join(one.kind for one in owners)
                raise OptionError(f"{cls.kind} has no such option. It is for: {names}.", key)
        return super().from_mapping(own)

    def check(self) -> None:
        given = isinstance(self.normalize, dict | Normalization)
        self.normalize = checked("normalize", Normalization if given else Flag, self.normalize)
        self.fit_is_open = self.fit_is_open or self.fit is None
        self.fit = self.fitting.fit
        if self.targets == "masks" and "masks" not in self.offers:
            raise OptionError(f"{self.name} has no masks.", "targets")
        if self.targets == "inputs" and (self.augment.moves or self.augment.mixes):
            problem = "the targets would not follow. An autoencoder can take cutout and colour."
            raise OptionError(problem, "augment")
        if self.classes is not None and len(self.classes) < 2:
            raise OptionError("a classifier needs at least two classes.", "classes")
        first: dict[str, int] = {}
        for index, name in enumerate(self.classes or []):
            if first.setdefault(composed(name), index) != index:
                raise OptionError(f"'{name}' is listed twice.", "classes", index)
        if self.folds is not None or self.fold is not None:
            self._check_folds()

    def _check_folds(self) -> None:
        self.folds = self.folds or FOLDS
        self.fold = self.fold or 0
        if self.folds < 2:
            raise OptionError("cross-validation needs at least two.", "folds")
        if self.fold >= self.folds:
            problem = f"there are {self.folds} folds, which count from 0 to {self.folds - 1}."
            raise OptionError(f"{problem} For more, set data.folds.", "fold")

    @property
    def name(self) -> str:
        return self.kind

    @property
    def fitting(self) -> Fitting:
        fit = self.fit or self.default_fit
        if fit not in TIMM_FITS:
            return Fitting(fit, self.white_level, first=self.inherited.first)
        like = replace(self.inherited, fit=fit, white_level=self.white_level)
        is_stated = isinstance(self.normalize, Normalization)
        return like.with_mean(self.normalize.mean) if is_stated else like

    @property
    def location(self) -> Path:
        """`path`, for a source that cannot do without. A config may leave it to an override."""
        if self.path is None:
            flag = worded(", or pass --set data.path=PATH", "")
            raise OptionError(f"{self.name} needs a path. Add one{flag}.")
        return Path(self.path)

    def resolve_paths(self, absolute: Callable[[str, str], str]) -> None:
        """Replaces each path with `absolute(path, key)`, where the key is such as "data.path"."""
        self.path = self.path and absolute(self.path, "data.path")

    def paths(self) -> dict[str, str]:
        """The options that hold a path, such as "path" and "images"."""
        found: dict[str, str] = {}
        self.resolve_paths(lambda path, key: found.setdefault(key.removeprefix("data."), path))
        return found

    def private(self) -> dict[str, str]:
        """The options that may name a person, and so stay out of a model that is shared."""
        return self.paths()

    def expect(self, targets: Any) -> None:
        """Says whether the caller wants "labels", "tags", "values", "masks", or "labels or tags".

        A table's 7, or the 255 in a map, may be a class or a value, and the data cannot tell.
        Labels are what a source gives unasked, and `data.targets` has the last word.
        """
        self.expected = targets
        if self.targets is None and targets in self.offers:
            self.targets = targets

    # ---- The samples ----

    def read(self, shape: Shape, numbered: bool = False) -> Dataset:
        """All samples of the chosen classes. Image files are fitted to `shape`.

        If they are `numbered`, each split's `rows` tell where in the source its samples lay.
        """
        dataset = self.load(Request(shape, self.fitting))
        if numbered:
            dataset = dataset.map(Split.numbered)
        if self.classes is not None:
            dataset = choose_classes(dataset, self.classes)
        return self._with_targets(dataset)

    def read_for_run(self, shape: Shape, begun_with: Fitting | None) -> Dataset:
        """`read`, for a run. It settles those of `fit` and `white_level` that are left open."""
        return self.read(shape)

    def read_test(
        self,
        shape: Shape,
        fitting: Fitting | None = None,
        known: Sequence[str] = (),
        numbered: bool = False,
    ) -> Dataset:
        """For scoring a model of the `known` classes: the data, with `test` chosen and limited.

        A folder needs no train/ for this, and may lack some of the chosen classes. If it has no
        splits, all of it is the test set.
        """
        dataset = self.load(Request(shape, fitting or self.fitting, True, known))
        if numbered:
            dataset = dataset.map(Split.numbered)
        if not dataset.has_splits:
            dataset = replace(dataset, test=dataset.train, has_train=False)
        if self.classes is not None:
            dataset = with_models_names(dataset, self.classes, known)
            if self.reads_files:
                dataset = allow_absent(dataset, self.classes)
            dataset = choose_classes(dataset, self.classes)
        dataset = replace(dataset, test=dataset.test and limited(dataset.test, self.limit))
        return self._with_targets(dataset)

    def divide(
        self, dataset: Dataset, seed: int, are_classes: bool, rule: SplitRule = "content"
    ) -> Dataset:
        """Settles the validation split, and cuts each split down to the limit."""
        if self.folds:
            return self._with_fold(dataset, self.folds, are_classes)
        if rule == "content":
            dataset = with_fair_validation(dataset)
        else:
            are_classes = dataset.classes is not None
        if self.validation and dataset.validation:
            note = "the data has its own validation split, so data.validation is not used"
            dataset = replace(dataset, notes=[*dataset.notes, note])
        elif self.validation and dataset.groups:
            dataset = groups.with_groups_held_out(dataset, self.validation, seed, are_classes)
        elif self.validation:
            train, validation = hold_out(dataset.train, self.validation, seed, are_classes, rule)
            dataset = replace(dataset, train=train, validation=validation)
        return dataset.map(lambda split: limited(split, self.limit))

    def _with_fold(self, dataset: Dataset, folds: int, are_classes: bool) -> Dataset:
        """The limit comes first, so that all folds divide the same samples."""
        dataset = dataset.map(lambda split: limited(split, self.limit))
        return groups.with_fold_held_out(dataset, self.fold or 0, folds, are_classes)

    def with_whole_pictures(self, dataset: Dataset) -> Dataset:
        """For training. A random crop must reach the parts that the centre crop has cut off."""
        if not (self.augment.crop and dataset.is_cut):
            return dataset
        x = copy(cast(Rows, dataset.train.x))
        x.wholes = cache.load_wholes(self.location, x, self.fitting)
        return replace(dataset, train=dataset.train._replace(x=x.as_array()))

    def _with_targets(self, dataset: Dataset) -> Dataset:
        if self.targets != "inputs":
            return dataset
        return replace(dataset.map(_as_own_targets), classes=None, mask_values=None)


def _as_own_targets(split: Split) -> Split:
    """For an autoencoder. Each sample's target is itself, with bytes divided by 255."""
    unit = np.float32(255 if split.x.dtype == np.uint8 else 1)
    return Split(split.x, np.asarray(split.x) / unit)


@dataclass
class ImageFiles(DataSource):
    """The user's own pictures, which stay on disk."""

    skip_unreadable: Flag = False
    group_pattern: Text | None = None

    reads_files = True
    one_class_advice = ""

    def check(self) -> None:
        super().check()
        try:
            re.compile(self.group_pattern or "")
        except (re.error, OverflowError, RecursionError) as error:
            raise OptionError(f"is no regular expression: {error}.", "group_pattern") from error

    def private(self) -> dict[str, str]:
        """A pattern such as smith|jones spells its groups out."""
        pattern = self.group_pattern or ""
        return self.paths() | ({"group_pattern": pattern} if "|" in pattern else {})

    @property
    def image_folder(self) -> Path:
        """Where the paths begin that `group_pattern` is matched against."""
        return self.location if self.location.is_dir() else self.location.parent

    def read(self, shape: Shape, numbered: bool = False) -> Dataset:
        dataset = super().read(shape, numbered)
        if dataset.classes and len(dataset.classes) == 1:
            raise InputError(
                f"{self.path} has only one class, {dataset.classes[0]}, and a classifier needs "
                f"two.{self.one_class_advice}"
            )
        return dataset

    def read_for_run(self, shape: Shape, begun_with: Fitting | None) -> Dataset:
        """The images show what suits them once they are decoded, and may then be decoded again."""
        white_level = self.white_level

        def take(fitting: Fitting) -> None:
            if self.fit_is_open and self.default_fit == "crop":
                self.fit = fitting.fit if begun_with else self._preferred(fitting.fit)
            self.white_level = white_level or fitting.white_level

        take(begun_with or cache.last_suited(self.location))
        dataset = self.read(shape)
        tried = self.fitting
        take(begun_with or dataset.suited)
        return dataset if self.fitting == tried else self.read(shape)

    def _preferred(self, suited: Fit) -> Fit:
        """The crop mode that the weights know, unless it would cut away most of the images."""
        theirs = self.inherited.fit
        is_harmful = theirs == "center" and suited != "crop"
        return theirs if theirs in TIMM_FITS and not is_harmful else suited

    def report(self, problems: dict[int, str], total: int) -> list[str]:
        """Names the unreadable files, by row: in notes if they are skipped, or else in an error."""
        if not problems:
            return []
        lines = reading.first_few([problems[row] for row in sorted(problems)])
        share = f"{len(problems):,} of the {total:,} images"
        if self.skip_unreadable:
            return [f"skipped {share}:", *(f"  {line}" for line in lines)]
        advice = f"To go on without them, run with {setting('data.skip_unreadable', True)}."
        raise InputError("\n".join([f"{share} cannot be read.", *lines, advice]))

    def assemble(
        self,
        images: Decoded,
        y: np.ndarray,
        splits: Sequence[str],
        testing: bool,
        notes: list[str],
        group_names: Sequence[str] = (),
    ) -> Dataset:
        """Of the images that could be read. Each is in train, val or test, or all are in "".

        A source that knows each image's group gives its name. Otherwise `group_pattern` finds it.
        """
        if self.folds and "val" in splits:
            notes = [*notes, "the folds are drawn from train and val together"]
            splits = ["train" if split == "val" else split for split in splits]
        rows: dict[str, list[int]] = {}
        for row in images.facts:
            rows.setdefault(splits[row] or "train", []).append(row)
        first = "test" if testing and "train" not in rows else "train"
        if first not in rows:
            raise InputError(f"{self.path} has no {first} images that can be read.")
        parts = {split: Split(images.x, y).take(np.array(some)) for split, some in rows.items()}
        group_names = self._groups(parts, group_names, is_only_scored=testing and len(parts) == 1)
        notes = notes + reading.notes_on(list(images.facts.values()), images.fitting)
        dataset = Dataset(parts[first], parts.get("test"), parts.get("val"), notes=notes)
        dataset = replace(dataset, groups=group_names)
        dataset = replace(dataset, is_cut=reading.is_cut(images.facts.values(), images.fitting))
        suited = reading.suited(list(images.facts.values()))
        return replace(dataset, has_splits=any(splits), has_train=first == "train", suited=suited)

    def _groups(
        self, parts: dict[str, Split], names: Sequence[str], is_only_scored: bool
    ) -> Sequence[str]:
        if self.group_pattern:
            if names:
                raise OptionError("a column gives the groups already. Keep one.", "group_pattern")
            files = cast(Rows, next(iter(parts.values())).x).files
            names = groups.named_by(self.group_pattern, files, self.image_folder)
            if is_only_scored and not all(
                names[row] for part in parts.values() for row in part.rows
            ):
                return ()  # other data may be named in another way
            groups.require_matches(self.group_pattern, parts.values(), names)
        if names:
            names = groups.spelled_alike(names)
            groups.require_apart(parts, names)
        return names
