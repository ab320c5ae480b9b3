"""NCCL's sum over the ranks, done by MPI. CuPy's own wrapper of NCCL calls these."""

import ctypes
import socket
import uuid

import numpy as np

from tests.simulation.stand_in import cards, memory, streams
from tests.simulation.stand_in.calls import Refusal, api, behind, destroy, put, put_handle

ID_BYTES = 128
_INVALID_ARGUMENT, _INVALID_USAGE = 4, 5
_FLOAT32, _SUM = 7, 0
sums = 0

# CuPy's wrapper names these too, so the library must have them.
UNUSED = [
    *("AllGather", "Bcast", "Broadcast", "Recv", "Reduce", "ReduceScatter", "Send"),
    *("CommAbort", "CommCount", "CommCuDevice", "CommGetAsyncError", "CommInitAll", "CommSplit"),
    *("CommUserRank", "GroupEnd", "GroupStart"),
]


class Ring:
    def __init__(self, card, world):
        self.card, self.world = card, world


@api("ncclGetVersion")
def get_version(result):
    put(result, 22707)


@api("ncclGetUniqueId")
def get_unique_id(result):
    ctypes.memmove(result, uuid.uuid4().bytes * (ID_BYTES // 16), ID_BYTES)


@api("ncclCommInitRank", "ncclCommInitRankConfig")
def join(result, size: int, meeting, rank: int):
    from mpi4py import MPI

    card, world = cards.current(), MPI.COMM_WORLD.Dup()
    ids = set(world.allgather(ctypes.string_at(meeting, ID_BYTES)))
    places = set(world.allgather((socket.gethostname(), card.slot)))
    if (size, rank, len(ids)) != (world.size, world.rank, 1):
        raise Refusal(_INVALID_ARGUMENT, "the ranks disagree on their number or on the id")
    if len(places) < size:
        raise Refusal(_INVALID_USAGE, "two ranks are on one card")
    put_handle(result, Ring(card, world))


api("ncclCommDestroy")(destroy)


@api("ncclAllReduce")
def add_up(source, target, count, kind: int, operation: int, handle, stream_handle):
    """It runs at once. A rank that put it off could wait in MPI for one that waits here."""
    global sums
    ring, stream = behind(handle, Ring), streams.stream_of(stream_handle)
    ends = memory.End(source, 4 * count, False), memory.End(target, 4 * count, True)
    if (kind, operation) != (_FLOAT32, _SUM):
        raise Refusal(_INVALID_ARGUMENT, "the stand-in only adds float32")
    if {stream.card, *(end.card for end in ends)} != {ring.card}:
        raise Refusal(_INVALID_ARGUMENT, "the stream or the memory is not on the ring's card")

    def exchange(_):
        total = np.empty(count, np.float32)
        ring.world.Allreduce(np.frombuffer(ends[0].read(), np.float32), total)
        ctypes.memmove(target, total.ctypes.data, total.nbytes)

    stream.forbid_in_capture("NCCL was called")
    stream.add(*(end.touch for end in ends), exchange).finish()
    sums += 1
