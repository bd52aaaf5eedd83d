"""The lookup interfaces, and their single-process implementations. `Lookup.start` turns a batch into a
`Call`, and `Call.forward` gives an `Output`, which yields the rows and runs backward. A *mask* is an int with
a bit per table. *Faults* are a small device tensor in which kernels count bad ids and flag malformed lengths.
"""

import logging
import weakref
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import torch
from torch import Tensor

from distembed.errors import InputError
from distembed.lookup.batch import Batch, BatchReader, assert_no_faults_on_device
from distembed.lookup.inputs import Inputs, StaticIds
from distembed.lookup.output_gradient import (
    DistinctRows,
    OutputGradient,
    as_float32,
    copy_gradient,
    is_large_enough_to_sum,
)
from distembed.lookup.spec import Options, Spec
from distembed.table.bags import id_spans
from distembed.table.table_set import NO_SLOTS, Gradient, TableSet
from distembed_kernels.check_batch import count_bad_ids
from distembed_kernels.lookup import lookup
from distembed_kernels.memory import Download, allocate, current_stream, is_capturing
from distembed_kernels.registry import exact_backend
from distembed_kernels.segments import BAD_IDS, MALFORMED, Segments
from distembed_kernels.tables import Table, Tables
from distembed_kernels.update import rules, update
from distembed_kernels.weight_grad import weight_grad

if TYPE_CHECKING:
    from distembed_kernels.gpu.runs import Runs


class Output(Protocol):
    """The result of one forward, which also runs its backward."""

    batch: Batch
    stream: torch.Stream | None  # on which the output dist was started, if there is one
    in_flight: bool  # the rows are still on their way from other ranks

    def take(self) -> Tensor:
        """Returns the looked-up rows of `batch.bags`, computing or awaiting them. It may be called once."""

    def backward(
        self, grad: OutputGradient, trainable_mask: int, weights_need_grad: bool
    ) -> tuple[Tensor | None, list[Tensor]]:
        """Returns the gradient of the per-sample weights or None, and those of unsharded trainable tables.

        Sharded tables store their gradients until `step()`. `trainable_mask` has a bit per table of the
        `TableSet`, or of the collection if it is not sharded.
        """


class Call:
    """One batch's lookup, started but not yet run. `parameters` are unsharded tables' weights, if any."""

    batch: Batch

    def send_headers(self) -> None:
        """Starts the all-to-all that tells each rank how many ids to expect. A collective."""

    def send_ids(self) -> None:
        """Waits for the other ranks' headers, and starts the exchange of ids. A collective."""

    def sort_ahead(self) -> None:
        """Starts sorting the ids by row now, so that the optimizer step need not."""

    def fill_caches(self) -> None:
        """Starts loading the batch's rows into the caches of cached tables."""

    def tensors(self) -> object:
        """Returns a pytree of the device tensors made so far."""
        return self.batch.tensors()

    def forward(self, parameters: Sequence[Tensor], differentiable: bool) -> Output:
        """Starts the lookup. `differentiable` says whether a backward may follow."""
        raise NotImplementedError

    def output_for_backward(self, parameters: Sequence[Tensor]) -> Output:
        """Returns an `Output` for running only `backward`, since a compiled op cannot save the forward's."""
        return self.forward(parameters, differentiable=False)


class Lookup:
    """The interface through which a collection looks up batches, whether it is sharded or not."""

    tables: TableSet | None = None  # None until the collection is sharded
    training = True  # the collection's mode

    def __init__(self, spec: Spec, numbers: Sequence[int]) -> None:
        """`numbers` has the index of each of the collection's tables in their `TableSet`."""
        self.spec, self.numbers, self.mask = spec, numbers, sum(1 << number for number in numbers)

    def start(self, features: Any, parameters: Sequence[Tensor], copy_inputs: bool) -> Call:
        """Reads and routes a `KeyedJaggedTensor` or `Inputs`, without reading any table's rows yet.

        With `copy_inputs`, the `Call` stays valid if the caller then overwrites the batch's tensors.
        """
        raise NotImplementedError


class UnshardedLookup(Lookup):
    """The lookup before `shard`, when the tables are ordinary parameters with dense gradients."""

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec, range(len(spec.tables)))
        self._reader = BatchReader(spec)

    def start(self, features: Any, parameters: Sequence[Tensor], copy_inputs: bool) -> Call:
        if self.spec.dynamic:
            name = self.spec.tables[self.spec.dynamic.index(True)]
            raise RuntimeError(
                f"table {name!r} is dynamic, and works once it is sharded; call distembed.shard"
            )
        if parameters[0].is_meta:
            raise RuntimeError("the tables are on the meta device; call distembed.shard on the model first")
        inputs = Inputs.of(features, self.spec.weighted)
        return _UnshardedCall(self._reader.read_local(inputs, parameters[0].device, copy_inputs))


@dataclass
class _UnshardedCall(Call):
    batch: Batch

    def forward(self, parameters: Sequence[Tensor], differentiable: bool) -> Output:
        return _UnshardedOutput(self.batch, parameters)


@dataclass
class _UnshardedOutput:
    batch: Batch
    parameters: Sequence[Tensor]
    stream: torch.Stream | None = None
    in_flight: bool = False

    def take(self) -> Tensor:
        faults = self.batch.take_faults()
        out = lookup(self._table_descriptors(), self.batch.bags, self.batch.new_output(), faults)
        self.batch.check_faults(faults)
        return out

    def backward(
        self, grad: OutputGradient, trainable_mask: int, weights_need_grad: bool
    ) -> tuple[Tensor | None, list[Tensor]]:
        """Sums the output's gradient into a dense gradient for each trainable table; see `Output`."""
        bags, grad = self.batch.bags, as_float32(grad)
        trained = [table for number, table in enumerate(self.parameters) if trainable_mask >> number & 1]
        totals = [allocate(table.shape, torch.float32, table.device).zero_() for table in trained]
        segments = bags.segments.plan(_trainable_segments, trainable_mask, len(self.parameters))
        targets = Tables([*map(Table, totals)], grad.device)
        update(targets, bags._replace(segments=segments), grad, rules.ACCUMULATE)
        grads = [total.to(table.dtype) for total, table in zip(totals, trained, strict=True)]
        return weight_grad(self._table_descriptors(), bags, grad) if weights_need_grad else None, grads

    def _table_descriptors(self) -> Tables:
        """Wraps the parameters as `Tables` for the kernels. Raises `ValueError` for a wrong shape."""
        spec = self.batch.spec
        for name, table, *shape in zip(spec.tables, self.parameters, spec.rows, spec.widths, strict=True):
            if list(table.shape) != shape:
                raise ValueError(
                    f"table {name!r} has a weight of shape {list(table.shape)}, expected {shape}"
                )
        return Tables(
            [Table(each.detach().contiguous()) for each in self.parameters], self.batch.faults.device
        )


def _trainable_segments(segments: Segments, trainable_mask: int, num_tables: int) -> Segments:
    """Returns only the segments of the tables in `trainable_mask`, with those tables renumbered from 0."""
    is_trainable = np.array([trainable_mask >> number & 1 for number in range(num_tables)])
    return segments.renumbered(np.where(is_trainable, is_trainable.cumsum() - 1, -1))


class LocalLookup(Lookup):
    """The lookup after `shard` in a single process, when no table is split and so no id is routed."""

    tables: TableSet

    def __init__(
        self, spec: Spec, tables: TableSet, numbers: Sequence[int], options: Options, stats: Counter[str]
    ) -> None:
        """`numbers` has the index of each of the collection's tables in `tables`."""
        super().__init__(spec, numbers)
        self.tables, self.options, self.stats = tables, options, stats
        self.reader = BatchReader(spec, tables.first_shards[numbers].tolist())
        self.on_accelerator = tables.device.type != "cpu"
        # Reading a batch's faults from a GPU would stall the host, so training leaves it to `step()`.
        self.defers_checks = self.on_accelerator and not tables.cached
        self.unread_checks: list[_DeferredCheck] = []
        weakref.finalize(self, _log_unread_faults, self.unread_checks, tables.device)
        # Sequences hand their ids back, and raw ids need all their bits.
        self._may_use_int32 = options.index_dtype == torch.int32 and spec.pooled and not spec.dynamic
        with torch.inference_mode(False):  # what only the device can count: ids looked up, and ids skipped
            self.device_counts = torch.zeros(2, dtype=torch.int64, device=tables.device)

    def start(self, features: Any, parameters: Sequence[Tensor], copy_inputs: bool) -> Call:
        inputs = Inputs.of(features, self.spec.weighted)
        if type(inputs.values) is StaticIds:
            inputs = inputs.values.unwrap(inputs, self)
        as_int32 = self._may_use_int32 and self.options.may_use_int32(self.spec.max_rows, 0)
        batch = self.reader.read_local(inputs, self.tables.device, copy_inputs, as_int32)
        if self.tables.cached and batch.spans is None:  # a cache slices the ids by their offsets
            batch.spans = batch.read_offsets(batch.shape.edges).T
        return _LocalCall(self, batch)

    def check(self, inputs: Inputs) -> None:
        """Raises `InputError` for a bad batch, without looking it up. A CPU batch is checked on the CPU."""
        device = inputs.values.device if isinstance(inputs.values, Tensor) else self.tables.device
        batch = self.reader.read(inputs, device, backend=exact_backend(device))
        if not self.options.skip_bad_ids:
            dynamic = self.tables.dynamic
            fixed = (
                self.tables.segments_of(batch.bags.segments, ~dynamic.mask)
                if dynamic
                else batch.bags.segments
            )
            count_bad_ids(self.tables.descriptors, batch.bags._replace(segments=fixed), batch.faults)
        batch.check_faults(batch.faults)

    def read_deferred_checks(self, wait: bool) -> None:
        """Raises `InputError` if the batch of an earlier forward was bad.

        It skips forwards that have had a backward, which `step()` checks. Without `wait`, it reads only the
        faults that have already reached the host.
        """
        while self.unread_checks and (wait or self.unread_checks[0].is_ready()):
            if not (check := self.unread_checks.pop(0)).is_left_to_step:
                check.read()

    def sync_stats(self) -> None:
        """Waits for the device, and adds its counts of looked-up and skipped ids to `stats`."""
        if self.options.skip_bad_ids:
            self.read_deferred_checks(wait=True)
        for name, count in zip(("ids_looked_up", "skipped_ids"), self.device_counts.tolist(), strict=True):
            self.stats[name] += count
        self.device_counts.zero_()


class _DeferredCheck:
    """A check of a batch whose faults go to the host asynchronously, so that forward need not wait."""

    def __init__(self, batch: Batch, faults: Tensor, skip_bad_ids: bool, stats: Counter[str] | None) -> None:
        """Starts copying `faults` to the host. In a CUDA graph `stats` is None, and nothing is copied."""
        self.faults = faults[MALFORMED if skip_bad_ids else BAD_IDS :]
        self.is_left_to_step = False
        self._batch, self._skip_bad_ids, self._stats = batch, skip_bad_ids, stats
        self._download = None if stats is None else Download(faults)

    def is_ready(self) -> bool:
        return self._download is None or self._download.ready()

    def read(self) -> None:
        """Waits for the faults, and raises `InputError` if the batch was bad."""
        if self._download is None or self._stats is None:
            return
        try:
            self._stats["skipped_ids"] += self._batch.check_faults(self._download, self._skip_bad_ids)
        except InputError as error:
            raise InputError(f"in an earlier forward: {error}") from None
        self._download = None


def _log_unread_faults(unread: list[_DeferredCheck], device: torch.device) -> None:
    """Logs the faults that no call is left to raise, when their lookup is deleted or the program ends."""
    for check in unread:
        try:
            if not check.is_left_to_step and not is_capturing(device):
                check.read()
        except InputError as error:
            logging.getLogger("distembed").error("a lookup's result was wrong, for a fault %s", error)


class _LocalCall(Call):
    runs: "Runs | None" = None
    distinct: DistinctRows | None = None

    def __init__(self, lookup: LocalLookup, batch: Batch) -> None:
        self.lookup, self.batch = lookup, batch

    def sort_ahead(self) -> None:
        if self.batch.spec.pooled or not is_large_enough_to_sum(self.batch.bags):
            self.runs = self.lookup.tables.sort_ahead(self.batch.bags, self.lookup.mask)
        elif torch.is_grad_enabled():
            self._find_distinct_ahead()

    def _find_distinct_ahead(self) -> None:
        """On an accelerator, starts finding the distinct ids that backward sums a sequence's gradient by."""
        tables, bags = self.lookup.tables, self.batch.bags
        mask = tables.trainable & self.lookup.mask
        if self.lookup.on_accelerator and mask and self.distinct is None and is_large_enough_to_sum(bags):
            self.distinct = DistinctRows.find(tables, bags, mask)

    def fill_caches(self) -> None:
        self.lookup.tables.fill_caches(self.batch.bags, self.batch.spans)

    def tensors(self) -> object:
        return self.batch.tensors(), self.runs, self.distinct

    def forward(self, parameters: Sequence[Tensor], differentiable: bool) -> Output:
        if differentiable and not self.batch.spec.pooled:
            self._find_distinct_ahead()
        return _LocalOutput(self, differentiable)


class _LocalOutput:
    stream: torch.Stream | None = None
    in_flight = False
    _slots = NO_SLOTS
    _check: _DeferredCheck | None = None
    _version: int | None = None  # of the tables, when their rows were read

    def __init__(self, call: _LocalCall, differentiable: bool) -> None:
        self.batch, self._lookup, self._runs = call.batch, call.lookup, call.runs
        self._distinct, self._differentiable = call.distinct, differentiable

    def take(self) -> Tensor:
        """Runs the lookup and checks the batch. Training on an accelerator defers that check to `step()`."""
        lookup, batch, tables = self._lookup, self.batch, self._lookup.tables
        capturing = lookup.on_accelerator and is_capturing(tables.device)
        if lookup.unread_checks and not capturing:
            lookup.read_deferred_checks(wait=not self._differentiable)
        out = batch.new_output(tables.dynamic is not None and lookup.training)  # see `add_initial`
        faults, skip_bad_ids = batch.take_faults(), lookup.options.skip_bad_ids
        self._slots = tables.lookup(batch.bags, batch.spans, out, faults, lookup.stats, lookup.training)
        self._version = tables.version
        if capturing:
            self._check_in_graph(faults)
        elif self._differentiable and lookup.defers_checks and lookup.training and tables.assigned:
            self._check = _DeferredCheck(batch, faults, skip_bad_ids, lookup.stats)
            lookup.unread_checks.append(self._check)
        elif skipped := batch.check_faults(faults, skip_bad_ids):
            lookup.stats["skipped_ids"] += skipped
        if batch.shape.covers_batch and not capturing and not batch.inputs.padded:
            lookup.stats["ids_looked_up"] += batch.bags.ids.numel()
        else:
            self._count_ids()
        return out

    def _check_in_graph(self, faults: Tensor) -> None:
        """Checks the batch on the device alone, since a replayed CUDA graph cannot raise."""
        lookup, batch = self._lookup, self.batch
        if lookup.tables.dynamic is not None:
            lookup.tables.dynamic.is_captured = True
        self._check = _DeferredCheck(batch, faults, lookup.options.skip_bad_ids, None)
        if not batch.inputs.checked:
            assert_no_faults_on_device(self._check.faults)
        if lookup.options.skip_bad_ids:
            lookup.device_counts[1].add_(faults[BAD_IDS])

    def _count_ids(self) -> None:
        """Adds the batch's ids to the stat `ids_looked_up`, or to `device_counts` if the host would wait."""
        lookup, batch, bags = self._lookup, self.batch, self.batch.bags
        if batch.spans is not None or bags.ids.is_cpu:
            lookup.stats["ids_looked_up"] += int(np.diff(id_spans(bags, batch.spans)).sum())
        elif batch.shape.covers_batch and not batch.shape.whole_copies:
            lookup.device_counts[0].add_(bags.offsets[-1])
        else:
            (edges,) = batch.shape.edges_on_device.on(bags.ids.device)
            first, last = bags.offsets[edges].view(2, -1)
            lookup.device_counts[0].add_((last - first).sum())

    def backward(
        self, grad: OutputGradient, trainable_mask: int, weights_need_grad: bool
    ) -> tuple[Tensor | None, list[Tensor]]:
        """Queues a copy of `grad`, or its sums by id, on the tables for the next `step()`; see `Output`."""
        lookup, tables, batch, weights_grad = self._lookup, self._lookup.tables, self.batch, None
        tables.check_trainable(trainable_mask)
        if weights_need_grad:
            if self._version is not None:
                tables.check_unchanged(self._version)
            weights_grad = tables.weight_grad(
                batch.bags, batch.spans, self._slots, as_float32(grad), lookup.training
            )
        if trainable_mask:
            if not batch.spec.pooled and (distinct := self._distinct_ids_to_sum_by(trainable_mask)):
                gradient = distinct.sum_gradient(tables, grad)
            else:
                owns_grad = batch.expansion is not None
                bags, kept = (
                    (batch.bags, as_float32(grad)) if owns_grad else copy_gradient(batch, grad, self._runs)
                )
                gradient = Gradient(lookup.mask, bags, kept, None, self._slots, batch.spans, self._runs)
            if lookup.on_accelerator:
                gradient.stream = current_stream(tables.device)
            if self._check is not None:
                gradient.checks, self._check.is_left_to_step = (self._check,), True
            tables.add_gradient(gradient, trainable_mask)
        return weights_grad, []

    def _distinct_ids_to_sum_by(self, trainable_mask: int) -> DistinctRows | None:
        """Returns a sequence lookup's distinct ids, or None if copying its gradient beats summing it."""
        tables, bags, distinct = self._lookup.tables, self.batch.bags, self._distinct
        if not is_large_enough_to_sum(bags):
            return None
        if distinct is None or trainable_mask & ~distinct.mask:
            distinct = DistinctRows.find(tables, bags, trainable_mask)
        return distinct if distinct.are_worth_summing() else None
