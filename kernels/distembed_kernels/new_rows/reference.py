"""The ops of `new_rows` in plain torch."""

import numpy as np
import torch
from torch import Tensor

from distembed_kernels.initial.reference import initialise
from distembed_kernels.new_rows import WIDTH, InitialValues
from distembed_kernels.segments import DTYPES, START, STRIDE, TABLE, Bags, positions_by_table, walk_segments
from distembed_kernels.tables import Tables


def _initial_vectors(initial: list[int], ids: Tensor) -> Tensor:
    """Returns the ids' initial vectors [ids, width], given one table's result of `describe_initial`."""
    key, first_column, width, dtype_code, *bits, tail = initial
    out = ids.new_empty(len(ids), width, dtype=DTYPES[dtype_code])
    base, scale = np.array(bits, np.int32).view(np.float32).tolist()
    initialise(out, key, 0, ids.long(), first_column, (base, scale, tail))
    return out


def add_or_dot(
    initials: InitialValues, batch: Bags, rows: Tensor, pooled: Tensor, products: Tensor | None
) -> None:
    """Implements `add_initial` and `dot_initial`, for the ids whose entry in `rows` is -1.

    Without `products`, it pools their initial vectors into the output `pooled`. With it, `pooled` is the
    output's gradient, and it writes there each vector's dot product with its bag's gradient.
    """
    (ids, offsets, weights, segments, _), sizes = batch, [1] * len(initials.descriptors)
    # To `walk_segments`, the good ids of tables with one row are then those that have none here.
    for segment, positions, bags, factors, _ in walk_segments(
        (rows >= 0).long(), offsets, segments.array, sizes
    ):
        initial = initials.descriptors[segment[TABLE]].tolist()
        if not initial[WIDTH]:
            continue
        values = _initial_vectors(initial, ids[positions]).float() * factors[:, None]
        places = (
            segment[START] + bags[:, None] * segment[STRIDE] + torch.arange(initial[WIDTH], device=ids.device)
        )
        if products is not None:
            products[positions] = (values * pooled.view(-1)[places]).sum(1).float()
        else:
            values = values if weights is None else values * weights[positions, None]
            pooled.view(-1).index_put_((places,), values.float(), accumulate=True)


def reset_rows(tables: Tables, initials: InitialValues, bags: Bags, rows: Tensor, is_new: Tensor) -> None:
    """Implements `reset_rows` in torch: initialises the weights and state of newly admitted ids."""
    for number, positions in positions_by_table(bags).items():
        table, initial = tables[number], initials.descriptors[number].tolist()
        if initial[WIDTH]:
            picked_ids = rows[positions]
            positions = positions[
                (is_new[positions] != 0) & (picked_ids >= 0) & (picked_ids < len(table.weight))
            ]
            table.weight[rows[positions]] = _initial_vectors(initial, bags.ids[positions])
            for moment in table.first_moment, table.second_moment:
                if moment is not None:
                    moment[rows[positions]] = 0
