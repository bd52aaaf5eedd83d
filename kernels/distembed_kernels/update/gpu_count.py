"""Counts an optimizer's step on the device, and computes each table's hyper-parameters for it."""

from typing import Any

import triton
import triton.language as tl

from distembed_kernels.gpu.launch import cdiv, kernel, launch
from distembed_kernels.update import NewStep, StepState, rules

TABLES_PER_PROGRAM = tl.constexpr(16)
NOT_COUNTING = None, None, None, None, 0, None, 0, 0  # in place of `counting_arguments`
_HYPER = tl.constexpr(len(rules.Hyper._fields))
_PADDED_HYPER = tl.constexpr(triton.next_power_of_2(_HYPER.value))
_GROUP, _STEPS, _IDLE_STEPS = map(tl.constexpr, (rules.GROUP, rules.STEPS, rules.IDLE_STEPS))
_LR, _LR_DECAY, _SKIP = map(tl.constexpr, (rules.LR, rules.LR_DECAY, rules.SKIP))
_BETA1, _BETA2, _GRAD_WEIGHT1 = map(tl.constexpr, (rules.BETA1, rules.BETA2, rules.GRAD_WEIGHT1))
_CORRECTION1, _CORRECTION2 = map(tl.constexpr, (rules.BIAS_CORRECTION1, rules.BIAS_CORRECTION2))
_SKIPS_IDLE, _CORRECTS_BIAS, _STARTS_UNDAMPED = map(tl.constexpr, (1, 2, 4))  # the bits of `traits`


def counting_arguments(state: StepState, rule: int, new_step: NewStep) -> tuple[Any, ...]:
    """Returns the arguments with which the Triton function `advance_steps` advances the step counts."""
    traits = (
        _SKIPS_IDLE.value * (rule in rules.SKIP_IDLE_STEPS)
        | _CORRECTS_BIAS.value * (rule in rules.CORRECT_BIAS)
        | _STARTS_UNDAMPED.value * (rule == rules.MOMENTUM)
    )
    (idle,), faults = new_step.idle.on(state.device), new_step.faults
    fault_count = 0 if faults is None else faults.numel()
    return state.settings, state.counts, state.hyper, idle, state.tables, faults, fault_count, traits


def count_step(state: StepState, rule: int, new_step: NewStep) -> None:
    """Implements `count_step` in Triton: advances the step counts and recomputes `state.hyper`."""
    grid = (cdiv(state.tables, TABLES_PER_PROGRAM.value),)
    launch(_count_step, grid, state.device, *counting_arguments(state, rule, new_step))


@kernel
def _count_step(
    settings: tl.tensor,  # [groups, len(Hyper)] float64
    counts: tl.tensor,  # [tables, 3]
    hyper: tl.tensor,  # [tables, len(Hyper)] float32
    idle: tl.tensor,  # [tables]
    table_count: tl.int32,
    faults: tl.tensor | None,  # [fault_count]
    fault_count: tl.int32,
    traits: tl.int32,
) -> None:
    """The kernel of `count_step`: advances the tables' step counts and computes their hyper-parameters."""
    advance_steps(settings, counts, hyper, idle, table_count, faults, fault_count, traits)


@triton.jit
def advance_steps(
    settings: tl.tensor,  # [groups, len(Hyper)] float64
    counts: tl.tensor,  # [tables, 3]
    hyper: tl.tensor,  # [tables, len(Hyper)] float32
    idle: tl.tensor,  # [tables]
    table_count: tl.tensor,
    faults: tl.tensor | None,  # [fault_count]
    fault_count: tl.tensor,
    traits: tl.tensor,
) -> None:
    """Advances the step counts of this program's tables, and writes their hyper-parameters to `hyper`.

    `idle` flags the tables with no gradient. Any nonzero value in `faults` tells the update to change no row.
    """
    table = tl.program_id(0) * TABLES_PER_PROGRAM + tl.arange(0, TABLES_PER_PROGRAM)[:, None]
    group = tl.load(counts + 3 * table + _GROUP, table < table_count, -1)
    is_ours, group_settings = group >= 0, settings + group * _HYPER
    steps = tl.load(counts + 3 * table + _STEPS, is_ours, 0) + 1
    idle_steps = tl.load(counts + 3 * table + _IDLE_STEPS, is_ours, 0) + tl.load(idle + table, is_ours, 0)
    step = tl.maximum(steps - tl.where(traits & _SKIPS_IDLE != 0, idle_steps, 0), 1)

    column = tl.arange(0, _PADDED_HYPER)[None, :]
    values = tl.load(group_settings + column, is_ours & (column < _HYPER), 0)
    values /= tl.where(column == _LR, 1 + (step - 1) * tl.load(group_settings + _LR_DECAY, is_ours, 0), 1)
    if traits & _CORRECTS_BIAS != 0:
        beta = tl.load(group_settings + tl.where(column == _CORRECTION1, _BETA1, _BETA2), is_ours, 0)
        corrected = (column == _CORRECTION1) | (column == _CORRECTION2)
        values = tl.where(corrected, 1 / (1 - _power(beta, step)), values)
    undamped = (column == _GRAD_WEIGHT1) & (step == 1) & (traits & _STARTS_UNDAMPED != 0)
    values = tl.where(undamped, 1, values)
    if faults is not None:
        found = tl.full((128,), 0, tl.int64)
        for first in range(0, fault_count, 128):
            word = first + tl.arange(0, 128)
            found |= tl.load(faults + word, word < fault_count, 0)
        values = tl.where((column == _SKIP) & (tl.max((found != 0).to(tl.int32)) > 0), 1, values)
    tl.store(hyper + table * _HYPER + column, values.to(tl.float32), is_ours & (column < _HYPER))
    tl.debug_barrier()  # every warp has read the old counts
    tl.store(counts + 3 * table + _STEPS, steps, is_ours)
    tl.store(counts + 3 * table + _IDLE_STEPS, idle_steps, is_ours)


@triton.jit
def _power(base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """`base ** exponent` by repeated squaring, as the CPU computes it."""
    result = base * 0 + 1
    while tl.max(exponent) > 0:
        result = tl.where(exponent & 1 != 0, result * base, result)
        base *= base
        exponent >>= 1
    return result
