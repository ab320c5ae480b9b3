"""The CUDA backend, gathered from its families of ops."""

from cnnlab.backends.base import Replay
from cnnlab.backends.cuda.batch import BatchOps
from cnnlab.backends.cuda.elementwise import ElementwiseOps
from cnnlab.backends.cuda.fuse import FuseOps
from cnnlab.backends.cuda.loss import LossOps
from cnnlab.backends.cuda.norm import NormOps
from cnnlab.backends.cuda.own_layers import OwnLayerOps
from cnnlab.backends.cuda.pool import PoolOps
from cnnlab.backends.cuda.replay import Replayer
from cnnlab.backends.cuda.update import UpdateOps


class CudaBackend(
    BatchOps, FuseOps, PoolOps, NormOps, ElementwiseOps, LossOps, UpdateOps, OwnLayerOps
):
    """`CudaBackend(device, precision)` runs every op as a kernel on that Device."""

    name = "cuda"

    def replayer(self) -> Replay:
        return Replayer(self.launch)
