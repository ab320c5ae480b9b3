"""Which blocks of layers the GPU computes as one, and the safety net under their kernels."""

from math import prod
from typing import Any

from cnnlab.backends.base import Array
from cnnlab.backends.block import Block, Fused
from cnnlab.backends.cuda.conv.convolutions import ConvOps
from cnnlab.backends.cuda.fused import block_trial
from cnnlab.backends.cuda.fused.affine import FusedPool, FusedReLU
from cnnlab.backends.cuda.fused.block_trial import Variant
from cnnlab.backends.cuda.fused.norm import FusedNorm
from cnnlab.backends.cuda.fused.pool_norm import FusedPoolNorm
from cnnlab.backends.cuda.fused.residual import FusedNormAdd
from cnnlab.backends.cuda.runtime import safety_net
from cnnlab.backends.geometry import Geometry
from cnnlab.backends.plain_block import PlainBlock
from cnnlab.support.errors import RunError

_MOST_CELLS = 255  # of a window: winners.cuh numbers them in a byte, and needs one number more


class FuseOps(ConvOps):
    def fuse(self, block: Block) -> Fused | None:
        if not _can_fuse(block):
            return None
        if block.affine and not block.norm and not block.pool:
            return FusedReLU(self, block.affine)  # a convolution's own trial covers its epilogue
        return Guarded(self, block)


def _can_fuse(block: Block) -> bool:
    if block.pool and not _is_simple(block.pool):
        return False
    if block.norm:
        return block.function == "relu" or not block.residual
    return block.affine is not None and block.function in ("relu", None)


def _is_simple(pool: Geometry) -> bool:
    """Whether its windows are small, lie apart, and lie wholly inside the map."""
    axes = zip(pool.input, pool.kernel, pool.stride, pool.padding, pool.output, strict=True)
    return prod(pool.kernel) <= _MOST_CELLS and all(
        kernel <= stride and padding == 0 and (output - 1) * stride + kernel <= size
        for size, kernel, stride, padding, output in axes
    )


def fused_kernels(gpu: ConvOps, block: Block) -> Fused:
    """The fast way to compute a block that has a norm or a pool, with no safety net."""
    if block.norm and block.residual:
        return FusedNormAdd(gpu, block, block.norm)
    if block.norm and block.pool and block.pool_first:
        return FusedPoolNorm(gpu, block, block.norm, block.pool)
    if block.norm:
        return FusedNorm(gpu, block, block.norm)
    if block.affine and block.pool:
        return FusedPool(gpu, block.affine, block.function == "relu", block.pool)
    raise ValueError(f"no fused kernels compute {block}")


class Guarded(Fused):
    """The fused kernels if they pass their trial on this card, and otherwise the plain ops."""

    def __init__(self, gpu: ConvOps, block: Block) -> None:
        self.gpu, self.fast, self.plain = gpu, fused_kernels(gpu, block), PlainBlock(gpu, block)
        # Activations are whole allocations, and so aligned. Only the channels decide the width.
        self.variant = Variant.of(block, wide=block.channels % gpu.pack == 0)
        self.name = f"fused kernel ({gpu.precision} {self.variant.name})"

    def forward(self, x: Array, training: bool, learning: bool) -> tuple[Array, Any]:
        return self._chosen().forward(x, training, learning)

    def backward(self, dy: Array, saved: Any, need_dx: bool) -> Array | None:
        return self._chosen().backward(dy, saved, need_dx)

    def _chosen(self) -> Fused:
        gpu = self.gpu
        if not gpu.device.safety_net:
            return self.fast
        if gpu.launch.rehearsing:  # the trial comes in the real run, and needs this file
            gpu.launch.want("conv_plain", gpu.real.constants)
            return self.fast
        return self.fast if safety_net.passes(gpu.device, self.name, self._trial) else self.plain

    def _trial(self) -> float:
        found = block_trial.difference(self.gpu, self.variant, fused_kernels)
        if not found <= safety_net.TOLERANCE:
            self._require_plain_ops()
        return found

    def _require_plain_ops(self) -> None:
        """They share some code with the fused kernels, so they may be wrong as well.

        In 16 bits they round between their stages, which would move a pool's winners.
        """
        in_float32 = type(self.gpu)(self.gpu.device, "fp32")
        if not block_trial.difference(in_float32, self.variant, PlainBlock) <= safety_net.TOLERANCE:
            raise RunError(
                f"the {self.name} gives WRONG ANSWERS on the {self.gpu.device.name}, and so do the "
                "plain ops. Use backend numpy, and please report this, with the output of "
                "`cnnlab doctor`."
            )
