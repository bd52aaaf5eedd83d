"""The planner's view of the model and its data: each table's shape, and the ids that a step looks up."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from distembed.errors import PlanError
from distembed.planning.groups import ShardingGroup
from distembed.planning.skew import Skew, expected_distinct_uniform
from distembed.planning.validation import amount, integer, set_frozen
from distembed_kernels.buckets import bucket_count, bucket_start, nearest_bucket
from distembed_kernels.update.rules import NEEDS

CommDtype = torch.dtype | tuple[torch.dtype | None, torch.dtype | None] | None


def comm_dtypes(given: CommDtype) -> tuple[torch.dtype, torch.dtype]:
    """Returns the (output, gradient) dtypes that a `comm_dtype` argument means, or raises `PlanError`."""
    pair = given if isinstance(given, tuple | list) else (given, given)
    allowed = None, torch.float32, torch.float16, torch.bfloat16
    if len(pair) != 2 or any(each not in allowed for each in pair):
        raise PlanError(
            f"comm_dtype is {given!r}, expected torch.float32, torch.float16 or torch.bfloat16, "
            "or a pair of those for forward and backward"
        )
    return pair[0] or torch.float32, pair[1] or torch.float32


class Use(NamedTuple):
    """How one embedding collection looks up a table."""

    collection: int  # its position among the model's collections, each of which has its own all-to-alls
    pooled: bool
    weighted: bool
    features: int  # how many read the table
    ids: float  # per sample, over all the features


@dataclass(frozen=True)
class Table:
    """What the planner needs to know of one table."""

    rows: int
    columns: int
    element_size: float  # bytes
    rule: int  # the kernels' number for its optimizer's update rule
    uses: tuple[Use, ...]
    skew: Skew | None = None  # None: every row is as likely as any other
    host_rows_free: bool = False  # on `Host`, whether the plan counts on most rows never being written
    index_size: int = 0  # bytes per row of a dynamic table's index; 0 for a fixed table

    def __post_init__(self) -> None:
        uses = tuple(
            Use(
                integer("collection", use.collection, 0),
                bool(use.pooled),
                bool(use.weighted),
                integer("features", use.features, 0),
                amount("ids", use.ids),
            )
            for use in self.uses
        )
        set_frozen(self, rows=integer("rows", self.rows, 1), columns=integer("columns", self.columns, 1))
        set_frozen(self, uses=uses, element_size=amount("element_size", self.element_size, positive=True))
        set_frozen(self, index_size=integer("index_size", self.index_size, 0))
        if self.rule not in NEEDS:
            raise PlanError(f"the update rule is {self.rule!r}, expected one of {list(NEEDS)}")
        if self.skew and self.skew.edges[-1] != self.rows:
            raise PlanError(f"the skew covers {self.skew.edges[-1]} rows, expected {self.rows}")

    @cached_property
    def pooled(self) -> bool:
        """Whether any collection pools this table's rows into bags."""
        return any(use.pooled for use in self.uses)

    @property
    def max_row_blocks(self) -> int:
        """The most row shards that the table can have: one per row, or per bucket of a dynamic table."""
        return bucket_count(self.rows) if self.index_size else self.rows

    def nearest_cut(self, row: int) -> int:
        """The nearest row at which a shard may start: `row`, or a bucket boundary of a dynamic table."""
        return bucket_start(self.rows, nearest_bucket(self.rows, row)) if self.index_size else row

    def state_bytes_per_row(self, width: np.ndarray) -> np.ndarray:
        """The bytes of optimizer state per row of a shard that has `width` columns."""
        needs = NEEDS[self.rule]
        return 4 * ((needs.first + needs.second) * width + needs.row_second)


@dataclass(frozen=True)
class Workload:
    """The tables, and the settings of a step that all of them share."""

    tables: dict[str, Table]
    batch_size: int  # per rank
    index_size: int = 8  # bytes of an id or a length on the wire
    value_size: int = 4  # bytes of an output on the wire
    dense_bytes: int = 0  # of the parameters outside the tables
    gradient_size: int = 0  # bytes of a gradient on the wire; 0 stands for `value_size`

    def __post_init__(self) -> None:
        for name, least in ("batch_size", 1), ("index_size", 1), ("value_size", 1), ("dense_bytes", 0):
            set_frozen(self, **{name: integer(name, getattr(self, name), least)})
        set_frozen(self, gradient_size=integer("gradient_size", self.gradient_size, 0) or self.value_size)

    @cached_property
    def collections(self) -> int:
        """The number of embedding collections that look up the tables."""
        return len({use.collection for table in self.tables.values() for use in table.uses})

    def demand(self, name: str, group: ShardingGroup) -> Demand:
        """Returns the expected lookups per step in the table `name`, cached for each size of group."""
        if (key := (name, group.world_size, group.job.world_size)) not in self._demands:
            self._demands[key] = Demand(self.tables[name], self.batch_size, *key[1:])
        return self._demands[key]

    @cached_property
    def _demands(self) -> dict[tuple[str, int, int], Demand]:
        """The cache behind `demand`, keyed by table name, group size and world size."""
        return {}


# The first axis of `Demand.per_block`. For a range of rows: their number, their share of the ids, and how
# many are touched in a step by one rank's bags, its sequences, both, its sharding group, and all ranks.
ROWS, SHARE, POOLED_DISTINCT, SEQUENCE_DISTINCT, RANK_DISTINCT, GROUP_DISTINCT, WORLD_DISTINCT = range(7)


class Demand:
    """The expected lookups of one table in a step. Counts are for one rank's batch, except that
    `GROUP_DISTINCT` is for a sharding group's batches and `WORLD_DISTINCT` for all ranks'.
    """

    def __init__(self, table: Table, batch_size: int, group_size: int, world_size: int) -> None:
        """Estimates the ids and distinct rows that a step looks up in each range of the table's rows."""
        self.table = table
        pooled = [use for use in table.uses if use.pooled]
        sequence = [use for use in table.uses if not use.pooled]
        self.features = sum(use.features for use in table.uses)
        self.bags = batch_size * sum(use.features for use in pooled)
        self.pooled_ids = batch_size * sum(use.ids for use in pooled)
        self.weighted_ids = batch_size * sum(use.ids for use in pooled if use.weighted)
        self.sequence_ids = batch_size * sum(use.ids for use in sequence)

        skew = table.skew
        self.edges = np.array(skew.edges if skew else (0, table.rows), dtype=float)
        rows = np.diff(self.edges)
        share = np.divide(skew.ids, sum(skew.ids)) if skew else np.ones(1)

        def distinct(num_ids: float) -> np.ndarray:
            """Returns the expected number of distinct rows that `num_ids` ids touch in each row range."""
            return (
                skew.expected_distinct(num_ids) if skew else expected_distinct_uniform(num_ids, rows, share)
            )

        ids = self.pooled_ids + self.sequence_ids
        quantities = [
            rows,
            share,
            sum((distinct(batch_size * use.ids) for use in pooled), 0 * rows),
            sum((distinct(batch_size * use.ids) for use in sequence), 0 * rows),
            distinct(ids),
            distinct(ids * group_size),
            distinct(ids * world_size),
        ]
        self.cumulative = np.zeros((len(quantities), len(self.edges)))  # sums over the rows below each edge
        self.cumulative[:, 1:] = np.cumsum(quantities, axis=1)
        self.whole = self.cumulative[:, -1:]  # [7, 1] as `per_block` gives for a table that is not cut
        # The distinct rows of n steps are n ** growth times one step's. That decides a cache's misses.
        self.growth = 1.0
        if skew and ids:
            later = distinct(4 * ids * world_size).sum() / self.cumulative[WORLD_DISTINCT, -1]
            self.growth = float(np.clip(np.log(later) / np.log(4), 0.05, 1))

    def per_block(self, row_edges: np.ndarray) -> np.ndarray:
        """Returns each row block's number of rows, share of the ids and expected distinct rows per step, as
        [7, row blocks]. The constants `ROWS` to `WORLD_DISTINCT` index the first axis.
        """
        rows = np.diff(row_edges).astype(float)
        if self.table.skew is None:
            quantities = self.whole * (rows / self.table.rows)
        else:
            quantities = np.diff([np.interp(row_edges, self.edges, quantity) for quantity in self.cumulative])
        quantities[ROWS] = rows
        return quantities
