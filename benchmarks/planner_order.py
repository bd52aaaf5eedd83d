"""Whether the calibrated cost model orders plans as their step times do, on two ranks of this machine.

    python benchmarks/planner_order.py

It calibrates, then times plans for two models that the calibration has not seen, on Zipf ids. Run it alone.
"""

import os
import statistics
from dataclasses import replace

import numpy as np
import torch

import distembed as de
from distembed.diagnostics.calibration import calibrate, make_step_function, time_steps
from distembed.job import Job, join, launch, pick_device

BATCH, BATCHES, PASSES, STEPS = 2048, 6, 7, 3
MODELS = {  # rows, columns and ids per sample of each table
    "long bags": [(300_000, 64, 30), (100_000, 128, 10), (200_000, 32, 20), (20_000, 64, 4), (500, 32, 8)],
    "short bags": [(150_000, 96, 1), (80_000, 96, 2), (50_000, 64, 1), (3000, 64, 3), (40, 32, 1)] * 2,
}


def choices(tables: dict[str, tuple[int, int, int]]) -> dict[str, dict[str, object]]:
    def every(sharding: object, strategy: str | None = None) -> dict[str, object]:
        kinds = {
            name: sharding(*shape[:2]) if callable(sharding) else sharding for name, shape in tables.items()
        }
        return {"sharding": kinds, "strategy": strategy and dict.fromkeys(tables, strategy)}

    layouts = {
        "table_wise": "table_wise",
        "row_wise": "row_wise",
        "column_wise": "column_wise",
        "all on rank 0": de.Grid([], [], [[0]]),
        "rows cut 9:1": lambda rows, columns: de.Grid([rows * 9 // 10], [], [[0], [1]]),
        "2 x 2 grid": lambda rows, columns: de.Grid([rows // 2], [columns // 2], [[0, 1], [1, 0]]),
        "8 row blocks": lambda rows, columns: de.Grid(
            [rows * i // 8 for i in range(1, 8)], [], [[0], [1]] * 4
        ),
    }
    forced = {
        f"{name}, {how}": every(layout, how)
        for name, layout in layouts.items()
        for how in ("direct", "gather")
    }
    return {"the planner's own": {}, "data_parallel": every("data_parallel"), **forced}


def batches_for(tables: dict[str, tuple[int, int, int]], rank: int) -> list[de.KeyedJaggedTensor]:
    """Zipf(1.05) ids, scattered over the rows."""
    random, values = np.random.default_rng(rank), []
    for number, (rows, _, ids) in enumerate(tables.values()):
        weights = np.random.default_rng(number).permutation(np.arange(1, rows + 1) ** -1.05)
        values.append(random.choice(rows, (BATCHES, BATCH * ids), p=weights / weights.sum()))
    lengths = torch.tensor([shape[2] for shape in tables.values()]).repeat_interleave(BATCH)
    return [
        de.KeyedJaggedTensor(list(tables), ids, lengths=lengths)
        for ids in torch.from_numpy(np.hstack(values))
    ]


def spearman(first: list[float], second: list[float]) -> float:
    return float(np.corrcoef(*(np.argsort(np.argsort(values)) for values in (first, second)))[0, 1])


def compare(label: str, topology: de.Topology, job: Job) -> None:
    tables = {f"t{number}": shape for number, shape in enumerate(MODELS[label])}
    configs = [
        de.EmbeddingBagConfig(*shape[:2], name, feature_names=[name]) for name, shape in tables.items()
    ]
    samples, batches = (
        batches_for(tables, 1000),
        [each.to(job.device) for each in batches_for(tables, job.rank)],
    )
    predicted, steps = {}, {}
    for name, options in choices(tables).items():
        model = de.EmbeddingBagCollection(configs, device="meta")
        plan = de.plan(model, topology, batch_size=BATCH, samples=samples, **options)
        model = de.shard(model, plan, group=job.group, device=job.device)
        predicted[name] = plan.estimate.step_seconds()
        steps[name] = make_step_function(model, de.optim.RowWiseAdagrad(model, lr=0.01), batches)
    passes = [[time_steps(step, job, STEPS) for step in steps.values()] for _ in range(PASSES)]
    measured = dict(zip(steps, map(statistics.median, zip(*passes, strict=True)), strict=True))
    if job.rank == 0:
        print(f"\n{label:<26} predicted  measured")
        for name in sorted(measured, key=measured.__getitem__):
            print(f"  {name:<24}{predicted[name] * 1e3:7.1f} ms{measured[name] * 1e3:7.1f} ms")
        print(
            f"  Spearman over {len(steps)} plans: {spearman([*predicted.values()], [*measured.values()]):.2f}"
        )


def main() -> None:
    with join(pick_device()) as job:
        calibration, error = calibrate(job)
        if job.rank == 0:
            print(f"Rates {calibration.source}; median error on the probes {error:.0%}")
            print(", ".join(f"{name} {rate:.2g}" for name, rate in calibration.seconds._asdict().items()))
        for label in MODELS:
            compare(label, replace(de.Topology.detect(job.group, job.device), calibration=calibration), job)


if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = "1"
    launch(2, main)
