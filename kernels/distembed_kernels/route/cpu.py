"""Two passes over each fan: count the ids of every output bag, then, with offsets known, place them."""

import numpy as np
import torch
from torch import Tensor

from distembed_kernels import simd, threads
from distembed_kernels.cpu_bags import Index, at, bounds, index_of, within
from distembed_kernels.route import BAGS, FIRST_BAG, FIRST_PIECE, OUT_BAG, PIECES, ROW_START, ROW_STOP


@simd.inline
def _piece(pieces: int, count: int, row: int) -> int:
    """The address of the piece that holds `row`; a binary search with no branch on the data."""
    while count > 1:
        half = count >> 1
        pieces += 24 * half * (simd.read(pieces + 24 * half, ROW_START, np.int64) <= row)
        count -= half
    return pieces


@simd.jit
def _walk(
    queue: np.ndarray,
    ids: Index,
    offsets: Index,
    fans: np.ndarray,
    pieces: int,
    cursors: int,
    out: Index,
    origins: int,
    place: bool,
) -> int:
    """Advances each output bag's cursor once per id; with `place`, the id is written there first."""
    faults = 0
    while True:
        f = simd.next_task(queue)
        if f >= len(fans):
            break
        mine, count = pieces + 24 * fans[f, FIRST_PIECE], fans[f, PIECES]
        rows = simd.read(mine + 24 * (count - 1), ROW_STOP, np.int64)
        for i in range(fans[f, BAGS]):
            start, stop, bad = bounds(ids, offsets, fans[f, FIRST_BAG] + i)
            faults += bad
            if count == 1:  # the usual case, with the cursor in a register
                bag = simd.read(mine, OUT_BAG, np.int64) + i
                cursor = simd.read(cursors, bag, np.int64)
                for position in range(start, stop):
                    row = at(ids, position)
                    good = within(row, rows)
                    if place and good:
                        _place(out, origins, cursor, row, position)
                    cursor += good
                    faults += not good
                simd.write(cursors, bag, cursor)
                continue
            for position in range(start, stop):
                row = at(ids, position)
                if not within(row, rows):
                    faults += 1
                    continue
                piece = _piece(mine, count, row)
                bag = simd.read(piece, OUT_BAG, np.int64) + i
                cursor = simd.read(cursors, bag, np.int64)
                simd.write(cursors, bag, cursor + 1)
                if place:
                    _place(out, origins, cursor, row - simd.read(piece, ROW_START, np.int64), position)
    return faults


@simd.inline
def _place(out: Index, origins: int, cursor: int, row: int, position: int) -> None:
    if not within(cursor, out[1]):  # only if another thread changed the ids between the passes
        return
    if out[2] == 8:
        simd.write(out[0], cursor, row)
    else:
        simd.write(out[0], cursor, np.int32(row))
    if origins:
        simd.write(origins, cursor, position)


def route(
    ids: Tensor, offsets: Tensor, fans: Tensor, pieces: Tensor, bags: int, dtype: torch.dtype, trace: bool
) -> tuple[Tensor, ...]:
    pieces, workers = pieces.contiguous(), threads.count(2 * ids.numel())
    arguments = index_of(ids), index_of(offsets), fans.contiguous().numpy(), pieces.data_ptr()
    out_offsets = ids.new_zeros(bags + 1, dtype=torch.int64)
    faults = threads.run(_walk, workers, *arguments, out_offsets.data_ptr() + 8, (0, 0, 0), 0, False)
    cursors = out_offsets.cumsum_(0).clone()
    out = ids.new_empty(int(out_offsets[-1]), dtype=dtype)
    origins = ids.new_empty(len(out) if trace else 0, dtype=torch.int64)
    threads.run(
        _walk,
        workers,
        *arguments,
        cursors.data_ptr(),
        index_of(out),
        origins.data_ptr() if trace else 0,
        True,
    )
    return out, out_offsets, origins, origins.new_full((1,), faults)
