"""`pipeline`, which overlaps the next batches' device copies and input dists with the current step."""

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
    """A batch that has been read ahead and copied to the device, with the lookups prefetched for it."""

    side: SideStream
    batch: Any = None
    ended: bool = False  # on this rank
    error: Exception | None = None  # the loader's, which also ends this rank's batches
    tensors: list[Tensor] = dataclasses.field(default_factory=list)
    sparse: list[Any] = dataclasses.field(default_factory=list)  # the batch's `KeyedJaggedTensor`s
    started: list[tuple[TableCollection, Offer | None, Prefetched]] = dataclasses.field(default_factory=list)
    ended_on: np.ndarray | None = None  # [ranks] whose batches have ended, once the headers have been read


class _ReadAhead:
    """The batches read from an iterator but not yet yielded, kept for the next `pipeline` over it."""

    def __init__(self) -> None:
        self.stages: deque[_Stage] = deque()  # of the pipeline that now reads the iterator
        self.leftovers: deque[_Stage] = deque()  # left unused by an earlier pipeline
        self.owner: object = None

    def take_over(self, owner: object) -> None:
        """Hands the iterator to the pipeline `owner`, and moves unused stages to `leftovers`."""
        unused = [stage for stage in self.stages if not stage.ended or stage.error is not None]
        self.leftovers.extendleft(reversed(unused))
        self.stages, self.owner = deque(), owner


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

    def __init__(self, model: nn.Module, batches: Iterable[Any], stop_at_shortest: bool) -> None:
        found = find_collections(model).values()
        self._collections = [c for c in dict.fromkeys(found) if isinstance(c, TableCollection) and c.plan]
        self._batches, self._ranks, self._stop_at_shortest = iter(batches), ranks_of(model), stop_at_shortest
        self._ahead = _read_ahead_of(self._batches) if isinstance(batches, Iterator) else _ReadAhead()
        placed: Iterable[Any] = chain(self._collections, model.parameters(), model.buffers())
        self._device = next((each.device for each in placed), torch.device("cpu"))
        self._pairs: list[tuple[int, int]] | None = None  # collection, position among a batch's `sparse`
        # A DataLoader pins every batch anew, so its batches need no copy of ours on their way to the device.
        self._loader_pins_each_batch = isinstance(batches, DataLoader) and batches.pin_memory

    def run(self) -> Generator[Any, None, None]:
        """Yields each batch while the next one's ids are sent, and the one after that is bucketed."""
        self._ahead.take_over(owner := object())
        stages, steps = self._ahead.stages, 0
        while True:
            # Copies and routing come first: the side stream then waits for ids, behind the last gradients.
            while len(stages) <= _AHEAD and not (stages and stages[-1].ended):
                stages.append(self._start_next_stage())
            stage = stages[0]
            if (ended := self._send_ids(stage)).any():
                break
            # A header is read a step after it was sent, when the device has that step to work on.
            if not self._send_ids(stages[1]).any():
                for collection, _, prefetched in stages[2].started:
                    collection.after_output_dist(prefetched.send_headers)
            for _, _, prefetched in stages[1].started:
                prefetched.fill_caches()
            yield from self._yield_with_offers(stages.popleft())
            if self._ahead.owner is not owner:
                raise RuntimeError("a later pipeline has taken over this one's iterator; go on with that one")
            steps += 1
        error = stages.popleft().error if stage.ended else None
        if self._stop_at_shortest:  # a loader's error on one rank must not look like the end of its data
            return self._ranks.raise_on_all_ranks(error)
        if error is not None:
            raise error
        if not ended.all():
            raise InputError(
                f"the batches of rank {int(ended.argmax())} ended after {steps} steps, but rank "
                f"{int(ended.argmin())} has more; give every rank as many, with empty ones if need be, or "
                'pass uneven="stop"'
            )

    def _yield_with_offers(self, stage: _Stage) -> Iterator[Any]:
        """Yields the stage's batch once, while each collection holds an `Offer` of its prefetched lookup."""
        stage.side.hand_over(stage.tensors)
        offers = [
            (collection, offer)
            for collection, offer, prefetched in stage.started
            if offer is not None and _every_rank_had_input(prefetched)
        ]
        for collection, offer in offers:
            collection.add_offer(offer)
        try:
            yield stage.batch
        finally:
            for collection, offer in offers:
                collection.remove_offer(offer)
            for collection in self._collections:
                collection.cancel_callbacks()

    def _start_next_stage(self) -> _Stage:
        """Reads the next batch, copies it to the device and starts its lookups.

        The end of the batches, or the loader's exception, is recorded in the stage and not raised.
        """
        stage = _Stage(SideStream(self._device))
        try:
            stage.batch = map_leaves(
                self._next_batch(), lambda each, path: self._copy_leaf(stage, each, path)
            )
        except StopIteration:
            stage.ended = True
        except Exception as error:  # it belongs after the batches before it, and the other ranks must hear
            stage.ended, stage.error = True, error
        stage.side.mark_done()

        pairs = self._pairs = self._agree_on_prefetches(stage) if self._pairs is None else self._pairs
        for number, position in pairs:
            collection, features = self._collections[number], stage.sparse[position : position + 1]
            if stage.ended or not (features and collection.can_look_up(features[0])):
                if not collection.exchanges:
                    continue
                features = [Status.ENDED if stage.ended else Status.ABSENT]
            prefetched = collection.start_prefetch(features[0], check_call_order=len(pairs) > 1)
            offer = collection.make_offer(features[0], prefetched) if is_batch(features[0]) else None
            stage.started.append((collection, offer, prefetched))
        return stage

    def _next_batch(self) -> Any:
        """Returns a batch that an earlier pipeline left unused, or else the iterator's next."""
        if not self._ahead.leftovers:
            return next(self._batches)
        left = self._ahead.leftovers.popleft()
        if left.error is not None:
            raise left.error
        left.side.hand_over(left.tensors)
        return left.batch

    def _copy_leaf(self, stage: _Stage, value: Any, path: Path) -> Any:
        """Returns a copy of one leaf of a batch, with its tensors on the device and listed in `stage`."""

        def copy_tensor(tensor: Tensor) -> Tensor:
            """Copies a tensor to the device, unless it is there already and requires a gradient."""
            if tensor.requires_grad and tensor.device == self._device:  # the caller may want its `grad`
                stage.side.copy_to_device(tensor.new_empty(0))  # orders the side stream after its writes
                stage.tensors.append(tensor)
            else:
                grad_mode = torch.is_grad_enabled()
                with torch.inference_mode(False), torch.set_grad_enabled(grad_mode):  # so that edits show
                    stage.tensors.append(
                        stage.side.copy_to_device(tensor, is_never_overwritten=self._loader_pins_each_batch)
                    )
            return stage.tensors[-1]

        if isinstance(value, Tensor):
            return copy_tensor(value)
        if is_batch(value):
            stage.sparse.append(copy_batch(value, copy_tensor))
            return stage.sparse[-1]
        if isinstance(value, Container):
            return value._map(copy_tensor)
        try:
            return value if is_constant(value) else copy.deepcopy(value)
        except TypeError:  # such as an open file, which is no buffer of the loader's
            return value

    def _agree_on_prefetches(self, first: _Stage) -> list[tuple[int, int]]:
        """Returns the pairs (collection's index, index in `first.sparse`) to prefetch. A collective.

        Every rank must start the same lookups, so the pairs that fit any rank's first batch hold for all.
        """
        mine = [
            (number, position)
            for number, collection in enumerate(self._collections)
            for position, features in enumerate(first.sparse)
            if collection.can_look_up(features)
        ]
        everyone = self._ranks.all_gather_json(mine, "the start of a pipeline")
        return sorted({(number, position) for each in everyone for number, position in each})

    def _send_ids(self, stage: _Stage) -> np.ndarray:
        """Starts sending a stage's ids. Returns a bool `[ranks]`, true for ranks that are out of batches."""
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


def _every_rank_had_input(prefetched: Prefetched) -> bool:
    """Whether every rank's batch had this lookup's keys. If not, all ranks discard the prefetch."""
    statuses = prefetched.call.input_dist.statuses if isinstance(prefetched.call, ShardedCall) else None
    return statuses is None or Status.ABSENT not in statuses
