"""Address spaces. An access must be aligned to its size, and lie within one region."""

import ctypes

import numpy as np

from tests.simulation.emulator import KernelFault

GAP = 64  # unused bytes before each variable, so that running past its neighbour is noticed
JUNK = 0xFF  # what was never written. As a float of any size, it is NaN.

# Python's own way to see memory at an address. ctypes would make a new class for every length.
_signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)
_view_of = _signature(("PyMemoryView_FromMemory", ctypes.pythonapi))
_WRITABLE = 0x200


class Space:
    """`regions` are pairs (address, size). A thread's address a is the host's origins[thread] + a.

    Global memory is the host's own, so its origins are 0.
    """

    def __init__(self, name, regions, origins, owner=None):
        self.name = name
        self.starts, sizes = np.array(sorted([(0, 0), *regions]), np.int64).T
        self.ends = self.starts + sizes
        self.origins = origins
        self.owner = owner  # of the bytes

    def locate(self, threads, addresses, size):
        """Where on the host those threads' accesses of `size` bytes go."""
        self._refuse(addresses & (size - 1) != 0, addresses, f"a misaligned access of {size} bytes")
        region = self._region_of(addresses.min(initial=self.starts[-1]))
        if addresses.max(initial=0) >= self.ends[region]:  # seldom do they need several
            region = self._region_of(addresses)
        is_outside = (addresses < 0) | (addresses > self.ends[region] - size)
        self._refuse(is_outside, addresses, f"an access of {size} bytes out of bounds")
        return self.origins.take(threads) + addresses

    def _region_of(self, addresses):
        return np.searchsorted(self.starts, addresses, "right") - 1

    def _refuse(self, is_wrong, addresses, what):
        if is_wrong.any():
            raise KernelFault(f"{what}, at {addresses[is_wrong][0]:#x} in {self.name} memory")


def lay_out(name, variables, users):
    """(a Space with the variables, their addresses). Thread t works on copy users[t] of them."""
    addresses, end = {}, 0
    for label, variable in variables.items():
        addresses[label] = _round_up(end + GAP, variable.alignment)
        end = addresses[label] + len(variable.content)
    copies = np.full((users.max() + 1, _round_up(end, 16)), JUNK, np.uint8)
    regions = [(addresses[label], len(one.content)) for label, one in variables.items()]
    for (start, size), variable in zip(regions, variables.values(), strict=True):
        if variable.space == "param":
            copies[:, start : start + size] = variable.content
    return Space(name, regions, copies.ctypes.data + users * copies.shape[1], copies), addresses


def _round_up(number, multiple):
    return -(-number // multiple) * multiple


def gather(places, size):
    """The bytes (len(places), size) at addresses that `locate` gave."""
    cells, indices = _cells(places, size)
    return cells.take(indices).view(np.uint8).reshape(-1, size)


def scatter(places, rows):
    """Writes row i of a contiguous array to places[i]."""
    cells, indices = _cells(places, rows.shape[1] * rows.itemsize)
    cells[indices] = rows.view(cells.dtype)[:, 0]


def _cells(places, size):
    """The host's memory from the first place to the last, in cells of `size` bytes."""
    if not len(places):
        return np.empty(0, f"V{size}"), places
    first = int(places.min())
    span = _view_of(first, int(places.max()) + size - first, _WRITABLE)
    return np.frombuffer(span, f"V{size}"), (places - first) // size
