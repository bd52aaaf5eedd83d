"""`top_k` on one table, and a search in exact arithmetic to hold it to."""

import random
from fractions import Fraction

import numpy as np
import torch

import distembed as de
from tests.support.by_id import WIDTH, Job, values


def expected_top(rows, queries, k, exclude=None):
    """`rows` is a dictionary of lists."""
    scores = torch.full((len(queries), k), -torch.inf)
    ids = torch.full((len(queries), k), -1)
    for number, query in enumerate(queries.tolist()):
        left = rows.keys() - set(exclude[number] if exclude else ())
        exact = {id_: sum(Fraction(a * b) for a, b in zip(query, rows[id_], strict=True)) for id_ in left}
        best = sorted((-np.float32(score), id_) for id_, score in exact.items())[:k]
        for place, (score, id_) in enumerate(best):
            scores[number, place], ids[number, place] = -float(score), id_
    return scores, ids


def as_jagged(bags):
    lengths = torch.tensor([len(bag) for bag in bags], dtype=torch.int64)
    return de.JaggedTensor(
        torch.tensor([id_ for bag in bags for id_ in bag], dtype=torch.int64), None, lengths
    )


def asked_by(setup, rank):
    """Queries, k and exclusions. Rank 1 asks nothing; rank 2 for more rows than there are."""
    count = 0 if rank == 1 else 7
    queries = torch.randn(count, WIDTH, generator=torch.Generator().manual_seed(rank))
    queries[:1] = 0
    sizes = [random.Random(number).choice([0, 3, 200]) for number in range(count)]
    exclude = [setup.ids(number, size) * 2 for number, size in enumerate(sizes)]
    return queries, 400 if rank == 2 else 9 + rank, exclude


def train_and_search(group, setup, device="cpu"):
    """Many rows are equal, and lie in different shards."""
    job = Job(group, setup, device)
    job.train(range(3))
    ids = setup.ids(2, 120)[:100]  # of the last step, so a crowded dynamic table has room for them
    de.write_rows(job.model, "t", ids, values([id_ % 5 for id_ in ids], 0) * 1.1)
    queries, k, exclude = asked_by(setup, job.rank)
    found = de.top_k(job.model, "t", queries.to(device), k, exclude=as_jagged(exclude).to(device))
    assert all(each.device == job.model.device for each in found)
    return job.rows(), found


def check_search(results, setup):
    for rank, (rows, found) in enumerate(results):
        torch.testing.assert_close(found, expected_top(rows, *asked_by(setup, rank)), atol=0, rtol=0)
