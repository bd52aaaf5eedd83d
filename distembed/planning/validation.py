"""Checks of the numbers and names in arguments and plan files. `what` names the value in the error."""

import difflib
import math
import operator
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from numbers import Real
from typing import Any

from distembed.errors import PlanError


def integer(what: str, value: Any, minimum: int) -> int:
    """Returns `value` as an int of at least `minimum`, or raises a `PlanError` that calls it `what`."""
    if isinstance(value, float) and value.is_integer():  # sizes are often written as 80e9
        value = int(value)
    if isinstance(value, bool) or not hasattr(value, "__index__") or not minimum <= value < 2**63:
        raise PlanError(f"{what} is {value!r}, expected an integer of at least {minimum}")
    return operator.index(value)


def integers(what: str, values: Any, minimum: int) -> tuple[int, ...]:
    """Returns `values` as a tuple of ints of at least `minimum`, or raises a `PlanError` about `what`."""
    entry = f"an entry of {what}"
    return tuple(
        v if type(v) is int and v >= minimum else integer(entry, v, minimum) for v in items(what, values)
    )


def items(what: str, values: Any) -> tuple[Any, ...]:
    """Returns an iterable as a tuple. A string or a non-iterable raises a `PlanError` about `what`."""
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise PlanError(f"{what} is {values!r}, expected a list")
    return tuple(values)


def amount(what: str, value: Any, *, positive: bool = False) -> float:
    """Returns `value` as a finite float of at least 0, or above 0 if `positive`, or raises `PlanError`."""
    real = isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
    if not real or value < 0 or (positive and value == 0):
        raise PlanError(f"{what} is {value!r}, expected a number {'above' if positive else 'of at least'} 0")
    return float(value)


def set_frozen(frozen: object, **fields: object) -> None:
    """Sets attributes of a frozen dataclass."""
    for name, value in fields.items():
        object.__setattr__(frozen, name, value)


def check_known(what: str, names: Iterable[str], known: Collection[str], noun: str) -> None:
    """Raises `PlanError` if one of `names` is not `known`: "<what> names the unknown <noun> ..."."""
    for name in names:
        if name not in known:
            close = difflib.get_close_matches(str(name), list(known), n=1)
            listed = ", ".join(map(repr, islice(known, 8))) + (", ..." if len(known) > 8 else "")
            hint = f"did you mean {close[0]!r}?" if close else f"expected one of {listed}"
            raise PlanError(f"{what} names the unknown {noun} {name!r}; {hint}")


@contextmanager
def errors_about(subject: str) -> Iterator[None]:
    """Puts `subject`, such as a table or a file, in front of any `PlanError` that the block raises."""
    try:
        yield
    except PlanError as error:
        raise PlanError(f"{subject}: {error}") from error.__cause__
