"""A language model's input embedding: reads rows of the quantised matrix that `panels` describes."""

from typing import Any

import torch
from torch import Tensor

from distembed_kernels.panels import Layout
from distembed_kernels.registry import define, implementation

_FEW = 64  # ids that Python checks sooner than torch would


def _empty_rows(packed: Tensor, ids: Tensor, layout: Layout) -> Tensor:
    """Checks the arguments of `shared_lookup`, and returns its empty output, float32 [ids, width]."""
    layout.check(packed, ids)
    if ids.ndim != 1 or ids.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"ids must be 1-D int32 or int64, found {ids.dtype} {list(ids.shape)}")
    return packed.new_empty((ids.shape[0], layout.width), dtype=torch.float32)


def _fake(packed: Tensor, ids: Tensor, *layout: Any) -> Tensor:
    """Returns an empty output with the shape and dtype of `shared_lookup`'s, for tracing."""
    return _empty_rows(packed, ids, Layout(*layout))


@define(
    "shared_lookup(Tensor packed, Tensor ids, int rows, int width, int bits, int group_size, bool symmetric)"
    " -> Tensor",
    _fake,
)
def shared_lookup(
    packed: Tensor, ids: Tensor, rows: int, width: int, bits: int, group_size: int, symmetric: bool
) -> Tensor:
    """Dequantises the rows `ids` of the packed matrix, and returns float32 [ids, width].

    Raises `IndexError` for an id outside `[0, rows)`, before anything is read.
    """
    layout = Layout(rows, width, bits, group_size, symmetric)
    out, count = _empty_rows(packed, ids, layout), ids.numel()
    if count:
        found = (ids if count <= _FEW else torch.stack(ids.aminmax())).tolist()
        for extreme in min(found), max(found):
            if not 0 <= extreme < rows:
                raise IndexError(f"found id {extreme}, expected 0 to {rows - 1}")
        implementation(__name__, ids.device).lookup(packed, ids.long().contiguous(), layout, out)
    return out
