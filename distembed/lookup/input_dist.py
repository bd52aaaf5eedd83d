"""The input dist: sends a batch's ids from the rank that has them to the ranks that own their rows. First
every rank sends every other a *header*: its status, whether its batch is bad, and the numbers of bags and ids
on each *route*, which is one feature's or table's traffic to one shard.

The host waits once, for the headers. Until then nothing may depend on a batch's contents, so kernels write
into buffers sized for all its ids, and put their counts and faults into the headers on the device. Which
collectives follow depends only on the plan and on the headers, which all ranks see alike.

Under a plan with `replicas`, ids stay within a sharding group. Headers still go to every rank of the job, so
that all raise together.
"""

import enum
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import mul
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from distembed import flags
from distembed._torch import profiler_range
from distembed.comm.ranks import Ranks, Transfer
from distembed.errors import InputError
from distembed.lookup.batch import Batch, BatchReader, BatchShape
from distembed.lookup.inputs import Inputs
from distembed.lookup.layout import HeaderLayout, InputLayout, OutputLayout
from distembed.lookup.raw_ids import Addresses, join_id_halves, replace_addresses
from distembed.lookup.routes import (
    BAD_IDS,
    CALL_HASH,
    COUNTS,
    FLAGS,
    MALFORMED,
    REDUCED,
    RELAY,
    ROWS,
    STATUS,
    Routes,
)
from distembed.lookup.spec import Options, Spec
from distembed.lookup.strategy import Strategies
from distembed.table.bags import consecutive_spans, one_id_offsets
from distembed.table.table import ShardedTable
from distembed_kernels.header import write_header
from distembed_kernels.memory import Download, is_capturing, scratch, upload
from distembed_kernels.route import Routed, route
from distembed_kernels.segments import Bags
from distembed_kernels.unique import Unique, unique

if TYPE_CHECKING:
    from distembed_kernels.gpu.runs import Runs

# Bits of a header's `FLAGS`.
WEIGHTS_LEARN, WIDE_IDS, SENDS_BAGS, SENDS_ROWS, UNCHECKED_ORDER, AWAITS_STEP = (1 << bit for bit in range(6))
_MAX_LAYOUTS = 32


class Status(enum.IntEnum):
    """A rank's state, as its headers report it. `pipeline` passes the last two in place of a batch."""

    READY = 0
    FAILED = 1
    ABSENT = 2  # its batch holds nothing for this collection
    ENDED = 3  # it has no more batches


class Exchange:
    """The routes, layouts and counters that all input and output dists of one collection share."""

    def __init__(
        self, spec: Spec, tables: Sequence[ShardedTable], options: Options, stats: Counter[str], number: int
    ) -> None:
        """`number` is the same on every rank, and unique among the process group's collections."""
        self.spec, self.tables, self.options, self.stats = spec, tables[0].set, options, stats
        self.ranks: Ranks = tables[0].ranks
        self.mask = sum(table.bit for table in tables)
        self.reader = BatchReader(spec)
        self.group = group = self.tables.sharding_ranks
        plan, placements = tables[0].plan, [table.placement for table in tables]
        self.routes = routes = Routes(spec, placements, group.rank, group.size, plan.group.local_world_size)
        self.addresses = Addresses(spec, placements) if spec.dynamic else None
        self.strategies = Strategies(spec, tables)
        self.number, self.name, self.calls = (number, f"collection {number} (of {spec.tables[0]!r})", 0)
        self.replica_tables = np.array([table.number for table in tables])[
            routes.own.table[: routes.replicas]
        ]
        self.receives_bags = (routes.own.kind <= REDUCED).astype(np.int64)

        numbers = {(shard.table, shard.cell): number for number, shard in enumerate(self.tables.shards)}
        own = zip(routes.own.kind, routes.own.table, routes.own.cell, strict=True)
        self._shard_numbers = np.array(
            [-1 if kind == RELAY else numbers[spec.tables[table], cell] for kind, table, cell in own],
            np.int64,
        )
        nodes = (self.ranks.rank - group.rank + np.arange(group.size)) // plan.topology.local_world_size
        self._other_nodes = (nodes != nodes[group.rank]).tolist()
        self._input_layouts: dict[tuple[BatchShape, bytes], InputLayout] = {}
        self._output_layouts: dict[tuple[InputLayout, bool, bytes, bytes], OutputLayout] = {}
        self.lay_out_headers()

    def lay_out_headers(self) -> None:
        """Builds the `HeaderLayout`. It runs again if a later collection makes the group's headers larger."""
        sizes = self.ranks.order.reserve_header(HeaderLayout.min_sizes(self.routes))
        self.headers = HeaderLayout(self.routes, self.ranks.rank, self.ranks.size, sizes)
        self._input_layouts.clear()

    def input_layout(self, batch: Batch) -> InputLayout:
        """Returns the cached `InputLayout` for the batch's shape and the return strategies chosen for it."""
        gathered = self.strategies.choose_gathered(batch)
        key = batch.shape, gathered.tobytes()
        if key not in self._input_layouts:
            if len(self._input_layouts) >= _MAX_LAYOUTS:
                self._input_layouts.clear()
            self._input_layouts[key] = InputLayout(
                self.routes, self.headers, self.spec, batch.shape, gathered
            )
        return self._input_layouts[key]

    def output_layout(
        self,
        inputs: InputLayout,
        shape: BatchShape,
        sent: np.ndarray,
        received: np.ndarray,
        with_lengths: bool,
    ) -> OutputLayout:
        """Returns the cached `OutputLayout` for these arguments of its constructor."""
        key = inputs, with_lengths, sent.tobytes(), received.tobytes()
        if key not in self._output_layouts:
            if len(self._output_layouts) >= _MAX_LAYOUTS:
                self._output_layouts.clear()
            self._output_layouts[key] = OutputLayout(
                inputs, shape, sent, received, self._shard_numbers, with_lengths
            )
        return self._output_layouts[key]

    def count_bytes_sent(self, counter: str | None, items_per_rank: list[int], item_bytes: int) -> None:
        """Adds the bytes that an all-to-all sends to other ranks to `stats`: `bytes_sent`, and `counter`."""
        sent = item_bytes * (sum(items_per_rank) - items_per_rank[self.group.rank])
        self.stats["bytes_sent"] += sent
        if counter:
            self.stats[counter] += sent
        if counter == "output_bytes_sent":
            crossing = sum(map(mul, items_per_rank, self._other_nodes))
            self.stats["cross_node_output_bytes_sent"] += item_bytes * crossing


def check_ranks_stepped_together(awaits_step: Sequence[int]) -> None:
    """Raises `InputError` if some ranks have skipped an optimizer step that others took.

    `awaits_step` `[ranks]` is non-zero for a rank that has run a training forward since its last step.
    """
    if any(awaits_step) and not all(awaits_step):
        raise InputError(
            f"rank {np.argmax(awaits_step)} has skipped a step() that rank {np.argmin(awaits_step)} has "
            "taken; every rank must make the same calls, so decide on all ranks together whether to step"
        )


@dataclass
class Received:
    """The ids that this rank must look up for the requesters: first the bags' ids, then the distinct ids."""

    ids: Tensor
    spans: np.ndarray | None  # see `id_spans`; only where the tables need them
    lengths: Tensor | None = None  # None if no rank sends bags
    weights: Tensor | None = None
    transfers: list[Transfer] = field(default_factory=list)
    upper_halves: list[Tensor] = field(default_factory=list)  # of raw ids, if `ids` are int32


class InputDist:
    """The input dist of one batch. The constructor buckets its ids by owner. `send_headers` then tells the
    owners how many to expect, and `send_ids` reads the other ranks' headers and sends the ids."""

    name: str  # the same on every rank, once the headers have been sent
    batch: Batch
    input_layout: InputLayout
    layout: OutputLayout
    received: Received
    routed: Routed | None = None  # the bags, by row block; ids are counted from the start of their shard
    distinct: Unique | None = None  # the ids of the tables whose rows are gathered
    origins: Tensor | None = None  # each sent id's position in the batch, if that is weighted
    replica_ids: np.ndarray | None = None  # see `Gradient.replica_ids`
    runs: "Runs | None" = None  # the received bags sorted by row, if that has been started early
    error: Exception | None = None  # what to raise in place of the result
    statuses: list[int] | None = None  # every rank's, once the headers have been read
    _transfer: Transfer | None = None
    _download: Download | None = None
    _bags: Bags | None = None

    def __init__(self, exchange: Exchange, features: Any, copy_inputs: bool) -> None:
        """Buckets this rank's batch by owner and fills in the headers, without sending anything.

        An exception is saved in `error`, and flagged in the headers. A rank with no batch passes a `Status`
        as `features`. For `copy_inputs`, see `Lookup.start`.
        """
        self.exchange, ranks = exchange, exchange.ranks
        if is_capturing(ranks.device):
            raise RuntimeError(
                "a CUDA graph cannot replay a lookup in tables that are cut, or sharded over several ranks: "
                "the host reads each batch's sizes"
            )
        if exchange.headers.agreed is not ranks.order.header_sizes:
            exchange.lay_out_headers()
        self._header_layout = exchange.headers
        status = features if isinstance(features, Status) else Status.READY
        if status is Status.READY:
            with profiler_range("route"):
                try:
                    self._headers = self._bucket_by_owner(features, copy_inputs)
                except Exception as error:  # whatever it is, the other ranks must not be left waiting
                    status, self.error = Status.FAILED, error
        if status is not Status.READY:
            words = np.zeros(2 * exchange.headers.size, np.int64)
            words[exchange.headers.starts + STATUS] = status
            self._headers = upload(words, ranks.device)

    def _bucket_by_owner(self, features: Any, copy_inputs: bool) -> Tensor:
        """Checks this rank's batch and buckets it by owner. Returns the buffer of headers, filled in."""
        exchange, device = self.exchange, self.exchange.ranks.device
        spec, inputs, options = exchange.spec, Inputs.of(features, exchange.spec.weighted), exchange.options
        # Routing copies the ids, but raw ids, a sequence's ids and a batch's weights are read again later.
        read_again = spec.weighted or not spec.pooled or bool(spec.dynamic)
        self.batch = batch = exchange.reader.read(inputs, device, copy_inputs and read_again)
        if device.type == "cpu" and any(batch.faults.tolist()):  # bags that overlap could take very long
            batch.raise_input_error(options.skip_bad_ids)
        self.input_layout = layout = exchange.input_layout(batch)
        bags = batch.bags
        if layout.sends_rows and bags.weights is not None and not copy_inputs:  # applied later
            batch.bags = bags = bags._replace(weights=bags.weights.clone())
        as_int32 = options.may_use_int32(exchange.routes.largest_shard, bags.ids.numel())
        dtype = torch.int32 if as_int32 else torch.int64
        if exchange.addresses is not None:
            bags = bags._replace(ids=exchange.addresses.replace_raw_ids(bags, layout.gathered))
        if layout.sends_bags:
            self.routed = route(
                bags, layout.routing, dtype, spec.weighted, batch.faults, options.skip_bad_ids
            )
        if layout.sends_rows:
            gathered = bags._replace(segments=layout.gathered_segments)
            self.distinct = unique(gathered, layout.row_blocks, dtype, batch.faults)

        weights_need_grad = inputs.weights is not None and inputs.weights.requires_grad
        trainable = exchange.tables.trainable & exchange.mask
        differentiable = torch.is_grad_enabled() and bool(weights_need_grad or trainable)
        header_flags = (
            WEIGHTS_LEARN * weights_need_grad
            | WIDE_IDS * (not as_int32)
            | SENDS_BAGS * layout.sends_bags
            | SENDS_ROWS * layout.sends_rows
            | UNCHECKED_ORDER * (not flags.enabled("check_order"))
            | AWAITS_STEP * (exchange.ranks.order.forwards > 0)
        )
        call_hash = hash((exchange.number, differentiable, trainable * differentiable))
        (words,) = layout.header_descriptors(call_hash, header_flags).on(device)
        counted = self.routed and self.routed.offsets, self.distinct and self.distinct.bounds
        return write_header(words, batch.faults, bags.offsets, *counted, bags.backend)

    def send_headers(self) -> None:
        """Starts the all-to-all of headers, unless it has been started. A collective."""
        if self._transfer is not None:
            return
        ranks, headers = self.exchange.ranks, self._header_layout
        self.exchange.calls += 1  # only now: a rank may have routed batches that no rank will send
        self.name = f"call {self.exchange.calls} of {self.exchange.name}"
        self.call = f"the start of {self.name}"
        with profiler_range("send_sizes"):
            sizes, total = headers.sizes, headers.size
            sent, received = self._headers[:total], self._headers[total : 2 * total]
            self._transfer = ranks.start_all_to_all(sent, sizes, sizes, self.call, received)
            if not sent.is_cpu:  # only the stream waits, and the copy queues behind it
                self._transfer.wait()
                self._download = Download(self._headers)
        self.exchange.stats["bytes_sent"] += 8 * (headers.size - headers.width)

    def send_ids(self) -> None:
        """Waits for the headers, and starts to send the ids. A collective.

        If any rank's batch is bad or missing, all ranks set `error` instead.
        """
        if self.statuses is not None:
            return
        self.send_headers()
        assert self._transfer is not None
        exchange, ranks = self.exchange, self.exchange.ranks
        with profiler_range("await_sizes"):
            self._transfer.wait()
            words = self._headers.numpy() if self._download is None else self._download.wait()
        shared = words[self._header_layout.from_all]
        columns = shared[:, :COUNTS].T.tolist()
        self.statuses = columns[STATUS]
        try:
            self._check_headers(columns)
        except Exception as error:
            self.error = error
            return
        self.header_flags = 0
        for each in set(columns[FLAGS]):
            self.header_flags |= each
        ranks.order.agreed_check = not self.header_flags & UNCHECKED_ORDER
        exchange.stats["skipped_ids"] += columns[BAD_IDS][ranks.rank]
        if exchange.routes.replicas:
            self.replica_ids = np.zeros((ranks.size, len(exchange.tables.members)), np.int64)
            np.add.at(self.replica_ids.T, exchange.replica_tables, shared[:, COUNTS + 1 :: 2].T)
        with profiler_range("send_ids"):
            received = words[self._header_layout.from_group].reshape(exchange.group.size, -1)
            self._send_ids_and_lengths(words, received[:, COUNTS:].reshape(exchange.group.size, -1, 2))
        if not exchange.spec.pooled:
            self.batch.unpool(words[2 * self._header_layout.size :].reshape(2, -1))
        if self._download is not None:  # the stream that allocated the sent ids must be the one that waits
            self.wait_for_ids()

    def _check_headers(self, fields: list[list[int]]) -> None:
        """Raises on all ranks if the headers show a bad or missing batch, or ranks at different calls.

        `fields` `[fields, ranks]` has every rank's `STATUS`, `CALL_HASH`, `FLAGS`, `MALFORMED` and `BAD_IDS`.
        The exception is an `InputError`, unless a rank failed with another.
        """
        ranks, skip_bad_ids = self.exchange.ranks, self.exchange.options.skip_bad_ids
        if max(fields[STATUS]) > Status.FAILED:
            raise InputError("some rank had no batch to prefetch")
        faults = fields[STATUS], fields[MALFORMED], *([] if skip_bad_ids else [fields[BAD_IDS]])
        if any(map(any, faults)):
            if any(column[ranks.rank] for column in faults) and self.error is None:
                try:
                    self.batch.raise_input_error(skip_bad_ids)
                except Exception as error:
                    self.error = error
            ranks.raise_on_all_ranks(self.error)
        check_ranks_stepped_together([each & AWAITS_STEP for each in fields[FLAGS]])
        if len(set(hashes := fields[CALL_HASH])) > 1:
            self.exchange.calls -= 1  # or later calls of these collections would differ in their names
            other = next(rank for rank, each in enumerate(hashes) if each != hashes[0])
            raise InputError(
                f"ranks 0 and {other} disagree on the collection to call or on which tables need "
                "gradients; expected the same call, torch.no_grad() and requires_grad_() on every rank"
            )

    def _send_ids_and_lengths(self, sent_headers: np.ndarray, received: np.ndarray) -> None:
        """Starts the all-to-alls of lengths, ids and weights, and sets `layout` and `self.received`.

        `received` `[ranks of the sharding group, routes, 2]` has the numbers of bags and ids to expect.
        """
        exchange, inputs = self.exchange, self.input_layout
        group, routes = exchange.group, exchange.routes
        received = received[:, : len(routes.own)]
        if routes.replicas:
            received = received.copy()  # each rank asks only its own replicas
            received[np.arange(group.size) != group.rank, : routes.replicas] = 0
        bags_from, ids_from = received[:, :, 0], received[:, :, 1]
        sent_bags, sent_ids = sent_headers[inputs.count_words], sent_headers[1:][inputs.count_words]
        any_bags = bool(self.header_flags & SENDS_BAGS)
        self.layout = layout = exchange.output_layout(
            inputs, self.batch.shape, sent_bags, bags_from, any_bags
        )

        bag_sizes = sent_ids * inputs.is_bags
        self.ids_to, self.ids_from = (
            routes.sum_per_rank(bag_sizes).tolist(),
            (ids_from @ exchange.receives_bags).tolist(),
        )
        bag_ids = sum(self.ids_from)
        dtype = torch.int64 if self.header_flags & WIDE_IDS else torch.int32
        ids = scratch(bag_ids + layout.row_count, dtype, exchange.ranks.device)
        needs_spans = exchange.tables.needs_spans or exchange.addresses is not None
        spans = consecutive_spans(ids_from[layout.segment_routes]) if needs_spans else None
        self.received = into = Received(ids, spans)

        if any_bags:
            routed_ids, lengths = self._bags_to_send(sent_ids, ids)
            into.lengths = self._send_and_append_ones(lengths, inputs.lengths_to, layout.lengths_from, dtype)
            if exchange.addresses is not None:
                routed_ids = self._restore_raw_ids(routed_ids, bag_sizes, ids_from * exchange.receives_bags)
            self._start_all_to_all(
                routed_ids, self.ids_to, self.ids_from, ids[:bag_ids] if layout.row_count else ids
            )
            exchange.count_bytes_sent("id_bytes_sent", self.ids_to, dtype.itemsize)
            exchange.count_bytes_sent("id_bytes_sent", inputs.lengths_to, dtype.itemsize)
            exchange.stats["id_bytes_sent"] -= dtype.itemsize * (group.size - 1)  # the zero that starts them
            if (weights := self.batch.bags.weights) is not None:
                sent = weights[:0] if self.origins is None else weights[self.origins]
                into.weights = self._send_and_append_ones(sent, self.ids_to, self.ids_from, torch.float32)
                exchange.count_bytes_sent(None, self.ids_to, 4)
        if self.header_flags & SENDS_ROWS:
            row_sizes, rows_from = sent_ids * inputs.is_rows, bags_from * (routes.own.kind == ROWS)
            distinct, rows_to = ids[:0], routes.sum_per_rank(row_sizes).tolist()
            if self.distinct is not None:
                distinct = inputs.row_order.reorder(self.distinct.ids, sent_ids[inputs.row_order.written])
            if exchange.addresses is not None:
                distinct = self._restore_raw_ids(distinct, row_sizes, rows_from)
            self._start_all_to_all(distinct, rows_to, rows_from.sum(1).tolist(), ids[bag_ids:])
            exchange.count_bytes_sent("id_bytes_sent", rows_to, dtype.itemsize)
        self.routed = None

    def _start_all_to_all(
        self, values: Tensor, send_splits: list[int], receive_splits: list[int], out: Tensor
    ) -> None:
        """Starts an all-to-all of `values`, cast to the dtype of `out`. `wait_for_ids` waits for it."""
        values = values if values.dtype == out.dtype else values.to(out.dtype)
        self.received.transfers.append(
            self.exchange.group.start_all_to_all(values, send_splits, receive_splits, self.call, out)
        )

    def _send_and_append_ones(
        self, values: Tensor, send_splits: list[int], receive_splits: list[int], dtype: torch.dtype
    ) -> Tensor:
        """Starts an all-to-all of lengths or weights, and returns the buffer that it fills.

        The buffer ends in a 1 for each distinct id received, which is looked up as a bag of length and weight
        1.
        """
        count, rows = sum(receive_splits), self.layout.row_count
        buffer = scratch(count + rows, dtype, self.exchange.ranks.device)
        if rows:
            buffer[count:].fill_(1)
        self._start_all_to_all(values, send_splits, receive_splits, buffer[:count] if rows else buffer)
        return buffer

    def _restore_raw_ids(
        self, addresses: Tensor, sent_counts: np.ndarray, received_counts: np.ndarray
    ) -> Tensor:
        """Returns the routed ids with dynamic tables' raw ids in place of their addresses (`raw_ids.py`).

        If ids travel as int32, it also starts an all-to-all of the raw ids' upper 32 bits. `sent_counts`
        `[routes]` and `received_counts` `[requesters, own routes]` are numbers of ids.
        """
        exchange, routes, dtype = self.exchange, self.exchange.routes, self.received.ids.dtype
        assert exchange.addresses is not None
        dynamic = exchange.addresses.dynamic
        raw, in_order = dynamic[routes.all.table], routes.sent
        ids, upper = replace_addresses(
            addresses, sent_counts[in_order], raw[in_order], self.batch.bags.ids, dtype
        )
        if dtype != torch.int64:
            raw_to, raw_from = (
                routes.sum_per_rank(sent_counts * raw).tolist(),
                (received_counts @ dynamic[routes.own.table]).tolist(),
            )
            self.received.upper_halves.append(ids.new_empty(sum(raw_from)))
            self._start_all_to_all(upper, raw_to, raw_from, self.received.upper_halves[-1])
            exchange.count_bytes_sent("id_bytes_sent", raw_to, dtype.itemsize)
        return ids

    def _bags_to_send(self, ids_per_route: np.ndarray, like: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the bucketed bags' ids and lengths in all-to-all order, and sets `origins`.

        If this rank sends no bags, it returns no ids and a zero length per rank, in the dtype of `like`.
        """
        routed, layout = self.routed, self.input_layout
        if routed is None:  # only other ranks send bags
            return like[:0], like.new_zeros(self.exchange.group.size)
        order = layout.bag_order
        if order.sent is None:
            count = sum(self.ids_to)
            self.origins = routed.positions[:count] if self.exchange.spec.weighted else None
            return routed.ids[:count], routed.lengths
        sizes = np.where(order.written < 0, 0, ids_per_route[order.written])
        self.origins = order.reorder(routed.positions, sizes) if self.exchange.spec.weighted else None
        return order.reorder(routed.ids, sizes), order.reorder(routed.lengths, layout.list_bags)

    def wait_for_ids(self) -> Bags:
        """Returns the received bags, once they have arrived. On an accelerator only the stream waits."""
        if self._bags is None:
            received, addresses = self.received, self.exchange.addresses
            with profiler_range("await_ids"):
                for transfer in received.transfers:
                    transfer.wait()
            if received.upper_halves and addresses is not None and received.spans is not None:
                tables = self.exchange.routes.own.table[self.layout.segment_routes[1]]
                spans = received.spans[addresses.dynamic[tables]]
                received.ids = join_id_halves(received.ids, spans, torch.cat(received.upper_halves))
            if received.lengths is None:
                offsets = one_id_offsets(len(received.ids), received.ids.device)
            else:
                offsets = received.lengths.cumsum(0)
            segments, backend = self.layout.segments, self.batch.bags.backend
            self._bags = Bags(received.ids, offsets, received.weights, segments, backend)
        return self._bags

    def tensors(self) -> object:
        """Returns a pytree of the device tensors made so far."""
        if self.error is not None:
            return ()
        return self.batch.tensors(), self.distinct, self.origins, self._bags, self.runs
