import torch
from torch import Tensor


def check_batch(
    ids: Tensor, lengths: Tensor | None, offsets: Tensor | None, copy_as: torch.dtype | None
) -> tuple[Tensor, ...]:
    if offsets is None:
        assert lengths is not None
        offsets = torch.cat([lengths.new_zeros(1), lengths]).cumsum(0)
    offsets = offsets.to(torch.int64, copy=True)
    malformed = (offsets[0] != 0) | (offsets[-1] != len(ids)) | (offsets[1:] < offsets[:-1]).any()
    if lengths is not None:
        malformed |= (offsets.diff() != lengths).any()
    copy = ids.new_empty(0)
    if copy_as is not None:
        copy = ids.to(copy_as).where(ids.to(copy_as) == ids, -1)
    return copy, offsets, torch.stack([torch.zeros_like(malformed), malformed]).long()
