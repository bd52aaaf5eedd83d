"""Tracks which rows of each table have changed on this rank since recent checkpoints, for incremental saves.

A checkpoint is known by the name of its data folder, so it may be renamed or copied. An older one is
forgotten only once a newer one is published, so a save that fails loses no change.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from torch import nn

from distembed.table.module import TableModule
from distembed.table.state_dict import poll_live_views
from distembed.table.storage.rows import RowSet
from distembed.table.table import TableShard


@dataclass
class Changes:
    """What has happened to a table on this rank since one checkpoint."""

    # By shard: the changed rows, and changed entries of `IdIndex.waiting`. None if any may have changed.
    rows: dict[TableShard, tuple[RowSet, RowSet]] | None = None
    exposed: bool = False  # the user has had a view of its memory, and may have written other rows


_histories: WeakKeyDictionary[nn.Module, dict[str, Changes]] = WeakKeyDictionary()


def changes_by_checkpoint(module: Any) -> dict[str, Changes]:
    """Updates and returns a table's changes since each tracked checkpoint, oldest first."""
    known = _histories.pop(module, {})  # an interrupt must not leave it with some changes missing
    for shard in _shards(module):
        found, exposed = _collect_changes(module, shard), poll_live_views(shard)
        for changes in known.values():
            changes.exposed |= exposed
            if found is None:
                changes.rows = None
            elif changes.rows is not None:
                for rows, more in zip(changes.rows[shard], found, strict=True):
                    rows.add(more)
    _histories[module] = known
    return known


def record(module: nn.Module, checkpoint: str, exactly: bool = True) -> None:
    """Starts tracking a table's changes since `checkpoint`, which has just been saved or loaded.

    Pass `exactly=False` if the table differs from the checkpoint already; all rows then count as changed.
    """
    tracked = exactly and isinstance(module, TableModule)
    rows = {shard: (RowSet(), RowSet()) for shard in _shards(module)} if tracked else None
    changes_by_checkpoint(module)[checkpoint] = Changes(rows)


def hand_over(unsharded: nn.Module, sharded: TableModule) -> None:
    """Makes `sharded` track the checkpoints that `unsharded` did, with every row counted as changed."""
    _histories[sharded] = {checkpoint: Changes() for checkpoint in _histories.get(unsharded, ())}


def forget_before(modules: Iterable[nn.Module], checkpoint: str) -> None:
    """Stops tracking these tables' changes since any checkpoint older than `checkpoint`."""
    for module in modules:
        known = _histories.get(module, {})
        while checkpoint in known and (oldest := next(iter(known))) != checkpoint:
            del known[oldest]


def forget(module: nn.Module) -> None:
    """Drops all that is known of a table's checkpoints."""
    _histories.pop(module, None)


def _shards(module: nn.Module) -> list[TableShard]:
    """Returns this rank's shards of a table's module, or none if it is not sharded."""
    return module.table.shards if isinstance(module, TableModule) else []


def _collect_changes(module: TableModule, shard: TableShard) -> tuple[np.ndarray, np.ndarray] | None:
    """Returns `(rows, entries of IdIndex.waiting)` changed since the last call, or None if unknown."""
    written, nothing = shard.storage.collect_changes(), np.empty(0, np.int64)
    module.table.describe()  # the first count allocates the bits that the update sets
    indexed = (
        [nothing] * 2 if shard.index is None else shard.index.collect_changed_entries(module.table.clock)
    )
    if written is None or indexed is None:
        return None
    written.add(indexed[0])
    return written.ascending(), indexed[1]
