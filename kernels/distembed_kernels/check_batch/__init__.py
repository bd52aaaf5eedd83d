"""Turns a batch's lengths into offsets, checks them, and copies its ids, without waiting for the device."""

import torch
from torch import Tensor

from distembed_kernels.registry import define, implementation
from distembed_kernels.segments import check_indices

BAD_IDS, MALFORMED = 0, 1  # in `faults`: one word, and where the other words start


def _fake(
    ids: Tensor, lengths: Tensor | None, offsets: Tensor | None, copy_as: torch.dtype | None
) -> tuple[Tensor, ...]:
    size = offsets.shape[0] if offsets is not None else 1 if lengths is None else lengths.shape[0] + 1
    return (
        ids.new_empty(0 if copy_as is None else ids.shape, dtype=copy_as),
        ids.new_empty(size, dtype=torch.int64),
        ids.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64),
    )


@define(
    "check_batch(Tensor ids, Tensor? lengths, Tensor? offsets, ScalarType? copy_as)"
    " -> (Tensor, Tensor, Tensor)",
    _fake,
)
def check_batch(
    ids: Tensor,
    lengths: Tensor | None,  # [bags]
    offsets: Tensor | None,  # [bags + 1]
    copy_as: torch.dtype | None,
) -> tuple[Tensor, ...]:
    """Returns:

    - the ids as `copy_as`, or nothing. An id that int32 cannot hold becomes -1, so it stays bad;
    - int64 offsets [bags + 1];
    - int64 `faults`. Its word `BAD_IDS` is zero, for later ops to count in. Some word from `MALFORMED` on is
      not zero if the offsets do not rise from 0 to the number of ids, or disagree with the lengths.
    """
    for name, tensor in ("ids", ids), ("lengths", lengths), ("offsets", offsets):
        if tensor is not None:
            check_indices(name, tensor, ids.device)
    if offsets is None and lengths is None:
        raise ValueError("expected lengths, offsets or both")
    if offsets is not None and (
        not len(offsets) or (lengths is not None and len(lengths) + 1 != len(offsets))
    ):
        raise ValueError("expected one more offset than there are bags")
    return implementation(__name__, ids.device).check_batch(ids, lengths, offsets, copy_as)
