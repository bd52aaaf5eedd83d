"""Sizes, times and lists of ranks as people read them."""

from collections.abc import Iterable
from itertools import groupby


def size(count: float) -> str:
    """Formats a number of bytes, as in `1.5 GiB`."""
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if abs(count) < 1024 or unit == "TiB":
            break
        count /= 1024
    return f"{count:,.0f} {unit}" if unit == "B" or count >= 100 else f"{count:.3g} {unit}"


def duration(seconds: float) -> str:
    """Formats a time in s, ms or us, as in `2.5 ms`."""
    for unit in ("s", "ms", "us"):
        if seconds >= 1 or unit == "us":
            break
        seconds *= 1000
    return f"{seconds:,.0f} {unit}" if seconds >= 100 else f"{round(seconds, 2):.3g} {unit}"


def spans(ranks: Iterable[int], most: int = 6) -> str:
    """Formats ranks as ranges, as in `0-3,6`, and shortens a list of more than `most` ranges."""
    ordered = sorted(set(ranks))
    runs = [
        [rank for _, rank in run] for _, run in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0])
    ]
    words = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return ",".join(words) if len(words) <= most else f"{','.join(words[: most - 2])},... ({len(ordered)})"


def percent(part: float) -> str:
    return f"{part:,.0%}" if part >= 0.01 else "under 1%"


def counted(count: int, noun: str) -> str:
    """Formats a count with its noun in the singular or plural, as in `3 ranks`."""
    return f"{count:,} {noun}{'s' * (count != 1)}"
