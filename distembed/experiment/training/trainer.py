"""The training loop. It takes the same steps at any world size, and wherever it was interrupted."""

from __future__ import annotations

import math
import time
import warnings
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, suppress
from itertools import count
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import distembed as de
from distembed.experiment.errors import ConfigError, counted
from distembed.experiment.tasks import Ranking, Task
from distembed.experiment.tasks.metrics import Metrics, describe
from distembed.experiment.tasks.task import TaskBatch
from distembed.experiment.training.checkpoints import Checkpoints, Progress, Schedule
from distembed.experiment.training.interruption import Interruptions, Reason
from distembed.experiment.training.model_setup import batch_size_for
from distembed.experiment.training.monitoring import Log, Meter, Profile, say
from distembed.experiment.training.optimizers import Optimizers
from distembed.experiment.training.run_folder import RunFolder
from distembed.files import Location
from distembed.job import Job, Terminated, one_line
from distembed.tables import find_collections

if TYPE_CHECKING:
    from distembed.experiment.data import Dataset

_FEW_STEPS = 8  # per epoch: the batch size was probably chosen for a larger file


class _Terminating(Exception):
    """Raised on every rank to leave the training loop after a SIGTERM."""


class Trainer:
    """Trains a sharded model on a task's dataset, with validation, early stopping and checkpoints."""

    progress: Progress
    log: Log

    def __init__(self, task: Task, job: Job, dataset: Dataset, model: nn.Module) -> None:
        self.task, self.job, self.dataset, self.model = task, job, dataset, model
        config = self.config = task.config
        self.batch_size = batch_size_for(task, dataset)
        self.schedule = Schedule(config, task.samples(dataset), self.batch_size, task.validations_per_epoch)
        if config.train.capture and isinstance(task, Ranking):
            raise ConfigError(
                f"train.capture needs batches of one shape, but those of the task {task.kind} differ in "
                "their number of items; drop it"
            )
        captures = config.train.capture and job.device.type != "cpu"
        self.optimizers = Optimizers(config.optimizer, model, self.schedule.planned_steps, captures)
        self.parallel = (
            model if job.world_size == 1 else DistributedDataParallel(model, process_group=job.group)
        )
        # This rank's loss that `progress` has not counted yet.
        self.loss_sum = torch.zeros((), dtype=torch.float64, device=job.device)
        try:
            self._captured = (
                de.capture(self._forward_backward_update, model, self.optimizers.combined)
                if captures
                else None
            )
        except RuntimeError as error:
            raise ConfigError(f"train.capture: {error}") from None
        self._started_from: Location | None = None
        self._meter = Meter(model, job)
        self._evicts = any(
            table.dynamic for each in find_collections(model).values() for table in each.configs
        )
        if dataset.stream is not None:
            dataset.stream.defers_faults = job.world_size > 1

    def start_from(self, checkpoint: Location, strict: bool = True) -> None:
        """Loads the weights and optimizer state of another run's checkpoint, but not its step count.

        Without `strict`, tables and layers that are new or have another shape keep their initial values.
        """
        say(self.job, f"starting from {checkpoint}")
        steps = self.schedule.epoch_steps
        if steps < _FEW_STEPS and self.config.train.batch_size:
            say(
                self.job,
                f"at train.batch_size={self.batch_size}, an epoch has only {counted(steps, 'step')}; "
                "train.batch_size=null chooses a size for this data",
            )
        try:
            with warnings.catch_warnings(record=True) as left_as_built:
                warnings.simplefilter("always")
                de.load(checkpoint, self.model, self.optimizers.combined, resize=True, strict=strict)
        except de.CheckpointError as error:
            _explain_full_table(error)
            raise
        for warning in left_as_built:
            say(self.job, one_line(warning.message))
        self._started_from = checkpoint

    def run(self, folder: RunFolder) -> Metrics:
        """Trains, resuming from the folder's newest checkpoint, and returns the best one's test metrics.

        On SIGTERM it saves a checkpoint and raises `Terminated`.
        """
        checkpoints = Checkpoints(
            self.config.checkpoint, folder, self.job, self.model, self.optimizers.combined, self._started_from
        )
        progress = self.progress = checkpoints.restore(self.dataset.rows)
        if progress.step:
            say(self.job, f"resuming from step {progress.step:,}")
        self._saved_step = progress.step
        self._interruptions = Interruptions(
            self.job, self.config.checkpoint.every_minutes, self._has_data_error
        )
        self._profile = Profile(
            self.config.train.profile, progress.step, self.schedule.last_step, folder, self.job
        )
        log = Log(self.job, folder, progress, self.schedule, self.config.train.tensorboard)
        with log as self.log, self._interruptions:
            with suppress(_Terminating):
                return self._train_and_test(checkpoints, folder)
            self._save(checkpoints)
            checkpoints.wait()
        say(self.job, f"SIGTERM: saved step {progress.step:,}; to go on, add resume=true")
        self.job.gather(None)  # the first rank to exit makes its launcher end the others
        raise Terminated

    def _train_and_test(self, checkpoints: Checkpoints, folder: RunFolder) -> Metrics:
        """Trains to the end, loads the best checkpoint, and returns its metrics on the test rows."""
        progress = self.progress
        try:
            self._train(checkpoints)
        except de.InputError as error:
            _explain_full_table(error)
            raise
        finally:
            self._profile.finish()
        # After the last save, so that a longer run resumed from it chooses as an unbroken one would.
        if not self.schedule.validates(progress.step):
            self._validate()
        checkpoints.prune(progress.saves, progress.best_step)
        if progress.best_step != progress.step:
            de.load(folder.checkpoint(progress.best_step), self.model)
        scores = self._score("test")
        self.job.on_first(self.log.flush)
        return scores

    @property
    def _finished(self) -> bool:
        """Whether the last step has been reached, or early stopping has run out of patience."""
        patience = self.config.train.patience or math.inf
        return self.progress.step >= self.schedule.last_step or self.progress.stale >= patience

    def _train(self, checkpoints: Checkpoints) -> None:
        """Runs the training loop until it is finished, validating and saving on schedule."""
        progress, first_step = self.progress, self.progress.step
        if progress.validation_due:
            self._validate()
        with closing(self._batches()) as batches:
            while not self._finished:
                stop = self.schedule.next_save(progress.step)
                # The first step compiles kernels, so it is timed only if it is the whole run.
                if progress.step == first_step:
                    self._train_steps(batches, 1, timed=self.schedule.last_step == 1)
                self._train_steps(batches, stop - progress.step, timed=True)
                if progress.validation_due:
                    self._validate()
                self._save(checkpoints)
        checkpoints.wait()
        if self._captured is not None:
            steps = self._captured.stats()
            say(self.job, f"train.capture: {steps['replays']:,} replayed, {steps['eager_steps']:,} eager")
        if progress.step < self.schedule.last_step:
            say(self.job, f"stopping early: {progress.stale} validations without a gain (train.patience)")

    def _save(self, checkpoints: Checkpoints) -> None:
        """Flushes the logs and saves a checkpoint, unless this step has been saved already."""
        progress = self.progress
        if progress.step != self._saved_step:  # a resumed run may pause again before its first step
            progress.best_step = progress.best_step if progress.best else progress.step
            self.job.on_first(self.log.flush)
            checkpoints.save(progress)
            self._saved_step = progress.step
        self._interruptions.reset()

    def _batches(self) -> Generator[TaskBatch, None, None]:
        """Yields this rank's training batches from the current step on, epoch after epoch."""
        first_epoch, start = divmod(self.progress.step, self.schedule.epoch_steps)
        for epoch in count(first_epoch):
            yield from self.task.batches(self.dataset, self.batch_size, self.job, epoch, start)
            start = 0

    def _train_steps(self, batches: Iterator[TaskBatch], num_steps: int, timed: bool) -> None:
        """Trains for `num_steps` steps, or until an interruption, and leaves no batch prefetched.

        With `timed`, the steps count towards the summary's throughput. Raises `_Terminating` after SIGTERM.
        """
        progress, meter, started, rows = self.progress, self._meter, time.perf_counter(), 0
        if not num_steps or self._interruptions.reason:
            return

        def until_interrupted() -> Iterator[TaskBatch]:
            """Yields up to `steps` batches, and no more once there is a reason to pause."""
            for _ in range(num_steps):
                if not self._interruptions.reason:
                    yield meter.timed_next(batches)

        self.model.train()
        meter.start()
        ready: Iterable[TaskBatch] = until_interrupted()
        # A captured step checks a batch on the host, and copies it straight into its graph's buffers.
        for batch in ready if self._captured else self.task.on_device(self.model, ready, self.job):
            self._interruptions.begin_step()
            self._profile.before_step(progress.step)
            self._step(batch)
            self._profile.after_step(progress.step)
            rows += batch.global_rows
            meter.add_rows(batch.global_rows)
            self.log.bar.update()
            if progress.step % self.config.train.log_every == 0:
                self._log_training()
            if self._interruptions.end_step() >= Reason.TERMINATE:
                break
        self._sync_progress()
        if timed:
            progress.timed_seconds += time.perf_counter() - started
            progress.timed_rows += rows
        progress.validation_due = self.schedule.validates(progress.step)
        if self._interruptions.reason == Reason.TERMINATE:
            raise _Terminating

    def _sync_progress(self) -> None:
        """Waits for the device, and adds all ranks' loss and evictions to `progress`. Collective.

        It first raises any rank's data error.
        """
        self._raise_data_error()
        self._reduce_loss()
        self._meter.accumulate()
        self.progress.evicted += self._meter.take_evicted() if self._evicts else 0

    def _log_training(self) -> None:
        """Logs the mean loss, the learning rate and the speed since the last line, and resets the sums."""
        progress = self.progress
        self._sync_progress()
        line = {
            "loss": progress.loss_sum / progress.loss_rows,
            "lr": self.optimizers.tables.param_groups[0]["lr"],
        }
        self.log.record(
            "train",
            **line,
            **self._meter.take_metrics(),
            **({"evicted": progress.evicted} if self._evicts else {}),
        )
        progress.loss_sum = progress.loss_rows = progress.evicted = 0

    def _has_data_error(self) -> bool:
        """Returns whether this rank has met an error in reading its data stream."""
        return self.dataset.stream is not None and self.dataset.stream.fault is not None

    def _raise_data_error(self) -> None:
        """Raises on every rank the `DataError`, if any, that a rank met in its stream. Collective."""
        if self.dataset.stream is not None:
            for fault in filter(None, self.job.gather(self.dataset.stream.fault)):
                raise fault

    def _step(self, batch: TaskBatch) -> None:
        """Runs one training step on the batch, with that step's seed and learning rates, and counts it."""
        self.job.seed(self.config.seed, self.progress.step)  # for dropout
        self.optimizers.set_rates(self.progress.step)
        self.loss_sum += (self._captured or self._forward_backward_update)(batch)
        self.progress.loss_rows += batch.global_rows
        self.progress.step += 1

    def _forward_backward_update(self, batch: TaskBatch) -> Tensor:
        """Runs forward, backward and the optimizers' step. Returns this rank's summed loss, detached."""
        loss = self.task.loss(self.parallel, batch)
        # Gradients are averaged over ranks, so this is the global batch's mean however unevenly it is shared.
        (loss * (self.job.world_size / batch.global_rows)).backward()
        self.optimizers.step()
        return loss.detach()

    def _reduce_loss(self) -> None:
        """Moves the loss accumulated on all ranks' devices into `progress`. A collective."""
        self.progress.loss_sum += self._check_finite(self.job.total(self.loss_sum).item())
        self.loss_sum.zero_()

    def _check_finite(self, loss: float) -> float:
        """Returns `loss`, or raises `ConfigError` with advice if it is NaN or infinite."""
        if not math.isfinite(loss):
            raise ConfigError(
                f"the loss is {loss} by step {self.progress.step}; "
                "lower optimizer.tables.lr and optimizer.dense.lr, or set optimizer.max_grad_norm"
            )
        return loss

    def _validate(self) -> None:
        """Scores the validation rows, if any, and updates the best step and the early-stopping count."""
        progress = self.progress
        if not self.dataset.rows["validation"]:
            progress.validation_due = False
            return
        metrics, goal = self._score("validation"), self.task.goal
        progress.validation_due = False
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
        """Evaluates the model on a split, and logs and returns the metrics. A collective."""

        def between_batches(*_: object) -> None:
            """A forward pre-hook that raises on every rank after a data error or SIGTERM on any of them."""
            reason = self._interruptions.end_step()
            if reason == Reason.DATA_FAULT:
                self._raise_data_error()
            if reason == Reason.TERMINATE:
                raise _Terminating
            self._interruptions.begin_step()

        with self.model.register_forward_pre_hook(between_batches):
            metrics = self.task.evaluate(self.model.eval(), self.dataset, split, self.batch_size, self.job)
        self._interruptions.end_step()
        self._raise_data_error()
        self._check_finite(metrics.get(self.task.goal) or 0)
        self.log.record(split, **metrics)
        return metrics


def _explain_full_table(error: Exception) -> None:
    """Raises a `ConfigError` with advice on the config if `error` says that a dynamic table is full."""
    if "find no room" in str(error):
        cause = str(error).partition(". ")[0]  # its advice is for callers of the library
        advice = "start a new run with more rows in data.table_rows, or with model.dynamic.evict=lru"
        raise ConfigError(f"{cause}; {advice}") from None
