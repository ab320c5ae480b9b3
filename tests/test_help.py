"""`help()` on a public name starts with a short text that has an example."""

import inspect
import re

import numpy as np
import pytest

import cnnlab
from cnnlab import functional, layers, optim

KINDS = [getattr(module, name) for module in (layers, optim) for name in module.__all__]
KINDS.remove(layers.Layer)
NAMES = [getattr(cnnlab, name) for name in cnnlab.__all__]
METHODS = [
    method
    for cls in (cnnlab.Model, cnnlab.Trainer)
    for name, method in inspect.getmembers(cls, inspect.isroutine)
    if not name.startswith("_") and name != "stop"
]


def example_of(thing):
    return eval(inspect.getdoc(thing).partition("Example: ")[2], vars(layers) | vars(optim))


@pytest.mark.parametrize("kind", KINDS)
def test_a_kinds_example_works_and_its_signature_is_short(kind):
    made = example_of(kind)
    parts = made if isinstance(made, list) else [made]
    assert any(type(part) is kind for part in parts)
    if issubclass(kind, layers.Layer):
        model = cnnlab.Model(parts, (6, 6, 3), "mse", backend="numpy")
        assert np.isfinite(model.predict(np.ones((1, 6, 6, 3)))).all()
    assert "Annotated" not in str(inspect.signature(kind))


@pytest.mark.parametrize("thing", [*filter(callable, NAMES), *METHODS])
def test_the_others_show_their_own_name_in_use(thing):
    text = inspect.getdoc(thing)
    assert re.search(rf"\.{thing.__name__}\b", text) and len(text.splitlines()) < 20


@pytest.mark.parametrize("name", functional.__all__)
def test_a_functions_example_gives_what_it_says(name):
    call, result = inspect.getdoc(getattr(functional, name)).split("Example: ")[1].split("#")
    assert eval(call, vars(functional)).tolist() == eval(result)
