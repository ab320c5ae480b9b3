"""The CUDA backend, gathered from its families of ops."""

from cnnlab.backends.base import Replay
from cnnlab.backends.cuda.fused.choose import FuseOps
from cnnlab.backends.cuda.ops.batch import BatchOps
from cnnlab.backends.cuda.ops.elementwise import ElementwiseOps
from cnnlab.backends.cuda.ops.loss import LossOps
from cnnlab.backends.cuda.ops.norm import NormOps
from cnnlab.backends.cuda.ops.own_layers import OwnLayerOps
from cnnlab.backends.cuda.ops.pool import PoolOps
from cnnlab.backends.cuda.ops.update import UpdateOps
from cnnlab.backends.cuda.runtime.replay import Replayer


class CudaBackend(
    BatchOps, FuseOps, PoolOps, NormOps, ElementwiseOps, LossOps, UpdateOps, OwnLayerOps
):
    """`CudaBackend(device, precision)` runs every op as a kernel on that Device."""

    name = "cuda"

    def replayer(self) -> Replay:
        return Replayer(self.launch)
