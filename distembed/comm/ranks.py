"""A wrapper of the process group, with the collectives that gloo and NCCL both support well.

It also makes an error on one rank raise on all of them, and detects ranks that make different calls. Code
that uses it must never choose a collective from something that only one rank knows.
"""

import hashlib
import json
import os
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from distembed import flags
from distembed.errors import CheckpointError, InputError, PlanError
from distembed_kernels.memory import Download, allocate, to_device, upload

_ERRORS = {kind.__name__: kind for kind in (InputError, PlanError, CheckpointError, ValueError, OSError)}
_NAME_BYTES = 120  # of a call's name, which is sent after 8 bytes of its hash
_MAX_UNREAD = 256  # comparisons of calls that may wait for a step


def as_bytes(tensor: Tensor) -> Tensor:
    """Returns the tensor as flat uint8 for sending, since gloo refuses some dtypes."""
    flat = tensor if tensor.ndim == 1 else tensor.reshape(-1)
    return (flat if flat.stride(0) == 1 else flat.new_empty(len(flat)).copy_(flat)).view(torch.uint8)


def _decode_call_name(message: np.ndarray) -> str:
    """Returns the call's name from a `compare_calls` message, or "another collective" if it has none."""
    name = message[1:].tobytes().decode(errors="ignore")
    is_name = name.isprintable() and len(name) > _NAME_BYTES // 4
    return name.strip() if is_name else "another collective, as after a step() that only some ranks took"


class Transfer:
    """An asynchronous all-to-all, and the tensor that it fills."""

    def __init__(self, out: Tensor, work: Any = None) -> None:
        """Wraps the pending collective `work` that fills `out`. Without `work`, `out` is ready."""
        self.out, self._work = out, work

    def wait(self) -> Tensor:
        """Returns the filled tensor. On an accelerator only the current stream waits, not the host."""
        if self._work is not None:
            self._work.wait()
            self._work = None
        return self.out


class HeaderSizes(NamedTuple):
    """The lengths, in int64 values, of the headers that precede a lookup's ids (see `lookup/routes.py`)."""

    group_size: int  # the ranks in a sharding group, or 0 if all ranks get the same size
    in_group: int  # to a rank of the sender's group
    outside: int  # to any other rank

    def covering(self, other: "HeaderSizes") -> "HeaderSizes":
        """Returns header sizes that are large enough for both these and `other`."""
        in_group = max(self.in_group, other.in_group)
        outside = max(self.outside, other.outside) if self.group_size == other.group_size else in_group
        return HeaderSizes(self.group_size if outside < in_group else 0, in_group, outside)


@dataclass
class CallOrder:
    """The state that all collections on one process group share, to check that ranks make the same calls."""

    collections: int = 0  # that have been sharded over this group, which gives each a number of its own
    # All collections send headers of one size. So ranks that call different ones can read each other's, and
    # raise, where messages of different sizes would abort gloo or hang NCCL.
    header_sizes: HeaderSizes | None = None
    forwards: int = 0  # differentiable ones since the last step; with several, backwards can differ
    agreed_check: bool = False  # whether every rank had the flag `check_order` at the last header
    unread: list[Transfer] = field(default_factory=list)  # exchanges by `compare_calls`, not yet checked
    download: Download | None = None  # the last step's exchanges, on their way to the host
    fault: Tensor | None = None  # int64 [1] on the device: 1 if those show that the ranks differed

    def reserve_header(self, needed: HeaderSizes) -> HeaderSizes:
        """Grows the header sizes that the group's collections share to fit `needed`, and returns them."""
        if (sizes := needed.covering(self.header_sizes or needed)) != self.header_sizes:
            self.header_sizes = sizes
        return self.header_sizes

    def next_collection_number(self) -> int:
        """Returns the next unused collection number. Every rank must call it for the same collections."""
        self.collections += 1
        return self.collections


_orders: "weakref.WeakKeyDictionary[dist.ProcessGroup, CallOrder]" = weakref.WeakKeyDictionary()


@dataclass(unsafe_hash=True)
class Ranks:
    """A process group and this rank's device. With no group it stands for a single process.

    Its methods are collectives. An argument `call` names the operation, such as "shard", for the `InputError`
    that is raised if the ranks turn out to be in different operations.
    """

    group: "dist.ProcessGroup | None"
    device: torch.device

    def __post_init__(self) -> None:
        """Reads the rank and size, and finds the `CallOrder` that all users of the group share."""
        self.rank, self.size = (0, 1) if self.group is None else (self.group.rank(), self.group.size())
        self.order = CallOrder() if self.group is None else _orders.setdefault(self.group, CallOrder())

    def __deepcopy__(self, memo: dict[int, Any]) -> "Ranks":
        return self

    def start_all_to_all(
        self,
        tensor: Tensor,
        send: Sequence[int],
        receive: Sequence[int],
        call: str,
        out: Tensor | None = None,
    ) -> Transfer:
        """Starts sending `send[r]` items of a flat tensor to each rank `r`, and receiving `receive[r]`."""
        if self.size == 1:
            return Transfer(tensor if out is None else out.copy_(tensor))
        self.check_order(call)
        return self._start_unchecked(tensor, send, receive, out)

    def _start_unchecked(
        self, tensor: Tensor, send: Sequence[int], receive: Sequence[int], out: Tensor | None = None
    ) -> Transfer:
        """Starts an asynchronous all-to-all of the tensor's bytes, without checking the order of calls."""
        out, item = (
            allocate(sum(receive), tensor.dtype, tensor.device) if out is None else out,
            tensor.itemsize,
        )
        incoming, outgoing = [count * item for count in receive], [count * item for count in send]
        work = dist.all_to_all_single(
            as_bytes(out), as_bytes(tensor), incoming, outgoing, self.group, async_op=True
        )
        return Transfer(out, work)

    def all_to_all(self, tensor: Tensor, send: Sequence[int], receive: Sequence[int], call: str) -> Tensor:
        """Runs `start_all_to_all`, waits, and returns the flat tensor that was received."""
        return self.start_all_to_all(tensor, send, receive, call).wait()

    def all_reduce(self, tensor: Tensor, call: str) -> Tensor:
        """Sums in place. Every rank ends with the same bits."""
        if self.size > 1:
            self.check_order(call)
            dist.all_reduce(tensor, group=self.group)
        return tensor

    def broadcast(self, tensor: Tensor, call: str) -> Tensor:
        """Overwrites a contiguous tensor with rank 0's."""
        if self.size > 1:
            self.check_order(call)
            dist.broadcast(as_bytes(tensor), group=self.group, group_src=0)
        return tensor

    def all_gather_number(self, number: int, call: str) -> np.ndarray:
        """Returns every rank's `number`, as an array `[ranks]` on the host. It waits for the device."""
        if self.size == 1:
            return np.array([number], np.int64)
        self.check_earlier_calls()  # the host is about to wait anyway
        ones = [1] * self.size
        return self.all_to_all(upload([number] * self.size, self.device), ones, ones, call).cpu().numpy()

    def all_gather(self, tensor: Tensor, call: str, counts: Sequence[int] | None = None) -> Tensor:
        """Concatenates every rank's flat tensor. Passing their lengths as `counts` saves a host wait."""
        counts = self.all_gather_number(len(tensor), call).tolist() if counts is None else counts
        return self.all_to_all(tensor.repeat(self.size), [len(tensor)] * self.size, counts, call)

    def all_gather_json(self, value: Any, call: str = "an exchange of settings") -> list[Any]:
        """Returns a list of every rank's `value`, each after a round trip through JSON."""
        text = json.dumps(value).encode()
        if self.size == 1:
            return [json.loads(text)]
        counts = self.all_gather_number(len(text), call)
        mine = to_device(torch.frombuffer(bytearray(text), dtype=torch.uint8), self.device)
        texts = np.split(self.all_gather(mine, call, counts.tolist()).cpu().numpy(), counts.cumsum()[:-1])
        return [json.loads(each.tobytes()) for each in texts]

    def raise_on_all_ranks(self, error: Exception | None) -> None:
        """Raises on every rank if any passes an `error`. Ranks without one raise the lowest failed rank's.

        Over several ranks, an exception whose class is not in `_ERRORS` becomes a `RuntimeError`.
        """
        if self.size == 1:
            if error is not None:
                raise error
            return
        kind = next((name for name, kind in _ERRORS.items() if isinstance(error, kind)), None)
        report = None if error is None else (kind, str(error) if kind else repr(error))
        reports = self.all_gather_json(report, "the report of an error")
        for rank in (self.rank, *range(self.size)):
            if reports[rank] is not None:
                kind, message = reports[rank]
                raise _ERRORS.get(kind, RuntimeError)(f"rank {rank}: {message}") from error

    @contextmanager
    def together(self, call: str) -> Iterator[None]:
        """A context that raises on all ranks if its block raises on any. The block must run no collective."""
        error = None
        try:
            yield
        except Exception as caught:
            error = caught
        if self.all_gather_number(error is not None, call).any():
            self.raise_on_all_ranks(error)

    @property
    def checks_order(self) -> bool:
        """Whether the flag `check_order` is on.

        Ranks see an edit of a flags file at different moments, so with such a file this is true only if every
        rank reported the flag in the last lookup's headers.
        """
        watched = "DISTEMBED_FLAGS_FILE" in os.environ
        return self.order.agreed_check if watched else flags.enabled("check_order")

    def check_order(self, call: str) -> None:
        """If the flag `check_order` is on, raises `InputError` unless every rank passes the same `call`."""
        if self.checks_order:
            self.compare_calls(call, wait=True)

    def compare_calls(self, call: str, wait: bool) -> None:
        """Exchanges the name of the call, and raises `InputError` if the ranks' names differ.

        It guards calls that ranks could make in different orders without any size showing it. Unless told to
        `wait`, an accelerator only starts the exchange, and `order_mismatch_flag` checks it later.
        """
        if self.size == 1:
            return
        name = call.encode()
        words = hashlib.blake2b(name, digest_size=8).digest() + name[:_NAME_BYTES].ljust(_NAME_BYTES)
        counts = [len(words) // 8] * self.size
        sent = upload(np.frombuffer(bytearray(words * self.size), np.int64), self.device)
        self.order.unread.append(self._start_unchecked(sent, counts, counts))
        if wait or self.device.type == "cpu" or len(self.order.unread) > _MAX_UNREAD:
            self._raise_if_diverged(include_unread=True)

    def check_earlier_calls(self) -> None:
        """Waits for every `compare_calls` so far, and raises `InputError` if the ranks' calls differed."""
        self._raise_if_diverged(include_unread=True)

    def order_mismatch_flag(self) -> Tensor | None:
        """Returns an int64 `[1]` on the device that is 1 if `compare_calls` has found a mismatch since the
        last step, or None if nothing was compared.

        The update reads the flag, and if it is set changes no row. The host raises `InputError` a step later,
        so that it never waits.
        """
        order = self.order
        if order.forwards or order.unread:
            order.forwards = 0
            self._raise_if_diverged(include_unread=False)
            if order.unread:
                calls = self._await_call_names()
                order.download, order.fault = Download(calls), (calls != calls[:, :1]).any().long().view(1)
        return order.fault

    def _await_call_names(self) -> Tensor:
        """Waits for the unread messages of `compare_calls`, and returns them as `[calls, ranks, length]`."""
        transfers, self.order.unread = self.order.unread, []
        return torch.cat([each.wait() for each in transfers]).view(len(transfers), self.size, -1)

    def _raise_if_diverged(self, include_unread: bool) -> None:
        """Raises `InputError` if `compare_calls` found that the ranks' calls differed.

        It covers the calls up to the last step, and with `include_unread` also waits for those since.
        """
        order, found = self.order, []
        if order.download is not None:
            found += list(order.download.wait())
            order.download = order.fault = None
        if include_unread and order.unread:
            found += list(self._await_call_names().cpu().numpy())
        for words in found:
            if (other := int((words[:, 0] != words[0, 0]).argmax())) > 0:
                first, second = (_decode_call_name(words[rank]) for rank in (0, other))
                raise InputError(
                    f"the ranks have diverged: rank 0 is at {first}, but rank {other} is at {second}; "
                    "every rank must make the same calls in the same order"
                )

    def check_same_on_all_ranks(self, settings: dict[str, Any]) -> None:
        """Raises `PlanError` on every rank if any rank's `settings` differ from rank 0's."""
        if len(set(self.all_gather_json(hashlib.sha256(json.dumps(settings).encode()).hexdigest()))) == 1:
            return
        first, *others = self.all_gather_json(settings)
        for rank, other in enumerate(others, 1):
            for name in {**first, **other}:
                if first.get(name) != other.get(name):
                    raise PlanError(
                        f"the ranks disagree on {name}: rank 0 has {first.get(name)}, "
                        f"rank {rank} has {other.get(name)}"
                    )
        raise PlanError("the ranks hold the same collections in different orders")
