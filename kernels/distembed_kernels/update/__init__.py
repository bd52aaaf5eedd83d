"""The fused update: sort ids, sum each row's gradients, and step that row once."""

from collections.abc import Sequence
from operator import attrgetter

import torch
from torch import Tensor

from distembed_kernels.registry import backend, define, implementation
from distembed_kernels.segments import check_bags, check_floats
from distembed_kernels.update.rules import NEEDS, Hyper

_HYPER_COLUMNS = len(Hyper._fields)
_form = attrgetter("dtype", "device")


@define(
    "update(Tensor(a!)[] tables, Tensor(b!)[] firsts, Tensor(c!)[] seconds, Tensor ids, Tensor offsets,"
    " Tensor? weights, Tensor segments, Tensor grad, int rule, Tensor hyper, Tensor places,"
    " Tensor[] row_ids, Tensor(d!)? sums, int measure, Tensor[] runs, Tensor(e!)[]? marks=None) -> ()",
    lambda *arguments: None,
)
def update(
    tables: Sequence[Tensor],
    firsts: Sequence[Tensor],  # float32 per table, or no tensors where the rule keeps none (rules.NEEDS)
    seconds: Sequence[Tensor],
    ids: Tensor,
    offsets: Tensor,
    weights: Tensor | None,
    segments: Tensor,
    grad: Tensor,  # laid out as the lookup's output
    rule: int,
    hyper: Tensor,  # [tables, len(Hyper)] float32, on the CPU
    places: Tensor,  # [tables, 5] int64, on the CPU
    row_ids: Sequence[Tensor],
    sums: Tensor | None,  # [lines, 3] float32
    measure: int,
    runs: Sequence[Tensor],  # from `sort_runs`, or none
    marks: Sequence[Tensor] | None = None,
) -> None:
    """Updates every row that a good id names, even by a zero gradient, and no other.

    The order in which a row's gradients are added depends only on their order in `segments` and `ids`: not on
    the row's number, on other rows or on the thread count. Half-precision tables are rounded stochastically,
    with noise keyed on the row's number in the whole table: `FIRST_ROW + r`, or `FIRST_ROW + row_ids[t][r]`
    for a cache. `row_ids` is no tensors, or one int64 vector per table, empty where the table is no cache.

    `marks` is an int32 vector per table, which may be empty. Bit `r % 32` of its item `r // 32` is set for
    each row `r` that is named.

    A row cut by columns needs sums over columns held elsewhere. The `i`th lowest row that a table's ids name
    has line `FIRST_SUM + i` of `sums`; a table whose `FIRST_SUM` is -1 is whole, and takes its own sums.
    With `measure` 1 the op changes no row and writes this shard's part of `GRAD_SUM` and `WEIGHT_SUM`, as far
    as the rule uses them; with 2 it reads those and writes its part of `STEP_SUM`; with 0 it reads them and
    updates.
    """
    check_bags(ids, offsets, weights)
    check_floats("grad", grad, ids.device)
    needs = NEEDS[rule]
    count, keeps_second = len(tables), needs.second or needs.row_second
    if len(firsts) != count * needs.first or len(seconds) != count * keeps_second:
        raise ValueError("the optimizer state does not suit the rule")
    if firsts:
        _check_state(firsts, tables, ids.device, by_row=False)
    if seconds:
        _check_state(seconds, tables, ids.device, by_row=needs.row_second)
    if hyper.shape != (count, _HYPER_COLUMNS) or places.shape != (count, 5):
        raise ValueError("hyper and places must have one line per table")
    for table, rows in zip(tables, row_ids, strict=True) if row_ids else ():
        if rows.dtype != torch.int64 or rows.numel() not in (0, len(table)):
            raise ValueError("row_ids must be empty or hold one int64 per row")
    if marks:
        _check_marks(marks, tables, ids.device)
    if sums is not None:
        check_floats("sums", sums, ids.device)
    if (measure or sums is not None) and (sums is None or sums.shape[1:] != (3,)):
        raise ValueError("sums must have three columns")
    implementation(__name__, ids.device).update(
        tables,
        firsts,
        seconds,
        ids,
        offsets,
        weights,
        segments,
        grad,
        rule,
        hyper,
        places,
        row_ids,
        sums,
        measure,
        runs,
        marks or (),
    )


def sort_runs(
    ids: Tensor,
    offsets: Tensor,
    weights: Tensor | None,
    segments: Tensor,
    rows: Sequence[int],  # of each table
    most_ids: int,  # in the segments' bags
    distinct: bool = False,
) -> list[Tensor]:
    """A GPU's sort of these bags by row, for `update` and `gradient_norm` to share. A CPU sorts each table
    inside those ops, while its keys are in cache, and returns nothing.

    `distinct` promises that there is nothing to sort: bag `b` is id `b` alone, with no weight, segment `t`
    is table `t`'s, and its good ids ascend.
    """
    if backend(ids.device) != "triton":
        return []
    from distembed_kernels.gpu import runs as gpu_runs  # loads Triton

    check_bags(ids, offsets, weights)
    if distinct:
        return gpu_runs.of_distinct_rows(ids, segments, rows).to_list()
    return gpu_runs.sort(ids, offsets, weights, segments, rows, most_ids).to_list()


def _check_marks(marks: Sequence[Tensor], tables: Sequence[Tensor], device: torch.device) -> None:
    for words, table in zip(map(Tensor.numel, marks), tables, strict=True):
        if words and 32 * words < table.shape[0]:
            raise ValueError("marks must be empty or hold a bit per row")
    if set(map(_form, marks)) - {(torch.int32, device)} or not all(map(Tensor.is_contiguous, marks)):
        raise ValueError(f"marks must be contiguous int32 on {device}")


def _check_state(
    states: Sequence[Tensor], tables: Sequence[Tensor], device: torch.device, by_row: bool
) -> None:
    for state, table in zip(states, tables, strict=True):
        shape = table.shape
        if state.shape != ((shape[0],) if by_row else shape):
            raise ValueError(f"optimizer state of shape {tuple(state.shape)} for a table of {tuple(shape)}")
    if set(map(_form, states)) - {(torch.float32, device)} or not all(map(Tensor.is_contiguous, states)):
        raise ValueError(f"optimizer state must be contiguous float32 on {device}")
