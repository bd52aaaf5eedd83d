"""Finds the ranks and the device to shard over, and checks that the ranks mean the same thing."""

import atexit
import hashlib
import json
import os
import time
import uuid
from typing import Any

import torch
import torch.distributed as dist

from distembed.engine.ranks import Ranks
from distembed.errors import PlanError


def join(group: "dist.ProcessGroup | None", device: torch.device | str | None, found: torch.device) -> Ranks:
    """`found` is where the unsharded tables are."""
    if group is None and dist.is_available() and dist.is_initialized():
        group = dist.group.WORLD
    launched = group is None and {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys()
    chosen = _default_device(group, launched, found) if device is None else torch.device(device)
    if chosen.type == "meta":
        raise ValueError(
            "shard allocates the tables, so its device cannot be meta; distembed.plan allocates nothing"
        )
    if chosen.type == "cuda":
        if chosen.index is None:
            chosen = torch.device(
                "cuda", int(os.environ["LOCAL_RANK"]) if launched else torch.cuda.current_device()
            )
        if launched:
            torch.cuda.set_device(chosen)
    elif chosen.type == "cpu":
        chosen = torch.device("cpu")  # tensors made on cpu:0 report plain cpu
    if launched:
        start_default_group(chosen)
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
        group = dist.group.WORLD
    return Ranks(group, chosen)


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


def _default_device(group: "dist.ProcessGroup | None", launched: bool, found: torch.device) -> torch.device:
    if found.type not in ("cpu", "meta"):
        return found
    if not torch.cuda.is_available():
        return torch.device("cpu")
    if group is None:
        return torch.device("cuda") if launched or found.type == "meta" else found
    if not any(kind.type == "cuda" for kind in group._device_types) or dist.get_backend(group) == "gloo":
        return torch.device("cpu")
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())))


def agree(ranks: Ranks, facts: dict[str, Any]) -> None:
    """Raises `PlanError` on every rank, naming the first fact that differs from rank 0's."""
    if len(set(ranks.all_gather_json(hashlib.sha256(json.dumps(facts).encode()).hexdigest()))) == 1:
        return
    first, *others = ranks.all_gather_json(facts)
    for rank, other in enumerate(others, 1):
        for name in {**first, **other}:
            if first.get(name) != other.get(name):
                raise PlanError(
                    f"the ranks disagree on {name}: rank 0 has {first.get(name)}, "
                    f"rank {rank} has {other.get(name)}"
                )
    raise PlanError("the ranks hold the same collections in different orders")
