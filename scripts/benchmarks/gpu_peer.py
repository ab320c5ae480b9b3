"""PyTorch on the GPU, at its fastest settings: autocast, channels_last, cuDNN autotuned, fused."""

from collections.abc import Callable
from functools import cache

import torch

from cnnlab.backends.cuda.conv.problem import Direction
from cnnlab.backends.geometry import Window
from cnnlab.optim import SGD
from scripts.benchmarks import workloads
from scripts.benchmarks.autocast import DTYPES
from scripts.benchmarks.gpu_timing import REPEATS, WARM_UP, Timed, repeated
from scripts.benchmarks.workloads import Workload

DEVICE = "cuda"


def start(precision: str) -> str:
    """Turns the autotuner on, and returns the versions."""
    if not torch.cuda.is_available():
        raise SystemExit(f"PyTorch {torch.__version__} cannot use the GPU. Install its CUDA build.")
    torch.backends.cudnn.benchmark = True
    return f"PyTorch {torch.__version__} in {precision}, cuDNN {torch.backends.cudnn.version()}"


def free_bytes() -> int:
    """The driver's figure, which knows of every library in the process."""
    torch.cuda.synchronize()
    return torch.cuda.mem_get_info()[0]


def release() -> None:
    torch.cuda.empty_cache()


def step(workload: Workload, precision: str, graph: bool = False, compiled: bool = False) -> Timed:
    options = {"fused": True}
    if graph and not isinstance(workload.optimizer(), SGD):
        options["capturable"] = True  # SGD counts no steps, so it has no such option
    options |= {"precision": precision, "device": DEVICE, "compiled": compiled}
    train = workloads.pytorch(workload, channels_last=True, **options)
    return Timed(_Graph(train) if graph else train, torch.cuda.synchronize)


def convolution(direction: Direction, g: Window, precision: str) -> Timed:
    return Timed(
        _Graph(repeated(product(direction, g, precision))), torch.cuda.synchronize, REPEATS
    )


def product(direction: Direction, g: Window, precision: str) -> Callable[[], torch.Tensor]:
    """One direction of a convolution, on random values."""
    x, w, dy = (
        torch.randn(shape, dtype=DTYPES[precision], device=DEVICE).permute(0, 3, 1, 2)
        for shape in (g.x_shape, g.w_shape, g.y_shape)
    )
    stride, padding = [g.stride_h, g.stride_w], [g.top, g.left]
    if direction == "forward":
        return lambda: torch.nn.functional.conv2d(x, w, None, stride, padding)
    # What autograd calls. torch.nn.grad's stand-ins for x and w are not channels_last.
    wanted = [direction == "dx", direction == "dw", False]
    return lambda: torch.ops.aten.convolution_backward(
        dy, x, w, None, stride, padding, [1, 1], False, [0, 0], 1, wanted
    )[wanted.index(True)]


class _Graph:
    def __init__(self, work: Callable[[], object]) -> None:
        self.work = work  # a graph does not keep its weights and inputs alive
        stream = _side_stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):  # autotunes, compiles and makes the optimizer's state
            for _ in range(WARM_UP):
                work()
        torch.cuda.synchronize()
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph, stream=stream):
            work()

    def __call__(self) -> None:
        self.graph.replay()


@cache
def _side_stream() -> torch.cuda.Stream:
    """Only one, as cuBLAS keeps a workspace for each."""
    return torch.cuda.Stream()
