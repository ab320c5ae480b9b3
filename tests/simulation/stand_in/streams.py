"""Streams and events. Work is only queued, and runs when the host waits for it.

That is as late as CUDA allows, so a host that forgets to wait sees old values. Two jobs that no
wait puts in order are rivals, and the emulator reports it if they touch the same bytes.
"""

import ctypes
from collections import deque
from functools import cache

from tests.simulation.emulator import KernelFault
from tests.simulation.stand_in import calls, cards
from tests.simulation.stand_in.calls import Code, Refusal, api, behind, put, put_handle

_NON_BLOCKING = 1
_POLLS = 1000  # an event that is asked this often has happened, or a polling host would never end


class Job:
    """`steps` are functions. Each takes the spans of its rivals that have run, and gives its own.

    A step is told None if the job has no rival at all, run or not.
    """

    def __init__(self, stream, steps, waits):
        self.stream, self.steps, self.waits = stream, steps, waits
        self.number = stream.last.number + 1 if stream.last else 1
        self.rivals, self.spans = [], []
        # For each stream, how many of its jobs are sure to have finished before this one starts.
        self.follows = dict(stream.last.follows) if stream.last else {}
        for job in waits:
            for other, count in [*job.follows.items(), (job.stream, job.number)]:
                self.follows[other] = max(self.follows.get(other, 0), count)

    @property
    def is_done(self):
        return not self.stream.queue or self.stream.queue[0].number > self.number

    def meet_rivals(self):
        """Only queued jobs count: the host has waited for all that have run."""
        for other in self.stream.card.streams:
            for job in other.queue if other is not self.stream and self.steps else ():
                if job.steps and job.number > self.follows.get(other, 0):
                    self.rivals.append(job)
                    job.rivals.append(self)

    def finish(self):
        """Runs this job, and no more than must come before it."""
        while not self.is_done:
            self.stream.queue[0].run()

    def run(self):
        for job in self.waits:
            job.finish()
        self.stream.queue.popleft()
        rivals = [span for job in self.rivals for span in job.spans] if self.rivals else None
        try:
            spans = [span for step in self.steps if (span := step(rivals))]
            self.spans = [(spans[0][0], spans[-1][1])] if spans else []
        except KernelFault as error:
            calls.fault(str(error))
        self.steps = self.waits = self.rivals = ()
        self.ended = self.stream.card.emulator.clock


class Stream:
    """A blocking stream takes turns with its card's default stream."""

    def __init__(self, card, blocking):
        self.card, self.blocking = card, blocking
        self.queue, self.last = deque(), None
        self.capture = None  # the graph that it is recording (graphs.py)
        card.streams.append(self)

    def add(self, *steps, after=None):
        """Queues a job, and returns it. During a capture it records the steps instead."""
        if self.capture:
            return self.capture.record(steps)
        partners = self._partners()
        for other in partners:
            other.forbid_in_capture("the default stream was used", Code.CAPTURE_IMPLICIT)
        waits = [after, *(other.last for other in partners)]
        self.last = Job(self, steps, [job for job in waits if job and not job.is_done])
        self.last.meet_rivals()
        self.queue.append(self.last)
        return self.last

    def _partners(self):
        default = default_stream(self.card)
        if self is default:
            return [other for other in self.card.streams if other.blocking and other is not self]
        return [default] if self.blocking else []

    def forbid_in_capture(self, what, code=Code.NOT_IN_CAPTURE):
        if self.capture:
            self.capture.is_spoilt = True
            raise Refusal(code, f"{what} during a capture")

    def synchronize(self):
        self.forbid_in_capture("the host waited")
        self.add().finish()
        calls.deliver_faults()


class Event:
    def __init__(self, card):
        self.card, self.job, self.polls = card, None, 0
        self.capture = None  # in which it was last recorded

    def require_outside_capture(self):
        if self.capture:
            self.capture.is_spoilt = True
            raise Refusal(Code.CAPTURED_EVENT, "the event was recorded during a capture")


@cache
def default_stream(card):
    return Stream(card, blocking=True)


def stream_of(handle):
    return default_stream(cards.current()) if handle in (0, 1) else behind(handle, Stream)


def finish_all(card):
    for stream in card.streams:
        stream.forbid_in_capture("the host waited for the whole card")
    for stream in card.streams:
        if stream.last:
            stream.last.finish()


@api("cudaDeviceSynchronize")
def synchronize_device():
    finish_all(cards.current())
    calls.deliver_faults()


@api("cudaStreamCreateWithFlags", "cudaStreamCreateWithPriority")
def create_stream(result, flags: int):
    put_handle(result, Stream(cards.current(), blocking=not flags & _NON_BLOCKING))


@api("cudaStreamCreate")
def create_blocking_stream(result):
    create_stream(result, 0)


@api("cudaStreamDestroy")
def destroy_stream(handle):
    """What it has queued still runs."""
    stream = behind(handle, Stream)
    if not stream.queue:
        stream.card.streams.remove(stream)
    calls.destroy(handle)


@api("cudaStreamSynchronize")
def synchronize_stream(handle):
    stream_of(handle).synchronize()


@api("cudaStreamWaitEvent")
def wait_for_event(handle, event_handle):
    stream, event = stream_of(handle), behind(event_handle, Event)
    if event.capture and event.capture is not stream.capture:
        raise Refusal(Code.NOT_SUPPORTED, "the stand-in cannot capture on several streams")
    if event.job:
        stream.forbid_in_capture("it waited for work outside the graph", Code.CAPTURE_ISOLATED)
    stream.add(after=event.job)


@api("cudaEventCreate", "cudaEventCreateWithFlags")
def create_event(result):
    put_handle(result, Event(cards.current()))


@api("cudaEventRecord")
def record_event(event_handle, handle):
    stream, event = stream_of(handle), behind(event_handle, Event)
    if event.card is not stream.card:
        raise Refusal(Code.INVALID_HANDLE, "the event and the stream are on different cards")
    event.job, event.capture, event.polls = stream.add(), stream.capture, 0


@api("cudaEventSynchronize")
def synchronize_event(handle):
    event = behind(handle, Event)
    event.require_outside_capture()
    if event.job:
        event.job.finish()
    calls.deliver_faults()


@api("cudaEventQuery")
def query_event(handle):
    event = behind(handle, Event)
    event.require_outside_capture()
    event.polls += 1
    if event.job and not event.job.is_done and event.polls < _POLLS:
        raise Refusal(Code.NOT_READY)
    synchronize_event(handle)


@api("cudaEventElapsedTime", "cudaEventElapsedTime_v2")
def elapsed_time(result, start, stop):
    """By the emulator's pretended clock, which says nothing of a card's."""
    jobs = [behind(handle, Event).job for handle in (start, stop)]
    if not all(job and job.is_done for job in jobs):
        raise Refusal(Code.NOT_READY, "the host has not waited for both events")
    put(result, 1000 * (jobs[1].ended - jobs[0].ended), ctypes.c_float)
