"""Where in an image the evidence for a class lies. z is the class's score before the softmax.

Saliency (Simonyan, Vedaldi and Zisserman, 2013) asks how much each pixel of the input x matters:

    saliency[h, w] = the largest of |∂z/∂x[h, w, c]| over the channels c

Grad-CAM (Selvaraju and others, 2017) asks the feature maps A of a late layer:

    αₖ = the mean over h and w of ∂z/∂A[h, w, k]     how much map k speaks for the class
    heat[h, w] = max(Σₖ αₖ A[h, w, k], 0)
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from cnnlab.backends.types import Shape
from cnnlab.data import windows
from cnnlab.data.batches import Samples
from cnnlab.data.images.own_size import Blend
from cnnlab.layers.base import Layer, Trace, show_shape, walk
from cnnlab.layers.containers import Repeat, written_out
from cnnlab.model import inspection
from cnnlab.model.core import ModelCore
from cnnlab.model.prediction import predict_arrays
from cnnlab.support.errors import InputError, suggest

SMALLEST_SIDE = 4  # a coarser map says next to nothing about where


def saliency(core: ModelCore, x: ArrayLike, target: Any = None) -> np.ndarray:
    """N×H×W. For vectors it is N×F, with each feature's |∂z/∂x|."""

    def slopes(trace: Trace) -> np.ndarray:
        steepness = abs(trace.delta)
        return steepness.max(axis=3) if steepness.ndim == 4 else steepness

    return _maps(core, x, target, _up_to_scores(core)[0], slopes)


def grad_cam(
    core: ModelCore, x: ArrayLike, target: Any = None, name: str | None = None
) -> np.ndarray:
    """N×H×W: the heat of the layer with that name, enlarged to the input's size."""
    shape = core.network.input_shape
    if len(shape) != 3:
        raise InputError("Grad-CAM needs a model of images. For vectors, use model.saliency.")
    layer = choose_layer(core) if name is None else _named(core, name)

    def heats(trace: Trace) -> np.ndarray:
        alpha = trace.output_gradient.mean(axis=(1, 2))
        heat = np.maximum(np.einsum("nhwk,nk->nhw", trace.output, alpha), 0)
        return np.stack([_enlarged(one, shape) for one in heat])

    return _maps(core, x, target, layer, heats)


def _enlarged(heat: np.ndarray, shape: Shape) -> np.ndarray:
    picture = Image.fromarray(heat.astype(np.float32))
    return np.asarray(picture.resize((shape[1], shape[0]), Image.Resampling.BILINEAR))


def choose_layer(core: ModelCore) -> Layer:
    """The last layer whose maps are large enough, or else the last with the largest.

    Never one inside a residual, a concat or a gate, since part of the signal goes around it.
    Where the scores are a map themselves, it is one before the layer that makes them.
    """
    layers = _up_to_scores(core)
    if len(core.network.output_shape) == 3:
        learners = [index for index, layer in enumerate(layers) if layer.parameters]
        layers = layers[: max(learners, default=0)] or layers
    layers = [layer for layer in layers if len(layer.output_shape) == 3]
    if not layers:
        raise InputError("the model has no feature maps for Grad-CAM. Use model.saliency.")
    side = min(SMALLEST_SIDE, max(min(layer.output_shape[:2]) for layer in layers))
    return [layer for layer in layers if min(layer.output_shape[:2]) >= side][-1]


def _named(core: ModelCore, name: str) -> Layer:
    layers = {str(layer.name): layer for layer in walk(core.network.layers)}
    if not isinstance(name, str) or name not in layers:
        raise InputError(f"layer: the model has no {name!r}. {suggest(str(name), layers)}")
    layer = layers[name]
    while isinstance(layer, Repeat) and layer.layers:  # its output is its last layer's
        layer = layer.layers[-1]
    if len(layer.output_shape) != 3 or layer not in walk(_up_to_scores(core)):
        raise InputError(
            f"layer: Grad-CAM needs feature maps that the scores are made from, and {name} gives "
            f"{show_shape(layer.output_shape)}. Try '{choose_layer(core).name}'."
        )
    return layer


def _up_to_scores(core: ModelCore) -> list[Layer]:
    """A final softmax or sigmoid flattens the gradient wherever the model is sure."""
    layers = written_out(core.network.layers) or core.network.layers
    is_final = len(layers) > 1 and layers[-1].is_built_in("softmax", "sigmoid")
    return layers[:-1] if is_final else layers


# ---- From the target to the gradients ----

AsMaps = Callable[[Trace], np.ndarray]


def _maps(core: ModelCore, x: ArrayLike, target: Any, layer: Layer, as_maps: AsMaps) -> np.ndarray:
    """What `as_maps` makes of the layer's trace, with the gradients of the target's score."""
    task = core.task
    size = inspection.traced_batch(core)
    explain = partial(_explained, core, layer, as_maps)
    if core.preprocessing.images.is_tiled:
        wholes = core.as_whole_images(x)
        pairs = zip(wholes, _labels(core, target, len(wholes)), strict=True)
        return np.stack([_by_tiles(core, whole, label, explain, size) for whole, label in pairs])
    x = core.checked_inputs(x)
    labels = _labels(core, target, len(x))
    maps = []
    for start in range(0, len(x), size):
        some = slice(start, start + size)
        with core.working():
            batches = [core.predictions(batch.outputs) for batch in core.infer(x[some])]
        samples = zip(np.concatenate(batches), labels[some], strict=True)
        dz = np.stack([task.explain(prediction, label)[1] for prediction, label in samples])
        maps.append(explain(x[some], dz))
    return np.concatenate(maps)


def _by_tiles(
    core: ModelCore,
    whole: np.ndarray,
    label: int | None,
    explain: Callable[[np.ndarray, np.ndarray], np.ndarray],
    size: int,
) -> np.ndarray:
    """The whole image settles which scores count. The tiles' maps blend as predictions do."""
    height, width, _ = core.network.input_shape
    _, direction = core.task.explain(predict_arrays(core, whole[None])[0], label)
    x, dz = (windows.tiles_of(a[None], (height, width, a.shape[2])) for a in (whole, direction))
    batches = (slice(start, start + size) for start in range(0, len(x), size))
    maps = (tile for some in batches for tile in explain(x[some], dz[some]))
    blend = Blend(whole.shape[:2], (height, width), np.copy)
    *_, blended = (blend.add(tile[..., None]) for tile in maps)
    assert blended is not None  # after the last tile
    return blended[..., 0]


def _explained(
    core: ModelCore, layer: Layer, as_maps: AsMaps, x: np.ndarray, dz: np.ndarray
) -> np.ndarray:
    layers = _up_to_scores(core)
    first = next(index for index, one in enumerate(layers) if layer in walk([one]))
    with core.working():
        batch = Samples(core.ops, x, None, core.preprocessing)
        done = inspection.from_gradient(core, layers, batch, dz, training=False, first=first)
        return as_maps(done.download(str(layer.name)))


def _labels(core: ModelCore, target: Any, count: int) -> list[int | None]:
    """Each sample's class. None stands for the predicted one."""
    if target is None:
        return [None] * count
    targets = np.asarray(target, object)
    if targets.ndim == 0:
        return [_label(core, targets.item())] * count
    if targets.shape != (count,):
        raise InputError(
            f"target has shape {targets.shape}. Give one class, or one for each of the {count:,} "
            "samples."
        )
    return [_label(core, one) for one in targets]


def _label(core: ModelCore, target: Any) -> int:
    names = core.task.explainable
    if isinstance(target, str) and target in names:
        return names.index(target)
    if isinstance(target, str):
        raise InputError(f"target: the model has no {target!r}. {_offer(target, names)}")
    is_whole = isinstance(target, int | np.integer) and not isinstance(target, bool)
    if not (is_whole and 0 <= target < len(names)):
        last = len(names) - 1
        raise InputError(f"target is {target!r}. Give a name, or a whole number from 0 to {last}.")
    return int(target)


def _offer(word: str, names: list[str]) -> str:
    """A thousand classes are too many to list."""
    offer = suggest(word, names)
    return offer if len(offer) < 300 else "Give a name from model.classes, or a number."
