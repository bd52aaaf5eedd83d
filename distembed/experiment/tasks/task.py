"""The interface between a task and the trainer, `export` and `predict`. See docs/reference/tasks.md."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar, TypeVar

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


class Task(ABC):
    """What a run learns: its model, batches, loss, metrics and predictions. Name a subclass in `task=`.

    A batch is a dataclass of tensors with an int `global_rows`, the number of terms in the loss over all
    ranks.

    Attributes:
        kind: The built-in task whose way of reading and splitting the data this one shares.
        goal: The metric that picks the best checkpoint.
        higher_is_better: Whether the goal should rise.
        config: The run's config.
        encoder: The vocabularies and scaling that were fitted on the training rows.
    """

    kind: ClassVar[str]  # the built-in task whose way of reading the data this one has
    goal: ClassVar[str]  # the metric that picks the best checkpoint
    higher_is_better: ClassVar[bool] = False
    validations_per_epoch: ClassVar[int] = 4  # on a small file the best model often lies inside an epoch
    largest_batch: ClassVar[int] = 4096  # unless `train.batch_size` is set

    def __init__(self, config: Config, encoder: Encoder) -> None:
        self.config, self.encoder = config, encoder

    @abstractmethod
    def build_model(self) -> nn.Module:
        """Returns the model, with its tables on the meta device."""

    def samples(self, dataset: Dataset) -> int:
        """Returns the number of samples in an epoch; by default, its training rows."""
        return dataset.rows["train"]

    @abstractmethod
    def batches(self, dataset: Dataset, batch_size: int, job: Job, epoch: int, start: int) -> Iterator[Any]:
        """Yields this rank's share of an epoch's batches, from number `start` on. A share may be empty."""

    @abstractmethod
    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        """Calls the model once, and returns the loss summed over this rank's share of the batch.

        The trainer divides it by `batch.global_rows`.
        """

    @abstractmethod
    def evaluate(self, model: nn.Module, dataset: Dataset, split: str, batch_size: int, job: Job) -> Metrics:
        """Returns a split's metrics by name, including `goal` and `rows`.

        Every rank calls it, and must get the same result. `job.total(tensor)` sums over the ranks.
        """

    @abstractmethod
    def example(self) -> tuple[Any, ...]:
        """Returns example arguments of the model, to export it with."""

    def columns_to_predict(self) -> list[str]:
        """Returns the columns that `predict` reads from a file besides the model's features."""
        return []

    def check_rows(self, rows: Iterable[CellBlock]) -> None:  # noqa: B027
        """Raises if the `columns_to_predict` are wrong. It runs before the model is loaded."""

    @abstractmethod
    def outputs(self, model: nn.Module, rows: Iterable[CellBlock]) -> Iterator[Columns]:
        """Yields the columns that `predict` prints for `rows`, in order, a batch at a time.

        `rows` can be iterated again, and gives blocks for `self.encoder.batches_of(block, size)`.
        """

    @abstractmethod
    def output_names(self) -> list[str]:
        """Returns the names of the columns that `outputs` yields."""

    def on_device(self, model: nn.Module, batches: Iterable[B], job: Job) -> Iterable[B]:
        """Returns the batches on the job's device, through `pipeline` unless `train.prefetch` is off."""
        if self.config.train.prefetch:
            return de.pipeline(model, batches)
        if job.device.type != "cpu":
            batches = map(pinned, batches)
        return (map_tensors(batch, lambda each: each.to(job.device, non_blocking=True)) for batch in batches)


def pinned(batch: B) -> B:
    """Only a copy from pinned memory leaves the host free to go on."""
    return map_tensors(batch, lambda each: each.pin_memory())


def example_features(encoder: Encoder, rows: int) -> tuple[Tensor, de.KeyedJaggedTensor]:
    keys = [feature.name for feature in encoder.features]
    ids = torch.zeros(len(keys) * rows, dtype=torch.int64)
    return torch.zeros(rows, len(encoder.dense)), de.KeyedJaggedTensor(keys, ids, lengths=ids + 1)
