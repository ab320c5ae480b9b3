"""cnnlab: convolutional networks on its own kernels, for a CPU and for a GPU.

The names in `__all__` are the public interface. They load on first use, so that `--help` answers
without importing NumPy.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from cnnlab.support.errors import Error

if TYPE_CHECKING:
    from cnnlab import functional, layers, losses, optim
    from cnnlab.api.checks import gradcheck
    from cnnlab.api.data import load_data
    from cnnlab.api.model import Model, evaluate_folder, load, predict_files
    from cnnlab.api.runs import fit
    from cnnlab.api.trainer import Trainer
    from cnnlab.report.comparison import compare
    from cnnlab.training.callbacks import Callback

__version__ = "0.1.0"
__all__ = [
    "Callback",
    "Error",
    "Model",
    "Trainer",
    "compare",
    "evaluate_folder",
    "fit",
    "functional",
    "gradcheck",
    "layers",
    "load",
    "load_data",
    "losses",
    "optim",
    "predict_files",
]

_HOMES = {
    "Callback": "training.callbacks",
    "compare": "report.comparison",
    "gradcheck": "api.checks",
    "load_data": "api.data",
    "Model": "api.model",
    "load": "api.model",
    "Trainer": "api.trainer",
    "fit": "api.runs",
    "evaluate_folder": "api.model",
    "predict_files": "api.model",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"cnnlab.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"cnnlab.{name}")
    raise AttributeError(f"module 'cnnlab' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
