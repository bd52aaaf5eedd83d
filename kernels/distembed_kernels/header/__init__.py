"""Writes the header of an input dist on the device: the counts and faults that go ahead of the ids."""

import torch
from torch import Tensor

from distembed_kernels.registry import load

SOURCE, START, STOP = range(3)  # columns of `words`
# What a word's `SOURCE` can be. The last three give `vector[STOP] - vector[START]`.
CONSTANT, BAD_IDS, MALFORMED, BATCH_OFFSETS, ROUTED_OFFSETS, ROW_BOUNDS = range(6)


def write_header(
    words: Tensor,  # 3 numbers a word, on the device; its positions are trusted
    faults: Tensor,  # from `check_batch`
    batch_offsets: Tensor,  # from `check_batch`
    routed_offsets: Tensor | None,  # from `route`
    row_bounds: Tensor | None,  # from `unique`
    backend: str,
) -> Tensor:
    """Builds the int64 `[words]` header of counts and fault flags that a rank sends ahead of its ids. Each
    word is a constant (its `START`), the number of bad ids, 1 for a malformed batch, or a difference of
    offsets.
    """
    for tensor in words, faults, batch_offsets, routed_offsets, row_bounds:
        if tensor is not None and not (
            tensor.dtype == torch.int64 and tensor.is_contiguous() and tensor.device == faults.device
        ):
            raise ValueError(f"a header is written from contiguous int64 tensors on {faults.device}")
    vectors = batch_offsets, routed_offsets, row_bounds
    return load(__name__, backend).write_header(words, faults, *vectors)
