"""The indexes of a call as one table of numbers, for kernels that find them by address."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from distembed_kernels.buckets import bucket_count

# After the columns of `settings`. The first `LARGER` buckets have one row more than `SIZE`.
ENTRIES, TAGS, WAITING, ROWS, BUCKETS, SIZE, LARGER, FIRST_KEY, COLUMNS = range(6, 15)


def describe(
    entries: Sequence[Tensor], tags: Sequence[Tensor], waiting: Sequence[Tensor], settings: Tensor
) -> np.ndarray:
    """`FIRST_KEY` numbers the buckets of all the tables one after another."""
    lines, first_key = [], 0
    for table, (capacity, *rest) in enumerate(settings.tolist()):
        buckets = bucket_count(capacity)
        waits = waiting[table].data_ptr() if waiting and waiting[table].numel() else 0
        parts = entries[table].data_ptr(), tags[table].data_ptr(), waits, entries[table].shape[0]
        lines.append((capacity, *rest, *parts, buckets, *divmod(capacity, max(buckets, 1)), first_key))
        first_key += buckets
    return np.array(lines, np.int64).reshape(-1, COLUMNS)
