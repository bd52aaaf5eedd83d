"""Replaces a dynamic (hashed) table's raw ids with numbers that the ops for fixed tables can route and
deduplicate. A *row block* is the range of rows that one row-wise shard holds. An id's *address* is the row
block that it hashes to, times `BLOCK_SIZE`, plus its position in the batch.

So the table looks like a fixed one with `BLOCK_SIZE` rows to a block, and a routed address says where to find
the raw id.
"""

import numpy as np
from torch import Tensor

from distembed_kernels.memory import Constants
from distembed_kernels.registry import load
from distembed_kernels.segments import Bags, Segments, check_indices

BLOCK_SIZE = 2**31 - 1
BUCKETS, FIRST_BLOCK, BLOCKS = range(3)  # the columns of `BucketCuts.tables`; a fixed table has no buckets


class BucketCuts(Constants):
    """The hash bucket at which each row block of some tables starts.

    `tables` is int64 [tables, 3]: each table's bucket count, first row block and row block count.
    `first_buckets` is int64 [row blocks], and rises from 0 within each table.
    """

    def __init__(self, tables: np.ndarray, first_buckets: np.ndarray) -> None:
        """Keeps the two arrays. Raises `ValueError` if a table's row blocks lie outside `first_buckets`."""
        if (tables < 0).any() or (
            tables[:, FIRST_BLOCK] + tables[:, BLOCKS].clip(1) > len(first_buckets)
        ).any():
            raise ValueError("a table's row blocks must lie within first_buckets")
        super().__init__(tables, first_buckets)
        self.tables, self.first_buckets = tables, first_buckets
        self.is_dynamic = (tables[:, BUCKETS] > 0).tobytes()  # a key for launch plans
        self.max_blocks = int(tables[:, BLOCKS].max(initial=0))


def first_positions(ids: Tensor, backend: str) -> Tensor:
    """Returns the position at which each id first occurs, as int64 `[ids]`."""
    check_indices("ids", ids, ids.device)
    return load(__name__, backend).first_positions(ids)


def addresses(bags: Bags, cuts: BucketCuts, distinct: bool) -> Tensor:
    """Returns the ids as int64, with each id of a dynamic table replaced by its *address*: the number of the
    row shard that it hashes to, times `BLOCK_SIZE`, plus its position in the batch.

    With `distinct`, equal ids get equal addresses, which hold their first position.
    """
    bags.check()
    bags.segments.plan(Segments.check_tables, len(cuts.tables))
    if len(bags.ids) > BLOCK_SIZE:
        raise OverflowError(f"a dynamic table takes at most {BLOCK_SIZE} ids in one call")
    backend = load(__name__, bags.backend)
    return backend.addresses(bags, cuts, backend.first_positions(bags.ids) if distinct else None)
