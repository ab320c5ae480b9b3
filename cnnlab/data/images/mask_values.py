"""What each value or colour in a set of masks means. One file cannot tell, so all are asked."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from itertools import combinations, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cnnlab.backends.types import IGNORED
from cnnlab.data.images import mask_files
from cnnlab.data.images.mask_files import FEW, Contents
from cnnlab.support.errors import InputError, OptionError, setting
from cnnlab.support.options import show

Value = int | str  # a grey value or a palette index, or a colour such as "#804080"

IGNORE = "data.mask_ignore"
WHITE = 255
SPREAD = 8  # levels that lie this far apart are there to be seen, and are no class numbers
NOISE = 24  # how far from its own colour a JPEG may leave the inside of a region
SLIGHT = 0.002  # a smaller share of the flat areas of blurred masks may be a class, or noise
VIRIDIS = {"#440154", "#fde724"}  # the ends of Matplotlib's usual scale


class Expected(NamedTuple):
    """What a model says about the masks that it is to meet."""

    ignore: int = IGNORED
    classes: int | None = None  # as many as it has outputs for
    is_open: bool = False  # whether its outputs will follow the data
    values: list[Value] | None = None  # that it has learned from
    colours: list[str] | None = None
    has_unlabelled: bool = False


class Meaning(NamedTuple):
    values: list[Value]  # of each class, in order
    ignored: list[Value]
    view: str  # whether a palette is read by its "indices", its "greys" or its "colours"
    bit: Value  # what a set bit, or a wholly opaque file among transparent ones, stands for
    is_alpha: bool
    is_blurred: bool  # then any other value goes to the nearest class
    takes_predicted: bool = False  # whether the indices in what `predict` wrote are these classes

    def classes_of(self, stored: np.ndarray, file: Contents) -> np.ndarray:
        """(H, W) class numbers, for what `mask_files.read` gave."""
        if self.takes_predicted and file.stands_for:
            return np.array(file.numbers, np.uint8)[stored]
        labels = {value: label for label, value in enumerate(self.values)}
        labels |= dict.fromkeys(self.ignored, IGNORED)
        own = _values_in(file, self.view, self.bit, self.is_alpha)
        if stored.ndim == 2 and all(value in labels for value in own):
            return np.array([labels[value] for value in own], np.uint8)[stored]
        pixels = stored if stored.ndim == 3 else _points(own).astype(np.uint8)[stored]
        nearest = mask_files.nearest_levels(pixels, _points(labels))
        return np.array(list(labels.values()), np.uint8)[nearest]


def parse(values: Any, key: str) -> list[Value] | None:
    """A config's list. A colour is "#804080" or [128, 64, 128]."""
    if values is None:
        return None
    if not isinstance(values, list | tuple | np.ndarray):
        raise OptionError(
            f'{show(values)} is no list. Write [0, 255] or ["#000000", "#ff0000"].', key
        )
    parsed = [_parsed(value, key, index) for index, value in enumerate(values)]
    if any(isinstance(value, str) for value in parsed) and key == "mask_values":
        parsed = [_as_colour(value) for value in parsed]
    for value, count in Counter(parsed).most_common(1):
        if count > 1:
            raise OptionError(f"{value} is listed twice.", key)
    if key == "mask_values" and not 2 <= len(parsed) <= IGNORED:
        raise OptionError(f"masks have from 2 to {IGNORED} classes.", key)
    return parsed


def _parsed(value: Any, *key: str | int) -> Value:
    try:
        if isinstance(value, list | tuple | np.ndarray):
            red, green, blue = (int(str(part)) for part in value)
            return "#" + bytes([red, green, blue]).hex()
        text = str(value).strip()
        return _parsed(list(bytes.fromhex(text[1:])), *key) if text[:1] == "#" else int(text)
    except (ValueError, OptionError):
        problem = f'{show(value)} is neither a whole number nor a colour such as "#804080".'
        raise OptionError(problem, *key) from None


def _rgb(value: Value) -> list[int]:
    return list(bytes.fromhex(value[1:])) if isinstance(value, str) else [value] * 3


def _points(values: Collection[Value]) -> np.ndarray:
    return np.array([_rgb(value) for value in values]).reshape(-1, 3)


def _as_colour(value: Value) -> Value:
    return "#" + f"{value:02x}" * 3 if isinstance(value, int) and 0 <= value <= WHITE else value


def _distance(value: Value, others: Collection[Value]) -> int:
    """To the nearest of them, in the channel that differs most."""
    own = _rgb(value)
    steps = (max(abs(a - b) for a, b in zip(own, _rgb(other), strict=True)) for other in others)
    return min(steps, default=2**31)


def _values_in(file: Contents, view: str, bit: Value, is_alpha: bool) -> list[Value]:
    if file.kind == "colour" or (file.kind == "palette" and view == "colours"):
        return list(file.colours)
    if file.kind == "palette" and view == "greys":
        return [_rgb(colour)[0] for colour in file.colours]
    values: list[Value] = list(file.numbers)
    if file.kind == "bits" or (file.kind == "opaque" and is_alpha):
        values = [bit if number or file.kind == "opaque" else 0 for number in values]
    return [_as_colour(value) for value in values] if view == "colours" else values


def listed(values: Sequence[Value]) -> str:
    return str(list(values)).replace(" ", "")


def offer(values: Sequence[Value], key: str = "data.mask_values") -> str:
    return setting(key, list(values))


class Survey:
    """All the values of a set, where palettes are read in one way."""

    def __init__(self, files: Mapping[Path, Contents], view: str, bit: Value | None = None) -> None:
        self.files = files
        self.view = view
        self.is_alpha = any(file.kind == "alpha" for file in files.values())
        self.lossy = next((path for path, file in files.items() if file.is_lossy), None)
        # How far noise reaches, and most of it. A JPEG keeps brightness better than hue.
        self.reach = 2 * NOISE if view == "colours" else NOISE
        self.core = 16 if view == "colours" else 3
        self.holder: dict[Value, Path] = {}  # the first file with each value
        self.solid: set[Value] = set()  # those that fill an area somewhere
        self.flat: Counter[Value] = Counter()  # their pixels whose neighbours are nearly the same
        self.held: list[set[Value]] = []  # by each file
        small = (n for file in files.values() if file.kind != "bits" for n in file.numbers[:2])
        has_numbers = any(0 < n < SPREAD for n in small) and not (self.is_alpha or self.lossy)
        self.bit = bit or (1 if has_numbers else WHITE)
        for path, file in files.items():
            own = _values_in(file, view, self.bit, self.is_alpha)
            self.held.append(set(own))
            for value, is_solid, flat in zip(own, file.solid, file.flat, strict=True):
                self.holder.setdefault(value, path)
                self.solid.update([value] if is_solid else [])
                self.flat[value] += flat

    def unexplained(self, known: Collection[Value]) -> list[Value]:
        """The values that are neither known, nor noise or soft edges around those that are."""
        strays = [value for value in self.holder if value not in known]
        levels = list(known)
        are_apart = all(_distance(v, set(levels) - {v}) >= NOISE for v in levels)
        is_colour = self.view == "colours"
        are_bytes = all(0 <= _rgb(value)[0] <= WHITE for value in strays)
        is_noisy = self.lossy or (len(strays) > FEW and self.is_mostly_edges())
        if not (strays and are_bytes and (are_apart or (is_colour and is_noisy))):
            return strays
        if not is_noisy:  # an edge that was smoothed has several shades, and none fills an area
            return strays if len(strays) < 3 or self.solid.intersection(strays) else []
        large = [peak for peak, share in self.peaks.items() if share > SLIGHT]
        return [peak for peak in large if _distance(peak, levels) > self.reach / 2]

    def is_mostly_edges(self) -> bool:
        is_bright = any(64 <= max(_rgb(value)) < WHITE for value in self.holder)
        return is_bright and len(self.holder) > 2 * len(self.solid)

    @cached_property
    def peaks(self) -> dict[Value, float]:
        """Of blurred masks: the values that flat areas crowd around, each with its share of them.

        A gentle slope is flat too, but its values are spread evenly.
        """
        areas: Counter[Value] = Counter()
        cores: Counter[Value] = Counter()
        for value, count in (+self.flat).most_common():
            peak = next((one for one in areas if _distance(one, [value]) <= self.reach), value)
            areas[peak] += count
            cores[peak] += count if _distance(peak, [value]) <= self.core else 0
        least = max(SLIGHT / 20 * areas.total(), 8)
        found = [peak for peak, core in cores.items() if core > max(least, areas[peak] / 2)]
        return {peak: cores[peak] / areas.total() for peak in found if self._is_area(peak)}

    def _is_area(self, value: Value) -> bool:
        """Unless a JPEG has added noise, a class has exactly one value inside."""
        return bool(self.lossy) or _distance(value, self.solid) <= self.core or value in (0, WHITE)

    def levels(self) -> list[Value]:
        """The peaks, of which those near black or white are taken for that."""
        ends: list[Value] = ["#000000", "#ffffff"] if self.view == "colours" else [0, WHITE]
        found = [next((e for e in ends if _distance(e, [p]) <= SPREAD), p) for p in self.peaks]
        for end in [] if self.view == "colours" else ends:  # thin lines have no flat areas
            if _distance(end, self.holder) <= NOISE and _distance(end, found) > 2 * NOISE:
                found.append(end)
        return sorted(found)


def decide(
    files: Mapping[Path, Contents],
    given: list[Value] | None,
    ignored: list[Value],
    expected: Expected,
    testing: bool,
) -> Meaning:
    """Predicted masks hold class numbers, and say which values the others have for those."""
    noted = {tuple(file.stands_for) for file in files.values()} - {()}
    values = parse(noted.pop(), "mask_values") if len(noted) == 1 else None
    if values is None or (given or expected.values or values) != values:
        return _decide(files, given, ignored, expected, testing)
    drawn = {path: file for path, file in files.items() if not file.stands_for}
    meaning = _decide(drawn, given, ignored, expected._replace(values=values), testing=True)
    return meaning._replace(takes_predicted=True)


def _decide(
    files: Mapping[Path, Contents],
    given: list[Value] | None,
    ignored: list[Value],
    expected: Expected,
    testing: bool,
) -> Meaning:
    """By `data.mask_values` if it is `given`, else as the model learned, else unaided."""
    survey = Survey(files, _view(files))
    ignored = [*ignored, *{expected.ignore} - {IGNORED}]
    values = given or expected.values
    if values:
        fitting, as_held = _as_known(survey, values, ignored, expected)
        meaning = _meaning(fitting, as_held, ignored)
        strays = fitting.unexplained({*meaning.values, *meaning.ignored})
        are_numbers = set(survey.holder) - {*ignored, IGNORED} <= set(range(len(values)))
        if not strays:
            return meaning
        if not given and are_numbers and not survey.lossy:
            return _meaning(survey, list(range(len(values))), ignored)
        if given or testing:
            whose = "data.mask_values" if given else "the values that the model learned"
            raise _stray(fitting, strays, f"is not among {whose}, {listed(values)}")
    return _meaning(survey, _unaided(survey, ignored, expected), ignored)


def _meaning(survey: Survey, values: list[Value], ignored: list[Value]) -> Meaning:
    if survey.view == "colours":
        values = [_as_colour(value) for value in values]
        ignored = [_as_colour(value) for value in ignored]
    elif _distance(IGNORED, values) > (2 * NOISE if survey.lossy else 0):
        ignored = [*ignored, IGNORED]
    ignored = [value for value in dict.fromkeys(ignored) if value in survey.holder]
    is_blurred = bool(survey.lossy or survey.holder.keys() - {*values, *ignored})
    return Meaning(values, ignored, survey.view, survey.bit, survey.is_alpha, is_blurred)


def _stray(survey: Survey, strays: list[Value], problem: str) -> InputError:
    return InputError(
        f"The mask {survey.holder[strays[0]]} has pixels of value {strays[0]}, which {problem}. "
        f"List each class's value in data.mask_values, or say that those pixels have no label "
        f"with {offer(sorted(strays)[:40], IGNORE)}."
    )


# ---- Palettes ----


def _view(files: Mapping[Path, Contents]) -> str:
    """A palette's indices are the classes, unless it is only a way to store greys or colours.

    A program that shrinks PNG files gives each one a palette of its own, with the colours in use.
    """
    if any(file.kind == "colour" for file in files.values()):
        return "colours"
    palettes = [file for file in files.values() if file.kind == "palette"]
    entries = {pair for file in palettes for pair in zip(file.numbers, file.colours, strict=True)}
    indices = {index for index, _ in entries}
    colours = {colour for _, colour in entries}
    if not entries or any(len(set(file.colours)) < len(file.colours) for file in palettes):
        return "indices"
    has_moved = len(entries) > len(colours)
    are_own = len(entries) > len(indices) and not all(file.has_spare for file in palettes)
    if np.ptp(_points(colours), axis=1).any():
        return "colours" if has_moved or are_own else "indices"
    greys = sorted(_rgb(colour)[0] for colour in colours)
    plain = {n for file in files.values() if file.kind == "grey" for n in file.numbers}
    is_as_others = bool((plain - {0}) & (set(greys) - indices))
    return "greys" if has_moved or are_own or is_as_others or not _is_spread(greys) else "indices"


def _as_known(
    survey: Survey, values: list[Value], ignored: list[Value], expected: Expected
) -> tuple[Survey, list[Value]]:
    """The way to read these files in which they hold those values, and the values as they do."""
    files = survey.files
    if isinstance(values[0], str):
        return Survey(files, "colours"), values
    shown = {colour for file in files.values() for colour in file.colours}
    if shown and expected.colours and values == expected.values:
        colours: list[Value] = list(expected.colours)
        by_index = Meaning(values, ignored, "indices", WHITE, False, False)
        if survey.view == "indices" and colours_of(files, by_index, expected) == colours:
            return survey, values
        by_colour = Survey(files, "colours")
        if not by_colour.unexplained({*colours, *map(_as_colour, ignored)}):
            return by_colour, colours
    are_greys = shown and shown <= {_as_colour(value) for value in (*values, *ignored, IGNORED)}
    view = "greys" if are_greys and survey.view == "indices" else survey.view
    survey = Survey(files, view, WHITE if WHITE in values else values[1])
    if values == [0, 1] and set(survey.holder) <= {0, WHITE} and not expected.has_unlabelled:
        return Survey(files, view), [0, WHITE]
    return survey, values


def colours_of(
    files: Mapping[Path, Contents], meaning: Meaning, expected: Expected
) -> list[str] | None:
    """Each class's, if the masks show them in colours that can be told apart."""
    known = expected.colours if meaning.values == expected.values else None
    shown: dict[Value, str] = {}
    for file in files.values() if meaning.view == "indices" else []:
        if not (meaning.takes_predicted and file.stands_for):
            shown.update(zip(file.numbers, file.colours, strict=False))
    if meaning.view == "colours":
        colours = [str(value) for value in meaning.values]
    elif shown:  # a class that no mask shows gets an arbitrary one
        spare = known or [f"#{(n + 1) * 0x9E3779 % 2**24:06x}" for n in range(IGNORED)]
        colours = [shown.get(value, spare[n]) for n, value in enumerate(meaning.values)]
    else:
        return list(known) if known else None
    return colours if len(set(colours)) == len(colours) and _points(colours).max() >= 64 else None


# ---- Finding the values unaided ----


def _unaided(survey: Survey, ignored: list[Value], expected: Expected) -> list[Value]:
    count = expected.classes
    skipped = {*ignored, *(map(_as_colour, ignored) if survey.view == "colours" else [])}
    values = sorted(survey.holder.keys() - skipped)
    _require_one_kind(survey.files)
    if not survey.lossy and survey.view != "colours":
        if set(survey.holder) <= {0, WHITE}:
            return [0, WHITE]
        if count and set(values) <= {*range(count), IGNORED}:
            return _as_numbers(survey, count, expected)
    if survey.lossy or (survey.is_mostly_edges() and len(values) != count):
        levels = [level for level in survey.levels() if level not in skipped]
        if survey.lossy or len(values) > FEW or len(levels) == count:
            return _blurred(survey, levels, skipped)
        if survey.view != "colours" and len(values) > len(levels) + 2 and len(levels) > 1:
            raise InputError(
                f"The masks hold {listed(values)}, of which some lie only along edges. Say which "
                f"are classes: {offer(levels)} or {offer(values)}."
            )
    if len(values) > IGNORED or (survey.view == "colours" and len(values) < 2):
        raise InputError(
            f"The masks hold {len(values):,} different values, such as {values[-1:]}, but there "
            f"must be from 2 to {IGNORED} classes. Give each class's value in data.mask_values."
        )
    if survey.view != "colours":
        values = _of_greys(survey, values, expected)  # type: ignore[arg-type]
    _require_alike(survey, values)
    return values


def _require_alike(survey: Survey, values: list[Value]) -> None:
    """Refuses signs that one class has different values in different files."""
    held = {frozenset(own) for own in survey.held if len(own) > 1}
    are_shades = isinstance(values[0], str) or _is_sparse([int(value) for value in values])
    bright = [value for value in values if are_shades and max(_rgb(value)) >= 64]
    close = (two for two in combinations(bright, 2) if _distance(two[0], two[1:]) <= 2)
    twins = next((two for two in close if not any(own.issuperset(two) for own in held)), None)
    if twins:
        sign = f"hold {listed(twins)}, but never together"
    elif len(set(map(len, held))) > 1 and all(own >= VIRIDIS for own in held):
        sign = "have Matplotlib's colours, which it scales anew for each file"
    else:
        return
    raise InputError(
        f"The masks {sign}, so a class may have several values. Save them as class numbers. "
        f"Or, if each value is one class, say so: {offer(values)}."
    )


def _require_one_kind(files: Mapping[Path, Contents]) -> None:
    """Beside masks in colour, a class number would be taken for a shade of black."""
    coloured = next((path for path, file in files.items() if file.kind == "colour"), None)
    for path, file in files.items() if coloured else []:
        if file.kind == "grey" and not file.is_lossy and 0 < file.numbers[-1] < SPREAD:
            raise InputError(
                f"The mask {coloured} is in colour, but {path} holds class numbers. "
                "Save them all alike."
            )


def _blurred(survey: Survey, levels: list[Value], ignored: set[Value]) -> list[Value]:
    """The levels, unless there is a sign of classes between them, or of noise among them."""
    known = {*levels, *ignored}
    shares = survey.peaks.values()
    heavy = [value for value, count in survey.flat.items() if count > survey.flat.total() / 100]
    is_merged = survey.lossy and any(_distance(one, known) > survey.reach / 2 for one in heavy)
    is_clear = sum(shares) > 0.6 and min(shares) > SLIGHT and not is_merged
    if len(levels) > 1 and is_clear and not survey.unexplained(known):
        return levels
    cause = f"{survey.lossy} is a JPEG or the like" if survey.lossy else "The masks are soft"
    raise InputError(
        f"{cause}, and the classes' values cannot be told from the blur. Save the originals as "
        "PNG. Or, if the values lie far apart, give them all. Check and complete this guess: "
        f"{offer(levels if len(levels) > 1 else [0, WHITE])}."
    )


def _of_greys(survey: Survey, values: list[int], expected: Expected) -> list[Value]:
    count = expected.classes
    numbers = [value for value in values if value != IGNORED]
    if not numbers:
        return _as_numbers(survey, count or 2, expected)
    is_sparse = _is_sparse(numbers)
    if len(values) > 1 and _is_spread(values):
        gaps = np.diff(values)
        is_in_step = len(gaps) == 1 or gaps[-1] <= 2 * gaps[:-1].max()
        if values == numbers or count == len(values) or (is_in_step and count != len(numbers)):
            return list(values)
        if count == len(numbers):
            return list(numbers)
        raise _class_or_none(values, IGNORED)
    if is_sparse and IGNORED in values and (expected.is_open or WHITE - numbers[-1] < SPREAD):
        raise _class_or_none(values, IGNORED)
    if is_sparse and expected.is_open and len(numbers) > 2 and numbers[-2] < len(numbers):
        raise _class_or_none(values, numbers[-1])  # such as 250 or 65535, after class numbers
    counts_from_one = len(numbers) > 1 and numbers == list(range(1, len(numbers) + 1))
    if (counts_from_one or is_sparse) and (expected.is_open or count == len(numbers)):
        return list(numbers)
    strays: list[Value] = [value for value in numbers if not 0 <= value < (count or IGNORED)]
    if strays:
        last = (count or IGNORED) - 1
        problem = f"is past the classes 0 to {last}. The masks hold {listed(numbers)}"
        raise _stray(survey, strays, problem)
    return _as_numbers(survey, max(numbers[-1] + 1, 2), expected)


def _class_or_none(values: list[int], odd: int) -> InputError:
    others = offer([value for value in values if value != odd])
    return InputError(
        f"The masks hold {listed(values)}, so {odd} may be a class, or mean no label. Say which "
        f"are classes: {offer(values)} or {others if odd == IGNORED else offer([odd], IGNORE)}."
    )


def _as_numbers(survey: Survey, count: int, expected: Expected) -> list[Value]:
    """Unless two tools seem to have saved the second class, one as 1 and the other as 255."""
    with_white = [own for own in survey.held if WHITE in own]
    is_apart = set(survey.holder) == {0, 1, WHITE} and all(own == {0, WHITE} for own in with_white)
    is_mostly = 2 * sum(own <= {0, WHITE} for own in with_white) >= len(survey.files)
    if is_mostly or (is_apart and not expected.has_unlabelled):
        other = min(survey.holder.keys() - {0, WHITE})
        raise InputError(
            f"{'Most' if is_mostly else 'Some'} masks hold only 0 and 255, but "
            f"{survey.holder[other]} holds {other}. So 255 may be a class, or mean no label. Save "
            "them all alike, or list the classes' values in data.mask_values."
        )
    return list(range(count))


def _is_sparse(values: Sequence[int]) -> bool:
    return values[-1] > 4 * len(values) + 32


def _is_spread(values: Sequence[int]) -> bool:
    return all(b - a >= SPREAD for a, b in pairwise(values))
