"""Lookup interfaces, and their single-process implementations, which read the batch as it is."""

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
from distembed.lookup.batch import Batch, BatchReader, assert_on_device
from distembed.lookup.inputs import Inputs, StaticIds
from distembed.lookup.output_gradient import DistinctRows, OutputGradient, as_floats, copy_gradient, is_summed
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
    # While the rows are on their way from other ranks: the stream that sent for them.
    stream: torch.Stream | None
    in_flight: bool

    def take(self) -> Tensor:
        """Returns the pooled rows of `batch.bags`, waiting for them if need be. It is called once."""

    def backward(
        self, grad: OutputGradient, trainable: int, weights_learn: bool
    ) -> tuple[Tensor | None, list[Tensor]]:
        """Returns the gradient of `batch.bags.weights` if `weights_learn`, and the dense gradients of
        unsharded tables. Sharded tables keep theirs until `step()`.

        `trainable` is a mask of the `TableSet`, or of the collection's own tables if they are not sharded.
        """


class Call:
    """A batch that a lookup has started on. `parameters` are an unsharded collection's, one per table."""

    batch: Batch

    def send_headers(self) -> None:
        """Tells the other ranks the batch's sizes. A collective."""

    def send_ids(self) -> None:
        """Waits for the other ranks' headers, and starts the exchange of ids. A collective."""

    def sort_ahead(self) -> None:
        """Starts the sort that the update will need."""

    def fill_caches(self) -> None:
        """Starts fetching the batch's rows."""

    def tensors(self) -> object:
        """Returns a pytree of the device tensors made so far."""
        return self.batch.tensors()

    def forward(self, parameters: Sequence[Tensor], differentiable: bool) -> Output:
        """Starts the lookup. `differentiable` says whether a backward may follow."""
        raise NotImplementedError

    def without_rows(self, parameters: Sequence[Tensor]) -> Output:
        """Returns an `Output` only to run its backward, since `torch.compile` cannot keep the forward's."""
        return self.forward(parameters, differentiable=False)


class Lookup:
    """The interface through which a collection looks up batches, whether it is sharded or not."""

    tables: TableSet | None = None  # None until the collection is sharded
    training = True  # the collection's mode

    def __init__(self, spec: Spec, numbers: Sequence[int]) -> None:
        """`numbers` are the positions in the set of the collection's tables."""
        self.spec, self.numbers, self.mask = spec, numbers, sum(1 << number for number in numbers)

    def start(self, features: Any, parameters: Sequence[Tensor], keep: bool) -> Call:
        """Starts a call, by doing the work that needs no rows. `features` is a `KeyedJaggedTensor` or
        `Inputs`.

        With `keep`, the call outlives this forward, so it must not depend on the caller's buffers.
        """
        raise NotImplementedError


class UnshardedLookup(Lookup):
    """The lookup before `shard`, when the tables are ordinary parameters with dense gradients."""

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec, range(len(spec.tables)))
        self._reader = BatchReader(spec)

    def start(self, features: Any, parameters: Sequence[Tensor], keep: bool) -> Call:
        if self.spec.dynamic:
            name = self.spec.tables[self.spec.dynamic.index(True)]
            raise RuntimeError(
                f"table {name!r} is dynamic, and works once it is sharded; call distembed.shard"
            )
        if parameters[0].is_meta:
            raise RuntimeError("the tables are on the meta device; call distembed.shard on the model first")
        inputs = Inputs.of(features, self.spec.weighted)
        return _UnshardedCall(self._reader.read_local(inputs, parameters[0].device, keep))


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
        out = lookup(self._described(), self.batch.bags, self.batch.new_output(), faults)
        self.batch.check(faults)
        return out

    def backward(
        self, grad: OutputGradient, trainable: int, weights_learn: bool
    ) -> tuple[Tensor | None, list[Tensor]]:
        """Sums the output's gradient into a dense gradient for each trainable table; see `Output`."""
        bags, grad = self.batch.bags, as_floats(grad)
        learners = [table for number, table in enumerate(self.parameters) if trainable >> number & 1]
        totals = [allocate(table.shape, torch.float32, table.device).zero_() for table in learners]
        segments = bags.segments.plan(_trainable_segments, trainable, len(self.parameters))
        targets = Tables([*map(Table, totals)], grad.device)
        update(targets, bags._replace(segments=segments), grad, rules.ACCUMULATE)
        grads = [total.to(table.dtype) for total, table in zip(totals, learners, strict=True)]
        return weight_grad(self._described(), bags, grad) if weights_learn else None, grads

    def _described(self) -> Tables:
        """Checks the parameters' shapes, and returns their descriptors for the kernels."""
        spec = self.batch.spec
        for name, table, *shape in zip(spec.tables, self.parameters, spec.rows, spec.widths, strict=True):
            if list(table.shape) != shape:
                raise ValueError(
                    f"table {name!r} has a weight of shape {list(table.shape)}, expected {shape}"
                )
        return Tables(
            [Table(each.detach().contiguous()) for each in self.parameters], self.batch.faults.device
        )


def _trainable_segments(segments: Segments, trainable: int, count: int) -> Segments:
    """Keeps the segments of the tables in the mask `trainable`, and numbers those tables from 0."""
    learns = np.array([trainable >> number & 1 for number in range(count)])
    return segments.renumbered(np.where(learns, learns.cumsum() - 1, -1))


class LocalLookup(Lookup):
    """The lookup in sharded tables that are whole and on a single rank, so that nothing is exchanged."""

    tables: TableSet

    def __init__(
        self, spec: Spec, tables: TableSet, numbers: Sequence[int], options: Options, stats: Counter[str]
    ) -> None:
        super().__init__(spec, numbers)
        self.tables, self.options, self.stats = tables, options, stats
        self.reader = BatchReader(spec, tables.first_shards[numbers].tolist())
        self.on_accelerator = tables.device.type != "cpu"
        # Reading a batch's faults from a GPU would stall the host, so training leaves it to `step()`.
        self.defers = self.on_accelerator and not tables.cached
        self.unread: list[_DeferredCheck] = []
        weakref.finalize(self, _log_unread, self.unread, tables.device)
        # Sequences hand their ids back, and raw ids need all their bits.
        self._may_narrow = options.index_dtype == torch.int32 and spec.pooled and not spec.dynamic
        with torch.inference_mode(False):  # what only the device can count: ids looked up, and ids skipped
            self.device_counts = torch.zeros(2, dtype=torch.int64, device=tables.device)

    def start(self, features: Any, parameters: Sequence[Tensor], keep: bool) -> Call:
        inputs = Inputs.of(features, self.spec.weighted)
        if type(inputs.values) is StaticIds:
            inputs = inputs.values.unwrap(inputs, self)
        narrow = self._may_narrow and self.options.narrows(self.spec.most_rows, 0)
        batch = self.reader.read_local(inputs, self.tables.device, keep, narrow)
        if self.tables.cached and batch.spans is None:  # a cache slices the ids by their offsets
            batch.spans = batch.read_offsets(batch.shape.edges).T
        return _LocalCall(self, batch)

    def check(self, inputs: Inputs) -> None:
        """Raises `InputError` for a batch that a lookup would refuse. On the host it needs no device."""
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
        batch.check(batch.faults)

    def read_checks(self, wait: bool) -> None:
        """Raises for a bad batch in an earlier forward that has had no backward, which no step would check.

        Without `wait`, it reads only the results that have already reached the host.
        """
        while self.unread and (wait or self.unread[0].is_ready()):
            if not (check := self.unread.pop(0)).left_to_step:
                check.read()

    def settle_stats(self) -> None:
        """Brings `stats` up to date. It waits for the device."""
        if self.options.skip_bad_ids:
            self.read_checks(wait=True)
        for name, count in zip(("ids_looked_up", "skipped_ids"), self.device_counts.tolist(), strict=True):
            self.stats[name] += count
        self.device_counts.zero_()


class _DeferredCheck:
    """A batch's faults, on their way to the host. In a CUDA graph they stay on the device."""

    def __init__(self, batch: Batch, faults: Tensor, skip_bad_ids: bool, stats: Counter[str] | None) -> None:
        """`stats` is None in a graph."""
        self.faults = faults[MALFORMED if skip_bad_ids else BAD_IDS :]
        self.left_to_step = False
        self._batch, self._skip_bad_ids, self._stats = batch, skip_bad_ids, stats
        self._download = None if stats is None else Download(faults)

    def is_ready(self) -> bool:
        return self._download is None or self._download.ready()

    def read(self) -> None:
        """Waits for the faults, and raises `InputError` if the batch was bad."""
        if self._download is None or self._stats is None:
            return
        try:
            self._stats["skipped_ids"] += self._batch.check(self._download, self._skip_bad_ids)
        except InputError as error:
            raise InputError(f"in an earlier forward: {error}") from None
        self._download = None


def _log_unread(unread: list[_DeferredCheck], device: torch.device) -> None:
    """Logs the faults that no call is left to raise, when their lookup is deleted or the program ends."""
    for check in unread:
        try:
            if not check.left_to_step and not is_capturing(device):
                check.read()
        except InputError as error:
            logging.getLogger("distembed").error("a lookup's result was wrong, for a fault %s", error)


class _LocalCall(Call):
    runs: "Runs | None" = None
    distinct: DistinctRows | None = None

    def __init__(self, lookup: LocalLookup, batch: Batch) -> None:
        self.lookup, self.batch = lookup, batch

    def sort_ahead(self) -> None:
        if self.batch.spec.pooled or not is_summed(self.batch.bags):
            self.runs = self.lookup.tables.sort_ahead(self.batch.bags, self.lookup.mask)
        elif torch.is_grad_enabled():
            self._find_distinct_ahead()

    def _find_distinct_ahead(self) -> None:
        """Starts to find a sequence lookup's distinct ids on an accelerator, for backward to sum by."""
        tables, bags = self.lookup.tables, self.batch.bags
        trainable = tables.trainable & self.lookup.mask
        if self.lookup.on_accelerator and trainable and self.distinct is None and is_summed(bags):
            self.distinct = DistinctRows.find(tables, bags, trainable)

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
        """Runs the lookup. In training on an accelerator, its faults are read later, by `step()`."""
        lookup, batch, tables = self._lookup, self.batch, self._lookup.tables
        capturing = lookup.on_accelerator and is_capturing(tables.device)
        if lookup.unread and not capturing:
            lookup.read_checks(wait=not self._differentiable)
        out = batch.new_output(tables.dynamic is not None and lookup.training)  # see `add_initial`
        faults, skip_bad_ids = batch.take_faults(), lookup.options.skip_bad_ids
        self._slots = tables.lookup(batch.bags, batch.spans, out, faults, lookup.stats, lookup.training)
        self._version = tables.version
        if capturing:
            self._check_in_graph(faults)
        elif self._differentiable and lookup.defers and lookup.training and tables.assigned:
            self._check = _DeferredCheck(batch, faults, skip_bad_ids, lookup.stats)
            lookup.unread.append(self._check)
        elif skipped := batch.check(faults, skip_bad_ids):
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
            assert_on_device(self._check.faults)
        if lookup.options.skip_bad_ids:
            lookup.device_counts[1].add_(faults[BAD_IDS])

    def _count_ids(self) -> None:
        """Counts the ids looked up. On an accelerator the count stays there until `stats()` asks."""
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
        self, grad: OutputGradient, trainable: int, weights_learn: bool
    ) -> tuple[Tensor | None, list[Tensor]]:
        """Adds a copy of the gradient, or its sums by row, to the pending gradients; see `Output`."""
        lookup, tables, batch, products = self._lookup, self._lookup.tables, self.batch, None
        tables.check_trainable(trainable)
        if weights_learn:
            if self._version is not None:
                tables.check_unchanged(self._version)
            products = tables.weight_grad(
                batch.bags, batch.spans, self._slots, as_floats(grad), lookup.training
            )
        if trainable:
            if not batch.spec.pooled and (distinct := self._rows_to_sum(trainable)):
                gradient = distinct.summed(tables, grad)
            else:
                is_ours = batch.expansion is not None
                bags, kept = (
                    (batch.bags, as_floats(grad)) if is_ours else copy_gradient(batch, grad, self._runs)
                )
                gradient = Gradient(lookup.mask, bags, kept, None, self._slots, batch.spans, self._runs)
            if lookup.on_accelerator:
                gradient.stream = current_stream(tables.device)
            if self._check is not None:
                gradient.checks, self._check.left_to_step = (self._check,), True
            tables.add_gradient(gradient, trainable)
        return products, []

    def _rows_to_sum(self, trainable: int) -> DistinctRows | None:
        """Returns the distinct ids to sum a sequence's gradient by, or None if a copy is better."""
        tables, bags, distinct = self._lookup.tables, self.batch.bags, self._distinct
        if not is_summed(bags):
            return None
        if distinct is None or trainable & ~distinct.mask:
            distinct = DistinctRows.find(tables, bags, trainable)
        return distinct if distinct.are_worth_summing() else None
