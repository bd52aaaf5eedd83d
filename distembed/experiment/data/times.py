"""Parses the time column, which holds numbers or unambiguous dates. A date's *parts* are its three fields as
written, and an *order*, such as "dmy", says which of them is the day, the month and the year.
"""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime, time
from decimal import Decimal
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distembed.experiment.data.parsing import BadValue, is_missing, matches, parse_numbers, plain_number
from distembed.experiment.errors import quoted_value

_ORDERS = frozenset({"ymd", "dmy", "mdy"})
_MONTHS = "january february march april may june july august september october november december".split()
_PART = r"([0-9]{1,4}|[a-z]{3,9})(?:st|nd|rd|th)?"
_DATE = re.compile(
    rf"(?i)(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?{_PART}[-/., ]+{_PART}[-/., ]+([0-9]{{1,4}})"
    r"(?:(?:,? at |[t ,:_]+)([0-9].*))?"
)
_CLOCK = re.compile(
    r"(?i)([0-9]{1,2}):([0-9]{2})(?::([0-9]{2})(?:[.,][0-9]+)?)? ?(?:([ap])\.?m\.?)? ?"
    r"(?:utc|gmt|z)? ?([+-][0-9]{2}(?::?[0-9]{2})?)?"
)
_FRACTION = re.compile(r":[0-9]{2}:[0-9]{2}[.,]([0-9]+)")
# Three parts with the same mark between them, or a month's name. No number looks like that.
_LOOKS_LIKE_A_DATE = (
    r"(?i)^[0-9]{4}[-/][0-9]|^[0-9]{1,2}[-/][0-9]{1,2}[-/][0-9]|^[0-9]{1,4}\.[0-9]{1,2}\. ?[0-9]|[a-z]{3}"
)
_EXACT_DIGITS = 15  # float64 tells any two numbers of this many digits apart
_ADVICE = "give its strptime pattern in data.time_format"


@dataclass(frozen=True)
class TimeFormat:
    """How a column writes its dates: a `strptime` pattern, or else the orders that fit its values so far."""

    pattern: str | None = None
    orders: frozenset[str] = _ORDERS  # of year, month and day

    def narrowed_by(self, values: pa.StringArray) -> TimeFormat:
        """Returns a copy with only the orders that also fit `values`: 13/01/2024 rules out month-first."""
        if self.pattern is not None:
            return self
        orders = self.orders
        unsettled = matches(values, "^[0-9]{1,2}[^0-9]|^[A-Za-z]") & matches(values, _LOOKS_LIKE_A_DATE)
        for text in values.filter(unsettled).to_pylist():
            if (found := _DATE.fullmatch(text)) and not _has_evident_order(parts := found.groups()[:3]):
                orders &= (
                    _dates_by_order(parts).keys() or _ORDERS
                )  # `parse` reports a day that does not exist
        return replace(self, orders=frozenset(orders))

    def parse(self, values: pa.StringArray, decimal_mark: str) -> np.ndarray:
        """Parses numbers as they are and dates as Unix time, to complex128. Raises `BadValue` otherwise.

        Nanoseconds since 1970 do not fit float64. So the real part is the nearest float64 and the imaginary
        part is the remainder, which NumPy sorts in that order.
        """
        if (missing := is_missing(values)).any():
            raise BadValue(int(missing.argmax()), "the time is missing; fill it in or remove the row")
        if self.pattern is None and not matches(values, _LOOKS_LIKE_A_DATE).any():
            return _parse_numeric_times(values, decimal_mark)
        parsed = np.empty(len(values), np.complex128)
        for i, text in enumerate(values.to_pylist()):
            try:
                moment = self._parse_datetime(text)
            except ValueError as error:
                raise BadValue(i, f"{quoted_value(text)} {error}") from None
            digits = _FRACTION.search(text)  # `datetime` keeps only six of them
            fraction = float(f"0.{digits[1]}") if digits else moment.microsecond / 1e6
            seconds = moment.replace(microsecond=0, tzinfo=moment.tzinfo or UTC).timestamp()
            parsed[i] = complex(seconds + fraction, fraction - (seconds + fraction - seconds))
        return parsed

    def _parse_datetime(self, text: str) -> datetime:
        """Parses one date. Raises `ValueError` with a phrase such as "is not a date" if it cannot."""
        if self.pattern is not None:
            try:
                return datetime.strptime(text, self.pattern)
            except (ValueError, re.error):
                raise ValueError(f"does not match data.time_format, {self.pattern!r}") from None
        with suppress(ValueError):
            return datetime.fromisoformat(text.replace("/", "-").removesuffix(" UTC"))
        found = _DATE.fullmatch(text)
        clock = _parse_time_of_day(found[4]) if found and found[4] else time()
        if not found or clock is None or not (readings := _dates_by_order(parts := found.groups()[:3])):
            raise ValueError(f"is not a date written like 2024-01-31 14:05; fix it, or {_ADVICE}")
        days = {day for order, day in readings.items() if order in self.orders or _has_evident_order(parts)}
        if not days:
            raise ValueError(
                "is in a column that has dates with the day first and others with the month first"
            )
        if len(days) > 1:
            choices = " or ".join(map(str, sorted(days)))
            example = _strptime_pattern(text, found, min(self.orders & readings.keys()))
            raise ValueError(f"may be {choices}; {_ADVICE}, as in 'data.time_format={example}'")
        return datetime.combine(days.pop(), clock)


def _parse_numeric_times(values: pa.StringArray, decimal_mark: str) -> np.ndarray:
    """Parses numbers to complex128: the nearest float64, and its rounding error as the imaginary part."""
    try:
        nearest = parse_numbers(values, decimal_mark, required=True)
    except BadValue as error:
        advice = f", nor a date; fix it, or {_ADVICE}" if error.cause.endswith("a number") else ""
        raise BadValue(error.index, error.cause + advice) from None
    parsed, long = nearest.astype(np.complex128), pc.binary_length(values).to_numpy() > _EXACT_DIGITS
    whole = long & matches(values, "^[0-9]+$") & (nearest < 2.0**63)
    parsed.imag[whole] = values.filter(whole).cast(pa.int64()).to_numpy() - nearest[whole].astype(np.int64)
    others = np.flatnonzero(long & ~whole)
    for i, text in zip(others.tolist(), values.take(others).to_pylist(), strict=True):
        exact = Decimal(plain_number(text, decimal_mark) or nearest[i])
        # Trailing zeros must not set a number apart from its short spelling, which has no remainder.
        if len(exact.normalize().as_tuple().digits) > _EXACT_DIGITS or abs(exact) >= 10**_EXACT_DIGITS:
            parsed.imag[i] = exact - Decimal(nearest[i])
    return parsed


def _has_evident_order(parts: tuple[str, ...]) -> bool:
    """Returns whether a date's three parts alone show which is the year, the month and the day."""
    named_month = not all(map(str.isdigit, parts))
    return (parts[0].isdigit() and len(parts[0]) == 4) or (named_month and len(parts[2]) == 4)


@lru_cache(maxsize=1 << 14)
def _dates_by_order(parts: tuple[str, ...]) -> dict[str, date]:
    """Maps each order in which the three `parts` form a valid date to that date."""
    found = {}
    for order in _ORDERS:
        year, month, day = (parts[order.index(letter)] for letter in "ymd")
        named = [i for i, name in enumerate(_MONTHS, 1) if name.startswith(month.lower())]
        with suppress(ValueError):
            full_year = datetime.strptime(year, "%y" if len(year) == 2 else "%Y").year
            found[order] = date(full_year, named[0] if named else int(month), int(day))
    return found


def _parse_time_of_day(text: str) -> time | None:
    """Parses a time of day, with an optional AM or PM and UTC offset. Returns None if it is not one."""
    if not (found := _CLOCK.fullmatch(text)):
        return None
    hour, minute, second, half, offset = found.groups()
    hours = int(hour) % 12 + 12 * (half.lower() == "p") if half and int(hour) <= 12 else int(hour)
    try:
        return time.fromisoformat(f"{hours:02}:{minute}:{second or '00'}{offset or ''}")
    except ValueError:
        return None


def _strptime_pattern(text: str, found: re.Match[str], order: str) -> str:
    """Returns a `strptime` pattern for `text` read in `order`, for an error. `found` is its `_DATE` match."""
    for group, letter in reversed(list(enumerate(order, 1))):
        part = found[group]
        if letter == "y":
            code = "%y" if len(part) == 2 else "%Y"
        else:
            code = f"%{letter}" if part.isdigit() else "%b" if len(part) == 3 else "%B"
        text = text[: found.start(group)] + code + text[found.end(group) :]
    hour = "%I" if re.search("(?i)[ap]m", found[4] or "") else "%H"
    for spelling, code in (
        ("[0-9]+:[0-9]+", f"{hour}:%M"),
        ("(?<=%M):[0-9]+", ":%S"),
        ("(?<=%S[.,])[0-9]+", "%f"),
        ("[AP]M|[ap]m", "%p"),
        ("[+-][0-9:]{4,5}$", "%z"),
    ):
        text = re.sub(spelling, code, text, count=1)
    return text
