"""Cached tables: step time against hit rate, and a table of a billion rows.

`python benchmarks/tiers.py [hit_rates | billion_rows]`; set TMPDIR to a folder on the disk to measure.
"""

import os
import resource
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from timing import heading, milliseconds, race, ratio, row
from workloads import Ours, alike, random, zipf

import distembed as de

ROWS, HOT, CACHE = 500_000, 20_000, 50_000


def drop_page_cache(folder: Path) -> None:
    for path in folder.glob("*.rows"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def hit_rates(folder: Path) -> None:
    """Ids are long-tailed over a hot set that fits the cache, but for a share that is uniform over all."""
    base = alike(8, ROWS, 64, 20)
    tiers = {"SSD": de.SSD(folder, CACHE), "Host": de.Host(CACHE)}
    resident = Ours(base)
    models = {name: Ours(base, {"storage": dict.fromkeys(base.keys, tier)}) for name, tier in tiers.items()}
    for start in range(0, ROWS, 2048 * 20):  # every row is written once, so that a miss is a real read
        ids = torch.arange(start, start + 2048 * 20).remainder(ROWS).repeat(8)
        for model in (resident, *models.values()):
            model.step((ids, base.draw()[1]))
    heading("Tier", "Page cache", "Hits", "Step", "Resident step", "Slower by")
    for name, page_cache in (("SSD", "warm"), ("Host", "-"), ("SSD", "cold")):
        for cold_share in (0, 0.01, 0.05, 0.2):

            def mixed(rows: int, count: int, share: float = cold_share) -> np.ndarray:
                hot = zipf(HOT, count) * (rows // HOT)
                return np.where(random.random(count) < share, random.integers(rows, size=count), hot)

            def draw(workload=replace(base, ids=mixed), cold=page_cache == "cold"):  # noqa: B008
                if cold:
                    drop_page_cache(folder)
                return workload.draw()

            ours = models[name]
            for _ in range(30):
                ours.step(replace(base, ids=mixed).draw())
            before = ours.model.stats()
            times = race([ours.step, resident.step], draw, 5 if page_cache == "cold" else 15)
            hits, misses = (ours.model.stats()[key] - before[key] for key in ("cache_hits", "cache_misses"))
            row(name, page_cache, f"{hits / (hits + misses):.1%}", *map(milliseconds, times), ratio(*times))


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
