"""Capture and replay. streams.py and memory.py refuse what a capture forbids."""

import sys

from tests.simulation.stand_in import streams
from tests.simulation.stand_in.calls import Code, Refusal, api, behind, put, put_handle

_RELAXED = 2  # the mode of capture that CuPy asks for, in which cudaMalloc is allowed
replays = 0


class Graph:
    """Its steps keep their arguments, but not the memory that those point to."""

    def __init__(self, card):
        self.card, self.steps, self.is_spoilt = card, [], False

    def record(self, steps):
        if self.is_spoilt:
            raise Refusal(Code.CAPTURE_SPOILT)
        self.steps += steps


@api("cudaStreamBeginCapture")
def begin_capture(handle, mode: int):
    stream = streams.stream_of(handle)
    if stream is streams.default_stream(stream.card):
        raise Refusal(Code.NOT_IN_CAPTURE, "the default stream cannot be captured")
    if stream.capture:
        raise Refusal(Code.ILLEGAL_STATE, "the stream is being captured already")
    if mode != _RELAXED:
        raise Refusal(Code.NOT_SUPPORTED, "the stand-in knows only the relaxed mode")
    stream.capture = Graph(stream.card)


@api("cudaStreamIsCapturing")
def is_capturing(handle, result):
    graph = streams.stream_of(handle).capture
    put(result, 0 if graph is None else 2 if graph.is_spoilt else 1)


@api("cudaStreamEndCapture")
def end_capture(handle, result):
    stream = streams.stream_of(handle)
    graph, stream.capture = stream.capture, None
    if graph is None:
        raise Refusal(Code.ILLEGAL_STATE, "the stream is not being captured")
    if graph.is_spoilt:
        raise Refusal(Code.CAPTURE_SPOILT)
    put_handle(result, graph)


@api("cudaGraphInstantiate", "cudaGraphInstantiateWithFlags")
def instantiate(result, handle):
    put_handle(result, behind(handle, Graph))
    # CuPy's shared pool gives back its idle blocks whenever memory runs short. Doing so now shows
    # at once whether the graph relies on one of them.
    sys.modules["cupy"].get_default_memory_pool().free_all_blocks()


@api("cudaGraphLaunch")
def launch(handle, stream_handle):
    global replays
    graph, stream = behind(handle, Graph), streams.stream_of(stream_handle)
    if graph.card is not stream.card:
        raise Refusal(Code.INVALID_HANDLE, "the graph and the stream are on different cards")
    stream.forbid_in_capture("a graph was launched")
    stream.add(*graph.steps)
    replays += 1
