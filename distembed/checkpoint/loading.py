"""`load`: all ranks check the whole checkpoint against the model, and only then change the model. A *dense
entry* is a `state_dict` entry that belongs to no table, and `saved_dense` holds the manifest's JSON for each.
`unmatched` names what `strict=False` leaves out, and `source` is the checkpoint's path, for errors.
"""

import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import nn

from distembed.checkpoint.data_files import locate_checkpoint
from distembed.checkpoint.manifest import Array, Json
from distembed.checkpoint.model_state import (
    ModelState,
    Unmatched,
    check_model,
    find_unmatched,
    is_parameter_or_buffer,
    raising_on_all_ranks,
)
from distembed.checkpoint.optimizer_state import (
    OptimizerLoader,
    Stateful,
    check_optimizers,
    unwrap_optimizers,
)
from distembed.checkpoint.rank_state import RankStatePicker
from distembed.checkpoint.reader import CheckpointReader
from distembed.checkpoint.saving import wait_for_save
from distembed.checkpoint.table_loading import load_table, rehash_rows
from distembed.comm.ranks import Ranks
from distembed.errors import CheckpointError
from distembed.files import PathOrUrl
from distembed.modules.state import check_entry, check_names, load_dense, try_extra_state
from distembed.modules.wrapped import laid_out_like, ranks_of
from distembed.optim.optimizer import TableOptimizer
from distembed.table import history
from distembed.table.module import TableModule

_TRY_NOT_STRICT = "pass strict=False to load the rest"


def load(
    path: PathOrUrl, model: nn.Module, *optimizers: Stateful, resize: bool = False, strict: bool = True
) -> Any:
    """Restores a model from a checkpoint that `save` wrote under any plan. Every rank calls it.

    Only what is passed is restored: `load(path, model)` leaves every optimizer as it was. Saved settings,
    such as the learning rate, replace those that an optimizer was built with. Nothing in the files is run.

    Args:
        path: The checkpoint's folder or fsspec URL.
        model: The model, sharded or not, bare or under DDP, FSDP2 or `torch.compile`.
        *optimizers: The saved optimizers, schedulers and other objects to restore.
        resize: Lets a fixed table have more rows than the saved one; the further rows get initial values and
            fresh optimizer state. Lets a dynamic table have any capacity; its eviction rule decides which
            rows stay.
        strict: If False, tables and dense entries that only one side has, and dense entries of another shape,
            stay as they were built, with their optimizer state. A warning names each.

    Returns:
        The `extra` that was saved.

    Raises:
        CheckpointError: On every rank, if the checkpoint is damaged or does not suit the model. Nothing has
            changed then, unless the message says so.

    Example:
        >>> de.save("checkpoint", model, optimizer, extra={"step": 100})
        >>> de.load("checkpoint", model, optimizer)
        {'step': 100}
    """
    check_model(model)
    ranks, doing = ranks_of(model), f"load {path}"
    with raising_on_all_ranks(ranks, doing):
        source = locate_checkpoint(path)
    wait_for_save(ranks, source.resolve())
    with raising_on_all_ranks(ranks, doing):
        reader, model_state = CheckpointReader(source), ModelState(model)
        optimizers = tuple(
            unwrap_optimizers(optimizers, keep_classes=[each["class"] for each in reader.manifest.optimizers])
        )
        check_optimizers(optimizers, model_state)
        rank_state = RankStatePicker(reader, model_state, ranks, strict)
        saved_dense = {
            name: rank_state.pick_dense(name) for name in model_state.dense if name in reader.manifest.dense
        }
        unmatched = Unmatched() if strict else find_unmatched(reader, model_state, saved_dense)
        _check_shapes(reader, model_state, saved_dense, unmatched, resize)
        optimizer_loader = OptimizerLoader(optimizers, reader, model_state, rank_state, unmatched)
        reader.verify_files(list(reader.manifest.files)[ranks.rank :: ranks.size])
    if len(set(ranks.all_gather_json(reader.manifest.checksum))) > 1:
        raise CheckpointError(f"the ranks see different checkpoints at {path}")
    reader.checked.update(reader.manifest.files)  # the ranks have checked them all between them
    tables = {name: module for name, module in model_state.tables.items() if name not in unmatched.tables}
    if resize:
        _check_dynamic_capacity(reader, model_state, tables, ranks)

    group_loaders, other_states = [], []
    parts: dict[str, Sequence[str]] = dict.fromkeys(tables, ("weight",))
    with raising_on_all_ranks(ranks, doing):
        state = _read_dense_state(reader, model_state, saved_dense, unmatched)
        for stateful in optimizer_loader.matched:
            if isinstance(stateful, TableOptimizer):
                group_loaders.append(optimizer_loader.prepare_group_loader(stateful))
                parts |= {name: list(reader.table(name).parts) for name in stateful.tables if name in tables}
            else:
                other_states.append((stateful, optimizer_loader.state_dict_for(stateful)))
        rank_state.warn_of_replaced_entries()
        if unmatched.notes:
            warnings.warn(f"{path} is loaded in part: {'; '.join(unmatched.notes)}", stacklevel=2)

    # A user's `load_state_dict` may still refuse its state. So those calls come first, and can be undone.
    with ExitStack() as undo:
        with raising_on_all_ranks(ranks, doing):
            for stateful, saved_state in other_states:
                before = stateful.state_dict()
                # An optimizer takes the new tensors, but a module copies them into those of its state.
                is_optimizer = isinstance(stateful, torch.optim.Optimizer)
                undo.callback(stateful.load_state_dict, before if is_optimizer else deepcopy(before))
                stateful.load_state_dict(saved_state)
            try_extra_state(model, model_state.state, state, undo)
        undo.pop_all()
    with (
        raising_on_all_ranks(ranks, f"finish loading {path}, and the model is now partly loaded"),
        torch.no_grad(),
    ):
        for module in model_state.tables.values():
            history.forget(module)
        load_dense(model, model_state.state, state)
        for load_groups in group_loaders:
            load_groups()
        for name, module in model_state.tables.items():
            if name in tables:
                load_table(reader, model_state.configs[name], module, parts[name])
            exactly = name in tables and len(parts[name]) == len(reader.table(name).parts)
            history.record(module, reader.manifest.folder.name, exactly)
    return reader.manifest.extra


def _check_shapes(
    reader: CheckpointReader,
    model_state: ModelState,
    saved_dense: dict[str, Json],
    unmatched: Unmatched,
    resize: bool,
) -> None:
    """Raises `CheckpointError` unless the tables and dense entries to load match in name, shape and dtype."""
    source = str(reader.path)
    _check_names("table", model_state.tables, reader.tables, unmatched.tables, source)
    for name, array in reader.tables.items():
        if name not in unmatched.tables:
            _check_table(name, array, model_state, source, resize)
    _check_names("entry", model_state.dense, reader.manifest.dense, unmatched.dense, source)
    for name, node in saved_dense.items():
        if name not in unmatched.dense and is_parameter_or_buffer(name, own := model_state.dense[name]):
            if not isinstance(node, dict) or "tensor" not in node:
                raise CheckpointError(f"{name} is a tensor in the model, but not in {source}")
            array = reader.dense_array(node["tensor"])
            shape = array.shape if nn.parameter.is_lazy(own) else tuple(own.shape)
            advice = f"; {_TRY_NOT_STRICT}" if shape != array.shape else ""
            check_entry(name, (shape, own.dtype), (array.shape, array.dtype), source, advice)


def _check_names(
    noun: str, own: Mapping[str, object], saved: Mapping[str, object], ignored: set[str], source: str
) -> None:
    """Raises `CheckpointError` unless the model's names, `own`, equal the `saved` ones, except `ignored`."""
    try:
        check_names(noun, own.keys() - ignored, saved.keys() - ignored, source)
    except CheckpointError as error:
        raise CheckpointError(f"{error}; {_TRY_NOT_STRICT}") from None


def _check_table(name: str, array: Array, model_state: ModelState, source: str, resize: bool) -> None:
    """Raises `CheckpointError` unless the saved table can be loaded into the model's table of that name."""
    rule, (shape, dtype) = model_state.configs[name].dynamic, model_state.shape_and_dtype(name)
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
    if rule and not sharded and any(each.num_stored_rows for each in array.pieces):
        raise CheckpointError(
            f"the dynamic table {name!r} has no room for the rows in {source} until it is sharded; call "
            "distembed.shard first"
        )


def _check_dynamic_capacity(
    reader: CheckpointReader, model_state: ModelState, tables: Mapping[str, nn.Module], ranks: Ranks
) -> None:
    """Warns if a dynamic table's new capacity has no room for some saved ids, or raises `CheckpointError` if
    that table has `evict=None`. A collective.
    """
    num_dropped: Counter[str] = Counter()
    with raising_on_all_ranks(ranks, f"load {reader.path}"):
        for name, module in tables.items():
            array, config = reader.table(name), model_state.configs[name]
            if config.dynamic and isinstance(module, TableModule) and config.num_embeddings != array.shape[0]:
                for shard in (each for each in module.table.shards if each.counts_rows):
                    found = rehash_rows(reader, array, config.num_embeddings, shard.rows, config.dynamic)
                    num_dropped[name] += sum(move.num_dropped for move in found)
    for name, count in sorted(sum(map(Counter, ranks.all_gather_json(num_dropped)), Counter[str]()).items()):
        config = model_state.configs[name]
        problem = f"table {name!r}: {count} of the ids in {reader.path} find no room in it"
        if config.dynamic and config.dynamic.evict is None:
            raise CheckpointError(
                f"{problem}, and evict is None. Raise num_embeddings to twice the number of ids"
            )
        warnings.warn(f"{problem}, and are left out", stacklevel=3)


def _read_dense_state(
    reader: CheckpointReader, model_state: ModelState, saved_dense: dict[str, Json], unmatched: Unmatched
) -> dict[str, Any]:
    """Reads the dense entries to load, keyed as in the model's own `state_dict`, wrappers included."""
    state = {}
    for name, node in saved_dense.items():
        if name in unmatched.dense:
            continue
        if is_parameter_or_buffer(name, own := model_state.dense[name]) and not nn.parameter.is_lazy(own):
            value = laid_out_like(own, partial(reader.read, reader.dense_array(node["tensor"])))
        else:
            value = reader.decode(node)
        state[model_state.keys[name]] = value
    return state
