"""The ops around the layers: assembling a batch, the loss, and the update."""

import functools
import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from cnnlab.backends.augmentation import Augment
from cnnlab.backends.cpu import structures
from cnnlab.backends.cpu.layers import matmul
from cnnlab.backends.cpu.pointwise import DOUBLE
from cnnlab.backends.cpu.runtime import Cpu
from cnnlab.backends.cpu.structures import address
from cnnlab.backends.numpy import batch as plain_batch
from cnnlab.backends.numpy import loss as plain_loss
from cnnlab.backends.types import (
    IGNORED,
    NEWTON_SCHULZ,
    LossOptions,
    Matrix,
    MuonOptions,
    Segment,
    Tally,
    Tick,
)

BYTE = np.dtype(np.uint8)
INT = np.dtype(np.int32)

# ---- Batches ----


def gather_inputs(
    cpu: Cpu,
    inputs: Any,
    order: np.ndarray,
    count: int,
    clock: Tick,
    scale: np.ndarray,
    offset: np.ndarray,
    augment: Augment | None,
    key: int = 0,
) -> np.ndarray:
    """Colour, the vertical flip and rotation stay with NumPy. The kernel does all that follows."""
    rows = order[clock.position : clock.position + count]
    moves = None
    if augment and (augment.moves or augment.cutout):
        moves = plain_batch.sampling(inputs.shape[1:3], rows, clock.epoch, augment, key)
    if augment and augment.has_first_pass:
        draws = plain_batch.draws_for(key, clock.epoch, rows)
        images = inputs[rows].astype(np.float32)
        inputs = plain_batch.first_pass(images, draws, augment, blank=-offset / scale)
    elif isinstance(inputs, np.ndarray) and inputs.flags.aligned:
        return _gather(cpu, inputs, rows, count, scale, offset, moves)
    else:  # such as a folder's images, which are read from the disk
        inputs = inputs[rows]
    every = np.arange(count, dtype=np.int32)
    return _gather(cpu, np.ascontiguousarray(inputs), every, count, scale, offset, moves)


def _gather(
    cpu: Cpu,
    inputs: np.ndarray,
    rows: np.ndarray,
    count: int,
    scale: np.ndarray,
    offset: np.ndarray,
    moves: plain_batch.Sampling | None,
) -> np.ndarray:
    listed = rows.tolist()  # for so few, that is quicker than NumPy
    if min(listed) < 0 or max(listed) >= len(inputs):
        raise IndexError(f"a batch asks for rows outside the {len(inputs)} that there are")
    sample = inputs.shape[1:]
    height, width, channels = sample if len(sample) == 3 else (1, 1, *sample)
    values = cpu.empty((count, *sample))
    batch = structures.Batch(count, height, width, channels)
    batch.rows = address(rows, (count,), INT)
    batch.scale = address(scale, (channels,))
    batch.offset = address(offset, (channels,))
    batch.values = address(values, values.shape)
    if moves:
        down = _places(moves.down, height), moves.outside_down, moves.cut_down
        across = _places(moves.across, width), moves.outside_across, moves.cut_across
        batch.down = _axis(*down, (count, height))
        batch.across = _axis(*across, (count, width))
    if inputs.dtype == BYTE:
        cpu.run("gather_bytes", values.size, batch, address(inputs, inputs.shape, BYTE))
    else:
        cpu.run("gather_floats", values.size, batch, address(inputs, inputs.shape))
    return values


def _places(places: np.ndarray, size: int) -> np.ndarray:
    if not 0 <= places.min() <= places.max() <= size - 1:
        raise IndexError("an augmentation asks for pixels outside the image")
    return places.astype(np.float32, order="C")


def _axis(
    places: np.ndarray, outside: np.ndarray, cut: np.ndarray, shape: tuple[int, int]
) -> structures.Places:
    flags = (address(array, shape, np.dtype(bool)) for array in (outside, cut))
    return structures.Places(address(places, shape), *flags)


# ---- The loss ----


def loss(
    cpu: Cpu,
    options: LossOptions,
    outputs: np.ndarray,
    targets: np.ndarray,
    scale: float,
    tally: Tally,
) -> np.ndarray:
    if _is_cross_entropy(options, outputs) and targets.ndim == 1:
        return _cross_entropy(cpu, "label", options, outputs, targets, scale, tally)
    return plain_loss.loss(options, outputs, targets, scale, tally)


def pixel_loss(
    cpu: Cpu,
    options: LossOptions,
    outputs: np.ndarray,
    masks: np.ndarray,
    scale: float,
    averaged: bool,
    tally: Tally,
) -> np.ndarray:
    if not _is_cross_entropy(options, outputs):
        return plain_loss.pixel_loss(options, outputs, masks, scale, averaged, tally)
    scale = plain_loss.count_labelled(masks != IGNORED, scale, averaged, tally)
    return _cross_entropy(cpu, "pixel", options, outputs, masks, scale, tally)


def dice_loss(
    cpu: Cpu,
    options: LossOptions,
    outputs: np.ndarray,
    targets: np.ndarray,
    scale: float,
    tally: Tally,
) -> np.ndarray:
    if not _is_cross_entropy(options, outputs) or targets.ndim != 3:
        return plain_loss.dice_loss(options, outputs, targets, scale, tally)
    shape = outputs.shape
    images, height, width, classes = shape
    gradient = cpu.empty(shape)
    scores = np.empty((images, 2))
    inputs = address(outputs, shape), address(targets, shape[:-1], BYTE)
    how = address(options.class_weights, (classes,)), scale
    results = address(gradient, shape), address(scores, scores.shape, DOUBLE)
    cpu.run("softmax_dice", outputs.size, images, height * width, classes, *inputs, *how, *results)
    plain_loss.add_to(tally, *scores.sum(axis=0).tolist())
    tally.totals[3] += np.count_nonzero(targets != IGNORED)
    return gradient


def _is_cross_entropy(options: LossOptions, outputs: np.ndarray) -> bool:
    """Among several classes. The other losses stay with NumPy."""
    is_simple = not (options.smoothing and options.gamma)
    return options.kind == "cross_entropy" and outputs.shape[-1] > 1 and is_simple


def _cross_entropy(
    cpu: Cpu,
    kind: Literal["label", "pixel"],
    options: LossOptions,
    logits: np.ndarray,
    labels: np.ndarray,
    scale: float,
    tally: Tally,
) -> np.ndarray:
    shape = logits.shape
    gradient = cpu.empty(shape)
    totals = np.empty(2)
    inputs = address(logits, shape), address(labels, shape[:-1], BYTE if kind == "pixel" else INT)
    how = address(options.class_weights, shape[-1:]), options.smoothing, options.gamma, scale
    results = address(gradient, shape), address(totals, (2,), DOUBLE)
    cpu.run(f"{kind}_cross_entropy", logits.size, labels.size, shape[-1], *inputs, *how, *results)
    plain_loss.add_to(tally, *totals.tolist())
    return gradient


# ---- The update ----


def blend(cpu: Cpu, target: np.ndarray, keep: float, source: np.ndarray, take: float) -> None:
    start = address(target, source.shape, output=True)
    arguments = target.size, start, keep, address(source, source.shape), take
    cpu.run_on_weights("blend", target.size, *arguments)  # the target may be the weights


def all_finite(cpu: Cpu, arrays: Sequence[np.ndarray]) -> bool:
    return all(math.isfinite(_sum_of_squares(cpu, array)) for array in arrays)


def _sum_of_squares(cpu: Cpu, values: np.ndarray) -> float:
    total = np.empty(1)
    arrays = address(values, values.shape), address(total, (1,), DOUBLE)
    cpu.run("sum_of_squares", values.size, values.size, *arrays)
    return total[0]


def clip(cpu: Cpu, gradients: np.ndarray, max_norm: float, loss_scale: None = None) -> None:
    factor = max_norm / (math.sqrt(_sum_of_squares(cpu, gradients)) + 1e-6)
    if not factor >= 1:  # NaN too
        blend(cpu, gradients, 0, gradients, factor)


def sgd(
    cpu: Cpu,
    weights: np.ndarray,
    gradients: np.ndarray,
    velocity: np.ndarray | None,
    segments: Sequence[Segment],
    clock: Tick,
    momentum: float,
    nesterov: bool,
    loss_scale: None = None,
) -> None:
    _update(cpu, "sgd", [weights, gradients, velocity], segments, clock, momentum, nesterov)


def adam(
    cpu: Cpu,
    weights: np.ndarray,
    gradients: np.ndarray,
    mean: np.ndarray,
    square: np.ndarray,
    segments: Sequence[Segment],
    clock: Tick,
    betas: tuple[float, float],
    eps: float,
    decoupled: bool,
    loss_scale: None = None,
) -> None:
    takes = [1 - beta for beta in betas]
    boosts = [1 / (1 - beta**clock.step) for beta in betas]
    options = *betas, *takes, *boosts, eps, decoupled
    _update(cpu, "adam", [weights, gradients, mean, square], segments, clock, *options)


def rmsprop(
    cpu: Cpu,
    weights: np.ndarray,
    gradients: np.ndarray,
    square: np.ndarray,
    velocity: np.ndarray | None,
    segments: Sequence[Segment],
    clock: Tick,
    alpha: float,
    eps: float,
    momentum: float,
    loss_scale: None = None,
) -> None:
    options = alpha, 1 - alpha, eps, momentum
    _update(cpu, "rmsprop", [weights, gradients, square, velocity], segments, clock, *options)


def muon(
    cpu: Cpu,
    weights: np.ndarray,
    gradients: np.ndarray,
    velocity: np.ndarray,
    matrices: Sequence[Matrix],
    clock: Tick,
    options: MuonOptions,
    loss_scale: None = None,
) -> None:
    """The steps of the plain op, each as a blend or a matrix product."""
    for start, rows, columns, lr_factor, decay in matrices:
        some = slice(start, start + rows * columns)
        w, g, v = (flat[some].reshape(rows, columns) for flat in (weights, gradients, velocity))
        blend(cpu, v, options.momentum, g, 1)
        step = cpu.empty(w.shape)
        blend(cpu, step, 0, v, 1)
        if options.nesterov:
            blend(cpu, step, options.momentum, g, 1)
        norm = math.sqrt(_sum_of_squares(cpu, w)) if options.renormalize else 0
        factor = math.sqrt(rows) / norm if norm else 1
        lr = clock.lr * lr_factor
        blend(cpu, w, factor * (1 - lr * decay), _newton_schulz(cpu, step, options.steps), -lr)


def _newton_schulz(cpu: Cpu, x: np.ndarray, steps: int) -> np.ndarray:
    """X ← (a + b A + c A²) X with A = X Xᵀ, or for a tall X its mirror image. It overwrites x."""
    a, b, c = NEWTON_SCHULZ
    is_wide = x.shape[0] <= x.shape[1]
    blend(cpu, x, 0, x, 1 / (math.sqrt(_sum_of_squares(cpu, x)) + 1e-7))
    for _ in range(steps):
        square = matmul(cpu, x, x.T) if is_wide else matmul(cpu, x.T, x)
        polynomial = matmul(cpu, square, square)
        blend(cpu, polynomial, c, square, b)
        polynomial.flat[:: len(square) + 1] += a
        x = matmul(cpu, polynomial, x) if is_wide else matmul(cpu, x, polynomial)
    return x


def _update(
    cpu: Cpu,
    kernel: str,
    buffers: list[Any],
    segments: Sequence[Segment],
    clock: Tick,
    *options: float,
) -> None:
    """`buffers` are the weights, their gradients, and then the optimizer's running averages."""
    size = len(buffers[0])
    weights, gradients, *averages = (address(one, (size,), output=True) for one in buffers)
    table = _segment_table(tuple(segments), size)
    update = structures.Update(weights, gradients, table, len(table), size, clock.lr)
    cpu.run_on_weights(kernel, size, update, *averages, *options)


@functools.lru_cache(maxsize=16)
def _segment_table(segments: tuple[Segment, ...], size: int) -> Any:
    if not all(0 <= segment.start <= segment.stop <= size for segment in segments):
        raise IndexError(f"a segment lies outside the {size} weights")
    return (structures.Segment * len(segments))(*(structures.Segment(*one) for one in segments))
