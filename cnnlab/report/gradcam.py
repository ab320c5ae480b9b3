"""Grad-CAM (Selvaraju et al., 2017): where in an image the evidence for a class lies.

With A the feature maps of a late layer and z the class's score before the softmax:

    αₖ = the mean over h and w of ∂z/∂A[h, w, k]     how much map k speaks for the class
    heat[h, w] = max(Σₖ αₖ A[h, w, k], 0)
"""

import numpy as np
from PIL import Image

from cnnlab.backends.types import Tick
from cnnlab.data.batches import Samples
from cnnlab.layers.base import Context, Layer, Trace
from cnnlab.layers.chain import backward_all, forward_all
from cnnlab.layers.containers import written_out
from cnnlab.model.core import ModelCore
from cnnlab.report import pictures

SMALLEST_SIDE = 4  # a coarser map says next to nothing about where


def choose_layer(core: ModelCore) -> Layer:
    """The last layer whose maps are large enough, or else the last with the largest.

    Never one inside a residual, a concat or a gate, since part of the signal goes around it.
    """
    layers = [layer for layer in _up_to_scores(core) if len(layer.output_shape) == 3]
    side = min(SMALLEST_SIDE, max(min(layer.output_shape[:2]) for layer in layers))
    return [layer for layer in layers if min(layer.output_shape[:2]) >= side][-1]


def grad_cam(core: ModelCore, x: np.ndarray, layer: Layer, direction: np.ndarray) -> np.ndarray:
    """The heat (H, W) for the batch of one image `x`. `direction` is one-hot at the class."""
    ops = core.ops
    body = _up_to_scores(core)
    traces = dict[str, Trace]()
    with core.working():
        ctx = Context(ops, training=False, traces=traces)
        inputs = Samples(ops, x, None, core.preprocessing).inputs(1, ops.clock(Tick()))
        z = forward_all(body, inputs, ctx)
        dz = ops.upload(direction.reshape(z.shape).astype(ops.dtype))
        backward_all(body[body.index(layer) :], dz, ctx, need_dx=True)
        trace = traces[str(layer.name)].download(ops)
    alpha = trace.output_gradient[0].mean(axis=(0, 1))
    return np.maximum(trace.output[0] @ alpha, 0)


def _up_to_scores(core: ModelCore) -> list[Layer]:
    """Under the quadratic loss a final softmax or sigmoid is still part of the model's body."""
    body = written_out(core.body)
    return body[:-1] if len(body) > 1 and body[-1].is_built_in("softmax", "sigmoid") else body


def overlay(picture: np.ndarray, heat: np.ndarray) -> np.ndarray:
    """The heat, stretched smoothly over the picture: from blue for none to red for the most."""
    height, width = picture.shape[:2]
    shares = (heat / (heat.max() or 1)).astype(np.float32)
    stretched = Image.fromarray(shares).resize((width, height), Image.Resampling.BILINEAR)
    colours = pictures.colour(np.asarray(stretched), "turbo")
    return np.rint(0.55 * picture + 0.45 * colours).astype(np.uint8)
