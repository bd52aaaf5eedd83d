"""Routes a dynamic table's *raw ids*, which may be any int64, through the input dist. Each is replaced by an
*address*, which encodes its row block and its position in the batch, and can be bucketed like a fixed table's
id. The raw ids are put back just before they are sent.

If ids travel as int32, the raw ids' upper 32 bits follow in an all-to-all of their own.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from distembed.lookup.spec import Spec
from distembed.planning import Placement
from distembed_kernels.buckets import bucket_count, nearest_bucket
from distembed_kernels.id_address import BucketCuts, addresses
from distembed_kernels.memory import upload
from distembed_kernels.segments import Bags, int_array, prefix_sum


class Addresses:
    """Maps dynamic tables' raw ids to addresses, which can be bucketed by owner as fixed ids are."""

    def __init__(self, spec: Spec, placements: Sequence[Placement]) -> None:
        """Records the hash bucket at which each row block of each dynamic table starts."""
        self.dynamic = np.array(spec.dynamic)
        blocks = [len(each.row_edges) - 1 for each in placements]
        buckets = [bucket_count(each.rows) for each in placements] * self.dynamic
        tables = int_array(buckets, prefix_sum(blocks)[:-1], blocks)
        starts = [nearest_bucket(each.rows, row) for each in placements for row in each.row_edges[:-1]]
        self._cuts = BucketCuts(tables, np.array(starts, np.int64))

    def replace_raw_ids(self, bags: Bags, is_gathered: np.ndarray) -> Tensor:
        """Returns the ids of `bags`, with addresses in place of the dynamic tables' raw ids.

        If a dynamic table `is_gathered` `[tables]`, equal raw ids get the same address.
        """
        distinct = bool((is_gathered & self.dynamic).any())
        return addresses(bags, self._cuts, distinct)


def replace_addresses(
    routed: Tensor, sizes: np.ndarray, is_dynamic: np.ndarray, raw_ids: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Puts the batch's `raw_ids` back in place of their addresses in `routed`.

    `routed` holds lists of ids end to end, of `sizes` `[lists]`, and `is_dynamic` `[lists]` marks those of
    addresses. Returns the ids as `dtype`, and the raw ids' upper 32 bits, which are empty for int64.
    """
    where = _index_of_spans(prefix_sum(sizes)[:-1][is_dynamic], sizes[is_dynamic], routed)
    routed, ids = routed.to(dtype), raw_ids[routed[where]].long()
    routed[where] = ids.to(dtype)
    return routed, ids[:0] if dtype == torch.int64 else (ids >> 32).to(dtype)


def join_id_halves(ids: Tensor, spans: np.ndarray, upper: Tensor) -> Tensor:
    """Returns int32 `ids` as int64, with `upper` as the high 32 bits of those in `spans` `[lists, 2]`."""
    where, ids = _index_of_spans(spans[:, 0], spans[:, 1] - spans[:, 0], ids), ids.long()
    ids[where] = (upper.long() << 32) | (ids[where] & 0xFFFFFFFF)
    return ids


def _index_of_spans(starts: np.ndarray, sizes: np.ndarray, within: Tensor) -> Tensor | slice:
    """Returns an index into `within` that selects the spans with these `starts` and `sizes`."""
    edges = prefix_sum(sizes)
    if (total := int(edges[-1])) in (0, len(within)):
        return slice(total)
    shifts, repeats = upload(np.stack([starts - edges[:-1], sizes]), within.device)
    return shifts.repeat_interleave(repeats, output_size=total) + torch.arange(total, device=within.device)
