"""The tasks `binary` and `regression`, whose model gives each row one number for each label column. These
*results* are logits in `binary`, and predicted values in `regression`.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import distembed as de
from distembed.experiment.config.schema import TrainConfig
from distembed.experiment.data import Batch, Dataset
from distembed.experiment.data.cells import CellBlock
from distembed.experiment.data.features import DenseFeature
from distembed.experiment.errors import ConfigError
from distembed.experiment.models import build_model
from distembed.experiment.tasks.metrics import ErrorCounter, Metrics, ScoreCounter, group_auc, logits_of
from distembed.experiment.tasks.task import Columns, ModelInputs, Task, example_features
from distembed.job import Job

_PREDICT_BATCH = 4096
Scored = Iterable[tuple[Tensor, Batch]]  # the model's results, [rows, labels], and their batch


class Labelled(Task):
    """The base of the tasks whose model maps `(dense, sparse)` to one number per row and label."""

    output: ClassVar[str]  # the column that `predict` prints

    @property
    def labels(self) -> list[str]:
        """The names of the label columns."""
        return self.encoder.config.labels

    def build_model(self) -> nn.Module:
        if self.config.train.negatives != TrainConfig.negatives:
            raise ConfigError(f"train.negatives would be ignored, since the task is {self.kind}; drop it")
        encoder = self.encoder
        rows = {feature.name: feature.rows for feature in encoder.features}
        return build_model(
            self.config.model, rows, len(encoder.dense), self.config.seed, encoder.dynamic, len(self.labels)
        )

    def batches(self, dataset: Dataset, batch_size: int, job: Job, epoch: int, start: int) -> Iterator[Batch]:
        share = {"rank": job.rank, "world_size": job.world_size}
        for batch in dataset.batches("train", batch_size, epoch=epoch, start=start, **share):
            # The weights' unit must not change the size of a step.
            yield (
                batch
                if batch.weights is None
                else replace(batch, weights=batch.weights / dataset.mean_weight)
            )

    @abstractmethod
    def losses(self, results: Tensor, labels: Tensor) -> Tensor:
        """Returns the unreduced loss of each result. The arguments and the loss are all `[rows, labels]`."""

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        results = self._call_model(model, batch)
        losses = self.losses(results, batch.labels.view_as(results))
        return (losses if batch.weights is None else losses * batch.weights[:, None]).sum()

    @abstractmethod
    def metrics(self, scored: Scored, job: Job) -> tuple[list[Metrics], int]:
        """Returns each label's metrics and the number of rows, over all ranks. Collective.

        `scored` yields this rank's `(results, batch)` pairs.
        """

    def evaluate(self, model: nn.Module, dataset: Dataset, split: str, batch_size: int, job: Job) -> Metrics:
        batches = dataset.batches(split, batch_size, rank=job.rank, world_size=job.world_size)
        scored = ((self._call_model(model, batch), batch) for batch in self.on_device(model, batches, job))
        by_label, rows = self.metrics(scored, job)
        found: Metrics = {}
        for name in by_label[0]:
            values = [value for each in by_label if (value := each[name]) is not None]
            found[name] = sum(values) / len(values) if len(values) == len(by_label) else None
        if len(by_label) > 1:
            for label, each in zip(self.labels, by_label, strict=True):
                found |= {f"{name}_{label}": value for name, value in each.items()}
        return found | {"rows": rows}

    def example(self) -> ModelInputs:
        return example_features(self.encoder, 4)

    def output_names(self) -> list[str]:
        return [self.output] if len(self.labels) == 1 else [f"{self.output}_{label}" for label in self.labels]

    def outputs(self, model: nn.Module, rows: Iterable[CellBlock]) -> Iterator[Columns]:
        for block in rows:
            for batch in self.encoder.batches_of(block, _PREDICT_BATCH):
                predictions = self.predictions(self._call_model(model, batch))
                yield dict(zip(self.output_names(), predictions.T, strict=True))

    def predictions(self, results: Tensor) -> Tensor:
        """Converts the model's results to what `predict` prints. Both are `[rows, labels]`."""
        return results

    def _call_model(self, model: nn.Module, batch: Batch) -> Tensor:
        """Calls the model on the batch, and returns its results as `[rows, labels]`."""
        return logits_of(model, batch, len(self.labels)).view(len(batch.labels), len(self.labels))


class Binary(Labelled):
    """Predicts the probability of each 0/1 label, with the log loss. Its metrics are `auc` and `logloss`.

    Example:
        >>> from distembed.experiment.tasks import Binary
        >>> class Balanced(Binary):
        ...     def losses(self, results, labels):
        ...         return super().losses(results, labels) * (1 + 9 * labels)
    """

    kind, goal, output = "binary", "logloss", "probability"

    def losses(self, results: Tensor, labels: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(results, labels, reduction="none")

    def predictions(self, results: Tensor) -> Tensor:
        return results.double().sigmoid()

    def metrics(self, scored: Scored, job: Job) -> tuple[list[Metrics], int]:
        counters, with_users = [ScoreCounter(job) for _ in self.labels], []
        for logits, batch in scored:
            labels = batch.labels.view_as(logits)
            for i, counter in enumerate(counters):
                counter.add(logits[:, i], labels[:, i], batch.weights)
            if batch.users is not None:
                weights = torch.ones_like(logits[:, 0]) if batch.weights is None else batch.weights
                with_users.append((batch.users, logits, labels, weights))
        scores = [counter.scores() for counter in counters]
        found: list[Metrics] = [{"auc": each.auc, "logloss": each.logloss} for each in scores]
        if with_users:
            users, logits, labels, weights = map(torch.cat, zip(*with_users, strict=True))
            for i, each in enumerate(found):
                each["group_auc"] = group_auc(users, logits[:, i], labels[:, i], weights, job)
        return found, scores[0].rows


class Regression(Labelled):
    """Predicts numeric labels, with the squared error. Its metrics are `rmse` and `mae`.

    Example:
        >>> from distembed.experiment.tasks import Regression
        >>> class Huber(Regression):
        ...     goal = "mae"
        ...
        ...     def losses(self, results, labels):
        ...         return torch.nn.functional.huber_loss(results, labels, reduction="none")
    """

    kind, goal, output = "regression", "rmse", "prediction"
    largest_batch = 1024  # the preset's weight decay suits no larger one

    @property
    def _scalings(self) -> list[DenseFeature]:
        """Each label's mean and standard deviation. Synthetic data's labels are not scaled."""
        return self.encoder.label_scalings or [DenseFeature(label) for label in self.labels]

    def build_model(self) -> nn.Module:
        return InLabelUnits(super().build_model(), self._scalings)

    def losses(self, results: Tensor, labels: Tensor) -> Tensor:
        errors = zip((results - labels).unbind(1), self._scalings, strict=True)
        return torch.stack([error / scaling.deviation for error, scaling in errors], 1).square()

    def metrics(self, scored: Scored, job: Job) -> tuple[list[Metrics], int]:
        counter = ErrorCounter(len(self.labels), job)
        for results, batch in scored:
            counter.add(results, batch.labels.view_as(results), batch.weights)
        return counter.metrics()


class InLabelUnits(nn.Module):
    """Wraps a model that predicts standardised labels, and returns `output * deviation + mean`.

    One learning rate then suits labels in any unit.
    """

    def __init__(self, model: nn.Module, scalings: Sequence[DenseFeature]) -> None:
        super().__init__()
        self.model, self.scalings = model, scalings

    def forward(self, dense: Tensor, sparse: de.KeyedJaggedTensor) -> Tensor:
        results, num_labels = self.model(dense, sparse), len(self.scalings)
        if not isinstance(results, Tensor) or (num_labels > 1 and results.shape[1:] != (num_labels,)):
            return results  # for `logits_of` to refuse
        if any(each.needs_float64 for each in self.scalings):
            results = results.double()
        if num_labels == 1:
            return results * self.scalings[0].deviation + self.scalings[0].mean
        return torch.stack(
            [results[:, i] * each.deviation + each.mean for i, each in enumerate(self.scalings)], 1
        )
