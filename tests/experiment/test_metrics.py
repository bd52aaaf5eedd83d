import pytest
import torch
from sklearn.metrics import log_loss, roc_auc_score

from distembed.experiment.tasks.metrics import ScoreCounter
from distembed.job import Job

CPU = torch.device("cpu")


def sample(rows, centre, spread):
    generator = torch.Generator().manual_seed(rows)
    logits = centre + spread * torch.randn(rows, generator=generator)
    return logits, torch.bernoulli(logits.sigmoid(), generator=generator)


def score(group, logits, labels):
    counter = ScoreCounter(Job(CPU, group))
    if group is not None:
        share = [slice(0, 7), slice(7, 7), slice(7, None)][group.rank()]
        logits, labels = logits[share], labels[share]
    for batch in zip(logits.split(999), labels.split(999), strict=True):
        counter.add(*batch)
    return counter.scores()


@pytest.mark.parametrize(
    ("rows", "centre", "spread"),
    [(50, 0, 1), (200_000, 0, 2), (200_000, -6, 1), (20_000, 0, 0.01), (5000, 0, 6)],
)
def test_scores_equal_scikit_learns(rows, centre, spread):
    logits, labels = sample(rows, centre, spread)
    auc, logloss, counted = score(None, logits, labels)
    assert counted == rows
    assert auc == pytest.approx(roc_auc_score(labels, logits), abs=5e-6)
    assert logloss == pytest.approx(log_loss(labels, logits.double().sigmoid()), rel=1e-9)


def test_ties_count_half():
    logits, labels = sample(5000, 0, 1)
    assert score(None, logits.round(), labels).auc == pytest.approx(
        roc_auc_score(labels, logits.round()), abs=1e-12
    )


def test_what_is_undefined_is_none():
    assert score(None, torch.zeros(0), torch.zeros(0)) == (None, None, 0)
    assert score(None, torch.zeros(3), torch.ones(3)) == (None, pytest.approx(0.693147), 3)


def test_uneven_and_empty_shares_count_each_row_once(ranks):
    logits, labels = sample(3000, 0, 1)
    alone = score(None, logits, labels)
    assert ranks(3, score, logits, labels) == [(alone.auc, pytest.approx(alone.logloss, rel=1e-12), 3000)] * 3
