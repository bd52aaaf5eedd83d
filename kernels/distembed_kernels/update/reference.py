"""`update` in plain torch. It is the plainest statement of each rule's arithmetic."""

from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from distembed_kernels import noise
from distembed_kernels.segments import TABLE, Bags, block, walk_segments
from distembed_kernels.tables import Formats, Table, Tables, TableShapes
from distembed_kernels.update import NewStep, RowSums, StepState, check_state, rules
from distembed_kernels.update.rules import GRAD_SUM, NEEDS, STEP_SUM, WEIGHT_SUM, Hyper

if TYPE_CHECKING:
    from distembed_kernels.gpu.runs import Runs


def count_step(state: StepState, rule: int, new_step: NewStep) -> None:
    """Implements `count_step` in torch: advances the step counts and recomputes `state.hyper`."""
    skip = new_step.faults is not None and bool(new_step.faults.any())
    settings, counts, hyper = state.settings.tolist(), state.counts.tolist(), state.hyper.tolist()
    for t, is_idle in enumerate(new_step.idle.arrays[0].tolist()):
        group, steps, idle = counts[t]
        if group < 0:
            continue
        counts[t] = _, steps, idle = group, steps + 1, idle + is_idle
        h, step = Hyper(*settings[group]), max(steps - idle * (rule in rules.SKIP_IDLE_STEPS), 1)
        h = h._replace(lr=h.lr / (1 + (step - 1) * h.lr_decay), skip=float(skip))
        if rule in rules.CORRECT_BIAS:
            h = h._replace(bias_correction1=1 / (1 - h.beta1**step), bias_correction2=1 / (1 - h.beta2**step))
        hyper[t] = h._replace(grad_weight1=1.0) if rule == rules.MOMENTUM and step == 1 else h
    state.counts.copy_(torch.tensor(counts, device="cpu").view_as(state.counts))
    state.hyper.copy_(torch.tensor(hyper, dtype=torch.float32, device="cpu").view_as(state.hyper))


def update(
    tables: Tables,
    bags: Bags,
    grad: Tensor,
    rule: int,
    state: StepState | None,
    new_step: NewStep | None,
    runs: "Runs | None",
    sums: RowSums | None,
    measure: int,
) -> None:
    """Implements `update` in torch: sums each row's gradients and applies the optimizer `rule`."""
    check_state(bags.segments, Formats.from_bytes(tables.formats), rule)
    if state is not None and new_step is not None:
        count_step(state, rule, new_step)
    for t in np.unique(bags.segments.array[:, TABLE]).tolist():
        table, (rows, g) = tables[t], sum_by_row(t, tables, bags, grad)
        first_moments, second_moments = table.first_moment, table.second_moment
        if state is None:
            table.weight[rows] += g
            if second_moments is not None:
                second_moments[rows] = 1
            continue
        h = Hyper(*state.hyper[t].tolist())
        if h.skip:
            continue
        g, full_width = g * h.grad_scale, table.full_width or g.shape[1]
        first_sum = -1 if sums is None else int(sums.first_rows.arrays[0][t])
        given_sums = None if sums is None or first_sum < 0 else sums.values[first_sum : first_sum + len(rows)]
        w = table.weight[rows].float()
        m = w.new_zeros(()) if first_moments is None else first_moments[rows]
        v = w.new_zeros(()) if second_moments is None else second_moments[rows]
        if h.weight_decay:
            g = g + h.weight_decay * w

        def whole_row_sum(
            column: int, values: Tensor, measured_in: int, given_sums: Tensor | None = given_sums
        ) -> Tensor:
            """Returns each row's sum of squares of `values`, or for a column shard the whole row's, from
            `given_sums[:, column]`. If `measure == measured_in`, it first writes this shard's sum there.
            """
            part = values.square().sum(1)
            if given_sums is not None and measure == measured_in:
                given_sums[:, column] = part
            return part if given_sums is None else given_sums[:, column]

        grad_sq, weight_sq = whole_row_sum(GRAD_SUM, g, 1), whole_row_sum(WEIGHT_SUM, w, 1)
        old_v = v
        if NEEDS[rule].row_second:
            v = h.beta2 * v + h.grad_weight2 * grad_sq / full_width
        elif second_moments is not None:
            v = h.beta2 * v + h.grad_weight2 * g * g
        if rule == rules.LARS:
            rate = h.lr * _trust_ratio(h.eta, weight_sq.sqrt(), grad_sq.sqrt(), h.decoupled_decay)
            m = h.beta1 * m + rate[:, None] * (g + h.decoupled_decay * w)
            w = w - m
        elif rule == rules.FTRL:  # `m` is the paper's z times `lr`, so that `lr` may change, or be zero
            m = m + h.lr * g - (v.sqrt() - old_v.sqrt()) * w
            w = (m.clamp(-h.lr * h.l1, h.lr * h.l1) - m) / (v.sqrt() + h.eps + h.lr * h.l2)
        elif rule == rules.RMSPROP_MOMENTUM:
            m = h.beta1 * m + g / (v.sqrt() + h.eps)
            w = w - h.lr * m
        else:
            direction = g
            if first_moments is not None:
                m = h.beta1 * m + h.grad_weight1 * g
                direction = g + h.beta1 * m if h.nesterov else m * h.bias_correction1
            if second_moments is not None:
                root = (v * h.bias_correction2 + h.initial_accumulator_value).sqrt() + h.eps
                direction = direction / (root[:, None] if NEEDS[rule].row_second else root)
            if h.decoupled_decay:
                direction = direction + h.decoupled_decay * w
            if rule in (rules.LAMB, rules.ROWWISE_LAMB):
                direction = (
                    direction
                    * _trust_ratio(1, weight_sq.sqrt(), whole_row_sum(STEP_SUM, direction, 2).sqrt(), 0)[
                        :, None
                    ]
                )
            w = w - h.lr * direction
        if not measure:
            store_rows(table, rows, int(state.counts[t, rules.STEPS]), w, m, v)


def store_rows(
    table: Table,
    rows: Tensor,  # [rows] distinct int64 row numbers
    step: int,  # the table's step count, which seeds the rounding
    weight: Tensor,  # [rows, width] float32
    first_moment: Tensor | None,  # a moment that the table does not keep is ignored
    second_moment: Tensor | None,
) -> None:
    """Writes updated weights and moments to a table's `rows`, and sets their bits in `table.changed`.

    Half-precision weights are rounded stochastically, as the kernels round them.
    """
    if table.weight.dtype != torch.float32:
        numbers = table.first_row + (rows if table.row_ids is None else table.row_ids[rows])
        key = noise.signed(table.noise_key + step * rules.STEP_KEY)
        bits = noise.bits(key, numbers, table.first_column, weight.shape[1])
        weight = noise.round_stochastically(weight, bits, table.weight.dtype)
    parts = table.weight, table.first_moment, table.second_moment
    for part, values in zip(parts, (weight, first_moment, second_moment), strict=True):
        if part is not None and values is not None:
            part.index_copy_(0, rows, values)
    if table.changed is not None:
        words, inverse = (rows // 32).unique(return_inverse=True)
        table.changed[words] |= torch.zeros_like(words).index_add_(0, inverse, 1 << rows % 32).int()


def _trust_ratio(eta: float, weight_norm: Tensor, step_norm: Tensor, decay: float) -> Tensor:
    """The trust ratio of LARS and LAMB for each row, or 1 where a norm is zero."""
    ratio = eta * weight_norm / (step_norm + decay * weight_norm)
    return torch.where((weight_norm > 0) & (step_norm > 0), ratio, 1.0)


def sum_by_row(table_index: int, tables: TableShapes, bags: Bags, grad: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the distinct rows of one table that the bags use, ascending, and their summed gradients."""
    (ids, offsets, weights, segments, _), width, found = bags, int(tables.widths[table_index]), []
    table_segments = segments.array[segments.array[:, TABLE] == table_index]
    for segment, position, bag, factor, _ in walk_segments(
        ids, offsets, table_segments, tables.rows.tolist()
    ):
        _, _, count, start, stride, _ = segment
        scale = factor if weights is None else factor * weights[position]
        found.append((ids[position].long(), block(grad, start, stride, count, width)[bag] * scale[:, None]))
    picked_ids, terms = (torch.cat(part) for part in zip(*found, strict=True))
    rows, inverse = picked_ids.unique(return_inverse=True)
    return rows, grad.new_zeros(len(rows), width).index_add_(0, inverse, terms)
