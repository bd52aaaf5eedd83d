"""A run's progress and checkpoints: when to validate and save, what to keep, and reading them back."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field

from torch import nn
from torch.optim import Optimizer

import distembed as de
from distembed import CheckpointError
from distembed.checkpoint import verify
from distembed.checkpoint.saving import Saving
from distembed.experiment.config import Config
from distembed.experiment.config.schema import CheckpointConfig
from distembed.experiment.errors import ConfigError
from distembed.experiment.tasks.metrics import Metrics
from distembed.experiment.training.run_folder import RunFolder
from distembed.files import Location, exists
from distembed.job import Job


@dataclass
class Progress:
    """The trainer's own state in a checkpoint. Its `step` also gives the position in the data."""

    rows: dict[str, int]  # by split
    version: int = 2
    step: int = 0
    best_step: int = 0
    best: Metrics = field(default_factory=dict)  # of the validation at `best_step`
    stale: int = 0  # validations since the best one
    loss_sum: float = 0  # since the last logged step
    loss_rows: int = 0
    timed_seconds: float = 0  # with `timed_rows`, gives the summary's throughput
    timed_rows: int = 0
    evicted: int = 0  # since the last logged step
    validation_due: bool = False  # SIGTERM came before this step's validation had ended
    log_bytes: int = 0  # the size of metrics.jsonl at this step
    saves: list[list[int]] = field(default_factory=list)  # [step, best step so far] of each kept checkpoint


class Schedule:
    """The steps at which a run validates, saves and ends."""

    def __init__(self, config: Config, num_samples: int, batch_size: int, validations_per_epoch: int) -> None:
        self.epoch_steps, self.validations_per_epoch = -(-num_samples // batch_size), validations_per_epoch
        self.planned_steps = self.epoch_steps * config.train.epochs
        self.last_step = min(self.planned_steps, config.train.max_steps or self.planned_steps)
        self.eval_every, self.save_every = config.train.eval_every, config.checkpoint.every

    def next_validation(self, step: int) -> int:
        """Returns the first step after `step` at which validation is due."""
        if self.eval_every is not None:
            return _next_multiple(step, self.eval_every)
        parts = step * self.validations_per_epoch // self.epoch_steps + 1
        return -(-parts * self.epoch_steps // self.validations_per_epoch)

    def validates(self, step: int) -> bool:
        """Returns whether validation is due at `step`."""
        return self.next_validation(step - 1) == step

    def next_save(self, step: int) -> int:
        """Returns the next step to save at: the next periodic save, validation or the last step."""
        periodic = _next_multiple(step, self.save_every) if self.save_every else self.last_step
        return min(periodic, self.next_validation(step), self.last_step)


def _next_multiple(step: int, period: int) -> int:
    return (step // period + 1) * period


class Checkpoints:
    """Saves and restores a run's checkpoints, and removes those that are no longer needed."""

    def __init__(
        self,
        config: CheckpointConfig,
        folder: RunFolder,
        job: Job,
        model: nn.Module,
        optimizer: Optimizer,
        loaded_from: Location | None,
    ) -> None:
        """`loaded_from` is the checkpoint, if any, that an incremental first save may build on."""
        self.config, self.folder, self.job = config, folder, job
        self.model, self.optimizer = model, optimizer
        self.last = loaded_from  # the checkpoint that the model last saved or loaded
        self.pending: tuple[Saving, list[list[int]]] | None = None

    def restore(self, rows_by_split: dict[str, int]) -> Progress:
        """Loads the newest checkpoint and returns its progress, or returns a fresh one if there is none.

        Raises `ConfigError` if the checkpoint's row counts differ from `rows_by_split`.
        """
        steps = self.job.on_first(self.folder.saved_steps)
        if not steps:
            return Progress(rows_by_split)
        path = self.last = self.folder.checkpoint(steps[-1])
        try:
            saved = de.load(path, self.model, self.optimizer)
        except CheckpointError as error:
            whole = self.job.on_first(lambda: next(filter(self._is_intact, reversed(steps[:-1])), None))
            if whole is None:
                raise
            later = " and ".join(str(self.folder.checkpoint(step)) for step in steps if step > whole)
            raise CheckpointError(f"{error}; to resume from step {whole}, remove {later}") from None
        if not isinstance(saved, dict) or saved.get("version") not in (1, Progress.version):
            raise CheckpointError(f"{path} holds no training progress of version 1 or {Progress.version}")
        if saved.pop("version") == 1:
            best = {"auc": saved.pop("best_auc"), "logloss": saved.pop("best_logloss")}
            saved["best"] = {} if best["logloss"] is None else best
        if saved["rows"] != rows_by_split:
            raise ConfigError(
                f"cannot resume: the data has {rows_by_split} rows, but the run had {saved['rows']}"
            )
        return Progress(**saved)

    def _is_intact(self, step: int) -> bool:
        """Returns whether the checkpoint of `step` passes `verify`. Incremental ones may share damage."""
        try:
            verify(self.folder.checkpoint(step))
        except CheckpointError:
            return False
        return True

    def save(self, progress: Progress) -> None:
        """Saves the model, optimizer and `progress`, and prunes old checkpoints once the save is done."""
        self.wait()
        self.job.on_first(self.folder.check_owner)
        progress.saves = [*progress.saves, [progress.step, progress.best_step]][-self.config.keep :]
        path, last = self.folder.checkpoint(progress.step), self.last
        # Yesterday's run may have been removed since this one started from it.
        builds_on_last = (
            self.config.incremental and last is not None and self.job.on_first(lambda: exists(last))
        )
        handle = de.save(
            path,
            self.model,
            self.optimizer,
            extra=asdict(progress),
            asynchronous=self.config.asynchronous,
            since=last if builds_on_last else None,
        )
        self.last = path
        if handle is not None:
            self.pending = handle, progress.saves
        else:
            self.prune(progress.saves, progress.best_step)

    def wait(self) -> None:
        """Waits for any asynchronous save that is under way, and then prunes old checkpoints."""
        if self.pending is not None:
            (handle, saves), self.pending = self.pending, None
            handle.result()
            self.prune(saves, saves[-1][1])

    def prune(self, saves: list[list[int]], best_step: int) -> None:
        """Records `best_step` in run.json, and deletes every checkpoint whose step is not in `saves`.

        `saves` holds `[step, best step at that time]` for each recent save.
        """
        self.job.on_first(lambda: self.folder.keep_only({step for pair in saves for step in pair}, best_step))
