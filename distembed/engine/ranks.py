"""The process group, reduced to the collectives that gloo and NCCL both do well."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from distembed.errors import CheckpointError, InputError, PlanError
from distembed_kernels.memory import allocate, upload

_ERRORS = {kind.__name__: kind for kind in (InputError, PlanError, CheckpointError, ValueError, OSError)}


def as_bytes(tensor: Tensor) -> Tensor:
    """gloo refuses some dtypes, so everything travels as bytes."""
    flat = tensor.reshape(-1)
    return (flat if flat.stride(0) == 1 else flat.new_empty(len(flat)).copy_(flat)).view(torch.uint8)


@dataclass(unsafe_hash=True)
class Ranks:
    """With no group, a world of one. Every method is a collective."""

    group: "dist.ProcessGroup | None"
    device: torch.device

    def __post_init__(self) -> None:
        self.rank, self.size = (0, 1) if self.group is None else (self.group.rank(), self.group.size())

    def __deepcopy__(self, memo: dict[int, Any]) -> "Ranks":
        return self

    def start_all_to_all(
        self, tensor: Tensor, send: Sequence[int], receive: Sequence[int]
    ) -> Callable[[], Tensor]:
        """Sends `send[r]` items of a flat tensor to each rank `r`. The result waits for what they send."""
        if self.size == 1:
            return lambda: tensor
        out, item = allocate(int(sum(receive)), tensor.dtype, tensor.device), tensor.element_size()
        incoming, outgoing = ([int(count) * item for count in counts] for counts in (receive, send))
        work = dist.all_to_all_single(
            as_bytes(out), as_bytes(tensor), incoming, outgoing, self.group, async_op=True
        )

        def wait() -> Tensor:
            work.wait()
            return out

        return wait

    def all_to_all(self, tensor: Tensor, send: Sequence[int], receive: Sequence[int]) -> Tensor:
        return self.start_all_to_all(tensor, send, receive)()

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Sums in place. Every rank ends with the same bits."""
        if self.size > 1:
            dist.all_reduce(tensor, group=self.group)
        return tensor

    def broadcast(self, tensor: Tensor) -> Tensor:
        """Overwrites a contiguous tensor with rank 0's."""
        if self.size > 1:
            dist.broadcast(as_bytes(tensor), group=self.group, group_src=0)
        return tensor

    def transpose(self, numbers: np.ndarray) -> np.ndarray:
        """Sends line `r` of int64 [ranks, n] to rank `r`, and returns the lines received, on the host."""
        if self.size == 1:
            return numbers
        counts = [numbers.shape[1]] * self.size
        return (
            self.all_to_all(upload(numbers.ravel(), self.device), counts, counts)
            .cpu()
            .numpy()
            .reshape(numbers.shape)
        )

    def all_gather(self, tensor: Tensor, counts: Sequence[int] | None = None) -> list[Tensor]:
        """Every rank's flat tensor; `counts` gives their lengths where all ranks know them."""
        if counts is None:
            counts = self.transpose(np.full((self.size, 1), len(tensor)))[:, 0].tolist()
        return list(
            self.all_to_all(tensor.repeat(self.size), [len(tensor)] * self.size, counts).split(list(counts))
        )

    def all_gather_json(self, value: Any) -> list[Any]:
        text = torch.from_numpy(np.frombuffer(bytearray(json.dumps(value).encode()), np.uint8))
        return [json.loads(part.cpu().numpy().tobytes()) for part in self.all_gather(text.to(self.device))]

    def raise_first(self, error: Exception | None) -> None:
        """Raises on every rank if any has an error: its own there, and elsewhere the first rank's."""
        if self.size == 1:
            if error is not None:
                raise error
            return
        kind = next((name for name, kind in _ERRORS.items() if isinstance(error, kind)), None)
        reports = self.all_gather_json(None if error is None else (kind, str(error) if kind else repr(error)))
        for rank in (self.rank, *range(self.size)):
            if reports[rank] is not None:
                kind, message = reports[rank]
                raise _ERRORS.get(kind, RuntimeError)(f"rank {rank}: {message}") from error

    @contextmanager
    def together(self) -> Iterator[None]:
        """If the block, which holds no collective, fails on any rank, it fails on all."""
        error = None
        try:
            yield
        except Exception as caught:
            error = caught
        if self.transpose(np.full((self.size, 1), error is not None, np.int64)).any():
            self.raise_first(error)
