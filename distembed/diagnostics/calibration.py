"""Measures the cost model's *rates*, the seconds per unit of each kind of work, on this job's ranks. It times
real steps of small *probe* models, and fits the rates to those times.
"""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import cycle
from typing import NamedTuple

import numpy as np
import torch

import distembed as de
from distembed.job import Job
from distembed.planning import Plan, Topology
from distembed.planning.estimate import Estimate
from distembed.planning.formatting import counted
from distembed.planning.rates import DEFAULTS, Calibration, Rates

PASSES, STEPS = 3, 4  # the passes are apart in time, so that a slow spell of the machine spoils only one
GPU_BATCH_FACTOR = 16  # a GPU needs more work than a CPU before it outweighs the launches
PRIOR_WEIGHT = 0.06  # a rate e times its initial value costs as much as this relative error in one time
ROUNDS = 60


class Probe(NamedTuple):
    """A small model whose step is timed."""

    tables: int  # per rank
    rows: int
    columns: int
    ids: int  # per bag
    batch_size: int
    kind: str = "table_wise"
    strategy: str | None = "direct"
    optimizer: str = "RowWiseAdagrad"
    features: int = 1  # per table


def probes(topology: Topology) -> Iterator[Probe]:
    """Yields models that between them vary each term of the cost model separately."""
    for tables, features in (1, 1), (32, 1), (2, 64):  # fixed costs
        yield Probe(tables, 1000, 16, 1, 8, features=features)
    for shape in (2, 200_000, 16, 24, 1024), (2, 100_000, 128, 12, 1024), (4, 50_000, 128, 1, 2048):
        yield Probe(*shape)
        if topology.world_size > 1:
            yield Probe(*shape, kind="table_row_wise")
            yield Probe(*shape, kind="table_row_wise", strategy="gather")
            yield Probe(*shape, kind="table_column_wise")
    yield Probe(2, 2000, 128, 24, 1024)  # many ids, few rows to update
    yield Probe(1, 100_000, 128, 12, 1024, optimizer="Adam")
    if topology.world_size > 1:
        yield Probe(2, 2000, 128, 24, 1024, strategy="gather")
        yield Probe(1, 1000, 16, 1, 8, strategy="gather")
        yield Probe(1, 1000, 16, 1, 8, kind="table_column_wise")
        for shape in (1, 1000, 16, 1, 8), (2, 2000, 128, 24, 1024), (1, 50_000, 128, 8, 1024):
            yield Probe(*shape, kind="data_parallel", strategy=None)
    if 1 < topology.local_world_size < topology.world_size:
        for shape in (1, 1000, 16, 1, 8), (4, 50_000, 128, 1, 2048):
            yield Probe(*shape, kind="table_row_wise", strategy="node_reduce")


def calibrate(job: Job) -> tuple[Calibration, float]:
    """Measures the rates of the cost model on this job's ranks. Collective.

    Args:
        job: The ranks and their devices.

    Returns:
        The rates, for `Topology(calibration=...)`, and their median relative error on the timed models.
    """
    from tqdm import tqdm

    topology = replace(job.gather(Topology.detect(job.group, job.device))[0], device_memory=None)
    planned = [(probe, *plan_probe(probe, topology)) for probe in probes(topology)]
    turns = tqdm(planned * PASSES, "calibrating", unit="probe", leave=False, disable=job.rank > 0 or None)
    times = [_time_probe(*turn, job) for turn in turns]
    measured = [min(times[index :: len(planned)]) for index in range(len(planned))]
    estimates = [plan.estimate for _, _, plan in planned]
    rates = fit_rates(estimates, measured, DEFAULTS[topology.device].seconds)
    errors = [
        abs(each.step_seconds(rates) / took - 1) for each, took in zip(estimates, measured, strict=True)
    ]
    return Calibration(topology.device, _describe_source(topology, job), rates), statistics.median(errors)


def time_steps(step: Callable[[], object], job: Job, num_steps: int) -> float:
    """Returns the median seconds of a step after one warm-up, averaged over the ranks. Collective."""
    times = []
    for _ in range(num_steps + 1):
        start = time.perf_counter()
        step()
        torch.get_device_module(job.device).synchronize(job.device)
        times.append(time.perf_counter() - start)
    return statistics.median(map(statistics.mean, zip(*job.gather(times[1:]), strict=True)))


def make_step_function(
    model: torch.nn.Module, optimizer: torch.optim.Optimizer, batches: Sequence[de.KeyedJaggedTensor]
) -> Callable[[], None]:
    """Returns a function that trains the tables for one step, on the next of `batches` at each call."""
    turns = cycle(batches)

    def step() -> None:
        output = model(next(turns)).values()
        output.backward(output.detach())
        optimizer.step()
        optimizer.zero_grad()

    return step


def plan_probe(probe: Probe, topology: Topology) -> tuple[de.EmbeddingBagCollection, Plan]:
    """Returns the probe's model, on the meta device, and its plan."""
    keys = {
        f"t{t}": [f"t{t}f{f}" for f in range(probe.features)]
        for t in range(probe.tables * topology.world_size)
    }
    configs = [
        de.EmbeddingBagConfig(probe.rows, probe.columns, name, feature_names=keys[name]) for name in keys
    ]
    model = de.EmbeddingBagCollection(configs, device="meta", seed=0)
    # More ranks bring more requesters, so a smaller batch keeps an owner's work the same.
    batch_size = probe.batch_size * (1 if topology.device == "cpu" else GPU_BATCH_FACTOR)
    return model, de.plan(
        model,
        topology,
        batch_size=max(1, 2 * batch_size // max(topology.world_size, 2)),
        ids_per_sample={key: probe.ids for each in keys.values() for key in each},
        optimizer=getattr(de.optim, probe.optimizer),
        sharding=dict.fromkeys(keys, probe.kind),
        strategy=dict.fromkeys(keys, probe.strategy) if probe.strategy else None,
    )


def _time_probe(probe: Probe, model: de.EmbeddingBagCollection, plan: Plan, job: Job) -> float:
    """Shards the probe's model by `plan`, and returns the seconds of a training step on random ids."""
    keys = [key for config in model.configs for key in config.feature_names]
    lengths = torch.full((len(keys) * plan.workload.batch_size,), probe.ids)
    generator = torch.Generator().manual_seed(job.rank)
    ids = torch.randint(probe.rows, (STEPS + 1, len(lengths) * probe.ids), generator=generator)
    batches = [de.KeyedJaggedTensor(keys, values, lengths=lengths).to(job.device) for values in ids]
    sharded = de.shard(model, plan, group=job.group, device=job.device)
    optimizer = getattr(de.optim, probe.optimizer)(sharded, lr=0.01)
    return time_steps(make_step_function(sharded, optimizer, batches), job, STEPS)


def _describe_source(topology: Topology, job: Job) -> str:
    """Describes where the rates were measured, and which bandwidths were not, for a plan's report."""
    if topology.device == "cpu":
        device = f"CPU, {counted(torch.get_num_threads(), 'thread')} a rank"
    else:
        device = torch.get_device_module(job.device).get_device_properties(job.device).name
    assumed = ["intra-node"] * (topology.local_world_size == 1) + ["inter-node"] * (topology.nodes == 1)
    ranks = f"{counted(topology.world_size, 'rank')} in {counted(topology.nodes, 'node')} ({device})"
    return f"measured on {ranks}, except the {', '.join([*assumed, 'host'])} and SSD bandwidths"


def fit_rates(estimates: Sequence[Estimate], measured_seconds: Sequence[float], initial: Rates) -> Rates:
    """Fits rates to measured step times, by least squares on logarithms, so that errors are relative.

    A rate that the measurements say nothing about keeps its value in `initial`.
    """

    def scaled_rates(log_factors: np.ndarray) -> Rates:
        """Returns the starting rates, each multiplied by the exponential of its entry in `log_factors`."""
        return Rates(*(np.array(initial) * np.exp(log_factors)).tolist())

    def residuals(log_factors: np.ndarray) -> np.ndarray:
        """Returns the log error of each predicted time, and then a penalty for each rate's change."""
        rates = scaled_rates(log_factors)
        predicted = [estimate.step_seconds(rates) for estimate in estimates]
        return np.concatenate([np.log(np.divide(predicted, measured_seconds)), PRIOR_WEIGHT * log_factors])

    log_factors, damping = np.zeros(len(initial)), 1e-2
    for _ in range(ROUNDS):  # Levenberg-Marquardt
        error = residuals(log_factors)
        slopes = np.column_stack(
            [(residuals(log_factors + step) - error) / 1e-4 for step in 1e-4 * np.eye(len(log_factors))]
        )
        move = np.linalg.solve(
            slopes.T @ slopes + damping * np.eye(len(log_factors)), -slopes.T @ error
        ).clip(-1, 1)
        if np.abs(move).max() < 1e-3:
            break
        better = np.square(residuals(log_factors + move)).sum() < np.square(error).sum()
        log_factors, damping = (log_factors + move, damping / 3) if better else (log_factors, damping * 4)
    return scaled_rates(log_factors)
