"""The ops of `remap` in plain torch. A *fault* is an out-of-range id or offset."""

import torch
from torch import Tensor

from distembed_kernels.remap.hashing import find


def remap(ids: Tensor, offsets: Tensor, maps: Tensor, runs: Tensor) -> tuple[Tensor, Tensor]:
    """Implements `remap_array` and `remap_hash` in torch: returns each id's row and a fault count."""
    out = torch.full_like(ids, -1)
    faults = 0
    for first, count, start, size, limit in runs.tolist():
        low, high = int(offsets[first]), int(offsets[first + count])
        if not 0 <= low <= high <= len(ids):
            faults += 1
            continue
        picked_ids, entries = ids[low:high].long(), maps[start : start + size]
        good = (
            (picked_ids >= 0) & (picked_ids < limit)
            if limit
            else torch.ones_like(picked_ids, dtype=torch.bool)
        )
        faults += int((~good).sum())
        rows = picked_ids[good]
        if size and maps.dim() == 1:
            rows = entries[rows]
        elif size:
            slot = find(entries, rows)
            rows = torch.where(slot >= 0, entries[slot, 1], -1)
        out[low:high][good] = rows.to(out.dtype)
    return out, torch.tensor([faults], device=ids.device)
