"""How the Numba kernels read ids and offsets (see `segments`)."""

import numpy as np
from torch import Tensor

from distembed_kernels.cpu import simd
from distembed_kernels.segments import BAGS, FIRST_BAG

Index = tuple[int, int, int]  # an int32 or int64 vector: address, length, bytes per item
BagAddresses = tuple[Index, Index, int]  # ids, offsets, and the address of the weights or 0


def index_of(tensor: Tensor) -> Index:
    return tensor.data_ptr(), tensor.numel(), tensor.itemsize


def address_of(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


@simd.inline
def at(vector: Index, position: int) -> int:
    if vector[2] == 8:
        return simd.read(vector[0], position, np.int64)
    return np.int64(simd.read(vector[0], position, np.int32))  # type: ignore[return-value]


@simd.inline
def bounds(ids: Index, offsets: Index, bag: int) -> tuple[int, int, int]:
    """A bag's start and stop, and 1 if it is bad; a bad bag is empty."""
    start, stop = at(offsets, bag), at(offsets, bag + 1)
    if 0 <= start <= stop <= ids[1]:
        return start, stop, 0
    return 0, 0, 1


@simd.inline
def id_span(ids: Index, offsets: Index, segment: np.ndarray) -> tuple[int, int]:
    """Where a segment's ids start and stop, within the ids whatever the offsets hold."""
    start = min(max(at(offsets, segment[FIRST_BAG]), 0), ids[1])
    return start, min(max(at(offsets, segment[FIRST_BAG] + segment[BAGS]), start), ids[1])


@simd.inline
def within(row: int, rows: int) -> bool:
    return np.uint64(row) < np.uint64(rows)  # type: ignore[return-value]


@simd.inline
def item_bytes(code: int) -> int:
    return 4 if code == simd.FLOAT32 else 2
