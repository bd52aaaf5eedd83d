"""The indexes of a call as one table of numbers, for kernels that find them by address."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from torch import Tensor

from distembed_kernels.buckets import bucket_count

# After the columns of `settings`. The first `LARGER` buckets have one row more than `SIZE`.
ENTRIES, TAGS, WAITING, ROWS, BUCKETS, SIZE, LARGER, FIRST_KEY, COLUMNS = range(6, 15)


def describe(
    entries: Sequence[Tensor], tags: Sequence[Tensor], waiting: Sequence[Tensor], settings: Tensor
) -> np.ndarray:
    """`FIRST_KEY` numbers the buckets of all the tables one after another."""
    lines = _geometry(settings.numpy()[:, 0].tobytes()).copy()
    lines[:, :ENTRIES], lines[:, ROWS] = settings.numpy(), [each.shape[0] for each in entries]
    for column, parts in (ENTRIES, entries), (TAGS, tags), (WAITING, waiting):
        if parts:
            lines[:, column] = list(map(Tensor.data_ptr, parts))  # 0 for an empty one
    return lines


@lru_cache(maxsize=64)
def _geometry(capacities: bytes) -> np.ndarray:
    capacity = np.frombuffer(capacities, np.int64)
    lines = np.zeros((len(capacity), COLUMNS), np.int64)
    buckets = np.array([bucket_count(each) for each in capacity.tolist()], np.int64)
    lines[:, BUCKETS], lines[:, FIRST_KEY] = buckets, buckets.cumsum() - buckets
    lines[:, SIZE], lines[:, LARGER] = np.divmod(capacity, buckets.clip(1))
    return lines
