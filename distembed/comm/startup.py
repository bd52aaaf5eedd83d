"""Finds, starts and ends torch's default process group."""

import atexit
import math
import os
import sys
import time
import uuid
from datetime import timedelta

import torch
import torch.distributed as dist

_started_with: timedelta | None = None  # the timeout that `start_default_group` was given


def or_default(group: "dist.ProcessGroup | None") -> "dist.ProcessGroup | None":
    """None stands for a world of one."""
    if group is None and dist.is_available() and dist.is_initialized():
        return dist.group.WORLD
    return group


def prefer_loopback() -> None:
    """For ranks that share a machine, whose host name may not resolve."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")


def launched() -> bool:
    """Whether torchrun, or a launcher that sets the same variables, started this process."""
    return {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys()


def checked_timeout(timeout: timedelta | float | None, group: "dist.ProcessGroup | None") -> timedelta | None:
    """The `timeout` of `shard` as a duration. `group` is the one that already exists, if any."""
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
    """Starts the group from torchrun's environment, and ends it at exit. None keeps torch's timeout.

    It has only the device's own backend, so every collective must be given tensors on `device`. A gloo
    backend beside NCCL would bind the host name's address, which on many clusters is loopback.
    """
    global _started_with
    backend = dist.get_default_backend_for_device(device)
    store, rank, size = next(dist.rendezvous("env://"))
    dist.init_process_group(
        backend, store=_unused_part(store, rank, size), rank=rank, world_size=size, timeout=timeout
    )
    _started_with = timeout
    atexit.register(_end_unless_failed)


def leave_group_open() -> None:
    """For a rank that has caught a failure and is about to exit."""
    atexit.unregister(_end_unless_failed)


def _end_unless_failed() -> None:
    """NCCL's shutdown waits for the other ranks, which after an exception are waiting for this one.

    A rank that failed must exit at once, so that torchrun can stop the others and restart the job.
    """
    # Python sets these when an exception ends the program.
    failed = hasattr(sys, "last_exc") or hasattr(sys, "last_value")
    if dist.is_initialized() and not failed:
        dist.destroy_process_group()


def _unused_part(store: dist.Store, rank: int, world_size: int) -> dist.Store:
    """A prefix of `store` that no earlier attempt has written to.

    torchrun keeps its store across restarts, so new ranks would dial the addresses of dead ones. Restart
    counts differ between nodes; rank 0 draws a name instead, and confirms it once every rank has signed it.
    """
    if rank == 0:
        store.set("attempt", uuid.uuid4().hex)
    signed = None
    while True:
        name = store.get("attempt").decode()
        if name != signed and store.add(f"{name}/{rank}", 1) == 1:  # or a dead rank signed it
            signed = name
        if rank == 0:
            store.wait([f"{name}/{each}" for each in range(world_size)])
            store.set(f"{name}/confirmed", "")
        if name == signed and store.check([f"{name}/confirmed"]):
            return dist.PrefixStore(f"{name}/group", store)
        time.sleep(0.05)
