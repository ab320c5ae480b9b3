"""Allocations on a card and pinned ones on the host, and copies between them."""

import ctypes
import struct
from bisect import bisect_right, insort
from functools import partial

from tests.simulation.emulator import KernelFault
from tests.simulation.stand_in import cards, streams
from tests.simulation.stand_in.calls import Code, Refusal, api, put_word

_KINDS = {(False, True): 1, (True, False): 2, (True, True): 3}  # by (from a card, to a card)
_ANY_KIND = 4


class Block:
    """`card` is None for pinned memory. `owner` holds the bytes, until the block is freed."""

    def __init__(self, address, size, card, owner):
        self.address, self.size, self.card, self.owner = address, size, card, owner


_addresses, _blocks = [], {}


def block_at(address):
    if index := bisect_right(_addresses, address):
        block = _blocks[_addresses[index - 1]]
        if address < block.address + block.size:
            return block
    return None


def require_alive(blocks, user):
    if any(block.owner is None for block in blocks):
        raise KernelFault(f"{user}: its memory was freed after the capture")


def _register(result, block):
    insort(_addresses, block.address)
    _blocks[block.address] = block
    put_word(result, block.address)


@api("cudaMalloc")
def allocate(result, size):
    card = cards.current()
    if size > card.capacity - card.emulator.allocated:
        raise Refusal(Code.OUT_OF_MEMORY)
    allocation = card.emulator.allocate(size)
    _register(result, Block(allocation.ptr, size, card, allocation))


@api("cudaHostAlloc", "cudaMallocHost")
def allocate_pinned(result, size):
    cards.current()
    owner = ctypes.create_string_buffer(b"\xff" * size)
    _register(result, Block(ctypes.addressof(owner), size, None, owner))


@api("cudaFree", "cudaFreeHost")
def free(address):
    """It waits for the card. So it spoils a capture here, which CUDA may or may not forgive."""
    card = cards.current()
    if not address:
        return
    if address not in _blocks:
        raise Refusal(Code.INVALID_VALUE, f"{address:#x} was not allocated, or is free already")
    streams.finish_all(_blocks[address].card or card)
    _addresses.remove(address)
    _blocks.pop(address).owner = None


@api("cudaMemGetInfo")
def get_sizes(free, total):
    card = cards.current()
    put_word(free, card.capacity - card.emulator.allocated)
    put_word(total, card.capacity)


@api("cudaPointerGetAttributes")
def describe_pointer(result, address):
    block = block_at(address)
    kind = 0 if block is None else 2 if block.card else 1  # unknown, on a card, or pinned
    number = cards.visible().index(block.card) if kind == 2 else 0
    answer = struct.pack("iiQQ", kind, number, address * (kind > 0), address * (kind < 2))
    ctypes.memmove(result, answer, len(answer))


class End:
    """One end of a copy."""

    def __init__(self, address, size, writing):
        self.address, self.size, self.writing = address, size, writing
        self.block = block_at(address)  # None for the host's ordinary memory
        self.card = self.block and self.block.card
        if self.block and address + size > self.block.address + self.block.size:
            raise Refusal(Code.INVALID_VALUE, "it runs past the end of an allocation")

    def read(self):
        return bytes((ctypes.c_char * self.size).from_address(self.address))

    def touch(self, rivals):
        """Its span of emulated time, if it needs one."""
        if not self.card:
            return None
        require_alive([self.block], "a copy")
        if rivals is None:
            return None
        return self.card.emulator.touch(self.address, self.size, self.writing, rivals)


@api("cudaMemcpyAsync")
def copy_later(to, source, size, kind: int, handle):
    stream = streams.stream_of(handle)
    if not size:
        return
    target, origin = End(to, size, True), End(source, size, False)
    found = _KINDS.get((bool(origin.card), bool(target.card)))
    if not found or kind not in (found, _ANY_KIND):
        raise Refusal(Code.INVALID_VALUE, "its pointers do not fit its direction")
    if not (origin.block and target.block):
        stream.forbid_in_capture("memory that is not pinned was copied")

    # CUDA sets ordinary memory aside at once. It reads pinned memory only when the copy runs.
    sent = None if origin.card or stream.capture else origin.read()

    def move(_):
        if origin.block and sent is not None and origin.read() != sent:
            raise KernelFault("pinned memory changed while a copy had yet to read it")
        ctypes.memmove(to, source if sent is None else sent, size)

    stream.add(origin.touch, target.touch, move)
    if not target.block:
        stream.synchronize()


@api("cudaMemcpy")
def copy(to, source, size, kind: int):
    copy_later(to, source, size, kind, 0)
    streams.synchronize_stream(0)


@api("cudaMemsetAsync")
def fill_later(address, value: int, size, handle):
    target = End(address, size, True)
    if size and not target.card:
        raise Refusal(Code.INVALID_VALUE, "the address is not on a card")
    streams.stream_of(handle).add(target.touch, partial(_fill, address, value, size))


def _fill(address, value, size, _):
    ctypes.memset(address, value, size)


@api("cudaMemset")
def fill(address, value: int, size):
    fill_later(address, value, size, 0)
