"""Picks each table's return strategy for one batch, where the user left it to the planner.

The planner chose for the bag length that it was told or guessed. A requester keeps that choice unless its own
bags are clearly longer or shorter and the other strategy then moves fewer rows. It uses nothing from earlier
steps, so a resumed run repeats bit for bit.
"""

from collections.abc import Sequence

import numpy as np

from distembed.lookup.batch import Batch, BatchShape
from distembed.lookup.routes import ROWS, route_kinds
from distembed.lookup.spec import Spec
from distembed.table.table import ShardedTable

_SWITCH_FACTOR = 1.5  # how much longer or shorter than planned the bags must be
_GATHER_COST = 1.5  # a gathered row costs this many partial sums, since the requester sorts and pools


class Strategies:
    """Chooses, for each table and batch, whether owners return partial sums or distinct rows."""

    def __init__(self, spec: Spec, tables: Sequence[ShardedTable]) -> None:
        """Records each table's planned strategy, and whether a batch may override it."""
        kinds = [route_kinds(spec, table.placement, table.sharding_ranks.size) for table in tables]
        self._is_planned_gather = np.array([each[0] == ROWS for each in kinds])
        self._is_adaptive = np.array([len(each) > 1 for each in kinds])
        self._any_adaptive = bool(self._is_adaptive.any())
        self._table_of = np.array([feature.table for feature in spec.features])
        self._rows = np.array(spec.rows, np.float64)
        self._row_blocks = np.array([len(table.placement.row_cuts) + 1 for table in tables])
        self._planned_length = np.array([_planned_bag_length(table) for table in tables])
        self._shape: BatchShape | None = None  # of the last batch
        self._expectation: tuple[np.ndarray, ...] = ()

    def choose_gathered(self, batch: Batch) -> np.ndarray:
        """Returns a bool `[tables]`: true where owners are to return distinct rows, and not partial sums."""
        if not self._any_adaptive:
            return self._is_planned_gather
        if batch.shape is not self._shape:
            self._shape, self._expectation = batch.shape, self._planned_id_counts(batch.shape)
        bags, expected, fewest, most = self._expectation
        ids = self._ids_per_table(batch, expected)
        if not np.count_nonzero(differs := (ids < fewest) | (ids > most)):
            return self._is_planned_gather
        distinct = -self._rows * np.expm1(-ids / self._rows)  # of uniform ids; skewed ones give fewer
        return np.where(differs, _GATHER_COST * distinct < bags * self._row_blocks, self._is_planned_gather)

    def _planned_id_counts(self, shape: BatchShape) -> tuple[np.ndarray, ...]:
        """Returns four `[tables]` arrays for batches of this shape: the number of bags, the number of ids
        that the planner expects, and the fewest and the most ids for which the planned strategy is kept."""
        first, last = shape.edges
        bags = np.bincount(self._table_of, last - first)
        expected = bags * self._planned_length
        fewest = np.where(self._is_adaptive & ~self._is_planned_gather, expected / _SWITCH_FACTOR, -np.inf)
        most = np.where(self._is_adaptive & self._is_planned_gather, expected * _SWITCH_FACTOR, np.inf)
        return bags, expected, fewest, most

    def _ids_per_table(self, batch: Batch, expected: np.ndarray) -> np.ndarray:
        """Counts the batch's ids `[tables]`. If the host would have to wait, it scales `expected` instead."""
        offsets, hint = batch.bags.offsets, batch.inputs.ids_per_key
        if offsets.is_cpu:
            start, stop = offsets.numpy()[batch.shape.edges]
            return np.bincount(self._table_of, stop - start)
        if hint is not None:
            return np.bincount(self._table_of, np.array(hint)[batch.shape.key_positions])
        # The lengths were never on the host, which knows only their total.
        return expected * (len(batch.inputs.values) / max(expected.sum(), 1))


def _planned_bag_length(table: ShardedTable) -> float:
    """Returns the mean bag length that the planner assumed for the table."""
    uses = [use for use in table.plan.workload.tables[table.name].uses if use.pooled]
    return sum(use.ids for use in uses) / max(sum(use.features for use in uses), 1)
