"""`addresses` and `first_positions` in Numba. A dynamic table's id gets the *address*
`block * BLOCK_SIZE + position`, from the row-wise shard that it hashes to and its position in the batch.
"""

import numpy as np
import torch
from numpy import int64, uint64
from torch import Tensor

from distembed_kernels.buckets import HASH_KEY
from distembed_kernels.cpu import noise as cpu_noise
from distembed_kernels.cpu import simd
from distembed_kernels.cpu import sort as cpu_sort
from distembed_kernels.cpu.launch import IntVector, address_of, id_span, int_vector, read_int
from distembed_kernels.id_address import BLOCK_SIZE, BLOCKS, BUCKETS, FIRST_BLOCK, BucketCuts
from distembed_kernels.memory import allocate
from distembed_kernels.segments import TABLE, Bags

_AHEAD = 16


@simd.jit
def _first_positions(ids: IntVector, out: int) -> None:
    """Writes to the address `out` the position at which each id first occurs, found with a hash set."""
    mask = (2 << cpu_sort.bits_below(ids[1])) - 1
    seen = np.full(mask + 1, -1, np.int32)  # a hash set of positions
    for position in range(ids[1]):
        later = int64(cpu_noise.row_hash(HASH_KEY, read_int(ids, min(position + _AHEAD, ids[1] - 1)))) & mask
        simd.prefetch(int64(seen.ctypes.data) + 4 * later)
        id_ = read_int(ids, position)
        cell = int64(cpu_noise.row_hash(HASH_KEY, id_)) & mask
        while seen[cell] >= 0 and read_int(ids, int64(seen[cell])) != id_:
            cell = (cell + 1) & mask
        if seen[cell] < 0:
            seen[cell] = position
        simd.write(out, position, int64(seen[cell]))


def first_positions(ids: Tensor) -> Tensor:
    """Implements `first_positions` on the CPU: returns where each id first occurs, as int64 [ids]."""
    out = allocate(ids.shape, torch.int64, ids.device)
    _first_positions(int_vector(ids), out.data_ptr())
    return out


@simd.jit
def _write_addresses(
    ids: IntVector,
    offsets: IntVector,
    segments: np.ndarray,
    tables: np.ndarray,
    first_buckets: np.ndarray,
    first_occurrences: int,
    out: int,
) -> None:
    """Writes the address of each id of a dynamic table to the int64 array at `out`.

    `first_occurrences` is 0, or points at the result of `first_positions`, to use in place of the positions.
    """
    for s in range(len(segments)):
        table = tables[segments[s, TABLE]]
        buckets, base, blocks = table[BUCKETS], table[FIRST_BLOCK], table[BLOCKS]
        start, stop = id_span(ids, offsets, segments[s])
        for position in range(start, stop if buckets else start):
            z = cpu_noise.row_hash(HASH_KEY, read_int(ids, position))
            bucket, block, left = int64((z >> uint64(32)) * uint64(buckets) >> uint64(32)), 0, blocks
            while left > 1:
                half = left >> 1
                block += half * (first_buckets[base + block + half] <= bucket)
                left -= half
            simd.write(
                out,
                position,
                block * BLOCK_SIZE
                + (simd.read(first_occurrences, position, int64) if first_occurrences else position),
            )


def addresses(bags: Bags, cuts: BucketCuts, first_occurrences: Tensor | None) -> Tensor:
    """Implements `addresses`: returns the ids as int64, with dynamic tables' ids replaced by addresses."""
    out = allocate(bags.ids.shape, torch.int64, bags.ids.device).copy_(bags.ids)
    batch = int_vector(bags.ids), int_vector(bags.offsets), bags.segments.array
    _write_addresses(*batch, cuts.tables, cuts.first_buckets, address_of(first_occurrences), out.data_ptr())
    return out
