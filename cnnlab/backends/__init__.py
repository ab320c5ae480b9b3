"""Chooses where the arithmetic runs."""

from typing import Annotated, Literal

from cnnlab.backends.base import Backend
from cnnlab.support.errors import InputError, OptionError
from cnnlab.support.options import rule

BackendName = Literal["auto", "numpy", "cuda"]
Precision = Literal["fp32", "mixed", "bf16", "fp16", "fp64"]
Tune = Annotated[bool | Literal["auto"], rule("true, false or auto")]


def select(name: BackendName, precision: Precision) -> tuple[Backend, str]:
    """The backend, and why it is no faster one, as in "; no GPU because …"."""
    if precision == "fp64" and name == "cuda":
        raise OptionError("fp64 runs on NumPy only. Use fp32, or backend numpy.", "precision")

    why = ""
    if name == "numpy" or precision == "fp64":
        backend, why = _on_the_cpu(precision)
        why += "; fp64 runs on NumPy only" if name == "auto" else ""
    else:
        from cnnlab.backends import cuda

        try:
            backend = cuda.open_gpu(precision)
        except cuda.NoGpu as error:
            if name == "cuda":
                raise InputError(f"the cuda backend cannot run: {error}\n{error.fix}") from error
            backend, why = _on_the_cpu(precision)
            why = f"; no GPU because {error}{why}"
    if precision in ("bf16", "fp16") and backend.name == "numpy":
        raise OptionError(
            f"{precision} needs a GPU, but the backend is numpy{why}. Use fp32, or mixed, which "
            "takes the fastest type that the backend has.",
            "precision",
        )
    return backend, why


def _on_the_cpu(precision: Precision) -> tuple[Backend, str]:
    from cnnlab.backends.cpu import CpuBackend, NoKernels, library
    from cnnlab.backends.numpy import NumpyBackend

    if precision == "fp64":
        return NumpyBackend("fp64"), ""
    try:
        return CpuBackend(library.load()), ""
    except NoKernels as error:
        return NumpyBackend("fp32"), f"; no compiled kernels because {error}. {error.fix}"
