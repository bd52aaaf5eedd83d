"""Which rows of each table on this rank have changed since the checkpoints that it last saved or loaded.

A checkpoint is known by the name of its data folder, so it may be renamed or copied. An older one is
forgotten only once a newer one is published, so a save that fails loses no change.
"""

from collections.abc import Iterable
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from torch import nn

from distembed.table.module import TableModule
from distembed.table.storage.row_set import RowSet
from distembed.table.table import TableShard

# By shard: its rows, and the places of its waiting list. None if any may have changed.
ChangedRows = dict[TableShard, tuple[RowSet, RowSet]] | None

_histories: WeakKeyDictionary[nn.Module, dict[str, ChangedRows]] = WeakKeyDictionary()


def changes_by_checkpoint(module: Any) -> dict[str, ChangedRows]:
    """A table's changes up to now, with the oldest checkpoint first."""
    known = _histories.pop(module, {})  # an interrupt must not leave it with some changes missing
    new = {shard: _collect(module, shard) for shard in _shards(module)}
    for checkpoint, changes in known.items():
        for shard, found in new.items():
            if found is None:
                known[checkpoint] = None
            elif changes is not None:
                for rows, more in zip(changes[shard], found, strict=True):
                    rows.add(more)
    _histories[module] = known
    return known


def record(module: Any, checkpoint: str, exactly: bool = True) -> None:
    """Notes that the table has just been saved or loaded: `exactly`, or with parts left as they were."""
    tracked = exactly and isinstance(module, TableModule)
    changes = {shard: (RowSet(), RowSet()) for shard in _shards(module)} if tracked else None
    changes_by_checkpoint(module)[checkpoint] = changes


def hand_over(unsharded: nn.Module, sharded: TableModule) -> None:
    _histories[sharded] = dict.fromkeys(_histories.get(unsharded, ()))


def forget_before(modules: Iterable[nn.Module], checkpoint: str) -> None:
    for module in modules:
        known = _histories.get(module, {})
        while checkpoint in known and (oldest := next(iter(known))) != checkpoint:
            del known[oldest]


def forget(module: nn.Module) -> None:
    _histories.pop(module, None)


def _shards(module: Any) -> list[TableShard]:
    return module.table.shards if isinstance(module, TableModule) else []


def _collect(module: TableModule, shard: TableShard) -> tuple[np.ndarray, np.ndarray] | None:
    written, nothing = shard.storage.collect_changes(), np.empty(0, np.int64)
    indexed = [nothing] * 2 if shard.index is None else shard.index.collect_changed_places(module.table.clock)
    if written is None or indexed is None:
        return None
    written.add(indexed[0])
    return written.ascending(), indexed[1]
