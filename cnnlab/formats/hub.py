"""Weights from the Hugging Face Hub, and what their config.json says about them.

That file is read as timm 1.0.32 reads it, in `_parse_model_cfg` and `resolve_data_config`.
`label_names` names the classes. With `num_classes` 0 the model is a backbone, and with 1 a sigmoid
follows it. Of `model_args`, those that act only in training are passed over. Any other that cnnlab
cannot follow is refused by name, and so is a `global_pool` other than the average.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from cnnlab.data.images.reading import Fitting
from cnnlab.data.preprocessing import Normalization
from cnnlab.formats.json_file import read_json
from cnnlab.support.errors import Error, InputError, RunError, require
from cnnlab.support.notebook import without_red
from cnnlab.support.options import Count, Flag, Number, Options, Text, Whole, checked, show
from cnnlab.tasks import TaskName

PREFIX = "hf:"
WEIGHTS = "model.safetensors"
PICKLE = "pytorch_model.bin"
CONFIG = "config.json"
OWN_SECTION = "cnnlab"  # of a config.json. timm passes over what it does not know.
IMAGENET_NAMES = "hf:microsoft/resnet-50"  # timm's models have none, and this one's are in order
REVISION = re.compile(r"\w[\w.+-]*(/\w[\w.+-]*)*")  # the cache makes a path of it

# Of `model_args`: those that are followed, and those that leave a trained model's sums as they are.
FOLLOWED = {"num_classes", "in_chans", "global_pool"}
HARMLESS = {"drop_rate", "drop_path_rate", "drop_block_rate", "proj_drop_rate", "bn_momentum"}
HARMLESS |= {"zero_init_last", "head_init_scale", "ls_init_value", "memory_efficient", "conv_mlp"}
HARMLESS |= {"drop_connect_rate", "pretrained", "scriptable", "exportable", "no_jit"}
DEFAULTS = {"output_stride": 32, "features_only": False, "pad_type": "", "bn_eps": 1e-5}
AVERAGES = ("avg", "fast", "fastavg")  # timm's names for global average pooling

HOW_TO_SAVE = """\
Save it again in timm, as safetensors:
    model = timm.create_model({name!r}, pretrained=True)
    labels = {{"label_names": model.pretrained_cfg.get("label_names")}}
    timm.models.save_for_hf(model, {folder!r}, labels, safe_serialization=True)"""

# By way of the cache, since the weights' file alone would not say how to normalise the inputs.
HOW_TO_CARRY = """\
Or run this in Python on a computer that can reach the hub:
    from huggingface_hub import snapshot_download
    snapshot_download({model}, allow_patterns={files!r}, cache_dir="hub-cache")
Copy the folder hub-cache to this computer, and set two environment variables:
HF_HUB_CACHE to that folder, and CNNLAB_OFFLINE to 1.
A folder that holds just those two files also serves, in place of {source}."""


@dataclass
class Purpose(Options):
    """What the outputs mean. timm's own keys cannot say it, so an export adds this section."""

    task: TaskName = "auto"
    final: Literal["softmax", "sigmoid"] | None = None  # what turns them into predictions
    names_values: Flag = False  # whether the label names are a regression's, and not classes
    other_class: Text | None = None  # what one output stands against
    thresholds: list[Number] | None = None  # above which each tag is given


@dataclass(frozen=True)
class Card:
    """What the config.json of one of timm's models says about it."""

    architecture: str
    outputs: int  # 0 for a backbone, which has no head
    input: list[int]
    purpose: Purpose
    knows_imagenet: bool
    changes: dict[str, Any]  # the arguments that make it differ from the architecture

    def under_a_head(self) -> "Card":
        """A backbone that leaves its map unpooled loses nothing by getting a pool with its head."""
        if self.outputs or self.changes != {"global_pool": ""}:
            return self
        return replace(self, changes={})

    def require_plain(self) -> None:
        if self.changes:
            named = ", ".join(f"{key}={show(value)}" for key, value in self.changes.items())
            raise InputError(
                f"its {CONFIG} changes {self.architecture} by {named}, which cnnlab cannot follow. "
                f"Write that change into the layers of `cnnlab configs timm/{self.architecture}`, "
                "and run cnnlab import with that config."
            )


def is_source(source: str) -> bool:
    """Whether it is hf:OWNER/NAME, or a folder with a copy of such a model's two files."""
    held = {name for name in (CONFIG, WEIGHTS, PICKLE) if os.path.lexists(Path(source, name))}
    return source.startswith(PREFIX) or (CONFIG in held and len(held) > 1)


def split(source: str) -> tuple[str, str | None]:
    """hf:OWNER/NAME@REVISION as OWNER/NAME, and the commit, tag or branch if there is one."""
    repository, at, revision = source.removeprefix(PREFIX).partition("@")
    if at and not REVISION.fullmatch(revision):
        raise InputError(f"{source}: after the @ must come a commit, a tag or a branch.")
    return repository, revision or None


def fetch(source: str) -> tuple[Path, Path | None]:
    """The weights of hf:OWNER/NAME, and its config if it has one, in the hub's own cache."""
    if not source.startswith(PREFIX):
        if not os.path.lexists(Path(source, WEIGHTS)):
            advice = HOW_TO_SAVE.format(name=f"local-dir:{source}", folder=source)
            raise InputError(f"{source} has only {PICKLE}, a pickle, which can run code. {advice}")
        return Path(source, WEIGHTS), Path(source, CONFIG)
    weights = _download(source, WEIGHTS)
    if weights is None and _offline():
        raise InputError(
            f"{source} is not in the hub's cache, and {_offline()[0]} forbids a download.\n"
            f"Unset {' and '.join(_offline())}. {_how_to_carry(source)}"
        )
    if weights is None:
        raise InputError(f"{source} has no {WEIGHTS}, the only form of weights that cnnlab reads.")
    # A branch may move between two downloads. The cache names each folder after its commit.
    return weights, _download(source, CONFIG, commit=weights.parent.name)


def fetch_config(source: str) -> Path | None:
    """None if it has none or, offline, if the cache has none."""
    return _download(source, CONFIG) if source.startswith(PREFIX) else Path(source, CONFIG)


def card(config: Path) -> Card | None:
    """None if it names no architecture, as only timm's do."""
    with _reading(config) as settings:
        if "architecture" not in settings:
            return None
        name = checked("architecture", Text, settings["architecture"])
        channels, height, width = checked("input_size", list[Count], settings.get("input_size"))
        arguments = _arguments(settings)
        channels = checked("in_chans", Count, arguments.get("in_chans", channels))
        stated = arguments.get("num_classes", settings.get("num_classes"))
        outputs = checked("num_classes", Whole, stated)
        usual = Purpose(final="softmax" if outputs > 1 else "sigmoid" if outputs else None)
        is_ours = OWN_SECTION in settings
        purpose = Purpose.parse(settings[OWN_SECTION]) if is_ours else usual
        imagenet = outputs == 1000 and "in1k" in (settings.get("tag") or "in1k") and not is_ours
        return Card(name, outputs, [height, width, channels], purpose, imagenet, _changes(settings))


def _arguments(settings: dict[str, Any]) -> dict[str, Any]:
    given = checked("model_args", dict[str, Any] | None, settings.get("model_args")) or {}
    return {key: value for key, value in given.items() if value is not None}


def _changes(settings: dict[str, Any]) -> dict[str, Any]:
    """An argument that is not known to be harmless counts as a change."""
    arguments = _arguments(settings)
    changes = {
        key: value
        for key, value in arguments.items()
        if key not in FOLLOWED | HARMLESS and value != DEFAULTS.get(key)
    }
    pool = arguments.get("global_pool", settings.get("global_pool", "avg"))
    return changes if pool in AVERAGES else changes | {"global_pool": pool}


def fitting(config: Path) -> Fitting | None:
    """With timm's defaults for what it leaves out. None if it is not one of timm's."""
    with _reading(config) as settings:
        if not settings.keys() & {"architecture", "crop_pct", "crop_mode", "interpolation"}:
            return None
        modes = Literal["center", "squash", "border"]
        mode = checked("crop_mode", modes, settings.get("crop_mode") or "center")
        method: Any = settings.get("interpolation") or "bicubic"
        found = Fitting(mode, None, method, settings.get("crop_pct") or 0.875)
        return found.with_mean(_for_each_channel(settings, "mean") or [0])


def normalization(config: Path, channels: int) -> Normalization | None:
    with _reading(config) as settings:
        if "mean" not in settings and "std" not in settings:
            return None
        found = Normalization(*(_for_each_channel(settings, key) for key in ("mean", "std")))
        found.check_channels(channels)
        return found


def _for_each_channel(settings: dict[str, Any], key: str) -> Any:
    """Where `in_chans` has changed the input, timm gives each channel the colours' average."""
    values = settings.get(key)
    channels = _arguments(settings).get("in_chans")
    return [fmean(values)] if values and channels and len(values) not in (1, channels) else values


def imagenet_classes() -> list[str] | None:
    """None if the list cannot be had."""
    try:
        config = fetch_config(IMAGENET_NAMES)
    except Error:
        return None
    return labels(config, 1000) if config else None


def labels(config: Path, outputs: int) -> list[str] | None:
    """The outputs' names. One that occurs twice gets its number the second time.

    A single output may have two names, for no and for yes.
    """
    with _reading(config) as settings:
        names = settings.get("label_names") or settings.get("labels") or settings.get("id2label")
        descriptions = settings.get("label_descriptions") or {}
        if not names and "0" in descriptions:
            names = descriptions
        if not names:
            return None
        if len(names) not in (outputs, max(outputs, 2)):
            raise InputError(f"it names {len(names)} classes, but there are {outputs} outputs.")
        if isinstance(names, dict):
            names = [names.get(str(label)) for label in range(len(names))]
        if isinstance(names, list):
            names = [str(name) if type(name) is int else name for name in names]
        first: dict[str, int] = {}
        numbered = enumerate(checked("class names", list[Text], names))
        return [name if first.setdefault(name, k) == k else f"{name} {k}" for k, name in numbered]


@contextmanager
def _reading(config: Path) -> Iterator[Any]:
    """Gives the file's settings, and names the file in whatever they make go wrong."""
    try:
        settings = read_json(config)
        yield settings.get("pretrained_cfg", {}) | settings  # older timm has no such section
    except (InputError, OSError, ValueError, TypeError, AttributeError, KeyError) as error:
        raise InputError(f"{config}: cannot be used: {error}") from error


@without_red()
def _download(source: str, name: str, commit: str | None = None) -> Path | None:
    """None if the model has no such file or, offline, if the cache has none."""
    hub = require("huggingface_hub", "hub")
    errors = require("huggingface_hub.errors", "hub")
    repository, revision = split(source)
    try:
        options = {"revision": commit or revision, "local_files_only": bool(_offline())}
        return Path(hub.hf_hub_download(repository, name, **options))
    except errors.HFValidationError as error:
        raise InputError(f"{source} is not of the form hf:OWNER/NAME.") from error
    except errors.RepositoryNotFoundError as error:
        raise InputError(
            f"{source} is not on the hub, or is private or gated.\n"
            "Check the name, or set HF_TOKEN to a token that may read it."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise InputError(
            f"{source}: {repository} has no commit, tag or branch of that name. "
            "Its page on the hub lists them."
        ) from error
    except errors.LocalEntryNotFoundError as error:
        if _offline():
            return None
        raise RunError(
            f"{source}: the hub cannot be reached, and {name} is not in its cache.\n"
            f"Check the connection. {_how_to_carry(source)}"
        ) from error
    except errors.EntryNotFoundError:
        return None
    except Exception as error:  # the hub passes on whatever its HTTP library raises
        raise RunError(f"{source}: the download of {name} failed: {error}") from error


def _how_to_carry(source: str) -> str:
    repository, revision = split(source)
    model = f"{repository!r}, revision={revision!r}" if revision else repr(repository)
    return HOW_TO_CARRY.format(model=model, source=source, files=[WEIGHTS, CONFIG])


def _offline() -> list[str]:
    """The environment variables that forbid a download: ours, and those that the hub heeds."""
    ours = os.environ.get("CNNLAB_OFFLINE", "") not in ("", "0")
    theirs = "HF_HUB_OFFLINE" if os.environ.get("HF_HUB_OFFLINE") else "TRANSFORMERS_OFFLINE"
    is_set = os.environ.get(theirs, "").upper() in ("1", "ON", "YES", "TRUE")
    return [name for name, forbids in [("CNNLAB_OFFLINE", ours), (theirs, is_set)] if forbids]
