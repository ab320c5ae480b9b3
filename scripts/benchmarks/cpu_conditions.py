"""The conditions that the CPU's contestants share, and the lines that state them."""

import multiprocessing
import platform
from collections.abc import Callable
from pathlib import Path

import numpy as np

from cnnlab.api.model import core_of
from scripts.benchmarks.turns import Settings
from scripts.benchmarks.workloads import Workload

KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "10000000000"}
"""Otherwise glibc hands large arrays back to the system, and the next step pays a page fault to get
each page again. That would time the allocator, and not the arithmetic."""

AVX2 = {
    "CNNLAB_KERNELS": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "OPENBLAS_CORETYPE": "Haswell",  # for whatever cnnlab leaves to NumPy's matrix product
}
PLAIN_NUMPY = {"CNNLAB_KERNELS": "none"}


def shared_settings(threads: int, as_installed: bool, avx2: bool) -> Settings:
    # Some machines force an old BLAS kernel, which slows NumPy.
    settings = {"OPENBLAS_CORETYPE": None, "OPENBLAS_L2_SIZE": None}
    settings |= on_threads(threads)
    for name, value in KEEP_FREED_MEMORY.items():
        settings[name] = None if as_installed else value
    if avx2:
        settings |= AVX2
    return settings


def on_threads(count: int) -> Settings:
    return {"CNNLAB_THREADS": str(count), "OPENBLAS_NUM_THREADS": str(count)}


def describe(threads: int, as_installed: bool, avx2: bool) -> list[str]:
    held = ", both sides held to AVX2" if avx2 else ""
    return [
        f"processor: {processor_name()}, {threads} threads{held}",
        f"Python {platform.python_version()} with NumPy {np.__version__}",
        f"backend: {in_a_child(backend_note)}",
        f"allocator, for times and peak memory alike: {allocator(as_installed)}",
    ]


def allocator(as_installed: bool) -> str:
    if as_installed:
        return "as installed"
    if platform.libc_ver()[0] != "glibc":
        return "as installed, since only glibc can be told to keep freed memory"
    settings = " ".join(f"{name}={value}" for name, value in KEEP_FREED_MEMORY.items())
    return f"keeps freed memory ({settings})"


def processor_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    for line in lines:
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def in_a_child(question: Callable[[], object]) -> object:
    """Only a fresh process loads its libraries with the settings that the contestants have."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(question)


def backend_note() -> str:
    return core_of(Workload("cnn4", 1).model()).backend_note


def has_bf16() -> bool:
    """Whether oneDNN takes bf16. PyTorch's own fallback is too slow to be worth timing."""
    import torch

    return torch.ops.mkldnn._is_mkldnn_bf16_supported()  # noqa: SLF001
