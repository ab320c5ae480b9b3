"""The CUDA backend beside PyTorch, both in the precision that `mixed` takes on this card.

python -m scripts.benchmarks.gpu PART [--rounds N]

steps              a training step beside PyTorch's, eager and as a CUDA graph
zoo                the same for ResNet-50 and MobileNetV2
compiled           steps, beside torch.compile in a CUDA graph
accuracy           all of cifar10_fast, beside the same run in PyTorch eager
accuracy-compiled  the same beside torch.compile
convolutions       each one's TFLOP/s beside cuDNN's, and the best plan beside the chosen one
tuning             the seconds to tune vgg16, and its step with the tuned plans and the rule's
kernels            the time of each launch in a step
start              from the command to the end of the first step, with cold and warm caches

PyTorch has the same network and weights, at the settings of gpu_peer.py. In a step its batch is
ready on the GPU as floats, while ours also gathers and scales uint8 pixels.

After a warm-up, the contestants take turns in one process. A figure is the median, ± half the
distance between the quartiles. A convolution or a launch is repeated in a graph, so arrays that fit
stay in the L2 cache, which flatters both sides.
"""

import argparse
from collections.abc import Iterator

from cnnlab import backends
from cnnlab.backends.base import Backend
from cnnlab.support.errors import Error, InputError
from scripts.benchmarks import gpu_kernels, gpu_start, gpu_tuning
from scripts.benchmarks.stages import STAND_IN
from scripts.benchmarks.workloads import Workload

PARTS = (
    "steps",
    "zoo",
    "compiled",
    "accuracy",
    "accuracy-compiled",
    "convolutions",
    "tuning",
    "kernels",
    "start",
)
ALONE = ("tuning", "kernels", "start")  # without PyTorch
WORKLOADS = [Workload("cnn4", 128), Workload("vgg16", 128)]
LARGE = [Workload("vgg16", 1024)]
ZOO = [Workload("resnet50", 64), Workload("mobilenetv2_100", 64)]
RECIPE = "cifar10_fast"


def require_hardware(gpu: Backend) -> None:
    if STAND_IN in gpu.describe():
        raise InputError(f"the {gpu.describe()} is not hardware, so its times would mean nothing.")


def report(part: str, rounds: int) -> Iterator[str]:
    """The last line sums it up."""
    if part not in ALONE:
        # Before CuPy, so that PyTorch loads the CUDA libraries that it was built with.
        from scripts.benchmarks import gpu_accuracy, gpu_convolutions, gpu_steps
    gpu, _ = backends.select("cuda", "mixed")
    note = gpu.note()
    require_hardware(gpu)
    yield note
    match part:
        case "steps":
            yield from gpu_steps.report(gpu, WORKLOADS + LARGE, ["eager", "graphed"], rounds)
        case "zoo":
            yield from gpu_steps.report(gpu, ZOO, ["eager", "graphed"], rounds)
        case "compiled":
            yield from gpu_steps.report(gpu, WORKLOADS + LARGE, ["compiled"], rounds)
        case "accuracy" | "accuracy-compiled":
            yield from gpu_accuracy.report(RECIPE, gpu.precision, part != "accuracy")
        case "tuning":
            yield from gpu_tuning.report(WORKLOADS[-1], rounds)
        case "convolutions":
            yield from gpu_convolutions.report(gpu, WORKLOADS, rounds)
        case "kernels":
            yield from gpu_kernels.report(WORKLOADS, rounds)
        case "start":
            yield from gpu_start.report([workload.network for workload in WORKLOADS])


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args(argv)
    try:
        for text in report(arguments.part, max(arguments.rounds, 2)):
            print(text, flush=True)
    except Error as error:
        raise SystemExit(f"error: {error}") from error


if __name__ == "__main__":
    main()
