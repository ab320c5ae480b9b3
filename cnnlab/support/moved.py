"""A pickle names each class with its module, so the modules of public objects keep their old names.

`History` was pickled as `cnnlab.history.History`, for example. Importing that module now gives
`cnnlab.training.history`.
"""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

NEW_NAMES = {
    "cnnlab.backends.cuda.products": "cnnlab.backends.cuda.runtime.verification",  # KernelMismatch
    "cnnlab.errors": "cnnlab.support.errors",
    "cnnlab.evaluation": "cnnlab.model.evaluation",
    "cnnlab.history": "cnnlab.training.history",
    "cnnlab.schedules": "cnnlab.optim.schedules",
    "cnnlab.summary": "cnnlab.model.summary",
    "cnnlab.trainer": "cnnlab.api.trainer",
}


class OldNames(MetaPathFinder, Loader):
    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in NEW_NAMES else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(NEW_NAMES[module.__name__])
