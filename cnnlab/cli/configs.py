"""cnnlab configs"""

import sys
from argparse import Namespace

from cnnlab import zoo
from cnnlab.support.errors import InputError, suggest
from cnnlab.support.resources import shipped_configs
from cnnlab.support.tables import table
from cnnlab.zoo.printing import config_text


def run(arguments: Namespace) -> None:
    configs = shipped_configs()
    name = arguments.name
    if name is None:
        rows = [
            [name, path.read_text("utf-8").splitlines()[0].removeprefix("# ")]
            for name, path in configs.items()
        ]
        print(table(["name", "what it is"], rows, left=2))
        print(f"\nAnd these architectures, with timm/ before a name that is taken:\n{zoo.listed()}")
    elif name in configs:
        sys.stdout.buffer.write(configs[name].read_bytes())  # UTF-8, whatever the locale
    elif zoo.knows(name):
        print(config_text(name), end="")
    else:
        raise InputError(
            f"there is no shipped config '{name}'. {suggest(name, [*configs, *zoo.BUILDERS])}"
        )
