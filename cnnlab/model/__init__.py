"""A network with its weights, and the ways to run it. `cnnlab.Model` is a front for `ModelCore`."""

from pkgutil import resolve_name
from typing import Any


def _rebuild(*pickled: Any) -> Any:
    """Every pickled model names this function, so its name and place must stay."""
    return resolve_name("cnnlab.api.model:unpickle")(*pickled)
