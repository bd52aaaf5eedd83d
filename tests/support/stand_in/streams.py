"""Streams and events as vector clocks, and the uses of each allocation that are checked against them.

Work runs at once. A clock maps each stream to the time up to which that stream's work is sure to come first.
"""

import itertools
import threading
import time
from contextlib import contextmanager

import torch

from tests.support.stand_in.record import caller, thread

NAME = "pretend"
_numbers = itertools.count(1)
_lock = threading.RLock()  # a rank's background threads share its clocks


def index_of(device):
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return thread.device_index if index is None else index


def _merge(clock, other):
    with _lock:
        for stream, moment in other.items():
            if clock.get(stream, 0) < moment:
                clock[stream] = moment


def count_wait(reason, stream=""):
    if capture := thread.host.capture:
        capture.check_unrelated(f"a host wait ({reason})")
    if thread.host.traces:
        thread.host.log("host wait", reason, stream, caller())


def await_clock(clock):
    """The host learns that the work up to `clock` is done."""
    host = thread.host
    with _lock:
        _merge(host.awaited, clock)
        done = [copy for copy in host.copies if host.awaited[copy.stream] >= copy.time]
        host.copies = [copy for copy in host.copies if host.awaited[copy.stream] < copy.time]
        for copy in done:
            copy.finish()


def await_everything():
    for stream in list(thread.host.streams):
        await_clock(stream.clock)
    thread.host.streams.clear()


class Stream:
    def __init__(self, device=None, priority=0, *, name=None):
        self.device_index = index_of(device)
        self.device, self.priority = torch.device(NAME, self.device_index), priority
        self.stream_id = next(_numbers)
        self.name = name or f"side {self.stream_id}"
        self.clock = {self: 0}
        self.last_work = 0  # events move the clock too
        self.capture = None  # the graph that its work goes to
        self._entered = []

    def __repr__(self):
        return f"stream '{self.name}' of {self.device}"

    def __enter__(self):
        self._entered.append(use_stream(self))
        self._entered[-1].__enter__()
        return self

    def __exit__(self, *error):
        self._entered.pop().__exit__(*error)

    def tick(self):
        thread.host.streams.add(self)
        with _lock:
            self.clock[self] += 1
            return self.clock[self]

    def queue(self, kind, name, reads=(), writes=()):
        """Adds one piece of work. `reads` and `writes` hold (memory, first byte, end byte)."""
        self.refuse_in_capture(name)  # what can be captured does not come here
        with _lock:
            self.last_work = self.tick()
            for memory, start, stop in reads:
                memory.use(self, name, start, stop, False)
            for memory, start, stop in writes:
                memory.use(self, name, start, stop, True)
        if kind:
            thread.host.log(kind, name, self.name, "", {id(each): n for each, n in self.clock.items()})

    def is_capturing(self):
        return self.capture is not None

    def refuse_in_capture(self, what):
        if self.capture:
            self.capture.refuse(what)

    def block(self, reason):
        self.refuse_in_capture(f"a host wait ({reason})")
        count_wait(reason, self.name)
        await_clock(self.clock)

    def synchronize(self):
        self.block("Stream.synchronize")

    def query(self):
        self.refuse_in_capture("Stream.query")
        return thread.host.awaited[self] >= self.clock[self]

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        if event.stream is not None:
            self._wait(event.clock, event.capture)

    def wait_stream(self, stream):
        self._wait(stream.clock, stream.capture)

    def _wait(self, clock, capture):
        if capture is None:
            self.refuse_in_capture("waiting for work that is not captured")
        elif capture is not thread.host.capture:
            raise RuntimeError("an event that was recorded in a capture cannot be waited for after it")
        elif not self.capture:
            capture.include(self)
        _merge(self.clock, clock)


class Event:
    def __init__(self, enable_timing=False, blocking=False, interprocess=False):
        self.clock, self.stream, self.seconds = {}, None, None
        self.capture = None  # the graph that it was last recorded in

    def record(self, stream=None):
        self.stream = stream or current_stream()
        self.stream.tick()
        self.capture = self.stream.capture
        self.clock, self.seconds = dict(self.stream.clock), time.perf_counter()

    def wait(self, stream=None):
        (stream or current_stream()).wait_event(self)

    def query(self):
        """As on the slowest GPU, nothing is done until the host has waited for it or for later work."""
        self._check_host_use("Event.query")
        return self.stream is None or thread.host.awaited[self.stream] >= self.clock[self.stream]

    def synchronize(self):
        self._check_host_use("Event.synchronize")
        count_wait("Event.synchronize", self.stream.name if self.stream else "")
        await_clock(self.clock)

    def _check_host_use(self, what):
        if self.capture and self.capture is thread.host.capture:
            self.capture.refuse(what)
        if self.capture:
            raise RuntimeError(f"{what} is not permitted on an event that was last recorded in a capture")
        if thread.host.capture and self.stream:
            thread.host.capture.check_unrelated(what)

    def elapsed_time(self, end):
        if not (self.query() and end.query()):
            raise RuntimeError("both events must be completed before calculating elapsed time")
        return 1000 * (end.seconds - self.seconds)


def default_stream(device=None):
    index, streams = index_of(device), thread.host.default_streams
    return streams.get(index) or streams.setdefault(index, Stream(index, name="default"))


def current_stream(device=None):
    index = index_of(device)
    return thread.current_streams.get(index) or default_stream(index)


def set_device(device):
    thread.device_index = index_of(device)


def set_stream(stream):
    thread.device_index = stream.device_index
    thread.current_streams[stream.device_index] = stream


@contextmanager
def use_device(device):
    before = thread.device_index
    set_device(device)
    try:
        yield
    finally:
        set_device(before)


@contextmanager
def use_stream(stream):
    stream = stream or current_stream()
    before = current_stream(stream.device_index)
    with use_device(stream.device_index):
        set_stream(stream)
        try:
            yield
        finally:
            set_stream(before)


def synchronize(device=None):
    if capture := thread.host.capture:
        capture.refuse("a host wait (synchronize)")
    count_wait("synchronize")
    for stream in list(thread.host.streams):
        if stream.device_index == index_of(device):
            await_clock(stream.clock)


class Uses:
    """Who has read and written which bytes of one allocation."""

    def __init__(self, stream):
        self.host, self.home = thread.host, stream
        self.latest = {}  # stream: (time, name)
        self.ranges = {}  # stream: {(first byte, end byte, written): (time, name)}
        self.recorded = set()  # the streams given to `record_stream`

    def _known(self, stream, other):
        """The time up to which `other`'s work comes before what `stream` is given now."""
        return max(stream.clock.get(other, 0), self.host.awaited[other])

    def use(self, stream, name, start, stop, writes):
        if start == stop or thread.host is not self.host:  # simulated ranks share the library's caches
            return
        for other, (latest, _) in self.latest.items():
            if other is not stream and latest > (known := self._known(stream, other)):
                self._report_overlap(stream, name, start, stop, writes, other, known)
        self.latest[stream] = use = stream.last_work, name
        self.ranges.setdefault(stream, {})[start, stop, writes] = use

    def note_captured_use(self, stream, name):
        """For `check_free` alone. Races within a graph are found when it is replayed."""
        self.latest[stream] = stream.last_work, name
        self.ranges.setdefault(stream, {})

    def _report_overlap(self, stream, name, start, stop, writes, other, known):
        for (first, end, wrote), (moment, earlier) in self.ranges[other].items():
            if moment > known and (writes or wrote) and first < stop and start < end:
                self.host.report(
                    "collective" if other.name.startswith("group") else "race",
                    f"{name} on {stream} {'writes' if writes else 'reads'} memory that {earlier} on {other} "
                    f"may still be {'writing' if wrote else 'reading'}",
                )
                return

    def check_free(self):
        """The allocator gives freed memory straight to the next tensor of the stream that allocated it."""
        for other, (latest, name) in self.latest.items():
            if other not in self.recorded and latest > self._known(self.home, other):
                self.host.report(
                    "freed",
                    f"memory of {self.home} is freed while {name} on {other} may still use it, "
                    "with no record_stream",
                )
