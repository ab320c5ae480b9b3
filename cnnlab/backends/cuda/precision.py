"""Which types a card can keep its activations in."""

from cnnlab.backends.cuda.device import Device
from cnnlab.backends.cuda.real import BF16, FP16, FP32, Real
from cnnlab.errors import OptionError

_SINCE = {BF16: (8, 0), FP16: (7, 5)}  # the first cards with tensor cores that cnnlab can use


def reals_of(device: Device) -> list[Real]:
    """The best for training comes first: bf16 is as fast as fp16, and needs no loss scaling."""
    return [real for real, since in _SINCE.items() if device.capability >= since] + [FP32]


def choose_real(device: Device, precision: str) -> Real:
    if precision == FP32.name:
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
