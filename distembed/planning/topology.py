"""The machines that a plan is made for."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
import torch.distributed as dist

from distembed.planning.checks import integer, settle


@dataclass(frozen=True)
class Topology:
    world_size: int
    local_world_size: int = None  # type: ignore[assignment]
    device_memory: int | None = None
    _: KW_ONLY
    device: str = "cuda"

    def __post_init__(self) -> None:
        world = integer("world_size", self.world_size, 1)
        local = world if self.local_world_size is None else self.local_world_size
        settle(self, world_size=world, local_world_size=min(world, integer("local_world_size", local, 1)))

    @classmethod
    def detect(cls, group: Any = None, device: torch.device | str | None = None) -> Topology:
        import os

        world = (
            group.size()
            if group is not None
            else dist.get_world_size()
            if dist.is_initialized()
            else int(os.environ.get("WORLD_SIZE", 1))
        )
        return cls(world, int(os.environ.get("LOCAL_WORLD_SIZE", world)), device="cpu")
