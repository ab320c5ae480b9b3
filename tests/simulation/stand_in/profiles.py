"""The cards that the stand-in can be, with the sizes that NVIDIA gives for them."""

from typing import NamedTuple


class Profile(NamedTuple):
    name: str
    architecture: int  # 75 for sm_75
    multiprocessors: int
    shared_kb: int  # the most that a block can ask for
    memory_gb: int


PROFILES = {
    "t4": Profile("Stand-in for a T4", 75, 40, 64, 15),
    "rtx4090": Profile("Stand-in for a GeForce RTX 4090", 89, 128, 99, 24),
    "h100": Profile("Stand-in for an H100", 90, 132, 227, 80),
    # It has no tensor cores, and CUDA 13 cannot compile for it.
    "p100": Profile("Stand-in for a P100", 60, 56, 48, 16),
}
