"""Recorded launches, and the memory that they keep."""

import ctypes
import weakref
from dataclasses import dataclass


@dataclass(frozen=True, eq=False)
class Allocation:
    ptr: int
    size: int
    owner: object = None  # what keeps the memory, if this object does not


class Pool:
    """As in CuPy, a freed block stays in the pool, and the smallest that fits is used again."""

    def __init__(self, allocate):
        self.allocate, self.free = allocate, []

    def take(self, size):
        fitting = [block for block in self.free if block.size >= size]
        if fitting:
            self.free.remove(block := min(fitting, key=lambda block: block.size))
        else:
            block = self.allocate(size)
        loan = Allocation(block.ptr, size, block)
        weakref.finalize(loan, self.free.append, block)
        return loan


class Graph:
    """Like a real graph, it does not keep alive what its launches point to."""

    def __init__(self, device, pool):
        self.device, self.pool = device, pool
        self.launches = []  # (the arguments of `launch`, weak references to the memory they name)

    def launch(self):
        for block in self.pool.free:  # another graph may have left anything there
            ctypes.memset(block.ptr, 0xFF, block.size)
        self.device.replay(self.launches)
