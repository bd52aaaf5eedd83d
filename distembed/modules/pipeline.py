"""`pipeline`: the next batches' copies and input dists run beside the current step."""

import copy
import dataclasses
import sys
import weakref
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from itertools import chain
from typing import Any, Literal, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from distembed.errors import InputError
from distembed.jagged import is_batch
from distembed.jagged.container import Container
from distembed.lookup.input_dist import Status
from distembed.lookup.inputs import copy_batch
from distembed.lookup.prefetch import Prefetched, SideStream
from distembed.lookup.sharded import ShardedCall
from distembed.modules.collection import Offer, TableCollection
from distembed.modules.nested import Path, is_constant, map_leaves
from distembed.modules.wrapped import ranks_of
from distembed.tables import find_collections

T = TypeVar("T")
_AHEAD = 2  # batches: the ids of the next are on their way, and the one after is routed


def pipeline(
    model: nn.Module, batches: Iterable[T], *, uneven: Literal["raise", "stop"] = "raise"
) -> Iterator[T]:
    """Yields each batch on the model's device, with its ids already on their way to their tables.

    Every rank iterates. It reads two batches ahead and yields copies, so a loader may reuse its buffers. If
    the loop is left early, the next pipeline over the same iterator yields those two first.

    Args:
        model: A module that holds sharded collections.
        batches: Each is a `KeyedJaggedTensor`, or tuples, lists, dicts and objects that hold some.
        uneven: What to do if the ranks' batches end at different steps: all raise, or all stop there.

    Raises:
        InputError: On every rank, if their batches end at different steps and `uneven` is "raise".

    Example:
        for features, labels in de.pipeline(model, loader):
            criterion(model(features), labels).backward()
            optimizer.step()
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"pipeline takes the model first, not a {type(model).__name__}")
    if uneven not in ("raise", "stop"):
        raise ValueError(f"uneven is {uneven!r}, expected 'raise' or 'stop'")
    return _Pipeline(model, batches, uneven == "stop").run()


@dataclasses.dataclass
class _Stage:
    """A batch that has been read ahead."""

    side: SideStream
    batch: Any = None
    ended: bool = False  # on this rank
    error: Exception | None = None  # the loader's, which also ends this rank's batches
    tensors: list[Tensor] = dataclasses.field(default_factory=list)
    sparse: list[Any] = dataclasses.field(default_factory=list)  # the batch's `KeyedJaggedTensor`s
    started: list[tuple[TableCollection, Offer | None, Prefetched]] = dataclasses.field(default_factory=list)
    ended_on: np.ndarray | None = None  # [ranks] whose batches have ended, once the headers have been read


class _ReadAhead:
    """The batches that were taken from an iterator and not yet yielded, which outlive their pipeline."""

    def __init__(self) -> None:
        self.stages: deque[_Stage] = deque()  # of the pipeline that now reads the iterator
        self.left: deque[_Stage] = deque()  # left unused by an earlier pipeline
        self.reader: object = None

    def take_over(self, reader: object) -> None:
        """Makes `reader` the iterator's pipeline, and queues for it what the last one left unused."""
        unused = [stage for stage in self.stages if not stage.ended or stage.error is not None]
        self.left.extendleft(reversed(unused))
        self.stages, self.reader = deque(), reader


_read_ahead: dict[int, tuple[Any, _ReadAhead]] = {}  # by an iterator's id, with a reference to it


def _read_ahead_of(iterator: Iterator[Any]) -> _ReadAhead:
    """Returns the `_ReadAhead` that all pipelines over this iterator share."""
    # Built-in iterators take no weak reference, so they are held until nobody else holds them.
    for key, entry in list(_read_ahead.items()):
        if not isinstance(entry[0], weakref.ref) and sys.getrefcount(entry[0]) <= 2:
            del _read_ahead[key]
    if (key := id(iterator)) not in _read_ahead:
        try:
            held: Any = weakref.ref(iterator, lambda _: _read_ahead.pop(key, None))
        except TypeError:
            held = iterator
        _read_ahead[key] = held, _ReadAhead()
    return _read_ahead[key][1]


class _Pipeline:
    """The state of one call of `pipeline`."""

    def __init__(self, model: nn.Module, batches: Iterable[Any], stops_early: bool) -> None:
        found = find_collections(model).values()
        self._collections = [c for c in dict.fromkeys(found) if isinstance(c, TableCollection) and c.plan]
        self._batches, self._ranks, self._stops_early = iter(batches), ranks_of(model), stops_early
        self._ahead = _read_ahead_of(self._batches) if isinstance(batches, Iterator) else _ReadAhead()
        placed: Iterable[Any] = chain(self._collections, model.parameters(), model.buffers())
        self._device = next((each.device for each in placed), torch.device("cpu"))
        self._readers: list[tuple[int, int]] | None = None  # collection, position among a batch's `sparse`
        # A DataLoader pins every batch anew, so its batches need no copy of ours on their way to the device.
        self._pins_anew = isinstance(batches, DataLoader) and batches.pin_memory

    def run(self) -> Generator[Any, None, None]:
        """Yields the batches. Meanwhile the next one's ids travel, and the one after that is routed."""
        self._ahead.take_over(reader := object())
        stages, steps = self._ahead.stages, 0
        while True:
            # Copies and routing come first: the side stream then waits for ids, behind the last gradients.
            while len(stages) <= _AHEAD and not (stages and stages[-1].ended):
                stages.append(self._start())
            stage = stages[0]
            if (ended := self._send_ids(stage)).any():
                break
            # A header is read a step after it was sent, when the device has that step to work on.
            if not self._send_ids(stages[1]).any():
                for collection, _, prefetched in stages[2].started:
                    collection.after_output_dist(prefetched.send_headers)
            for _, _, prefetched in stages[1].started:
                prefetched.fill_caches()
            yield from self._offer(stages.popleft())
            if self._ahead.reader is not reader:
                raise RuntimeError("a later pipeline has taken over this one's iterator; go on with that one")
            steps += 1
        error = stages.popleft().error if stage.ended else None
        if self._stops_early:  # a loader's error on one rank must not look like the end of its data
            return self._ranks.raise_first(error)
        if error is not None:
            raise error
        if not ended.all():
            raise InputError(
                f"the batches of rank {int(ended.argmax())} ended after {steps} steps, but rank "
                f"{int(ended.argmin())} has more; give every rank as many, with empty ones if need be, or "
                'pass uneven="stop"'
            )

    def _offer(self, stage: _Stage) -> Iterator[Any]:
        """Yields the batch, while each collection knows which call has been started on it."""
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
            for collection in self._collections:
                collection.cancel_callbacks()

    def _start(self) -> _Stage:
        """Reads a batch, copies it to the device and routes it."""
        stage = _Stage(SideStream(self._device))
        try:
            stage.batch = map_leaves(self._next_batch(), lambda each, path: self._copy(stage, each, path))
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

    def _next_batch(self) -> Any:
        """Returns a batch that an earlier pipeline left unused, or else the iterator's next."""
        if not self._ahead.left:
            return next(self._batches)
        left = self._ahead.left.popleft()
        if left.error is not None:
            raise left.error
        left.side.hand_over(left.tensors)
        return left.batch

    def _copy(self, stage: _Stage, value: Any, path: Path) -> Any:
        """Copies one of a batch's leaves, with its tensors on the device, and notes those in `stage`."""

        def copy_in(tensor: Tensor) -> Tensor:
            """Returns the tensor copied to the device on the side stream, and notes it in `stage`. One that
            is already there and requires a gradient is not copied.
            """
            if tensor.requires_grad and tensor.device == self._device:  # the caller may want its `grad`
                stage.side.copy_in(tensor.new_empty(0))  # orders the side stream after its writes
                stage.tensors.append(tensor)
            else:
                grad_mode = torch.is_grad_enabled()
                with torch.inference_mode(False), torch.set_grad_enabled(grad_mode):  # so that edits show
                    stage.tensors.append(stage.side.copy_in(tensor, never_refilled=self._pins_anew))
            return stage.tensors[-1]

        if isinstance(value, Tensor):
            return copy_in(value)
        if is_batch(value):
            stage.sparse.append(copy_batch(value, copy_in))
            return stage.sparse[-1]
        if isinstance(value, Container):
            return value._map(copy_in)
        try:
            return value if is_constant(value) else copy.deepcopy(value)
        except TypeError:  # such as an open file, which is no buffer of the loader's
            return value

    def _agree_on_readers(self, first: _Stage) -> list[tuple[int, int]]:
        """Returns which collection reads which `KeyedJaggedTensor`, as pairs of positions. A collective.

        Every rank must start the same calls, so the first batches settle them for all the rest.
        """
        mine = [
            (number, position)
            for number, collection in enumerate(self._collections)
            for position, features in enumerate(first.sparse)
            if collection.reads(features)
        ]
        everyone = self._ranks.all_gather_json(mine, "the start of a pipeline")
        return sorted({(number, position) for each in everyone for number, position in each})

    def _send_ids(self, stage: _Stage) -> np.ndarray:
        """Starts to send a stage's ids. Returns a bool `[ranks]`, true where the batches had ended."""
        if stage.ended_on is None:
            for _, _, prefetched in stage.started:
                prefetched.send_headers()  # unless a forward has
            for _, _, prefetched in stage.started:
                prefetched.send_ids()
                call = prefetched.call
                if isinstance(call, ShardedCall) and call.lookup.tables.ranks == self._ranks:
                    assert call.input_dist.statuses is not None
                    stage.ended_on = np.array(call.input_dist.statuses) == Status.ENDED
        if stage.ended_on is None:  # no header carried the news
            stage.ended_on = self._ranks.all_gather_number(stage.ended, "a pipeline's next batch") > 0
        return stage.ended_on


def _reached_all_ranks(prefetched: Prefetched) -> bool:
    """Whether every rank had a batch for this call. If not, the forward starts afresh on every rank."""
    statuses = prefetched.call.input_dist.statuses if isinstance(prefetched.call, ShardedCall) else None
    return statuses is None or Status.ABSENT not in statuses
