"""cnnlab configs"""

import sys
from argparse import Namespace

from cnnlab.support.errors import InputError, suggest
from cnnlab.support.resources import shipped_configs
from cnnlab.support.tables import table


def run(arguments: Namespace) -> None:
    configs, name = shipped_configs(), arguments.name
    if name is None:
        rows = [
            [name, path.read_text("utf-8").splitlines()[0].removeprefix("# ")]
            for name, path in configs.items()
        ]
        print(table(["name", "what it is"], rows, left=2))
    elif name in configs:
        sys.stdout.buffer.write(configs[name].read_bytes())  # UTF-8, whatever the locale
    else:
        raise InputError(f"there is no shipped config '{name}'. {suggest(name, configs)}")
