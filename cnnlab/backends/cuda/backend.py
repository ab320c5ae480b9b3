"""The CUDA backend, gathered from its families of ops."""

from cnnlab.backends.cuda.batch import BatchOps
from cnnlab.backends.cuda.conv import ConvOps
from cnnlab.backends.cuda.elementwise import ElementwiseOps
from cnnlab.backends.cuda.loss import LossOps
from cnnlab.backends.cuda.norm import NormOps
from cnnlab.backends.cuda.pool import PoolOps
from cnnlab.backends.cuda.update import UpdateOps


class CudaBackend(BatchOps, ConvOps, PoolOps, NormOps, ElementwiseOps, LossOps, UpdateOps):
    """`CudaBackend(device)` runs every op as a kernel on that Device."""

    name = "cuda"
    precision = "fp32"
