"""How long planning takes, how good the plans are, and how they compare with TorchRec's.

    python benchmarks/planner.py

Every figure but the planning time is a prediction of the cost model, for 80 GiB devices, 8 to a node.
"""

import time
from collections import Counter

import numpy as np
import torch

import distembed as de
from distembed.planning.formatting import duration, size

DEVICE = 80 * 2**30
MLPERF_ROWS = [
    *(40_000_000, 39060, 17295, 7424, 20265, 3, 7122, 1543, 63, 40_000_000, 3067956, 405282, 10, 2209),
    *(11938, 155, 4, 976, 14, 40_000_000, 40_000_000, 40_000_000, 590152, 12973, 108, 36),
]
MLPERF_IDS = [3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1]

Tables = dict[str, tuple[int, int, int]]  # rows, columns, ids per sample


def mixed_tables(count: int, seed: int) -> Tables:
    """100 to 20M rows, 16 to 256 columns, 1 to 50 ids."""
    random = np.random.default_rng(seed)
    rows = np.exp(random.uniform(np.log(100), np.log(2e7), count)).astype(int).tolist()
    columns, ids = (2 ** random.integers(4, 9, count)).tolist(), random.integers(1, 51, count).tolist()
    return {f"t{number}": table for number, table in enumerate(zip(rows, columns, ids, strict=True))}


def timed_plan(tables: Tables, world_size: int, **options: object) -> tuple[de.Plan, float]:
    configs = [
        de.EmbeddingBagConfig(*shape[:2], name, feature_names=[name]) for name, shape in tables.items()
    ]
    model = de.EmbeddingBagCollection(configs, device="meta")
    ids = {name: shape[2] for name, shape in tables.items()}
    start = time.perf_counter()
    plan = de.plan(model, de.Topology(world_size, 8, DEVICE), ids_per_sample=ids, **options)
    return plan, time.perf_counter() - start


def torchrec_sharding(tables: Tables, batch_size: int) -> tuple[dict[str, object], float]:
    """The plan of TorchRec's default planner, told the same bag lengths and optimizer, as our constraints."""
    import torchrec
    from torch.distributed.optim import _apply_optimizer_in_backward
    from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
    from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
    from torchrec.optim.rowwise_adagrad import RowWiseAdagrad

    configs = [
        torchrec.EmbeddingBagConfig(*shape[:2], name, feature_names=[name]) for name, shape in tables.items()
    ]
    model = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
    _apply_optimizer_in_backward(RowWiseAdagrad, model.parameters(), {"lr": 0.01})
    start = time.perf_counter()
    planner = EmbeddingShardingPlanner(
        Topology(world_size=8, compute_device="cuda", hbm_cap=DEVICE, local_world_size=8),
        batch_size=batch_size,
        constraints={
            name: ParameterConstraints(pooling_factors=[shape[2]]) for name, shape in tables.items()
        },
    )
    (placed,) = planner.plan(model, [EmbeddingBagCollectionSharder()]).plan.values()
    took = time.perf_counter() - start

    sharding: dict[str, object] = {}
    for name, table in placed.items():
        if table.sharding_type == "data_parallel":
            sharding[name] = "data_parallel"
            continue
        shards = [shard for shard in table.sharding_spec.shards if all(shard.shard_sizes)]
        owners = {tuple(shard.shard_offsets): shard.placement.rank() for shard in shards}
        rows, columns = (sorted(set(starts)) for starts in zip(*owners, strict=True))
        sharding[name] = de.Grid(rows[1:], columns[1:], [[owners[r, c] for c in columns] for r in rows])
    return sharding, took


def line(label: str, plan: de.Plan, took: float) -> str:
    estimate = plan.estimate
    return (
        f"  {label:<26} planned in {took:5.2f} s; step {duration(estimate.step_seconds())}; busiest rank "
        f"looks up {estimate.imbalance():.2f}x the mean ({estimate.imbalance('named_bytes'):.2f}x before "
        f"deduplication); returns {size(estimate.counters['output_bytes_sent'].sum())}, "
        f"sends {size(estimate.counters['bytes_sent'].sum())}"
    )


def scale() -> None:
    for world_size, batch_size, seed in (128, 512, 0), (128, 4096, 1), (1024, 512, 0):
        tables = mixed_tables(1000, seed)
        plan, took = timed_plan(tables, world_size, batch_size=batch_size)
        table_wise = (world_size - 1) * batch_size * 4 * sum(shape[1] for shape in tables.values())
        kinds = Counter(f"{each.kind}/{each.strategy}" for each in plan.placements.values())
        print(f"1,000 tables on {world_size} ranks, batch {batch_size}\n{line('ours', plan, took)}")
        returned = plan.estimate.counters["output_bytes_sent"].sum()
        print(f"  returns {returned / table_wise:.2f}x table-wise; {dict(kinds)}")


def mlperf() -> None:
    tables = {
        f"t{n}": (rows, 128, ids) for n, (rows, ids) in enumerate(zip(MLPERF_ROWS, MLPERF_IDS, strict=True))
    }
    for batch_size in (512, 8192):
        sharding, took = torchrec_sharding(tables, batch_size)
        direct = dict.fromkeys(tables, "direct")
        theirs, _ = timed_plan(tables, 8, batch_size=batch_size, sharding=sharding, strategy=direct)
        helped, _ = timed_plan(tables, 8, batch_size=batch_size, sharding=sharding)
        print(f"MLPerf on 8 ranks, batch {batch_size}")
        print(line("ours", *timed_plan(tables, 8, batch_size=batch_size)))
        print(line("TorchRec's", theirs, took))
        print(line("its cells, our strategies", helped, took))


if __name__ == "__main__":
    scale()
    mlperf()
