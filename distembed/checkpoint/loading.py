"""`load`: all ranks check everything, and only then does any of them change the model."""

import os
import warnings
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from distembed.checkpoint.manifest import Array
from distembed.checkpoint.model_state import ModelState, check_model, failing_together
from distembed.checkpoint.optimizer_state import (
    Stateful,
    check_optimizers,
    match_saved,
    state_to_load,
    unwrap,
)
from distembed.checkpoint.reader import CheckpointReader
from distembed.checkpoint.resizing import moves
from distembed.checkpoint.saving import finish_saves
from distembed.checkpoint.table_loading import load_table
from distembed.comm.ranks import Ranks
from distembed.errors import CheckpointError
from distembed.modules.state import check_entry, check_names, load_dense, try_extra_state
from distembed.modules.wrapped import laid_out_like, ranks_of
from distembed.optim.optimizer import TableOptimizer
from distembed.table import history
from distembed.table.module import TableModule


def load(path: str | os.PathLike[str], model: nn.Module, *optimizers: Stateful, resize: bool = False) -> Any:
    """Restores the model, and those of the saved optimizers, schedulers and scalers that are passed.

    Every rank calls it. Returns the `extra` that was saved. If the checkpoint is damaged or does not suit
    the model, every rank raises `CheckpointError` and nothing has changed.

    With `resize`, a fixed table may have more rows than the saved one: they get initial values and zero
    state. A dynamic table may have any capacity: its rows move by id, and its rule picks among those that do
    not fit.
    """
    check_model(model)
    ranks, doing = ranks_of(model), f"load {path}"
    finish_saves(ranks, Path(path).resolve())
    with failing_together(ranks, doing):
        reader, model_state = CheckpointReader(path), ModelState(model)
        optimizers = tuple(unwrap(optimizers, keep=[each["class"] for each in reader.manifest.optimizers]))
        check_optimizers(optimizers, model_state)
        _check_shapes(reader, model_state, resize)
        saved = list(zip(optimizers, match_saved(optimizers, model_state, reader), strict=True))
        reader.check(list(reader.manifest.files)[ranks.rank :: ranks.size])
    if len(set(ranks.all_gather_json(reader.manifest.checksum))) > 1:
        raise CheckpointError(f"the ranks see different checkpoints at {path}")
    reader.checked.update(reader.manifest.files)  # each by some rank
    if resize:
        _check_room(reader, model_state, ranks)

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
        for module in model_state.tables.values():
            history.forget(module)
        load_dense(model, model_state.state, state)
        for apply in settings:
            apply()
        for name, module in model_state.tables.items():
            load_table(reader, model_state.configs[name], module, parts[name])
            history.record(
                module, reader.manifest.folder.name, len(parts[name]) == len(reader.table(name).parts)
            )
    return reader.manifest.extra


def _check_shapes(reader: CheckpointReader, model_state: ModelState, resize: bool) -> None:
    source = str(reader.path)
    check_names("table", model_state.tables, reader.tables, source)
    for name, array in reader.tables.items():
        _check_table(name, array, model_state, source, resize)
    check_names("entry", model_state.dense, reader.manifest.dense, source)
    for name, own in model_state.dense.items():
        if _is_fixed(name, own):
            node = reader.manifest.dense[name]
            if not isinstance(node, dict) or "tensor" not in node:
                raise CheckpointError(f"{name} is a tensor in the model, but not in {source}")
            array = reader.dense_array(node["tensor"])
            shape = array.shape if nn.parameter.is_lazy(own) else tuple(own.shape)
            check_entry(name, (shape, own.dtype), (array.shape, array.dtype), source)


def _check_table(name: str, array: Array, model_state: ModelState, source: str, resize: bool) -> None:
    rule, (shape, dtype) = model_state.configs[name].dynamic, model_state.describe(name)
    saved, own = (
        f"dynamic with capacity {count}" if dynamic else f"fixed with {count} rows"
        for dynamic, count in ((array.dynamic, array.shape[0]), (rule, shape[0]))
    )
    can_resize = (shape[1], dtype) == (array.shape[1], array.dtype) and (rule or shape[0] > array.shape[0])
    same_kind = bool(rule) == bool(array.dynamic)
    if not same_kind or (rule and saved != own and can_resize and not resize):
        raise CheckpointError(
            f"table {name!r} is {saved} in {source}, but {own} in the model; "
            f"{'pass resize=True' if same_kind else 'build it as it was saved'}, or "
            f"copy its rows by id: for ids, rows in distembed.iter_rows({source!r}, {name!r}): "
            f"distembed.write_rows(model, {name!r}, ids, rows)"
        )
    if not (resize and can_resize):
        advice = "; pass resize=True to load it into the larger table" if can_resize else ""
        check_entry(f"table {name!r}", (shape, dtype), (array.shape, array.dtype), source, advice)
    sharded = isinstance(model_state.tables[name], TableModule)
    if rule and not sharded and any(each.listed for each in array.pieces):
        raise CheckpointError(
            f"the dynamic table {name!r} has no room for the rows in {source} until it is sharded; call "
            "distembed.shard first"
        )


def _check_room(reader: CheckpointReader, model_state: ModelState, ranks: Ranks) -> None:
    """Tells of the ids that a dynamic table's new capacity has no room for. A collective."""
    left_out: Counter[str] = Counter()
    with failing_together(ranks, f"load {reader.path}"):
        for name, module in model_state.tables.items():
            array, config = reader.table(name), model_state.configs[name]
            if config.dynamic and isinstance(module, TableModule) and config.num_embeddings != array.shape[0]:
                for shard in filter(module.table.counts_rows_of, module.table.shards):
                    found = moves(reader, array, config.num_embeddings, shard.rows, config.dynamic)
                    left_out[name] += sum(move.left_out for move in found)
    for name, count in sorted(sum(map(Counter, ranks.all_gather_json(left_out)), Counter[str]()).items()):
        config = model_state.configs[name]
        lack = f"table {name!r}: {count} of the ids in {reader.path} find no room in it"
        if config.dynamic and config.dynamic.evict is None:
            raise CheckpointError(
                f"{lack}, and evict is None. Raise num_embeddings to twice the number of ids"
            )
        warnings.warn(f"{lack}, and are left out", stacklevel=3)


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
