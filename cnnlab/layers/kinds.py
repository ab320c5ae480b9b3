"""Which class a layer's kind names, when both cnnlab and a user have one of that name.

A user may have written `class SiLU(Layer, kind="silu")` before cnnlab had a `silu`. Their configs
and saved models must go on meaning their own class. So:

- No user can take one of the FIRST_KINDS, and those always name the built-in.
- A later built-in is also called `cnnlab.silu`, and cnnlab always writes it that way.
- In a config, plain `silu` is the user's if they have one, and otherwise the built-in.
- In a model file or a run's config.yaml, plain `silu` can only be the user's.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from cnnlab.support.errors import OptionError
from cnnlab.support.options import look_up

PREFIX = "cnnlab."

# Those of the first release. Never add to them: users may own any other name by now.
FIRST_KINDS = frozenset(
    {"conv", "dense", "batchnorm", "maxpool", "avgpool", "global_avgpool", "residual"}
    | {"relu", "leaky_relu", "gelu", "sigmoid", "tanh", "softmax"}
    | {"flatten", "dropout", "scale", "product"}
)

_saved = ContextVar("saved", default=False)


@contextmanager
def as_saved(is_saved: bool = True) -> Iterator[None]:
    """Surrounds the parsing of layers that cnnlab has written itself."""
    token = _saved.set(is_saved)
    try:
        yield
    finally:
        _saved.reset(token)


def exact_name(layer: Any) -> str:
    """The name that can mean no other class."""
    return PREFIX + layer.kind if layer.built_in and layer.kind not in FIRST_KINDS else layer.kind


def plain_names(kinds: dict[str, Any]) -> dict[str, Any]:
    """The classes by names without the prefix. A user's own come before the later built-ins."""
    names = {name: one for name, one in kinds.items() if not name.startswith(PREFIX)}
    return names | {one.kind: one for one in kinds.values() if one.kind not in names}


def find(kinds: dict[str, Any], name: Any) -> Any:
    """The class that `name` means here, among `kinds`, which are by their exact names."""
    advice = " For a layer of your own, --import the file that defines it."
    try:
        layer = kinds.get(name) or look_up(plain_names(kinds), name, "kind of layer")
    except OptionError as error:
        error.problem += advice
        raise
    if _saved.get() and name not in kinds and exact_name(layer).startswith(PREFIX):
        problem = f"'{name}' was a user's own layer when this file was written."
        raise OptionError(f"{problem}{advice} The built-in one is {exact_name(layer)}.")
    return layer
