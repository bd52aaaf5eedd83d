"""Cached tables: step time against hit rate, and a table of a billion rows.

`python benchmarks/tiers.py [hit_rates | billion_rows]`; set TMPDIR to a folder on the disk to measure.
"""

import os
import resource
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from timing import heading, milliseconds, ratio, row
from workloads import Ours, Workload, alike, random, zipf

import distembed as de
from distembed_kernels.host import files

ROWS, WIDTH, HOT, CACHE = 500_000, 64, 20_000, 50_000
ROUNDS, STEPS = 3, 8


def drop_page_cache(folder: Path) -> None:
    for path in folder.glob("*.rows"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_cold(folder: Path, rows: int) -> None:
    """The disk's limit: so many random rows of the files, all requested before the first is awaited."""
    paths, size = list(folder.glob("*.rows")), 4 * (WIDTH + 1)
    for path in paths:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
            positions = np.sort(random.integers(path.stat().st_size // size, size=rows // len(paths)))
            files.prefetch_records(file.fileno(), positions, size, 2**20)
            files.transfer(file.fileno(), positions, np.empty((len(positions), size), np.uint8), False)


def seconds_a_step(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return (time.perf_counter() - start) / STEPS


def train(ours: Ours, batches: list[Any], pipelined: bool) -> None:
    for batch in de.pipeline(ours.model, batches) if pipelined else batches:
        ours.step(batch)


def measure(ours: Ours, resident: Ours, workload: Workload, cold: Path | None) -> list[str]:
    """A round is a run of steps, before which the files in the folder `cold` leave the page cache."""
    times: defaultdict[str, list[float]] = defaultdict(list)
    for _ in range(20):
        ours.step(workload.draw())
    for _ in range(ROUNDS):
        for name in ("pipeline", "plain"):
            drawn = [workload.draw() for _ in range(STEPS)]
            batches = [de.KeyedJaggedTensor(workload.keys, ids, lengths=lengths) for ids, lengths, _ in drawn]
            if cold:
                drop_page_cache(cold)
            before = ours.model.stats()
            times[name].append(seconds_a_step(partial(train, ours, batches, name == "pipeline")))
        hits, misses = (ours.model.stats()[key] - before[key] for key in ("cache_hits", "cache_misses"))
        times["resident"].append(seconds_a_step(partial(train, resident, batches, False)))
        if cold:
            drop_page_cache(cold)
            times["disk"].append(
                seconds_a_step(lambda m=misses: [read_cold(cold, m // STEPS) for _ in range(STEPS)])
            )
    return [
        f"{hits / (hits + misses):.1%}",
        milliseconds(times["resident"]),
        *(ratio(times[name], times["resident"]) for name in ("plain", "pipeline")),
        milliseconds(times["pipeline"]),
        milliseconds(times["disk"]) if cold and misses >= 100 * STEPS else "",
    ]


def hit_rates(folder: Path) -> None:
    """Ids are long-tailed over a hot set that fits the cache, but for a share that is uniform over all."""
    base = alike(8, ROWS, WIDTH, 20)
    tiers = {"SSD": de.SSD(folder, CACHE), "Host": de.Host(CACHE)}
    resident = Ours(base)
    models = {name: Ours(base, {"storage": dict.fromkeys(base.keys, tier)}) for name, tier in tiers.items()}
    for start in range(0, ROWS, 2048 * 20):  # every row is written once, so that a miss is a real read
        ids = torch.arange(start, start + 2048 * 20).remainder(ROWS).repeat(8)
        for model in (resident, *models.values()):
            model.step((ids, base.draw()[1]))
    heading(
        "Tier",
        "Page cache",
        "Hits",
        "Resident step",
        "Slower by",
        "In `de.pipeline`",
        "Its step",
        "Disk's limit",
    )
    for cold_share in (0, 0.01, 0.05):

        def mixed(rows: int, count: int, share: float = cold_share) -> np.ndarray:
            hot = zipf(HOT, count) * (rows // HOT)
            return np.where(random.random(count) < share, random.integers(rows, size=count), hot)

        for name, page_cache in (("Host", "-"), ("SSD", "warm"), ("SSD", "cold")):
            if page_cache == "warm":
                for path in folder.glob("*.rows"):
                    path.read_bytes()
            cold = folder if page_cache == "cold" else None
            row(name, page_cache, *measure(models[name], resident, replace(base, ids=mixed), cold))


def billion_rows(folder: Path) -> None:
    def long_tailed(rows: int, count: int) -> np.ndarray:
        return random.zipf(1.05, count) % rows * 7919 % rows

    def size(path: Path) -> str:
        return f"{sum(file.stat().st_blocks * 512 for file in path.rglob('*')) / 1e6:,.0f} MB"

    def timed(name, action):
        start = time.perf_counter()
        result = action()
        row(name, f"{time.perf_counter() - start:.1f} s")
        return result

    heading("1,000,000,000 × 64 on SSD, cache of 500,000", "")
    workload = alike(1, 10**9, 64, 20, ids=long_tailed)
    batches = [workload.draw() for _ in range(101)]
    first = timed("Start", lambda: Ours(workload, {"storage": {"t0": de.SSD(folder / "first", 500_000)}}))
    timed("100 steps of 40,960 ids", lambda: [first.step(batch) for batch in batches[:100]])
    timed("Save", lambda: de.save(folder / "checkpoint", first.model, first.optimizer))
    second = Ours(workload, {"storage": {"t0": de.SSD(folder / "second", 500_000)}})
    timed("Resume", lambda: de.load(folder / "checkpoint", second.model, second.optimizer))
    for model in (first, second):
        model.step(batches[100])
    assert torch.equal(first.lookup(batches[0]), second.lookup(batches[0]))
    row("Rows touched", f"{len(torch.cat([batch[0] for batch in batches]).unique()):,}")
    row("Working files; checkpoint", f"{size(folder / 'second')}; {size(folder / 'checkpoint')}")
    row(
        "Peak process memory, both models",
        f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GiB",
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    for part in (billion_rows, hit_rates):
        if part.__name__ in (sys.argv[1:] or [part.__name__]):
            with tempfile.TemporaryDirectory() as directory:
                part(Path(directory))
