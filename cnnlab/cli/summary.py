"""cnnlab summary"""

import json
from argparse import Namespace

from cnnlab.cli.arguments import config_of, overrides
from cnnlab.config import load_config
from cnnlab.model.summary import Summary


def run(arguments: Namespace) -> None:
    config, _ = load_config(config_of(arguments), overrides(arguments))
    batch_size = config.train.batch_size
    summary = Summary(config.network, None if batch_size == "full" else batch_size)
    print(json.dumps(summary.as_dict(), indent=2) if arguments.json else summary)
