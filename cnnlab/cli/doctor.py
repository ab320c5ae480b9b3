"""cnnlab doctor"""

import platform
from argparse import Namespace

import numpy as np

from cnnlab import __version__
from cnnlab.backends import cuda
from cnnlab.backends.cpu import CpuBackend, NoKernels, library
from cnnlab.checks import selftest
from cnnlab.data.download import data_folder
from cnnlab.support.errors import RunError


def run(arguments: Namespace) -> None:
    _show("cnnlab", __version__)
    _show("Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    _show("NumPy", np.__version__)
    _show("data folder", str(data_folder()))
    checks = [selftest.numpy_checks()]
    try:
        _show("CPU", CpuBackend(library.load()).describe())
        checks.append(selftest.kernel_checks())
    except NoKernels as error:
        _show("CPU", f"plain NumPy, because {error}. {error.fix}")
    try:
        gpu = cuda.open_gpu()
        _show("GPU", "{} (sm_{}{})".format(gpu.describe(), *gpu.device.capability))
        _show("CUDA", gpu.device.versions())
        checks.append(selftest.cuda_checks())
    except cuda.NoGpu as error:
        _show("GPU", f"none, because {error}. {error.fix}")

    failed = []
    for check in (check for some in checks for check in some):
        verdict = "ok" if check.passed else "FAILED"
        _show("self-test", f"{verdict}: {check.name} (difference {check.difference:.0e})")
        failed += [] if check.passed else [check.name]
    if failed:
        raise RunError(f"the self-test failed: {'; '.join(failed)}. Do not trust those results.")


def _show(label: str, text: str) -> None:
    print(f"{label:<13}{text}", flush=True)
