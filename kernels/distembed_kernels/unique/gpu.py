"""Sorts the ids of all tables at once. The one wait for the device is to learn the size of the result."""

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from distembed_kernels import entries, tiling
from distembed_kernels.device import search
from distembed_kernels.entries import BLOCK
from distembed_kernels.launch import cdiv, kernel, launch, upload
from distembed_kernels.segments import TABLE


def unique(ids: Tensor, offsets: Tensor, segments: Tensor, rows: list[int]) -> tuple[Tensor, ...]:
    device, sizes, table = ids.device, np.array(rows, np.int64), segments.numpy()[:, TABLE]
    walk = entries.walk(tiling.as_lines(segments.numpy(), sizes[table]), table, sizes)
    found = entries.expand(walk, ids, offsets, positions=True)
    runs = entries.sort(walk, found)
    distinct = torch.empty_like(ids, dtype=torch.int64)
    inverse = torch.full_like(distinct, -1)
    arguments = (*runs, upload(walk.first_keys, device), len(rows), found.positions, distinct, inverse)
    launch(_scatter, (cdiv(len(ids), BLOCK.value),), device, *arguments, len(ids))
    counts = runs.bounds.diff().long()
    return distinct[: int(runs.bounds[-1])], inverse, counts, found.faults


@kernel
def _scatter(
    keys: tl.tensor,
    order: tl.tensor,
    runs: tl.tensor,
    bounds: tl.tensor,
    first_keys: tl.tensor,
    table_count: tl.int32,
    positions: tl.tensor,
    distinct: tl.tensor,
    inverse: tl.tensor,
    size: tl.int32,
) -> None:
    entry = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    key = tl.load(keys + entry, entry < size, 0)
    good = (entry < size) & (key < tl.load(first_keys + table_count))
    table = search(first_keys, 1, table_count, key)
    run = tl.load(runs + entry, good, 0)
    position = tl.load(positions + tl.load(order + entry, good, 0))
    tl.store(inverse + position, run - tl.load(bounds + table), good)
    last = good & (tl.load(runs + entry + 1, good, 0) != run)
    tl.store(distinct + run, key - tl.load(first_keys + table), last)
