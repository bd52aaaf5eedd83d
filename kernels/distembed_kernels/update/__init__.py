"""The fused optimizer update: sorts the ids, sums each row's gradients, and updates that row once. A *rule*
is the code of an optimizer, such as `rules.SGD`.
"""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from distembed_kernels.memory import Constants
from distembed_kernels.registry import load
from distembed_kernels.segments import TABLE, Bags, Segments, check_floats
from distembed_kernels.tables import HAS_FIRST, HAS_ROW_SECOND, HAS_SECOND, Formats, Tables, TableShapes
from distembed_kernels.update.rules import ACCUMULATE, NEEDS, Hyper

if TYPE_CHECKING:
    from distembed_kernels.gpu.runs import Runs


class StepState:
    """An optimizer's settings and step counts for some tables, on their device.

    Kernels count the steps and compute `hyper` from them, so the host writes only what a scheduler has
    changed. `settings` has a `Hyper` for each parameter group. `counts` and `hyper` have a row for each
    table.
    """

    def __init__(self, groups: int, tables: int, device: torch.device) -> None:
        """Allocates zeroed settings per parameter group, and step counts and hyper-parameters per table."""
        with torch.inference_mode(False):  # they are written to in later training
            self.settings = torch.zeros(groups, len(Hyper._fields), dtype=torch.float64, device=device)
            self.counts = torch.zeros(tables, 3, dtype=torch.int64, device=device)  # see `rules.GROUP`
            self.hyper = torch.zeros(tables, len(Hyper._fields), dtype=torch.float32, device=device)
        self.tables, self.device = tables, device
        if device.type == "cpu":
            self.arrays = self.settings.numpy(), self.counts.numpy(), self.hyper.numpy()


class NewStep(NamedTuple):
    """Tells an op that a new optimizer step begins, so it advances the `StepState`'s counts and `hyper`.

    With `t` the table's step count, `lr` is divided by `1 + (t - 1) * lr_decay`, the rules in `CORRECT_BIAS`
    get bias corrections of `1 / (1 - beta**t)`, and momentum starts undamped.
    """

    idle: Constants  # [tables] 1 for a table that has no gradient in this step
    faults: Tensor | None = None  # int64; if any item is not zero, the step is counted but changes no row


class RowSums(NamedTuple):
    """Sums of squares over whole rows, which the shards of a column-wise sharded table add up between passes.

    The `i`th lowest row that table `t` updates has row `first_rows[t] + i` of `values`. A table whose entry
    is -1 has whole rows, and computes its own sums.
    """

    values: Tensor  # [rows, 3] float32
    first_rows: Constants  # [tables]


def update(
    tables: Tables,
    bags: Bags,
    grad: Tensor,  # laid out as the lookup's output
    rule: int,
    state: StepState | None = None,  # every rule but `ACCUMULATE` needs it
    new_step: NewStep | None = None,
    runs: "Runs | None" = None,  # from `sort_runs`
    sums: RowSums | None = None,
    measure: int = 0,
) -> None:
    """Applies the fused optimizer `rule` to every row that a valid id refers to, even with a zero gradient,
    and to no other.

    The order in which a row's gradients are added depends only on the order of the bags and the segments: not
    on the row's number, on other rows or on the thread count. Half-precision tables are rounded
    stochastically, with noise keyed on the step and on the row's number in the whole table.

    `measure` selects a pass, for rules that need whole-row norms of a table sharded by columns. Pass 1 writes
    this shard's `GRAD_SUM` and `WEIGHT_SUM` to `sums`, as far as the rule uses them. Pass 2 reads their
    totals and writes its `STEP_SUM`. Neither changes a row. With 0 the op reads the totals and updates.
    """
    bags.check(grad)
    if tables.device != grad.device:
        raise ValueError(f"the ids are on {grad.device}, but the tables are on {tables.device}")
    if rule != ACCUMULATE and (
        state is None or state.tables != tables.count or state.device != tables.device
    ):
        raise ValueError(f"rule {rule} needs a StepState for {len(tables)} tables on {tables.device}")
    if sums is not None:
        check_floats("sums", sums.values, tables.device)
    if (measure or sums is not None) and (sums is None or sums.values.shape[1:] != (3,)):
        raise ValueError(f"`sums.values` must be [rows, 3], got {sums and list(sums.values.shape)}")
    load(__name__, bags.backend).update(tables, bags, grad, rule, state, new_step, runs, sums, measure)


def count_step(state: StepState, rule: int, new_step: NewStep, backend: str) -> None:
    """Advances the tables' step counts and recomputes their hyper-parameters, without updating any row."""
    load(__name__, backend).count_step(state, rule, new_step)


def sort_runs(bags: Bags, tables: TableShapes, distinct: bool = False) -> "Runs | None":
    """Sorts the bags' ids by row on a GPU, for `update` and `gradient_norm` to share.

    The result also serves any subset of the segments. On other backends it is None: those ops sort each table
    themselves, while its keys are in cache. `distinct` promises that the ids are distinct and sorted already;
    see `gpu.runs.runs_of_distinct_ids`.
    """
    if bags.backend != "triton":
        return None
    bags.check()
    return load(__name__, "triton").sort_runs(bags, tables, distinct)


def check_state(segments: Segments, formats: Formats, rule: int) -> bool:
    """Raises `ValueError` unless the segments' tables have exactly the optimizer state that `rule` needs.

    Returns whether that includes a row-wise second moment.
    """
    segments.check(formats.width)
    needs, found = NEEDS[rule], set(np.unique(formats.state[segments.array[:, TABLE]]).tolist())
    wanted = HAS_FIRST * needs.first | HAS_SECOND * needs.second | HAS_ROW_SECOND * needs.row_second
    if rule == ACCUMULATE and found <= {0}:
        return False
    if found - {wanted}:
        raise ValueError(f"the tables' optimizer state is not what update rule {rule} keeps: {needs}")
    return needs.row_second
