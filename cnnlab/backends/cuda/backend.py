"""Gathers the CUDA ops into a Backend."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from cnnlab.backends.base import Backend
from cnnlab.backends.block import Affine, Block, Fused
from cnnlab.backends.cuda.conv import Convolutions, tuned_kernels
from cnnlab.backends.cuda.conv.tuning import Tuner
from cnnlab.backends.cuda.conv.verification import Plain
from cnnlab.backends.cuda.fused import can_fold, fused_kernels, verification
from cnnlab.backends.cuda.fused.affine import FusedActivation
from cnnlab.backends.cuda.fused.norm import FoldedNorm
from cnnlab.backends.cuda.fused.verification import FOLDED, Variant, Verified
from cnnlab.backends.cuda.ops import batch, elementwise, loss, norm, own_layers, pool, update
from cnnlab.backends.cuda.runtime.device import Device
from cnnlab.backends.cuda.runtime.gpu import Gpu
from cnnlab.backends.cuda.runtime.precision import FP16
from cnnlab.backends.cuda.runtime.replay import Replayer
from cnnlab.backends.geometry import Geometry
from cnnlab.backends.layer_ops import PlainBlock
from cnnlab.backends.types import Array, Replay, Tuning
from cnnlab.support.cluster import Cluster


def _with_gpu(op: Callable[..., Any]) -> Any:
    """A method that calls op(the backend's Gpu, its own arguments)."""
    return lambda backend, *arguments, **options: op(backend.gpu, *arguments, **options)


class CudaBackend(Backend):
    """Runs every op as a kernel on a Device. Its state is all in the three objects it makes."""

    name = "cuda"
    dtype = Gpu.dtype
    records = True

    def __init__(self, device: Device, precision: str = "fp32") -> None:
        self.device = device
        self.gpu = Gpu(device, precision)
        kernels = tuned_kernels(self.gpu)
        self.convolutions = Convolutions(kernels)
        self.tuner = Tuner(kernels)
        self._turn = threading.RLock()
        self.real = self.gpu.real
        self.precision = self.gpu.precision
        if self.real is FP16:
            self.loss_factors = loss.FACTORS

    def describe(self) -> str:
        return self.device.name

    def memory_limit(self) -> int:
        return self.device.memory_limit()

    @contextmanager
    def working(self) -> Iterator[None]:
        """There is one clock and one queue of launches, so threads take turns."""
        with self._turn, self.device.working():
            yield

    def replayer(self) -> Replay:
        return Replayer(self.gpu)

    def tune(self, work: Callable[[], None], tuning: Tuning) -> dict[str, str]:
        return self.tuner.tune(work, tuning)

    def connect(self, cluster: Cluster) -> Callable[[Array], None]:
        add_up = self.device.connect(cluster)
        return lambda array: add_up(array.address, array.size)

    @property
    def xp(self) -> Any:
        return self.device.xp

    def fuse(self, block: Block, training: bool = True) -> Fused | None:
        if len(block.stages) == 1:  # a lone layer runs as its own op
            return None
        fused = self._unfolded(block)
        if not can_fold(self.convolutions, block) or (training and fused is None):
            return fused
        unfolded = fused or PlainBlock(self, block)
        folded = FoldedNorm(self.convolutions, block, unfolded)
        return Verified(self.gpu, FOLDED, folded, unfolded, self._plain_difference)

    def _unfolded(self, block: Block) -> Fused | None:
        fast = fused_kernels(self.convolutions, block)
        if fast is None or isinstance(fast, FusedActivation):  # the convolution has a trial
            return fast
        variant = Variant.of(block, self.gpu.pack)
        return Verified(self.gpu, variant, fast, PlainBlock(self, block), self._plain_difference)

    def _plain_difference(self, variant: Variant) -> float:
        """In float32, as 16-bit ops round between stages, which would move a pool's winners."""
        ops = CudaBackend(self.device, "fp32")
        ops.convolutions = Convolutions(Plain(ops.gpu))
        return verification.difference(ops.gpu, variant, partial(PlainBlock, ops))

    def conv(self, x: Array, w: Array, b: Array | None, geometry: Geometry | None) -> Array:
        return self.convolutions.forward(x, Affine(w, b, None, None, geometry))[0]

    def conv_backward(
        self,
        dy: Array,
        x: Array,
        w: Array,
        geometry: Geometry | None,
        dw: Array | None,
        db: Array | None,
        need_dx: bool,
    ) -> Array | None:
        return self.convolutions.backward(dy, x, Affine(w, None, dw, db, geometry), need_dx)

    def conv_transpose(self, x: Array, w: Array, b: Array | None, geometry: Geometry) -> Array:
        y = self.convolutions.transposed(x, Affine(w, None, None, None, geometry))
        return y if b is None else pool.add_bias(self.gpu, y, b)

    def dense(self, x: Array, w: Array, b: Array | None) -> Array:
        return self.conv(x, w, b, None)

    def dense_backward(
        self, dy: Array, x: Array, w: Array, dw: Array | None, db: Array | None, need_dx: bool
    ) -> Array | None:
        return self.conv_backward(dy, x, w, None, dw, db, need_dx)

    scratch_bytes = _with_gpu(Gpu.run_dry)
    zeros = _with_gpu(Gpu.zeros)
    upload = _with_gpu(Gpu.upload)
    download = _with_gpu(Gpu.download)
    join_batches = _with_gpu(Gpu.join_batches)
    write = _with_gpu(Gpu.write)
    clock = _with_gpu(Gpu.clock)
    advance = _with_gpu(Gpu.advance)

    placeholder = _with_gpu(own_layers.placeholder)
    to_xp = _with_gpu(own_layers.to_xp)
    from_xp = _with_gpu(own_layers.from_xp)
    changed = _with_gpu(Gpu.refresh_mirror)
    running_layer = _with_gpu(own_layers.running_layer)

    stream = _with_gpu(batch.stream)
    fetch = _with_gpu(batch.fetch)
    gather_inputs = _with_gpu(batch.gather_inputs)
    gather_targets = _with_gpu(batch.gather_targets)
    gather_masks = _with_gpu(batch.gather_masks)
    mix = _with_gpu(batch.mix)

    max_pool = _with_gpu(pool.max_pool)
    max_pool_backward = _with_gpu(pool.max_pool_backward)
    avg_pool = _with_gpu(pool.avg_pool)
    avg_pool_backward = _with_gpu(pool.avg_pool_backward)

    upsample = _with_gpu(pool.upsample)
    upsample_backward = _with_gpu(pool.upsample_backward)

    moments = _with_gpu(norm.moments)
    blend = _with_gpu(norm.blend)
    normalize = _with_gpu(norm.normalize)
    normalize_backward = _with_gpu(norm.normalize_backward)

    group_norm = _with_gpu(norm.group_norm)
    group_norm_backward = _with_gpu(norm.group_norm_backward)

    scale_channels = _with_gpu(elementwise.scale_channels)
    scale_channels_backward = _with_gpu(elementwise.scale_channels_backward)
    gate = _with_gpu(elementwise.gate)
    gate_backward = _with_gpu(elementwise.gate_backward)

    split = _with_gpu(elementwise.split)
    concat = _with_gpu(elementwise.concat)

    activate = _with_gpu(elementwise.activate)
    activate_backward = _with_gpu(elementwise.activate_backward)
    softmax = _with_gpu(elementwise.softmax)
    softmax_backward = _with_gpu(elementwise.softmax_backward)
    probabilities = _with_gpu(elementwise.probabilities)
    scale = _with_gpu(elementwise.scale)
    add = _with_gpu(elementwise.add)
    product = _with_gpu(elementwise.product)
    product_backward = _with_gpu(elementwise.product_backward)
    dropout = _with_gpu(elementwise.dropout)

    new_loss_scale = _with_gpu(loss.new_loss_scale)
    adjust_loss_scale = _with_gpu(loss.adjust_loss_scale)
    unscale = _with_gpu(loss.unscale)
    all_finite = _with_gpu(loss.all_finite)

    clip = _with_gpu(update.clip)
    sgd = _with_gpu(update.sgd)
    adam = _with_gpu(update.adam)
    rmsprop = _with_gpu(update.rmsprop)
    muon = _with_gpu(update.muon)

    target_values = _with_gpu(loss.target_values)
    own_targets = _with_gpu(loss.own_targets)
    dice_loss = _with_gpu(loss.dice_loss)
    own_loss = _with_gpu(loss.own_loss)
    pixel_loss = _with_gpu(loss.pixel_loss)
    loss = _with_gpu(loss.loss)
