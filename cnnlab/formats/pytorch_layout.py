"""Where PyTorch and cnnlab arrange the same numbers differently, or would compute differently.

PyTorch keeps a map as C×H×W, and cnnlab as H×W×C. That shows in a convolution's filters, and in
the order of a flattened map, where no shape gives it away.
"""

import numpy as np

from cnnlab.backends.geometry import Geometry
from cnnlab.backends.types import Shape
from cnnlab.layers import (
    AvgPool,
    Conv,
    ConvTranspose,
    Dense,
    Flatten,
    GroupNorm,
    Layer,
    Product,
    Reshape,
)
from cnnlab.layers.base import walk
from cnnlab.layers.containers import written_out
from cnnlab.layers.network import Network
from cnnlab.layers.pool import Pool
from cnnlab.support.errors import InputError

# timm writes these networks' 1×1 convolutions as linear layers, and the smaller ones' as they are.
LINEAR_MLPS = ("convnext_tiny", "convnext_small", "convnext_base")


def flattened_maps(network: Network) -> dict[str | None, Shape]:
    """By layer name, the H×W×C of the map that a layer sees as a vector.

    The vector keeps the map's order from flatten up to the first dense layer.
    """
    maps: dict[str | None, Shape] = {}
    shape: Shape = ()
    for layer in written_out(network.layers):
        if isinstance(layer, Flatten) and len(layer.input_shape) == 3:
            shape = layer.input_shape
        if shape:
            maps[layer.name] = shape
        if isinstance(layer, Dense):
            shape = ()
    return maps


def their_shape(layer: Layer, shape: Shape, module: str, flattened: Shape | None) -> Shape:
    """The shape in PyTorch of a tensor that has `shape` in cnnlab."""
    if isinstance(layer, Dense) and len(shape) == 2 and module.startswith("pre_logits."):
        # timm writes VGG's hidden dense layers as convolutions whose filters cover the whole map.
        shape = (shape[0], *(flattened or (1, 1, shape[1])))
    return (shape[0], shape[3], shape[1], shape[2]) if len(shape) == 4 else shape


def as_layer_has_it(tensor: np.ndarray, shape: Shape) -> np.ndarray:
    """A 1×1 convolution is a dense layer for each pixel, and either may be stored as the other."""
    if tensor.ndim == 4 and len(shape) == 2 and tensor.shape[2:] == (1, 1):
        return tensor[:, :, 0, 0]
    if tensor.ndim == 2 and shape[2:] == (1, 1):
        return tensor[:, :, None, None]
    return tensor


def rearrange(layer: Layer, tensor: np.ndarray, flattened: Shape | None) -> np.ndarray:
    """A PyTorch tensor's values in cnnlab's order. The caller gives them their shape."""
    if isinstance(layer, Conv | ConvTranspose) and tensor.ndim == 4:
        return tensor.transpose(0, 2, 3, 1)
    if flattened and (not isinstance(layer, Dense) or tensor.ndim > 1):  # a dense bias is per unit
        height, width, channels = flattened
        return tensor.reshape(-1, channels, height, width).transpose(0, 2, 3, 1)
    return tensor


def for_timm(
    tensor: np.ndarray, module: str, flattened: Shape | None, architecture: str
) -> np.ndarray:
    """The other way: cnnlab's tensor in the order and the shape of that module of timm's."""
    is_convolution = module.startswith("pre_logits.") or ".conv_" in f".{module}"
    if tensor.ndim == 2 and is_convolution:
        tensor = tensor.reshape(len(tensor), *(flattened or (1, 1, -1)))
    if tensor.ndim == 4 and ".mlp." in module and architecture in LINEAR_MLPS:
        return tensor[:, 0, 0]
    return tensor.transpose(0, 3, 1, 2) if tensor.ndim == 4 else tensor


def check(network: Network) -> None:
    """Refuses a network that would take the weights, and then give other answers than PyTorch."""
    for layer in walk(network.layers):
        if layer.parameters and not layer.built_in:
            raise InputError(f"{layer.name} is a layer of your own, whose layout is not known.")
        if isinstance(layer, Conv | Pool) and layer.padding == "same":
            _check_same_padding(layer)
        if isinstance(layer, Reshape):
            raise InputError(f"{layer.name} would give its values another order than in PyTorch.")
        if isinstance(layer, AvgPool) and layer.geometry.padding != (0, 0):
            raise InputError(
                f"{layer.name} has padding, which PyTorch counts in an average and cnnlab does not."
            )
    maps = flattened_maps(network)
    layers = written_out(network.layers)
    for layer in layers:
        height, width, channels = maps.get(layer.name, (1, 1, 1))
        if height * width == 1 or channels == 1 or isinstance(layer, Dense):
            continue  # the two orders are one, or the layer's weights make up for it
        last = layer is layers[-1]
        if last or layer.inside() or isinstance(layer, Product | GroupNorm) or not layer.built_in:
            raise InputError(
                f"{layer.name} works on a flattened map, whose order differs in PyTorch. "
                "Only a dense layer after flatten can make up for that."
            )


def _check_same_padding(layer: Conv | Pool) -> None:
    """PyTorch pads both sides alike. With a stride, `same` may pad only the end."""
    ours = layer.geometry
    if isinstance(layer, Conv) and ours.stride == (1, 1):
        return  # here PyTorch has a padding="same" of its own, with the same rule
    usual = ((ours.reach[0] - 1) // 2, (ours.reach[1] - 1) // 2)
    if ours != Geometry.of(ours.input, ours.kernel, ours.stride, usual, ours.dilation, ours.groups):
        number = usual[0] if usual[0] == usual[1] else list(usual)
        raise InputError(
            f"{layer.name} has `same` padding, which puts its windows elsewhere than PyTorch's. "
            f"Give it the number that the PyTorch model has, most likely `padding: {number}`."
        )


def check_vgg(network: Network) -> None:
    """timm's first hidden layer is a 7×7 filter. Any other map is resampled or averaged for it."""
    if any(shape[:2] != (7, 7) for shape in flattened_maps(network).values()):
        height, width, _ = network.input_shape
        raise InputError(
            f"VGG has an input_size of {height}×{width} here, but its dense layers agree with "
            "timm's only for sides from 224 to 255. Use such an input."
        )
