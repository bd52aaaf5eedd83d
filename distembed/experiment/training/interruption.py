"""Lets the ranks agree on the step at which to save or stop: on SIGTERM, by the clock, or for bad data."""

from __future__ import annotations

import signal
import threading
import time
from collections.abc import Callable
from enum import IntEnum
from typing import Self

import torch
import torch.distributed as dist
from torch import Tensor

from distembed.job import Job


class Reason(IntEnum):
    """Why training pauses. If the ranks have different reasons, the highest one counts."""

    NONE = 0
    SAVE = 1  # `checkpoint.every_minutes` have passed
    TERMINATE = 2
    DATA_FAULT = 3


class Interruptions:
    """Lets all ranks pause at the same step. As a context manager it catches SIGTERM.

    Every rank calls `begin_step` and `end_step` around each step, and their reasons are all-reduced
    meanwhile. On a GPU the result is read a step later, so that the host never waits for the step that it
    just launched.
    """

    def __init__(
        self, job: Job, save_every_minutes: float | None, has_data_error: Callable[[], bool]
    ) -> None:
        """`has_data_error` tells whether this rank has failed to read its data."""
        self._job, self._has_data_error = job, has_data_error
        self._seconds = float("inf") if save_every_minutes is None else 60 * save_every_minutes
        self._signalled = False
        self._previous_handler: Callable[..., object] | int | None = None
        self.reset()

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # Python lets no other thread do this
            self._previous_handler = signal.signal(signal.SIGTERM, self._on_signal) or signal.SIG_DFL
        return self

    def __exit__(self, *_: object) -> None:
        if self._previous_handler is not None:
            signal.signal(signal.SIGTERM, self._previous_handler)

    def _on_signal(self, *_: object) -> None:
        self._signalled = True

    def reset(self) -> None:
        """Restarts the timer for the next save, and clears the reason to pause. Call it after a save."""
        self.reason, self._saved_at = Reason.NONE, time.monotonic()
        self._sending: tuple[Tensor, dist.Work] | None = None
        self._copying: tuple[Tensor, torch.Event] | None = None

    def _own_reason(self) -> Reason:
        """Returns this rank's own reason to pause: a data error, a signal, a save that is due, or none."""
        if self._has_data_error():
            return Reason.DATA_FAULT
        if self._signalled:
            return Reason.TERMINATE
        return Reason.SAVE if time.monotonic() - self._saved_at >= self._seconds else Reason.NONE

    def begin_step(self) -> None:
        """Starts an all-reduce of the ranks' reasons to pause, which `end_step` reads."""
        if self._job.group is not None:
            reason = torch.full((), int(self._own_reason()), dtype=torch.int32, device=self._job.device)
            self._sending = reason, dist.all_reduce(reason, dist.ReduceOp.MAX, self._job.group, async_op=True)

    def end_step(self) -> Reason:
        """Returns the reason to pause, which is the same on every rank and persists until `reset`."""
        found = self._own_reason() if self._job.group is None else self._receive_reason()
        self.reason = max(self.reason, Reason(found))
        return self.reason

    def _receive_reason(self) -> int:
        """Returns the all-reduced `Reason`. On a GPU it is the previous step's, to avoid a host sync."""
        if self._sending is None:
            return Reason.NONE
        (reason, work), self._sending = self._sending, None
        work.wait()
        if reason.device.type == "cpu":
            return int(reason)
        earlier, on_host = self._copying, torch.empty_like(reason, device="cpu", pin_memory=True)
        on_host.copy_(reason, non_blocking=True)
        self._copying = on_host, torch.accelerator.current_stream().record_event()
        if earlier is None:
            return Reason.NONE
        if not earlier[1].query():
            earlier[1].synchronize()
        return int(earlier[0])
