"""Where samples come from: a class for each value of `data.name`."""

from cnnlab.data.sources.base import DataSource

__all__ = ["DataSource"]
