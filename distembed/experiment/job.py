"""This process's place among the ranks of a command."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from distembed.experiment.errors import USER_ERRORS, ConfigError
from distembed.groups import start_default_group

T = TypeVar("T")


@dataclass(frozen=True)
class Job:
    device: torch.device
    group: dist.ProcessGroup | None = None  # none in a world of one

    @property
    def rank(self) -> int:
        return 0 if self.group is None else self.group.rank()

    @property
    def world_size(self) -> int:
        return 1 if self.group is None else self.group.size()

    def total(self, tensor: Tensor) -> Tensor:
        """Sums `tensor` over the ranks, in place."""
        if self.group is not None:
            dist.all_reduce(tensor, group=self.group)
        return tensor

    def gather(self, value: T) -> list[T]:
        values = [value] * self.world_size
        if self.group is not None:
            dist.all_gather_object(values, value, group=self.group)
        return values

    def seed(self, seed: int, step: int) -> None:
        """Makes this rank's random numbers depend on the step, not on where the process started."""
        mixed = hash((seed, step, self.rank)) % 2**63
        torch.default_generator.manual_seed(mixed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(mixed)

    def on_first(self, function: Callable[[], T]) -> T:
        """Calls `function` on rank 0. Every rank gets its result, or the user's mistake that it found."""
        if self.group is None:
            return function()
        outcome: list[Any] = [None, None]
        if self.rank == 0:
            try:
                outcome[0] = function()
            except USER_ERRORS as error:
                outcome[1] = error
        dist.broadcast_object_list(outcome, group=self.group, group_src=0, device=self.device)
        if outcome[1] is not None:
            raise outcome[1]
        return outcome[0]


def pick_device(kind: str = "auto") -> torch.device:
    if kind == "cpu" or (kind == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    wanted, found = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), torch.cuda.device_count()
    if wanted > found:
        raise ConfigError(
            f"{wanted} rank(s) on this node need a GPU each, found {found}; or set train.device=cpu"
        )
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))


@contextmanager
def join(kind: str = "auto") -> Iterator[Job]:
    """Joins the other ranks that torchrun started, if there are any."""
    device = pick_device(kind)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Job(device)
        return
    start_default_group(device)
    yield Job(device, dist.group.WORLD)
    # Not after an error: that would wait for collectives that will never finish.
    dist.barrier()
    dist.destroy_process_group()
