"""Fills this rank's share of a table from a checkpoint that has been checked."""

from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor

from distembed.checkpoint import resizing
from distembed.checkpoint.manifest import INDEX_PARTS, Array
from distembed.checkpoint.reader import CheckpointReader
from distembed.modules.rows import own_shards
from distembed.table.index import is_held
from distembed.table.module import TableModule
from distembed.table.table import ShardedTable, TableShard
from distembed.table.transfer import chunks, overlap, read_shard, write
from distembed.tables import TableConfig


def load_table(reader: CheckpointReader, config: TableConfig, module: Any, parts: Collection[str]) -> None:
    """The table may be larger than the saved one, or if dynamic of any capacity."""
    array, table = reader.table(config.name), module.table if isinstance(module, TableModule) else None
    shards = table.shards if table else own_shards(config.name, module.weight)
    from_init_fn = []
    if not array.dynamic and (further := range(array.shape[0], module.num_embeddings)):
        array = resizing.grown(array, further.stop, (table or module).initial)
        for shard in shards if config.init_fn else ():  # which cannot be run for some rows only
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
    """The state of an optimizer that is not being loaded stays only in the rows that keep their ids."""
    index, storage, clock = shard.index, shard.storage, array.dynamic
    assert index is not None and clock is not None
    device, others = table.ranks.device, storage.parts.keys() - set(parts)
    if others:
        old_ids = index.parts["ids"].clone()
        was_held = is_held(index.parts["scores"], index.rule, table.clock)
    if storage.cached:
        _reset(shard, array, parts)
    else:
        for part in parts:
            storage.parts[part].zero_()
    index.clear()

    for rows, values in _placed(reader, array, shard, (*parts, *INDEX_PARTS)):
        if index.rule.ttl != clock.ttl:  # a longer life must not bring back rows that had gone
            held = clock.holds(values["scores"])
            rows, values = rows[held], {part: each[held] for part, each in values.items()}
        places = rows.to(device)
        for part in INDEX_PARTS:
            index.parts[part][places] = values.pop(part).to(device)
        if others:
            changed = ~was_held[places] | (old_ids[places] != index.parts["ids"][places])
            values |= {part: each for part, each in storage.take(rows).items() if part in others}
            for part in others:
                values[part][changed] = 0
        storage.put(rows, values)
    index.rebuild()

    if len(index.waiting) and (waiting := reader.manifest.arrays.get(f"waiting/{table.name}")):
        for rows, values in _placed(reader, waiting, shard, ["weight"]):
            index.waiting[rows.to(device)] = values["weight"].to(device)


def _placed(
    reader: CheckpointReader, array: Array, shard: TableShard, parts: Collection[str]
) -> Iterator[tuple[Tensor, dict[str, Tensor]]]:
    """A dynamic shard's rows or waiting ids: ascending places in the shard, and their saved values."""
    index, columns = shard.index, shard.columns if array.dynamic else range(2)
    assert index is not None
    if index.capacity == array.shape[0]:
        for run, listed in reader.stored(array, (shard.rows, columns)):
            assert listed is not None
            yield listed - shard.rows.start, {p: reader.read(array, (run, columns), p, listed) for p in parts}
        return
    for sources, targets, _ in (
        resizing.moves(reader, array, index.capacity, shard.rows, index.rule)
        if array.dynamic
        else resizing.waiting_moves(reader, array, index.capacity, shard.rows)
    ):
        box, (targets, order) = (range(int(sources[0]), int(sources[-1]) + 1), columns), targets.sort()
        yield targets - shard.rows.start, {p: reader.read(array, box, p, sources)[order] for p in parts}


def _load_resident(reader: CheckpointReader, array: Array, shard: TableShard, parts: Collection[str]) -> None:
    for run in chunks(shard.rows, len(shard.columns) * len(parts)):
        for part in parts:
            values = reader.read(array, (run, shard.columns), part)
            shard.storage.write(part, run.start - shard.rows.start, values)


def _load_cached(reader: CheckpointReader, array: Array, shard: TableShard, parts: Collection[str]) -> None:
    """Writes only the rows that the checkpoint stores."""
    _reset(shard, array, parts)
    for run, ids in reader.stored(array, (shard.rows, shard.columns)):
        values = {part: reader.read(array, (run, shard.columns), part, ids) for part in parts}
        rows = torch.arange(run.start, run.stop, device="cpu") if ids is None else ids
        shard.storage.put(rows - shard.rows.start, values)


def _reset(shard: TableShard, array: Array, parts: Collection[str]) -> None:
    """Forgets a cached shard's rows, but not the state of an optimizer that is not being loaded."""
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
