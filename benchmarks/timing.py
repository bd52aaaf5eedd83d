"""The method that the benchmarks share: contestants take turns on a fresh input, and warm-ups are dropped."""

import ctypes
import gc
import os
import re
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

WARM_UPS, BUILDS = 3, int(os.environ.get("BENCHMARK_BUILDS", 3))
# One thread's CPU time is steadier than the wall clock on a busy machine, but it misses other threads' work.
CLOCK = time.thread_time if os.environ.get("BENCHMARK_CPU_TIME") else time.perf_counter


def race(
    contestants: Sequence[Callable[[Any], object]],
    draw: Callable[[], Any],
    rounds: int,
    line_up: Callable[[], object] = lambda: None,
) -> list[list[float]]:
    """Each contestant's seconds per round. The order rotates, so nobody always finds the input in cache."""
    times: list[list[float]] = [[] for _ in contestants]
    for number in range(WARM_UPS + rounds):
        drawn = draw()
        for turn in range(len(contestants)):
            who = (number + turn) % len(contestants)
            line_up()
            start = CLOCK()
            contestants[who](drawn)
            times[who].append(CLOCK() - start)
    return [each[WARM_UPS:] for each in times]


def pooled(measure: Callable[[], list[list[float]]], builds: int = BUILDS) -> list[list[float]]:
    """The rounds of several calls that each build their tables anew. On a virtual machine, where a table
    lands in memory can change its speed severalfold."""
    results = []
    for _ in range(builds):
        gc.collect()  # the last build's tables
        results.append(measure())
    return [[time for times in each for time in times] for each in zip(*results, strict=True)]


def resident_bytes() -> int:
    """The process's resident memory, less what malloc holds free. Linux only."""
    ctypes.CDLL(None).malloc_trim(0)
    return 1024 * int(re.findall(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def peak_growth(call: Callable[[], object]) -> str:
    """How far the call takes the process's resident memory above where it was. Linux only."""

    def peak() -> int:
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    ctypes.CDLL(None).malloc_trim(0)  # or freed memory would hide the call's
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = peak()
    call()
    return f"{(peak() - before) / 1e6:,.0f} MB"


def milliseconds(times: Sequence[float]) -> str:
    median = statistics.median(times) * 1e3
    return f"{median:.0f} ms" if median >= 100 else f"{median:.3g} ms"


def quartiles(above: Sequence[float], below: Sequence[float]) -> list[float]:
    return statistics.quantiles(a / b for a, b in zip(above, below, strict=True))


def ratio(above: Sequence[float], below: Sequence[float]) -> str:
    """The median of the rounds' ratios, with its quartiles."""
    low, middle, high = quartiles(above, below)
    return f"{middle:.2f}× ({low:.2f}–{high:.2f})"


def heading(*cells: str) -> None:
    print()
    row(*cells)
    print("|---" * len(cells) + "|")


def row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
