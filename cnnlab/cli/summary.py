"""cnnlab summary"""

import json
from argparse import Namespace

from cnnlab.cli.arguments import overrides
from cnnlab.config import load_config
from cnnlab.errors import InputError
from cnnlab.summary import Summary


def run(arguments: Namespace) -> None:
    if arguments.config is None:
        raise InputError("--config is missing. Try --config cnn4.")
    config, _ = load_config(arguments.config, overrides(arguments))
    summary = Summary(config.network)
    print(json.dumps(summary.as_dict(), indent=2) if arguments.json else summary)
