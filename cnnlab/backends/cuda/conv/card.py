"""What the choice of a plan needs to know about a card."""

from typing import NamedTuple

from cnnlab.backends.cuda.runtime.device import Device

CYCLES_A_SECOND = 1.7e9  # about, on all recent cards


class Card(NamedTuple):
    capability: tuple[int, int]
    multiprocessors: int
    shared_limit: int
    is_geforce: bool = False

    @classmethod
    def of(cls, device: Device) -> "Card":
        is_geforce = "GeForce" in device.name
        return cls(device.capability, device.multiprocessors, device.shared_limit, is_geforce)

    @property
    def is_large(self) -> bool:
        """An A100, an H100 or a successor: they have more shared memory, and faster memory."""
        return self.shared_limit >= 144 * 1024

    @property
    def products_a_cycle(self) -> int:
        """The multiply-adds of a multiprocessor's tensor cores, with sums in float32."""
        if not self.is_large:
            return 256 if self.is_geforce else 512  # a GeForce's run at half the rate
        # From the H100 on, the full 2,048 take instructions that our kernels do not use.
        return 1024 if self.capability < (9, 0) else 1300

    def blocks_that_fit(self, shared: int) -> int:
        """On a multiprocessor, if each takes that many bytes of shared memory."""
        reserved = 1024 if self.capability >= (8, 0) else 0  # by CUDA, for each block
        return (self.shared_limit + reserved) // (shared + reserved)
