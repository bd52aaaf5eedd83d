"""Graph capture and replay, with the names and the rules of `torch.cuda`.

A graph is a list of launches, each with the addresses and the plain arguments that it was captured with.
"""

import itertools
import threading
import weakref
from collections.abc import Callable
from contextlib import contextmanager
from typing import NamedTuple

import torch

from tests.support.stand_in import memory, streams
from tests.support.stand_in.record import thread

REPLAY = "graph replay"
_pool_numbers = itertools.count(1)
_pools = weakref.WeakValueDictionary()  # by handle; a pool lives as long as one of its graphs


class Launch(NamedTuple):
    name: str
    stream: streams.Stream
    clock: dict  # the stream's, which tells which of the graph's other launches come first
    run: Callable  # takes the stream of the replay, and returns the extents that it read and wrote


class Pool:
    """The memory that captures allocate. What one frees, later allocations of the pool may reuse."""

    def __init__(self, handle):
        self.handle, self.allocations = handle, []
        self.has_free_memory = False


def graph_pool_handle():
    return 0, next(_pool_numbers)


class Graph:
    def __init__(self):
        self.reset()

    def reset(self):
        self._pool, self._launches, self._allocations, self._captured = None, [], [], False
        # Holding these keeps freed memory from being reused, so that a replay that reaches it is seen.
        self._reachable = []

    def capture_begin(self, pool=None, capture_error_mode="global"):
        origin = streams.current_stream()
        if capture_error_mode not in ("global", "thread_local", "relaxed"):
            raise RuntimeError(f"Unknown capture error mode {capture_error_mode!r}")
        if origin is streams.default_stream():
            raise RuntimeError("graphs must be captured on a non-default stream")
        if self._captured or thread.host.capture:
            raise RuntimeError("this graph is already captured, or another capture is under way")
        handle = pool or graph_pool_handle()
        self._pool = _pools.setdefault(handle, Pool(handle))
        self._mode, self._thread, self._error = capture_error_mode, threading.get_ident(), None
        self._streams, self._last_launch, self._reachable = [origin], {}, memory.live_allocations()
        thread.host.capture = origin.capture = self

    def capture_end(self):
        origin = self._streams[0]
        thread.host.capture = None
        for stream in self._streams:
            stream.capture = None
        for allocation in self._allocations:
            allocation.latest.clear()  # nothing has run yet
        for stream, (moment, name) in self._last_launch.items():
            if origin.clock.get(stream, 0) < moment:
                self._error = self._error or f"{name} on {stream} was not joined to the capturing stream"
        if self._error:
            self.reset()
            raise RuntimeError(f"the capture has failed: {self._error}")
        self._reachable += memory.live_allocations()
        self._captured = True

    def pool(self):
        self._check_captured("pool")
        return self._pool.handle

    def _check_captured(self, method):
        if not self._captured:
            raise RuntimeError(f"{method} was called without a preceding successful capture")

    def refuse(self, what):
        """As on CUDA, the capture stays invalid even if the error is caught."""
        self._error = self._error or f"{what} is not permitted while a stream is capturing"
        raise RuntimeError(f"{what} is not permitted while a stream is capturing")

    def check_unrelated(self, what):
        """For a wait or a query that concerns no captured work, which `capture_error_mode` rules on."""
        if self._mode == "global" or (self._mode == "thread_local" and self._thread == threading.get_ident()):
            self.refuse(what)

    def include(self, stream):
        """A stream that waits for captured work is captured too."""
        if stream is streams.default_stream(stream.device):
            self.refuse("making the default stream wait for captured work")
        stream.capture = self
        self._streams.append(stream)

    def adopt(self, allocation):
        allocation.pool, allocation.is_recycled = self._pool, self._pool.has_free_memory
        allocation.spoil("that a capture allocated, before any replay has written it")
        self._allocations.append(allocation)
        self._pool.allocations.append(weakref.ref(allocation))

    def add(self, stream, name, extents, run):
        """`extents` are those of the launch's arguments and results. `run` must hold no device tensor."""
        stream.last_work = stream.tick()
        self._last_launch[stream] = stream.last_work, name
        for allocation, _, _ in extents:
            if allocation.pool is self._pool:
                allocation.note_captured_use(stream, name)
        self._launches.append(Launch(name, stream, dict(stream.clock), run))
        thread.host.log("captured", name, stream.name)

    def replay(self):
        self._check_captured("replay")
        stream = streams.current_stream(self._streams[0].device)
        stream.queue("launch", REPLAY)
        self._reuse_pool_memory()
        uses = []
        for launch in self._launches:
            with torch._C._AutoDispatchBelowADInplaceOrView(), torch._C.DisableTorchFunction():
                reads, writes = launch.run(stream)
            uses.append([(*extent, False) for extent in reads] + [(*extent, True) for extent in writes])
            name = f"a replay of {launch.name}"
            for allocation, start, stop, written in uses[-1]:
                if allocation.is_freed and allocation.pool is not self._pool and start < stop:
                    thread.host.report("replay", f"{name} uses memory that has been freed")
                allocation.use(stream, name, start, stop, written)
        if len(self._last_launch) > 1:
            self._check_branches(uses)

    def _reuse_pool_memory(self):
        """Assumes the worst: whatever could share its address with one of this graph's temporaries does."""
        if not any(each.is_freed for each in self._allocations):
            later = []
        else:
            everything = [each for reference in self._pool.allocations if (each := reference())]
            later = everything[everything.index(self._allocations[-1]) + 1 :]
        for allocation in later:
            if allocation.is_recycled:
                allocation.spoil("that the replay of an earlier graph of its pool may have overwritten")
        for allocation in self._allocations:
            if allocation.is_recycled or allocation.is_freed:
                allocation.spoil(None)
            allocation.spoiled = None

    def _check_branches(self, uses):
        for (first, earlier), (second, later) in itertools.combinations(
            zip(self._launches, uses, strict=True), 2
        ):
            if second.clock.get(first.stream, 0) < first.clock[first.stream] and any(
                one is other and (wrote or writes) and start < end and begin < stop
                for (one, start, stop, wrote), (other, begin, end, writes) in itertools.product(
                    earlier, later
                )
            ):
                thread.host.report(
                    "race", f"in a graph, nothing orders {first.name} and {second.name}, which share memory"
                )


@contextmanager
def graph(cuda_graph, pool=None, stream=None, capture_error_mode="global"):
    host = thread.host
    streams.synchronize()
    if stream is None:
        stream = host.capture_stream = host.capture_stream or streams.Stream(name="capture")
    with streams.use_stream(stream):
        cuda_graph.capture_begin(pool, capture_error_mode)
        try:
            yield
        finally:
            cuda_graph.capture_end()


def check_accumulators(outputs):
    """Before a backward pass. A leaf's `AccumulateGrad` node keeps the stream that it was made on for as
    long as anything holds the node, and CUDA's backward makes that stream wait for the gradient."""
    waiting = [getattr(each, "grad_fn", None) for each in outputs]
    seen = {None}
    while waiting:
        if (node := waiting.pop()) in seen:
            continue
        seen.add(node)
        waiting += [following for following, _ in node.next_functions]
        if isinstance(node, torch._C._functions.AccumulateGrad) and memory.on_device(node.variable):
            current = streams.current_stream(node.variable.device)
            home = node.metadata.setdefault("stream", current)
            if current.capture and home is streams.default_stream(current.device):
                current.capture.refuse("using an AccumulateGrad node that was left on the default stream")


def _check_capturable(optimizer):
    """torch makes this check for CUDA and XPU alone."""
    if streams.current_stream().capture and not all(group["capturable"] for group in optimizer.param_groups):
        raise RuntimeError(
            f"Attempting graph capture of step() for an instance of {type(optimizer).__name__} "
            "but param_groups' capturable is False."
        )


def _set_item(tensor, index, value, _original=torch.Tensor.__setitem__):
    """For CUDA alone, torch puts an assigned number in a host tensor, which some assignments then upload."""
    if thread.host.capture and isinstance(value, (int, float)) and memory.on_device(tensor):
        value = torch.tensor(value, dtype=tensor.dtype, device="cpu")
    return _original(tensor, index, value)


def register():
    torch.Tensor.__setitem__ = _set_item
    for name in vars(torch.optim.Optimizer).copy():
        if name.endswith("graph_capture_health_check"):
            setattr(torch.optim.Optimizer, name, _check_capturable)
