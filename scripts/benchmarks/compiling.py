"""Counts the CPU seconds that NVRTC takes at a cold start. It needs CuPy, but no GPU.

python -m scripts.benchmarks.compiling

A start is all that is compiled for the first training step and the first prediction, with the
safety net's trials. The time is the process's own, and leaves out waiting for a core.
"""

import argparse
import math
import time
from collections.abc import Sequence
from functools import partial
from unittest.mock import patch

from cnnlab import Model
from cnnlab.backends import cuda
from cnnlab.backends.cuda.runtime import source, verification
from scripts.benchmarks import workloads
from scripts.benchmarks.launches import Recorder
from scripts.benchmarks.workloads import Workload

CUPY_ADDS = ("-ftz=true", "--device-as-default-execution-space")
CARDS = {"T4": ((7, 5), 40, 64 * 1024), "H100": ((9, 0), 132, 227 * 1024)}
STARTS = {"cnn4": [], "resnet50": ["stem", "block1_*", "block2_*"]}
"""Each network with its frozen layers. ResNet-50's are those of configs/finetune.yaml."""


class Collector(Recorder):
    """It keeps what it is asked to compile."""

    safety_net = True

    def __init__(self, card: str) -> None:
        super().__init__()
        self.capability, self.multiprocessors, self.shared_limit = CARDS[card]
        self.programs: list[tuple[str, Sequence[str]]] = []

    def compile(self, source: str, names: Sequence[str]) -> dict[str, str]:
        self.programs.append((source, names))
        return super().compile(source, names)


def start(device: Collector, network: str, frozen: Sequence[str] = ()) -> None:
    """Nothing is computed, so every trial is let through."""
    with (
        patch.object(cuda, "open_gpu", partial(cuda.CudaBackend, device)),
        patch.object(verification, "TOLERANCE", math.inf),
    ):
        overrides = {"backend": "cuda", "precision": "mixed", "model.freeze": list(frozen)}
        model = Model.from_config(network, overrides)
        workloads.ours(Workload(network, 128), model)()
        workloads.ours(Workload(network, 128, training=False), model)()


def seconds_to_compile(text: str, capability: tuple[int, int]) -> float:
    from cupy.cuda import nvrtc

    options = [*source.OPTIONS, *CUPY_ADDS, "-arch=sm_{}{}".format(*capability)]
    if nvrtc.getVersion() >= (13, 0):
        options.append("--no-cache")
    began = time.process_time()
    program = nvrtc.createProgram(text, "kernel.cu", (), ())
    nvrtc.compileProgram(program, options)
    nvrtc.destroyProgram(program)
    return time.process_time() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cards", nargs="*", default=list(CARDS), help=" or ".join(CARDS))
    parser.add_argument("--each", action="store_true", help="also print each compilation")
    options = parser.parse_args()
    print("| Start | Card | Kernels | CPU seconds |\n|---|---|---|---|")
    for card in options.cards:
        for network, frozen in STARTS.items():
            device = Collector(card)
            start(device, network, frozen)
            total = 0.0
            for text, names in device.programs:
                seconds = seconds_to_compile(text, device.capability)
                total += seconds
                if options.each:
                    defines = [line[8:] for line in text.partition("#line")[0].splitlines()]
                    print(f"{seconds:5.2f}  {' '.join(names)}  ({', '.join(defines)})")
            kernels = sum(len(names) for _, names in device.programs)
            print(f"| `{network}` | {card} | {kernels} | {total:.1f} |")


if __name__ == "__main__":
    main()
