"""The training loop. It takes the same steps at any world size, and wherever it was interrupted."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from itertools import count, islice
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import distembed as de
from distembed.experiment.errors import ConfigError
from distembed.experiment.evaluation import Metrics, describe
from distembed.experiment.folder import RunFolder
from distembed.experiment.job import Job
from distembed.experiment.model_setup import batch_size_for
from distembed.experiment.optimizers import Optimizers
from distembed.experiment.tasks import Task
from distembed.experiment.training.checkpoints import Checkpoints, Progress, Schedule
from distembed.experiment.training.log import Log, say
from distembed.files import Location
from distembed.planning.formatting import counted

if TYPE_CHECKING:
    from distembed.experiment.data import Dataset

_FEW_STEPS = 8  # per epoch: the batch size was probably chosen for a larger file


class Trainer:
    progress: Progress
    log: Log

    def __init__(self, task: Task, job: Job, dataset: Dataset, model: nn.Module) -> None:
        self.task, self.job, self.dataset, self.model = task, job, dataset, model
        config = self.config = task.config
        self.batch_size = batch_size_for(task, dataset)
        self.schedule = Schedule(config, task.samples(dataset), self.batch_size, task.validations_per_epoch)
        self.optimizers = Optimizers(config.optimizer, model, self.schedule.planned_steps)
        self.parallel = (
            model if job.group is None else DistributedDataParallel(model, process_group=job.group)
        )
        # This rank's loss that `progress` has not counted yet.
        self.loss_sum = torch.zeros((), dtype=torch.float64, device=job.device)
        self._started_from: Location | None = None

    def start_from(self, checkpoint: Location) -> None:
        """Takes over another run's weights and optimizer state, but not its progress."""
        say(self.job, f"starting from {checkpoint}")
        steps = self.schedule.epoch_steps
        if steps < _FEW_STEPS and self.config.train.batch_size:
            say(
                self.job,
                f"at train.batch_size={self.batch_size}, an epoch has only {counted(steps, 'step')}; "
                "train.batch_size=null chooses a size for this data",
            )
        try:
            de.load(checkpoint, self.model, self.optimizers.combined, resize=True)
        except de.CheckpointError as error:
            _explain_full_table(error)
            raise
        self._started_from = checkpoint

    def run(self, folder: RunFolder) -> Metrics:
        """Trains on from the folder's newest checkpoint, then scores the best one on the test rows."""
        checkpoints = Checkpoints(
            self.config.checkpoint, folder, self.job, self.model, self.optimizers.combined, self._started_from
        )
        progress = self.progress = checkpoints.restore(self.dataset.rows)
        if progress.step:
            say(self.job, f"resuming from step {progress.step:,}")
        with Log(self.job, folder, progress, self.schedule, self.config.train.tensorboard) as self.log:
            try:
                self._train(checkpoints)
            except de.InputError as error:
                _explain_full_table(error)
                raise
            # After the last save, so that a longer run resumed from it chooses as an unbroken one would.
            if not self.schedule.validates(progress.step):
                self._validate()
            checkpoints.publish(progress.saves, progress.best_step)
            if progress.best_step != progress.step:
                de.load(folder.checkpoint(progress.best_step), self.model)
            scores = self._score("test")
            self.job.on_first(self.log.flush)
            return scores

    @property
    def _finished(self) -> bool:
        patience = self.config.train.patience or math.inf
        return self.progress.step >= self.schedule.last_step or self.progress.stale >= patience

    def _train(self, checkpoints: Checkpoints) -> None:
        progress, batches = self.progress, self._batches()
        first_step = progress.step
        while not self._finished:
            stop = self.schedule.next_save(progress.step)
            if progress.step == first_step:  # it compiles kernels, so it is timed only if it is the whole run
                self._take(islice(batches, 1), timed=self.schedule.last_step == 1)
            self._take(islice(batches, stop - progress.step), timed=True)
            if self.schedule.validates(stop):
                self._validate()
            progress.best_step = progress.best_step if progress.best else stop
            self.job.on_first(self.log.flush)
            checkpoints.save(progress)
        checkpoints.wait()
        if progress.step < self.schedule.last_step:
            say(self.job, f"stopping early: {progress.stale} validations without a gain (train.patience)")

    def _batches(self) -> Iterator[Any]:
        first_epoch, start = divmod(self.progress.step, self.schedule.epoch_steps)
        for epoch in count(first_epoch):
            yield from self.task.batches(self.dataset, self.batch_size, self.job, epoch, start)
            start = 0

    def _take(self, batches: Iterator[Any], timed: bool) -> None:
        """Trains on `batches`. The pipeline stops at their end, so none is in flight during a save."""
        progress, started, rows = self.progress, time.perf_counter(), 0
        self.model.train()
        for batch in self.task.on_device(self.model, batches, self.job):
            self._step(batch)
            rows += batch.global_rows
            self.log.bar.update()
            if progress.step % self.config.train.log_every == 0:
                self._count_loss()
                rate = self.optimizers.tables.param_groups[0]["lr"]
                self.log.record("train", loss=progress.loss_sum / progress.loss_rows, lr=rate)
                progress.loss_sum = progress.loss_rows = 0
        self._count_loss()  # also waits for the device
        if timed:
            progress.timed_seconds += time.perf_counter() - started
            progress.timed_rows += rows

    def _step(self, batch: Any) -> None:
        self.job.seed(self.config.seed, self.progress.step)  # for dropout
        self.optimizers.set_rates(self.progress.step)
        loss = self.task.loss(self.parallel, batch)
        # Gradients are averaged over ranks, so this is the global batch's mean however unevenly it is shared.
        (loss * (self.job.world_size / batch.global_rows)).backward()
        self.optimizers.step()
        self.loss_sum += loss.detach()
        self.progress.loss_rows += batch.global_rows
        self.progress.step += 1

    def _count_loss(self) -> None:
        self.progress.loss_sum += self._finite(self.job.total(self.loss_sum).item())
        self.loss_sum.zero_()

    def _finite(self, loss: float) -> float:
        if not math.isfinite(loss):
            raise ConfigError(
                f"the loss is {loss} by step {self.progress.step}; "
                "lower optimizer.tables.lr and optimizer.dense.lr, or set optimizer.max_grad_norm"
            )
        return loss

    def _validate(self) -> None:
        progress = self.progress
        if not self.dataset.rows["validation"]:
            return
        metrics, goal = self._score("validation"), self.task.goal
        if (value := metrics.get(goal)) is None:
            raise ConfigError(
                f"the validation rows give no {goal} to choose a checkpoint by, only {describe(metrics)}; "
                "to train without them, set data.validation_fraction=0"
            )
        progress.stale += 1
        best = progress.best.get(goal)
        if best is None or (value > best if self.task.higher_is_better else value < best):
            progress.best_step, progress.best, progress.stale = progress.step, metrics, 0
        where = f"epoch {progress.step / self.schedule.epoch_steps:.2f}, step {progress.step:,}"
        say(self.job, f"{where}: validation {describe(metrics)}{'' if progress.stale else ' (best)'}")

    @torch.no_grad()
    def _score(self, split: str) -> Metrics:
        metrics = self.task.evaluate(self.model.eval(), self.dataset, split, self.batch_size, self.job)
        self._finite(metrics.get(self.task.goal) or 0)
        self.log.record(split, **metrics)
        return metrics


def _explain_full_table(error: Exception) -> None:
    if "find no room" in str(error):
        cause = str(error).partition(". ")[0]  # its advice is for callers of the library
        advice = "start a new run with more rows in data.table_rows, or with model.dynamic.evict=lru"
        raise ConfigError(f"{cause}; {advice}") from None
