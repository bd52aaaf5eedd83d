"""The training loop. It takes the same steps at any world size, and wherever it was interrupted."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import count, islice
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import distembed as de
from distembed.experiment.config import Config
from distembed.experiment.errors import ConfigError
from distembed.experiment.evaluation import Scores, evaluate, logits_of
from distembed.experiment.folder import RunFolder
from distembed.experiment.job import Job
from distembed.experiment.model_setup import batch_size_for
from distembed.experiment.optimizers import Optimizers
from distembed.experiment.training.checkpoints import Checkpoints, Progress, Schedule
from distembed.experiment.training.log import Log, say

if TYPE_CHECKING:
    from distembed.experiment.data import Batch, Dataset


class Trainer:
    progress: Progress
    log: Log

    def __init__(self, config: Config, job: Job, dataset: Dataset, model: nn.Module) -> None:
        self.config, self.job, self.dataset, self.model = config, job, dataset, model
        self.batch_size = batch_size_for(config, dataset)
        self.schedule = Schedule(config, dataset.rows["train"], self.batch_size)
        self.optimizers = Optimizers(config.optimizer, model, self.schedule.planned_steps)
        self.parallel = (
            model if job.group is None else DistributedDataParallel(model, process_group=job.group)
        )
        # This rank's loss that `progress` has not counted yet.
        self.loss_sum = torch.zeros((), dtype=torch.float64, device=job.device)

    def run(self, folder: RunFolder) -> Scores:
        """Trains on from the folder's newest checkpoint, then scores the best one on the test rows."""
        checkpoints = Checkpoints(
            self.config.checkpoint, folder, self.job, self.model, self.optimizers.combined
        )
        progress = self.progress = checkpoints.restore(self.dataset.rows)
        if progress.step:
            say(self.job, f"resuming from step {progress.step:,}")
        with Log(self.job, folder, progress, self.schedule, self.config.train.tensorboard) as self.log:
            try:
                self._train(checkpoints)
            except de.InputError as error:
                if "find no room" not in str(error):
                    raise
                cause = str(error).partition(". ")[0]  # its advice is for callers of the library
                advice = "start a new run with more rows in data.table_rows, or with model.dynamic.evict=lru"
                raise ConfigError(f"{cause}; {advice}") from None
            # After the last save, so that a longer run resumed from it chooses as an unbroken one would.
            if not self.schedule.validates(progress.step):
                self._validate()
            checkpoints.publish(progress.saves, progress.best_step)
            if progress.best_step != progress.step:
                de.load(folder.checkpoint(progress.best_step), self.model)
            return self._score("test")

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
            progress.best_step = progress.best_step if progress.best_logloss is not None else stop
            checkpoints.save(progress)
        checkpoints.wait()
        if progress.step < self.schedule.last_step:
            say(self.job, f"stopping early: {progress.stale} validations without a gain (train.patience)")

    def _batches(self) -> Iterator[Batch]:
        first_epoch, start = divmod(self.progress.step, self.schedule.epoch_steps)
        share = {"rank": self.job.rank, "world_size": self.job.world_size}
        for epoch in count(first_epoch):
            yield from self.dataset.batches("train", self.batch_size, epoch=epoch, start=start, **share)
            start = 0

    def _on_device(self, batches: Iterable[Batch]) -> Iterable[Batch]:
        if self.config.train.prefetch:
            return de.pipeline(self.model, batches)
        device = self.job.device
        if device.type != "cpu":
            batches = map(pinned, batches)
        return (batch.to(device, non_blocking=True) for batch in batches)

    def _take(self, batches: Iterator[Batch], timed: bool) -> None:
        """Trains on `batches`. The pipeline stops at their end, so none is in flight during a save."""
        progress, started, rows = self.progress, time.perf_counter(), 0
        self.model.train()
        for batch in self._on_device(batches):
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

    def _step(self, batch: Batch) -> None:
        self.job.seed(self.config.seed, self.progress.step)  # for dropout in a user's model
        self.optimizers.set_rates(self.progress.step)
        loss = F.binary_cross_entropy_with_logits(
            logits_of(self.parallel, batch), batch.labels, reduction="sum"
        )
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
        auc, logloss, _ = scores = self._score("validation")
        assert logloss is not None
        progress.stale += 1
        if progress.best_logloss is None or logloss < progress.best_logloss:
            progress.best_step, progress.best_auc, progress.best_logloss = progress.step, auc, logloss
            progress.stale = 0
        where = f"epoch {progress.step / self.schedule.epoch_steps:.2f}, step {progress.step:,}"
        say(self.job, f"{where}: validation {scores}{'' if progress.stale else ' (best)'}")

    def _score(self, split: str) -> Scores:
        job = self.job
        batches = self.dataset.batches(split, self.batch_size, rank=job.rank, world_size=job.world_size)
        scores = evaluate(self.model.eval(), self._on_device(batches), job)
        self._finite(scores.logloss or 0)
        self.log.record(split, **scores._asdict())
        return scores


def pinned(batch: Batch) -> Batch:
    """Only a copy from pinned memory leaves the host free to go on."""
    return replace(
        batch,
        dense=batch.dense.pin_memory(),
        sparse=batch.sparse.pin_memory(),
        labels=batch.labels.pin_memory(),
    )
