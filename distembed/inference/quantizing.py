"""`quantize`: a frozen copy of a model, with its tables in smaller number formats and without pruned rows.
Tables are first *encoded* (quantised, as `EncodedTable`s), and then *packed* into byte buffers on devices.
"""

import copy
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from distembed.inference.collection import OutOfRange, QuantizedCollection
from distembed.inference.encoding import (
    CheckpointPath,
    EncodedTable,
    TableSource,
    check_table_names,
    encode_table,
    open_checkpoint,
    restore_dense,
    table_sources,
)
from distembed.inference.gate import add_gate, blocking_updates, remove_gate
from distembed.inference.packed_tables import PackedTables
from distembed.inference.single import served_module
from distembed.modules.single import SingleTable
from distembed.planning import Grid
from distembed.tables import Collection, DataType, TableConfig, find_collections

_UNCUT = Grid((), (), ((0,),))


def quantize(
    model: nn.Module,
    dtype: DataType | Mapping[str, DataType] = DataType.INT8,
    *,
    keep: Mapping[str, Tensor] | None = None,
    remap: str = "array",
    checkpoint: CheckpointPath = None,
    out_of_range: OutOfRange | None = None,
) -> nn.Module:
    """Returns a frozen copy of `model` for inference, with its tables in smaller number formats.

    The copy takes the same batches as the model. For a sharded model, every rank calls this and gets the
    whole copy, without any DDP wrapper. Rows are read in chunks, so the float tables are never held a second
    time. Tied tables are stored once. A dynamic table's copy stores the ids that hold rows, and any other id
    adds zero.

    Args:
        model: Any module that holds collections. It is left as it is.
        dtype: One type, or a map by table name. A table that the map leaves out keeps its own type.
        keep: Maps a table's name to a boolean `[num_embeddings]` mask of the rows to keep; see `keep_masks`.
            A pruned id adds zero, but still counts in a mean's length.
        remap: How the ids of a pruned table find their rows. `"array"` takes 4 bytes per original row, and is
            the faster. `"hash"` takes 16 bytes per kept row.
        checkpoint: The path or URL of a checkpoint to take all values from, in one process. `model` may then
            be on the meta device, and `apply_changes` can bring the copy to later checkpoints.
        out_of_range: `"raise"`, or `"skip"` to treat an id outside its table like a pruned one. Exports keep
            the setting. The default is what the model was sharded with, and `"raise"` for an unsharded model.

    Returns:
        The copy, in evaluation mode.

    Raises:
        ValueError: An argument does not suit the model, or a kept row does not fit its format.
        CheckpointError: The checkpoint is damaged or does not suit the model.

    Example:
        >>> small = de.quantize(model, {"user": de.DataType.INT8, "item": de.DataType.INT4})
        >>> small(batch).values().shape
        torch.Size([2, 32])
    """
    if remap not in ("array", "hash"):
        raise ValueError(f"remap is {remap!r}, expected 'array' or 'hash'")
    if out_of_range not in (None, "raise", "skip"):
        raise ValueError(f"out_of_range is {out_of_range!r}, expected 'raise', 'skip' or None")
    if not isinstance(keep, Mapping | None):
        raise ValueError(f"keep is a {type(keep).__name__}, expected a map from table name to row mask")
    reader = open_checkpoint(checkpoint)
    sources, masks = table_sources(model, reader), keep or {}
    types = dtype if isinstance(dtype, Mapping) else dict.fromkeys(sources, dtype)
    check_table_names("dtype", types, sources)
    check_table_names("keep", masks, sources)
    tables = [
        encode_table(
            source,
            replace(source.config, data_type=types.get(name, source.config.data_type)).data_type,
            _checked_mask(source.config, masks[name]) if name in masks else None,
            hashed=remap == "hash",
        )
        for name, source in sources.items()
    ]
    with blocking_updates(model):
        result = frozen_copy(model, _pack_unsharded(model, tables, sources))
    for collection in find_collections(result).values() if out_of_range else ():
        collection.out_of_range = out_of_range  # type: ignore[assignment]
    if reader is not None:
        restore_dense(result, reader)
        add_gate(result, reader.manifest.folder.name)
    return result


def _checked_mask(config: TableConfig, mask: Tensor) -> Tensor:
    """Returns a table's `keep` mask on the CPU, or raises `ValueError` if it does not suit the table."""
    if config.dynamic:
        raise ValueError(
            f"table {config.name!r} is dynamic and cannot be pruned: its copy stores just the ids that hold "
            "rows; leave it out of keep"
        )
    mask = torch.as_tensor(mask, device="cpu")
    if mask.dtype != torch.bool or mask.shape != (config.num_embeddings,):
        raise ValueError(
            f"table {config.name!r}: keep is {mask.dtype} of shape {tuple(mask.shape)}, "
            f"expected a boolean for each of its {config.num_embeddings} rows"
        )
    return mask


def _pack_unsharded(
    model: nn.Module, tables: Iterable[EncodedTable], sources: Mapping[str, TableSource]
) -> dict[nn.Module, QuantizedCollection]:
    """Maps each collection to a `QuantizedCollection` that has its tables whole, on their present device."""
    by_device = defaultdict(list)
    packed: dict[nn.Module, QuantizedCollection] = {}
    for table in tables:
        by_device[sources[table.config.name].device].append(table)
    for device, mine in by_device.items():
        packed |= pack_collections(model, mine, dict.fromkeys(sources, _UNCUT), [device])
    return packed


def _encode_losslessly(sources: Mapping[str, TableSource]) -> list[EncodedTable]:
    """Returns the tables encoded in their own dtypes, so that no value changes."""
    return [encode_table(source, source.config.data_type, None, False) for source in sources.values()]


def pack_without_quantizing(model: nn.Module) -> dict[nn.Module, QuantizedCollection]:
    """Maps each collection that is not yet quantised to a `QuantizedCollection` with the same values.

    An unsharded `de.Embedding` or `EmbeddingBag` is left out, since it runs torch's own op.
    """
    collections_by_table = _collections_by_table(model)
    sources = {
        name: source
        for name, source in table_sources(model).items()
        if not all(isinstance(each, SingleTable) and each.plan is None for each in collections_by_table[name])
    }
    return _pack_unsharded(model, _encode_losslessly(sources), sources)


def encode_all_losslessly(model: nn.Module) -> list[EncodedTable]:
    """Returns every table of the model, quantised or not, as an `EncodedTable` with the same values."""
    quantised: dict[str, PackedTables] = {}
    for collection in find_collections(model).values():
        if isinstance(collection, QuantizedCollection):
            for packed in collection.lookups.packed_tables:
                quantised |= dict.fromkeys(packed.tables, packed)
    return [
        *(packed.table(name) for name, packed in quantised.items()),
        *_encode_losslessly(table_sources(model)),
    ]


def _collections_by_table(model: nn.Module) -> dict[str, list[Collection]]:
    """Maps each table's name to the collections that hold it. A tied table has several."""
    collections_by_table = defaultdict(list)
    for collection in find_collections(model).values():
        for config in collection.configs:
            collections_by_table[config.name].append(collection)
    return dict(collections_by_table)


def _group_for_packing(
    tables: Sequence[EncodedTable], collections_by_table: Mapping[str, list[Collection]]
) -> list[list[EncodedTable]]:
    """Partitions the tables into sets that can share one `PackedTables`.

    The tables of a set belong to the same collections, so that a tied table is stored once. A remap gives
    each id one row, so pruned or dynamic tables that read the same key go into different sets.
    """
    sets: list[tuple[object, set[str], list[EncodedTable]]] = []
    for table in tables:
        name, remapped = table.config.name, table.kept is not None
        kind = collections_by_table[name], remapped, table.hashed, table.config.dynamic is not None
        configs = [
            config for user in collections_by_table[name] for config in user.configs if config.name == name
        ]
        keys = {key for config in configs for key in config.feature_names} if remapped else set()
        for their_kind, their_keys, members in sets:
            if their_kind == kind and not their_keys & keys:
                their_keys.update(keys)
                members.append(table)
                break
        else:
            sets.append((kind, keys, [table]))
    return [members for _, _, members in sets]


def pack_collections(
    model: nn.Module,
    tables: Sequence[EncodedTable],
    grids: Mapping[str, Grid],
    devices: Sequence[torch.device],
) -> dict[nn.Module, QuantizedCollection]:
    """Shards `tables` over `devices` by their grids, and maps each collection to its replacement."""
    collections_by_table, held = _collections_by_table(model), defaultdict(list)
    for members in _group_for_packing(tables, collections_by_table):
        packed = PackedTables(members, grids, devices)
        for collection in collections_by_table[members[0].config.name]:
            held[collection].append(packed)
    return {collection: QuantizedCollection(collection, mine, devices) for collection, mine in held.items()}


def frozen_copy(
    model: nn.Module, replacements: Mapping[nn.Module, nn.Module], device: torch.device | None = None
) -> nn.Module:
    """Returns a frozen deep copy in evaluation mode, with `replacements` swapped in and DDP unwrapped.

    The replacements are not copied. The rest of the copy is detached from any `Gate`, and moves to `device`
    if one is given.
    """
    memo = {id(old): new for old, new in replacements.items() if not isinstance(old, SingleTable)}
    for old, new in replacements.items():
        if isinstance(old, SingleTable):
            memo[id(old)] = served_module(old, new, memo)
    for module in reversed(list(model.modules())):
        if isinstance(module, DistributedDataParallel):
            memo[id(module)] = copy.deepcopy(module.module, memo)
    result = copy.deepcopy(model, memo).eval().requires_grad_(False)
    placed = {module for new in replacements.values() for module in new.modules()}
    for module in set(result.modules()) - placed:
        remove_gate(module)
    if device is not None:
        moved: dict[torch.Tensor, torch.Tensor] = {}  # so that tied weights stay tied
        for module in result.modules():
            if module not in placed:
                module._apply(lambda tensor: moved.setdefault(tensor, tensor.to(device)), recurse=False)
    return result
