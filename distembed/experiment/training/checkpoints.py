"""Saves a run as it goes, keeps the newest checkpoints and the best, and reads them back."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from torch import nn
from torch.optim import Optimizer

import distembed as de
from distembed.errors import CheckpointError
from distembed.experiment.config.schema import CheckpointConfig
from distembed.experiment.errors import ConfigError
from distembed.experiment.folder import RunFolder
from distembed.experiment.job import Job
from distembed.experiment.training.progress import Progress


class Checkpoints:
    def __init__(
        self,
        config: CheckpointConfig,
        folder: RunFolder,
        job: Job,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
    ) -> None:
        self.config, self.folder, self.job = config, folder, job
        self.model, self.optimizers = model, optimizers
        self.pending: tuple[Any, list[list[int]]] | None = None

    def restore(self, rows: dict[str, int]) -> Progress:
        """Loads the newest checkpoint, if there is one."""
        steps = self.job.on_first(self.folder.saved_steps)
        if not steps:
            return Progress(rows)
        path = self.folder.checkpoint(steps[-1])
        try:
            saved = de.load(path, self.model, *self.optimizers)
        except CheckpointError as error:
            if len(steps) == 1:
                raise
            raise CheckpointError(f"{error}; to resume from step {steps[-2]}, remove {path}") from None
        if not isinstance(saved, dict) or saved.get("version") != Progress.version:
            raise CheckpointError(f"{path} holds no training progress of version {Progress.version}")
        if saved["rows"] != rows:
            raise ConfigError(f"cannot resume: the data has {rows} rows, but the run had {saved['rows']}")
        return Progress(**saved)

    def save(self, progress: Progress) -> None:
        self.wait()
        progress.saves = [*progress.saves, [progress.step, progress.best_step]][-self.config.keep :]
        path = self.folder.checkpoint(progress.step)
        handle = de.save(
            path, self.model, *self.optimizers, extra=asdict(progress), asynchronous=self.config.asynchronous
        )
        if self.config.asynchronous:
            self.pending = handle, progress.saves
        else:
            self.publish(progress.saves, progress.best_step)

    def wait(self) -> None:
        if self.pending is not None:
            (handle, saves), self.pending = self.pending, None
            handle.result()
            self.publish(saves, saves[-1][1])

    def publish(self, saves: list[list[int]], best_step: int) -> None:
        """Older checkpoints go only now that the new one is whole. Each that stays keeps the best it knew."""
        self.job.on_first(lambda: self.folder.keep_only({step for pair in saves for step in pair}, best_step))
