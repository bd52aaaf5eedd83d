"""`apply_changes`: brings a quantised copy from one checkpoint to the next while it serves.

Everything is checked, encoded and built first. Calls wait only while rows are written and modules swapped.
"""

import copy
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from distembed._torch import pytree
from distembed.checkpoint.changes import Changes, TableChanges, read_changes
from distembed.errors import CheckpointError
from distembed.files import PathOrUrl
from distembed.inference._torch import uncompiled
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


class RowCounts(NamedTuple):
    """What a change did to the stored rows of one table."""

    changed: int
    added: int
    removed: int


class AppliedChanges(NamedTuple):
    """The result of `apply_changes`. The two checkpoints are named as by `version_of`."""

    since: str
    version: str
    tables: dict[str, RowCounts]
    dense: list[str]  # the `state_dict` keys of the other entries whose values changed


def apply_changes(served: nn.Module, path: PathOrUrl) -> AppliedChanges:
    """Makes a served copy answer as a copy of the next checkpoint does, while other threads call it.

    Each call of `served` or of one of its methods, compiled or not, sees the old values or the new ones.

    Args:
        served: A copy from `quantize(model, checkpoint=...)`, or `torch.compile` of one.
        path: The path or URL of a file from `save_changes`.

    Returns:
        The two checkpoints, how many rows of each table changed, were added and were removed, and the dense
        entries that changed.

    Raises:
        CheckpointError: A file was skipped or repeated, or this one is damaged or does not suit the model.
        ValueError: A row does not fit its number format. After either error nothing has changed.

    Example:
        report = de.apply_changes(served, "s3://models/today.changes")
        print(report.version, report.tables["user"].added)
    """
    if not isinstance(served, nn.Module):
        raise TypeError(f"the model is a {type(served).__name__}, expected a torch.nn.Module before the path")
    served = uncompiled(served)
    if (gate := gate_of(served, only_root=True)) is None or gate.checkpoint is None:
        raise CheckpointError(
            f"the model's rows are not those of a known checkpoint; expected the whole copy that "
            f"{_START_OVER} returned, not a wrapper of it, with no other state loaded into it"
        )
    changes = read_changes(path)
    with gate.preparing_change(), torch.no_grad():
        _check_order(gate, changes, path)
        update = _Update(served, changes, path)
        with gate.changing():
            if gate.bypassed:
                raise RuntimeError(
                    "the model is called by code that was compiled with fullgraph=True, and that graph "
                    "cannot wait for a change; quantise the checkpoint again, and compile the copy itself "
                    "or leave out fullgraph=True"
                )
            update.commit(gate)
    return update.report


class _Update:
    """One change of a served copy. The constructor checks and builds all that it can, and changes nothing."""

    def __init__(self, served: nn.Module, changes: Changes, path: PathOrUrl) -> None:
        self._served, self._changes, self._path = served, changes, path
        self._collections = [
            each for each in find_collections(served).values() if isinstance(each, QuantizedCollection)
        ]
        self._writes: list[_Write] = []  # to tables that are being served
        self._rebuilt: dict[PackedTables, PackedTables] = {}
        self.report = AppliedChanges(changes.since, changes.checkpoint, {}, [])
        in_use = (packed for each in self._collections for packed in each.lookups.packed_tables)
        for packed in dict.fromkeys(in_use):
            self._prepare(packed)
        own = dense_entries(served)
        if odd := own.keys() ^ changes.dense.keys():
            raise CheckpointError(f"only one of the model and {path} has the entry {min(odd)!r}")
        self._old_dense = copy.deepcopy(own)
        self.report.dense.extend(key for key in own if not _equal(own[key], changes.dense[key]))

    def _prepare(self, packed: PackedTables) -> None:
        before = [packed.table(name) for name in packed.tables]
        after = [_with_new_ids(table, self._changes, self._path) for table in before]
        target = packed
        if any(new is not old for new, old in zip(after, before, strict=True)):
            target = self._rebuilt[packed] = packed.holding(after)
        for old, new in zip(before, after, strict=True):
            name, written = new.config.name, 0
            for write in _writes(target, new, self._changes.tables[name]):
                written += len(write.rows)
                if target is packed:
                    self._writes.append(write)
                else:  # nobody reads the new tables yet
                    target.scatter(*write[1:])
            removed = 0
            if new is not old and old.kept is not None:
                removed = int(torch.isin(old.kept, self._changes.tables[name].removed).sum())
            added = new.rows - old.rows + removed
            self.report.tables[name] = RowCounts(written - added, added, removed)

    def commit(self, gate: Gate) -> None:
        """No call may be under way."""
        self._leave_memory_to(gate.lent_memory())
        with torch.inference_mode():  # in which the copy may have been made
            try:
                self._write(gate)
            except CheckpointError:
                raise
            except BaseException:  # such as Ctrl-C, which must not leave half a change to be served
                self._write(gate)
                raise

    def _leave_memory_to(self, lent: set[int]) -> None:
        """Moves the model to copies of that memory, since another thread may be saving a `state_dict`."""
        for tensor in (*self._served.parameters(), *self._served.buffers()) if lent else ():
            if tensor.layout is torch.strided and tensor.untyped_storage().data_ptr() in lent:
                with torch.inference_mode(tensor.is_inference()):
                    tensor.data = tensor.detach().clone()

    def _write(self, gate: Gate) -> None:
        """Safe to repeat."""
        _wait_for_devices(self._served)
        try:
            self._served.load_state_dict(self._changes.dense, strict=False)
        except Exception as error:
            self._served.load_state_dict(self._old_dense, strict=False)
            raise CheckpointError(f"{self._path} does not suit the model: {error}") from error
        for write in self._writes:
            write.packed.scatter(*write[1:])
        for collection in self._collections:
            collection.replace_tables(self._rebuilt)
        _wait_for_devices(self._served)
        gate.checkpoint = self._changes.checkpoint


def _equal(old: Any, new: Any) -> bool:
    """Compares two `state_dict` entries. A module's extra state may be any nesting of tensors and values."""
    (old_leaves, old_nesting), (new_leaves, new_nesting) = map(pytree.tree_flatten, (old, new))
    return old_nesting == new_nesting and all(
        torch.equal(a, b.to(a)) if isinstance(a, Tensor) and isinstance(b, Tensor) else np.array_equal(a, b)
        for a, b in zip(old_leaves, new_leaves, strict=True)
    )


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
