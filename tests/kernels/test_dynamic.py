"""The ops of dynamic tables on every backend, against a dictionary."""

import random

import numpy as np
import pytest
import torch

import distembed as de
from distembed.table.index import IdIndex, is_held
from distembed_kernels import registry
from distembed_kernels.buckets import bucket_count, bucket_start, nearest_bucket
from distembed_kernels.id_address import BLOCK_SIZE, BucketCuts, addresses
from distembed_kernels.id_index import Indexes, admit, find
from distembed_kernels.new_rows import (
    NO_INITIAL,
    InitialValues,
    add_initial,
    describe_initial,
    dot_initial,
    reset_rows,
)
from distembed_kernels.segments import Bags, Segments, int_array
from distembed_kernels.tables import Table, Tables
from tests.support.dynamic_oracle import DynamicOracle, bucket_of, id_hash, initial_row

EDGE_IDS = [0, -1, 2**63 - 1, -(2**63), 2**32, 2**33, 1, 2]


def laid_out(lists, device):
    """Bags with a segment for each (table, bags), whose rows are 3 wide."""
    bags = [bag for _, own in lists for bag in own]
    ids = torch.tensor([id_ for bag in bags for id_ in bag], dtype=torch.int64, device=device)
    offsets = torch.tensor(np.cumsum([0, *map(len, bags)]), device=device)
    counts = np.array([len(own) for _, own in lists])
    first = counts.cumsum() - counts
    segments = Segments(
        int_array([table for table, _ in lists], first, counts, 3 * first, 3, 0), 3 * len(bags)
    )
    return Bags(ids, offsets, None, segments, registry.backend(device))


@pytest.mark.parametrize("capacity", [1, 127, 128, 129, 1000, 10**6 + 1])
def test_buckets_tile_the_table(capacity):
    starts = bucket_start(capacity, np.arange(bucket_count(capacity) + 1))
    sizes = np.diff(starts)
    assert (starts[0], starts[-1]) == (0, capacity) and sizes.max() <= min(128, sizes.min() + 1)
    for row in random.Random(0).sample(range(capacity + 1), min(capacity, 200)):
        assert abs(starts[nearest_bucket(capacity, row)] - row) == abs(starts - row).min()


RULES = [
    de.Dynamic(),
    de.Dynamic(evict="lfu", ttl=3),
    de.Dynamic(evict=None, ttl=2),
    de.Dynamic(admit_after=2),
    de.Dynamic(admit_after=3, evict="lfu", ttl=2),
]


def run_steps(device, rule, capacity, steps, per_step):
    """Table 1 is dynamic, with a segment on either side of a fixed table's. Returns its index."""
    rng, oracle, rows_of = random.Random(capacity), DynamicOracle(capacity, rule), {}
    index = IdIndex(rule, capacity, range(capacity), device)
    pool = EDGE_IDS + [rng.getrandbits(64) - 2**63 for _ in range(2 * capacity - 2)]
    parts = index.entries, index.tags, index.waiting
    for step in range(steps):
        drawn = rng.choices(pool, k=rng.choice([per_step // 4, per_step]))
        bags = laid_out([(1, [drawn[::2], []]), (0, [[5, -7]]), (1, [drawn[1::2]])], device)
        order = [*drawn[::2], None, None, *drawn[1::2]]
        indexes = Indexes([None, index.describe(step)], device)
        found, absent = find(indexes, bags)
        expected = [rows_of.get(id_, -1) if id_ in oracle.rows else -1 for id_ in order]
        expected[len(drawn[::2]) : len(drawn[::2]) + 2] = 5, -7
        assert found.tolist() == expected and absent.item() == expected.count(-1)

        kept = [part.clone() for part in parts]
        tried = admit(indexes, bags, found, False)
        assert all(map(torch.equal, kept, parts))
        rows, fresh, counts = admitted = admit(indexes, bags, found, True)
        assert all(map(torch.equal, tried, admitted))

        held_before, dropped = set(oracle.rows), oracle.admit(set(drawn))
        live = is_held(index.entries[:, 1], rule, step + 1).nonzero()[:, 0].tolist()
        rows_of = {index.entries[row, 0].item(): row for row in live}
        assert len(live) == len(rows_of) and rows_of.keys() == oracle.rows.keys()
        pairs = [(id_, row) for id_, row in zip(order, rows.tolist(), strict=True) if id_ is not None]
        assert all(row == rows_of.get(id_, -1) for id_, row in pairs)
        assert sorted(bags.ids[fresh != 0].tolist()) == sorted(oracle.rows.keys() - held_before)
        assert counts[1, [0, 2]].tolist() == [fresh.sum().item(), len(dropped)] and not counts[0].any()
    return index


@pytest.mark.parametrize("rule", RULES, ids=repr)
def test_each_backend_keeps_the_dictionarys_ids_in_the_same_rows(backend, rule):
    index = run_steps(backend, rule, capacity=5, steps=8, per_step=12)
    with de.flags.override(backend="numba"):
        expected = run_steps(torch.device("cpu"), rule, capacity=5, steps=8, per_step=12)
    for name in ("entries", "tags", "waiting"):
        assert torch.equal(getattr(index, name).cpu(), getattr(expected, name))


@pytest.mark.parametrize("rule", RULES, ids=repr)
def test_whole_buckets_on_the_cpu(rule):
    run_steps(torch.device("cpu"), rule, capacity=383, steps=10, per_step=700)


def test_several_buckets(backend):
    run_steps(backend, de.Dynamic(), capacity=257, steps=2, per_step=40)


def test_ids_with_one_tag_in_one_bucket_are_told_apart(backend):
    by_tag = {}
    for id_ in range(2000):
        by_tag.setdefault(id_hash(id_) % 2**16 | 1, []).append(id_)
    first, second = next(ids for ids in by_tag.values() if len(ids) == 2)
    index = IdIndex(de.Dynamic(), 8, range(8), backend)
    indexes = Indexes([index.describe(0)], backend)
    for id_, expected in (first, [0, -1]), (second, [0, 1]):
        bags = laid_out([(0, [[id_]])], backend)
        admit(indexes, bags, torch.full_like(bags.ids, -1), True)
        assert find(indexes, laid_out([(0, [[first, second]])], backend))[0].tolist() == expected


@pytest.mark.parametrize("distinct", [False, True])
def test_addresses_name_the_row_block_and_the_position(backend, distinct):
    drawn = [*EDGE_IDS, *range(20), -1]
    bags = laid_out([(0, [[9]]), (1, [drawn[:5], drawn[5:]])], backend)
    cuts = BucketCuts(np.array([[0, 0, 1], [7, 1, 3]]), np.array([0, 0, 1, 5]))
    every = [9, *drawn]
    expected = [
        sum(bucket_of(id_, 7 * 128) >= cut for cut in (1, 5)) * BLOCK_SIZE
        + (every.index(id_) if distinct else n)
        for n, id_ in enumerate(drawn, 1)
    ]
    assert addresses(bags, cuts, distinct).tolist() == [9, *expected]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_initial_values_are_pooled_and_written(backend, dtype):
    def initial(id_):
        return initial_row(-5, id_, 5, -0.3, 0.2)[2:].to(dtype).float()

    initials = InitialValues([describe_initial(-5, range(2, 5), dtype, -0.3, 0.2), NO_INITIAL], backend)
    bags = laid_out([(0, [[-(2**63), 7, 0], []]), (1, [[4]]), (0, [[-1, 7]])], backend)
    bags.segments.array[2, 5] = 1  # a mean
    rows, weights = torch.tensor([-1, 2, -1, -1, -1, 2], device=backend), torch.arange(1.0, 7, device=backend)
    out, products = torch.ones(12, device=backend), torch.zeros(6, device=backend)
    add_initial(initials, bags._replace(weights=weights), rows, out)
    expected = torch.ones(4, 3)
    expected[0] += initial(-(2**63)) + 3 * initial(0)
    expected[3] += 5 * initial(-1) / 2
    torch.testing.assert_close(out.cpu().view(4, 3), expected)
    dot_initial(initials, bags, rows, out, products)
    dots = [initial(-(2**63)) @ expected[0], 0, initial(0) @ expected[0], 0, initial(-1) @ expected[3] / 2, 0]
    torch.testing.assert_close(products.cpu(), torch.tensor(dots))

    tables, firsts = (
        [torch.ones(4, 3, dtype=each, device=backend) for _ in range(2)] for each in (dtype, None)
    )
    seconds = [torch.ones(4, device=backend) for _ in range(2)]
    rows, fresh = torch.tensor([[3, 2, -1, 0, 1, 2], [1, 0, 0, 1, 1, 0]], device=backend)
    reset_rows(
        Tables([*map(Table, tables, firsts, seconds)], backend), initials, bags, rows, fresh.to(torch.int8)
    )
    ones = torch.ones(3)
    assert torch.equal(tables[0].float().cpu(), torch.stack([ones, initial(-1), ones, initial(-(2**63))]))
    assert seconds[0].tolist() == firsts[0].mean(1).tolist() == [1, 0, 1, 0]
    assert all(part[1].eq(1).all() for part in (tables, firsts, seconds))
