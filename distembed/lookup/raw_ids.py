"""How a dynamic table's raw ids take part in the input dist.

They are routed by their addresses (see `distembed_kernels.id_address`), and put in their place just before
they are sent. Where the other ids travel as int32, their upper halves follow in a message of their own.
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
        """Notes where each dynamic table's hash buckets are cut into row shards, for routing raw ids."""
        self.dynamic = np.array(spec.dynamic)
        blocks = [len(each.row_edges) - 1 for each in placements]
        buckets = [bucket_count(each.rows) for each in placements] * self.dynamic
        tables = int_array(buckets, prefix_sum(blocks)[:-1], blocks)
        starts = [nearest_bucket(each.rows, row) for each in placements for row in each.row_edges[:-1]]
        self._cuts = BucketCuts(tables, np.array(starts, np.int64))

    def of(self, bags: Bags, gathered: np.ndarray) -> Tensor:
        """Returns the ids of `bags`, with addresses in place of raw ids. See `InputLayout` for `gathered`."""
        distinct = bool((gathered & self.dynamic).any())
        return addresses(bags, self._cuts, distinct)


def with_raw_ids(
    routed: Tensor, sizes: np.ndarray, dynamic: np.ndarray, raw: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Puts raw ids back in place of their addresses. Returns the ids as `dtype`, and the raw ids' upper
    halves if `dtype` cannot hold them.

    `routed` holds lists of ids, of `sizes` `[lists]`. `dynamic` `[lists]` is true for a list of addresses.
    """
    where = _positions(prefix_sum(sizes)[:-1][dynamic], sizes[dynamic], routed)
    routed, ids = routed.to(dtype), raw[routed[where]].long()
    routed[where] = ids.to(dtype)
    return routed, ids[:0] if dtype == torch.int64 else (ids >> 32).to(dtype)


def with_upper_halves(ids: Tensor, spans: np.ndarray, upper: Tensor) -> Tensor:
    """Rebuilds int64 raw ids from their halves. `spans` `[lists, 2]` has where the raw ids lie in `ids`."""
    where, ids = _positions(spans[:, 0], spans[:, 1] - spans[:, 0], ids), ids.long()
    ids[where] = (upper.long() << 32) | (ids[where] & 0xFFFFFFFF)
    return ids


def _positions(starts: np.ndarray, sizes: np.ndarray, within: Tensor) -> Tensor | slice:
    """Returns an index into `within` that selects the spans with these `starts` and `sizes`."""
    edges = prefix_sum(sizes)
    if (total := int(edges[-1])) in (0, len(within)):
        return slice(total)
    shifts, repeats = upload(np.stack([starts - edges[:-1], sizes]), within.device)
    return shifts.repeat_interleave(repeats, output_size=total) + torch.arange(total, device=within.device)
