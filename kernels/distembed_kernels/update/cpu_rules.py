"""The optimizers' arithmetic for Numba, on one row whose gradient has been summed; see `reference.py`."""

import numpy as np

from distembed_kernels.cpu import simd
from distembed_kernels.cpu.simd import load, store
from distembed_kernels.update import rules
from distembed_kernels.update.rules import GRAD_SUM, STEP_SUM, WEIGHT_SUM, Hyper

_LANES = 8
_ONE, _ZERO = np.float32(1), np.float32(0)


@simd.inline
def whole_row_sum(shard_sum: np.float32, sums: int, column: int, measuring: bool) -> np.float32:
    """Returns a row's sum of squares over all its column shards: item `column` at the address `sums`.

    If `measuring`, it first stores `shard_sum` there. A `sums` of 0 means a whole row, and gives `shard_sum`.
    """
    if not sums:
        return shard_sum
    if measuring:
        simd.write(sums, column, shard_sum)
    return simd.read(sums, column, np.float32)


@simd.inline
def _trust_ratio(
    eta: np.float32, weight_sq: np.float32, step_sq: np.float32, decay: np.float32
) -> np.float32:
    """The trust ratio of LARS and LAMB, from squared norms; or 1 if one is zero."""
    if weight_sq > 0 and step_sq > 0:
        return eta * np.sqrt(weight_sq) / (np.sqrt(step_sq) + decay * np.sqrt(weight_sq))
    return _ONE


@simd.inline
def rowwise_lr_scale(
    h: Hyper, moment_address: int, grad_sq: np.float32, width: int, commit: bool
) -> np.float32:
    """Returns `1 / (sqrt(v) + eps)`, where `v` is the row-wise second moment after adding this gradient.

    `grad_sq` is the gradient's sum of squares. With `commit`, the new moment is stored.
    """
    mean = h.beta2 * simd.read(moment_address, 0, np.float32) + h.grad_weight2 * grad_sq / np.float32(width)
    if commit:
        simd.write(moment_address, 0, mean)
    return _ONE / (np.sqrt(mean * h.bias_correction2 + h.initial_accumulator_value) + h.eps)


@simd.inline
def step_row(
    rule: int, h: Hyper, row: tuple[int, ...], width: int, full_width: int, sums: int, measure: int
) -> None:
    """Applies the optimizer `rule` to one row, or with a nonzero `measure` only writes its norms to `sums`.

    `row` holds the float32 addresses of the weights, the gradient (overwritten), the first moment, the second
    moment and the row-wise second moment. Those that the rule does not keep are 0.
    """
    w, g, first, second, row_second = row
    if rule == rules.ACCUMULATE:
        _blend(w, _ONE, g, _ONE, width)
        simd.write(row_second, 0, _ONE)
        return
    lr, decay, factor = np.float32(h.lr), np.float32(h.decoupled_decay), _ONE
    grad_weight1, nesterov = np.float32(h.grad_weight1), np.float32(h.nesterov)
    bias_correction1 = np.float32(h.bias_correction1)
    lamb = rule == rules.LAMB or rule == rules.ROWWISE_LAMB
    if h.weight_decay:
        for c in range(0, width, _LANES):
            store(g, c, width, load(g, c, width, _LANES) + h.weight_decay * load(w, c, width, _LANES))
    if rule == rules.FTRL:
        _ftrl(h, w, g, first, second, width)
        return
    if rule == rules.RMSPROP_MOMENTUM:
        _rmsprop_with_momentum(h, w, g, first, second, width)
        return

    grad_sq = weight_sq = _ZERO
    if row_second or rule == rules.LARS:
        grad_sq = whole_row_sum(sum_of_squares(g, width), sums, GRAD_SUM, measure == 1)
    if lamb or rule == rules.LARS:
        weight_sq = whole_row_sum(sum_of_squares(w, width), sums, WEIGHT_SUM, measure == 1)
    if measure == 1:
        return
    if row_second:
        factor = rowwise_lr_scale(h, row_second, grad_sq, full_width, not measure)
    if rule == rules.LARS:
        _blend(g, _ONE, w, decay, width)
        grad_weight1, lr, decay = lr * _trust_ratio(h.eta, weight_sq, grad_sq, decay), _ONE, _ZERO
        nesterov, bias_correction1 = _ZERO, _ONE

    if first or second:
        for c in range(0, width, _LANES):
            gradient = direction = load(g, c, width, _LANES)
            if first:
                m = h.beta1 * load(first, c, width, _LANES) + grad_weight1 * gradient
                direction = gradient + h.beta1 * m if nesterov else m * bias_correction1
                if not measure:
                    store(first, c, width, m)
            if second:
                v = h.beta2 * load(second, c, width, _LANES) + h.grad_weight2 * gradient * gradient
                direction /= simd.sqrt(v * h.bias_correction2 + h.initial_accumulator_value) + h.eps
                if not measure:
                    store(second, c, width, v)
            store(g, c, width, direction)

    if decay or lamb:
        _blend(g, factor, w, decay, width)
        factor = _ONE
    if lamb:
        factor = _trust_ratio(
            _ONE, weight_sq, whole_row_sum(sum_of_squares(g, width), sums, STEP_SUM, measure == 2), _ZERO
        )
    if not measure:
        _blend(w, _ONE, g, -lr * factor, width)


@simd.inline
def _ftrl(h: Hyper, w: int, g: int, first: int, second: int, width: int) -> None:
    """Applies FTRL to one row, given the addresses of its weights, gradient and two moments."""
    for c in range(0, width, _LANES):
        gradient, old_v = load(g, c, width, _LANES), load(second, c, width, _LANES)
        v = h.beta2 * old_v + h.grad_weight2 * gradient * gradient
        root = simd.sqrt(v)
        m = load(first, c, width, _LANES) + h.lr * gradient
        m -= (root - simd.sqrt(old_v)) * load(w, c, width, _LANES)
        store(first, c, width, m)
        store(second, c, width, v)
        store(w, c, width, (simd.clamp(m, h.lr * h.l1) - m) / (root + (h.eps + h.lr * h.l2)))


@simd.inline
def _rmsprop_with_momentum(h: Hyper, w: int, g: int, first: int, second: int, width: int) -> None:
    """Applies RMSprop with momentum to one row, given the addresses of its weights, gradient and state."""
    for c in range(0, width, _LANES):
        gradient = load(g, c, width, _LANES)
        v = h.beta2 * load(second, c, width, _LANES) + h.grad_weight2 * gradient * gradient
        m = h.beta1 * load(first, c, width, _LANES) + gradient / (simd.sqrt(v) + h.eps)
        store(first, c, width, m)
        store(second, c, width, v)
        store(w, c, width, load(w, c, width, _LANES) - h.lr * m)


@simd.inline
def sum_of_squares(values: int, width: int) -> np.float32:
    """Returns the sum of the squares of `width` float32 values at the address `values`."""
    total = simd.zeros(_LANES)
    for c in range(0, width, _LANES):
        part = load(values, c, width, _LANES)
        total += part * part
    return simd.sum_lanes(total)


@simd.inline
def _blend(target: int, keep: np.float32, other: int, take: np.float32, width: int) -> None:
    """`target = keep * target + take * other`, for the rows at two addresses."""
    for c in range(0, width, _LANES):
        store(target, c, width, keep * load(target, c, width, _LANES) + take * load(other, c, width, _LANES))
