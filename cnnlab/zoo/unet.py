"""U-Net (Ronneberger, Fischer and Brox, 2015): any classifier, made to give each pixel a class.

A classifier's maps shrink as they go. The small ones know what is in the picture, and only the
large ones know exactly where. So a U-Net keeps those layers as its encoder, and adds a decoder that
climbs back, one size at a time. At each size, a skip sets the encoder's own map beside the one that
comes up, and a convolution mixes the two:

    encoder, 1/2 ─────────────── skip ─────────────── mix → head → enlarge
      encoder, 1/4 ───────────── skip ───────────── mix ↗
        encoder, 1/8 ─────────── skip ─────────── mix ↗
          ⋱                                     ↗

Each line is one `concat`, which holds all the lines below it in its first branch. In reading order
the encoder's layers thus come first, so they keep their names, and their weights still load.
"""

from itertools import takewhile

from cnnlab.backends.types import Shape
from cnnlab.layers import (
    AvgPool,
    BatchNorm,
    Concat,
    Conv,
    Dense,
    GlobalAvgPool,
    Layer,
    ReLU,
    Repeat,
    Upsample,
)
from cnnlab.layers.network import Architecture, Network, head_of, is_skip
from cnnlab.support.errors import OptionError

# The decoder's channels at each stride. Large maps cost the most, and so get the fewest.
WIDTHS = {1: 16, 2: 32, 4: 64, 8: 96}
WIDEST = 128


def unet(classifier: Network) -> list[Layer]:
    """It has a channel for each of the classifier's outputs, and the same softmax or sigmoid.

    Where the encoder begins with a stride of 2, the scores are made at that stride and enlarged.
    A larger one would blur thin things away, so there the image itself is the first level.
    """
    levels = _levels(encoder(classifier))
    if not levels:
        raise OptionError("the layers make no map for it to start from. Begin with a convolution.")
    head = Conv(classifier.output_shape[-1], 1, name="head")
    image = classifier.input_shape
    first = levels[0][-1].output_shape
    if _factor(first, image) > 2:
        levels.insert(0, [])
        first = image
    body = _down_and_up(levels, first, _factor(first, image))
    return [*body, head, *_enlarge(first, image), *_end(classifier.layers)]


def encoder(classifier: Network) -> list[Layer]:
    """Its layers for as long as they make maps, without the one that gives its scores."""
    head = head_of(classifier.layers)
    layers = _opened(classifier.layers)
    return list(takewhile(lambda one: len(one.output_shape) == 3 and one is not head, layers))


def _down_and_up(levels: list[list[Layer]], here: Shape, stride: int) -> list[Layer]:
    """The first level's layers, which give the shape `here`, then all below and the way back."""
    level, *smaller = levels
    if not smaller:
        return level
    below = smaller[0][-1].output_shape
    width = WIDTHS.get(stride, WIDEST)
    # Both maps are narrowed first, so that the 3×3 filters cost the same behind any encoder.
    up = _block(f"decoder{stride}_up", *_unit(width, 1), *_enlarge(below, here))
    across = _block(f"decoder{stride}_skip", *_unit(width, 1))
    inner = _down_and_up(smaller, below, stride * _factor(below, here))
    skip = Concat([[*inner, up], [across]], name=f"skip{stride}")
    return [*level, skip, _block(f"decoder{stride}_mix", *_unit(width, 3))]


def _unit(filters: int, kernel: int) -> list[Layer]:
    return [Conv(filters, kernel, bias=False), BatchNorm(), ReLU()]


def _block(name: str, *layers: Layer) -> Layer:
    return Repeat(1, list(layers), name=name)


def _enlarge(small: Shape, large: Shape) -> list[Layer]:
    """Halving 45 gives 23 or 22, and doubling those gives a cell too many or too few.

    A sliding mean over d + 1 cells takes d cells away, or adds d if it is padded by d.
    """
    factor = _factor(small, large)
    rows, columns = (large[axis] - factor * small[axis] for axis in (0, 1))
    layers: list[Layer] = [Upsample(factor, "bilinear")] if factor > 1 else []
    if rows or columns:
        padding = max(rows, 0), max(columns, 0)
        layers.append(AvgPool((abs(rows) + 1, abs(columns) + 1), 1, padding))
    return layers


def _factor(small: Shape, large: Shape) -> int:
    return max(round(large[0] / small[0]), round(large[1] / small[1]), 1)


def _levels(layers: list[Layer]) -> list[list[Layer]]:
    """The layers, cut before each that halves the map."""
    levels: list[list[Layer]] = []
    for layer in layers:
        if _halves(layer) or not levels:
            levels.append([])
        levels[-1].append(layer)
    return levels


def _halves(layer: Layer) -> bool:
    is_map = len(layer.input_shape) == len(layer.output_shape) == 3
    return is_map and _factor(layer.output_shape, layer.input_shape) > 1


def _opened(layers: list[Layer]) -> list[Layer]:
    """A `repeat` that halves its map more than once would hide a level, so its layers come out."""
    opened = []
    for layer in layers:
        inner = _opened(layer.layers) if isinstance(layer, Repeat) else []
        opened += inner if sum(map(_halves, inner)) > 1 else [layer]
    return opened


def _end(layers: list[Layer]) -> list[Layer]:
    return [one for one in layers[-1:] if one.is_built_in("softmax", "sigmoid")]


# ---- A trained U-Net, for an input of another size ----


def resized(trained: Architecture, size: list[int]) -> list[Layer]:
    """Where a halving leaves a cell over depends on the size, so the decoder is built again.

    The weights' names and shapes stay as they were. So do the layers of any other network.
    """
    head = head_of(trained.layers)
    if not (isinstance(head, Conv) and any(map(is_skip, trained.layers))):
        return trained.layers
    scores = [GlobalAvgPool(), Dense(head.filters), *_end(trained.layers)]
    return unet(Network(Architecture(size, [*_way_down(trained.layers), *scores])))


def _way_down(layers: list[Layer]) -> list[Layer]:
    for index, layer in enumerate(layers):
        if isinstance(layer, Concat) and is_skip(layer):
            return [*layers[:index], *_way_down(layer.branches[0][:-1])]
    return layers
