"""One step of some tables: one sort and one fused update, however many tables there are."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from distembed.table.gradients import by_launch, join
from distembed.table.table import CacheSlots, FoundRows, Gradient, ShardedTable
from distembed.table.table_set import TableSet, cache_of
from distembed_kernels.blocks import sum_blocks
from distembed_kernels.memory import allocate, upload
from distembed_kernels.noise import signed
from distembed_kernels.registry import undispatched
from distembed_kernels.segments import prefix_sum
from distembed_kernels.update import update
from distembed_kernels.update.rules import FIRST_SUM, GRAD_SCALE, NEEDS, NOISE_KEY, Hyper, summed_columns

_STEP_KEY = 0xD1342543DE82EF95  # odd, so every step of a table has its own rounding noise
_update_rows = undispatched(update)


class StepSettings(NamedTuple):
    hyper: Hyper
    step: int  # counted from 1


def step_tables(tables: Sequence[ShardedTable], rule: int, settings: Mapping[str, StepSettings]) -> None:
    """Consumes the tables' gradients. A collective."""
    with ExitStack() as held:
        # Whatever can fail on some rank, such as a full cache or a lost peer, does so before any row changes.
        launches = [_prepare(members, held) for members in by_launch(tables)]
        for table in tables:
            if table.half_updated:
                table.check_whole()
        for table in tables:
            table.half_updated = True
        for members, gradient, found, slots in launches:
            if members.dynamic is not None and found is not None:
                admitted = members.dynamic.admit(gradient.bags, found)
                members.dynamic.reset_rows(
                    gradient.bags, admitted, admitted.rows if slots is None else slots.ids
                )
                by_row = gradient.bags._replace(ids=admitted.rows)
                gradient = replace(gradient, bags=by_row, reduced=False, runs=None)
            _update(members, gradient, slots, rule, settings)
        for table in tables:
            table.gradients = ()
            table.steps += 1
            table.clock += 1
            table.cache_moves += 1  # a prefetch may now take the slots
            table.half_updated = False


def check_step(tables: Sequence[ShardedTable]) -> None:
    """Raises what `step_tables` would refuse, and changes no row. A collective."""
    if any(table.placement.storage or (table.dynamic and table.dynamic.evict is None) for table in tables):
        with ExitStack() as held:
            for members in by_launch(tables):
                _prepare(members, held)


def _prepare(
    tables: TableSet, held: ExitStack
) -> tuple[TableSet, Gradient, FoundRows | None, CacheSlots | None]:
    """Joins the gradients, finds their rows, and holds those in their caches."""
    gradient, found, slots = join(tables), None, None
    bags, known = gradient.bags, gradient.slots.cached
    if tables.dynamic is not None:
        found, known = tables.dynamic.find(bags, gradient.slots.found), None
        if tables.cached or tables.dynamic.may_refuse:
            bags = bags._replace(ids=tables.dynamic.try_admit(bags, found).rows)
    if tables.cached:
        slots = held.enter_context(tables.in_cache(bags, known))
    gradient.values()
    return tables, gradient, found, slots


def _update(
    tables: TableSet,
    gradient: Gradient,
    slots: CacheSlots | None,
    rule: int,
    settings: Mapping[str, StepSettings],
) -> None:
    needs, bags, weights = NEEDS[rule], gradient.bags, tables.parts("weight")
    hyper, places = _numbers(tables, settings)
    runs, row_ids = gradient.runs, []
    if slots is not None:
        bags, runs = bags._replace(ids=slots.ids), None
        nothing = slots.ids.new_empty(0, dtype=torch.int64)
        row_ids = [cache_of(shard).row_ids if shard.storage.cached else nothing for shard in tables.shards]
        for shard in tables.shards:
            if shard in slots.used:
                cache_of(shard).mark_written(slots.used[shard])
    if runs is None and not bags.ids.is_cpu:
        runs = bags.sorted_runs([len(each) for each in weights], distinct=gradient.reduced and slots is None)

    grad, marks = gradient.values(), [shard.storage.marks for shard in tables.shards]

    def launch(sums: Tensor | None, measure: int) -> None:
        if weights:
            _update_rows(
                tables=weights,
                firsts=tables.parts("first") if needs.first else [],
                seconds=tables.parts("second") if needs.second or needs.row_second else [],
                ids=bags.ids,
                offsets=bags.offsets,
                weights=bags.weights,
                segments=bags.segments,
                grad=grad,
                rule=rule,
                hyper=torch.from_numpy(hyper),
                places=torch.from_numpy(places),
                row_ids=row_ids,
                sums=sums,
                measure=measure,
                runs=runs or [],
                marks=marks if any(map(Tensor.numel, marks)) else None,
            )

    if not (needs.rounds and tables.has_column_cuts):
        return launch(None, 0)
    row_sums = _RowSums(tables, gradient, slots)
    places[:, FIRST_SUM] = row_sums.first_lines
    for measure, columns in enumerate(summed_columns(rule), 1):
        launch(row_sums.sums, measure)
        row_sums.add_across_owners(columns)
    launch(row_sums.sums, 0)


def _numbers(tables: TableSet, settings: Mapping[str, StepSettings]) -> tuple[np.ndarray, np.ndarray]:
    """The kernel's `hyper` and `places`."""
    by_shard = [settings[shard.table] for shard in tables.shards]
    hyper, start = np.empty((len(by_shard), len(Hyper._fields)), np.float32), 0
    for each, run in groupby(by_shard):  # most tables share theirs
        stop = start + len(list(run))
        hyper[start:stop], start = each.hyper, stop
    if tables.ranks.size > 1:  # gradients are sums over ranks, and DDP averages
        hyper[:, GRAD_SCALE] /= tables.ranks.size
    places = tables.places.copy()
    # Float32 is not rounded, and numbers that stay the same need not be sent to a GPU again.
    for number, table in tables.rounded_shards:
        places[number, NOISE_KEY] = signed(table.initial.key + by_shard[number].step * _STEP_KEY)
    return hyper, places


class _RowSums:
    """The sums of squares of rows that are cut by columns, which some rules need over the whole row.

    The owners of a row block saw the same ids. So they list the same rows, and all know a bound on their
    number without asking the device.
    """

    def __init__(self, tables: TableSet, gradient: Gradient, slots: CacheSlots | None) -> None:
        self._ranks = ranks = tables.ranks
        cut = np.array([bool(t.placement.column_cuts) for t in tables.tables for _ in t.shards], bool)
        rows = [len(shard.rows) for shard in tables.shards]
        lines = np.minimum(gradient.bags.ids_per_table(len(rows)), rows).astype(np.int64) * cut
        edges = prefix_sum(lines)
        self.first_lines = np.where(cut, edges[:-1], -1)
        self.sums = allocate((int(edges[-1]), 3), torch.float32, ranks.device)

        # For each row block held here: its table, its owners by column, its lines, and where ours start.
        self._blocks: list[tuple[ShardedTable, Sequence[int], int, list[int]]] = []
        first_shards = prefix_sum([len(table.shards) for table in tables.tables])[:-1].tolist()
        for table, shard in zip(tables.tables, first_shards, strict=True):
            for owners in table.placement.ranks:
                held = owners.count(ranks.rank)
                if held and lines[shard]:
                    self._blocks.append(
                        (table, owners, int(lines[shard]), edges[shard : shard + held].tolist())
                    )
                shard += held

        # A cache lists rows in the order of its own slots; between ranks they travel in the rows' order.
        self._row_orders: list[tuple[Tensor, Tensor]] = []
        for number, each in enumerate(tables.shards):
            if cut[number] and slots is not None and each in slots.used:
                order = cache_of(each).rows_in(np.sort(slots.used[each])).argsort()
                self._row_orders.append(
                    (self.sums[edges[number] :][: len(order)], upload(order, ranks.device))
                )

    def add_across_owners(self, columns: range) -> None:
        """Replaces partial sums with the whole row's. All owners add in one order, to the same bits."""
        ranks, width = self._ranks, len(columns)
        sent: list[list[tuple[int, int]]] = [[] for _ in range(ranks.size)]  # first line, lines
        receive = [0] * ranks.size
        received: list[list[tuple[int, int]]] = []  # by row block and column: owner, place in what it sends
        for table, owners, lines, first_lines in self._blocks:
            for rank in set(owners):
                sent[rank] += [(first, lines) for first in first_lines]
                table.stats["bytes_sent"] += 4 * width * lines * len(first_lines) * (rank != ranks.rank)
            received.append([])
            for rank in owners:
                received[-1].append((rank, receive[rank]))
                receive[rank] += lines * width

        packing, size = [], 0
        for first, lines in (part for parts in sent for part in parts):
            packing.append((3 * first + columns.start, 3, size, width, lines, width, -1))
            size += lines * width
        adding, starts = [], prefix_sum(receive).tolist()
        for (_, _, lines, first_lines), parts in zip(self._blocks, received, strict=True):
            for first in first_lines:
                target = 3 * first + columns.start
                adding += [(starts[rank] + at, width, target, 3, lines, width, -1) for rank, at in parts]

        for lines_here, order in self._row_orders:
            lines_here.copy_(lines_here[order])
        flat, packed = self.sums.view(-1), allocate(size, torch.float32, ranks.device)
        if packing:
            sum_blocks(flat, packed, torch.from_numpy(np.array(packing, np.int64)), None)
        send = [width * sum(lines for _, lines in parts) for parts in sent]
        arrived = ranks.all_to_all(packed, send, receive, "the sums of rows cut by columns")
        if adding:
            sum_blocks(arrived, flat, torch.from_numpy(np.array(adding, np.int64)), None)
        for lines_here, order in self._row_orders:
            lines_here.index_copy_(0, order, lines_here.clone())
