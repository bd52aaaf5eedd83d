"""What a rank has done on the device, in order, and the faults found in it."""

import os
import sys
import threading
from collections import Counter
from contextlib import contextmanager
from importlib.util import find_spec
from typing import NamedTuple

BLOCKING_UPLOAD = "blocking upload"
_NOT_CALLERS = tuple(
    os.path.dirname(file) + os.sep
    for file in (__file__, find_spec("torch").origin, find_spec("triton").origin)
)


class Entry(NamedTuple):
    kind: str  # launch, copy, collective, collective wait, host wait, mark or captured
    name: str  # the op or kernel; "to device" or "to host"; the collective; why the host waited; the mark
    stream: str = ""  # "default", "side <n>" or "group <n>"
    line: str = ""  # of a host wait, as "folder/file.py:12"
    clock: dict | None = None  # of work on the device: how much of each stream's work it comes after

    def waits_for(self, earlier):
        return all(self.clock.get(stream, 0) >= ticks for stream, ticks in earlier.clock.items())


class Fault(NamedTuple):
    kind: str  # race, collective, freed, pinned refill, pinned read, replay or graph pool
    message: str
    line: str


class StreamFault(AssertionError):
    pass


class Trace(list):
    """Entries, in the order in which the host made them."""

    @property
    def waits(self):
        """How often each source line stopped the host, blocking uploads included."""
        return Counter(entry.line for entry in self if entry.kind == "host wait")

    @property
    def blocking_uploads(self):
        return Counter(entry.line for entry in self if entry.name == BLOCKING_UPLOAD)

    @property
    def launches(self):
        """How often each kernel, op, copy and collective was queued."""
        return Counter(entry.name for entry in self if entry.kind in ("launch", "copy", "collective"))

    def positions(self, kind, name=""):
        """Where the entries of `kind` are whose name contains `name`."""
        return [number for number, entry in enumerate(self) if entry.kind == kind and name in entry.name]


class Host:
    """One rank's side of the device."""

    def __init__(self):
        self.awaited = Counter()  # per stream, the time up to which this host knows its work to be done
        self.streams = set()  # those that it has queued work on
        self.default_streams = {}  # by device index
        self.copies = []  # in flight, to or from pinned memory
        self.capture = None  # the graph that is being captured
        self.capture_stream = None  # for captures that name none
        self.traces = []
        self.faults = []

    def log(self, *fields):
        for trace in self.traces:
            trace.append(Entry(*fields))

    def report(self, kind, message):
        self.faults.append(Fault(kind, message, caller()))


class _Thread(threading.local):
    host = Host()  # the process's, unless this thread is a simulated rank

    def __init__(self):
        self.device_index = 0
        self.current_streams = {}  # by device index


thread = _Thread()


def caller():
    """The innermost source line outside torch, Triton and this package."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_NOT_CALLERS):
        frame = frame.f_back
    return f"{'/'.join(frame.f_code.co_filename.split(os.sep)[-2:])}:{frame.f_lineno}"


@contextmanager
def watch():
    """Gives the `Trace` of what this rank does in the block."""
    host, trace = thread.host, Trace()
    host.traces = [*host.traces, trace]
    try:
        yield trace
    finally:
        host.traces = [other for other in host.traces if other is not trace]


def mark(name):
    thread.host.log("mark", name)


def take_faults():
    """This rank's faults since the last call."""
    host = thread.host
    for copy in list(host.copies):
        copy.check_source()
    faults, host.faults = host.faults, []
    return faults


def raise_faults():
    if faults := take_faults():
        lines = [f"{fault.line}: {fault.kind}: {fault.message}" for fault in faults]
        raise StreamFault("\n".join(["the stand-in device found:", *dict.fromkeys(lines)]))
