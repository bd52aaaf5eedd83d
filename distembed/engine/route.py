"""Ids on their way out: split among the lanes by the requester, and read as bags by the owner. No ranks."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from distembed.engine.arrays import edges, lines, offsets_of
from distembed.engine.bags import Bags
from distembed.engine.batch import Batch
from distembed.engine.layout import REDUCED, RELAY, ROWS, Fans, Layout
from distembed.engine.settings import INT32_LIMIT
from distembed_kernels.memory import upload
from distembed_kernels.route import route
from distembed_kernels.segments import BAGS, FIRST_BAG


@dataclass
class Request:
    """What one rank asks of all. Tensors are in the order they are sent."""

    counts: np.ndarray  # [lanes] bags, or distinct ids for `ROWS`
    ids: Tensor  # of the bags
    ids_per_rank: np.ndarray
    lengths: Tensor
    origins: Tensor  # where each of `ids` stands in the batch; only for a weighted one
    row_ids: Tensor
    gathered: Bags | None  # the bags that this rank pools itself, over the rows it gets back
    rows_per_table: np.ndarray
    faults: Tensor


def split(layout: Layout, batch: Batch, dtype: torch.dtype) -> Request:
    bags, lanes = batch.bags, layout.lanes
    first_bag, bag_count = bags.segments.numpy()[:, FIRST_BAG], bags.segments.numpy()[:, BAGS]
    counts = np.where(lanes.kind == ROWS, 1, bag_count[lanes.reader])
    ids, offsets, origins, faults = _route(
        layout.bag_fans, bags.ids, bags.offsets, first_bag, counts, dtype, bags.weights is not None
    )
    rank_bags = edges(counts[layout.bag_fans.sent])[layout.bag_fans.rank_edges]
    ids_per_rank = np.diff(offsets[upload(rank_bags, ids.device)].cpu().numpy())

    gathered, row_ids, per_table = None, ids[:0], np.zeros(len(layout.gathered), np.int64)
    if layout.gathered.any():
        tables = np.arange(len(layout.gathered))
        chosen = bags.renumbered(np.where(layout.gathered, tables, -1))
        gathered, distinct, per_table, bad = chosen.deduplicated(batch.spec.rows)
        # Each table's sorted ids are routed as one bag, whose lengths then count the lanes' rows.
        table_edges = upload(edges(per_table), ids.device)
        row_ids, row_offsets, _, _ = _route(
            layout.row_fans, distinct, table_edges, tables, counts, dtype, False
        )
        counts[layout.row_fans.sent] = np.diff(row_offsets.cpu().numpy())
        faults = faults + bad
    return Request(counts, ids, ids_per_rank, offsets.diff(), origins, row_ids, gathered, per_table, faults)


def _route(
    fans: Fans,
    ids: Tensor,
    offsets: Tensor,
    first_bag: np.ndarray,
    counts: np.ndarray,
    dtype: torch.dtype,
    trace: bool,
) -> tuple[Tensor, ...]:
    out_edges, out_bag = edges(counts[fans.sent]), np.empty_like(counts)
    out_bag[fans.sent] = out_edges[:-1]
    fan_lines = lines(first_bag[fans.readers], counts[fans.index[fans.first]], fans.first, fans.pieces)
    pieces = lines(fans.lanes.row_start, fans.lanes.row_stop, out_bag[fans.index])
    return route(ids, offsets, fan_lines, pieces, int(out_edges[-1]), dtype, trace)


def payload_sizes(kinds: np.ndarray, counts: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """[ranks, 4] items of bag ids, row ids, lengths and weights, from `counts` and `kinds` [ranks, slots]."""
    rows, bags = (counts * (kinds == ROWS)).sum(1), (counts * (kinds <= REDUCED)).sum(1)
    return np.column_stack([ids, rows, bags, ids])


def assemble(
    layout: Layout,
    counts: np.ndarray,
    starts: np.ndarray,
    size: int,
    shard_of_slot: np.ndarray,
    parts: list[Tensor],
) -> Bags:
    """The owner's bags. `counts` and output `starts` are by [requester, slot], and `parts` is the payload.

    A segment per requester and slot lets the kernels read ids in the order they arrived.
    """
    ids, row_ids, lengths, *weighted = parts
    weights = weighted[0] if weighted else None
    if len(row_ids):
        ids, lengths = torch.cat([ids, row_ids]), torch.cat([lengths, lengths.new_ones(len(row_ids))])
        weights = None if weights is None else torch.cat([weights, weights.new_ones(len(row_ids))])
    own = layout.own
    requester, slot = np.nonzero(counts * (own.kind != RELAY))
    order = (own.kind[slot] == ROWS).argsort(kind="stable")
    requester, slot = requester[order], slot[order]
    bags = counts[requester, slot]
    segments = lines(shard_of_slot[slot], edges(bags)[:-1], bags, starts[requester, slot], own.width[slot], 0)
    offsets = offsets_of(lengths, ids.dtype if len(ids) < INT32_LIMIT else torch.int64)
    return Bags(ids, offsets, weights, segments, size)
