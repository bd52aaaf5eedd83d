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
    """A batch is a dataclass of tensors with an int `global_rows`: the terms of the loss over all ranks."""

    kind: ClassVar[str]  # the built-in task whose way of reading the data this one has
    goal: ClassVar[str]  # the metric that picks the best checkpoint
    higher_is_better: ClassVar[bool] = False
    validations_per_epoch: ClassVar[int] = 4  # on a small file the best model often lies inside an epoch
    largest_batch: ClassVar[int] = 4096  # unless `train.batch_size` is set

    def __init__(self, config: Config, encoder: Encoder) -> None:
        self.config, self.encoder = config, encoder

    @abstractmethod
    def build_model(self) -> nn.Module:
        """With its tables on the meta device."""

    def samples(self, dataset: Dataset) -> int:
        """How many an epoch has."""
        return dataset.rows["train"]

    @abstractmethod
    def batches(self, dataset: Dataset, batch_size: int, job: Job, epoch: int, start: int) -> Iterator[Any]:
        """This rank's share of an epoch's global batches, from number `start` on. A share may be empty."""

    @abstractmethod
    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        """Summed over this rank's share. It calls the model once."""

    @abstractmethod
    def evaluate(self, model: nn.Module, dataset: Dataset, split: str, batch_size: int, job: Job) -> Metrics:
        """A collective, which gives every rank the same result. That includes `goal` and `rows`."""

    @abstractmethod
    def example(self) -> tuple[Any, ...]:
        """Arguments of the model, to export it with."""

    def columns_to_predict(self) -> list[str]:
        """What `predict` reads of a file besides the model's features."""
        return []

    def check_rows(self, rows: Iterable[CellBlock]) -> None:  # noqa: B027
        """Raises if those columns are wrong. The features have been checked, and the model is not loaded."""

    @abstractmethod
    def outputs(self, model: nn.Module, rows: Iterable[CellBlock]) -> Iterator[Columns]:
        """What `predict` prints for `rows`, in order, a batch at a time."""

    @abstractmethod
    def output_names(self) -> list[str]: ...

    def on_device(self, model: nn.Module, batches: Iterable[B], job: Job) -> Iterable[B]:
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
