"""One optimizer step: a sort and a fused update for each `TableSet`. A *mask* has a bit for each table of a
set, a table's *clock* is its number of steps, and `faults` are error counters on the device."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from distembed.errors import InputError
from distembed.table.custom_step import CustomStep
from distembed.table.dynamic import FoundRows
from distembed.table.gradients import drop_after_error, merge_for_update, move_to_current_stream
from distembed.table.row_sums import ColumnShardSums
from distembed.table.table_set import CacheSlots, Gradient, PendingCheck, TableSet, cache_of
from distembed_kernels.memory import Constants, upload_into
from distembed_kernels.registry import backend
from distembed_kernels.segments import int_array
from distembed_kernels.update import NewStep, StepState, count_step, sort_runs, update
from distembed_kernels.update.rules import GRAD_SCALE, IDLE_STEPS, NEEDS, STEPS, summed_columns

_MAX_MASKS = 64


class Launch(NamedTuple):
    """The input of one launch of the update: a gradient, with its ids' dynamic rows and cache slots."""

    gradient: Gradient
    found: FoundRows | None = None
    slots: CacheSlots | None = None


class TableUpdate:
    """One optimizer's tables in one `TableSet`, with its settings and step counts on the device."""

    def __init__(self, tables: TableSet, groups: np.ndarray, group_count: int) -> None:
        """`groups` has each table's parameter group, or -1 if it is not this optimizer's."""
        self.tables, self.groups, self.mask = tables, groups, tables.mask(iter((groups >= 0).tolist()))
        self.state = StepState(group_count, len(tables.shards), tables.device)
        self.trained = 0  # the mask of the tables that had a gradient in the last step
        self._idle: dict[int, Constants] = {}  # the argument of `NewStep`, by the mask of trained tables

    def write_settings(self, hyper: np.ndarray) -> None:
        """Copies `hyper`, which has a `Hyper` for each parameter group, to the device."""
        if (ranks := self.tables.ranks.size) > 1:  # gradients are sums over ranks, and DDP averages
            hyper = hyper.copy()
            hyper[:, GRAD_SCALE] /= ranks
        upload_into(self.state.settings, hyper)

    def write_counts(self, steps: np.ndarray, idle_steps: np.ndarray) -> None:
        """Copies the step counts `[tables]`, and the counts of steps without a gradient, to the device."""
        upload_into(self.state.counts, int_array(self.groups, steps, idle_steps)[self.tables.table_of_shard])

    def read_counts(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns `(steps, idle_steps)`, both `[tables]`, from the device. It needs a world size of 1."""
        counts = self.state.counts.cpu().numpy()[self.tables.first_shards[:-1]]
        return counts[:, STEPS], counts[:, IDLE_STEPS]

    def prepare(self, locks: ExitStack | None) -> list[Launch]:
        """Waits for the pending gradients, merges them, finds their rows, and returns a `Launch` for each.

        It does all that can fail on some rank, such as a full cache or a lost peer, and changes no row. It
        adds the caches' locks to `locks`, which is None if no table is cached or dynamic.
        """
        tables, pending = self.tables, self.tables.pending
        if tables.device.type != "cpu":
            move_to_current_stream(tables)
        if len(pending) == 1 and not pending[0].tables & (tables.with_copies | ~self.mask):
            self.trained, gradients = pending[0].tables, pending[:]
        else:
            self.trained = tables.pending_mask() & self.mask
            gradients = merge_for_update(tables, self.trained)
        if tables.half_updated:
            tables.check_not_half_updated(self.trained)
        launches = []
        for gradient in gradients:
            gradient.values()
            launches.append(Launch(gradient) if locks is None else self._find_rows(gradient, locks))
        return launches

    def _find_rows(self, gradient: Gradient, locks: ExitStack) -> Launch:
        """Finds a gradient's rows in dynamic tables' indexes, and brings them into their caches."""
        tables, bags, known = self.tables, gradient.bags, gradient.slots.cached
        found = tables.find_again(bags, gradient.slots)
        if tables.dynamic is not None and found is not None:
            known = None
            if tables.cached or tables.dynamic.may_refuse:
                bags = bags._replace(ids=tables.dynamic.try_admit(bags, found).rows)
        slots = locks.enter_context(tables.in_cache(bags, gradient.spans, known)) if tables.cached else None
        return Launch(gradient, found, slots)

    def apply(
        self, launches: list[Launch], rule: int, faults: Tensor | None, custom: CustomStep | None
    ) -> None:
        """Admits new ids and launches the update, or hands the gradients to `custom`.

        If any of `faults` is nonzero, the kernels change nothing but the step counts.
        """
        tables = self.tables
        new_step: NewStep | None = NewStep(self._idle.get(self.trained) or self._build_idle_flags(), faults)
        for gradient, found, slots in launches:
            bags, runs = gradient.bags, gradient.runs
            if tables.dynamic is not None and found is not None:
                if faults is not None:  # with no ids in its bags, a bad batch admits none
                    bags = bags._replace(offsets=bags.offsets.masked_fill(faults.any(), 0))
                admitted = tables.dynamic.admit(bags, found)
                rows = admitted.rows if slots is None else slots.ids
                tables.dynamic.reset_rows(tables.descriptors, bags, admitted, rows)
                bags, runs = bags._replace(ids=admitted.rows), None
            if slots is not None:
                bags, runs = bags._replace(ids=slots.ids), None
                for shard, used in slots.used.items():
                    cache_of(shard).mark_written(used)
            if custom is not None:
                custom.add(tables, bags, gradient.values(), self.state)
                continue
            arguments = tables.descriptors, bags, gradient.values(), rule, self.state
            if not (tables.column_cut & gradient.tables and NEEDS[rule].rounds):
                update(*arguments, new_step, runs)
            else:
                runs, cut = (
                    runs or sort_runs(bags, tables.descriptors),
                    ColumnShardSums(tables, gradient, slots),
                )
                for measure, columns in enumerate(summed_columns(rule), 1):
                    update(*arguments, new_step if measure == 1 else None, runs, cut.sums, measure)
                    cut.add_across_owners(columns)
                update(*arguments, None, runs, cut.sums)
            new_step = None
        if new_step is not None:
            count_step(self.state, rule, new_step, backend(tables.device))
        if tables.dynamic is not None:
            self.advance_clocks(1)

    def advance_clocks(self, steps: int) -> None:
        """Adds `steps` to the clocks of its dynamic tables that are trainable or have just been trained."""
        tables = self.tables
        if tables.dynamic is not None:
            aging = (self.trained | tables.trainable & self.mask) & tables.dynamic.mask
            tables.dynamic.advance(tables.flags(aging), steps)

    def names_by_group(self, mask: int) -> dict[int, list[str]]:
        """Returns the names of the tables of `mask`, by parameter group."""
        found: dict[int, list[str]] = {}
        for group, name in zip(
            self.groups[self.tables.flags(mask)].tolist(), self.tables.names(mask), strict=True
        ):
            found.setdefault(group, []).append(name)
        return found

    def _build_idle_flags(self) -> Constants:
        """Builds and caches flags `[shards]` that are 1 where the table has no gradient in this step."""
        if len(self._idle) >= _MAX_MASKS:
            self._idle.clear()
        is_idle = ~self.tables.flags(self.trained)[self.tables.table_of_shard]
        return self._idle.setdefault(self.trained, Constants(is_idle.astype(np.int64)))


def step_tables(updates: Sequence[TableUpdate], rule: int, custom: CustomStep | None) -> None:
    """Applies the pending gradients to the tables, and drops them. A collective.

    Raises `InputError` for an invalid batch, whose update the kernels skip. The host reads the validation's
    result only after it has queued the update, so the device never waits for the host.
    """
    for each in updates:
        if each.tables.cached or each.tables.dynamic is not None:
            with ExitStack() as locks:
                return _step(updates, rule, custom, locks)
    return _step(updates, rule, custom, None)


def check_step(updates: Sequence[TableUpdate]) -> None:
    """Raises `InputError` if a step would find a cache or table full, and changes no row. A collective."""
    with ExitStack() as locks:
        for each in updates:
            if each.tables.cached or (each.tables.dynamic is not None and each.tables.dynamic.may_refuse):
                each.prepare(locks)


def _step(
    updates: Sequence[TableUpdate], rule: int, custom: CustomStep | None, locks: ExitStack | None
) -> None:
    """The body of `step_tables`: prepares all sets, launches their updates, and then checks their batches."""
    checks: list[PendingCheck] = []
    faults, prepared = [], []
    for each in updates:
        if each.tables.ranks.size > 1 and (diverged := _divergence_flag(each, updates)) is not None:
            faults.append(diverged)
        prepared.append(each.prepare(locks))
        for launch in prepared[-1]:
            checks += launch.gradient.checks
    faults += [check.faults for check in checks]
    all_faults = None if not faults else faults[0] if len(faults) == 1 else torch.cat(faults)

    for each in updates:
        each.tables.half_updated |= each.trained
    for each, launches in zip(updates, prepared, strict=True):
        each.apply(launches, rule, all_faults, custom)
    if custom is not None:
        _finish_custom_step(custom, updates, all_faults)
    try:
        for check in checks:
            check.read()
    except InputError:
        drop_after_error({each.tables: each.mask for each in updates})
        for each in updates:
            each.advance_clocks(-1)
            each.tables.half_updated &= ~each.trained
        raise
    for each in updates:
        tables = each.tables
        if each.trained or tables.dynamic is not None:
            tables.drop_gradients(each.mask)
            tables.mark_changed()
            tables.half_updated &= ~each.trained


def _finish_custom_step(custom: CustomStep, updates: Sequence[TableUpdate], faults: Tensor | None) -> None:
    """Runs a user's rule and stores its rows. If the rule raises, it sets the clocks back by a step."""
    try:
        custom.compute(updates[0].tables.ranks, faults)
    except Exception:
        for each in updates:  # the rule has changed no row, but dynamic tables have admitted their new ids
            each.advance_clocks(-1)
            dynamic = each.tables.dynamic.mask if each.tables.dynamic else 0
            each.tables.half_updated &= ~each.trained | dynamic
        raise
    custom.store()


def _divergence_flag(update: TableUpdate, updates: Sequence[TableUpdate]) -> Tensor | None:
    """Returns a flag on the device that is 1 if the ranks have made different calls, or None if they cannot
    have. If the host already knows that they have, it drops the gradients and raises `InputError`."""
    try:
        return update.tables.ranks.order_mismatch_flag() if update.tables.pending else None
    except InputError:
        drop_after_error({each.tables: each.mask for each in updates})
        raise
