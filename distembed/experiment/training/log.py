"""What rank 0 reports: lines and a progress bar on standard error, metrics.jsonl and TensorBoard."""

import json
import sys
from contextlib import ExitStack
from importlib.util import find_spec
from typing import Any

from tqdm import tqdm

from distembed.experiment.errors import ConfigError
from distembed.experiment.folder import RunFolder
from distembed.experiment.job import Job
from distembed.experiment.training.checkpoints import Progress, Schedule


def say(job: Job, line: str) -> None:
    if job.rank == 0:
        tqdm.write(line, file=sys.stderr)


def check_tensorboard() -> None:
    if find_spec("tensorboard") is None:
        raise ConfigError("train.tensorboard needs TensorBoard: pip install tensorboard")


class Log(ExitStack):
    def __init__(
        self, job: Job, folder: RunFolder, progress: Progress, schedule: Schedule, tensorboard: bool
    ) -> None:
        super().__init__()
        self.progress, self.epoch_steps = progress, schedule.epoch_steps
        self.file = self.board = None
        hidden = None if job.rank == 0 else True  # None shows the bar on a terminal only
        bar = tqdm(total=schedule.last_step, initial=progress.step, unit="step", leave=False, disable=hidden)
        self.bar = self.enter_context(bar)
        if job.rank == 0:
            self.file = self.enter_context((folder.path / "metrics.jsonl").open("ab"))
            # Lines written after the checkpoint are about to be written again.
            progress.log_bytes = self.file.truncate(min(progress.log_bytes, self.file.tell()))
            if tensorboard:
                from torch.utils.tensorboard import SummaryWriter

                writer = SummaryWriter(str(folder.path / "tensorboard"), purge_step=progress.step + 1)
                self.board = self.enter_context(writer)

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
            if self.board is not None and isinstance(value, float):
                self.board.add_scalar(f"{split}/{name}", value, step)
