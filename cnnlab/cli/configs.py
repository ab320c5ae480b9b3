"""The verbs that only read a config: configs, summary and schema."""

import json
import sys
from argparse import Namespace
from typing import Any

from cnnlab import zoo
from cnnlab.cli.arguments import config_of, overrides
from cnnlab.config import load_config
from cnnlab.config.json_schema import config_schema
from cnnlab.model.summary import Summary
from cnnlab.support.errors import InputError, suggest
from cnnlab.support.files import shipped_configs
from cnnlab.support.options import as_yaml
from cnnlab.support.text import table
from cnnlab.zoo import config_text

# ---- cnnlab configs ----


def run_configs(arguments: Namespace) -> None:
    configs = shipped_configs()
    name = arguments.name
    if name is None:
        rows = [
            [name, path.read_text("utf-8").splitlines()[0].removeprefix("# ")]
            for name, path in configs.items()
        ]
        print(table(["name", "what it is"], rows, left=2))
        print(f"\nAnd these architectures, with timm/ before a name that is taken:\n{zoo.listed()}")
    elif arguments.set:
        sys.stdout.buffer.write(_with_ordinary_layers(name, overrides(arguments)).encode())
    elif name in configs:
        sys.stdout.buffer.write(configs[name].read_bytes())  # UTF-8, whatever the locale
    elif zoo.knows(name):
        print(config_text(name), end="")
    else:
        raise InputError(
            f"there is no shipped config '{name}'. {suggest(name, [*configs, *zoo.BUILDERS])}"
        )


def _with_ordinary_layers(name: str, changes: dict[str, Any]) -> str:
    """The changed config, with a decoder written out so that it can be edited."""
    config, _ = load_config(name, changes)
    plain = config.plain()
    if config.model.adds_decoder:
        plain["model"] |= {"decoder": "none", "new_head": True}
    plain["model"]["layers"] = zoo.readable(config.model.whole().layers)
    return as_yaml(plain, width=1000)


# ---- cnnlab summary ----


def run_summary(arguments: Namespace) -> None:
    config, _ = load_config(config_of(arguments), overrides(arguments))
    batch_size = config.train.batch_size
    summary = Summary(config.network, None if batch_size == "full" else batch_size)
    print(json.dumps(summary.as_dict(), indent=2) if arguments.json else summary)


# ---- cnnlab schema ----


def run_schema(arguments: Namespace) -> None:
    print(json.dumps(config_schema(), indent=2))
