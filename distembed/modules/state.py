"""Moves whole tables into and out of a model, sharded or not. The *bare* model is the one without wrappers
such as DDP, FSDP2 or `torch.compile`.
"""

from collections.abc import Collection, Mapping
from contextlib import ExitStack
from copy import copy, deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from distembed.errors import CheckpointError
from distembed.modules.collection import TableCollection
from distembed.modules.wrapped import is_dtensor, laid_out_like, plain_names, ranks_of
from distembed.table import by_id, transfer
from distembed.table.module import TableModule, named_table_modules
from distembed.table.state_dict import INDEX_ENTRIES
from distembed.table.table import ShardedTable
from distembed.tables import TableConfig


def read_range(collection: Any, table: str, start: int, stop: int, part: str = "weight") -> Tensor:
    """Returns rows `start` to `stop` of a table, on the CPU of every rank. If sharded, a collective.

    `part` is "weight", or the optimizer's "first" or "second" moment.
    """
    module = collection.tables[table]
    if isinstance(module, TableModule):
        return _gather_rows(module.table, range(start, stop), part)
    if part != "weight":
        raise ValueError(f"table {table!r} is not sharded, so it holds no optimizer state")
    weight = module.weight.detach()
    return (weight.full_tensor() if is_dtensor(weight) else weight)[start:stop].cpu()


def _gather_rows(table: ShardedTable, row_range: range, part: str) -> Tensor:
    """Does `read_range` for a sharded table. Raises `ValueError` if its optimizer has no such moment."""
    axes, dtype = 2, table.dtype
    if part != "weight":  # a rank with no shard cannot tell which moments there are
        mine = [shard.storage.parts[part].dim() for shard in table.shards if part in shard.storage.parts]
        axes, dtype = max(table.ranks.all_gather_json(max(mine, default=0))), torch.float32
        if not axes:
            raise ValueError(f"the optimizer of table {table.name!r} keeps no {part} moment")
    out = torch.empty((len(row_range), table.placement.columns)[:axes], dtype=dtype, device="cpu")
    return transfer.read(table, part, row_range, out)


def _sharded_tables(model: nn.Module) -> dict[str, ShardedTable]:
    """Returns the sharded tables, by their `state_dict` keys in the bare model."""
    plain = plain_names(model)
    return {plain(f"{path}.weight"): each.table for path, each in named_table_modules(model)}


def _dynamic_tables(model: nn.Module) -> dict[str, TableConfig]:
    """Returns the dynamic tables' configs, sharded or not, by their keys' prefix in the bare model."""
    plain, found = plain_names(model), {}
    for path, collection in model.named_modules(remove_duplicate=False):
        for config in collection.configs if isinstance(collection, TableCollection) else ():
            if config.dynamic:
                found[plain(f"{path}.{collection.path_of(config.name)}.weight").removesuffix("weight")] = (
                    config
                )
    return found


def _gather_dynamic_table(table: ShardedTable) -> tuple[Tensor, Tensor]:
    """Returns all of a dynamic table's ids, ascending, and their weights. A collective."""
    count = int(table.ranks.all_gather_number(table.rows_held(), "full_state_dict").sum())
    ids = torch.empty(count, dtype=torch.int64, device="cpu")
    weights, start = torch.empty(count, table.placement.columns, dtype=table.dtype, device="cpu"), 0
    for some, rows in by_id.held_rows(by_id.TableCells.of(table)):
        ids[start : start + len(some)], weights[start : start + len(some)] = some, rows
        start += len(some)
    ids, order = ids.sort()
    return ids, weights[order]


def full_state_dict(model: nn.Module) -> dict[str, Any]:
    """Returns the `state_dict` that the bare, unsharded model would have. Every rank calls it.

    Args:
        model: The model, sharded or not, bare or wrapped.

    Returns:
        Whole tensors on the CPU, on every rank. A dynamic table gives `ids`, ascending, and their `weight`.

    Example:
        >>> de.full_state_dict(model)["embedding_bags.item.weight"].shape
        torch.Size([1000, 16])
    """
    plain, tables, dynamic = plain_names(model), _sharded_tables(model), _dynamic_tables(model)
    if tables:
        with ranks_of(model).together("full_state_dict"):
            for table in tables.values():
                table.check_not_half_updated()
    ids, whole = {}, {}
    for table in dict.fromkeys(tables.values()):
        if table.dynamic:
            ids[table], whole[table] = _gather_dynamic_table(table)
        else:
            whole[table] = _gather_rows(table, range(table.placement.rows), "weight")
    state = {}
    for key, value in model.state_dict().items():
        name = plain(key)
        prefix = name.removesuffix(entry := name.rpartition(".")[2])
        if prefix in dynamic and entry in INDEX_ENTRIES:
            continue
        if prefix in dynamic and entry == "weight":
            no_ids = torch.empty(0, dtype=torch.int64, device="cpu")
            state[f"{prefix}ids"] = ids[tables[name]] if name in tables else no_ids
        if name in tables:
            state[name] = whole[tables[name]]
        elif isinstance(value, Tensor):
            if value.is_meta:
                raise CheckpointError(f"{name} is on the meta device; shard or materialise the model first")
            state[name] = (value.full_tensor() if is_dtensor(value) else value).to("cpu", copy=True)  # type: ignore[attr-defined]
        else:
            state[name] = deepcopy(value)
    return state


def load_full_state_dict(model: nn.Module, state: Mapping[str, Any]) -> None:
    """Loads whole tensors into a model under any plan; the inverse of `full_state_dict`. Every rank calls it.

    Args:
        model: The model, sharded or not, bare or wrapped.
        state: The whole state, on every rank. It is cast to the model's dtypes.

    Raises:
        CheckpointError: On every rank, if the state does not suit the model on any. Nothing has changed.

    Example:
        >>> de.load_full_state_dict(model, de.full_state_dict(model))
    """
    plain, tables, ranks = plain_names(model), _sharded_tables(model), ranks_of(model)
    own, dense, dynamic = model.state_dict(), {}, _dynamic_tables(model)
    index_entries = {f"{prefix}{entry}" for prefix in dynamic for entry in INDEX_ENTRIES}
    with ranks.together("load_full_state_dict"):
        if not isinstance(state, Mapping):
            raise CheckpointError(f"the state is a {type(state).__name__}, expected a dict of tensors")
        names = {plain(key) for key in own} - index_entries | {f"{prefix}ids" for prefix in dynamic}
        check_names("entry", names, state, "the state")
        for prefix, config in dynamic.items():
            _check_dynamic_entries(prefix, config, state, f"{prefix}weight" in tables)
        for key, mine in own.items():
            name = plain(key)
            if name in index_entries or name.removesuffix("weight") in dynamic:
                continue
            value = state[name]
            if (
                isinstance(mine, Tensor)
                and not name.endswith("_extra_state")
                and not nn.parameter.is_lazy(mine)
            ):
                _check_loadable(name, mine, value)
                value = laid_out_like(mine, partial(_slice_box, value)) if is_dtensor(mine) else value
            if name not in tables:
                dense[key] = value
    with ExitStack() as undo:
        with ranks.together("load_full_state_dict"):
            try_extra_state(model, own, dense, undo)
        undo.pop_all()
    with ranks.together("load_full_state_dict"):
        load_dense(model, own, dense)
        for table, name in {table: name for name, table in tables.items()}.items():
            if table.dynamic:
                ids = state[f"{name.removesuffix('weight')}ids"]
                by_id.replace_all(table, ids.to("cpu", torch.int64), state[name].detach())
            else:
                transfer.write(table.shards, "weight", state[name].detach())
                table.mark_loaded()


def _check_dynamic_entries(
    prefix: str, config: TableConfig, state: Mapping[str, Any], is_sharded: bool
) -> None:
    """Raises `CheckpointError` unless `{prefix}ids` and `{prefix}weight` in `state` fit the dynamic table."""
    ids, weight = state[f"{prefix}ids"], state[f"{prefix}weight"]
    _check_plain_tensor(f"{prefix}ids", ids, torch.strided)
    _check_plain_tensor(f"{prefix}weight", weight, torch.strided)
    if ids.dim() != 1 or ids.dtype not in (torch.int64, torch.int32):
        raise CheckpointError(
            f"{prefix}ids is {ids.dtype} of shape {tuple(ids.shape)} in the state, expected one axis of int64"
        )
    if weight.shape != (shape := (len(ids), config.embedding_dim)):
        raise CheckpointError(
            f"{prefix}weight is {tuple(weight.shape)} in the state, expected {shape}: a row for each id"
        )
    if len(ids) and not is_sharded:
        raise CheckpointError(
            f"the dynamic table {config.name!r} has no rows until it is sharded; call distembed.shard first"
        )
    distinct, counts = ids.to("cpu", torch.int64).unique(return_counts=True)
    if len(distinct) < len(ids):
        raise CheckpointError(f"{prefix}ids repeats the id {int(distinct[counts > 1][0])} in the state")
    if left := by_id.ids_without_room(distinct, config.num_embeddings):
        raise CheckpointError(
            f"{left} of the {len(ids)} ids in {prefix}ids find no room in table {config.name!r}; raise "
            f"num_embeddings, now {config.num_embeddings}, to twice the number of ids"
        )


def _slice_box(whole: Tensor, box: tuple[range, ...]) -> Tensor:
    """Returns the part of `whole` inside `box`, which has a range for each axis."""
    return whole.detach()[tuple(slice(axis.start, axis.stop) for axis in box)]


def _check_loadable(name: str, target: Tensor, value: Any) -> None:
    """Raises `CheckpointError` unless `value` is a plain tensor with the full shape of `target`."""
    if target.is_meta:
        raise CheckpointError(f"{name} is on the meta device; shard or materialise the model first")
    _check_plain_tensor(name, value, target.layout)
    check_entry(name, (tuple(target.shape),), (tuple(value.shape),), "the state")


def _check_plain_tensor(name: str, value: Any, layout: torch.layout) -> None:
    """Raises `CheckpointError` unless `value` is a plain, non-meta tensor or parameter of this `layout`."""
    if type(value) not in (Tensor, nn.Parameter) or value.is_meta or value.layout != layout:
        found = f"{value.layout} tensor on {value.device}" if type(value) is Tensor else type(value).__name__
        raise CheckpointError(f"{name} is a {found} in the state, expected a whole tensor with values")


def check_names(noun: str, in_model: Collection[str], in_source: Collection[str], source: str) -> None:
    """Raises `CheckpointError` unless the same names are `in_model` and `in_source`.

    For the message, `noun` says what they name, such as "table", and `source` where they were read.
    """
    missing, unknown = sorted(set(in_model) - set(in_source)), sorted(set(in_source) - set(in_model), key=str)
    faults = [f"lacks the model's {noun} {_first_and_count(missing)}"] if missing else []
    faults += [f"has the {noun} {_first_and_count(unknown)}, which the model lacks"] if unknown else []
    if faults:
        raise CheckpointError(f"{source} {' and '.join(faults)}")


def _first_and_count(names: list[str]) -> str:
    return f"{names[0]!r} (and {len(names) - 1} more)" if names[1:] else repr(names[0])


def check_entry(
    name: str, in_model: tuple[Any, ...], in_source: tuple[Any, ...], source: str, advice: str = ""
) -> None:
    """Raises `CheckpointError` unless an entry's shape or dtype is the same `in_model` and `in_source`."""
    if in_model != in_source:
        mine, theirs = (" ".join(map(str, each)) for each in (in_model, in_source))
        raise CheckpointError(f"{name} is {theirs} in {source}, but {mine} in the model{advice}")


def load_dense(model: nn.Module, current_state: dict[str, Any], values: Mapping[str, Any]) -> None:
    """Calls `model.load_state_dict` on `current_state` updated with `values`. Raises `CheckpointError`."""
    state = copy(current_state)  # with the modules' versions
    state.update(values)
    try:
        model.load_state_dict(state)
    except Exception as error:
        raise CheckpointError(f"the model refuses the state: {error}") from error


def try_extra_state(
    model: nn.Module, current_state: dict[str, Any], values: Mapping[str, Any], undo: ExitStack
) -> None:
    """Loads only the `_extra_state` entries of `values`, and pushes a callback on `undo` to restore them.

    Tensors can be checked before a load, but extra state only by loading it.
    """
    if extra := {key: value for key, value in values.items() if key.endswith("_extra_state")}:
        undo.callback(load_dense, model, current_state, {key: deepcopy(current_state[key]) for key in extra})
        load_dense(model, current_state, extra)
