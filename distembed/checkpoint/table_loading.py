"""Fills this rank's shards of a table from a checked checkpoint, resizing the table if need be. An `Array` is
a saved tensor, and `parts` names what to load of it: `weight`, and the optimizer moments `first` and
`second`. A dynamic table hashes each id to a *bucket* of adjacent rows. With `admit_after`, it has a second
hash table of the same capacity, whose *admission counters* count the ids that have no row yet.
"""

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
    if not array.dynamic and (added_rows := range(array.shape[0], module.num_embeddings)):
        array = grow_array(array, added_rows.stop, (table or module).initial)
        for shard in shards if config.init_fn else ():  # `init_fn` cannot be run again for only some rows
            for rows in chunks(overlap(shard.rows, added_rows), len(shard.columns)):
                from_init_fn.append((shard, rows, read_shard(shard, "weight", rows).to("cpu", copy=True)))
    assert array.initial is not None
    if table and array.dynamic:
        with table.loading():
            for shard in shards:
                _load_dynamic(reader, array, table, shard, parts)
            table.clock = array.dynamic.steps
    else:
        for shard in shards:
            (_load_cached if shard.storage.cached else _load_uncached)(reader, array, shard, parts)
    for shard, rows, values in from_init_fn:
        write([shard], "weight", values, rows.start, shard.columns.start)
    (table or module).initial = array.initial
    if table:
        table.mark_loaded()


def _load_dynamic(
    reader: CheckpointReader, array: Array, table: ShardedTable, shard: TableShard, parts: Collection[str]
) -> None:
    """Replaces a dynamic shard's ids, eviction scores, admission counters and `parts` with the saved ones.

    Optimizer state that is not among `parts` is kept for rows whose id is unchanged, and zeroed for the rest.
    """
    index, storage, clock = shard.index, shard.storage, array.dynamic
    assert index is not None and clock is not None
    device, unloaded_parts = table.ranks.device, storage.parts.keys() - set(parts)
    if unloaded_parts:
        old_ids = index.parts["ids"].clone()
        was_held = is_held(index.parts["scores"], index.rule, table.clock)
    if storage.cached:
        _reset_cached(shard, array, parts)
    else:
        for part in parts:
            storage.parts[part].zero_()
    index.clear()

    for rows, values in _read_dynamic_rows(reader, array, shard, (*parts, *INDEX_PARTS)):
        if index.rule.ttl != clock.ttl:  # a longer life must not bring back rows that had gone
            held = clock.is_live(values["scores"])
            rows, values = rows[held], {part: each[held] for part, each in values.items()}
        device_rows = rows.to(device)
        for part in INDEX_PARTS:
            index.parts[part][device_rows] = values.pop(part).to(device)
        if unloaded_parts:
            changed = ~was_held[device_rows] | (old_ids[device_rows] != index.parts["ids"][device_rows])
            values |= {part: each for part, each in storage.take(rows).items() if part in unloaded_parts}
            for part in unloaded_parts:
                values[part][changed] = 0
        storage.put(rows, values)
    index.rebuild()

    if len(index.waiting) and (waiting := reader.manifest.arrays.get(f"waiting/{table.name}")):
        for rows, values in _read_dynamic_rows(reader, waiting, shard, ["weight"]):
            index.waiting[rows.to(device)] = values["weight"].to(device)


def _read_dynamic_rows(
    reader: CheckpointReader, array: Array, shard: TableShard, parts: Collection[str]
) -> Iterator[tuple[Tensor, dict[str, Tensor]]]:
    """Yields `(row numbers within the shard, {part: values})` chunks of a dynamic shard's saved rows, or of
    its admission counters if `array` holds those. They are rehashed if the table's capacity has changed.
    """
    index, columns = shard.index, shard.columns if array.dynamic else range(2)
    assert index is not None
    if index.capacity == array.shape[0]:
        for row_range, row_numbers in reader.stored_rows(array, (shard.rows, columns)):
            assert row_numbers is not None
            yield (
                row_numbers - shard.rows.start,
                {p: reader.read(array, (row_range, columns), p, row_numbers) for p in parts},
            )
        return
    for old_rows, new_rows, _ in (
        rehash_rows(reader, array, index.capacity, shard.rows, index.rule)
        if array.dynamic
        else rehash_admission_counters(reader, array, index.capacity, shard.rows)
    ):
        box, (new_rows, order) = (range(int(old_rows[0]), int(old_rows[-1]) + 1), columns), new_rows.sort()
        yield new_rows - shard.rows.start, {p: reader.read(array, box, p, old_rows)[order] for p in parts}


def _load_uncached(reader: CheckpointReader, array: Array, shard: TableShard, parts: Collection[str]) -> None:
    """Loads `parts` of every row of a shard that is held whole on the device."""
    for row_range in chunks(shard.rows, len(shard.columns) * len(parts)):
        for part in parts:
            values = reader.read(array, (row_range, shard.columns), part)
            shard.storage.write(part, row_range.start - shard.rows.start, values)


def _load_cached(reader: CheckpointReader, array: Array, shard: TableShard, parts: Collection[str]) -> None:
    """Loads a shard on `Host` or `SSD`, writing only the rows that the checkpoint stores."""
    _reset_cached(shard, array, parts)
    for row_range, ids in reader.stored_rows(array, (shard.rows, shard.columns)):
        values = {part: reader.read(array, (row_range, shard.columns), part, ids) for part in parts}
        rows = torch.arange(row_range.start, row_range.stop, device="cpu") if ids is None else ids
        shard.storage.put(rows - shard.rows.start, values)


def _reset_cached(shard: TableShard, array: Array, parts: Collection[str]) -> None:
    """Resets every row of a shard on `Host` or `SSD` to its initial value, as the saved `array` defines it.

    Optimizer state that is not among `parts` is kept.
    """
    assert array.initial is not None
    storage, kept = shard.storage, []
    if unloaded_parts := storage.parts.keys() - set(parts):
        written = storage.written()
        written = torch.arange(len(shard.rows), device="cpu") if written is None else written
        for row_range in chunks(range(len(written)), len(shard.columns)):
            taken = storage.take(rows := written[row_range.start : row_range.stop])
            kept.append((rows, {part: taken[part].cpu() for part in unloaded_parts}))
    with torch.inference_mode(False):  # what it allocates must stay writable
        storage.reset(array.initial)
    for rows, values in kept:
        storage.put(rows, values)


def grow_array(array: Array, num_rows: int, initial: Initial | None = None) -> Array:
    """Returns the array extended to `num_rows`. New rows read as `initial` generates them, or as zeros."""
    if initial is not None and array.initial is not None:
        earlier = (*array.initial.earlier, (array.shape[0], *array.initial.draw))
        initial = initial._replace(earlier=earlier if array.has_initial_rows else ())
    further = Piece("", "", (range(array.shape[0], num_rows), *map(range, array.shape[1:])), 0)
    return replace(
        array, shape=(num_rows, *array.shape[1:]), initial=initial, pieces=[*array.pieces, further]
    )


class RehashedRows(NamedTuple):
    """Maps a chunk of a saved dynamic table's row numbers to those in a table of another capacity."""

    old_rows: Tensor  # rows of the saved table, ascending
    new_rows: Tensor  # their rows in the new one
    num_dropped: int  # ids that found no room in their bucket


def rehash_rows(
    reader: CheckpointReader, array: Array, capacity: int, target_range: range, rule: Dynamic
) -> Iterator[RehashedRows]:
    """Rehashes a saved dynamic table's unexpired ids for a table of `capacity` rows. Yields, in chunks, the
    old and new row numbers of the ids that land in the new table's rows `target_range`.

    A bucket that overflows keeps the ids that `rule` would evict last.
    """

    def read_candidates(row_range: range, row_numbers: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the row numbers, ids and priorities of the unexpired rows; the highest priorities stay."""
        assert array.dynamic is not None
        ids, scores = (
            reader.read(array, (row_range, range(array.shape[1])), p, row_numbers) for p in INDEX_PARTS
        )
        held = array.dynamic.is_live(scores) & is_held(scores, rule, array.dynamic.steps)
        priority = scores & 0xFFFFFFFF if rule.evict == "lfu" else scores >> 32
        return row_numbers[held], ids[held], priority[held]

    return _rehash(reader, array, capacity, target_range, read_candidates)


def rehash_admission_counters(
    reader: CheckpointReader, array: Array, capacity: int, target_range: range
) -> Iterator[RehashedRows]:
    """Rehashes the saved admission counters, `array`, for a table of `capacity` rows. Yields, in chunks, the
    old and new row numbers of the counters that land in the new table's rows `target_range`.

    A bucket that overflows keeps the most recently seen ids.
    """

    def read_candidates(row_range: range, row_numbers: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the row numbers, ids and scores of the counters in use; the highest scores stay."""
        ids, scores = reader.read(array, (row_range, range(2)), rows=row_numbers).unbind(1)
        return row_numbers[scores != 0], ids[scores != 0], scores[scores != 0]

    return _rehash(reader, array, capacity, target_range, read_candidates)


def _rehash(
    reader: CheckpointReader,
    array: Array,
    capacity: int,
    target_range: range,
    read_candidates: Callable[[range, Tensor], tuple[Tensor, Tensor, Tensor]],  # rows, ids and priorities
) -> Iterator[RehashedRows]:
    """Rehashes saved ids for a table of `capacity` rows. Yields, in chunks, the old and new row numbers of
    those that land in `target_range`. `read_candidates` gives the saved row numbers, ids and priorities.

    Buckets are in the order of their hashes, so a range of new buckets needs only a range of old ones.
    """
    old_capacity, columns = array.shape[0], range(array.shape[1])
    num_old_buckets, num_buckets = bucket_count(old_capacity), bucket_count(capacity)
    buckets = range(nearest_bucket(capacity, target_range.start), nearest_bucket(capacity, target_range.stop))
    for bucket_range in chunks(buckets, BUCKET_ROWS * (len(columns) * len(array.parts) + 16)):
        edges = (
            bucket_range.start * num_old_buckets // num_buckets,
            -(-bucket_range.stop * num_old_buckets // num_buckets),
        )
        old_range = range(*(bucket_start(old_capacity, edge) for edge in edges))
        kept = torch.empty(3, 0, dtype=torch.int64, device="cpu")
        new_rows, num_found = kept[0], 0
        for row_range, row_numbers in reader.stored_rows(array, (old_range, columns)):
            assert row_numbers is not None
            found = torch.stack(read_candidates(row_range, row_numbers))
            bucket = buckets_of(found[1], capacity)
            found = found[:, (bucket >= bucket_range.start) & (bucket < bucket_range.stop)]
            num_found += found.shape[1]
            kept, new_rows = _fit_into_buckets(torch.cat([kept, found], 1), capacity)
        if num_found:
            old_rows, order = kept[0].sort()
            yield RehashedRows(old_rows, new_rows[order], num_found - len(old_rows))


def _fit_into_buckets(candidates: Tensor, capacity: int) -> tuple[Tensor, Tensor]:
    """Gives each id a row in its bucket, in a table of `capacity` rows. A full bucket drops the lowest
    priorities, with ties broken as in an eviction.

    `candidates` is `[3, n]`: old row, id and priority. Returns the `[3, kept]` that fit, and their new rows.
    """
    _, ids, priority = candidates
    buckets = buckets_of(ids, capacity)
    order = torch.from_numpy(np.lexsort(((~hashes(ids)).numpy(), (-priority).numpy(), buckets.numpy())))
    buckets = buckets[order]
    lanes = torch.arange(len(order), device="cpu") - torch.searchsorted(buckets, buckets)
    new_rows = bucket_start(capacity, buckets) + lanes
    fits = new_rows < bucket_start(capacity, buckets + 1)
    return candidates[:, order[fits]], new_rows[fits]
