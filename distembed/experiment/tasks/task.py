"""The interface between a task and the trainer, `export` and `predict`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar, Protocol, TypeVar

import torch
from torch import Tensor, nn

import distembed as de
from distembed.experiment.config import Config
from distembed.experiment.data import Dataset, Encoder
from distembed.experiment.data.batches import map_tensors
from distembed.experiment.data.cells import CellBlock
from distembed.experiment.tasks.metrics import Metrics
from distembed.job import Job

B = TypeVar("B")
Columns = dict[str, Tensor]  # by name, [rows] each
ModelInputs = tuple[Tensor | de.KeyedJaggedTensor | de.JaggedTensor, ...]  # the arguments of a model


class TaskBatch(Protocol):
    """What the trainer needs to know of a task's batch."""

    @property
    def global_rows(self) -> int:
        """The number of terms in the loss, over all ranks."""


class Task(ABC):
    """What a run learns: its model, batches, loss and metrics. `task=file.py:Class` names a subclass.

    A batch is a dataclass of tensors with an int `global_rows`, the number of terms in the loss over all
    ranks. The trainer divides the summed loss by it.

    Attributes:
        config: The run's config.
        encoder: Turns raw rows into batches, and describes the features.
        kind: The built-in task whose way of reading and splitting the data this one shares.
        goal: The metric that picks the best checkpoint.
        higher_is_better: Whether a higher `goal` is better.
        validations_per_epoch: How often to validate, unless `train.eval_every` is set.
        largest_batch: The largest batch size to choose, unless `train.batch_size` is set.
    """

    kind: ClassVar[str]
    goal: ClassVar[str]
    higher_is_better: ClassVar[bool] = False
    validations_per_epoch: ClassVar[int] = 4  # on a small file the best model often lies inside an epoch
    largest_batch: ClassVar[int] = 4096

    def __init__(self, config: Config, encoder: Encoder) -> None:
        self.config, self.encoder = config, encoder

    @abstractmethod
    def build_model(self) -> nn.Module:
        """Returns the untrained model, with its tables on the meta device."""

    def samples(self, dataset: Dataset) -> int:
        """Returns the number of samples in an epoch. By default it is the number of training rows."""
        return dataset.rows["train"]

    @abstractmethod
    def batches(
        self, dataset: Dataset, batch_size: int, job: Job, epoch: int, start: int
    ) -> Iterator[TaskBatch]:
        """Yields this rank's share of each global batch of an epoch. A share may be empty.

        Args:
            dataset: The run's data.
            batch_size: The number of samples in a batch, over all ranks.
            job: Gives the rank and the world size.
            epoch: The epoch's number, which decides the order of the samples.
            start: The number of batches to skip, in a resumed run.
        """

    @abstractmethod
    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        """Returns the loss summed over this rank's share of a batch. It must call `model` exactly once."""

    @abstractmethod
    def evaluate(self, model: nn.Module, dataset: Dataset, split: str, batch_size: int, job: Job) -> Metrics:
        """Scores the model on held-out rows. Collective.

        Args:
            model: The model, in evaluation mode.
            dataset: The run's data.
            split: "validation" or "test".
            batch_size: The number of samples in a batch, over all ranks.
            job: Sums over the ranks, with `job.total`.

        Returns:
            Metrics by name, including `goal` and `rows`. They must be the same on every rank.
        """

    @abstractmethod
    def example(self) -> ModelInputs:
        """Returns example arguments of the model, for `export` to trace it with."""

    def columns_to_predict(self) -> list[str]:
        """Lists the columns that `predict` needs besides the model's features."""
        return []

    def check_rows(self, rows: Iterable[CellBlock]) -> None:  # noqa: B027
        """Raises `DataError` if the rows to score have bad values in `columns_to_predict`.

        It runs before the model is loaded, and by default checks nothing.
        """

    @abstractmethod
    def outputs(self, model: nn.Module, rows: Iterable[CellBlock]) -> Iterator[Columns]:
        """Yields the columns that `predict` prints, a batch at a time and in the order of `rows`.

        Args:
            model: The trained or exported model.
            rows: Blocks of raw rows for `self.encoder.batches_of`. They can be iterated more than once.
        """

    @abstractmethod
    def output_names(self) -> list[str]:
        """Lists the names of the columns that `outputs` yields."""

    def on_device(self, model: nn.Module, batches: Iterable[B], job: Job) -> Iterable[B]:
        """Moves batches to the job's device, through `de.pipeline` if `train.prefetch` is set."""
        if self.config.train.prefetch:
            return de.pipeline(model, batches)
        if job.device.type != "cpu":
            batches = map(pinned, batches)
        return (map_tensors(batch, lambda each: each.to(job.device, non_blocking=True)) for batch in batches)


def pinned(batch: B) -> B:
    """Returns the batch in pinned memory, from which a copy to the device does not block the host."""
    return map_tensors(batch, lambda each: each.pin_memory())


def example_features(encoder: Encoder, num_rows: int) -> tuple[Tensor, de.KeyedJaggedTensor]:
    """Returns `(dense, sparse)` inputs of `num_rows` rows: all zeros, with the id 0 in every bag."""
    keys = [feature.name for feature in encoder.features]
    ids = torch.zeros(len(keys) * num_rows, dtype=torch.int64)
    return torch.zeros(num_rows, len(encoder.dense)), de.KeyedJaggedTensor(keys, ids, lengths=ids + 1)
