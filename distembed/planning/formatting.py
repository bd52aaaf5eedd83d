"""Sizes, times and lists of ranks as people read them."""

from collections.abc import Iterable
from itertools import groupby


def size(num_bytes: float) -> str:
    """Formats a number of bytes, as in `1.5 GiB`."""
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if abs(num_bytes) < 1024 or unit == "TiB":
            break
        num_bytes /= 1024
    return f"{num_bytes:,.0f} {unit}" if unit == "B" or num_bytes >= 100 else f"{num_bytes:.3g} {unit}"


def duration(seconds: float) -> str:
    """Formats a time in s, ms or us, as in `2.5 ms`."""
    for unit in ("s", "ms", "us"):
        if seconds >= 1 or unit == "us":
            break
        seconds *= 1000
    return f"{seconds:,.0f} {unit}" if seconds >= 100 else f"{round(seconds, 2):.3g} {unit}"


def spans(ranks: Iterable[int], max_ranges: int = 6) -> str:
    """Formats ranks as ranges, as in `0-3,6`, and shortens a list of more than `max_ranges` ranges."""
    ordered = sorted(set(ranks))
    runs = [
        [rank for _, rank in run] for _, run in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0])
    ]
    words = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return (
        ",".join(words)
        if len(words) <= max_ranges
        else f"{','.join(words[: max_ranges - 2])},... ({len(ordered)})"
    )


def percent(fraction: float) -> str:
    return f"{fraction:,.0%}" if fraction >= 0.01 else "under 1%"


def counted(count: int, noun: str) -> str:
    """Formats a count with its noun in the singular or plural, as in `3 ranks`."""
    return f"{count:,} {noun}{'s' * (count != 1)}"
