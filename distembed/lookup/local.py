"""What every lookup offers; and those in whole tables in one process, which read the batch as it is."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from distembed.errors import InputError
from distembed.lookup.batch import Batch, BatchShape, read_local_batch
from distembed.lookup.inputs import Inputs
from distembed.lookup.spec import Options, Spec
from distembed.table.bags import Bags
from distembed.table.table import NO_SLOTS, Gradient, Slots
from distembed.table.table_set import TableSet, keep_for_step
from distembed_kernels.blocks import sum_blocks
from distembed_kernels.memory import Download, allocate, scratch, scratch_copy, upload
from distembed_kernels.registry import undispatched
from distembed_kernels.segments import BAGS, START, STRIDE, int_table, prefix_sum

_sum_blocks = undispatched(sum_blocks)


class Output(Protocol):
    """One forward's rows, and what its backward needs."""

    batch: Batch
    in_flight: bool  # the rows are still on their way from other ranks

    def take(self) -> Tensor:
        """The flat output of `batch.bags`. Called once."""

    def backward(
        self, grad: Tensor, trainable: Sequence[bool], weights_learn: bool
    ) -> tuple[Tensor | None, list[Tensor]]:
        """The gradients of `batch.bags.weights` and, unless they are sharded, of the trainable tables."""


class Call:
    """A batch that a lookup has started on. `parameters` are the collection's, one per table."""

    batch: Batch

    def send_ids(self) -> None:
        """Waits for the other ranks' headers, and starts the exchange of ids. A collective."""

    def fill_caches(self) -> None:
        """Starts fetching the batch's rows."""

    def tensors(self) -> object:
        """A pytree of the device tensors made so far."""
        return vars(self.batch)

    def forward(self, parameters: Sequence[Tensor], differentiable: bool) -> Output:
        raise NotImplementedError

    def without_rows(self, parameters: Sequence[Tensor]) -> Output:
        """For a backward that has to start afresh, as under `torch.compile`."""
        return self.forward(parameters, differentiable=False)


class Lookup(Protocol):
    spec: Spec

    @property
    def tables(self) -> TableSet | None:
        """None until the collection is sharded."""

    def start(self, features: Any, parameters: Sequence[Tensor], keep: bool) -> Call:
        """Does what needs no rows. `features` is a `KeyedJaggedTensor` or `Inputs`. With `keep`, the call
        outlives this forward, so it must not depend on the caller's buffers."""


@dataclass
class UnshardedLookup:
    """The tables are ordinary parameters with dense gradients."""

    spec: Spec
    tables: TableSet | None = None

    def start(self, features: Any, parameters: Sequence[Tensor], keep: bool) -> Call:
        if self.spec.dynamic:
            name = self.spec.tables[self.spec.dynamic.index(True)]
            raise RuntimeError(
                f"table {name!r} is dynamic, and works once it is sharded; call distembed.shard"
            )
        if parameters[0].is_meta:
            raise RuntimeError("the tables are on the meta device; call distembed.shard on the model first")
        inputs = Inputs.of(features, self.spec.weighted)
        return _UnshardedCall(read_local_batch(self.spec, inputs, parameters[0].device, keep))


@dataclass
class _UnshardedCall(Call):
    batch: Batch

    def forward(self, parameters: Sequence[Tensor], differentiable: bool) -> Output:
        spec = self.batch.spec
        for name, table, *shape in zip(spec.tables, parameters, spec.rows, spec.widths, strict=True):
            if list(table.shape) != shape:
                raise ValueError(
                    f"table {name!r} has a weight of shape {list(table.shape)}, expected {shape}"
                )
        return _UnshardedOutput(self.batch, parameters)


@dataclass
class _UnshardedOutput:
    batch: Batch
    parameters: Sequence[Tensor]
    in_flight: bool = False

    def take(self) -> Tensor:
        flat, bad_ids = self.batch.bags.lookup([table.contiguous() for table in self.parameters])
        self.batch.check(bad_ids)
        return flat

    def backward(
        self, grad: Tensor, trainable: Sequence[bool], weights_learn: bool
    ) -> tuple[Tensor | None, list[Tensor]]:
        bags = self.batch.bags
        learners = [table for table, learns in zip(self.parameters, trainable, strict=True) if learns]
        grads = [allocate(table.shape, torch.float32, table.device).zero_() for table in learners]
        bags.renumbered(np.where(trainable, np.cumsum(trainable) - 1, -1)).add_gradient(grads, grad)
        grads = [total.to(table.dtype) for total, table in zip(grads, learners, strict=True)]
        if not weights_learn:
            return None, grads
        return bags.weight_grad([table.contiguous() for table in self.parameters], grad), grads


class LocalLookup:
    """Sharded in a world of one, with no table cut."""

    tables: TableSet

    def __init__(self, spec: Spec, tables: TableSet, options: Options, stats: Counter[str]) -> None:
        self.spec, self.tables, self.options, self.stats = spec, tables, options, stats
        # Reading a batch's faults from a GPU would stall the host, so training leaves it to `step()`.
        self.defers = tables.ranks.device.type != "cpu" and not tables.cached
        self.unread: list[_DeferredCheck] = []

    def start(self, features: Any, parameters: Sequence[Tensor], keep: bool) -> Call:
        spec, inputs = self.spec, Inputs.of(features, self.spec.weighted)
        # Sequences hand their ids back, and raw ids need all their bits.
        narrow = self.options.narrows(max(spec.rows), 0) and spec.pooled and not spec.dynamic
        batch = read_local_batch(spec, inputs, self.tables.ranks.device, keep, narrow)
        if self.tables.cached and batch.bags.spans is None:  # a cache slices the ids by their offsets
            batch.bags = batch.bags._replace(spans=batch.read_offsets(batch.shape.edges).T)
        return _LocalCall(self, batch)

    def read_checks(self, wait: bool) -> None:
        """Reads the checks that no step will, so that a forward with no backward is still checked."""
        while self.unread and (wait or self.unread[0].done or self.unread[0].faults.ready()):
            if not (check := self.unread.pop(0)).left_to_step:
                check.read()


@dataclass
class _DeferredCheck:
    """A batch's faults, on their way to the host."""

    lookup: LocalLookup
    batch: Batch
    faults: Download
    left_to_step: bool = False
    done: bool = False

    def read(self) -> None:
        if self.done:
            return
        try:
            skipped = self.batch.finish_check(self.faults, self.lookup.options.skip_bad_ids)
        except InputError as error:
            raise InputError(f"in an earlier forward: {error}") from None
        self.lookup.stats["skipped_ids"] += skipped
        self.done = True


@dataclass
class _LocalCall(Call):
    lookup: LocalLookup
    batch: Batch

    def fill_caches(self) -> None:
        self.lookup.tables.fill_caches(self.batch.bags)

    def forward(self, parameters: Sequence[Tensor], differentiable: bool) -> Output:
        if self.lookup.unread:
            self.lookup.read_checks(wait=not differentiable)
        return _LocalOutput(self.lookup, self.batch, differentiable)


@dataclass
class _LocalOutput:
    lookup: LocalLookup
    batch: Batch
    differentiable: bool
    in_flight: bool = False
    slots: Slots = NO_SLOTS
    check: _DeferredCheck | None = None
    steps: int | None = None  # of the tables, when their rows were read

    def take(self) -> Tensor:
        lookup, batch, stats = self.lookup, self.batch, self.lookup.stats
        flat, bad_ids, self.slots = lookup.tables.lookup(batch.bags, stats)
        if self.differentiable and lookup.defers:
            self.check = _DeferredCheck(lookup, batch, batch.start_check(bad_ids))
            lookup.unread.append(self.check)
        else:
            stats["skipped_ids"] += batch.check(bad_ids, lookup.options.skip_bad_ids)
        stats["ids_looked_up"] = stats["ids_looked_up"] + _ids_read(batch)  # type: ignore[assignment]
        if batch.bags.weights is not None:
            self.steps = lookup.tables.steps()
        return flat

    def backward(
        self, grad: Tensor, trainable: Sequence[bool], weights_learn: bool
    ) -> tuple[Tensor | None, list[Tensor]]:
        tables, batch, weight_grad = self.lookup.tables, self.batch, None
        learners = tables.trainable(trainable)
        if weights_learn:
            if self.steps is not None:
                tables.check_unchanged(self.steps)
            weight_grad = tables.weight_grad(batch.bags, self.slots, grad)
        if learners:
            bags, kept = (batch.bags, grad) if batch.expansion else _copy_gradient(batch, grad)
            gradient = Gradient(learners, tables.shards, bags, kept, self.slots, looked_up_in=tables)
            if self.check is not None:
                gradient.check, self.check.left_to_step = self.check.read, True
            keep_for_step(gradient)
        return weight_grad, []


def _ids_read(batch: Batch) -> int | Tensor:
    """On an accelerator the count stays there until `stats()` asks."""
    bags, edges = batch.bags, batch.shape.edges
    if batch.shape.covers_batch:
        return bags.ids.numel()
    if bags.spans is not None or bags.ids.is_cpu:
        return int(np.diff(bags.id_spans()).sum())
    return bags.offsets[upload(edges, bags.ids.device)].diff(dim=0).sum()


def _copy_gradient(batch: Batch, grad: Tensor) -> tuple[Bags, Tensor]:
    """The caller may refill `grad` before `step()`. One whose rows the update will read many times is laid
    out feature by feature: strided rows would crowd into a few sets of the CPU's cache."""
    bags = batch.bags
    is_large = batch.spec.pooled and grad.is_cpu and bags.size > 2**16
    if not (is_large and bags.ids.numel() > 2 * bags.offsets.numel()):
        return bags, scratch_copy(grad)
    segments, blocks = _by_feature(batch.shape, batch.spec)
    copy = scratch(bags.size, torch.float32, grad.device)
    _sum_blocks(grad, copy, blocks, None)
    return bags._replace(segments=segments), copy


@lru_cache(maxsize=64)
def _by_feature(shape: BatchShape, spec: Spec) -> tuple[Tensor, Tensor]:
    old, widths = shape.segments.numpy(), np.array(spec.feature_widths)
    new = old.copy()
    new[:, START], new[:, STRIDE] = prefix_sum(old[:, BAGS] * widths)[:-1], widths
    blocks = int_table(old[:, START], old[:, STRIDE], new[:, START], widths, old[:, BAGS], widths, -1)
    return torch.from_numpy(new), blocks
