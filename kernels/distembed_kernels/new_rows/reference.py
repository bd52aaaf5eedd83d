from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from distembed_kernels.initial.reference import initialise
from distembed_kernels.new_rows import WIDTH
from distembed_kernels.segments import DTYPES, START, STRIDE, TABLE, positions_by_table, walk


def _values(line: list[int], ids: Tensor) -> Tensor:
    key, first_column, width, code, *bits = line
    out = ids.new_empty(len(ids), width, dtype=DTYPES[code])
    initialise(out, key, 0, ids.long(), first_column, *np.array(bits, np.int32).view(np.float32).tolist())
    return out


def pool(
    initials: Tensor,
    ids: Tensor,
    rows: Tensor,
    offsets: Tensor,
    weights: Tensor | None,
    segments: Tensor,
    pooled: Tensor,
    products: Tensor | None,
) -> None:
    # To `walk`, the good ids of tables with one row are then those that have none here.
    for segment, positions, bags, factors, _ in walk(
        (rows >= 0).long(), offsets, segments, [1] * len(initials)
    ):
        line = initials[segment[TABLE]].tolist()
        if not line[WIDTH]:
            continue
        values = _values(line, ids[positions]).float() * factors[:, None]
        places = (
            segment[START] + bags[:, None] * segment[STRIDE] + torch.arange(line[WIDTH], device=ids.device)
        )
        if products is not None:
            products[positions] = (values * pooled[places]).sum(1).float()
        else:
            values = values if weights is None else values * weights[positions, None]
            pooled.index_put_((places,), values.float(), accumulate=True)


def reset_rows(
    tables: Sequence[Tensor],
    firsts: Sequence[Tensor],
    seconds: Sequence[Tensor],
    initials: Tensor,
    ids: Tensor,
    rows: Tensor,
    fresh: Tensor,
    offsets: Tensor,
    segments: Tensor,
) -> None:
    for table, positions in positions_by_table(ids, offsets, segments).items():
        if initials[table, WIDTH]:
            named = rows[positions]
            positions = positions[(fresh[positions] != 0) & (named >= 0) & (named < len(tables[table]))]
            tables[table][rows[positions]] = _values(initials[table].tolist(), ids[positions])
            for states in filter(None, (firsts, seconds)):
                states[table][rows[positions]] = 0
