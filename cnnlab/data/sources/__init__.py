"""Where samples come from: a class for each value of `data.name`. Importing one registers it."""

from cnnlab.data.sources import cifar, folder, masks, mnist, npz, shapes, table
from cnnlab.data.sources.base import DataSource

__all__ = ["DataSource", "cifar", "folder", "masks", "mnist", "npz", "shapes", "table"]
