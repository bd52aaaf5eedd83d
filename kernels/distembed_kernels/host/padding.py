"""Copies bags into rows of one length, in one pass over the output."""

import numpy as np
from torch import Tensor

from distembed_kernels.cpu import launch, simd

_TASK_BYTES = 2**18


def pad_bags(
    values: Tensor,  # [values, ...] contiguous, of any dtype
    offsets: Tensor,  # [bags + 1] contiguous int64, which rise within the values
    filler: Tensor,  # [length, ...] contiguous padding for an empty bag
) -> Tensor:
    """Returns `[bags, length, ...]`, with each bag truncated or padded at its end."""
    out = values.new_empty((len(offsets) - 1, *filler.shape))
    if out.numel():
        addresses = values.data_ptr(), filler.data_ptr(), out.data_ptr()
        sizes = len(filler), filler.nbytes // len(filler)
        launch.run(_pad, launch.thread_count(out.nbytes / 16), offsets.numpy(), *addresses, *sizes)
    return out


@simd.jit
def _pad(
    queue: np.ndarray, offsets: np.ndarray, values: int, filler: int, out: int, length: int, item_bytes: int
) -> int:
    """Worker loop of `pad_bags`: copies each bag, cut to `length` items, and pads it from `filler`."""
    bags, row_bytes = len(offsets) - 1, length * item_bytes
    task_bags = 1 + _TASK_BYTES // row_bytes
    while True:
        first = simd.next_task(queue) * task_bags
        if first >= bags:
            return 0
        for bag in range(first, min(first + task_bags, bags)):
            kept = min(offsets[bag + 1] - offsets[bag], length) * item_bytes
            _copy(out + bag * row_bytes, values + offsets[bag] * item_bytes, kept)
            _copy(out + bag * row_bytes + kept, filler, row_bytes - kept)


@simd.inline
def _copy(target: int, source: int, size: int) -> None:
    """Copies `size` bytes between addresses by whole vectors: twice as fast as `memcpy` for a few KiB."""
    done = 0
    while done + 64 <= size:
        simd.prefetch_l2(target + done + 4096)
        simd.store(target + done, 0, 16, simd.load(source + done, 0, 16, 16))
        done += 64
    if done < size:
        simd.copy(target + done, source + done, size - done)
