"""Checks on the numbers that users and plan files give."""

import math
import operator
from collections.abc import Iterable
from numbers import Real
from typing import Any

from distembed.errors import PlanError


def integer(what: str, value: Any, least: int) -> int:
    if isinstance(value, float) and value.is_integer():  # sizes are often written as 80e9
        value = int(value)
    if isinstance(value, bool) or not hasattr(value, "__index__") or not least <= value < 2**63:
        raise PlanError(f"{what} is {value!r}, expected an integer of at least {least}")
    return operator.index(value)


def integers(what: str, values: Any, least: int) -> tuple[int, ...]:
    return tuple(integer(f"an entry of {what}", value, least) for value in items(what, values))


def items(what: str, values: Any) -> tuple[Any, ...]:
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise PlanError(f"{what} is {values!r}, expected a list")
    return tuple(values)


def amount(what: str, value: Any, *, positive: bool = False) -> float:
    real = isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
    if not real or value < 0 or (positive and value == 0):
        raise PlanError(f"{what} is {value!r}, expected a number {'above' if positive else 'of at least'} 0")
    return float(value)


def settle(frozen: object, **fields: object) -> None:
    """Stores checked values in a frozen dataclass."""
    for name, value in fields.items():
        object.__setattr__(frozen, name, value)
