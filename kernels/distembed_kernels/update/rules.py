"""The *rules*, which are the fused optimizers' codes, with the state and hyper-parameters of each."""

from typing import NamedTuple

SGD, MOMENTUM, ADAGRAD, ROWWISE_ADAGRAD, ADAM, ROWWISE_ADAM, LAMB, ROWWISE_LAMB, LARS = range(9)
RMSPROP_MOMENTUM, FTRL = 9, 10  # without momentum, RMSprop is `ADAGRAD` with a `beta2` below 1
ACCUMULATE = 11  # no optimizer: adds the gradient to the row, and sets its row-wise state, if any, to 1
KERNEL_RULES = range(12)
CUSTOM = 12, 13, 14  # a user's rule with no, one or two moments; no kernel runs these


class Needs(NamedTuple):
    """The optimizer state that a rule keeps, and its extra passes over a column-wise sharded table."""

    first: bool  # keeps a first moment, [rows, width]
    second: bool  # keeps a second moment, [rows, width]
    row_second: bool  # keeps a second moment, [rows]
    rounds: int  # passes that compute whole-row norms before a column-wise shard can be updated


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
    RMSPROP_MOMENTUM: Needs(True, True, False, 0),
    FTRL: Needs(True, True, False, 0),
    ACCUMULATE: Needs(False, False, True, 0),
    **{rule: Needs(moments > 0, moments > 1, False, 0) for moments, rule in enumerate(CUSTOM)},
}


# As in torch, these rules leave out of a table's step count the steps that gave it no gradient.
SKIP_IDLE_STEPS = (SGD, MOMENTUM, ADAGRAD, ADAM)
CORRECT_BIAS = (ADAM, ROWWISE_ADAM, LAMB, ROWWISE_LAMB)


class Hyper(NamedTuple):
    """A table's hyper-parameters. `reference.py` shows what each one does."""

    lr: float
    grad_scale: float = 1.0
    weight_decay: float = 0.0  # times the weight, is added to the gradient
    decoupled_decay: float = 0.0  # times the weight, is added to the step, as in AdamW
    eps: float = 0.0  # added to the root of the second moment; FTRL calls it beta
    beta1: float = 0.0  # first moment = beta1 * first moment + grad_weight1 * gradient
    grad_weight1: float = 1.0
    beta2: float = 1.0  # second moment = beta2 * second moment + grad_weight2 * gradient²
    grad_weight2: float = 1.0
    bias_correction1: float = 1.0  # the moments are multiplied by these where they are read
    bias_correction2: float = 1.0
    initial_accumulator_value: float = 0.0  # added where the second moment is read, so state starts at zero
    nesterov: float = 0.0  # 0 or 1
    eta: float = 0.0  # LARS's trust coefficient
    lr_decay: float = 0.0
    skip: float = 0.0  # 1 leaves the table as it is
    l1: float = 0.0  # FTRL's penalties
    l2: float = 0.0


LR, GRAD_SCALE, WEIGHT_DECAY, DECOUPLED_DECAY, EPS, BETA1, GRAD_WEIGHT1, BETA2, GRAD_WEIGHT2 = range(9)
BIAS_CORRECTION1, BIAS_CORRECTION2, INITIAL_ACCUMULATOR_VALUE, NESTEROV, ETA, LR_DECAY, SKIP = range(9, 16)
L1, L2 = range(16, 18)

# The columns of `StepState.counts`. `GROUP` is a row of its `settings`, or -1 for another optimizer's table.
GROUP, STEPS, IDLE_STEPS = range(3)
STEP_KEY = 0xD1342543DE82EF95 - 2**64  # odd, so every step of a table has its own rounding noise

# The columns of `RowSums.values`: a row's sums of squares.
GRAD_SUM, WEIGHT_SUM, STEP_SUM = range(3)


def summed_columns(rule: int) -> list[range]:
    """Returns, for each norm-computing pass of `rule`, the columns of `RowSums.values` that the shards of a
    column-wise sharded table must then add up. It is empty if the rule needs no row norms.
    """
    first = range(GRAD_SUM, STEP_SUM if rule in (LAMB, ROWWISE_LAMB, LARS) else WEIGHT_SUM)
    return [first, range(STEP_SUM, STEP_SUM + 1)][: NEEDS[rule].rounds]
