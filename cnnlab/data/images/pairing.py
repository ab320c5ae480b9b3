"""Which file is the mask of which image.

A layout is two patterns, such as `{split}/{name}.*` and `{split}annot/{name}.*`. Two files are a
pair if the same text stands in their braces. Where the user gives no patterns, a few files propose
some: what a file's path shares with a similar path goes in braces, and the rest is spelt out.
"""

import math
import re
from collections import Counter, defaultdict
from difflib import SequenceMatcher
from functools import cached_property
from itertools import combinations
from pathlib import Path
from statistics import mean
from typing import NamedTuple

import numpy as np

from cnnlab.data.classes import composed
from cnnlab.data.images import decoding, listing, reading
from cnnlab.data.images.mask_drawing import is_predicted
from cnnlab.data.splits import SPLITS, split_named, unwrapped
from cnnlab.support.errors import InputError, OptionError, setting

SPLIT = "|".join(spelling.pattern for spelling in SPLITS.values())
SLOT = re.compile(r"\{(\w+)\}")
TOKEN = re.compile(r"(?i:train(?:ing)?|val(?:id(?:ation)?)?|test(?:ing)?)|[A-Z]?[a-z]+|\d+|.")
MASK_WORDS = re.compile(
    r"mask|label(?!l?ed)|lbl|annot|segm|truth|manual|trimap|target|\b(gts?|ann|seg)\b"
)
IMAGE_WORDS = re.compile(r"image|img|photo|picture|input|frame")
SECOND_CHOICE = re.compile(r"instance|object|colou?r|overlay|preview|visual|\b(inst|vis|viz)\b")
# As in imagesTr and DUTS-TE.
ABBREVIATED = {"train": r"[a-z]Tr|[-_]TR", "test": r"[a-z]Ts|[-_]T[ES]"}
USUAL = [
    ("images/{name}.*", "masks/{name}.*"),
    ("{part1}/images/{name}.*", "{part1}/masks/{name}.*"),
]
PROPOSERS = 48  # files that propose layouts
NEIGHBOURS = 12  # the most similar paths, which each of them is compared with
MOST_TRIED = 24  # of the layouts that are proposed most often

Slots = dict[str, str]  # what stands in each pair of braces


class Pair(NamedTuple):
    image: Path
    mask: Path
    split: str  # train, val or test, or "" in a set without splits


class Pairing(NamedTuple):
    pairs: list[Pair]
    notes: list[str]
    strays: list[str]  # a line for each file that lacks its partner, if any mask does


def find(path: Path, images: str | None, masks: str | None) -> Pairing:
    """By the user's patterns, as far as there are any."""
    folder = _Folder(path)
    if images and masks:
        layouts = [_Layout(folder, images, masks)]
    elif images or masks:
        options = [_Layout(folder, images or a, masks or b) for a, b in _proposals(folder, True)]
        layouts = sorted(options, key=lambda one: (-len(one.pairs), one.is_second_choice))[:1]
    else:
        layouts = _unaided(folder)
    if not layouts or not layouts[0].pairs:
        raise InputError(_why_none(folder, images, masks))
    return _pairing(folder, layouts)


def tidy_pattern(pattern: str, key: str) -> str:
    """A user may as well name a folder, or write a star for the name."""
    text = pattern.replace("\\", "/").removeprefix("./").rstrip("/")
    if Path(text).is_absolute() or ".." in text.split("/"):
        raise OptionError("it is a pattern for files within data.path, as in gt/{name}.png.", key)
    if re.search("[{}]", SLOT.sub("", text)):
        raise OptionError("braces must hold a word, as in {split}/{name}.png.", key)
    if set(SLOT.findall(text)) - {"split"}:
        return text
    folders, slash, last = text.rpartition("/")
    return folders + slash + last.replace("*", "{name}", 1) if "*" in last else text + "/{name}.*"


class _Folder:
    """Its pictures, by their paths within it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.wrappers = unwrapped(path).relative_to(path).parts
        self.files = {file.relative_to(path).as_posix(): file for file in listing.find_images(path)}
        self._matches: dict[str, dict[str, Slots]] = {}

    def matching(self, pattern: str) -> dict[str, Slots]:
        if pattern not in self._matches:
            regex = _regex(composed(pattern))
            found = ((name, regex.fullmatch(composed(name))) for name in self.files)
            self._matches[pattern] = {name: match.groupdict() for name, match in found if match}
        return self._matches[pattern]


def _regex(pattern: str) -> re.Pattern[str]:
    """Capitals do not count, and a pattern may leave out the file's type."""
    regex = ""
    for piece in re.split(r"(\{\w+\}|\*)", pattern.removesuffix(".*")):
        slot = SLOT.fullmatch(piece)
        if not slot:
            regex += "[^/]*" if piece == "*" else re.escape(piece)
        elif f"(?P<_{slot[1]}>" in regex:
            regex += f"(?:{SPLIT})" if slot[1] == "split" else f"(?P=_{slot[1]})"
        else:
            regex += f"(?P<_{slot[1]}>{SPLIT if slot[1] == 'split' else '.+?'})"
    ending = "" if listing.is_image(Path(pattern)) else r"\.[^./]+"
    return re.compile(regex + ending, re.IGNORECASE | re.DOTALL)


class _Layout:
    """Two patterns, and the files that they pair."""

    def __init__(self, folder: _Folder, images: str, masks: str) -> None:
        self.folder = folder
        self.patterns = images, masks
        self.shared = sorted(set(SLOT.findall(images)) & set(SLOT.findall(masks)))
        self.clashes: list[tuple[str, str]] = []  # files on one side that have the same name
        self.images = self._by_key(images, masks)
        self.masks = self._by_key(masks, images)
        for key in [key for key in self.masks if key not in self.images]:
            bare = re.sub(r"(?i)[_ .-]mask$", "", key)  # which only some of them may add
            if bare in self.images and bare not in self.masks:
                self.masks[bare] = self.masks.pop(key)
        self.pairs = {
            image: self.masks[key] for key, image in self.images.items() if key in self.masks
        }

    def _by_key(self, pattern: str, other: str) -> dict[str, str]:
        """A file that fits both patterns belongs to the one that spells out more."""
        yields = len(_spelt_out(other)) > len(_spelt_out(pattern)) or other == pattern
        taken = self.folder.matching(other) if yields else {}
        order = sorted(self.shared, key=lambda slot: (slot == "name", slot))
        found: dict[str, str] = {}
        for name, slots in self.folder.matching(pattern).items():
            key = "/".join(slots[f"_{slot}"] for slot in order)
            key = re.sub(rf"(?i)(?<![^/])({SPLIT})/", lambda word: f"{_split(word[1])}/", key)
            if name not in taken and found.setdefault(key, name) != name:
                self.clashes.append((found[key], name))
        return found

    @cached_property
    def files(self) -> set[str]:
        return {*self.pairs, *self.pairs.values()}

    @cached_property
    def words(self) -> list[str]:
        """For each side, the words that only its pattern has."""
        texts = [re.sub(r"(?<=[a-z])(?=[A-Z])", " ", _spelt_out(one)) for one in self.patterns]
        images, masks = (set(re.findall("[a-z]+", text.lower())) for text in texts)
        return [" ".join(sorted(images - masks)), " ".join(sorted(masks - images))]

    @cached_property
    def is_second_choice(self) -> bool:
        """Masks of single objects, for looking at, or from `predict` serve only if no others do."""
        first = [self.folder.files[name] for name in next(iter(self.pairs.items()), ())]
        return bool(SECOND_CHOICE.search(" ".join(self.words))) or any(map(is_predicted, first))

    @cached_property
    def by_names(self) -> int:
        """Above 0 if the names say that the sides are the right way round, and below 0 if not."""
        images, masks = (bool(MASK_WORDS.search(words)) for words in self.words)
        return masks - images

    @cached_property
    def is_plausible(self) -> bool:
        """Whether the second side may hold the masks of the first: by names, or else by content."""
        if self.by_names:
            return self.by_names > 0
        try:
            some = list(self.pairs.items())[:: len(self.pairs) // 3 + 1]
            images, masks = (
                mean(_roughness(self.folder.files[name]) for name in side)
                for side in zip(*some, strict=True)
            )
        except InputError:
            return False
        first, second = (bool(IMAGE_WORDS.search(words)) for words in self.words)
        if first != second:
            return first and masks < 0.5
        return masks < min(0.5, images / 2)

    def specific(self) -> "_Layout":
        """With braces only where the paths differ, and {split} where they name the splits."""
        images, masks = self.patterns
        found = self.folder.matching(masks)
        for slot in set(self.shared) - {"name", "split"}:
            texts = {found[name][f"_{slot}"] for name in self.pairs.values()}
            above = {text.rpartition("/")[0] for text in texts}
            last = {text.rpartition("/")[2] for text in texts}
            if len(above) == 1 and (len(last) == 1 or all(map(_split, last))):
                new = "/".join([*above - {""}, min(last) if len(last) == 1 else "{split}"])
                images = images.replace(f"{{{slot}}}", new)
                masks = masks.replace(f"{{{slot}}}", new)
        layout = _Layout(self.folder, images, masks)
        return layout if layout.pairs == self.pairs else self

    def split_of(self, image: str) -> tuple[str, bool]:
        """Its split, if any, and whether that is surely one: beside bus, train may be a subject."""
        images, masks = self.patterns
        slots = self.folder.matching(masks)[self.pairs[image]] | self.folder.matching(images)[image]
        if "_split" in slots:
            return _split(slots["_split"]), True
        folders = image.split("/")[:-1]
        outer = len(folders) - slots.get("_name", "").count("/")
        for depth in range(len(self.folder.wrappers), len(folders)):
            split = split_named(folders[depth]) or _abbreviated(folders[depth])
            if split:
                return split, depth < outer and bool(_split(folders[depth]))
        return "", False

    def offer(self) -> str:
        images, masks = self.patterns
        keys = f"{setting('data.images', images)} {setting('data.masks', masks)}"
        return f"  {keys}   ({_counted(len(self.pairs), 'pair')})"


def _split(word: str) -> str:
    return next((split for split, how in SPLITS.items() if how.fullmatch(word.lower())), "")


def _abbreviated(folder: str) -> str:
    return next((split for split, how in ABBREVIATED.items() if re.search(f"({how})$", folder)), "")


def _spelt_out(pattern: str) -> str:
    return SLOT.sub(" ", pattern.removesuffix(".*"))


def _roughness(file: Path) -> float:
    """The share of pixels that differ from the one beside them. A mask has few."""
    with decoding.session():
        picture, _ = decoding.as_stored(file)
    pixels = np.atleast_3d(np.asarray(picture))[:: picture.height // 256 + 1]
    return float((pixels[:, 1:] != pixels[:, :-1]).any(axis=2).sum() / pixels[..., 0].size)


# ---- Finding the patterns ----


def _unaided(folder: _Folder) -> list[_Layout]:
    """One layout, or one for each split where those are arranged in different ways."""
    inside = "".join(f"{name}/" for name in folder.wrappers)
    for images, masks in USUAL:
        usual = _Layout(folder, inside + images, inside + masks)
        if 2 * len(usual.pairs) >= len(usual.masks) > 0:
            return [usual.specific()]
    options = _options(folder)
    chosen = options[:1]
    for other in options[1:]:
        is_apart = not any(other.files & one.files for one in chosen)
        is_large = 2 * len(other.pairs) >= len(chosen[0].pairs)
        splits = [{one.split_of(image)[0] for image in one.pairs} for one in (*chosen, other)]
        is_other_split = all(not a & b and "" not in a | b for a, b in combinations(splits, 2))
        if is_apart and is_other_split:
            chosen.append(other)
        elif is_large and other.is_second_choice == chosen[0].is_second_choice:
            lines = [f"The pictures in {folder.path} can be paired in several ways. Choose one:"]
            raise InputError("\n".join([*lines, *(one.offer() for one in options[:6])]))
    return chosen


def _options(folder: _Folder) -> list[_Layout]:
    """The layouts that make sense, with the best first."""
    tried = [_Layout(folder, *patterns) for patterns in _proposals(folder)]
    options: list[_Layout] = []
    for one in sorted(tried, key=lambda one: (-len(one.pairs), len(one.shared))):
        # One that pairs only some of a better one's files, in any way, is a coincidence of names.
        is_new = not any(one.files < other.files or one.pairs == other.pairs for other in options)
        if one.pairs and is_new and one.is_plausible:
            options.append(one)
    # Two kinds of mask pair with each other too.
    masks = [set(one.pairs.values()) for one in options if one.by_names > 0]
    options = [one for one in options if not any(one.pairs.keys() & some for some in masks)]
    most = max((len(one.pairs) for one in options), default=0)
    options.sort(key=lambda one: (2 * len(one.pairs) < most, one.is_second_choice))
    return [one.specific() for one in options]


def _proposals(folder: _Folder, specific: bool = False) -> list[tuple[str, str]]:
    """Pairs of patterns, each both ways round."""
    names = list(folder.files)
    tokens = {name: TOKEN.findall(composed(name).rpartition(".")[0]) for name in names}
    holders = defaultdict(list)
    for name in names:
        for token in set(tokens[name]):
            holders[token].append(name)
    rarity = {token: math.log(len(names) / len(some)) for token, some in holders.items()}
    # A few masks among many photos must be heard too.
    named = [name for name in names if MASK_WORDS.search(name.lower())]
    proposers = [name for some in (names, named) for name in some[:: len(some) // PROPOSERS + 1]]
    votes: Counter[tuple[str, str]] = Counter()
    for name in dict.fromkeys(proposers):
        own = set(tokens[name])
        rarest = sorted((t for t in own if len(holders[t]) > 1), key=lambda t: (-rarity[t], t))
        telling = rarest[:2] + [token for token in rarest if len(holders[token]) < 200]
        similar = {other for token in telling for other in holders[token][:5000]} - {name}
        likeness = {o: round(sum(rarity[t] for t in own & set(tokens[o])), 6) for o in similar}
        for other in _neighbours(sorted(similar, key=lambda one: (-likeness[one], one))):
            first, second = sorted([name, other])
            votes.update(_generalised(first, second, tokens[first], tokens[second]))
    found = [patterns for patterns, _ in votes.most_common(MOST_TRIED)]
    if specific:
        found = [_Layout(folder, *patterns).specific().patterns for patterns in found]
    return found + [(second, first) for first, second in found]


def _neighbours(names: list[str]) -> list[str]:
    """The first few, and the first of a few folders, as one folder's files may crowd out all."""
    first: dict[str, str] = {}
    for name in names:
        first.setdefault(name.rpartition("/")[0], name)
    return list(dict.fromkeys(names[:NEIGHBOURS] + list(first.values())[:NEIGHBOURS]))


def _generalised(first: str, second: str, a: list[str], b: list[str]) -> list[tuple[str, str]]:
    """The patterns of two paths with the tokens a and b, unless they share nothing or all."""
    runs = []
    for i, j, size in SequenceMatcher(None, a, b, autojunk=False).get_matching_blocks():
        words = [k for k in range(size) if a[i + k].isalnum()]
        if words:  # the signs at its ends are spelt out
            runs.append((i + words[0], j + words[0], words[-1] + 1 - words[0]))
    slots = [f"{{part{number}}}" for number in range(1, len(runs))] + ["{name}"]
    patterns = []
    for side, pieces in enumerate([list(a), list(b)]):
        for run, slot in reversed(list(zip(runs, slots, strict=False))):
            pieces[run[side] : run[side] + run[2]] = [slot]
        patterns.append(re.sub(rf"(?<![A-Za-z])(?i:{SPLIT})(?![a-z])", "{split}", "".join(pieces)))
    shared = [token for i, _, size in runs for token in a[i : i + size]]
    if all(map(_split, shared)) or (patterns[0] == patterns[1] and a != b):
        return []
    endings = [Path(first).suffix, Path(second).suffix] if a == b else [".*", ".*"]
    return [(patterns[0] + endings[0], patterns[1] + endings[1])]


# ---- Telling the user ----


def _pairing(folder: _Folder, layouts: list[_Layout]) -> Pairing:
    pairs = []
    are_sure = False
    for layout in layouts:
        for first, second in layout.clashes:
            both = f"{folder.files[first]} and {folder.files[second]}"
            raise InputError(f"{both} have the same name. Remove or rename one.")
        for image, mask in layout.pairs.items():
            split, is_sure = layout.split_of(image)
            pairs.append(Pair(folder.files[image], folder.files[mask], split))
            are_sure |= is_sure
    sizes = Counter(pair.split for pair in pairs)
    if "" in sizes and (are_sure or len(sizes) > 2):
        file = next(pair.image for pair in pairs if not pair.split)
        raise InputError(f"{file} is not in train, val or test. Move it into one, or away.")
    if "" in sizes:
        pairs = [pair._replace(split="") for pair in pairs]
    counts = ", ".join(f"{sizes[split]:,} {split}" for split in SPLITS if split in sizes)
    how = "; ".join("{} have the masks {}".format(*layout.patterns) for layout in layouts)
    notes = [f"the images {how} ({_counted(len(pairs), 'pair') if '' in sizes else counts})"]
    used = set().union(*(layout.files for layout in layouts))
    bare = [name for one in layouts for name in one.images.values() if name not in used]
    strays = [name for one in layouts for name in one.masks.values() if name not in used]
    others = sorted(folder.files.keys() - used - {*bare, *strays})
    for names, what in (bare, "without a mask"), (others, "outside those patterns"):
        if names:
            notes.append(f"left out {_counted(len(names), 'image')} {what}, such as {names[0]}")
    lines = [f"{folder.files[name]} has no mask." for name in bare[: len(strays)]]
    lines += [f"{folder.files[name]} has no image." for name in strays]
    return Pairing(pairs, notes, reading.first_few(lines))


def _why_none(folder: _Folder, images: str | None, masks: str | None) -> str:
    if not folder.files:
        return f"{folder.path} holds no images."
    lines = [f"Found no images with masks in {folder.path}."]
    for key, pattern in ("data.images", images), ("data.masks", masks):
        if pattern:
            lines.append(
                f"{key}, {pattern}, fits {_counted(len(folder.matching(pattern)), 'file')}."
            )
    tried = [_Layout(folder, *patterns) for patterns in _proposals(folder, True)]
    fair = [one for one in tried if 3 * len(one.pairs) >= len(folder.files)]
    offers = _options(folder) or sorted(fair, key=lambda one: -len(one.pairs))[:2]
    if offers:
        return "\n".join([*lines, "Say which files are which:", *(o.offer() for o in offers[:6])])
    examples = listing.first_of(list(folder.files)[:: len(folder.files) // 3 + 1], 3)
    keys = f"{setting('data.images', 'img/{name}.jpg')} {setting('data.masks', 'gt/{name}.png')}"
    advice = f"Give each mask its image's name, and say where they lie, as in {keys}."
    return "\n".join([*lines, f"It holds files such as {examples}.", advice])


def _counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
