"""Which class a layer's kind names, when both cnnlab and a user have one of that name.

A user may have written `class SiLU(Layer, kind="silu")` before cnnlab had a `silu`. Their configs
and saved models must go on meaning their own class. So:

- No user can take one of the FIRST_KINDS, and those always name the built-in.
- A later built-in is also called `cnnlab.silu`, and cnnlab always writes it that way.
- In a config, plain `silu` is the user's if they have one, and otherwise the built-in.
- In a saved file, plain `silu` can only be the user's.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

PREFIX = "cnnlab."

# Those of the first release. Never add to them: users may own any other name by now.
FIRST_KINDS = frozenset(
    {"conv", "dense", "batchnorm", "maxpool", "avgpool", "global_avgpool", "residual"}
    | {"relu", "leaky_relu", "gelu", "sigmoid", "tanh", "softmax"}
    | {"flatten", "dropout", "scale", "product"}
)

is_reading_saved_file = ContextVar("is_reading_saved_file", default=False)


@contextmanager
def as_saved() -> Iterator[None]:
    """Surrounds the parsing of layers that cnnlab has written itself."""
    token = is_reading_saved_file.set(True)
    try:
        yield
    finally:
        is_reading_saved_file.reset(token)
