"""Fills this rank's shards of a table from a checkpoint that has been checked, resizing it if need be."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from distembed.checkpoint.manifest import INDEX_PARTS, Array, Piece
from distembed.checkpoint.reader import CheckpointReader
from distembed.modules.rows import own_shards
from distembed.table.index import is_held
from distembed.table.initial import Initial
from distembed.table.module import TableModule
from distembed.table.table import ShardedTable, TableShard
from distembed.table.transfer import chunks, overlap, read_shard, write
from distembed.tables import Dynamic, TableConfig
from distembed_kernels.buckets import (
    BUCKET_ROWS,
    bucket_count,
    bucket_start,
    buckets_of,
    hashes,
    nearest_bucket,
)


def load_table(reader: CheckpointReader, config: TableConfig, module: Any, parts: Collection[str]) -> None:
    """Loads `parts` of one table into `module`, which is sharded or not.

    A fixed table may have more rows than the saved one, and a dynamic table any capacity.
    """
    array, table = reader.table(config.name), module.table if isinstance(module, TableModule) else None
    shards = table.shards if table else own_shards(config.name, module.weight)
    from_init_fn = []
    if not array.dynamic and (further := range(array.shape[0], module.num_embeddings)):
        array = grow_array(array, further.stop, (table or module).initial)
        for shard in shards if config.init_fn else ():  # `init_fn` cannot be run again for only some rows
            for rows in chunks(overlap(shard.rows, further), len(shard.columns)):
                from_init_fn.append((shard, rows, read_shard(shard, "weight", rows).to("cpu", copy=True)))
    assert array.initial is not None
    if table and array.dynamic:
        with table.loading():
            for shard in shards:
                _load_dynamic(reader, array, table, shard, parts)
            table.clock = array.dynamic.steps
    else:
        for shard in shards:
            (_load_cached if shard.storage.cached else _load_resident)(reader, array, shard, parts)
    for shard, rows, values in from_init_fn:
        write([shard], "weight", values, rows.start, shard.columns.start)
    (table or module).initial = array.initial
    if table:
        table.mark_loaded()


def _load_dynamic(
    reader: CheckpointReader, array: Array, table: ShardedTable, shard: TableShard, parts: Collection[str]
) -> None:
    """Replaces a dynamic shard's ids, scores, waiting list and `parts` with the saved ones.

    Optimizer state that is not among `parts` stays in the rows that keep their ids, and is zeroed in the
    rest.
    """
    index, storage, clock = shard.index, shard.storage, array.dynamic
    assert index is not None and clock is not None
    device, others = table.ranks.device, storage.parts.keys() - set(parts)
    if others:
        old_ids = index.parts["ids"].clone()
        was_held = is_held(index.parts["scores"], index.rule, table.clock)
    if storage.cached:
        _reset_cached(shard, array, parts)
    else:
        for part in parts:
            storage.parts[part].zero_()
    index.clear()

    for rows, values in _saved_dynamic_rows(reader, array, shard, (*parts, *INDEX_PARTS)):
        if index.rule.ttl != clock.ttl:  # a longer life must not bring back rows that had gone
            held = clock.holds(values["scores"])
            rows, values = rows[held], {part: each[held] for part, each in values.items()}
        device_rows = rows.to(device)
        for part in INDEX_PARTS:
            index.parts[part][device_rows] = values.pop(part).to(device)
        if others:
            changed = ~was_held[device_rows] | (old_ids[device_rows] != index.parts["ids"][device_rows])
            values |= {part: each for part, each in storage.take(rows).items() if part in others}
            for part in others:
                values[part][changed] = 0
        storage.put(rows, values)
    index.rebuild()

    if len(index.waiting) and (waiting := reader.manifest.arrays.get(f"waiting/{table.name}")):
        for rows, values in _saved_dynamic_rows(reader, waiting, shard, ["weight"]):
            index.waiting[rows.to(device)] = values["weight"].to(device)


def _saved_dynamic_rows(
    reader: CheckpointReader, array: Array, shard: TableShard, parts: Collection[str]
) -> Iterator[tuple[Tensor, dict[str, Tensor]]]:
    """Yields a dynamic shard's saved rows or waiting ids in chunks, as (rows in the shard, values)."""
    index, columns = shard.index, shard.columns if array.dynamic else range(2)
    assert index is not None
    if index.capacity == array.shape[0]:
        for run, listed in reader.stored_rows(array, (shard.rows, columns)):
            assert listed is not None
            yield listed - shard.rows.start, {p: reader.read(array, (run, columns), p, listed) for p in parts}
        return
    for sources, targets, _ in (
        resizing_moves(reader, array, index.capacity, shard.rows, index.rule)
        if array.dynamic
        else waiting_moves(reader, array, index.capacity, shard.rows)
    ):
        box, (targets, order) = (range(int(sources[0]), int(sources[-1]) + 1), columns), targets.sort()
        yield targets - shard.rows.start, {p: reader.read(array, box, p, sources)[order] for p in parts}


def _load_resident(reader: CheckpointReader, array: Array, shard: TableShard, parts: Collection[str]) -> None:
    """Loads every row of a shard that is held whole on the device."""
    for run in chunks(shard.rows, len(shard.columns) * len(parts)):
        for part in parts:
            values = reader.read(array, (run, shard.columns), part)
            shard.storage.write(part, run.start - shard.rows.start, values)


def _load_cached(reader: CheckpointReader, array: Array, shard: TableShard, parts: Collection[str]) -> None:
    """Loads a shard on `Host` or `SSD`, writing only the rows that the checkpoint stores."""
    _reset_cached(shard, array, parts)
    for run, ids in reader.stored_rows(array, (shard.rows, shard.columns)):
        values = {part: reader.read(array, (run, shard.columns), part, ids) for part in parts}
        rows = torch.arange(run.start, run.stop, device="cpu") if ids is None else ids
        shard.storage.put(rows - shard.rows.start, values)


def _reset_cached(shard: TableShard, array: Array, parts: Collection[str]) -> None:
    """Gives a cached shard's rows the saved `array`'s initial values. State outside `parts` is kept."""
    assert array.initial is not None
    storage, kept = shard.storage, []
    if others := storage.parts.keys() - set(parts):
        written = storage.written()
        written = torch.arange(len(shard.rows), device="cpu") if written is None else written
        for run in chunks(range(len(written)), len(shard.columns)):
            taken = storage.take(rows := written[run.start : run.stop])
            kept.append((rows, {part: taken[part].cpu() for part in others}))
    with torch.inference_mode(False):  # what it allocates must stay writable
        storage.reset(array.initial)
    for rows, values in kept:
        storage.put(rows, values)


def grow_array(array: Array, rows: int, initial: Initial | None = None) -> Array:
    """Returns the array extended to `rows` rows. The new rows read as `initial` gives them, or as zeros."""
    if initial is not None and array.initial is not None:
        earlier = (*array.initial.earlier, (array.shape[0], *array.initial.draw))
        initial = initial._replace(earlier=earlier if array.has_initial_rows else ())
    further = Piece("", "", (range(array.shape[0], rows), *map(range, array.shape[1:])), 0)
    return replace(array, shape=(rows, *array.shape[1:]), initial=initial, pieces=[*array.pieces, further])


class Move(NamedTuple):
    """A chunk of a dynamic table's rows, on their way into a table of another capacity."""

    sources: Tensor  # rows of the saved table, ascending
    targets: Tensor  # their rows in the new one
    left_out: int  # the number of ids that found no room


def resizing_moves(
    reader: CheckpointReader, array: Array, capacity: int, rows: range, rule: Dynamic
) -> Iterator[Move]:
    """Yields the saved rows that go into `rows` of a dynamic table with a new `capacity`.

    A bucket that overflows keeps the rows that `rule` would evict last.
    """

    def candidates(run: range, listed: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the unexpired rows among `listed`, their ids, and their priority to stay."""
        assert array.dynamic is not None
        ids, scores = (reader.read(array, (run, range(array.shape[1])), p, listed) for p in INDEX_PARTS)
        held = array.dynamic.holds(scores) & is_held(scores, rule, array.dynamic.steps)
        priority = scores & 0xFFFFFFFF if rule.evict == "lfu" else scores >> 32
        return listed[held], ids[held], priority[held]

    return _rehash(reader, array, capacity, rows, candidates)


def waiting_moves(reader: CheckpointReader, array: Array, capacity: int, rows: range) -> Iterator[Move]:
    """Yields the saved waiting-list entries that go into `rows` of a dynamic table with a new `capacity`."""

    def candidates(run: range, listed: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the occupied rows among `listed`, their ids, and their priority to stay."""
        ids, scores = reader.read(array, (run, range(2)), rows=listed).unbind(1)
        return listed[scores != 0], ids[scores != 0], scores[scores != 0]

    return _rehash(reader, array, capacity, rows, candidates)


def _rehash(
    reader: CheckpointReader,
    array: Array,
    capacity: int,
    rows: range,
    candidates: Callable[[range, Tensor], tuple[Tensor, Tensor, Tensor]],  # rows, ids and priorities
) -> Iterator[Move]:
    """Rehashes the saved rows that `candidates` picks into the buckets of the new capacity.

    Buckets are in the order of their hashes, so a range of new buckets needs only a range of old ones.
    """
    old_capacity, columns = array.shape[0], range(array.shape[1])
    old_count, count = bucket_count(old_capacity), bucket_count(capacity)
    buckets = range(nearest_bucket(capacity, rows.start), nearest_bucket(capacity, rows.stop))
    for some in chunks(buckets, BUCKET_ROWS * (len(columns) * len(array.parts) + 16)):
        edges = some.start * old_count // count, -(-some.stop * old_count // count)
        old_rows = range(*(bucket_start(old_capacity, edge) for edge in edges))
        kept = torch.empty(3, 0, dtype=torch.int64, device="cpu")
        targets, seen = kept[0], 0
        for run, listed in reader.stored_rows(array, (old_rows, columns)):
            assert listed is not None
            found = torch.stack(candidates(run, listed))
            bucket = buckets_of(found[1], capacity)
            found = found[:, (bucket >= some.start) & (bucket < some.stop)]
            seen += found.shape[1]
            kept, targets = _fit_into_buckets(torch.cat([kept, found], 1), capacity)
        if seen:
            sources, order = kept[0].sort()
            yield Move(sources, targets[order], seen - len(sources))


def _fit_into_buckets(candidates: Tensor, capacity: int) -> tuple[Tensor, Tensor]:
    """Keeps the candidates `[3, n]` (row, id, priority) that fit their buckets. Returns them and their new
    rows.

    Ties are broken as in an eviction.
    """
    _, ids, priority = candidates
    buckets = buckets_of(ids, capacity)
    order = torch.from_numpy(np.lexsort(((~hashes(ids)).numpy(), (-priority).numpy(), buckets.numpy())))
    buckets = buckets[order]
    lanes = torch.arange(len(order), device="cpu") - torch.searchsorted(buckets, buckets)
    targets = bucket_start(capacity, buckets) + lanes
    fits = targets < bucket_start(capacity, buckets + 1)
    return candidates[:, order[fits]], targets[fits]
