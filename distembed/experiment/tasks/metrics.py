"""Evaluation metrics, accumulated batch by batch and summed over ranks."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distembed.experiment.errors import ConfigError
from distembed.job import Job

if TYPE_CHECKING:
    from distembed.experiment.data import Batch

Metrics = dict[str, float | None]  # None where undefined; counts are ints
ItemsByUser = tuple[np.ndarray, np.ndarray]  # the users' concatenated items, and each user's count

BINS = 1 << 18
_TITLES = {"auc": "AUC", "logloss": "log loss", "group_auc": "group AUC", "rmse": "RMSE", "mae": "MAE"}
_COUNTS = "users", "rows"


def describe(metrics: Metrics) -> str:
    """Formats metrics as one line, such as "AUC 0.7512, log loss 0.4410 on 4,000 rows"."""
    values = [
        f"{_TITLES.get(name, name)} {'undefined' if value is None else format(value, '.4f')}"
        for name, value in metrics.items()
        if name not in _COUNTS
    ]
    users = f" of {metrics['users']:,} users" if "users" in metrics else ""
    return f"{', '.join(values)} on {metrics['rows']:,} rows{users}"


class Scores(NamedTuple):
    """The metrics of one 0/1 label."""

    auc: float | None  # none unless both labels occur
    logloss: float | None  # none without rows
    rows: int


class ScoreCounter:
    """Accumulates the AUC and log loss of one 0/1 label, with a histogram of logits for each class.

    Rows in one bin count as tied. Bins are 8e-6 wide near a logit of 0 and 3e-4 near ±5, so rare clicks are
    resolved too. Unweighted counts are exact, so the AUC does not depend on batches or ranks.
    """

    def __init__(self, job: Job) -> None:
        self.job, self.rows = job, 0
        self.counts = torch.zeros(2 * BINS, dtype=torch.float64, device=job.device)  # [label, bin]
        self.loss = torch.zeros((), dtype=torch.float64, device=job.device)

    def add(self, logits: Tensor, labels: Tensor, weights: Tensor | None = None) -> None:
        """Adds a batch to the log loss and to the histograms. All arguments are `[rows]`."""
        logits = logits.double()
        weights = torch.ones_like(logits) if weights is None else weights.double()
        self.loss += F.binary_cross_entropy_with_logits(logits, labels.double(), weights, reduction="sum")
        bins = ((F.softsign(logits.nan_to_num()) + 1) * (BINS / 2)).long().clamp_(max=BINS - 1)
        self.counts.index_add_(0, bins + BINS * labels.long(), weights)
        self.rows += len(logits)

    def scores(self) -> Scores:
        """Returns the AUC, log loss and row count over all ranks. Collective.

        A non-finite logit shows in the log loss.
        """
        negative, positive = self.job.total(self.counts.clone()).view(2, BINS)
        loss, rows = self.job.total(torch.stack([self.loss, torch.full_like(self.loss, self.rows)])).tolist()
        negatives, positives = float(negative.sum()), float(positive.sum())
        ordered = float((positive * (negative.cumsum(0) - negative / 2)).sum())
        pairs, weight = negatives * positives, negatives + positives
        return Scores(ordered / pairs if pairs else None, loss / weight if weight else None, int(rows))


def group_auc(users: Tensor, logits: Tensor, labels: Tensor, weights: Tensor, job: Job) -> float | None:
    """Returns the mean per-user AUC, over the users who have both positive and negative rows, or None.

    Tensors are `[rows]`. Collective.
    """
    received = job.exchange([users, logits.float(), labels, weights], users % job.world_size)
    user, logit, label, weight = (each.cpu().numpy() for each in received)
    by_logit = np.lexsort((logit, user))
    user, logit, label, weight = user[by_logit], logit[by_logit], label[by_logit], weight[by_logit]
    new_user = np.concatenate([np.ones(min(len(user), 1), bool), user[1:] != user[:-1]])
    new_tie = new_user | (logit != np.roll(logit, 1))
    tie, owner = new_tie.cumsum() - 1, (new_user.cumsum() - 1)[new_tie]
    positive, negative = np.bincount(tie, weight * label), np.bincount(tie, weight * (1 - label))
    positives, negatives = np.bincount(owner, positive), np.bincount(owner, negative)
    below = negative.cumsum() - negative / 2 - (negatives.cumsum() - negatives)[owner]
    both = positives * negatives > 0
    aucs = np.bincount(owner, positive * below)[both] / (positives * negatives)[both]
    total, count = _sum_over_ranks([aucs.sum(), len(aucs)], job)
    return total / count if count else None


class ErrorCounter:
    """Accumulates the RMSE and the MAE of each label."""

    def __init__(self, num_labels: int, job: Job) -> None:
        self.job, self.rows = job, 0
        # The weighted sums of 1, |error| and error².
        self.sums = torch.zeros(3, num_labels, dtype=torch.float64, device=job.device)

    def add(self, predictions: Tensor, labels: Tensor, weights: Tensor | None = None) -> None:
        """Adds the absolute and squared errors of a batch of predictions, `[rows, labels]`."""
        errors = (predictions.double() - labels).abs()
        terms = torch.stack([torch.ones_like(errors), errors, errors.square()])
        self.sums += (terms if weights is None else terms * weights[:, None]).sum(1)
        self.rows += len(errors)

    def metrics(self) -> tuple[list[Metrics], int]:
        """Returns each label's metrics and the number of rows, over all ranks. Collective."""
        found: list[Metrics] = [
            {"rmse": (squared / weight) ** 0.5, "mae": absolute / weight}
            if weight
            else {"rmse": None, "mae": None}
            for weight, absolute, squared in self.job.total(self.sums.clone()).T.tolist()
        ]
        return found, int(_sum_over_ranks([self.rows], self.job)[0])


class RankCounter:
    """Accumulates recall and NDCG, as means over users. An item counts once for a user."""

    DEPTH = 20

    def __init__(self, job: Job) -> None:
        self.job, self.sums = job, np.zeros(4)

    def add(self, ranked_items: np.ndarray, held_out_items: np.ndarray, held_out_counts: np.ndarray) -> None:
        """Adds a batch of users. `ranked_items` is `[users, DEPTH]`, best first and padded with -1.

        `held_out_items` are concatenated by user, and `held_out_counts` says how many each has, at least one.
        """
        wanted = _user_item_keys(held_out_items, held_out_counts)
        sizes = np.bincount(wanted >> 32, minlength=len(ranked_items))
        hits = np.isin((np.arange(len(ranked_items))[:, None] << 32) + ranked_items, wanted)
        gains = 1 / np.log2(np.arange(2, 12))
        ndcg = hits[:, :10] @ gains / gains.cumsum()[sizes.clip(max=10) - 1]
        self.sums += [
            (hits[:, :10].sum(1) / sizes).sum(),
            (hits.sum(1) / sizes).sum(),
            ndcg.sum(),
            len(ranked_items),
        ]

    def metrics(self) -> Metrics:
        """Returns the means over all ranks. Collective."""
        *sums, users = _sum_over_ranks(self.sums.tolist(), self.job)
        names = "recall@10", "recall@20", "ndcg@10"
        return {name: total / users if users else None for name, total in zip(names, sums, strict=True)}


def popularity_recall(popularity: np.ndarray, seen: ItemsByUser, held_out: ItemsByUser) -> float | None:
    """Returns the recall@10 of a baseline that gives each user the most popular items not in `seen`.

    `popularity` has each item's number of training rows.
    """
    ranks = np.argsort(-popularity, kind="stable").argsort()
    had, wanted = (_user_item_keys(ranks[items], counts) for items, counts in (seen, held_out))
    users = wanted >> 32
    skipped = had.searchsorted(wanted) - had.searchsorted(users << 32)
    hits = (wanted - (users << 32) - skipped < 10) & ~np.isin(wanted, had)
    return float((np.bincount(users, hits) / np.bincount(users)).mean()) if len(users) else None


def _user_item_keys(items: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Returns the sorted, distinct keys `user << 32 | item`. User `i` has the next `counts[i]` items."""
    return np.unique((np.repeat(np.arange(len(counts)), counts) << 32) + items)


def _sum_over_ranks(numbers: list[float], job: Job) -> list[float]:
    """Returns each number's sum over all ranks. Collective."""
    return job.total(torch.tensor(numbers, dtype=torch.float64).to(job.device)).tolist()


def logits_of(model: nn.Module, batch: Batch, num_labels: int = 1) -> Tensor:
    """Calls the model on a batch, and returns its logits: `[rows]`, or `[rows, num_labels]` for several.

    Raises `ConfigError` if the model returns another shape.
    """
    logits, num_rows = model(batch.dense, batch.sparse), len(batch.labels)
    shapes = [(num_rows, num_labels)] if num_labels > 1 else [(num_rows,), (num_rows, 1)]
    if not isinstance(logits, Tensor) or logits.shape not in shapes:
        found = f"shape {list(logits.shape)}" if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
        expected = (
            f"one number for each of their {num_labels} labels" if num_labels > 1 else "one logit for each"
        )
        raise ConfigError(f"the model returned {found} for {num_rows} samples, expected {expected}")
    return logits.contiguous() if num_labels > 1 else logits.flatten()
