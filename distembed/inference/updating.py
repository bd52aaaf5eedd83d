"""`apply_changes`: brings a quantised copy from one checkpoint to the next while it serves.

Everything is checked, encoded and built first. Calls wait only while rows are written and modules swapped.
"""

import copy
import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from distembed.checkpoint.changes import Changes, TableChanges, read_changes
from distembed.errors import CheckpointError
from distembed.inference.collection import QuantizedCollection
from distembed.inference.encoding import Chunk, EncodedTable, dense_entries, encode_rows, spans
from distembed.inference.gate import Gate, gate_of
from distembed.inference.packed_tables import PackedTables
from distembed.tables import find_collections

_START_OVER = "distembed.quantize(model, checkpoint=...)"


class _Write(NamedTuple):
    packed: PackedTables
    table: str
    rows: Tensor
    chunk: Chunk


def apply_changes(served: nn.Module, path: str | os.PathLike[str]) -> None:
    """Makes `served`, a copy from `quantize(model, checkpoint=...)`, answer as a copy of the next checkpoint.

    `path` is from `save_changes`. A gap, a repeat or a damaged file raises `CheckpointError` and changes
    nothing. A call of `served` in another thread sees the old values or the new, never a mix.
    """
    if not isinstance(served, nn.Module):
        raise TypeError(f"the model is a {type(served).__name__}, expected a torch.nn.Module before the path")
    if (gate := gate_of(served, only_root=True)) is None or gate.checkpoint is None:
        raise CheckpointError(
            f"the model's rows are not those of a known checkpoint; expected the whole copy that "
            f"{_START_OVER} returned, not a wrapper of it, with no other state loaded into it"
        )
    changes = read_changes(path)
    with gate.applying, torch.no_grad():
        _check_order(gate, changes, path)
        collections = [
            each for each in find_collections(served).values() if isinstance(each, QuantizedCollection)
        ]
        writes: list[_Write] = []
        rebuilt: dict[PackedTables, PackedTables] = {}
        for packed in dict.fromkeys(packed for each in collections for packed in each.lookups.packed_tables):
            tables = [packed.table(name) for name in packed.tables]
            changed = [_with_new_ids(table, changes, path) for table in tables]
            if any(new is not old for new, old in zip(changed, tables, strict=True)):
                rebuilt[packed] = packed.holding(changed)
            for table in changed:
                writes += _writes(rebuilt.get(packed, packed), table, changes.tables[table.config.name])
        for write in writes:
            if write.packed in rebuilt.values():  # which nobody reads yet
                write.packed.scatter(*write[1:])
        own = dense_entries(served)
        if odd := own.keys() ^ changes.dense.keys():
            raise CheckpointError(f"only one of the model and {path} has the entry {min(odd)!r}")
        backup = copy.deepcopy(own)

        with gate.changing(), torch.inference_mode():  # in which the copy may have been made
            _wait_for_devices(served)
            try:
                served.load_state_dict(changes.dense, strict=False)
            except Exception as error:
                served.load_state_dict(backup, strict=False)
                raise CheckpointError(f"{path} does not suit the model: {error}") from error
            for write in writes:
                if write.packed not in rebuilt.values():
                    write.packed.scatter(*write[1:])
            for collection in collections:
                collection.replace_tables(rebuilt)
            _wait_for_devices(served)
            gate.checkpoint = changes.checkpoint  # last, so that a call that was interrupted can be repeated


def _check_order(gate: Gate, changes: Changes, path: object) -> None:
    if gate.checkpoint == changes.since:
        return
    earlier, later = changes.paths
    if gate.checkpoint == changes.checkpoint:
        raise CheckpointError(f"the model already has the changes in {path}, which lead to {later}")
    raise CheckpointError(
        f"{path} holds the changes since {earlier} ({changes.since}), but the model is at another checkpoint "
        f"({gate.checkpoint}); apply each file once and in order, or start over with {_START_OVER}"
    )


def _with_new_ids(table: EncodedTable, changes: Changes, path: object) -> EncodedTable:
    """The table with the ids that it will have: itself if they stay. The rows of new ids are zero."""
    config, found = table.config, changes.tables.get(table.config.name)
    if found is None or found.weight.shape != (len(found.ids), config.embedding_dim):
        raise CheckpointError(f"{path} has no rows that suit table {config.name!r}")
    if not config.dynamic:
        if found.rows == config.num_embeddings:
            return table
        if table.kept is not None:
            raise CheckpointError(
                f"table {config.name!r} has grown to {found.rows} rows in {path}, and its keep mask says "
                f"nothing of the new ones; start over with {_START_OVER} and a new mask"
            )
        return replace(table, config=replace(config, num_embeddings=found.rows))
    assert table.kept is not None
    stays = ~torch.isin(table.kept, found.removed)
    kept, order = torch.cat([table.kept[stays], found.ids]).unique(return_inverse=True)
    if torch.equal(kept, table.kept):
        return table

    def chunks() -> Iterator[Chunk]:
        for span, (codes, scales) in zip(
            spans(table.rows, config.embedding_dim), table.chunks(), strict=True
        ):
            picked = stays[slice(*span)]
            yield (
                codes.view(torch.uint8)[picked].view(codes.dtype),
                None if scales is None else scales[picked],
            )

    return replace(table, kept=kept, chunks=chunks, order=order)


def _writes(packed: PackedTables, table: EncodedTable, changes: TableChanges) -> Iterator[_Write]:
    for start, stop in spans(len(changes.ids), table.config.embedding_dim):
        ids, weight = changes.ids[start:stop], changes.weight[start:stop]
        rows = ids
        if table.kept is not None:
            rows, after = (torch.searchsorted(table.kept, ids, right=right) for right in (False, True))
            ids, rows, weight = (each[after > rows] for each in (ids, rows, weight))  # but the pruned
        if len(ids):
            yield _Write(
                packed, table.config.name, rows, encode_rows(table.config, ids, weight, table.data_type)
            )


def _wait_for_devices(model: Any) -> None:
    """Other threads' calls may have work queued on streams of their own."""
    for device in {each.device for each in (*model.parameters(), *model.buffers())}:
        if device.type != "cpu":
            torch.get_device_module(device).synchronize(device)
