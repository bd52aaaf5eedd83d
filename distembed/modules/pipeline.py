"""`pipeline`: the next batches' copies and input dists run beside the current step."""

import copy
import dataclasses
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from distembed.errors import InputError
from distembed.jagged import is_batch
from distembed.jagged.container import Container
from distembed.lookup.input_dist import Status
from distembed.lookup.inputs import copy_batch
from distembed.lookup.prefetch import Prefetched, SideStream
from distembed.lookup.sharded import ShardedCall
from distembed.modules.collection import Offer, TableCollection
from distembed.modules.wrapped import ranks_of
from distembed.tables import find_collections

T = TypeVar("T")
_AHEAD = 2  # batches: the ids of the next are on their way, and the header of the one after


def pipeline(model: nn.Module, batches: Iterable[T]) -> Iterator[T]:
    """Yields each batch on the model's device, with its ids already on their way to their tables.

    A batch is a `KeyedJaggedTensor`, or tuples, lists, dicts and dataclasses that hold some. Every rank
    iterates, and all raise `InputError` if their batches end at different steps. It reads two batches ahead
    and yields copies, so a loader may reuse its buffers.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"pipeline takes the model first, not a {type(model).__name__}")
    return _Pipeline(model, iter(batches)).run()


@dataclasses.dataclass
class _Stage:
    """A batch that has been read ahead."""

    side: SideStream
    batch: Any = None
    ended: bool = False  # on this rank
    error: Exception | None = None  # the loader's, which also ends this rank's batches
    tensors: list[Tensor] = dataclasses.field(default_factory=list)
    sparse: list[Any] = dataclasses.field(default_factory=list)  # its `KeyedJaggedTensor`s
    started: list[tuple[TableCollection, Offer | None, Prefetched]] = dataclasses.field(default_factory=list)
    ended_on: np.ndarray | None = None  # [ranks], once their headers have been read


class _Pipeline:
    def __init__(self, model: nn.Module, batches: Iterator[Any]) -> None:
        found = find_collections(model).values()
        self._collections = [c for c in dict.fromkeys(found) if isinstance(c, TableCollection) and c.plan]
        self._batches, self._ranks = batches, ranks_of(model)
        placed: Iterable[Any] = chain(self._collections, model.parameters(), model.buffers())
        self._device = next((each.device for each in placed), torch.device("cpu"))
        self._readers: list[tuple[int, int]] | None = None  # collection, position among a batch's `sparse`

    def run(self) -> Iterator[Any]:
        ahead, steps = deque([self._start()]), 0
        while True:
            # A header is read a whole step after it was sent, when the device has that step to work on.
            while len(ahead) <= _AHEAD and not self._send_ids(ahead[-1]).any():
                ahead.append(self._start())
            stage = ahead.popleft()
            if (ended := self._send_ids(stage)).any():
                break
            for _, _, prefetched in ahead[0].started:
                prefetched.fill_caches()
            stage.side.hand_over(stage.tensors)
            offers = [
                (collection, offer)
                for collection, offer, prefetched in stage.started
                if offer is not None and _reached_all_ranks(prefetched)
            ]
            for collection, offer in offers:
                collection.present(offer)
            try:
                yield stage.batch
            finally:
                for collection, offer in offers:
                    collection.withdraw(offer)
            steps += 1
        if stage.error is not None:
            raise stage.error
        if not ended.all():
            raise InputError(
                f"the batches of rank {int(ended.argmax())} ended after {steps} steps, but rank "
                f"{int(ended.argmin())} has more; give every rank as many, with empty ones if need be"
            )

    def _start(self) -> _Stage:
        """Reads a batch, copies it to the device, routes it and sends its headers."""
        stage = _Stage(SideStream(self._device))

        def copy_in(tensor: Tensor) -> Tensor:
            if tensor.requires_grad and tensor.device == self._device:  # the caller may want its `grad`
                stage.side.copy_in(tensor.new_empty(0))  # orders the side stream after its writes
                stage.tensors.append(tensor)
            else:
                grad_mode = torch.is_grad_enabled()
                with torch.inference_mode(False), torch.set_grad_enabled(grad_mode):  # so that edits show
                    stage.tensors.append(stage.side.copy_in(tensor))
            return stage.tensors[-1]

        try:
            stage.batch = _copy(next(self._batches), copy_in, stage.sparse)
        except StopIteration:
            stage.ended = True
        except Exception as error:  # it belongs after the batches before it, and the other ranks must hear
            stage.ended, stage.error = True, error
        stage.side.mark_done()

        readers = self._readers = self._agree_on_readers(stage) if self._readers is None else self._readers
        for number, position in readers:
            collection, features = self._collections[number], stage.sparse[position : position + 1]
            if stage.ended or not (features and collection.reads(features[0])):
                if not collection.exchanges:
                    continue
                features = [Status.ENDED if stage.ended else Status.ABSENT]
            prefetched = collection.start_early(features[0], one_of_several=len(readers) > 1)
            offer = collection.make_offer(features[0], prefetched) if is_batch(features[0]) else None
            stage.started.append((collection, offer, prefetched))
        return stage

    def _agree_on_readers(self, first: _Stage) -> list[tuple[int, int]]:
        """Every rank must start the same calls, so the first batches settle them for all the rest."""
        mine = [
            (number, position)
            for number, collection in enumerate(self._collections)
            for position, features in enumerate(first.sparse)
            if collection.reads(features)
        ]
        everyone = self._ranks.all_gather_json(mine, "the start of a pipeline")
        return sorted({(number, position) for each in everyone for number, position in each})

    def _send_ids(self, stage: _Stage) -> np.ndarray:
        """Returns which ranks' batches had ended."""
        if stage.ended_on is None:
            for _, _, prefetched in stage.started:
                prefetched.send_ids()
                call = prefetched.call
                if isinstance(call, ShardedCall) and call.lookup.tables.ranks == self._ranks:
                    assert call.input_dist.statuses is not None
                    stage.ended_on = call.input_dist.statuses == Status.ENDED
        if stage.ended_on is None:  # no header carried the news
            stage.ended_on = self._ranks.all_gather_number(stage.ended, "a pipeline's next batch") > 0
        return stage.ended_on


def _reached_all_ranks(prefetched: Prefetched) -> bool:
    """If not, the forward starts afresh on every rank."""
    statuses = prefetched.call.input_dist.statuses if isinstance(prefetched.call, ShardedCall) else None
    return statuses is None or not (statuses == Status.ABSENT).any()


def _copy(value: Any, copy_tensor: Callable[[Tensor], Tensor], sparse: list[Any]) -> Any:
    """The same structure around copies of its tensors. `sparse` gains the `KeyedJaggedTensor`s in it."""

    def visit(inner: Any) -> Any:
        return _copy(inner, copy_tensor, sparse)

    if isinstance(value, Tensor):
        return copy_tensor(value)
    if is_batch(value):
        sparse.append(copy_batch(value, copy_tensor))
        return sparse[-1]
    if isinstance(value, Container):
        return value._map(copy_tensor)
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(map(visit, value))
    if isinstance(value, tuple | list):
        return type(value)(map(visit, value))
    if isinstance(value, Mapping):
        items = {key: visit(inner) for key, inner in value.items()}
        if isinstance(value, dict):  # keeps a subclass and its attributes
            twin = copy.copy(value)
            twin.update(items)
            return twin
        return type(value)(items)  # type: ignore[call-arg]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        record = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(record, field.name, visit(getattr(value, field.name)))  # it may be frozen
        return record
    return value
