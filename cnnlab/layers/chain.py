"""How a shape, a signal and a gradient pass through a list of layers."""

import contextlib
import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from traceback import extract_tb
from typing import Any

from cnnlab.backends.types import Array, Shape
from cnnlab.layers.base import Context, Layer, Trace, as_shape
from cnnlab.layers.parameters import OwnParameter
from cnnlab.support.errors import InputError, under
from cnnlab.support.notebook import place_of

MOST_VALUES = 2**60  # no memory holds them, and sizes that grew on would overflow a float
ONE_SAVED = "ctx.restore gives a tuple, even of one array, so write (x,) = ctx.restore(self)."


def build_all(layers: Sequence[Layer], shape: Shape) -> Shape:
    for index, layer in enumerate(layers):
        with under(index):
            layer.input_shape = shape
            if not hasattr(layer, "parameters"):
                raise InputError(
                    f"{layer.name}: an __init__ must call super().__init__(), and a __post_init__ "
                    "super().__post_init__()."
                )
            shape = as_shape(layer.build(shape), f"{layer.name}: build returned")
            layer.output_shape = shape
            if math.prod(shape) > MOST_VALUES:
                raise layer.misfit("it would give more than 2⁶⁰ values for each sample.")
    return shape


def build_inside(container: Layer, shape: Shape) -> list[Shape]:
    """The shape that each of its lists of layers makes of its input."""
    shapes = []
    for key, branch in container.inside().items():
        with under(container.kind, *key):
            shapes.append(build_all(branch, shape))
    return shapes


def forward_all(layers: Sequence[Layer], x: Array, ctx: Context) -> Array:
    """Without `ctx.need_dx`, the layers before the first that learns save nothing."""
    need_dx = ctx.need_dx
    after_learner = False
    for layer in layers:
        # A user's own layer always gives dx, and may ask layers inside it for theirs.
        ctx.need_dx = need_dx or after_learner or (not layer.built_in and layer.learns())
        y = _call(layer, layer.forward, x, layer.output_shape, ctx)
        after_learner = after_learner or (ctx.training and layer.learns())
        if ctx.traces is not None:
            ctx.traces[str(layer.name)] = Trace(x, y)
        x = y
    ctx.need_dx = need_dx  # a container's next branch has the same input
    return x


def backward_all(layers: Sequence[Layer], dy: Array, ctx: Context, need_dx: bool) -> Array:
    """The chain rule, last layer first. Without `need_dx` it stops at the first that learns."""
    learning = (index for index, layer in enumerate(layers) if layer.learns())
    first = 0 if need_dx else next(learning, len(layers))
    for index in reversed(range(first, len(layers))):
        ctx.need_dx = need_dx or index > first
        layer = layers[index]
        dx = _call(layer, layer.backward, dy, layer.input_shape, ctx)
        if ctx.traces is not None:
            trace = ctx.traces[str(layer.name)]
            trace.delta = dx
            trace.output_gradient = dy
        dy = dx
    return dy


def _call(
    layer: Layer,
    method: Callable[[Array, Context], Array],
    given: Array,
    shape: Shape,
    ctx: Context,
) -> Array:
    """method(given, ctx). A user's own layer gets, and gives back, an array of `ctx.xp`.

    It gets a copy, which it may change: the layer before it, or another branch, still needs theirs.
    """
    if layer.built_in:
        return method(given, ctx)
    expected = (given.shape[0], *shape)
    placeholder = ctx.ops.placeholder(expected)
    if placeholder is not None:
        return placeholder
    array = ctx.ops.to_xp(ctx.ops.scale(given, 1.0))
    is_backward = method == layer.backward
    with _using_parameters(layer, ctx, is_backward):
        result = method(array, ctx)
    _check_result(result, expected, f"{layer.name}: {'backward' if is_backward else 'forward'}")
    with ctx.ops.running_layer(str(layer.name)):
        return ctx.ops.from_xp(result)


def _check_result(result: Any, expected: Shape, method: str) -> None:
    found = getattr(result, "shape", None)
    if found == expected:
        if getattr(result.dtype, "kind", "f") not in "biuf":
            raise InputError(f"{method} returned an array of {result.dtype}, not of real numbers.")
        return
    if result is None:
        advice = "End it with a return statement."
    elif found is None:
        advice = "Return one array of ctx.xp. A parameter's gradient goes into its .grad."
        found = f"a {type(result).__name__}"
    elif found == (1, *expected):
        advice = ONE_SAVED
    elif sorted(found) == sorted(expected):
        advice = "Its axes are in another order. The batch comes first, and the channels last."
    elif method.endswith("backward"):
        advice = "dx has the shape of the x that forward got."
    else:
        advice = "If the layer changes the shape, its build method must return the new one."
    raise InputError(f"{method} returned {found}, not an array of shape {expected}. {advice}")


@contextmanager
def _using_parameters(layer: Layer, ctx: Context, is_backward: bool) -> Iterator[None]:
    """Lets a user's own layer write `w.grad[...] = dw`, `w.grad = dw` or `w.grad += dw`."""
    try:
        with ctx.ops.running_layer(str(layer.name)):
            for parameter in layer.parameters if is_backward else ():
                parameter.grad.fill(0)
            with _watching(layer, is_backward):
                yield
            for parameter in layer.parameters:
                parameter.store_assigned()
    except (AttributeError, TypeError, ValueError) as error:
        slip = _explain(layer, error, is_backward)
        if slip is None:
            raise
        raise slip from error
    finally:
        for parameter in layer.parameters:
            parameter.drop_assigned()


@contextmanager
def _watching(layer: Layer, is_backward: bool) -> Iterator[None]:
    parameters = [one for one in layer.parameters if isinstance(one, OwnParameter)]
    for parameter in parameters:
        parameter.in_use = True
    try:
        yield
    finally:
        for parameter in parameters:
            parameter.in_use = False
    for parameter in parameters if is_backward else ():
        parameter.warn_of_no_gradient()


_MISMATCH = re.compile("broadcast|shape is mismatched")  # in NumPy's words, and in CuPy's


def _explain(layer: Layer, error: Exception, is_backward: bool) -> InputError | None:
    """The errors that come from how cnnlab hands a layer its arrays. Others are the layer's own."""
    cause = str(error).strip()
    if "OwnParameter" in cause:
        what = "a parameter is taken for an array"
        advice = "Compute with its .value, and set its .grad."
    elif is_backward and "'tuple'" in cause:
        what = "a tuple is taken for an array"
        advice = ONE_SAVED
    elif layer.parameters and isinstance(error, ValueError) and _MISMATCH.search(cause):
        what = "two shapes do not fit"
        shapes = ", ".join(f"{one.name} has {one.shape}" for one in layer.parameters)
        advice = f"A parameter's value and grad have its own shape, with no batch axis: {shapes}."
    else:
        return None
    frames = extract_tb(error.__traceback__)
    line = next(one for one in frames if one.filename not in (__file__, contextlib.__file__))
    return InputError(f"{layer.name}: {what} at {place_of(line)} ({cause}). {advice}")
