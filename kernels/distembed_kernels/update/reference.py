from collections.abc import Sequence

import torch
from torch import Tensor

from distembed_kernels import noise
from distembed_kernels.segments import TABLE, block, walk
from distembed_kernels.update import rules
from distembed_kernels.update.rules import GRAD_SUM, NEEDS, STEP_SUM, WEIGHT_SUM, Hyper


def update(
    tables: Sequence[Tensor],
    firsts: Sequence[Tensor],
    seconds: Sequence[Tensor],
    ids: Tensor,
    offsets: Tensor,
    weights: Tensor | None,
    segments: Tensor,
    grad: Tensor,
    rule: int,
    hyper: Tensor,
    places: Tensor,
    row_ids: Sequence[Tensor],
    sums: Tensor | None,
    measure: int,
    runs: Sequence[Tensor],
    marks: Sequence[Tensor],
) -> None:
    for t in segments[:, TABLE].unique().tolist():
        rows, g = sum_by_row(
            t, list(map(len, tables)), tables[t].shape[1], ids, offsets, weights, segments, grad
        )
        if marks and len(marks[t]):
            words, inverse = (rows // 32).unique(return_inverse=True)
            marks[t][words] |= torch.zeros_like(words).index_add_(0, inverse, 1 << rows % 32).int()
        h = Hyper(*hyper[t].tolist())
        g = g * h.grad_scale
        if rule == rules.ACCUMULATE:
            tables[t][rows] += g
            seconds[t][rows] = 1
            continue
        key, first_row, first_column, full_width, first_sum = places[t].tolist()
        own = None if sums is None or first_sum < 0 else sums[first_sum : first_sum + len(rows)]
        w = tables[t][rows].float()
        m = firsts[t][rows] if firsts else w.new_zeros(())
        v = seconds[t][rows] if seconds else w.new_zeros(())
        if h.l2:
            g = g + h.l2 * w

        def whole(column: int, values: Tensor, measured_in: int, own: Tensor | None = own) -> Tensor:
            part = values.square().sum(1)
            if own is not None and measure == measured_in:
                own[:, column] = part
            return part if own is None else own[:, column]

        g2, w2 = whole(GRAD_SUM, g, 1), whole(WEIGHT_SUM, w, 1)
        if NEEDS[rule].row_second:
            v = h.keep2 * v + h.take2 * g2 / full_width
        elif seconds:
            v = h.keep2 * v + h.take2 * g * g
        if rule == rules.LARS:
            rate = h.lr * _trust(h.eta, w2.sqrt(), g2.sqrt(), h.decay)
            step = m = h.keep1 * m + rate[:, None] * (g + h.decay * w)
        else:
            direction = g
            if firsts:
                m = h.keep1 * m + h.take1 * g
                direction = g + h.keep1 * m if h.nesterov else m * h.unbias1
            if seconds:
                root = (v * h.unbias2 + h.floor2).sqrt() + h.eps
                direction = direction / (root[:, None] if NEEDS[rule].row_second else root)
            if h.decay:
                direction = direction + h.decay * w
            if rule in (rules.LAMB, rules.ROWWISE_LAMB):
                direction = direction * _trust(1, w2.sqrt(), whole(STEP_SUM, direction, 2).sqrt(), 0)[:, None]
            step = h.lr * direction
        if measure:
            continue
        w = w - step
        if tables[t].dtype != torch.float32:
            numbers = first_row + (row_ids[t][rows] if row_ids and row_ids[t].numel() else rows)
            bits = noise.bits(key, numbers, first_column, w.shape[1])
            w = noise.round_stochastically(w, bits, tables[t].dtype)
        tables[t][rows] = w
        if firsts:
            firsts[t][rows] = m
        if seconds:
            seconds[t][rows] = v


def _trust(eta: float, weight_norm: Tensor, step_norm: Tensor, decay: float) -> Tensor:
    ratio = eta * weight_norm / (step_norm + decay * weight_norm)
    return torch.where((weight_norm > 0) & (step_norm > 0), ratio, 1.0)


def sum_by_row(
    t: int,
    table_rows: Sequence[int],
    width: int,
    ids: Tensor,
    offsets: Tensor,
    weights: Tensor | None,
    segments: Tensor,
    grad: Tensor,
) -> tuple[Tensor, Tensor]:
    """Table `t`'s distinct rows, ascending, and their summed gradients."""
    found = []
    for line, position, bag, factor, _ in walk(ids, offsets, segments[segments[:, TABLE] == t], table_rows):
        _, _, count, start, stride, _ = line
        scale = factor if weights is None else factor * weights[position]
        found.append((ids[position].long(), block(grad, start, stride, count, width)[bag] * scale[:, None]))
    named, terms = (torch.cat(part) for part in zip(*found, strict=True))
    rows, inverse = named.unique(return_inverse=True)
    return rows, grad.new_zeros(len(rows), width).index_add_(0, inverse, terms)
