"""A config: its keys, and how it is read from YAML and changed from the command line."""

from cnnlab.config.loading import HEADER, Source, load_config
from cnnlab.config.reader import Places
from cnnlab.config.schema import Config

__all__ = ["HEADER", "Config", "Places", "Source", "load_config"]
