"""The input dist: a batch's ids, from the rank that has them to the ranks that own their rows.

The host waits once, for the headers. Until then nothing may depend on a batch's contents, so kernels write
into buffers sized for all its ids, and put their counts and faults into the headers on the device. Which
collectives follow depends only on the plan and on the headers, which all ranks see alike.
"""

import enum
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distembed import flags
from distembed._torch import profiler_range
from distembed.comm.ranks import Ranks, Transfer
from distembed.errors import InputError
from distembed.lookup.batch import Batch, BatchShape, read_batch
from distembed.lookup.inputs import Inputs
from distembed.lookup.layout import InputLayout, OutputLayout
from distembed.lookup.raw_ids import Addresses, with_raw_ids, with_upper_halves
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
from distembed.table.bags import Bags, one_id_offsets
from distembed.table.table_set import TableSet
from distembed_kernels.header import write_header
from distembed_kernels.memory import Download, scratch, stream_id, upload
from distembed_kernels.registry import undispatched
from distembed_kernels.route import route
from distembed_kernels.segments import prefix_sum
from distembed_kernels.unique import unique

# Bits of a header's `FLAGS`.
WEIGHTS_LEARN, WIDE_IDS, SENDS_BAGS, SENDS_ROWS, UNCHECKED_ORDER = (1 << bit for bit in range(5))
_MOST_LAYOUTS = 32
_route_bags, _write_header = undispatched(route), undispatched(write_header)


class Status(enum.IntEnum):
    """Of a rank, in its headers. `pipeline` passes the last two in place of a batch."""

    READY = 0
    FAILED = 1
    ABSENT = 2  # its batch holds nothing for this collection
    ENDED = 3  # it has no more batches


class Exchange:
    """What one collection's exchanges share from step to step."""

    def __init__(self, spec: Spec, tables: TableSet, options: Options, stats: Counter[str]) -> None:
        self.spec, self.tables, self.options, self.stats = spec, tables, options, stats
        self.ranks: Ranks = tables.ranks
        rank, world = self.ranks.rank, self.ranks.size
        node_size = tables.tables[0].plan.topology.local_world_size
        placements = [table.placement for table in tables.tables]
        self.routes = routes = Routes(spec, placements, rank, world, node_size)
        self.addresses = Addresses(spec, placements) if spec.dynamic else None
        self.strategies = Strategies(spec, tables.tables)
        self.name = f"the collection of {spec.tables[0]!r}"
        self.identity, self.calls = zlib.crc32(spec.to_json().encode()), 0

        numbers = {(shard.table, shard.cell): number for number, shard in enumerate(tables.shards)}
        own = zip(routes.own.kind, routes.own.table, routes.own.cell, strict=True)
        self._shard_numbers = np.array(
            [-1 if kind == RELAY else numbers[spec.tables[table], cell] for kind, table, cell in own],
            np.int64,
        )
        self._others = np.arange(world) != rank
        self._other_nodes = np.arange(world) // node_size != rank // node_size
        self._input_layouts: dict[tuple[BatchShape, bytes], InputLayout] = {}
        self._output_layouts: dict[tuple[InputLayout, bool, bytes, bytes], OutputLayout] = {}

    def input_layout(self, batch: Batch) -> InputLayout:
        gathered = self.strategies.gathered(batch)
        key = batch.shape, gathered.tobytes()
        if key not in self._input_layouts:
            if len(self._input_layouts) >= _MOST_LAYOUTS:
                self._input_layouts.clear()
            self._input_layouts[key] = InputLayout(self.routes, self.spec, batch.shape, gathered)
        return self._input_layouts[key]

    def output_layout(
        self, inputs: InputLayout, shape: BatchShape, sent: np.ndarray, received: np.ndarray, lengths: bool
    ) -> OutputLayout:
        key = inputs, lengths, sent.tobytes(), received.tobytes()
        if key not in self._output_layouts:
            if len(self._output_layouts) >= _MOST_LAYOUTS:
                self._output_layouts.clear()
            self._output_layouts[key] = OutputLayout(
                inputs, shape, sent, received, self._shard_numbers, lengths
            )
        return self._output_layouts[key]

    def count_bytes(self, counter: str | None, per_rank: np.ndarray) -> None:
        sent = int(per_rank @ self._others)
        self.stats["bytes_sent"] += sent
        if counter:
            self.stats[counter] += sent
        if counter == "output_bytes_sent":
            self.stats["cross_node_output_bytes_sent"] += int(per_rank @ self._other_nodes)


@dataclass
class Routed:
    """A batch, split among the shards. Ids are counted from the start of their shard."""

    layout: InputLayout
    ids: Tensor | None = None  # of the bags, by row block
    lengths: Tensor | None = None
    origins: Tensor | None = None  # where each of `ids` stands in the batch; only for a weighted one
    distinct: Tensor | None = None  # the gathered tables' ids, by row block
    places: Tensor | None = None  # of each id of the batch among its table's `distinct`
    runs: list[Tensor] = field(default_factory=list)  # the sort that found them, for backward to reuse


@dataclass
class Received:
    """What the ranks ask of this one: the ids of all their bags, and then their distinct ids."""

    ids: Tensor
    lengths: Tensor | None  # None if no rank sends bags
    weights: Tensor | None
    spans: np.ndarray
    transfers: list[Transfer]
    upper_halves: list[Tensor] = field(default_factory=list)  # of raw ids, if `ids` are int32


class InputDist:
    """One batch's. Making it routes the batch and sends the headers; `send_ids` then reads theirs."""

    batch: Batch
    routed: Routed
    layout: OutputLayout
    received: Received

    def __init__(
        self, exchange: Exchange, features: Any, parameters: Sequence[Tensor], keep: bool, call: str
    ) -> None:
        self.exchange, self.call, ranks = exchange, call, exchange.ranks
        self.error: Exception | None = None  # what to raise in place of the result
        self.statuses: np.ndarray | None = None  # every rank's, once the headers have been read
        self._bags: Bags | None = None
        width = COUNTS + 2 * exchange.routes.positions
        status = features if isinstance(features, Status) else Status.READY
        if status is Status.READY:
            with profiler_range("route"):
                try:
                    self._headers = self._route(features, parameters, keep)
                except Exception as error:  # whatever it is, the other ranks must not be left waiting
                    status, self.error = Status.FAILED, error
        if status is not Status.READY:
            words = np.zeros((2 * ranks.size, width), np.int64)
            words[:, STATUS] = status
            self._headers = upload(words.ravel(), ranks.device)

        with profiler_range("send_sizes"):
            sizes, total = [width] * ranks.size, width * ranks.size
            sent, received = self._headers[:total], self._headers[total : 2 * total]
            self._transfer = ranks.start_all_to_all(sent, sizes, sizes, call, received)
            self._download = None
            if not sent.is_cpu:  # only the stream waits, and the copy queues behind it
                self._transfer.wait()
                self._download = Download(self._headers)
        exchange.stats["bytes_sent"] += 8 * width * (ranks.size - 1)

    def _route(self, features: Any, parameters: Sequence[Tensor], keep: bool) -> Tensor:
        """Checks and splits this rank's batch, and describes it in the buffer of headers."""
        exchange, device = self.exchange, self.exchange.ranks.device
        spec, inputs = exchange.spec, Inputs.of(features, exchange.spec.weighted)
        # Routing copies the ids, but raw ids, a sequence's ids and a batch's weights are read again later.
        read_again = spec.weighted or not spec.pooled or bool(spec.dynamic)
        self.batch = batch = read_batch(spec, inputs, device, keep and read_again)
        if device.type == "cpu" and batch.faults.numpy().any():  # bags that overlap could take very long
            batch.raise_fault(exchange.options.skip_bad_ids)
        layout, bags = exchange.input_layout(batch), batch.bags
        if layout.sends_rows and bags.weights is not None and not keep:  # they are applied when rows return
            batch.bags = bags = bags._replace(weights=bags.weights.clone())
        narrow = exchange.options.narrows(exchange.routes.largest_shard, len(bags.ids))
        dtype = torch.int32 if narrow else torch.int64
        if exchange.addresses is not None:
            bags = bags._replace(ids=exchange.addresses.of(bags, layout.gathered))

        self.routed = routed = Routed(layout)
        routed_offsets = row_bounds = None
        if layout.sends_bags:
            routed.ids, routed.lengths, routed_offsets, routed.origins = _route_bags(
                bags.ids,
                bags.offsets,
                layout.route_features,
                layout.route_blocks,
                layout.routed_bags,
                dtype,
                spec.weighted,
                batch.faults,
            )
        if layout.sends_rows:
            routed.distinct, routed.places, row_bounds, *runs = unique(
                bags.ids,
                bags.offsets,
                bags.weights,
                layout.gathered_segments,
                layout.gathered_rows,
                layout.row_blocks,
                dtype,
                batch.faults,
            )
            if spec.pooled and len(runs[0]):  # a sequence's output is not laid out yet
                routed.runs = runs

        weights_learn = inputs.weights is not None and inputs.weights.requires_grad
        trainable = [parameter.requires_grad for parameter in parameters]
        differentiable = torch.is_grad_enabled() and (weights_learn or any(trainable))
        call_hash = hash((exchange.identity, *(trainable if differentiable else ())))
        header_flags = (
            WEIGHTS_LEARN * weights_learn
            | WIDE_IDS * (not narrow)
            | SENDS_BAGS * layout.sends_bags
            | SENDS_ROWS * layout.sends_rows
            | UNCHECKED_ORDER * (not flags.enabled("check_order"))
        )
        key = call_hash, header_flags, stream_id(device)
        if key not in layout.words_on_device:
            layout.words_on_device[key] = upload(layout.header_words(call_hash, header_flags), device)
        return _write_header(
            layout.words_on_device[key], batch.faults, bags.offsets, routed_offsets, row_bounds
        )

    def send_ids(self) -> None:
        """Waits for the headers. If any rank's batch is bad or missing, all ranks set `error`."""
        if self.statuses is not None:
            return
        exchange, ranks = self.exchange, self.exchange.ranks
        with profiler_range("await_sizes"):
            self._transfer.wait()
            words = self._headers.numpy() if self._download is None else self._download.wait()
        total = ranks.size * (COUNTS + 2 * exchange.routes.positions)
        sent, received = words[: 2 * total].reshape(2, ranks.size, -1)
        self.statuses = received[:, STATUS]
        try:
            self._check(received)
        except Exception as error:
            self.error = error
            return
        self.header_flags = int(np.bitwise_or.reduce(received[:, FLAGS]))
        ranks.order.agreed_check = not self.header_flags & UNCHECKED_ORDER
        exchange.stats["skipped_ids"] += int(sent[0, BAD_IDS])
        with profiler_range("send_ids"):
            counts = [each[:, COUNTS:].reshape(ranks.size, -1, 2) for each in (sent, received)]
            self._send(*counts)
        if not exchange.spec.pooled:
            self.batch.unpool(words[2 * total :].reshape(2, -1))
        if self._download is not None:  # the stream that allocated the sent ids must be the one that waits
            self.wait_for_ids()

    def _check(self, received: np.ndarray) -> None:
        ranks, skip_bad_ids = self.exchange.ranks, self.exchange.options.skip_bad_ids
        if (received[:, STATUS] > Status.FAILED).any():
            raise InputError("some rank had no batch to prefetch")
        faults = [STATUS, MALFORMED] if skip_bad_ids else [STATUS, MALFORMED, BAD_IDS]
        bad = np.count_nonzero(received[:, faults], axis=1)
        if bad.any():
            if bad[ranks.rank] and self.error is None:
                try:
                    self.batch.raise_fault(skip_bad_ids)
                except Exception as error:
                    self.error = error
            ranks.raise_first(self.error)
        if other := int((received[:, CALL_HASH] != received[0, CALL_HASH]).argmax()):
            raise InputError(
                f"ranks 0 and {other} disagree on the collection to call or on which tables need "
                "gradients; expected the same call, torch.no_grad() and requires_grad_() on every rank"
            )

    def _send(self, sent: np.ndarray, received: np.ndarray) -> None:
        """Both hold [ranks, positions, 2] bags and ids."""
        exchange, routed, input_layout = self.exchange, self.routed, self.routed.layout
        ranks, routes = exchange.ranks, exchange.routes
        self.replica_ids: dict[str, np.ndarray] = {}
        for position, table in enumerate(routes.own.table[: routes.replicas].tolist()):
            name = exchange.spec.tables[table]
            self.replica_ids[name] = self.replica_ids.get(name, 0) + received[:, position, 1]
        received = received[:, : len(routes.own)].copy()
        # Each rank asks only its own replicas.
        received[np.arange(ranks.size) != ranks.rank, : routes.replicas] = 0
        sent_bags, sent_ids = sent[routes.all.rank, routes.position].T
        any_bags, any_rows = bool(self.header_flags & SENDS_BAGS), bool(self.header_flags & SENDS_ROWS)
        self.layout = layout = exchange.output_layout(
            input_layout, self.batch.shape, sent_bags, received[:, :, 0], any_bags
        )

        self.ids_to = routes.per_rank(sent_ids * input_layout.is_bags)
        bag_ids_from = received[:, :, 1] * (routes.own.kind <= REDUCED)
        self.ids_from = bag_ids_from.sum(1)
        bag_ids, row_ids = int(self.ids_from.sum()), int(layout.rows_per_rank.sum())
        edges = prefix_sum(received[:, :, 1][layout.segment_routes])
        dtype = torch.int64 if self.header_flags & WIDE_IDS else torch.int32
        ids = scratch(bag_ids + row_ids, dtype, ranks.device)
        self.received = into = Received(ids, None, None, np.column_stack([edges[:-1], edges[1:]]), [])

        def send(values: Tensor, to: np.ndarray, counts: np.ndarray, out: Tensor) -> None:
            transfer = ranks.start_all_to_all(
                values.to(out.dtype), to.tolist(), counts.tolist(), self.call, out
            )
            into.transfers.append(transfer)

        def send_ids(values: Tensor, sizes: np.ndarray, counts: np.ndarray, out: Tensor) -> None:
            """`sizes` are by route, and `counts` by requester and own route."""
            if exchange.addresses is not None:
                dynamic = exchange.addresses.dynamic
                raw, in_order = dynamic[routes.all.table], routes.sent
                values, upper = with_raw_ids(
                    values, sizes[in_order], raw[in_order], self.batch.bags.ids, dtype
                )
                if dtype != torch.int64:
                    raw_to, raw_from = routes.per_rank(sizes * raw), counts @ dynamic[routes.own.table]
                    into.upper_halves.append(out.new_empty(int(raw_from.sum())))
                    send(upper, raw_to, raw_from, into.upper_halves[-1])
                    exchange.count_bytes("id_bytes_sent", raw_to * dtype.itemsize)
            send(values, routes.per_rank(sizes), counts.sum(1), out)

        def with_ones(count: int, dtype: torch.dtype) -> Tensor:
            """Room for `count` items, and then a one for each distinct id: it is a bag by itself."""
            buffer = scratch(count + row_ids, dtype, ranks.device)
            if row_ids:
                buffer[count:].fill_(1)
            return buffer

        if any_bags:
            routed_ids, lengths, origins = self._bags_to_send(sent_ids, ids[:0])
            count = int(layout.lengths_per_rank.sum())
            into.lengths = with_ones(count, dtype)
            send(lengths, input_layout.lengths_per_rank, layout.lengths_per_rank, into.lengths[:count])
            send_ids(routed_ids, sent_ids * input_layout.is_bags, bag_ids_from, ids[:bag_ids])
            exchange.count_bytes(
                "id_bytes_sent", (self.ids_to + input_layout.lengths_per_rank - 1) * dtype.itemsize
            )
            exchange.stats["bytes_sent"] += dtype.itemsize * (ranks.size - 1)
            if self.batch.bags.weights is not None:
                routed.origins, into.weights = origins, with_ones(bag_ids, torch.float32)
                send(self.batch.bags.weights[origins], self.ids_to, self.ids_from, into.weights[:bag_ids])
                exchange.count_bytes(None, 4 * self.ids_to)
        if any_rows:
            distinct, rows_to = ids[:0], routes.per_rank(sent_ids * input_layout.is_rows)
            if routed.distinct is not None:
                distinct = input_layout.row_order.arrange(
                    routed.distinct, sent_ids[input_layout.row_order.written]
                )
            send_ids(
                distinct,
                sent_ids * input_layout.is_rows,
                received[:, :, 0] * (routes.own.kind == ROWS),
                ids[bag_ids:],
            )
            exchange.count_bytes("id_bytes_sent", rows_to * dtype.itemsize)
        routed.ids = routed.lengths = routed.distinct = None

    def _bags_to_send(self, sent_ids: np.ndarray, nothing: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Ids, lengths and origins."""
        routed, order = self.routed, self.routed.layout.bag_order
        if routed.ids is None or routed.lengths is None or routed.origins is None:  # only others send bags
            return nothing, nothing.new_zeros(self.exchange.ranks.size), nothing.long()
        sizes = np.where(order.written < 0, 0, sent_ids[order.written])
        origins = order.arrange(routed.origins, sizes) if self.exchange.spec.weighted else routed.origins
        return (
            order.arrange(routed.ids, sizes),
            order.arrange(routed.lengths, routed.layout.list_bags),
            origins,
        )

    def wait_for_ids(self) -> Bags:
        """What the ranks ask of this one. On an accelerator only the current stream waits."""
        if self._bags is None:
            received = self.received
            with profiler_range("await_ids"):
                for transfer in received.transfers:
                    transfer.wait()
            if received.upper_halves and self.exchange.addresses is not None:
                tables = self.exchange.routes.own.table[self.layout.segment_routes[1]]
                spans = received.spans[self.exchange.addresses.dynamic[tables]]
                received.ids = with_upper_halves(received.ids, spans, torch.cat(received.upper_halves))
            if received.lengths is None:
                offsets = one_id_offsets(len(received.ids), received.ids.device)
            else:
                offsets = received.lengths.cumsum(0)
            self._bags = Bags(
                received.ids,
                offsets,
                received.weights,
                self.layout.segments,
                self.layout.size,
                received.spans,
            )
        return self._bags

    def tensors(self) -> object:
        if self.error is not None:
            return ()
        return vars(self.batch), vars(self.routed), vars(self.received), self._bags
