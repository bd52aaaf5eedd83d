"""`quantize`: a model's tables in smaller number formats, less the rows that are pruned."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace

import torch
from torch import Tensor, nn

from distembed.inference.assembly import WHOLE, copy_with, pack_collections
from distembed.inference.collection import QuantizedCollection
from distembed.inference.encoded import EncodedTable, encode_table
from distembed.inference.sources import Checkpoint, Source, check_table_names, restore_dense, sources_of
from distembed.tables import DataType, TableConfig, find_collections


def quantize(
    model: nn.Module,
    dtype: DataType | Mapping[str, DataType] = DataType.INT8,
    *,
    keep: Mapping[str, Tensor] | None = None,
    remap: str = "array",
    checkpoint: Checkpoint = None,
) -> nn.Module:
    """An inference copy of `model`; for a sharded model, every rank calls this and gets the whole copy.

    `dtype` is one type, or a map by table in which a table left out keeps its own. `keep` maps a table to a
    boolean mask of the rows to keep, and `remap`, `array` or `hash`, says how ids find them. With
    `checkpoint`, all values come from that folder and `model` may be on the meta device.
    """
    if remap not in ("array", "hash"):
        raise ValueError(f"remap is {remap!r}, expected 'array' or 'hash'")
    if not isinstance(keep, Mapping | None):
        raise ValueError(f"keep is a {type(keep).__name__}, expected a map from table name to row mask")
    sources, masks = sources_of(model, checkpoint), keep or {}
    types = dtype if isinstance(dtype, Mapping) else dict.fromkeys(sources, dtype)
    check_table_names("dtype", types, sources)
    check_table_names("keep", masks, sources)
    tables = [
        encode_table(
            config,
            read,
            replace(config, data_type=types.get(name, config.data_type)).data_type,
            _checked_mask(config, masks[name]) if name in masks else None,
            hashed=remap == "hash",
        )
        for name, (config, read, _) in sources.items()
    ]
    result = copy_with(model, _pack_in_place(model, tables, sources))
    if checkpoint is not None:
        restore_dense(result, checkpoint)
    return result


def _checked_mask(config: TableConfig, mask: Tensor) -> Tensor:
    mask = torch.as_tensor(mask, device="cpu")
    if mask.dtype != torch.bool or mask.shape != (config.num_embeddings,):
        raise ValueError(
            f"table {config.name!r}: keep is {mask.dtype} of shape {tuple(mask.shape)}, "
            f"expected a boolean for each of its {config.num_embeddings} rows"
        )
    return mask


def _pack_in_place(
    model: nn.Module, tables: Iterable[EncodedTable], sources: Mapping[str, Source]
) -> dict[nn.Module, nn.Module]:
    """Each collection's tables stay on its device."""
    by_device = defaultdict(list)
    packed: dict[nn.Module, nn.Module] = {}
    for table in tables:
        by_device[sources[table.config.name].device].append(table)
    for device, mine in by_device.items():
        packed |= pack_collections(model, mine, dict.fromkeys(sources, WHOLE), [device])
    return packed


def _unchanged(sources: Mapping[str, Source]) -> list[EncodedTable]:
    return [encode_table(config, read, config.data_type, None, False) for config, read, _ in sources.values()]


def pack_unchanged(model: nn.Module) -> dict[nn.Module, nn.Module]:
    """The replacement, with the same values, of each collection that is not quantised yet."""
    sources = sources_of(model)
    return _pack_in_place(model, _unchanged(sources), sources)


def tables_as_they_are(model: nn.Module) -> list[EncodedTable]:
    """Every table, quantised or not, with the same values."""
    banks = {
        name: bank
        for collection in find_collections(model).values()
        if isinstance(collection, QuantizedCollection)
        for bank in collection.lookups.banks
        for name in bank.tables
    }
    return [*(bank.table(name) for name, bank in banks.items()), *_unchanged(sources_of(model))]
