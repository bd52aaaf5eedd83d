"""The initial values of a dynamic table's ids: for those that have no row yet, and for those just admitted.

They are what `initialise` gives with the id as the row's number. `initials` [tables, 6] is int64 and on the
CPU, with a line from `initial_line` for each table; a line of zeros leaves its table out.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from distembed_kernels.registry import define, implementation
from distembed_kernels.segments import DTYPES, check, check_bags, check_floats, describe

KEY, FIRST_COLUMN, WIDTH, CODE, LOW, SPAN = range(6)  # the last two are the bits of float32 numbers
NO_INITIAL = (0,) * 6


def initial_line(key: int, columns: range, dtype: torch.dtype, low: float, high: float) -> tuple[int, ...]:
    bits = np.array([low, high - low], np.float32).view(np.int32).tolist()
    return key, columns.start, len(columns), DTYPES.index(dtype), *bits


@define(
    "add_initial(Tensor initials, Tensor ids, Tensor rows, Tensor offsets, Tensor? weights, Tensor segments,"
    " Tensor(a!) out) -> ()",
    lambda *arguments: None,
)
def add_initial(
    initials: Tensor,
    ids: Tensor,
    rows: Tensor,
    offsets: Tensor,
    weights: Tensor | None,
    segments: Tensor,
    out: Tensor,
) -> None:
    """Completes the output of `lookup` on `rows`, with the initial values of the ids whose row is -1."""
    _check(initials, ids, rows, offsets, weights, segments, out)
    implementation(__name__, ids.device).pool(initials, ids, rows, offsets, weights, segments, out, None)


@define(
    "dot_initial(Tensor initials, Tensor ids, Tensor rows, Tensor offsets, Tensor segments, Tensor grad,"
    " Tensor(a!) products) -> ()",
    lambda *arguments: None,
)
def dot_initial(
    initials: Tensor,
    ids: Tensor,
    rows: Tensor,
    offsets: Tensor,
    segments: Tensor,
    grad: Tensor,
    products: Tensor,
) -> None:
    """Completes the `products` of `weight_grad` in the same way."""
    _check(initials, ids, rows, offsets, products, segments, grad)
    implementation(__name__, ids.device).pool(initials, ids, rows, offsets, None, segments, grad, products)


@define(
    "reset_rows(Tensor(a!)[] tables, Tensor(b!)[] firsts, Tensor(c!)[] seconds, Tensor initials, Tensor ids,"
    " Tensor rows, Tensor fresh, Tensor offsets, Tensor segments) -> ()",
    lambda *arguments: None,
)
def reset_rows(
    tables: Sequence[Tensor],
    firsts: Sequence[Tensor],  # as `update` takes them
    seconds: Sequence[Tensor],
    initials: Tensor,
    ids: Tensor,
    rows: Tensor,
    fresh: Tensor,  # [ids] int8; no row is named twice where it is set
    offsets: Tensor,
    segments: Tensor,
) -> None:
    """Gives the row of each `fresh` id that id's initial value, and zero optimizer state."""
    _check(initials, ids, rows, offsets, None, segments, None)
    if (fresh.shape, fresh.dtype, fresh.device) != (ids.shape, torch.int8, ids.device):
        raise ValueError("fresh must hold one int8 per id")
    for (_, _, *form), line in zip(describe(tables, ids.device), initials.tolist(), strict=True):
        if line[WIDTH] and form != [line[WIDTH], line[CODE]]:
            raise ValueError("the initial values do not suit their table")
    for states in filter(None, (firsts, seconds)):
        for state, table in zip(states, tables, strict=True):
            check_floats("optimizer state", state, ids.device)
            if state.shape != table.shape[: max(state.dim(), 1)]:
                raise ValueError("the optimizer state does not suit its table")
    arguments = tables, firsts, seconds, initials, ids, rows, fresh.contiguous(), offsets, segments
    implementation(__name__, ids.device).reset_rows(*arguments)


def describe_targets(
    tables: Sequence[Tensor], firsts: Sequence[Tensor], seconds: Sequence[Tensor]
) -> np.ndarray:
    """Per table: its address and rows, then each state's address and floats per row."""
    lines = np.zeros((len(tables), 6), np.int64)
    lines[:, 0], lines[:, 1] = list(map(Tensor.data_ptr, tables)), [table.shape[0] for table in tables]
    for column, states in (2, firsts), (4, seconds):
        if states:
            lines[:, column] = list(map(Tensor.data_ptr, states))
            lines[:, column + 1] = [state.shape[1] if state.ndim > 1 else 1 for state in states]
    return lines


def _check(
    initials: Tensor,
    ids: Tensor,
    rows: Tensor,
    offsets: Tensor,
    per_id: Tensor | None,
    segments: Tensor,
    pooled: Tensor | None,
) -> None:
    check_bags(ids, offsets, per_id)
    if (rows.shape, rows.dtype, rows.device) != (
        ids.shape,
        torch.int64,
        ids.device,
    ) or not rows.is_contiguous():
        raise ValueError("rows must hold one int64 per id")
    if pooled is not None:
        check_floats("the pooled rows", pooled, ids.device)
    widths = initials.numpy()[:, WIDTH].tolist()
    check(segments.numpy(), widths, len(offsets) - 1, 2**62 if pooled is None else len(pooled))
