"""Computes, in NumPy alone, the layout of the buffers that the input dist and the output dist send. A *route*
goes from a *requester* rank to the *owner* of one shard. It sends either a feature's bags and gets partial
sums back, or a table's distinct ids and *gathers* their rows. A *header* is the int64 message of counts that
precedes the ids.

`InputLayout` depends on this rank's batch shape, and `OutputLayout` also on the other ranks' and on how many
distinct rows are gathered. Both are cached while those stay the same.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from distembed.comm.ranks import HeaderSizes
from distembed.lookup import routes as words
from distembed.lookup.batch import BatchShape
from distembed.lookup.routes import COUNTS, REDUCED, RELAY, ROWS, Routes
from distembed.lookup.spec import Spec
from distembed_kernels import header
from distembed_kernels.blocks import Blocks
from distembed_kernels.memory import Constants
from distembed_kernels.route import Routing
from distembed_kernels.segments import (
    BAGS,
    FIRST_BAG,
    MEAN,
    START,
    STRIDE,
    Segments,
    int_array,
    prefix_sum,
)
from distembed_kernels.unique import RowBlocks


class SendOrder(NamedTuple):
    """Maps lists of ids from the order in which a kernel writes them to the order of the all-to-all.

    A list is written once, but is sent to every rank that holds a column shard of its rows.
    """

    written: np.ndarray  # a route for each list, as they are written; -1 for an empty one
    sent: list[int] | None  # the lists as they are sent; None if that is how they are written

    def reorder(self, values: Tensor, sizes: np.ndarray) -> Tensor:
        """Splits the start of `values` into lists of these `sizes`, and joins them in sending order."""
        values = values[: int(sizes.sum())]
        if self.sent is None:
            return values
        lists = values.split_with_sizes(sizes.tolist())
        return torch.cat([lists[number] for number in self.sent])


def _send_order(written: np.ndarray, sent: np.ndarray) -> SendOrder:
    """Returns `SendOrder(written, sent)`, with None for `sent` if the lists are already in sending order."""
    return SendOrder(written, None if np.array_equal(sent, np.arange(len(written))) else sent.tolist())


class HeaderLayout:
    """The offsets of the headers in one buffer: first those to send, by rank, and then those received.

    A rank outside this one's sharding group gets only the *shared* fields, which a header starts with: the
    status, the faults, and the counts for replicated tables.
    """

    def __init__(self, routes: Routes, rank: int, world: int, agreed: HeaderSizes) -> None:
        """`agreed` has the header sizes that all collections on the process group use."""
        self.agreed, self.width = agreed, agreed.in_group
        self.first_rank = rank - routes.rank  # of the sharding group
        sizes = np.full(world, agreed.outside)
        sizes[self.first_rank : self.first_rank + routes.world] = self.width
        self.sizes, self.starts, self.size = sizes.tolist(), prefix_sum(sizes)[:-1], int(sizes.sum())
        first_word = self.size + self.first_rank * agreed.outside
        self.from_group = slice(first_word, first_word + routes.world * self.width)
        # [ranks, shared words]
        self.from_all = self.size + self.starts[:, None] + np.arange(self.min_sizes(routes).outside)

    @staticmethod
    def min_sizes(routes: Routes) -> HeaderSizes:
        """Returns the smallest header sizes, in int64 values, that have room for these routes."""
        return HeaderSizes(routes.world, COUNTS + 2 * routes.positions, COUNTS + 2 * routes.replicas)


class InputLayout:
    """The arguments of the kernels that bucket a batch by owner, and of the one that fills in the headers.

    The lengths sent to each rank start with a zero, so a single `cumsum` turns all that a rank receives into
    offsets.
    """

    def __init__(
        self, routes: Routes, headers: HeaderLayout, spec: Spec, shape: BatchShape, is_gathered: np.ndarray
    ) -> None:
        """`is_gathered` `[tables]` is true where owners return distinct rows, and not partial sums."""
        self.routes, every, segments = routes, routes.all, shape.segments.array
        self.gathered = is_gathered
        self.active = (every.kind == ROWS) == is_gathered[every.table]
        self.is_bags, self.is_rows = self.active & (every.kind <= REDUCED), self.active & (every.kind == ROWS)
        self.bags = np.where(self.active & (every.kind != ROWS), segments[every.feature, BAGS], 0)  # by route
        self.sends_bags, self.sends_rows = bool(self.is_bags.any()), bool(self.is_rows.any())
        self.lengths_per_rank = routes.sum_per_rank(self.bags * self.is_bags) + 1

        counts = np.zeros((len(every), 2, 3), np.int64)  # each route's two words, for `write_header`
        counts[:, 0, header.START] = self.bags
        counts[self.is_bags, 1] = self._lay_out_bags(segments)
        if self.sends_rows:
            counts[self.is_rows] = self._lay_out_rows(spec, shape.segments, is_gathered)[:, None]

        # Where a sent header has each route's bags. Its ids are in the next word.
        self.count_words = headers.starts[headers.first_rank + every.rank] + COUNTS + 2 * routes.position
        sent, shared = np.zeros((headers.size, 3), np.int64), headers.from_all - headers.size
        sent[headers.starts + words.MALFORMED, header.SOURCE] = header.MALFORMED
        sent[headers.starts + words.BAD_IDS, header.SOURCE] = header.BAD_IDS
        for word in range(2):
            sent[self.count_words + word] = counts[:, word]
        sent[shared] = sent[shared[headers.first_rank + routes.rank]]
        self._sent_words, self._header_starts = sent, headers.starts
        edges = shape.edges.ravel()[: 0 if spec.pooled else None]  # a sequence's output is shaped by them
        self._own_words = int_array(np.full(len(edges), header.BATCH_OFFSETS), 0, edges)
        self._words: dict[tuple[int, int], Constants] = {}
        self.lengths_to = self.lengths_per_rank.tolist()

    def header_descriptors(self, call_hash: int, header_flags: int) -> Constants:
        """Returns the cached descriptors that tell the `write_header` kernel the source of each value.

        They cover the headers to send, room for those to receive, and a sequence lookup's own offsets.
        """
        if (key := (call_hash, header_flags)) not in self._words:
            self._words[key] = Constants(self._build_header_descriptors(call_hash, header_flags))
        return self._words[key]

    def _build_header_descriptors(self, call_hash: int, header_flags: int) -> np.ndarray:
        """Builds the `[values, 3]` array of `header_descriptors`, with the hash and flags in every header."""
        sent = self._sent_words.copy()
        sent[self._header_starts + words.CALL_HASH, header.START] = call_hash
        sent[self._header_starts + words.FLAGS, header.START] = header_flags
        return np.concatenate([sent, np.zeros_like(sent), self._own_words])

    def _lay_out_bags(self, segments: np.ndarray) -> np.ndarray:
        """Sets `routing`, for the `route` kernel, and `bag_order`, for the routes that send bags.

        Returns `[those routes, 3]` descriptors, from which `write_header` counts each one's ids.
        """
        routes, every = self.routes, self.routes.all
        chosen = routes.sent[self.is_bags[routes.sent]]
        rank_starts = every.rank[chosen].searchsorted(np.arange(routes.world))
        sent_lists = np.insert(every.id_list[chosen], rank_starts, -1 - np.arange(routes.world))
        sent_routes = np.insert(chosen, rank_starts, -1)
        # Lists are written in the order they are first sent, so without column blocks none is moved again.
        lists, first_sent, number = np.unique(sent_lists, return_index=True, return_inverse=True)
        place = first_sent.argsort().argsort()
        self.bag_order = _send_order(sent_routes[np.sort(first_sent)], place[number])
        self.list_bags = np.where(self.bag_order.written < 0, 1, self.bags[self.bag_order.written])
        first_out = prefix_sum(self.list_bags)

        by_list = sent_routes[first_sent][routes.world :]  # by feature, then by row block
        first_block = np.flatnonzero(every.row_start[by_list] == 0)
        features = segments[every.feature[by_list[first_block]]]
        block_counts = np.diff(first_block, append=len(by_list))
        by_feature = int_array(features[:, FIRST_BAG], features[:, BAGS], first_block, block_counts)
        out_bags = first_out[place[routes.world :]]
        by_block = int_array(every.row_start[by_list], every.row_stop[by_list], out_bags)
        self.routing = Routing(by_feature, by_block, int(first_out[-1]))

        start = first_out[place[lists.searchsorted(every.id_list[self.is_bags])]]
        return int_array(np.full(len(start), header.ROUTED_OFFSETS), start, start + self.bags[self.is_bags])

    def _lay_out_rows(self, spec: Spec, segments: Segments, is_gathered: np.ndarray) -> np.ndarray:
        """Sets `row_blocks`, for the `unique` kernel, and `row_order`, for the routes that gather rows.

        Returns `[those routes, 3]` descriptors, from which `write_header` counts each one's distinct ids.
        """
        routes, every = self.routes, self.routes.all
        self.table_numbers = np.where(is_gathered, is_gathered.cumsum() - 1, -1)  # among the gathered tables
        gathered_rows = np.array(routes.table_rows, np.int64)[is_gathered]
        self.gathered_widths = np.array(spec.widths, np.int64)[is_gathered]
        self.gathered_segments = segments.renumbered(self.table_numbers)

        self.row_routes = np.flatnonzero(self.is_rows)
        lists, first, self.row_block = np.unique(
            every.id_list[self.row_routes], return_index=True, return_inverse=True
        )
        by_list = self.row_routes[first]  # by table, then by row block
        first_rows = prefix_sum(gathered_rows)
        starts = first_rows[self.table_numbers[every.table[by_list]]] + every.row_start[by_list]
        self.row_blocks = RowBlocks(gathered_rows, np.append(starts, first_rows[-1]))
        self.table_blocks = np.append(np.flatnonzero(every.row_start[by_list] == 0), len(by_list))
        sent = routes.sent[self.is_rows[routes.sent]]
        self.row_order = _send_order(by_list, lists.searchsorted(every.id_list[sent]))
        block = self.row_block
        return int_array(np.full(len(block), header.ROW_BOUNDS), block, block + 1)


class LinearMap:
    """Tells `sum_blocks` which rectangles of a flat buffer to sum into another, and how to transpose that."""

    def __init__(self, *columns: np.ndarray | int) -> None:
        """`columns` are the seven columns of a `Blocks` array. A scalar holds for every rectangle."""
        self.forward = Blocks(int_array(*columns))

    @cached_property
    def adjoint(self) -> Blocks:
        """The transposed map, which backward applies to the gradient."""
        return self.forward.adjoint()


class OutputLayout:
    """Says where an owner puts each route's result in the output dist, and how a requester adds them up."""

    def __init__(
        self,
        inputs: InputLayout,
        shape: BatchShape,
        sent: np.ndarray,  # [routes] bags, or distinct ids
        received: np.ndarray,  # [requesters, own routes] likewise
        shard_numbers: np.ndarray,  # [own routes]
        with_lengths: bool,  # whether any rank sends bags
    ) -> None:
        starts = self._lay_out_results(inputs.routes, received)
        self._lay_out_owned_bags(inputs.routes, received, starts, shard_numbers, with_lengths)
        self._lay_out_merge(inputs, shape, sent)

    def _lay_out_results(self, routes: Routes, received: np.ndarray) -> np.ndarray:
        """Sets the split sizes that this rank sends in the output dist. Returns the offset of each result in
        its send buffer, `[requesters, own routes]`.

        The buffer holds what goes to each requester, and after that what goes to each relay.
        """
        own, reduced = routes.own, routes.own.kind == REDUCED
        sizes = received * (own.width * ~reduced)
        starts = prefix_sum(sizes)[:-1].reshape(received.shape)
        self.to_requesters = sizes.sum(1).tolist()
        self.returned = self.size = sum(self.to_requesters)
        if not routes.reduces:
            return starts

        onward, by_relay = received * (own.width * reduced), routes.relay_of.argsort(kind="stable")
        onward_starts = prefix_sum(onward[by_relay])[:-1].reshape(received.shape)[by_relay.argsort()]
        self.to_relays = _sum_by_rank(routes.relay_of, onward.sum(1), routes.world)
        self.size += int(onward.sum())
        rows, width = (
            received[routes.relayed_for, routes.relayed_position],
            own.width[routes.relayed_position],
        )
        source, target = prefix_sum(rows * width)[:-1], starts[routes.relayed_for, routes.relayed_position]
        self.to_this_relay = _sum_by_rank(routes.relayed_from, rows * width, routes.world)
        order = target.argsort(kind="stable")
        width = width[order]
        self.relay_sums = LinearMap(source[order], width, target[order], width, rows[order], width, -1)
        return np.where(reduced, self.returned + onward_starts, starts)

    def _lay_out_owned_bags(
        self,
        routes: Routes,
        received: np.ndarray,
        starts: np.ndarray,
        shard_numbers: np.ndarray,
        with_lengths: bool,
    ) -> None:
        """Sets `segments` for looking up the ids that this rank received: one per requester and route.

        Kernels then read the ids as they arrived: all bags, and then each distinct id as a bag of its own.
        """
        own = routes.own
        requester, position = np.nonzero(received * (own.kind != RELAY))
        is_rows = own.kind[position] == ROWS
        order = is_rows.argsort(kind="stable")
        self.segment_routes = requester, position = requester[order], position[order]
        counts = received[requester, position]
        zeros_passed = np.where(is_rows[order], routes.world - 1, requester) * with_lengths
        segments = int_array(
            shard_numbers[position],
            prefix_sum(counts)[:-1] + zeros_passed,
            counts,
            starts[requester, position],
            own.width[position],
            0,
        )
        self.segments = Segments(segments, self.size, single_ids=not with_lengths)
        self.lengths_from = (received @ (own.kind <= REDUCED) + 1).tolist()
        self.row_count = int((received @ (own.kind == ROWS)).sum())

    def _lay_out_merge(self, inputs: InputLayout, shape: BatchShape, sent: np.ndarray) -> None:
        """Sets the two `LinearMap`s that unpack what the owners send back.

        `sums` adds partial sums into the batch's output, and `rows` puts gathered rows into a matrix per
        table.
        """
        routes, every = inputs.routes, inputs.routes.all
        arrival = prefix_sum((sent * every.width * (every.kind != REDUCED))[routes.sent])
        self.from_owners = np.diff(arrival[routes.rank_edges]).tolist()
        source = np.empty_like(sent)
        source[routes.sent] = arrival[:-1]

        summed = routes.summed
        feature, width = shape.segments.array[every.feature[summed]].T, every.width[summed]
        target = feature[START] + every.column[summed]
        mean_bag = np.where(feature[MEAN], feature[FIRST_BAG], -1)  # the whole bag's length, after merging
        self.sums = LinearMap(source[summed], width, target, feature[STRIDE], sent[summed], width, mean_bag)
        if not inputs.sends_rows:
            return

        block_edges, widths = prefix_sum(sent[inputs.row_order.written]), inputs.gathered_widths
        table_edges = block_edges[inputs.table_blocks]
        self.rows_per_table = np.diff(table_edges)
        matrix_starts = prefix_sum(self.rows_per_table * widths)
        self.rows_size = int(matrix_starts[-1])
        index = inputs.row_routes
        table, width = inputs.table_numbers[every.table[index]], every.width[index]
        first_row = block_edges[inputs.row_block] - table_edges[table]
        target = matrix_starts[table] + first_row * widths[table] + every.column[index]
        self.rows = LinearMap(source[index], width, target, widths[table], sent[index], width, -1)


def _sum_by_rank(ranks: np.ndarray, sizes: np.ndarray, world_size: int) -> list[int]:
    """Returns the total of `sizes` for each rank. `ranks` has the rank of each size."""
    totals = np.zeros(world_size, np.int64)
    np.add.at(totals, ranks, sizes)
    return totals.tolist()
