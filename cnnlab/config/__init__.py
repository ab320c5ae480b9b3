"""From a YAML file, a shipped name or a dict, to a checked Config."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cnnlab import zoo
from cnnlab.config import borrowing
from cnnlab.config.places import Places
from cnnlab.config.reader import read_content, read_file
from cnnlab.config.schema import Config
from cnnlab.formats import hub
from cnnlab.layers.kinds import as_saved
from cnnlab.support import resources
from cnnlab.support.errors import InputError, suggest
from cnnlab.support.files import as_path
from cnnlab.support.options import show
from cnnlab.zoo.printing import config_text

__all__ = ["Config", "Places", "Source", "load_config"]

Source = str | os.PathLike[str] | Mapping[str, Any]

HEADER = b"# Written by cnnlab. Running this config repeats the run.\n"


def load_config(
    source: Source, overrides: Mapping[str, Any] | None = None, download: bool = False
) -> tuple[Config, Places]:
    """The config, and where each of its keys came from.

    `download` is for a caller that will fetch `model.weights` anyway, and needs their exact input.
    """
    if not isinstance(overrides, Mapping | None):
        raise InputError(
            f'overrides is a dict such as {{"train.epochs": 3}}, not {show(overrides)}.'
        )
    if isinstance(source, Mapping):
        data = dict(source)
        places = Places({(): "config"})
        folder = Path()
        content = b""
    else:
        path, content = _read(source)
        data, places = read_content(content, str(path))
        if not isinstance(data, dict):
            problem = "is empty" if data is None else "is not a set of 'key: value' lines"
            raise InputError(f"{path}: {problem}. `cnnlab configs cnn4` prints one to start from.")
        data = {"name": path.stem.lstrip(".") or "run", **data}
        folder = path.parent

    # So that an override can change one option of a section that the config leaves out.
    data = {"loss": "cross_entropy", "optimizer": "adam", "schedule": "constant", **data}

    def absolute(path: str, key: str) -> str:
        """A path is relative to where it was written: in the file, or on the command line."""
        typed = {key, key.partition(".")[0]} & set(overrides or {})
        is_name = key == "model.weights" and path.startswith(hub.PREFIX)
        return path if is_name else str(((Path() if typed else folder) / as_path(path)).resolve())

    def locate(weights: str) -> str:
        return absolute(weights, "model.weights")

    borrowing.apply_overrides(data, overrides or {}, places, locate, download)
    try:
        with places.blame(), as_saved(content.startswith(HEADER)):
            config = Config.parse(data)
    except RecursionError as error:  # a file's depth was checked as it was read, but not a dict's
        raise InputError("config: nests too deeply, or holds itself.") from error

    if config.data is not None and config.data.path is not None:
        config.data.path = absolute(config.data.path, "data.path")
    if config.data is not None and config.data.images is not None:
        config.data.images = absolute(config.data.images, "data.images")
    config.model.weights = config.model.weights and locate(config.model.weights)
    return config, places


def _read(source: str | os.PathLike[str]) -> tuple[Path, bytes]:
    """A file comes first, then a shipped config, then a known architecture."""
    path = as_path(source)
    shipped = resources.shipped_configs()
    if str(source) in shipped and not path.is_file():
        path = shipped[str(source)]
    elif zoo.knows(str(source)) and not path.is_file():
        return path, config_text(str(source)).encode()
    if not path.exists():
        advice = suggest(path.stem, [*shipped, *zoo.BUILDERS])
        raise InputError(f"{source}: there is no such file or shipped config. {advice}")
    return path, read_file(path)
