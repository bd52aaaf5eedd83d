"""What rank 0 reports: lines and a progress bar on standard error, metrics.jsonl and TensorBoard."""

import json
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import IO, Any

from tqdm import tqdm

from distembed import files
from distembed.experiment.errors import ConfigError, printable
from distembed.experiment.folder import RunFolder
from distembed.experiment.job import Job
from distembed.experiment.locations import copy_file, copy_folder
from distembed.experiment.training.checkpoints import Progress, Schedule

_UPLOAD_SECONDS = 30


def say(job: Job, line: str) -> None:
    if job.rank == 0:
        tqdm.write(printable(line), file=sys.stderr)


def check_tensorboard() -> None:
    if find_spec("tensorboard") is None:
        raise ConfigError("train.tensorboard needs TensorBoard: pip install tensorboard")


class Log(ExitStack):
    """An object store cannot append, so its logs grow in a temporary folder and are uploaded whole."""

    def __init__(
        self, job: Job, folder: RunFolder, progress: Progress, schedule: Schedule, tensorboard: bool
    ) -> None:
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
        """Brings the run folder's logs up to date."""
        if self.board is not None:
            self.board.flush()
        if files.is_url(self.folder.path):
            self.folder.check_owner()
            copy_folder(self.local, self.folder.path)
        self.flushed_at = time.monotonic()

    def record(self, split: str, **values: Any) -> None:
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
