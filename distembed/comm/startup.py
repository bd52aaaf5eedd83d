"""Chooses this rank's device, and starts and ends torch's default process group under torchrun."""

import atexit
import dis
import math
import os
import sys
import threading
import time
import uuid
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from distembed._torch import has_backend_for
from distembed.comm.ranks import Ranks
from distembed_kernels.accelerator import default_accelerator

_GLOO_CLEAN_UP_SECONDS = 0.2
_PENDING_WORK_SECONDS = 2.0
_no_device_was_chosen = False  # as `own_device_index` first found it, before its own calls initialised CUDA
_started_with: timedelta | None = None  # the timeout that `start_default_group` was given


def set_up_ranks(
    group: "dist.ProcessGroup | None",
    device: torch.device | str | None,
    tables_device: torch.device,
    timeout: timedelta | float | None,
) -> Ranks:
    """Returns the `Ranks` to shard over. Under torchrun it starts the default group if there is no group.

    `tables_device` is where the unsharded tables are. The other arguments are those of `shard`.
    """
    group = group_or_default(group)
    timeout = checked_timeout(timeout, group)
    starts_group = group is None and is_under_torchrun()
    chosen = _default_device(group, starts_group, tables_device) if device is None else torch.device(device)
    if chosen.type == "meta":
        raise ValueError(
            "shard allocates the tables, so its device cannot be meta; distembed.plan allocates nothing"
        )
    if chosen.type == "cpu":
        chosen = torch.device("cpu")  # tensors made on cpu:0 report plain cpu
    elif chosen.index is None:
        index = (
            own_device_index(chosen, group)
            if starts_group or group
            else torch.accelerator.current_device_index()
        )
        chosen = torch.device(chosen.type, index)
    if starts_group:
        if chosen.type != "cpu":
            torch.get_device_module(chosen).set_device(chosen)
        start_default_group(chosen, timeout)
        group = dist.group.WORLD
    return Ranks(group, chosen)


def _default_device(
    group: "dist.ProcessGroup | None", starts_group: bool, tables_device: torch.device
) -> torch.device:
    """Chooses the CPU or the accelerator for the shards, when `shard` was given no device."""
    if tables_device.type not in ("cpu", "meta"):
        return tables_device
    if (accelerator := default_accelerator()) is None:
        return torch.device("cpu")
    if group is None:
        return accelerator if starts_group or tables_device.type == "meta" else tables_device
    if not has_backend_for(group, accelerator.type) or dist.get_backend(group) == "gloo":
        return torch.device("cpu")
    return accelerator


def own_device_index(accelerator: torch.device, group: "dist.ProcessGroup | None") -> int:
    """Returns the index of the GPU that this rank should use.

    That is the GPU to which `group` is bound, or else the current one. It is `LOCAL_RANK` if the group is yet
    to be started or the user has not touched the GPUs, since every rank would otherwise take GPU 0.
    """
    global _no_device_was_chosen
    bound, module = getattr(group, "bound_device_id", None), torch.get_device_module(accelerator)
    if bound is not None and bound.type == accelerator.type:
        return bound.index
    _no_device_was_chosen |= not module.is_initialized()
    if group is not None or "LOCAL_RANK" not in os.environ:
        current = torch.accelerator.current_device_index() if module.is_initialized() else 0
        if current or not _no_device_was_chosen:
            return current
    # A scheduler may show each rank its own GPU alone.
    return int(os.environ.get("LOCAL_RANK", 0)) if module.device_count() > 1 else 0


def group_or_default(group: "dist.ProcessGroup | None") -> "dist.ProcessGroup | None":
    """Returns `group`, or else torch's default group, or None if that has not been started."""
    if group is None and dist.is_available() and dist.is_initialized():
        return dist.group.WORLD
    return group


def prefer_loopback() -> None:
    """Makes gloo default to the loopback interface, since a lone machine's host name may not resolve."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")


def is_under_torchrun() -> bool:
    """Whether torchrun, or a launcher that sets the same variables, started this process."""
    return {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys()


def checked_timeout(timeout: timedelta | float | None, group: "dist.ProcessGroup | None") -> timedelta | None:
    """Returns the `timeout` of `shard` as a `timedelta`.

    It raises `ValueError` unless that is positive, or if `group` already exists and would ignore it.
    """
    if timeout is None:
        return None
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not 0 < seconds < math.inf:
        raise ValueError(f"timeout is {timeout!r}, expected a timedelta or a number of seconds above 0")
    duration = timedelta(seconds=seconds)
    if group is not None and (group is not dist.group.WORLD or duration != _started_with):
        raise ValueError(
            "timeout would be ignored, since the process group has started already; "
            "give it to the call that starts the group, such as init_process_group or new_group"
        )
    return duration


def start_default_group(device: torch.device, timeout: timedelta | None = None) -> None:
    """Starts torch's default group from torchrun's environment, and destroys it at exit.

    It has only the device's own backend, so every collective must be given tensors on `device`. A gloo
    backend beside NCCL would bind the host name's address, which on many clusters is loopback.
    """
    global _started_with
    backend = dist.get_default_backend_for_device(device)
    waiting = timeout or dist.default_pg_timeout
    store, rank, size = next(dist.rendezvous("env://", timeout=waiting))
    dist.init_process_group(
        backend,
        store=_fresh_prefix_store(store, rank, size, waiting),
        rank=rank,
        world_size=size,
        timeout=timeout,
    )
    _started_with = timeout
    atexit.register(_destroy_group_unless_failed, _ExitStatus(), device)


def leave_group_open() -> None:
    """Skips the group's shutdown at exit, which would hang on a rank that has caught a failure."""
    atexit.unregister(_destroy_group_unless_failed)


class _ExitStatus:
    """Finds out whether the program exits successfully, which Python does not tell an `atexit` handler."""

    def __init__(self) -> None:
        """Keeps the main thread's outermost frame, and wraps `sys.exit` to record its status."""
        self._frame = sys._current_frames()[threading.main_thread().ident or 0]
        while self._frame.f_back is not None:
            self._frame = self._frame.f_back
        self._exited_with_zero: bool | None = None
        self._exit, sys.exit = sys.exit, self._record_and_exit

    def _record_and_exit(self, status: Any = None, /) -> NoReturn:
        """Stands in for `sys.exit`: records whether the main thread exits with 0, and then exits."""
        if threading.current_thread() is threading.main_thread():
            self._exited_with_zero = status in (None, 0)
        self._exit(status)

    def succeeded(self) -> bool | None:
        """Whether the program ended well; None if that is unknown, as after `raise SystemExit(status)`."""
        code, last = self._frame.f_code.co_code, self._frame.f_lasti
        if dis.opname[code[last]].startswith("RETURN"):  # the outermost frame ran to its end
            return True
        # Python sets these when an exception ends the program.
        return False if hasattr(sys, "last_exc") or hasattr(sys, "last_value") else self._exited_with_zero


def _destroy_group_unless_failed(exit_status: _ExitStatus, device: torch.device) -> None:
    """The exit handler: destroys the default group, unless the program has failed.

    NCCL's shutdown waits for the other ranks, which after a failure are waiting for this one.
    A rank that failed must exit at once, so that torchrun can stop the others and restart the job.
    """
    if (succeeded := exit_status.succeeded()) is False:
        return
    if succeeded and dist.is_initialized():
        dist.destroy_process_group()
    elif dist.is_initialized() and device.type != "cpu":
        # If this rank did succeed, the others may need its last collective.
        stream = torch.get_device_module(device).current_stream(device)
        deadline = time.monotonic() + _PENDING_WORK_SECONDS
        while not stream.query() and time.monotonic() < deadline:
            time.sleep(0.01)
    # gloo's threads live as long as anything holds the group, and need the GIL to free their last tensors.
    # One that asks for it once Python is shutting down aborts the job (pytorch issue 190489).
    time.sleep(_GLOO_CLEAN_UP_SECONDS)


def _fresh_prefix_store(store: dist.Store, rank: int, world_size: int, timeout: timedelta) -> dist.Store:
    """Returns a `PrefixStore` of `store` that no earlier attempt of this job has written to.

    torchrun keeps its store across restarts, so new ranks would dial the addresses of dead ones. Restart
    counts differ between nodes, so rank 0 draws a random prefix, and confirms it once every rank has seen it.
    """
    if rank == 0:
        store.set("attempt", uuid.uuid4().hex)
    signed, deadline = None, time.monotonic() + timeout.total_seconds()
    while True:
        name = store.get("attempt").decode()
        if name != signed and store.add(f"{name}/{rank}", 1) == 1:  # or a dead rank signed it
            signed = name
        if rank == 0:
            store.wait([f"{name}/{each}" for each in range(world_size)])
            store.set(f"{name}/confirmed", "")
        if name == signed and store.check([f"{name}/confirmed"]):
            return dist.PrefixStore(f"{name}/group", store)
        if time.monotonic() > deadline:
            raise dist.DistStoreError(
                f"rank {rank} timed out after {timeout}: not all {world_size} ranks have started"
            )
        time.sleep(0.05)
