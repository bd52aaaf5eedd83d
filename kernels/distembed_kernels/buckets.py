"""The hash that assigns each id of a dynamic table to a *bucket*: up to 128 adjacent rows that may hold it.

This is the definition, in torch; the Numba and Triton kernels must agree with it. It depends on the table's
capacity alone, and stored tables rely on it, so it must never change.
"""

from typing import Any

import torch
from torch import Tensor

from distembed_kernels import noise

BUCKET_ROWS = 128
HASH_KEY = 0x5851F42D4C957F2D


def bucket_count(capacity: int) -> int:
    """Returns the number of hash buckets, of up to `BUCKET_ROWS` rows, in a table of `capacity` rows."""
    return -(-capacity // BUCKET_ROWS)


def bucket_start(capacity: int, bucket: Any) -> Any:
    """Returns the first row of a bucket, or of each in an array. Bucket sizes differ by one row at most."""
    size, larger = divmod(capacity, bucket_count(capacity))
    return bucket * size + bucket - (bucket - larger) * (bucket > larger)


def nearest_bucket(capacity: int, row: int) -> int:
    """Returns the bucket whose first row is nearest to `row`, or the bucket count if the table's end is."""
    size, larger = divmod(capacity, bucket_count(capacity))
    beyond = row - larger * (size + 1)
    return (
        (2 * row + size + 1) // (2 * size + 2) if beyond < 0 else larger + (2 * beyond + size) // (2 * size)
    )


def hashes(ids: Tensor) -> Tensor:
    """An int64 hash of each id. No two ids share one."""
    return noise.row_hashes(HASH_KEY, ids)


def buckets_of(ids: Tensor, capacity: int) -> Tensor:
    """The number of each id's bucket, in a table of `capacity` rows."""
    return ((hashes(ids) >> 32) & 0xFFFFFFFF) * bucket_count(capacity) >> 32


def tags_of(ids: Tensor) -> Tensor:
    """Returns each id's *tag*, a nonzero int16 fingerprint. A bucket is searched by comparing tags."""
    return (hashes(ids) | 1).to(torch.int16)
