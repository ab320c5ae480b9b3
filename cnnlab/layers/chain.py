"""How a shape, a signal and a gradient pass through a list of layers."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from traceback import extract_tb

from cnnlab.backends.types import Array, Shape
from cnnlab.layers.base import Context, Layer, Trace
from cnnlab.support.errors import InputError, under

MOST_VALUES = 2**60  # no memory holds them, and sizes that grew on would overflow a float


def build_all(layers: Sequence[Layer], shape: Shape) -> Shape:
    for index, layer in enumerate(layers):
        with under(index):
            layer.input_shape = shape
            layer.output_shape = shape = tuple(layer.build(shape))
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
    found = getattr(result, "shape", result)
    if found != expected:
        raise InputError(
            f"{layer.name}: {method.__name__} returned {found}, not an array of shape {expected}. "
            "If the layer changes the shape, its build method must return the new one."
        )
    with ctx.ops.running_layer(str(layer.name)):
        return ctx.ops.from_xp(result)


@contextmanager
def _using_parameters(layer: Layer, ctx: Context, is_backward: bool) -> Iterator[None]:
    """Lets a user's own layer write `w.grad[...] = dw`, `w.grad = dw` or `w.grad += dw`."""
    try:
        with ctx.ops.running_layer(str(layer.name)):
            for parameter in layer.parameters if is_backward else ():
                parameter.grad.fill(0)
            yield
            for parameter in layer.parameters:
                parameter.store_assigned()
    except ValueError as error:
        if not (layer.parameters and _MISMATCH.search(str(error))):
            raise
        raise _mismatch(layer, error) from error
    finally:
        for parameter in layer.parameters:
            parameter.drop_assigned()


_MISMATCH = re.compile("broadcast|shape is mismatched")  # in NumPy's words, and in CuPy's


def _mismatch(layer: Layer, error: ValueError) -> InputError:
    line = next(one for one in extract_tb(error.__traceback__) if one.filename != __file__)
    shapes = ", ".join(f"{parameter.name} has {parameter.shape}" for parameter in layer.parameters)
    return InputError(
        f"{layer.name}: two shapes do not fit at {line.filename}:{line.lineno} "
        f"({str(error).strip()}). A parameter's value and grad have its own shape, with no batch "
        f"axis: {shapes}."
    )
