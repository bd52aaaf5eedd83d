"""Writes the header of an exchange on the device, from counts that the host has not seen."""

import torch
from torch import Tensor

from distembed_kernels.registry import define, implementation

SOURCE, START, STOP = range(3)  # columns of `words`
# What a word's `SOURCE` can be. The last three give `vector[STOP] - vector[START]`.
CONSTANT, BAD_IDS, MALFORMED, BATCH_OFFSETS, ROUTED_OFFSETS, ROW_BOUNDS = range(6)


def _fake(words: Tensor, faults: Tensor, *vectors: Tensor | None) -> Tensor:
    return faults.new_empty(words.shape[0])


@define(
    "write_header(Tensor words, Tensor faults, Tensor batch_offsets, Tensor? routed_offsets,"
    " Tensor? row_bounds) -> Tensor",
    _fake,
)
def write_header(
    words: Tensor,  # [words, 3], on the device; its positions are trusted
    faults: Tensor,  # from `check_batch`
    batch_offsets: Tensor,  # from `check_batch`
    routed_offsets: Tensor | None,  # from `route`
    row_bounds: Tensor | None,  # from `unique`
) -> Tensor:
    """Int64 [words]. A `CONSTANT` is its `START`, and `MALFORMED` is 0 or 1."""
    for tensor in words, faults, batch_offsets, routed_offsets, row_bounds:
        if tensor is not None and not (
            tensor.dtype == torch.int64 and tensor.is_contiguous() and tensor.device == faults.device
        ):
            raise ValueError(f"a header is written from contiguous int64 tensors on {faults.device}")
    vectors = batch_offsets, routed_offsets, row_bounds
    return implementation(__name__, faults.device).write_header(words, faults, *vectors)
