"""Turns a batch's lengths into offsets, checks them, and copies its ids, without waiting for the device.
Errors are therefore not raised, but recorded in `faults`, an int64 vector of counters and flags.
"""

import torch
from torch import Tensor

from distembed_kernels.registry import load
from distembed_kernels.segments import Bags, Segments, check_faults, check_indices
from distembed_kernels.tables import TableShapes


def check_batch(
    ids: Tensor,  # [ids]
    lengths: Tensor | None,  # [bags]
    offsets: Tensor | None,  # [bags + 1]
    copy_as: torch.dtype | None,
    padded: bool,  # whether `ids` may go on past the last bag
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    """Checks a batch's lengths or offsets on its device. It returns three tensors:

    - a copy of the ids as `copy_as`, or else `ids`. An id that int32 cannot hold becomes -1, so it stays bad;
    - int64 offsets `[bags + 1]`;
    - int64 `faults`. The counters before `MALFORMED` are zero, for later ops to add to. One of the flags from
      there on is set if the offsets do not rise from 0 to the number of ids, or disagree with the lengths.
    """
    device = ids.device
    check_indices("ids", ids, device)
    if lengths is not None:
        check_indices("lengths", lengths, device)
    elif offsets is None:
        raise ValueError("expected lengths, offsets or both")
    if offsets is not None:
        check_indices("offsets", offsets, device)
        if not offsets.numel() or (lengths is not None and lengths.numel() + 1 != offsets.numel()):
            raise ValueError("expected one more offset than there are bags")
    return load(__name__, backend).check_batch(ids, lengths, offsets, copy_as, padded)


def count_bad_ids(tables: TableShapes, bags: Bags, faults: Tensor) -> None:
    """Adds the number of out-of-range ids to `faults[BAD_IDS]`, as `lookup` would, but reads no row."""
    bags.check()
    check_faults(faults, bags.ids.device)
    bags.segments.plan(Segments.check_tables, len(tables))
    load(__name__, bags.backend).count_bad_ids(tables, bags, faults)
