"""Bucketizes ids for row-wise sharding: splits the bags of each feature among the *row blocks* of its table,
which are the ranges of rows that its shards hold.

Each row block gets a copy of every bag of the feature with only the ids in its range, renumbered from the
range's start and in their order. A feature with one row block is just checked and copied.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from distembed_kernels.registry import load
from distembed_kernels.segments import Bags, Prepared, check_faults

FIRST_BAG, BAGS, FIRST_BLOCK, BLOCKS = range(4)  # the columns of `Routing.features`
ROW_START, ROW_STOP, OUT_BAG = range(3)  # the columns of `Routing.blocks`


class Routing(Prepared):
    """Each feature's bags and row blocks, and where each row block's bags go in the output of `route`.

    `features` is int64 [features, 4]; they share no bags. `blocks` is int64 [row blocks, 3]; a feature's
    ranges ascend without gaps from row 0. A row block fills `BAGS` of the `out_bags` output bags from
    `OUT_BAG` on, and any others are empty.
    """

    def __init__(self, features: np.ndarray, blocks: np.ndarray, out_bags: int) -> None:
        """Checks and keeps the arrays that give each feature's row blocks and their bags in the output."""
        super().__init__()
        counts = features[:, BLOCKS]
        if (
            (features < 0).any()
            or (blocks < 0).any()
            or (counts < 1).any()
            or (features[:, FIRST_BLOCK] != counts.cumsum() - counts).any()
            or counts.sum() != len(blocks)
            or (blocks[:, OUT_BAG] + features[:, BAGS].repeat(counts) > out_bags).any()
        ):
            raise ValueError("the features must list the row blocks in order, and stay within the output")
        self.features, self.blocks, self.out_bags = features, blocks, out_bags
        self.bag_count = int((features[:, FIRST_BAG] + features[:, BAGS]).max(initial=0))
        self.splits = len(blocks) > len(features)

    def in_output_order(self) -> np.ndarray:
        """Returns the ranges of bags to copy if every feature has one row block, as int64 [ranges, 4].

        They are in output order. The columns are the first bag, the bag count, the first output bag and the
        table's row count. A range whose first bag is -1 fills a gap in the output with empty bags.
        """
        order, runs, done = self.blocks[:, OUT_BAG].argsort(kind="stable"), [], 0
        for (first, bags, *_), (_, rows, out) in zip(
            self.features[order].tolist(), self.blocks[order].tolist(), strict=True
        ):
            if bags:
                runs += [(-1, out - done, done, 0)] * (out > done) + [(first, bags, out, rows)]
                done = out + bags
        return np.array([*runs, (-1, self.out_bags - done, done, 0)], np.int64)


class Routed(NamedTuple):
    """The bucketized bags. `ids` and `positions` are as long as the batch's ids, so no size is waited for."""

    ids: Tensor
    lengths: Tensor  # [out_bags]
    offsets: Tensor  # int64 [out_bags + 1]
    positions: Tensor  # int64, each routed id's position in the batch; empty unless `with_positions`


def route(
    bags: Bags, routing: Routing, dtype: torch.dtype, with_positions: bool, faults: Tensor, drop_bad_ids: bool
) -> Routed:
    """Bucketizes each bag's ids by the row block that holds them, as `routing` says, for the input dist.

    `dtype` is that of the routed ids and lengths; int32 only if every range is shorter than 2**31.
    `with_positions` asks for each routed id's position in the batch.

    Out-of-range ids are counted in `faults[BAD_IDS]`. With `drop_bad_ids` they are left out. Otherwise they
    make the results undefined, which lets features that are not split be copied in one pass.
    """
    bags.check()
    check_faults(faults, bags.ids.device)
    if bags.offsets.numel() <= routing.bag_count:
        raise ValueError(f"a feature lies outside the {bags.offsets.numel() - 1} bags")
    backend = load(__name__, bags.backend)
    split = backend.split if drop_bad_ids or routing.splits else backend.copy
    return split(bags.ids, bags.offsets, routing, dtype, with_positions, faults)
