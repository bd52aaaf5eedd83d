"""Entries are in bag order already, so a stable sort by piece alone routes them: one radix pass, as a rule.

One wait for the device gives the size of the result. Fans that share bags add another.
"""

import functools

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from distembed_kernels import entries, segments, tiling
from distembed_kernels.device import search
from distembed_kernels.entries import BLOCK
from distembed_kernels.launch import cdiv, kernel, launch, upload
from distembed_kernels.route import BAGS, FIRST_BAG, FIRST_PIECE, OUT_BAG, PIECES, ROW_START, ROW_STOP

# Columns of the device's pieces. PLACE is a piece's place in the output.
_FIRST_KEY, _OUT_BAG, _PLACE, _PIECE = map(tl.constexpr, range(4))


def route(
    ids: Tensor, offsets: Tensor, fans: Tensor, pieces: Tensor, bags: int, dtype: torch.dtype, trace: bool
) -> tuple[Tensor, ...]:
    device = ids.device
    walk, cuts, shared = _plan(fans.numpy().tobytes(), pieces.numpy().tobytes(), bags)
    found = entries.expand(walk, ids, offsets, sources=True, positions=trace, shared_bags=shared)
    local, out_bags, size = found.keys, found.sources, len(found.keys)
    assert out_bags is not None
    narrow = torch.uint8 if len(cuts) <= 2**8 else torch.int16 if len(cuts) <= 2**15 else torch.int32
    places = torch.empty_like(local, dtype=narrow)
    arguments = (upload(cuts, device), len(cuts), local, out_bags, places, size)
    launch(_find_pieces, (cdiv(size, BLOCK.value),), device, *arguments)
    order = places.argsort(stable=True)
    out_offsets = torch.searchsorted(out_bags[order], torch.arange(bags + 1, device=device))
    order = order[: int(out_offsets[-1])]
    positions = order.new_empty(0) if found.positions is None else found.positions[order]
    return local[order].to(dtype), out_offsets, positions, found.faults


@functools.lru_cache(maxsize=256)
def _plan(fan_bytes: bytes, piece_bytes: bytes, bags: int) -> tuple[entries.Walk, np.ndarray, bool]:
    fans = np.frombuffer(fan_bytes, np.int64).reshape(-1, 4)
    pieces = np.frombuffer(piece_bytes, np.int64).reshape(-1, 3)
    rows = pieces[fans[:, FIRST_PIECE] + fans[:, PIECES] - 1, ROW_STOP]
    found = np.zeros((len(fans), 6), np.int64)
    found[:, segments.FIRST_BAG], found[:, segments.BAGS] = fans[:, FIRST_BAG], fans[:, BAGS]
    found[:, segments.STRIDE] = 1  # so that an entry's source is its bag within the fan
    walk = entries.walk(tiling.as_lines(found, rows), np.arange(len(fans)), rows)

    # A last piece, past the output, takes the entries that name no row.
    first_keys = walk.first_keys.repeat([*fans[:, PIECES], 1]) + np.append(pieces[:, ROW_START], 0)
    out_bags = np.append(pieces[:, OUT_BAG], bags)
    cuts = np.stack([first_keys, out_bags, out_bags.argsort(stable=True).argsort()], 1)
    ordered = fans[fans[:, FIRST_BAG].argsort()]
    ordered = ordered[ordered[:, BAGS] > 0]
    return walk, cuts, bool((ordered[:-1, FIRST_BAG] + ordered[:-1, BAGS] > ordered[1:, FIRST_BAG]).any())


@kernel
def _find_pieces(
    pieces: tl.tensor,
    piece_count: tl.int32,
    keys: tl.tensor,
    bags: tl.tensor,
    places: tl.tensor,
    size: tl.int32,
) -> None:
    """Renumbers `keys` from their piece's first row, and `bags` from the start of the output."""
    entry = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = entry < size
    key = tl.load(keys + entry, live, 0)
    piece = pieces + search(pieces + _FIRST_KEY, _PIECE, piece_count, key) * _PIECE
    place, bag = tl.load(piece + _PLACE), tl.load(bags + entry, live, 0) + tl.load(piece + _OUT_BAG)
    tl.store(places + entry, place, live)
    tl.store(bags + entry, bag, live)
    tl.store(keys + entry, key - tl.load(piece + _FIRST_KEY), live)
