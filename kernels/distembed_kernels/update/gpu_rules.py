"""The arithmetic of the update rules in Triton, line for line as in `reference.py`."""

import triton
import triton.language as tl

from distembed_kernels.update import rules

# As constexpr, so that they are part of the key under which Triton caches a binary.
_LR, _GRAD_SCALE, _L1, _L2 = map(tl.constexpr, (rules.LR, rules.GRAD_SCALE, rules.L1, rules.L2))
_WEIGHT_DECAY, _DECOUPLED_DECAY = map(tl.constexpr, (rules.WEIGHT_DECAY, rules.DECOUPLED_DECAY))
_BETA1, _GRAD_WEIGHT1, _BIAS_CORRECTION1 = map(
    tl.constexpr, (rules.BETA1, rules.GRAD_WEIGHT1, rules.BIAS_CORRECTION1)
)
_BETA2, _GRAD_WEIGHT2, _BIAS_CORRECTION2 = map(
    tl.constexpr, (rules.BETA2, rules.GRAD_WEIGHT2, rules.BIAS_CORRECTION2)
)
_INITIAL_ACCUMULATOR_VALUE, _EPS, _NESTEROV, _ETA = map(
    tl.constexpr, (rules.INITIAL_ACCUMULATOR_VALUE, rules.EPS, rules.NESTEROV, rules.ETA)
)
_LAMB, _ROWWISE_LAMB, _LARS = map(tl.constexpr, (rules.LAMB, rules.ROWWISE_LAMB, rules.LARS))
_RMSPROP_MOMENTUM, _FTRL = map(tl.constexpr, (rules.RMSPROP_MOMENTUM, rules.FTRL))


@triton.jit
def apply_rule(
    h: tl.tensor,  # the table's `Hyper`
    g: tl.tensor,  # [rows, columns], like w and m, and zero outside `inside`
    w: tl.tensor,
    m: tl.tensor,
    v: tl.tensor,  # [rows, 1] with ROW_SECOND
    inside: tl.tensor,
    full_width: tl.tensor,
    grad_sq: tl.tensor,  # [rows, 1] sums of squares over whole rows; unused if the tile is `has_whole_rows`
    weight_sq: tl.tensor,
    step_sq: tl.tensor,
    has_whole_rows: tl.tensor,
    RULE: tl.constexpr,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    ROW_SECOND: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Applies the optimizer `RULE` to a tile of weights `w`, with gradients `g` and moments `m` and `v`.

    Returns the new `w`, `m` and `v`, and each row's sums of squares, within this tile, of the gradient, the
    weights and LAMB's step. The compiler drops what goes unused.
    """
    lr, decay, beta1 = tl.load(h + _LR), tl.load(h + _DECOUPLED_DECAY), tl.load(h + _BETA1)
    g *= tl.load(h + _GRAD_SCALE)
    if tl.load(h + _WEIGHT_DECAY) != 0:
        g += tl.load(h + _WEIGHT_DECAY) * w
    grad_sq_part = tl.sum(g * g, 1, keep_dims=True)
    weight_sq_part = tl.sum(w * w, 1, keep_dims=True)
    step_sq_part = step_sq
    grad_sq, weight_sq = (
        tl.where(has_whole_rows, grad_sq_part, grad_sq),
        tl.where(has_whole_rows, weight_sq_part, weight_sq),
    )
    old_v = v
    if SECOND or ROW_SECOND:
        squares = grad_sq / full_width if ROW_SECOND else g * g
        v = tl.load(h + _BETA2) * v + tl.load(h + _GRAD_WEIGHT2) * squares
    if RULE == _LARS:
        m = beta1 * m + lr * _trust_ratio(tl.load(h + _ETA), weight_sq, grad_sq, decay) * (g + decay * w)
        w -= m
    elif RULE == _FTRL:
        root, bound = tl.sqrt_rn(v), lr * tl.load(h + _L1)
        m = m + lr * g - (root - tl.sqrt_rn(old_v)) * w
        shrunk = tl.minimum(tl.maximum(m, -bound), bound) - m
        w = shrunk / (root + (tl.load(h + _EPS) + lr * tl.load(h + _L2)))
    elif RULE == _RMSPROP_MOMENTUM:
        m = beta1 * m + g / (tl.sqrt_rn(v) + tl.load(h + _EPS))
        w -= lr * m
    else:
        direction = g
        if FIRST:
            m = beta1 * m + tl.load(h + _GRAD_WEIGHT1) * g
            direction = tl.where(
                tl.load(h + _NESTEROV) != 0, g + beta1 * m, m * tl.load(h + _BIAS_CORRECTION1)
            )
        if SECOND or ROW_SECOND:
            direction /= tl.sqrt_rn(
                v * tl.load(h + _BIAS_CORRECTION2) + tl.load(h + _INITIAL_ACCUMULATOR_VALUE)
            ) + tl.load(h + _EPS)
        if decay != 0:
            direction += decay * w
        if (RULE == _LAMB) | (RULE == _ROWWISE_LAMB):
            step_sq_part = tl.sum(tl.where(inside, direction * direction, 0), 1, keep_dims=True)
            direction *= _trust_ratio(1.0, weight_sq, tl.where(has_whole_rows, step_sq_part, step_sq), 0.0)
        w -= lr * direction
    return w, m, v, grad_sq_part, weight_sq_part, step_sq_part


@triton.jit
def _trust_ratio(eta: tl.tensor, weight_sq: tl.tensor, step_sq: tl.tensor, decay: tl.tensor) -> tl.tensor:
    """The trust ratio of LARS and LAMB, from squared norms; or 1 if one is zero."""
    weight_norm, step_norm = tl.sqrt_rn(weight_sq), tl.sqrt_rn(step_sq)
    return tl.where(
        (weight_sq > 0) & (step_sq > 0), eta * weight_norm / (step_norm + decay * weight_norm), 1.0
    )
