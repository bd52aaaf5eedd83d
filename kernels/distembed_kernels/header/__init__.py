"""Writes on the device the *header* of an input dist: the counts and error flags sent ahead of the ids."""

import torch
from torch import Tensor

from distembed_kernels.registry import load

SOURCE, START, STOP = range(3)  # columns of `fields`
# What a field's `SOURCE` can be. The last three give `vector[STOP] - vector[START]`.
CONSTANT, BAD_IDS, MALFORMED, BATCH_OFFSETS, ROUTED_OFFSETS, ROW_BOUNDS = range(6)


def write_header(
    fields: Tensor,  # [fields * 3] on the device; `START` and `STOP` are not checked
    faults: Tensor,  # from `check_batch`
    batch_offsets: Tensor,  # from `check_batch`
    routed_offsets: Tensor | None,  # from `route`
    row_bounds: Tensor | None,  # from `unique`
    backend: str,
) -> Tensor:
    """Returns the int64 header that a rank sends ahead of its ids, with one number for each of `fields`.

    A field's `SOURCE` says what its number is: a constant (its `START`), the count of out-of-range ids, 1 for
    a malformed batch, or `vector[STOP] - vector[START]` for one of the three vectors of offsets.
    """
    for tensor in fields, faults, batch_offsets, routed_offsets, row_bounds:
        if tensor is not None and not (
            tensor.dtype == torch.int64 and tensor.is_contiguous() and tensor.device == faults.device
        ):
            raise ValueError(f"a header is written from contiguous int64 tensors on {faults.device}")
    vectors = batch_offsets, routed_offsets, row_bounds
    return load(__name__, backend).write_header(fields, faults, *vectors)
