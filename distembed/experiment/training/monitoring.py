"""What an operator watches: the speed and the tables' counters in each training line, and `train.profile`."""

from __future__ import annotations

import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

from distembed.experiment.folder import RunFolder
from distembed.experiment.job import Job
from distembed.experiment.locations import copy_file
from distembed.tables import find_collections

B = TypeVar("B")
_STEPS_BEFORE_PROFILE = 3  # they compile kernels and fill queues


def table_counters(model: nn.Module) -> Counter[str]:
    """This rank's `stats()`, summed over the model's collections."""
    counters: Counter[str] = Counter()
    collections: Any = find_collections(model).values()
    for collection in dict.fromkeys(collections):
        counters.update(collection.stats())
    return counters


class Meter:
    """Measures the training steps since the last line of the log. Validation and saves are left out."""

    def __init__(self, model: nn.Module, job: Job) -> None:
        self._model, self._job = model, job
        self._rows, self._seconds, self._waited = 0, 0.0, 0.0
        self._counted: Counter[str] = Counter()

    def start(self) -> None:
        self._started_at, self._counters = time.perf_counter(), table_counters(self._model)

    def count(self) -> None:
        """Adds what has happened since `start` or the last `count`, once the device has finished it."""
        now, counters = time.perf_counter(), table_counters(self._model)
        self._seconds += now - self._started_at
        self._counted.update(counters)
        self._counted.subtract(self._counters)
        self._started_at, self._counters = now, counters

    def add_rows(self, rows: int) -> None:
        self._rows += rows

    def waiting_for(self, batches: Iterator[B]) -> B:
        started = time.perf_counter()
        batch = next(batches)
        self._waited += time.perf_counter() - started
        return batch

    def take_evicted(self) -> int:
        """A collective. The ids that have lost their rows since this was last called."""
        evicted, self._counted["evicted"] = self._counted["evicted"], 0
        return sum(self._job.gather(evicted))

    def take_line(self) -> dict[str, float]:
        """A collective. Every rank waits for the slowest, so `data_wait` is the highest of any rank."""
        of_ranks = self._job.gather((min(self._waited / self._seconds, 1.0), self._counted))
        line = {
            "samples_per_second": self._rows / self._seconds,
            "data_wait": max(share for share, _ in of_ranks),
        }
        hits, misses = (
            sum(counted[name] for _, counted in of_ranks) for name in ("cache_hits", "cache_misses")
        )
        if hits + misses:
            line["cache_hit_rate"] = max(hits, 0) / (hits + misses)
        self._rows, self._seconds, self._waited = 0, 0.0, 0.0
        self._counted = Counter(evicted=self._counted["evicted"])
        return line


class Profile:
    """Traces `count` steps of each rank into the run's profile/ folder, as JSON that Perfetto opens."""

    def __init__(self, count: int | None, step: int, last_step: int, folder: RunFolder, job: Job) -> None:
        self._folder, self._job = folder, job
        self._profiler: torch.profiler.profile | None = None
        first = max(step, min(step + _STEPS_BEFORE_PROFILE, last_step - (count or 0)))
        self._steps = range(first, first + (count or 0))

    def before_step(self, step: int) -> None:
        """`step` counts the finished ones, here and in `after_step`."""
        if self._steps and step == self._steps.start:
            self._profiler = torch.profiler.profile()
            self._profiler.start()
        if self._profiler is not None:
            self._span = torch.profiler.record_function(f"step {step + 1}")
            self._span.__enter__()

    def after_step(self, step: int) -> None:
        if self._profiler is not None:
            self._span.__exit__(None, None, None)
            if step == self._steps.stop:
                self.finish()

    def finish(self) -> None:
        """Writes the trace, also of fewer steps than were asked for."""
        if self._profiler is None:
            return
        profiler, self._profiler = self._profiler, None
        profiler.stop()
        name = f"step-{self._steps.start + 1}-rank-{self._job.rank}.json"
        with tempfile.TemporaryDirectory(prefix="distembed-") as scratch:
            profiler.export_chrome_trace(str(trace := Path(scratch, name)))
            copy_file(trace, self._folder.path / "profile" / name)
