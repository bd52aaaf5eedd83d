"""Runs a model on batches."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from distembed.experiment.errors import ConfigError
from distembed.experiment.job import Job
from distembed.experiment.metrics import Scores, Tally

if TYPE_CHECKING:
    from distembed.experiment.data import Batch


def logits_of(model: nn.Module, batch: Batch) -> Tensor:
    logits, rows = model(batch.dense, batch.sparse), len(batch.labels)
    if not isinstance(logits, Tensor) or logits.shape not in ((rows,), (rows, 1)):
        found = f"shape {list(logits.shape)}" if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
        raise ConfigError(f"the model returned {found} for {rows} samples, expected one logit for each")
    return logits.flatten()


@torch.no_grad()
def evaluate(model: nn.Module, batches: Iterable[Batch], job: Job) -> Scores:
    """Scores over the batches of all ranks. `model` is in evaluation mode and not wrapped in DDP."""
    tally = Tally(job)
    for batch in batches:
        batch = batch.to(job.device, non_blocking=True)
        tally.add(logits_of(model, batch), batch.labels)
    return tally.scores()


def prefetched(collections: Iterable[Any], batches: Iterator[Batch], device: torch.device) -> Iterator[Batch]:
    """Yields each batch on `device`, once `collections` have started to route the next from the host.

    A hook swaps the batch for its ticket at each collection, so that a user's model sees an ordinary
    batch and may hold several collections.
    """

    def start(batch: Batch | None) -> dict[Any, object]:
        return {} if batch is None else {each: each.prefetch(batch.sparse) for each in collections}

    if device.type == "cuda":
        batches = map(_pinned, batches)
    batch = next(batches, None)
    tickets = start(batch)
    while batch is not None:
        following = next(batches, None)
        coming = start(following)
        batch = batch.to(device, non_blocking=True)
        with ExitStack() as hooks:
            for collection in tickets:
                hooks.enter_context(collection.register_forward_pre_hook(partial(_redeem, batch, tickets)))
            yield batch
        batch, tickets = following, coming


def _pinned(batch: Batch) -> Batch:
    """Only copies from pinned memory overlap with the GPU's work."""
    return replace(
        batch, **{name: getattr(batch, name).pin_memory() for name in ("dense", "sparse", "labels")}
    )


def _redeem(batch: Batch, tickets: dict[Any, object], collection: nn.Module, arguments: tuple) -> Any:
    if arguments and arguments[0] is batch.sparse and collection in tickets:
        return (tickets.pop(collection), *arguments[1:])
    return None
