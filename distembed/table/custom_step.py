"""An optimizer step whose rule is the user's Python function, in place of the fused update kernel.

Kernels still sum each row's gradients. The host then waits for the number of distinct rows, and the function
works on float32 copies of them.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from distembed.comm.ranks import Ranks
from distembed.table.bags import matrices
from distembed.table.table_set import TableSet
from distembed_kernels.memory import scratch
from distembed_kernels.segments import MALFORMED, Bags, prefix_sum
from distembed_kernels.tables import Matrices, Table
from distembed_kernels.unique import RowBlocks, unique
from distembed_kernels.update import StepState, rules, update
from distembed_kernels.update.reference import store_rows

# Takes the weights, their gradient, their moments, the step count and the number of the parameter group.
GroupRule = Callable[[Tensor, Tensor, list[Tensor], int, int], None]


class _NewRows(NamedTuple):
    """A shard's updated rows and moments, which are yet to be stored: the arguments of `store_rows`."""

    table: Table
    rows: Tensor
    step: int
    weight: Tensor
    first_moment: Tensor | None = None
    second_moment: Tensor | None = None


class CustomStep:
    """One step of a user's update rule: `add` the gradients, `compute` the new rows, and then `store` them.
    Nothing is written before `store`, so a rule that raises leaves the rows as they were."""

    def __init__(self, rule: GroupRule) -> None:
        self._rule = rule
        self._gradients: list[tuple[TableSet, Bags, Tensor, StepState]] = []
        self._new_rows: list[_NewRows] = []

    def add(self, tables: TableSet, bags: Bags, grad: Tensor, state: StepState) -> None:
        """Keeps `grad`, the gradient of the bags' output, for `compute`. `bags.ids` must be slots."""
        if len(bags.ids) and len(bags.segments.array):
            self._gradients.append((tables, bags, grad, state))

    @torch.inference_mode(False)  # a rule gets ordinary tensors, however `step` is called
    @torch.no_grad()
    def compute(self, ranks: Ranks, faults: Tensor | None) -> None:
        """Calls the rule for each shard with a gradient, unless a counter in `faults` shows a bad batch.

        A collective: if the rule raises on one rank, this raises on all.
        """
        with ranks.together("a custom update rule"):
            if faults is None or not faults.any():
                for gradient in self._gradients:
                    self._new_rows += self._run_rule(*gradient)

    def store(self) -> None:
        """Writes the rows that `compute` made to the tables."""
        for each in self._new_rows:
            store_rows(*each)

    def _run_rule(self, tables: TableSet, bags: Bags, grad: Tensor, state: StepState) -> Iterator[_NewRows]:
        """Runs the rule on copies of each shard's touched rows, and yields the results."""
        counts = state.counts.tolist()
        for number, (rows, row_grads) in enumerate(_sum_by_row(tables, bags, grad)):
            if len(rows):
                table, (group, steps, idle_steps) = tables.descriptors[number], counts[number]
                weight = table.weight.index_select(0, rows).float()
                kept = (each for each in (table.first_moment, table.second_moment) if each is not None)
                moments = [each.index_select(0, rows) for each in kept]
                self._rule(weight, row_grads, moments, steps - idle_steps, group)
                yield _NewRows(table, rows, steps, weight, *moments)


def _sum_by_row(tables: TableSet, bags: Bags, grad: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Returns each shard's touched slots `[n]` and their gradients `[n, width]`, averaged over ranks."""
    sizes, widths = tables.descriptors.rows, tables.descriptors.widths
    ignored_faults = bags.ids.new_zeros(MALFORMED, dtype=torch.int64)
    distinct = unique(bags, RowBlocks(sizes, prefix_sum(sizes)), torch.int64, ignored_faults)
    counts = np.diff(distinct.bounds.cpu().numpy())
    sums = scratch(int(counts @ widths), torch.float32, tables.device).zero_()
    renumbered = bags._replace(ids=distinct.inverse)
    update(Matrices(sums, counts, widths), renumbered, grad, rules.ACCUMULATE, runs=distinct.runs)
    if tables.ranks.size > 1:
        sums /= tables.ranks.size
    rows = distinct.ids[: int(counts.sum())].split_with_sizes(counts.tolist())
    return zip(rows, matrices(sums, counts, widths.tolist()), strict=True)
