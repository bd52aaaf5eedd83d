"""Each program writes a word of `faults` of its own, so no launch is spent on zeroing them."""

import torch
import triton.language as tl
from torch import Tensor

from distembed_kernels.gpu.launch import cdiv, kernel, launch

_BLOCK = tl.constexpr(1024)
_MOST_PROGRAMS = 511


def check_batch(
    ids: Tensor, lengths: Tensor | None, offsets: Tensor | None, copy_as: torch.dtype | None
) -> tuple[Tensor, ...]:
    if offsets is None:
        assert lengths is not None
        out = ids.new_empty(len(lengths) + 1, dtype=torch.int64)
        torch.cumsum(lengths, 0, dtype=torch.int64, out=out[1:])
    else:
        out = torch.empty_like(offsets, dtype=torch.int64)
    copy = ids.new_empty(0 if copy_as is None else len(ids), dtype=copy_as)
    programs = min(cdiv(max(len(out), len(copy)), _BLOCK.value), _MOST_PROGRAMS)
    faults = out.new_empty(1 + programs)
    copied = None if copy_as is None else copy
    launch(
        _check, (programs,), ids.device, ids, len(ids), lengths, offsets, len(out) - 1, copied, out, faults
    )
    return copy, out, faults


@kernel
def _check(
    ids: tl.tensor,
    id_count: tl.int64,
    lengths: tl.tensor | None,
    offsets: tl.tensor | None,  # without them, `out` holds the lengths' sums from its second item on
    bags: tl.int64,
    copy: tl.tensor | None,
    out: tl.tensor,
    faults: tl.tensor,
) -> None:
    first, lap = tl.program_id(0).to(tl.int64) * _BLOCK, tl.num_programs(0) * _BLOCK
    malformed = tl.full((_BLOCK,), 0, tl.int32)
    for start in range(first, bags + 1, lap):
        edge = start + tl.arange(0, _BLOCK)
        live = edge <= bags
        if offsets is None:
            here = tl.load(out + edge, live & (edge > 0), 0)
            before = tl.load(out + edge - 1, live & (edge > 1), 0)
            tl.store(out + edge, here, edge == 0)
            bad = here < before
        else:
            here = tl.load(offsets + edge, live, 0).to(tl.int64)
            before = tl.load(offsets + edge - 1, live & (edge > 0), 0).to(tl.int64)
            tl.store(out + edge, here, live)
            bad = (here < before) | ((edge == 0) & (here != 0))
            if lengths is not None:
                bad |= here - before != tl.load(lengths + edge - 1, live & (edge > 0), 0)
        malformed |= (bad | ((edge == bags) & (here != id_count))).to(tl.int32)
    tl.store(faults + 1 + tl.program_id(0), tl.max(malformed))
    tl.store(faults, 0, tl.program_id(0) == 0)

    if copy is not None:
        for start in range(first, id_count, lap):
            position = start + tl.arange(0, _BLOCK)
            value = tl.load(ids + position, position < id_count, 0)
            kept = value.to(copy.dtype.element_ty)
            tl.store(copy + position, tl.where(kept == value, kept, -1), position < id_count)
