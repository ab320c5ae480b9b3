"""Turns what an earlier release stored into today's format, at load.

No other module knows an older format. Each differs from the next one like this:

4   It has no `thresholds`, `value_names`, `mask_values` or `mask_colours`, no list of losses and no
    optimizer of a user's own. Its tables infer no splits or tags, and only a loss of masks keeps
    the last of an unfinished epoch's totals.
3   It has no `task` or `split_rule`, and names a user's own layer or loss without "own.".
2   It has no `input_range` or `images`.
1   It has no `checksum`, `test_augment` or `unfinished`.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import yaml

from cnnlab import tasks
from cnnlab.backends.types import TOTALS
from cnnlab.data.preprocessing import Preprocessing
from cnnlab.data.sources import DataSource
from cnnlab.data.sources.table import Table
from cnnlab.layers import Layer
from cnnlab.layers.network import Network, members
from cnnlab.losses import Loss
from cnnlab.optim import Muon, Optimizer
from cnnlab.support.errors import under
from cnnlab.support.options import OWN, Choice, checked

if TYPE_CHECKING:
    from cnnlab.formats.model_file import Description

# Up to format 3 no user could take these names, and any other bare name was a user's own.
FIRST_KINDS = {
    Layer: frozenset(
        {"conv", "dense", "batchnorm", "maxpool", "avgpool", "global_avgpool", "residual"}
        | {"relu", "leaky_relu", "gelu", "sigmoid", "tanh", "softmax"}
        | {"flatten", "dropout", "scale", "product"}
    ),
    Loss: frozenset({"cross_entropy", "binary_cross_entropy", "quadratic", "mse", "mae"}),
}
LISTS_OF_LAYERS = ("layers", "shortcut", "branches")


def description(plain: dict[str, Any], version: int) -> dict[str, Any]:
    """The JSON that describes a model."""
    return _with_plain_table(_with_exact_kinds(plain, version), version)


def complete(saved: "Description", version: int) -> None:
    """Works out what an older description leaves unsaid, once it has been parsed."""
    if version > 3:
        return
    with under("model"):
        task = tasks.named("auto", Network(saved.model), saved.loss, saved.classes)
    has_tags = isinstance(saved.data, dict) and saved.data.get("targets") == "tags"
    saved.task = checked("task", tasks.TaskName, "tags" if has_tags else task.name)
    saved.split_rule = "position"
    # With more than two classes, 255 in a mask could only mean no label.
    saved.preprocessing.has_unlabelled = task.by_pixel and task.class_count > 2
    if _were_pixels(saved.preprocessing):
        saved.preprocessing.pixels = "0-1"


def _were_pixels(how: Preprocessing) -> bool:
    """Format 2 kept no range, and called the scale "other" for a single pixel of 1.0001."""
    if how.pixels != "other" or how.input_range or not how.normalization:
        return False
    means = how.normalization.mean
    return all(0 < mean < 1 for mean in means) and max(how.normalization.std) < min(means) + 0.1


def training(plain: dict[str, Any], version: int) -> dict[str, Any]:
    """A checkpoint's JSON, which holds the run's config."""
    if version <= 3:
        plain = {"unfinished": None, "best": None, "averaged_steps": 0, "stopped": False, **plain}
        plain["plans"] = {
            _whole_key(key): plan for key, plan in dict(plain.get("plans", {})).items()
        }
    if version <= 4 and plain["unfinished"]:  # only a loss of masks kept the last total
        totals = [[*some, 0][:TOTALS] for some in plain["unfinished"]["totals"]]
        plain = plain | {"unfinished": plain["unfinished"] | {"totals": totals}}
    return plain | {"config": description(plain["config"], version)}


def _with_plain_table(plain: dict[str, Any], version: int) -> dict[str, Any]:
    """Up to format 4, neither is_valid nor a folder held a row out, and tags needed `data.tags`."""
    data = plain.get("data")
    if version > 4 or not isinstance(data, dict) or data.get("name") != "table":
        return plain
    return plain | {"data": {"infer": False, **data}}


def keep_table_reading(source: DataSource | None, stored: Any) -> None:
    """A run's config.yaml has no format, so its model's `data` tells how it read its table."""
    if isinstance(source, Table) and isinstance(stored, dict) and stored.get("infer") is False:
        source.infer = False


def _whole_key(key: str) -> str:
    """A tuned plan's key gave a plain window 13 sizes. Its dilations and its groups now follow."""
    words = key.split()  # the precision, the direction, the sizes, and perhaps "sums" and "auto"
    if sum(word.isdigit() for word in words) == 13:
        words[15:15] = ["1", "1", "1"]
    return " ".join(words)


def without_dead_groups(optimizer: Optimizer, network: Network) -> Optimizer:
    """Up to format 3, a run could have a group that earlier ones covered. It did nothing."""
    trainable = [p for p in network.parameters if p.trainable]
    if not isinstance(optimizer, Muon):
        return _with_live_groups(optimizer, [p.name for p in trainable], network)
    others = [p.name for p in trainable if not p.is_filters]
    muon = replace(optimizer, rest=_with_live_groups(optimizer.rest, others, network))
    return _with_live_groups(muon, [p.name for p in trainable if p.is_filters], network)


def _with_live_groups(optimizer: Optimizer, names: list[str], network: Network) -> Optimizer:
    """A group that matches nothing stays, for the optimizer to explain."""
    taken: set[str] = set()
    groups = []
    for group in optimizer.groups:
        matched = group.among(names, partial(members, network))
        if not matched or not taken.issuperset(matched):
            groups.append(group)
        taken.update(matched)
    return replace(optimizer, groups=groups)


def lacks_checksum(metadata: dict[str, str], version: int) -> bool:
    """Format 1 has none. But one changed byte must not make a later file pass for that."""
    return version == 1 and "checksum" not in metadata


class ConfigLoader(yaml.SafeLoader):
    def scan_line_break(self) -> str:
        """PyYAML turns U+0085 into a space. An old config.yaml may have it in a class's name."""
        is_next_line = self.peek() == "\x85"
        line_break: str = super().scan_line_break()
        return "\x85" if is_next_line else line_break


def _with_exact_kinds(plain: dict[str, Any], version: int) -> dict[str, Any]:
    """With each layer, loss and optimizer named so that no kind defined since takes its place.

    What is damaged stays as it is, for the parser to explain.
    """
    plain = dict(plain)
    if "model" in plain:
        plain["model"] = _renamed_inside(plain["model"], partial(_exact, Layer, version))
    loss = plain.get("loss")
    if isinstance(loss, list):
        plain["loss"] = [_exact_loss(version, part) for part in loss]
    elif "loss" in plain:
        plain["loss"] = _exact_loss(version, loss)
    if "optimizer" in plain:
        plain["optimizer"] = _exact_optimizer(plain["optimizer"])
    return plain


def _exact_optimizer(optimizer: Any) -> Any:
    if not (isinstance(optimizer, dict) and isinstance(optimizer.get("name"), str)):
        return optimizer
    rest = {"rest": _exact_optimizer(optimizer["rest"])} if "rest" in optimizer else {}
    return optimizer | rest | {"name": Optimizer.built_in_name(optimizer["name"])}


def _exact_loss(version: int, loss: Any) -> Any:
    is_named = isinstance(loss, dict) and isinstance(loss.get("name"), str)
    return loss | {"name": _exact(Loss, version, loss["name"])} if is_named else loss


def _exact(family: type[Choice], version: int, name: str) -> str:
    if "." in name:
        return name
    if version <= 3 and name not in FIRST_KINDS[family]:
        return OWN + name
    return family.built_in_name(name)


def _renamed(layers: Any, rename: Callable[[str], str]) -> Any:
    """A layer, a list of them, or a list of such lists."""
    if isinstance(layers, list):
        return [_renamed(one, rename) for one in layers]
    if isinstance(layers, str):
        return rename(layers)
    if not isinstance(layers, dict) or len(layers) != 1:
        return layers
    ((kind, options),) = layers.items()
    kind = rename(kind)
    # An option of a user's layer may be called `layers` and hold anything.
    return {kind: options if kind.startswith(OWN) else _renamed_inside(options, rename)}


def _renamed_inside(options: Any, rename: Callable[[str], str]) -> Any:
    if not isinstance(options, dict):
        return options
    inner = {key: _renamed(options[key], rename) for key in LISTS_OF_LAYERS if key in options}
    return options | inner
