"""Scores a model: AUC and log loss over any number of rows and ranks, in fixed memory."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distembed.experiment.errors import ConfigError
from distembed.experiment.job import Job

if TYPE_CHECKING:
    from distembed.experiment.data import Batch

BINS = 1 << 18


class Scores(NamedTuple):
    auc: float | None  # none unless both labels occur
    logloss: float | None  # none without rows
    rows: int

    def __str__(self) -> str:
        auc, logloss = ("undefined" if value is None else f"{value:.4f}" for value in self[:2])
        return f"AUC {auc}, log loss {logloss} on {self.rows:,} rows"


class ScoreCounter:
    """Counts each label in bins of the logit. AUC takes rows that share a bin as tied.

    Bins are 8e-6 wide near a logit of 0 and 3e-4 near ±5, so rare clicks are resolved too. Counts are
    integers, so the result does not depend on how rows are shared between batches or ranks.
    """

    def __init__(self, job: Job) -> None:
        self.job = job
        self.counts = torch.zeros(2 * BINS, dtype=torch.int64, device=job.device)  # [label, bin]
        self.loss = torch.zeros((), dtype=torch.float64, device=job.device)

    def add(self, logits: Tensor, labels: Tensor) -> None:
        logits = logits.double()
        self.loss += F.binary_cross_entropy_with_logits(logits, labels.double(), reduction="sum")
        bins = ((F.softsign(logits.nan_to_num()) + 1) * (BINS / 2)).long().clamp_(max=BINS - 1)
        self.counts.index_add_(0, bins + BINS * labels.long(), torch.ones_like(bins))

    def scores(self) -> Scores:
        """A collective. A logit that is not finite shows in the log loss."""
        negative, positive = self.job.total(self.counts.clone()).view(2, BINS).double()
        loss = self.job.total(self.loss.clone()).item()
        negatives, positives = int(negative.sum()), int(positive.sum())
        ordered = float((positive * (negative.cumsum(0) - negative / 2)).sum())
        pairs, rows = negatives * positives, negatives + positives
        return Scores(ordered / pairs if pairs else None, loss / rows if rows else None, rows)


def logits_of(model: nn.Module, batch: Batch) -> Tensor:
    logits, rows = model(batch.dense, batch.sparse), len(batch.labels)
    if not isinstance(logits, Tensor) or logits.shape not in ((rows,), (rows, 1)):
        found = f"shape {list(logits.shape)}" if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
        raise ConfigError(f"the model returned {found} for {rows} samples, expected one logit for each")
    return logits.flatten()


@torch.no_grad()
def evaluate(model: nn.Module, batches: Iterable[Batch], job: Job) -> Scores:
    """Scores over all ranks' batches, which are on the device. `model` is in evaluation mode, outside DDP."""
    counter = ScoreCounter(job)
    for batch in batches:
        counter.add(logits_of(model, batch), batch.labels)
    return counter.scores()
