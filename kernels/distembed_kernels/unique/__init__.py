"""Finds the distinct ids of each table, split among its *row blocks*: the row ranges of its shards."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from distembed_kernels.registry import load
from distembed_kernels.segments import Bags, Numbers, check_faults
from distembed_kernels.tables import TableShapes

if TYPE_CHECKING:
    from distembed_kernels.gpu.runs import Runs


class RowBlocks(TableShapes):
    """Tables' row counts, and where each row block starts when rows are numbered across all the tables."""

    def __init__(self, rows: Numbers, starts: np.ndarray) -> None:
        """Raises `ValueError` unless `starts` [blocks + 1] rises from 0 to the sum of the tables' `rows`."""
        super().__init__(rows, np.ones(len(rows), np.int64))
        if starts[0] != 0 or starts[-1] != self.total_rows or (starts[1:] < starts[:-1]).any():
            raise ValueError("the blocks must rise from 0 to the rows of all the tables")
        self.starts, self.start_bytes = starts, starts.tobytes()


class Unique(NamedTuple):
    # The distinct good ids, ordered by table and id, each counted from the start of its row block. They have
    # room for all the ids, so that the host need not wait for a size.
    ids: Tensor
    # Int64 [ids]: each id's place among its own table's distinct ids. It is -1 for a bad id, and undefined
    # for one in no bag of a segment.
    inverse: Tensor
    bounds: Tensor  # int64 [row blocks + 1]: where each block's distinct ids start
    runs: "Runs | None"  # what `update.sort_runs` would give for these bags with `inverse` as their ids


def unique(bags: Bags, blocks: RowBlocks, dtype: torch.dtype, faults: Tensor) -> Unique:
    """Returns each table's sorted distinct ids and their inverse, and counts out-of-range ids in `faults`.

    `dtype` is that of the distinct ids; int32 only if every block is shorter than 2**31.
    """
    bags.check()
    check_faults(faults, bags.ids.device)
    return load(__name__, bags.backend).unique(bags, blocks, dtype, faults)
