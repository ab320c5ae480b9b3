"""From the command to the end of the first step, with the kernels to compile and compiled."""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from cnnlab.config import load_config
from scripts.benchmarks.workloads import first_step_seconds

IMAGES_A_CLASS = {"train": 5_000, "test": 1_000}  # as in CIFAR-10


def report(configs: Sequence[str]) -> Iterator[str]:
    verdicts = []
    for config in configs:
        with tempfile.TemporaryDirectory() as folder:
            flags = _stand_in_for_cifar(config, Path(folder, "data.npz"))
            # NVRTC has a cache of its own, beneath CuPy's.
            caches = {"CUPY_CACHE_DIR": f"{folder}/cupy", "CUDA_CACHE_PATH": f"{folder}/nvidia"}
            cold, warm = (first_step_seconds(config, "cuda", *flags, **caches) for _ in range(2))
        verdicts.append(f"{config} {cold:.1f} s cold, {warm:.1f} s warm")
        yield verdicts[-1]
    yield f"to the first step: {'; '.join(verdicts)}"


def _stand_in_for_cifar(config: str, file: Path) -> list[str]:
    """Writes as many random images, so that it need not be there. Returns the flags for them."""
    network, generator = load_config(config)[0].network, np.random.default_rng(0)
    classes, arrays = network.output_shape[0], {}
    for split, count in IMAGES_A_CLASS.items():
        shape = (classes * count, *network.input_shape)
        arrays[f"x_{split}"] = generator.integers(256, size=shape, dtype=np.uint8)
        arrays[f"y_{split}"] = np.arange(classes * count) % classes
    np.savez(file, **arrays)
    return ["--set=data.name=npz", f"--set=data.path={file}", "--set=data.classes=null"]
