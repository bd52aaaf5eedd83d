"""The update rules, the state that each keeps, and the per-table numbers that steer them."""

from typing import NamedTuple

SGD, MOMENTUM, ADAGRAD, ROWWISE_ADAGRAD, ADAM, ROWWISE_ADAM, LAMB, ROWWISE_LAMB, LARS = range(9)
ACCUMULATE = 9  # no optimizer: adds the gradient to the row, and sets the row's one float of state to 1


class Needs(NamedTuple):
    first: bool  # keeps a first moment, [rows, width]
    second: bool  # keeps a second moment, [rows, width]
    row_second: bool  # keeps a second moment, [rows]
    rounds: int  # passes that measure whole-row sums before a row cut by columns can be updated


NEEDS = {
    SGD: Needs(False, False, False, 0),
    MOMENTUM: Needs(True, False, False, 0),
    ADAGRAD: Needs(False, True, False, 0),
    ROWWISE_ADAGRAD: Needs(False, False, True, 1),
    ADAM: Needs(True, True, False, 0),
    ROWWISE_ADAM: Needs(True, False, True, 1),
    LAMB: Needs(True, True, False, 2),
    ROWWISE_LAMB: Needs(True, False, True, 2),
    LARS: Needs(True, False, False, 1),
    ACCUMULATE: Needs(False, False, True, 0),
}


class Hyper(NamedTuple):
    """One line of the `hyper` argument. `reference.py` shows what each number does."""

    lr: float
    grad_scale: float = 1.0
    l2: float = 0.0  # weight decay that joins the gradient
    decay: float = 0.0  # weight decay that joins the step
    eps: float = 0.0
    keep1: float = 0.0  # first moment = keep1 * first moment + take1 * gradient
    take1: float = 1.0
    keep2: float = 1.0  # second moment = keep2 * second moment + take2 * gradient²
    take2: float = 1.0
    unbias1: float = 1.0  # factors that undo the moments' start at zero
    unbias2: float = 1.0
    floor2: float = 0.0  # added to the second moment where it is read, so that all state starts at zero
    nesterov: float = 0.0  # 0 or 1
    eta: float = 0.0


LR, GRAD_SCALE, L2, DECAY, EPS, KEEP1, TAKE1, KEEP2, TAKE2, UNBIAS1, UNBIAS2, FLOOR2, NESTEROV, ETA = range(
    14
)

# Columns of the `places` argument: where a shard lies in its whole table, and its first line in `sums`.
NOISE_KEY, FIRST_ROW, FIRST_COLUMN, FULL_WIDTH, FIRST_SUM = range(5)

# Columns of the `sums` argument: a row's sums of squares.
GRAD_SUM, WEIGHT_SUM, STEP_SUM = range(3)


def summed_columns(rule: int) -> list[range]:
    """For each of a rule's rounds, the columns of `sums` that the owners of a row must add up."""
    first = range(GRAD_SUM, STEP_SUM if rule in (LAMB, ROWWISE_LAMB, LARS) else WEIGHT_SUM)
    return [first, range(STEP_SUM, STEP_SUM + 1)][: NEEDS[rule].rounds]
