"""The order of streamed rows, which is the same at every world size.

Row groups are dealt to a fixed number of streams. A global batch takes from every stream in proportion to
its length, and each rank reads only its own streams.
"""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from distembed.experiment.data.hashing import permutation


def deal(rows: Sequence[int], streams: int, seed: int) -> list[list[int]]:
    """The row groups of each stream, as positions in `rows`. Large ones go first, to the shortest stream."""
    dealt: list[list[int]] = [[] for _ in range(min(streams, len(rows)))]
    shortest = [(0, stream) for stream in range(len(dealt))]
    for group in sorted(permutation(len(rows), seed).tolist(), key=lambda group: -rows[group].bit_length()):
        length, stream = shortest[0]
        heapq.heapreplace(shortest, (length + rows[group], stream))
        dealt[stream].append(group)
    return dealt


class Share(NamedTuple):
    """A rank reads `stream`, and takes part number `part` of `parts` of its rows in each batch."""

    stream: int
    part: int
    parts: int


def shares_of(rank: int, world_size: int, lengths: Sequence[int]) -> list[Share]:
    """Ranks get about equal numbers of rows. They share a stream only if it is longer than one rank's due."""
    shares, start, total = [], 0, sum(lengths)
    for stream, length in enumerate(lengths):
        first, stop = ((2 * edge * world_size + total) // (2 * total) for edge in (start, start + length))
        if first == stop:
            first = (2 * start + length) * world_size // (2 * total)
            stop = first + 1
        if first <= rank < stop:
            shares.append(Share(stream, rank - first, stop - first))
        start += length
    return shares


def positions(taken: np.ndarray, lengths: Sequence[int]) -> np.ndarray:
    """[streams, len(taken)]: how many rows each stream has given once all have given `taken` together.

    Rounding each stream's share alone could make it go back by a row. Halving the streams cannot.
    """
    if len(lengths) == 1:
        return taken.astype(np.int64)[None]
    left, right = lengths[: len(lengths) // 2], lengths[len(lengths) // 2 :]
    exact: type = np.int64 if sum(lengths) < 2**31 else object  # the product may not fit int64
    from_left: np.ndarray = taken.astype(exact) * sum(left) // sum(lengths)
    return np.concatenate([positions(from_left, left), positions(taken - from_left, right)])
