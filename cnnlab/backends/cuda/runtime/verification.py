"""The safety net: no tuned or fused kernel is used on a card before it has passed a trial there.

Such a kernel leans on fine points of the card and the compiler, which only that card can show. So
each variant first solves a small problem, and must match the plain ops. That waits for the GPU, and
so happens in the step that runs before a graph is recorded.

conv/verification.py has the problem for a convolution, and fused/verification.py for a block.
"""

import warnings
from collections.abc import Callable, Iterable
from weakref import WeakKeyDictionary

import numpy as np

from cnnlab.backends.cuda.runtime.device import Device
from cnnlab.backends.cuda.runtime.gpu import Gpu

TOLERANCE = 1e-4
"""The largest relative difference that passes. In a trial, right kernels differ by about 1e-7."""

_verdicts: WeakKeyDictionary[Device, dict[str, bool]] = WeakKeyDictionary()


class KernelMismatch(UserWarning):
    """A tuned or fused kernel gives wrong answers on this device."""


def passes(gpu: Gpu, variant: str, difference: Callable[[], float], kernels: Iterable[str]) -> bool:
    """Whether the variant of that name may be used. Its trial, `difference`, runs only once.

    `kernels` are the others that the trial needs, to be compiled beside the step's own.
    """
    device = gpu.device
    if not device.safety_net:
        return True
    if gpu.launch.dry_run:  # the trial comes in the real run
        for kernel in kernels:
            gpu.launch.want(kernel)
        return True
    verdicts = _verdicts.setdefault(device, {})
    if variant not in verdicts:
        found = difference()
        verdicts[variant] = found <= TOLERANCE  # NaN does not pass
        if not verdicts[variant]:
            warnings.warn(
                f"the {variant} gives WRONG ANSWERS on the {device.name}: it differs from the "
                f"plain ops by {found:.2g}. They take over its work, which is much slower. "
                "Please report this, with the output of `cnnlab doctor`.",
                KernelMismatch,
                stacklevel=3,
            )
    return verdicts[variant]


def largest_difference(runs: Iterable[list[np.ndarray]], expected: list[np.ndarray]) -> float:
    """Relative to each expected array's largest value. If a run has a NaN, so does this."""
    pairs = (pair for found in runs for pair in zip(found, expected, strict=True))
    return float(np.max([np.abs(a - b).max() / np.abs(b).max() for a, b in pairs]))
