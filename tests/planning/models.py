"""Models from a few numbers, and facts about plans worked out from their shards alone."""

import numpy as np
import torch

import distembed as de

GIB = 2**30
KINDS = [
    "table_wise",
    "row_wise",
    "column_wise",
    "table_row_wise",
    "table_column_wise",
    "grid_shard",
    "data_parallel",
]


def bags(**shapes):
    """A table per keyword, `(rows, columns)`, with one feature of the same name."""
    configs = [de.EmbeddingBagConfig(*shape, name, feature_names=[name]) for name, shape in shapes.items()]
    return de.EmbeddingBagCollection(configs, device="meta")


def batch(length, **ids):
    values = torch.cat([torch.as_tensor(each) for each in ids.values()])
    return de.KeyedJaggedTensor(list(ids), values, lengths=torch.full((len(values) // length,), length))


def zipf(rows, count, seed, power=1.05):
    """Ids sorted by frequency: row 0 is the hottest."""
    weights = np.arange(1, rows + 1) ** -power
    return np.random.default_rng(seed).choice(rows, count, p=weights / weights.sum())


def assert_covers(plan, table, rows, columns):
    shards = plan.shards(table)
    assert all(
        0 <= shard.rank < plan.topology.world_size and shard.rows and shard.columns for shard in shards
    )
    if plan.placements[table].replicated:
        assert shards == [(rank, range(rows), range(columns)) for rank in range(plan.topology.world_size)]
        return
    size = plan.topology.world_size // plan.replicas
    first = [shard for shard in shards if shard.rank < size]
    assert shards == [s._replace(rank=s.rank + n * size) for n in range(plan.replicas) for s in first]
    shards = first
    for blocks, size in ({s.rows for s in shards}, rows), ({s.columns for s in shards}, columns):
        ordered = sorted(blocks, key=lambda block: block.start)
        assert [0, *(block.stop for block in ordered)] == [*(block.start for block in ordered), size]
    assert len({(shard.rows, shard.columns) for shard in shards}) == len(shards)
    assert sum(len(shard.rows) * len(shard.columns) for shard in shards) == rows * columns


def resident_bytes(plan):
    """By rank, for fp32 tables under row-wise Adagrad."""
    held = np.zeros(plan.topology.world_size)
    for table, placement in plan.placements.items():
        for shard in plan.shards(table):
            rows = (
                min(len(shard.rows), placement.storage.cache_rows) if placement.storage else len(shard.rows)
            )
            held[shard.rank] += 4 * rows * (len(shard.columns) + 1)
    return held


def owners(plan, table):
    return [shard.rank for shard in plan.shards(table)]
