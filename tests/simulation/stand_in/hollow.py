"""A hollow card, which STAND_IN_HOLLOW=1 asks for: all of the real card's memory, and no kernels.

An allocation is only a range of addresses, so a network of any size costs the host nothing. CuPy's
pools, the streams and the graphs work as on any stand-in. Nothing is compiled, a launch only checks
that its memory is still there, and whatever is read from the card is 0.
"""

import ctypes
import weakref
from functools import partial

import cupy

from cnnlab.backends.cuda import diagnostics
from cnnlab.backends.cuda.runtime.cupy_device import CupyDevice
from tests.simulation.emulator.graphs import Allocation
from tests.simulation.stand_in import cards, kernels, memory, streams
from tests.simulation.stand_in.calls import api

CONTEXT_BYTES = 400 << 20  # what the driver keeps for itself
FIRST_ADDRESS = 1 << 56  # far above the host's own
ALIGNMENT = 512


class Addresses:
    """Takes the emulator's place in a card, and counts what the card is asked for."""

    clock = 0.0

    def __init__(self):
        self.allocated = 0  # bytes
        self.peak = 0  # the most bytes at any time
        self.uploaded = 0  # bytes
        self.launches = 0  # that the host has made one by one, outside any graph
        self._next = FIRST_ADDRESS

    def allocate(self, size):
        allocation = Allocation(self._next, size)
        self._next += (size // ALIGNMENT + 1) * ALIGNMENT
        self.allocated += size
        self.peak = max(self.peak, self.allocated)
        weakref.finalize(allocation, self._free, size)
        return allocation

    def _free(self, size):
        self.allocated -= size


class Kernel:
    """What CuPy would have compiled."""

    max_dynamic_shared_size_bytes = 0

    def __init__(self, name):
        self.name = name

    def __call__(self, grid, block, arguments, shared_mem):
        stream = streams.stream_of(cupy.cuda.get_current_stream().ptr)
        blocks = kernels.blocks_named_by([value.reshape(1).view("u1") for value in arguments])
        stream.card.emulator.launches += not stream.capture
        stream.add(partial(self._run, blocks))

    def _run(self, blocks, rivals):
        memory.require_alive(blocks, self.name)


def copy_nothing(to, source, size, kind: int, handle):
    stream = streams.stream_of(handle)
    target = memory.End(to, size, True)
    origin = memory.End(source, size, False)
    if not (origin.block and target.block):
        stream.forbid_in_capture("memory that is not pinned was copied")
    if target.card:
        target.card.emulator.uploaded += size
    else:
        ctypes.memset(to, 0, size)


def counts():
    """Those of the first card."""
    return cards.visible()[0].emulator


def install():
    for card in cards.visible():
        card.capacity = (card.profile.memory_gb << 30) - CONTEXT_BYTES
        card.emulator = Addresses()
    api("cudaMemcpyAsync")(copy_nothing)
    CupyDevice.compile = lambda device, source, names: {name: Kernel(name) for name in names}
    # Both would find that the kernels give wrong answers.
    CupyDevice.safety_net = False
    diagnostics._try_a_kernel = lambda device: None
