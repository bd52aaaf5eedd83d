"""`load`: all ranks check everything, and only then does any of them change the model."""

import os
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from distembed.checkpoint.manifest import INDEX_PARTS, Array
from distembed.checkpoint.model_state import ModelState, check_model, failing_together
from distembed.checkpoint.optimizer_state import (
    Stateful,
    check_optimizers,
    match_saved,
    state_to_load,
    unwrap,
)
from distembed.checkpoint.reader import CheckpointReader
from distembed.checkpoint.saving import finish_saves
from distembed.errors import CheckpointError
from distembed.modules.state import check_entry, check_names, load_dense, try_extra_state
from distembed.modules.wrapped import laid_out_like, local_box, ranks_of
from distembed.optim.optimizer import TableOptimizer
from distembed.table.index import is_held
from distembed.table.module import TableModule
from distembed.table.table import ShardedTable, TableShard
from distembed.table.transfer import chunks, within


def load(path: str | os.PathLike[str], model: nn.Module, *optimizers: Stateful) -> Any:
    """Restores the model, and those of the saved optimizers, schedulers and scalers that are passed.

    Every rank calls it. Returns the `extra` that was saved. If the checkpoint is damaged or does not suit
    the model, every rank raises `CheckpointError` and nothing has changed.
    """
    check_model(model)
    ranks, doing = ranks_of(model), f"load {path}"
    finish_saves(ranks, Path(path).resolve())
    with failing_together(ranks, doing):
        reader, model_state = CheckpointReader(path), ModelState(model)
        optimizers = tuple(unwrap(optimizers, keep=[each["class"] for each in reader.manifest.optimizers]))
        check_optimizers(optimizers, model_state)
        _check_shapes(reader, model_state)
        saved = list(zip(optimizers, match_saved(optimizers, model_state, reader), strict=True))
        reader.check(list(reader.manifest.files)[ranks.rank :: ranks.size])
    if len(set(ranks.all_gather_json(reader.manifest.checksum))) > 1:
        raise CheckpointError(f"the ranks see different checkpoints at {path}")
    reader.checked.update(reader.manifest.files)  # each by some rank

    settings, others = [], []
    parts: dict[str, Sequence[str]] = dict.fromkeys(model_state.tables, ("weight",))
    with failing_together(ranks, doing):
        state = _dense_state(reader, model_state)
        for stateful, node in saved:
            if isinstance(stateful, TableOptimizer):
                stored = {name: reader.table(name).parts for name in stateful.tables}
                moments = {
                    name: {p: n for p, n in each.items() if p != "weight"} for name, each in stored.items()
                }
                settings.append(stateful.prepare_settings(reader.decode(node), moments))
                parts |= {name: list(each) for name, each in stored.items()}
            else:
                others.append((stateful, state_to_load(stateful, node, model_state, reader)))

    # Others' code has the last word on their state, so it goes first and is undone if it objects.
    with ExitStack() as undo:
        with failing_together(ranks, doing):
            for stateful, theirs in others:
                undo.callback(stateful.load_state_dict, stateful.state_dict())
                stateful.load_state_dict(theirs)
            try_extra_state(model, model_state.state, state, undo)
        undo.pop_all()
    with (
        failing_together(ranks, f"finish loading {path}, and the model is now partly loaded"),
        torch.no_grad(),
    ):
        load_dense(model, model_state.state, state)
        for apply in settings:
            apply()
        for name, module in model_state.tables.items():
            _load_table(reader, reader.table(name), module, parts[name])
    return reader.manifest.extra


def _check_shapes(reader: CheckpointReader, model_state: ModelState) -> None:
    source = str(reader.path)
    check_names("table", model_state.tables, reader.tables, source)
    for name, array in reader.tables.items():
        _check_kind(name, array, model_state, source)
        check_entry(f"table {name!r}", model_state.describe(name), (array.shape, array.dtype), source)
    check_names("entry", model_state.dense, reader.manifest.dense, source)
    for name, own in model_state.dense.items():
        if _is_fixed(name, own):
            node = reader.manifest.dense[name]
            if not isinstance(node, dict) or "tensor" not in node:
                raise CheckpointError(f"{name} is a tensor in the model, but not in {source}")
            array = reader.dense_array(node["tensor"])
            shape = array.shape if nn.parameter.is_lazy(own) else tuple(own.shape)
            check_entry(name, (shape, own.dtype), (array.shape, array.dtype), source)


def _check_kind(name: str, array: Array, model_state: ModelState, source: str) -> None:
    """A dynamic table's ids lie where its capacity puts them."""
    rule, rows = model_state.dynamic[name], model_state.describe(name)[0][0]
    if not rule and not array.dynamic:
        return
    saved, own = (
        f"dynamic with capacity {count}" if dynamic else f"fixed with {count} rows"
        for dynamic, count in ((array.dynamic, array.shape[0]), (rule, rows))
    )
    if saved != own:
        raise CheckpointError(
            f"table {name!r} is {saved} in {source}, but {own} in the model; build it as it was saved, or "
            f"copy its rows by id: for ids, rows in distembed.iter_rows({source!r}, {name!r}): "
            f"distembed.write_rows(model, {name!r}, ids, rows)"
        )
    if not isinstance(model_state.tables[name], TableModule) and any(each.listed for each in array.pieces):
        raise CheckpointError(
            f"the dynamic table {name!r} has no room for the rows in {source} until it is sharded; call "
            "distembed.shard first"
        )


def _is_fixed(name: str, value: Any) -> bool:
    return isinstance(value, Tensor) and not name.endswith("_extra_state")


def _dense_state(reader: CheckpointReader, model_state: ModelState) -> dict[str, Any]:
    """By the model's own keys."""
    state = {}
    for name, own in model_state.dense.items():
        node = reader.manifest.dense[name]
        if _is_fixed(name, own) and not nn.parameter.is_lazy(own):
            value = laid_out_like(own, partial(reader.read, reader.dense_array(node["tensor"])))
        else:
            value = reader.decode(node)
        state[model_state.keys[name]] = value
    return state


def _load_table(reader: CheckpointReader, array: Array, module: Any, parts: Collection[str]) -> None:
    if not isinstance(module, TableModule):
        module.initial = array.initial
        local, (rows, columns) = local_box(module.weight)  # a dynamic table has no rows yet
        for run in chunks(rows, len(columns)):
            local[within(run, rows)] = reader.read(array, (run, columns))
        return
    assert array.initial is not None
    module.table.initial = array.initial
    if array.dynamic:
        with module.table.loading():
            for shard in module.table.shards:
                _load_dynamic(reader, array, module.table, shard, parts)
            module.table.clock = array.dynamic.steps
    else:
        load_shard = _load_resident if module.table.placement.storage is None else _load_cached
        for shard in module.table.shards:
            load_shard(reader, array, shard, parts)
    module.table.mark_loaded()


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

    for run, listed in reader.stored(array, (shard.rows, shard.columns)):
        assert listed is not None
        box = run, shard.columns
        values = {part: reader.read(array, box, part, listed) for part in (*parts, *INDEX_PARTS)}
        if index.rule.ttl != clock.ttl:  # a longer life must not bring back rows that had gone
            held = clock.holds(values["scores"])
            listed, values = listed[held], {part: each[held] for part, each in values.items()}
        rows = listed - shard.rows.start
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
        for run, listed in reader.stored(waiting, (shard.rows, range(2))):
            assert listed is not None
            entries = reader.read(waiting, (run, range(2)), rows=listed)
            index.waiting[(listed - shard.rows.start).to(device)] = entries.to(device)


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
