"""The distinct ids of each table."""

import torch
from torch import Tensor

from distembed_kernels.registry import define, implementation
from distembed_kernels.segments import check, check_bags


def _fake(ids: Tensor, offsets: Tensor, segments: Tensor, rows: list[int]) -> tuple[Tensor, ...]:
    shapes = (torch.library.get_ctx().new_dynamic_size(), ids.shape, len(rows), 1)
    return tuple(ids.new_empty(shape, dtype=torch.int64) for shape in shapes)


@define(
    "unique(Tensor ids, Tensor offsets, Tensor segments, int[] rows) -> (Tensor, Tensor, Tensor, Tensor)",
    _fake,
)
def unique(ids: Tensor, offsets: Tensor, segments: Tensor, rows: list[int]) -> tuple[Tensor, ...]:
    """Returns, all int64:

    - the distinct good ids, ordered by table and then by id;
    - [ids] each id's position among its own table's distinct ids, or -1 if it is bad or in no segment;
    - [tables] the number of distinct ids;
    - [1] the number of bad ids and bad bags.

    `rows` gives each table's row count. Only the first three columns of `segments` matter.
    """
    check_bags(ids, offsets)
    check(segments, [0] * len(rows), len(offsets) - 1, 2**62)
    return implementation(__name__, ids.device).unique(ids, offsets, segments, rows)
