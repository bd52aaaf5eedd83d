"""Saved tables as a model with other sizes needs them."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from distembed.checkpoint.manifest import INDEX_PARTS, Array, Piece
from distembed.checkpoint.reader import CheckpointReader
from distembed.table.index import is_held
from distembed.table.initial import Initial
from distembed.table.transfer import chunks
from distembed.tables import Dynamic
from distembed_kernels.buckets import (
    BUCKET_ROWS,
    bucket_count,
    bucket_start,
    buckets_of,
    hashes,
    nearest_bucket,
)


def grown(array: Array, rows: int, initial: Initial | None = None) -> Array:
    """The array with further rows, which read as `initial` gives them, or as zeros."""
    if initial is not None and array.initial is not None:
        earlier = (*array.initial.earlier, (array.shape[0], *array.initial.draw))
        initial = initial._replace(earlier=earlier if array.has_initial_rows else ())
    further = Piece("", "", (range(array.shape[0], rows), *map(range, array.shape[1:])), 0)
    return replace(array, shape=(rows, *array.shape[1:]), initial=initial, pieces=[*array.pieces, further])


class Move(NamedTuple):
    """Where some of a dynamic table's ids go."""

    sources: Tensor  # rows of the saved table, ascending
    targets: Tensor  # their rows in the new one
    left_out: int


def moves(
    reader: CheckpointReader, array: Array, capacity: int, rows: range, rule: Dynamic
) -> Iterator[Move]:
    """Fills `rows` of a table with a new capacity. A full bucket keeps what its rule would evict last."""

    def candidates(run: range, listed: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        assert array.dynamic is not None
        ids, scores = (reader.read(array, (run, range(array.shape[1])), p, listed) for p in INDEX_PARTS)
        held = array.dynamic.holds(scores) & is_held(scores, rule, array.dynamic.steps)
        worth = scores & 0xFFFFFFFF if rule.evict == "lfu" else scores >> 32
        return listed[held], ids[held], worth[held]

    return _moves(reader, array, capacity, rows, candidates)


def waiting_moves(reader: CheckpointReader, array: Array, capacity: int, rows: range) -> Iterator[Move]:
    """The same for a waiting list."""

    def candidates(run: range, listed: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        ids, scores = reader.read(array, (run, range(2)), rows=listed).unbind(1)
        return listed[scores != 0], ids[scores != 0], scores[scores != 0]

    return _moves(reader, array, capacity, rows, candidates)


def _moves(
    reader: CheckpointReader,
    array: Array,
    capacity: int,
    rows: range,
    candidates: Callable[[range, Tensor], tuple[Tensor, Tensor, Tensor]],  # rows, their ids, their worth
) -> Iterator[Move]:
    """Buckets are in the order of their hashes, so a run of new ones draws on a run of old ones."""
    old_capacity, columns = array.shape[0], range(array.shape[1])
    old_count, count = bucket_count(old_capacity), bucket_count(capacity)
    buckets = range(nearest_bucket(capacity, rows.start), nearest_bucket(capacity, rows.stop))
    for some in chunks(buckets, BUCKET_ROWS * (len(columns) * len(array.parts) + 16)):
        edges = some.start * old_count // count, -(-some.stop * old_count // count)
        old_rows = range(*(bucket_start(old_capacity, edge) for edge in edges))
        kept = torch.empty(3, 0, dtype=torch.int64, device="cpu")
        targets, seen = kept[0], 0
        for run, listed in reader.stored(array, (old_rows, columns)):
            assert listed is not None
            found = torch.stack(candidates(run, listed))
            bucket = buckets_of(found[1], capacity)
            found = found[:, (bucket >= some.start) & (bucket < some.stop)]
            seen += found.shape[1]
            kept, targets = _best(torch.cat([kept, found], 1), capacity)
        if seen:
            sources, order = kept[0].sort()
            yield Move(sources, targets[order], seen - len(sources))


def _best(candidates: Tensor, capacity: int) -> tuple[Tensor, Tensor]:
    """Those that fit, and their rows. Ties go as in an eviction."""
    _, ids, worth = candidates
    buckets = buckets_of(ids, capacity)
    order = torch.from_numpy(np.lexsort(((~hashes(ids)).numpy(), (-worth).numpy(), buckets.numpy())))
    buckets = buckets[order]
    lanes = torch.arange(len(order), device="cpu") - torch.searchsorted(buckets, buckets)
    targets = bucket_start(capacity, buckets) + lanes
    fits = targets < bucket_start(capacity, buckets + 1)
    return candidates[:, order[fits]], targets[fits]
