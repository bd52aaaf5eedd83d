"""Finds the ranks and the device to shard over, and checks that the ranks mean the same thing."""

import hashlib
import json
import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from distembed.comm import startup
from distembed.engine.ranks import Ranks
from distembed.errors import PlanError


def join(
    group: "dist.ProcessGroup | None",
    device: torch.device | str | None,
    found: torch.device,
    timeout: timedelta | float | None,
) -> Ranks:
    """`found` is where the unsharded tables are."""
    group = startup.or_default(group)
    timeout = startup.checked_timeout(timeout, group)
    launched = group is None and startup.launched()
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
        startup.start_default_group(chosen, timeout)
        group = dist.group.WORLD
    return Ranks(group, chosen)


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
