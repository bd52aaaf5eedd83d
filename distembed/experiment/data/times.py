"""Reads the time column: numbers, or dates in any spelling that has only one reading."""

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

from distembed.experiment.data.parsing import BadValue, is_missing, matches, numbers, plain_number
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
    """How a column writes its dates: a `strptime` pattern, or the orders of the date's parts that fit."""

    pattern: str | None = None
    orders: frozenset[str] = _ORDERS  # of year, month and day

    def narrowed_by(self, values: pa.StringArray) -> TimeFormat:
        """Keeps only the orders that fit these values too. One 13/01/2024 settles every 01/02/2024."""
        if self.pattern is not None:
            return self
        orders = self.orders
        unsettled = matches(values, "^[0-9]{1,2}[^0-9]|^[A-Za-z]") & matches(values, _LOOKS_LIKE_A_DATE)
        for text in values.filter(unsettled).to_pylist():
            if (found := _DATE.fullmatch(text)) and not _is_evident(parts := found.groups()[:3]):
                orders &= _readings(parts).keys() or _ORDERS  # `parse` reports a day that does not exist
        return replace(self, orders=frozenset(orders))

    def parse(self, values: pa.StringArray, mark: str) -> np.ndarray:
        """Parses numbers as they are, and dates as Unix time.

        Nanoseconds since 1970 do not fit float64. So a time is a complex128 of the nearest float64 and the
        remainder, which NumPy sorts in that order.
        """
        if (missing := is_missing(values)).any():
            raise BadValue(int(missing.argmax()), "the time is missing; fill it in or remove the row")
        if self.pattern is None and not matches(values, _LOOKS_LIKE_A_DATE).any():
            return _exact_numbers(values, mark)
        parsed = np.empty(len(values), np.complex128)
        for i, text in enumerate(values.to_pylist()):
            try:
                moment = self._moment(text)
            except ValueError as error:
                raise BadValue(i, f"{quoted_value(text)} {error}") from None
            digits = _FRACTION.search(text)  # `datetime` keeps only six of them
            fraction = float(f"0.{digits[1]}") if digits else moment.microsecond / 1e6
            seconds = moment.replace(microsecond=0, tzinfo=moment.tzinfo or UTC).timestamp()
            parsed[i] = complex(seconds + fraction, fraction - (seconds + fraction - seconds))
        return parsed

    def _moment(self, text: str) -> datetime:
        """Parses one date. The message of its `ValueError` continues a sentence about the text."""
        if self.pattern is not None:
            try:
                return datetime.strptime(text, self.pattern)
            except (ValueError, re.error):
                raise ValueError(f"does not match data.time_format, {self.pattern!r}") from None
        with suppress(ValueError):
            return datetime.fromisoformat(text.replace("/", "-").removesuffix(" UTC"))
        found = _DATE.fullmatch(text)
        clock = _clock(found[4]) if found and found[4] else time()
        if not found or clock is None or not (readings := _readings(parts := found.groups()[:3])):
            raise ValueError(f"is not a date written like 2024-01-31 14:05; fix it, or {_ADVICE}")
        days = {day for order, day in readings.items() if order in self.orders or _is_evident(parts)}
        if not days:
            raise ValueError(
                "is in a column that has dates with the day first and others with the month first"
            )
        if len(days) > 1:
            choices = " or ".join(map(str, sorted(days)))
            example = _pattern_of(text, found, min(self.orders & readings.keys()))
            raise ValueError(f"may be {choices}; {_ADVICE}, as in 'data.time_format={example}'")
        return datetime.combine(days.pop(), clock)


def _exact_numbers(values: pa.StringArray, mark: str) -> np.ndarray:
    """Parses numeric times, with what float64 loses in the imaginary part."""
    try:
        nearest = numbers(values, mark, required=True)
    except BadValue as error:
        advice = f", nor a date; fix it, or {_ADVICE}" if error.cause.endswith("a number") else ""
        raise BadValue(error.index, error.cause + advice) from None
    parsed, long = nearest.astype(np.complex128), pc.binary_length(values).to_numpy() > _EXACT_DIGITS
    whole = long & matches(values, "^[0-9]+$") & (nearest < 2.0**63)
    parsed.imag[whole] = values.filter(whole).cast(pa.int64()).to_numpy() - nearest[whole].astype(np.int64)
    others = np.flatnonzero(long & ~whole)
    for i, text in zip(others.tolist(), values.take(others).to_pylist(), strict=True):
        exact = Decimal(plain_number(text, mark) or nearest[i])
        # Trailing zeros must not set a number apart from its short spelling, which has no remainder.
        if len(exact.normalize().as_tuple().digits) > _EXACT_DIGITS or abs(exact) >= 10**_EXACT_DIGITS:
            parsed.imag[i] = exact - Decimal(nearest[i])
    return parsed


def _is_evident(parts: tuple[str, ...]) -> bool:
    """Returns whether a date's three parts alone show which is the year, the month and the day."""
    named_month = not all(map(str.isdigit, parts))
    return (parts[0].isdigit() and len(parts[0]) == 4) or (named_month and len(parts[2]) == 4)


@lru_cache(maxsize=1 << 14)
def _readings(parts: tuple[str, ...]) -> dict[str, date]:
    """Returns the date that three parts mean in each order in which they are valid."""
    found = {}
    for order in _ORDERS:
        year, month, day = (parts[order.index(letter)] for letter in "ymd")
        named = [i for i, name in enumerate(_MONTHS, 1) if name.startswith(month.lower())]
        with suppress(ValueError):
            full_year = datetime.strptime(year, "%y" if len(year) == 2 else "%Y").year
            found[order] = date(full_year, named[0] if named else int(month), int(day))
    return found


def _clock(text: str) -> time | None:
    """Parses a time of day, with an optional AM or PM and UTC offset. Returns None if it is not one."""
    if not (found := _CLOCK.fullmatch(text)):
        return None
    hour, minute, second, half, offset = found.groups()
    hours = int(hour) % 12 + 12 * (half.lower() == "p") if half and int(hour) <= 12 else int(hour)
    try:
        return time.fromisoformat(f"{hours:02}:{minute}:{second or '00'}{offset or ''}")
    except ValueError:
        return None


def _pattern_of(text: str, found: re.Match[str], order: str) -> str:
    """Returns the `strptime` pattern of `text`, read in `order`, as an example for an error."""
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
