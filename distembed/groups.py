"""Finds or starts torch's default process group."""

import os
import sys
import time
import uuid

import torch
import torch.distributed as dist


def or_default(group: "dist.ProcessGroup | None") -> "dist.ProcessGroup | None":
    """None stands for a world of one."""
    if group is None and dist.is_available() and dist.is_initialized():
        return dist.group.WORLD
    return group


def prefer_loopback() -> None:
    """For ranks that share a machine, whose host name may not resolve."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")


def start_default_group(device: torch.device) -> None:
    """From torchrun's environment."""
    store, rank, size = next(dist.rendezvous("env://"))
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=_unused_part(store, rank, size), rank=rank, world_size=size)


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
