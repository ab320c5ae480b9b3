"""The CUDA backend, gathered from its families of ops."""

from cnnlab.backends.cuda.batch import BatchOps
from cnnlab.backends.cuda.elementwise import ElementwiseOps
from cnnlab.backends.cuda.fuse import FuseOps
from cnnlab.backends.cuda.loss import LossOps
from cnnlab.backends.cuda.norm import NormOps
from cnnlab.backends.cuda.pool import PoolOps
from cnnlab.backends.cuda.update import UpdateOps


class CudaBackend(BatchOps, FuseOps, PoolOps, NormOps, ElementwiseOps, LossOps, UpdateOps):
    """`CudaBackend(device, precision)` runs every op as a kernel on that Device."""

    name = "cuda"
