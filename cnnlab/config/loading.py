"""From a YAML file, a shipped name or a dict, to a checked Config.

A config with `model.weights` may leave out `input` and `layers`, and borrow the weights' own.
"""

import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from cnnlab import tasks, zoo
from cnnlab.config import overrides as override
from cnnlab.config.reader import Places, read_content, read_file
from cnnlab.config.schema import Config
from cnnlab.formats import hub, sources
from cnnlab.layers import Dense
from cnnlab.layers.network import Architecture, head_of
from cnnlab.optim import Optimizer
from cnnlab.support.errors import InputError, OptionError, suggest, under
from cnnlab.support.files import as_path, shipped_configs
from cnnlab.support.options import Count, Flag, Text, checked, show
from cnnlab.zoo import config_text, unet

Source = str | os.PathLike[str] | Mapping[str, Any]

BORROWED = ("input", "layers")
HEADER = b"# Written by cnnlab. Running this config repeats the run.\n"


def load_config(
    source: Source,
    overrides: Mapping[str, Any] | None = None,
    download: bool = False,
    found_task: str | None = None,
) -> tuple[Config, Places]:
    """The config, and where each of its keys came from.

    `download` is for a caller that will fetch `model.weights` anyway, and needs their exact input.
    `found_task` is the one that the data has turned out to have.
    """
    if not isinstance(overrides, Mapping | None):
        raise InputError(
            f'overrides is a dict such as {{"train.epochs": 3}}, not {show(overrides)}.'
        )
    if isinstance(source, Mapping):
        data = dict(source)
        places = Places({(): "config"})
        folder = Path()
    else:
        path, content = _read(source)
        data, places = read_content(content, str(path))
        if not isinstance(data, dict):
            problem = "is empty" if data is None else "is not a set of 'key: value' lines"
            raise InputError(f"{path}: {problem}. `cnnlab configs cnn4` prints one to start from.")
        data = {"name": path.stem.lstrip(".") or "run", **data}
        folder = path.parent

    # So that an override can change one option of a section that the config leaves out.
    task = str((overrides or {}).get("task", data.get("task"))).lower()
    loss = tasks.default_loss(task)
    optimizer = Optimizer.built_in_name("adam")
    data = {"loss": loss, "optimizer": optimizer, "schedule": "constant", **data}

    def absolute(path: str, key: str) -> str:
        """A path is relative to where it was written: in the file, or on the command line."""
        typed = {key, key.partition(".")[0]} & set(overrides or {})
        is_name = key == "model.weights" and path.startswith(hub.PREFIX)
        return path if is_name else str(((Path() if typed else folder) / as_path(path)).resolve())

    def locate(weights: str) -> str:
        return absolute(weights, "model.weights")

    known_task = found_task or _foreseen_task(data, overrides or {})
    recipes = _apply_when(data, known_task, places)
    _move_images(data, overrides or {}, folder)
    _apply_overrides(data, overrides or {}, places, locate, download, known_task)
    try:
        with places.blame():
            config = Config.parse(data)
    except RecursionError as error:  # a file's depth was checked as it was read, but not a dict's
        raise InputError("config: nests too deeply, or holds itself.") from error

    if config.data is not None:
        config.data.resolve_paths(absolute)
    config.model.weights = config.model.weights and locate(config.model.weights)

    def load_for(task: str) -> Config:
        return load_config(source, overrides, download, task)[0]

    if known_task == "auto":
        config.when = {task: partial(load_for, task) for task in recipes}
    return config, places


def _foreseen_task(data: dict[str, Any], overrides: Mapping[str, Any]) -> str:
    ahead = dict(data)
    for key, value in overrides.items():
        if key.partition(".")[0] in ("task", "data"):
            override.apply(ahead, key, value, Places())
    return tasks.foreseen(ahead.get("task"), ahead.get("data"))


def _apply_when(data: dict[str, Any], task: str, places: Places) -> list[str]:
    """Takes `when` out of the config, and sets its keys for this task. Returns the tasks in it."""
    recipes = data.pop("when", None) or {}
    with places.blame(), under("when"):
        if not isinstance(recipes, dict) or not all(isinstance(r, dict) for r in recipes.values()):
            raise OptionError("give a task and its keys, as in {masks: {train.epochs: 20}}.")
        for name in recipes.keys() - tasks.TASKS.keys():
            raise OptionError(f"this is no task. {suggest(str(name), tasks.TASKS)}", name)
    for key, value in recipes.get(task, {}).items():
        override.apply(data, str(key), value, places, places.get(("when", task, key), places[()]))
    return list(recipes)


def _read(source: str | os.PathLike[str]) -> tuple[Path, bytes]:
    """A file comes first, then a shipped config, then a known architecture."""
    path = as_path(source)
    shipped = shipped_configs()
    if str(source) in shipped and not path.is_file():
        path = shipped[str(source)]
    elif zoo.knows(str(source)) and not path.is_file():
        return path, config_text(str(source)).encode()
    if not path.exists():
        advice = suggest(path.stem, [*shipped, *zoo.BUILDERS])
        raise InputError(f"{source}: there is no such file or shipped config. {advice}")
    return path, read_file(path)


def _move_images(data: dict[str, Any], overrides: Mapping[str, Any], folder: Path) -> None:
    """If another table has a folder of images just where the config's table has, it means those."""
    section = data["data"] if isinstance(data.get("data"), dict) else {}
    paths = section.get("images"), section.get("path"), overrides.get("data.path")
    is_table = str(section.get("name")).lower() == "table"  # for masks, `images` is a pattern
    if is_table and all(isinstance(path, str | os.PathLike) for path in paths):
        images = (folder / as_path(section["images"])).resolve()
        old = (folder / as_path(section["path"])).resolve().parent
        new = as_path(overrides["data.path"]).resolve().parent
        if images.is_relative_to(old) and (new / images.relative_to(old)).is_dir():
            data["data"] = section | {"images": str(new / images.relative_to(old))}


def _apply_overrides(
    data: dict[str, Any],
    overrides: Mapping[str, Any],
    places: Places,
    locate: Callable[[str], str],
    download: bool,
    task: str,
) -> None:
    """Those that change a single layer must wait until the layers are there."""
    own = _section(data).get("weights")
    waiting = {}
    for key, value in overrides.items():
        if any(key.startswith(f"model.{k}.") and k not in _section(data) for k in BORROWED):
            waiting[key] = value
        else:
            override.apply(data, key, value, places)
    if task != "auto" and _decoder(data) == "auto":
        data["model"] = data["model"] | {"decoder": tasks.TASKS[task].auto_decoder}
    if any(key not in _section(data) for key in BORROWED):
        with places.blame():
            _borrow(data, own, locate, download)
    for key, value in waiting.items():
        override.apply(data, key, value, places)


def _section(data: dict[str, Any]) -> dict[str, Any]:
    return data["model"] if isinstance(data.get("model"), dict) else {}


def _decoder(data: dict[str, Any]) -> str:
    return str(_section(data).get("decoder")).lower()


def _borrow(data: dict[str, Any], own: Any, locate: Callable[[str], str], download: bool) -> None:
    """From the weights in use. If there are none, or they do not say, from the config's `own`."""
    model = _section(data)
    try:
        weights = checked("weights", Text | None, model.get("weights"))
        own = checked("weights", Text | None, own)
        found = weights and sources.architecture(locate(weights), download)
        if not found and own and own != weights:
            found = sources.architecture(locate(own), download=False)
        if weights and not found:
            raise InputError(f"{weights} names no architecture, so give model.input and layers.")
    except InputError as error:
        problem = error.problem if isinstance(error, OptionError) else str(error)
        raise OptionError(problem, "model", "weights") from error
    if not found:
        return
    architecture = Architecture.parse(found)
    with under("model"):
        size = checked("input", list[Count], model.get("input", architecture.input))
        if len(size) == 3 and size[:2] != architecture.input[:2]:
            architecture.layers = unet.resized(architecture, size)
        new_head = checked("new_head", Flag, model.get("new_head", False))
    head = head_of(architecture.layers)
    if weights and head and new_head:
        # A random head would send large, meaningless gradients into the trained layers.
        head.init = "zero"
    if isinstance(head, Dense) and _decoder(data) == "unet":
        head.units = 2  # until the data is read. ImageNet's 1,000 for each pixel would mislead.
    data["model"] = architecture.plain() | model
