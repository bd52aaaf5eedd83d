"""What a run reports: lines on standard error, metrics.jsonl, TensorBoard, speed, counters and traces."""

from __future__ import annotations

import json
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import IO, Any, TypeVar

import torch
from torch import nn
from tqdm import tqdm

from distembed import files
from distembed.experiment.errors import ConfigError
from distembed.experiment.locations import copy_file, copy_folder
from distembed.experiment.training.checkpoints import Progress, Schedule
from distembed.experiment.training.run_folder import RunFolder
from distembed.job import Job, printable
from distembed.tables import find_collections

_UPLOAD_SECONDS = 30
B = TypeVar("B")
_STEPS_BEFORE_PROFILE = 3  # they compile kernels and fill queues


def say(job: Job, line: str) -> None:
    """Prints a line on standard error from rank 0, above the progress bar."""
    if job.rank == 0:
        tqdm.write(printable(line), file=sys.stderr)


def check_tensorboard() -> None:
    """Raises `ConfigError` if TensorBoard is not installed."""
    if find_spec("tensorboard") is None:
        raise ConfigError("train.tensorboard needs TensorBoard: pip install tensorboard")


class Log(ExitStack):
    """Rank 0's metrics.jsonl, TensorBoard events and progress bar.

    An object store cannot append, so there the logs grow in a temporary folder and are uploaded whole.
    """

    def __init__(
        self, job: Job, folder: RunFolder, progress: Progress, schedule: Schedule, tensorboard: bool
    ) -> None:
        """Starts the progress bar, and on rank 0 opens metrics.jsonl and any TensorBoard writer."""
        super().__init__()
        self.progress, self.epoch_steps = progress, schedule.epoch_steps
        self.folder, self.flushed_at = folder, time.monotonic()
        self.file: IO[bytes] | None = None
        self.board = None
        hidden = None if job.rank == 0 else True  # None shows the bar on a terminal only
        bar = tqdm(total=schedule.last_step, initial=progress.step, unit="step", leave=False, disable=hidden)
        self.bar = self.enter_context(bar)
        if job.rank == 0:
            self._open(tensorboard)

    def _open(self, tensorboard: bool) -> None:
        """Opens metrics.jsonl for appending, truncated to the last checkpoint, and TensorBoard if asked."""
        run = self.folder.path
        self.local = run if isinstance(run, Path) else Path(self.enter_context(tempfile.TemporaryDirectory()))
        # Also a local file is copied, since it may be a hard link that another folder shares.
        if files.exists(run / "metrics.jsonl"):
            copy_file(run / "metrics.jsonl", self.local / "metrics.jsonl")
        self.file = self.enter_context((self.local / "metrics.jsonl").open("ab"))
        # Lines written after the checkpoint are about to be written again.
        self.progress.log_bytes = self.file.truncate(min(self.progress.log_bytes, self.file.tell()))
        if tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            writer = SummaryWriter(str(self.local / "tensorboard"), purge_step=self.progress.step + 1)
            self.board = self.enter_context(writer)

    def flush(self) -> None:
        """Flushes TensorBoard, and uploads the logs if the run folder is in an object store."""
        if self.board is not None:
            self.board.flush()
        if files.is_url(self.folder.path):
            self.folder.check_owner()
            copy_folder(self.local, self.folder.path)
        self.flushed_at = time.monotonic()

    def record(self, split: str, **values: float | None) -> None:
        """Appends a line of metrics for the current step."""
        if self.file is None:
            return
        step = self.progress.step
        line = {"step": step, "epoch": round(step / self.epoch_steps, 4), "split": split, **values}
        self.progress.log_bytes += self.file.write(json.dumps(line).encode() + b"\n")
        self.file.flush()
        if "loss" in values:
            self.bar.set_postfix(loss=f"{values['loss']:.4f}", refresh=False)
        for name, value in values.items():
            if self.board is not None and (isinstance(value, float) or name == "evicted"):
                self.board.add_scalar(f"{split}/{name}", value, step)
        if time.monotonic() - self.flushed_at > _UPLOAD_SECONDS:
            with suppress(OSError, ConfigError):  # the next save tries again, and fails on every rank
                self.flush()


def table_counters(model: nn.Module) -> Counter[str]:
    """Returns this rank's `stats()`, summed over the model's collections."""
    counters: Counter[str] = Counter()
    collections: Any = find_collections(model).values()
    for collection in dict.fromkeys(collections):
        counters.update(collection.stats())
    return counters


class Meter:
    """Measures throughput and the tables' `stats()` counters between log lines, over training steps only."""

    def __init__(self, model: nn.Module, job: Job) -> None:
        self._model, self._job = model, job
        self._rows, self._seconds, self._waited = 0, 0.0, 0.0
        self._counted: Counter[str] = Counter()

    def start(self) -> None:
        """Snapshots the time and the tables' counters, for `accumulate` to measure from."""
        self._started_at, self._counters = time.perf_counter(), table_counters(self._model)

    def accumulate(self) -> None:
        """Adds the time and counter increments since the last snapshot to the totals, and takes a new one.

        The device must have finished its work.
        """
        now, counters = time.perf_counter(), table_counters(self._model)
        self._seconds += now - self._started_at
        self._counted.update(counters)
        self._counted.subtract(self._counters)
        self._started_at, self._counters = now, counters

    def add_rows(self, rows: int) -> None:
        self._rows += rows

    def timed_next(self, batches: Iterator[B]) -> B:
        """Returns `next(batches)`, and adds the time that it took to the time spent waiting for data."""
        started = time.perf_counter()
        batch = next(batches)
        self._waited += time.perf_counter() - started
        return batch

    def take_evicted(self) -> int:
        """Returns how many ids all ranks have evicted since the last call. Collective."""
        evicted, self._counted["evicted"] = self._counted["evicted"], 0
        return sum(self._job.gather(evicted))

    def take_metrics(self) -> dict[str, float]:
        """Returns and resets `samples_per_second`, `data_wait` and any `cache_hit_rate`. Collective.

        `data_wait` is the share of the time that the slowest rank waited for batches.
        """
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
    """Traces some steps of each rank into the run's profile/ folder, as JSON that Perfetto opens."""

    def __init__(self, num_steps: int | None, step: int, last_step: int, folder: RunFolder, job: Job) -> None:
        """Schedules `num_steps` steps (None: no trace), from a few after `step` if the run is that long."""
        self._folder, self._job = folder, job
        self._profiler: torch.profiler.profile | None = None
        first = max(step, min(step + _STEPS_BEFORE_PROFILE, last_step - (num_steps or 0)))
        self._steps = range(first, first + (num_steps or 0))

    def before_step(self, step: int) -> None:
        """Starts the profiler when due, and opens the step's span. `step` counts the finished steps."""
        if self._steps and step == self._steps.start:
            self._profiler = torch.profiler.profile()
            self._profiler.start()
        if self._profiler is not None:
            self._span = torch.profiler.record_function(f"step {step + 1}")
            self._span.__enter__()

    def after_step(self, step: int) -> None:
        """Closes the step's span, and writes the trace after the last profiled step."""
        if self._profiler is not None:
            self._span.__exit__(None, None, None)
            if step == self._steps.stop:
                self.finish()

    def finish(self) -> None:
        """Stops the profiler, if it is running, and writes the trace of the steps so far."""
        if self._profiler is None:
            return
        profiler, self._profiler = self._profiler, None
        profiler.stop()
        name = f"step-{self._steps.start + 1}-rank-{self._job.rank}.json"
        with tempfile.TemporaryDirectory(prefix="distembed-") as scratch:
            profiler.export_chrome_trace(str(trace := Path(scratch, name)))
            copy_file(trace, self._folder.path / "profile" / name)
