"""cnnlab schema"""

import json
from argparse import Namespace

from cnnlab.config.json_schema import config_schema


def run(arguments: Namespace) -> None:
    print(json.dumps(config_schema(), indent=2))
