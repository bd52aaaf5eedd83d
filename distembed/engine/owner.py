"""The shards of one collection on this rank: looks up bags in them, and records their gradients."""

from collections import Counter
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from distembed.engine import caches
from distembed.engine.bags import Bags
from distembed.engine.phases import phase
from distembed.engine.table import Record, ShardedTable


class Owner:
    def __init__(self, tables: Sequence[ShardedTable], stats: Counter[str]) -> None:
        self.tables, self.stats = list(tables), stats
        self.shards = [shard for table in tables for shard in table.shards]  # the `TABLE` of bags' segments
        self.cached = any(table.placement.storage for table in tables)  # on any rank

    def lookup(self, bags: Bags) -> tuple[Tensor, Tensor]:
        bags = self._admitted(bags, self.stats)
        with phase("lookup"):
            return bags.lookup([shard.storage.parts["weight"] for shard in self.shards])

    def weight_grad(self, bags: Bags, grad: Tensor) -> Tensor:
        return self._admitted(bags).weight_grad(
            [shard.storage.parts["weight"] for shard in self.shards], grad
        )

    def warm(self, bags: Bags) -> None:
        caches.warm(self.shards, bags)

    def _admitted(self, bags: Bags, stats: Counter[str] | None = None) -> Bags:
        if self.cached:
            with self.tables[0].ranks.together():  # only the owner can tell that its cache is too small
                bags = caches.admit(self.shards, bags, stats=stats)
        return bags

    def learners(self, trainable: Sequence[bool]) -> list[ShardedTable]:
        """The tables that are not frozen. Their gradients would pile up unused without an optimizer."""
        tables = [table for table, learns in zip(self.tables, trainable, strict=True) if learns]
        if unclaimed := [table.name for table in tables if table.claim is None]:
            raise RuntimeError(
                f"no optimizer updates the sharded tables {unclaimed}: make one from distembed.optim before "
                "calling backward, or freeze them with requires_grad_(False)"
            )
        return tables

    def record(
        self,
        tables: Sequence[ShardedTable],
        bags: Bags,
        grad: Tensor,
        check: Callable[[], object] | None = None,
    ) -> None:
        """Keeps `bags` and `grad`, which nobody else may change."""
        record = Record(tuple(tables), self.shards, bags, grad, check=check)
        for table in tables:
            table.records.append(record)
        # At the end of this backward pass, so that a table used twice still takes one step.
        for callback in dict.fromkeys(table.after_backward for table in tables if table.after_backward):
            torch.autograd.Variable._execution_engine.queue_callback(callback)
