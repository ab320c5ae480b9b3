"""The options and shape checks of layers that slide a window over a map."""

from typing import Annotated, Literal

from cnnlab.backends.geometry import Geometry, Pair
from cnnlab.backends.types import Shape
from cnnlab.layers.base import Layer
from cnnlab.support.options import Count, Whole, rule

Size = Annotated[Count | tuple[Count, Count], rule("a whole number above 0, or [height, width]")]
Padding = Annotated[
    Literal["same", "valid", "full"] | Whole | tuple[Whole, Whole],
    rule("same, valid, full, a whole number, or [height, width]"),
]
MAX_PADDING = 4096


def map_size(layer: Layer, shape: Shape) -> Pair:
    if len(shape) != 3:
        raise layer.misfit("it needs a map: height × width × channels.")
    return shape[0], shape[1]


def slide(
    layer: Layer,
    shape: Shape,
    kernel: Size,
    stride: Size,
    padding: Padding,
    dilation: Size = 1,
    groups: int = 1,
) -> Geometry:
    """Where the layer's window goes on a map of that shape."""
    geometry = Geometry.of(
        map_size(layer, shape),
        as_pair(kernel),
        as_pair(stride),
        padding if isinstance(padding, str) else as_pair(padding),
        as_pair(dilation),
        groups,
    )
    if min(geometry.output) < 1:
        height, width = geometry.reach
        raise layer.misfit(
            f"its {height}×{width} window does not fit, so the map shrinks to nothing. "
            "Remove a pool or a stride before it, add padding, or use a larger input."
        )
    check_padding(layer, geometry.padding)
    return geometry


def check_padding(layer: Layer, padding: Pair) -> None:
    if max(padding) > MAX_PADDING:
        raise layer.misfit(
            f"its padding is more than {MAX_PADDING:,}. Use less, or a smaller window or dilation."
        )


def as_pair(size: int | Pair) -> Pair:
    return (size, size) if isinstance(size, int) else size
