"""Which types a card can keep its activations in."""

import re

from cnnlab.backends.cuda.runtime.device import Device
from cnnlab.backends.cuda.runtime.real import BF16, FP16, FP32, Real
from cnnlab.support.errors import OptionError

_SINCE = {BF16: (8, 0), FP16: (7, 5)}  # the first cards with tensor cores that cnnlab can use

# The TU116 and TU117 chips are sm_75 and accept tensor-core instructions, but have no tensor cores
# to run them on. CUDA has no property that says so, which leaves the cards' names.
_NO_TENSOR_CORES = re.compile(
    r"\b(GTX 16\d\d|MX ?[45]50|CMP 30HX|T(400|500|550|600|1000|1200|2000))(?!\d)"
)


def reals_of(device: Device) -> list[Real]:
    """The best for training comes first: bf16 is as fast as fp16, and needs no loss scaling."""
    return [real for real, since in _SINCE.items() if device.capability >= since] + [FP32]


def _lacks_tensor_cores(device: Device) -> bool:
    return device.capability == (7, 5) and bool(_NO_TENSOR_CORES.search(device.name))


def choose_real(device: Device, precision: str) -> Real:
    if precision == FP32.name or (precision == "mixed" and _lacks_tensor_cores(device)):
        return FP32
    reals = reals_of(device)
    for real in reals:
        if precision in (real.name, "mixed"):
            return real
    major, minor = device.capability
    raise OptionError(
        f"the {device.name} (sm_{major}{minor}) cannot compute in {precision}. Use "
        f"{', '.join(real.name for real in reals)}, or mixed, which takes the fastest of them.",
        "precision",
    )
