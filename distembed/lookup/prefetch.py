"""Starts a batch's lookup ahead of its forward, on a side stream."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor

from distembed._torch import pytree
from distembed.errors import InputError
from distembed.lookup.inputs import Inputs
from distembed.lookup.local import Call, Lookup
from distembed.lookup.sharded import ShardedCall
from distembed_kernels.memory import to_device


@cache
def _prefetch_stream(device: torch.device) -> torch.Stream:
    """Returns the device's high-priority stream for prefetching."""
    # Its kernels are short and the next step waits for them, so they go first.
    return torch.get_device_module(device).Stream(device, priority=-1)


class SideStream:
    """A second stream, whose work overlaps the current stream's. On the CPU the work simply runs at once."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._module = device, torch.get_device_module(device)
        self._stream = None if device.type in ("cpu", "meta") else _prefetch_stream(device)
        self._done: Any = None

    def active(self) -> AbstractContextManager[object]:
        """Returns a context in which work is queued on this stream."""
        return nullcontext() if self._stream is None else self._module.stream(self._stream)

    def copy_to_device(self, tensor: Tensor, is_never_overwritten: bool = False) -> Tensor:
        """Returns a copy of `tensor` on the device, which this stream may read.

        The caller may overwrite `tensor` at once. With `is_never_overwritten`, a pinned one is copied from
        directly.
        """
        if self._stream is None or tensor.is_cpu:
            with self.active():
                if is_never_overwritten and self._stream is not None and tensor.is_pinned():
                    return tensor.to(self._device, non_blocking=True)
                return to_device(tensor, self._device)
        copy = to_device(tensor, self._device)  # where the caller's own writes to it are ordered
        self._stream.wait_stream(self._module.current_stream(self._device))
        copy.record_stream(self._stream)
        return copy

    def mark_done(self) -> None:
        """Records an event, so that `hand_over` waits for the work up to here and not for later batches."""
        if self._stream is not None:
            self._done = self._stream.record_event()

    def hand_over(self, tensors: object) -> None:
        """Makes the current stream wait for `mark_done`, and records its use of a pytree of `tensors`."""
        if self._stream is None:
            return
        current = self._module.current_stream(self._device)
        current.wait_event(self._done)
        for tensor in pytree.tree_leaves(tensors):
            if isinstance(tensor, Tensor) and not tensor.is_cpu:
                tensor.record_stream(current)  # or a later batch could be given memory still in use


class Prefetched:
    """A batch whose lookup has started early. Pass it to that collection's `forward` as the batch."""

    def __init__(
        self,
        lookup: Lookup,
        features: Any,
        parameters: Sequence[Tensor],
        device: torch.device,
        check_call_order: bool,
    ) -> None:
        """Calls `lookup.start` on the side stream, which must be able to read `features`. No collective runs.

        An `InputError` is saved for `claim` to raise. With `check_call_order`, the forward checks that all
        ranks use the same one of their prefetched batches.
        """
        self._lookup, self._side, self._sent = lookup, SideStream(device), False
        self.call: Call | InputError
        self.weights: Tensor | None = None  # the caller's, which may need a gradient
        try:
            with self._side.active():
                self.call = lookup.start(features, parameters, copy_inputs=True)
        except InputError as error:  # it belongs to this batch's step, not to the one under way
            self.call = error
        with suppress(InputError):
            self.weights = Inputs.of(features, lookup.spec.weighted).weights
        if isinstance(self.call, ShardedCall):
            self.call.check_call_order = check_call_order
        else:
            self.send_ids()

    def send_headers(self) -> None:
        if isinstance(self.call, Call):
            with self._side.active():
                self.call.send_headers()

    def send_ids(self) -> None:
        """Starts the all-to-all of ids and the optimizer's sort on the side stream, unless it has already."""
        if not self._sent and isinstance(self.call, Call):
            self._sent = True
            with self._side.active():
                self.call.send_ids()
                self.call.sort_ahead()
            self._side.mark_done()

    def fill_caches(self) -> None:
        """Starts to fetch cached tables' rows. It uses the current stream, whose kernels write the caches."""
        tables = self._lookup.tables
        if tables is not None and tables.cached and isinstance(self.call, Call):
            self.claim(self._lookup).fill_caches()

    def claim(self, lookup: Lookup) -> Call:
        """Returns the prefetched `Call`, with its ids sent and its tensors safe to use on the current stream.

        It raises `InputError` if the batch was bad, or if another collection than that of `lookup` prefetched
        it.
        """
        if lookup is not self._lookup:
            raise InputError("the batch was prefetched by another collection")
        if isinstance(self.call, InputError):
            raise self.call
        self.send_ids()
        self._side.hand_over(self.call.tensors())
        return self.call
