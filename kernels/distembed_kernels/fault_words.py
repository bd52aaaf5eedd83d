"""A batch's `faults`: int64 words on the device, in which the ops note what is wrong with it."""

import torch
from torch import Tensor

# `LONG_BAGS` is a counter for one `lookup` on a GPU, which then needs no launch to zero its own. `MALFORMED`
# is the first of one or more words.
LONG_BAGS, BAD_IDS, MALFORMED = range(3)


def check_faults(faults: Tensor, device: torch.device) -> None:
    if faults.dtype != torch.int64 or faults.device != device or faults.numel() < MALFORMED:
        raise ValueError(f"faults must be the int64 words that check_batch returns, on {device}")
