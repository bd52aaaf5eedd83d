"""`distembed.plan`: describes the model's workload, searches for the best placement, and returns a `Plan`. A
*unit* is one table or several kept together, and a *packing* assigns all units' shards to ranks.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from distembed.errors import InputError, PlanError
from distembed.jagged import is_batch
from distembed.planning.candidates import Candidates, memory_limits
from distembed.planning.capacity import check_fit
from distembed.planning.constraints import PlacementUnit, build_units
from distembed.planning.cost import reserved_bytes
from distembed.planning.groups import ShardingGroup
from distembed.planning.packing import Packing
from distembed.planning.placement import SSD, Grid, Host, Placement
from distembed.planning.plans import Plan
from distembed.planning.reasons import explain_placement
from distembed.planning.search import Search
from distembed.planning.skew import Skew
from distembed.planning.spill import grow_caches, spill_progressively
from distembed.planning.topology import Topology
from distembed.planning.validation import amount, check_known
from distembed.planning.workload import CommDtype, Table, Use, Workload, comm_dtypes
from distembed.tables import TableConfig, find_collections
from distembed_kernels.update.rules import ROWWISE_ADAGRAD


def plan(
    model: nn.Module,
    topology: Topology | None = None,
    *,
    replicas: int = 1,
    batch_size: int = 512,
    ids_per_sample: Mapping[str, float] | None = None,
    optimizer: Callable[..., Optimizer] | Optimizer | None = None,
    sharding: Mapping[str, str | Grid] | None = None,
    storage: Mapping[str, SSD | Host | None] | None = None,
    strategy: Mapping[str, str] | None = None,
    ranks: Mapping[str, Sequence[int]] | None = None,
    together: Sequence[Sequence[str]] = (),
    samples: Iterable[Any] | None = None,
    index_dtype: torch.dtype = torch.int64,
    comm_dtype: CommDtype = None,
) -> Plan:
    """Finds the placement of a model's tables with the shortest predicted step.

    It needs no process group and allocates no table. The same arguments always give the same plan.

    Args:
        model: A collection, or any module that holds some. It may be on the meta device.
        topology: The machines. The default is `Topology.detect()`.
        replicas: For 2D parallelism. The ranks form this many equal groups of neighbours, each with a sharded
            copy of the tables. Lookups stay inside a group, and `step()` sums the gradients over the copies,
            so results do not change. `sharding` and `ranks` then describe one group, numbered from 0.
        batch_size: The samples in one rank's batch.
        ids_per_sample: The mean bag length, by feature. It overrides what `samples` shows; without either it
            is 1.
        optimizer: A class from `distembed.optim`, for the size of its state. The default is `RowWiseAdagrad`.
            Creating another optimizer later raises `PlanError` if its state does not fit.
        sharding: By table, a `Grid` or a kind: `"table_wise"`, `"row_wise"`, `"column_wise"`,
            `"table_row_wise"`, `"table_column_wise"`, `"grid_shard"` or `"data_parallel"`.
        storage: By table, an `SSD` or a `Host`. By default a table is on the device if it fits.
        strategy: By table, how pooled results return: `"direct"`, `"gather"` or `"node_reduce"`.
        ranks: By table, the ranks that may hold it.
        together: Lists of tables that must have the same grid of ranks.
        samples: Batches from which to measure the bags' lengths and the skew of the ids.
        index_dtype: What `shard` will be given, for the size of the traffic.
        comm_dtype: The same.

    Returns:
        The plan, for `shard`.

    Raises:
        PlanError: The tables do not fit, or an argument names an unknown table, feature or kind, or does not
            suit the topology.

    Example:
        >>> plan = de.plan(model, de.Topology(2), sharding={"item": "row_wise"})
        >>> [shard.rows for shard in plan.shards("item")]
        [range(0, 500), range(500, 1000)]
    """
    if topology is None:
        topology = Topology.detect()
    if not isinstance(topology, Topology):
        raise PlanError(f"the topology is {topology!r}, expected a distembed.Topology")
    group = ShardingGroup(topology, replicas)
    lengths = _checked_mapping("ids_per_sample", ids_per_sample)
    workload = _build_workload(model, batch_size, lengths, samples, optimizer, index_dtype, comm_dtype)
    units = build_units(
        workload,
        group,
        _checked_mapping("sharding", sharding),
        _checked_mapping("storage", storage),
        _checked_mapping("strategy", strategy),
        _checked_mapping("ranks", ranks),
        together,
    )
    best = _search_with_spilling(units, workload, group)
    # On the host, rows take no memory until they are written. Plan for all of them first, which is safer, and
    # count on that only if they do not fit.
    on_host = [member.name for unit in units for member in unit.members if member.tier is Host]
    if best.overflow and on_host:
        free = {name: replace(workload.tables[name], host_rows_free=True) for name in on_host}
        workload = replace(workload, tables=workload.tables | free)
        best = _search_with_spilling(
            [_refresh_demands(workload, unit, group) for unit in units], workload, group
        )

    placements = _to_placements(best)
    result = Plan(topology, {name: placements[name] for name in workload.tables}, workload, group.replicas)
    check_fit(result.estimate, workload, {m.name for unit in units if unit.constrained for m in unit.members})
    if cached := [
        member.name
        for candidates in best.candidate_sets
        for member in candidates.unit.members
        if member.spilled
    ]:
        return replace(result, placements=grow_caches(result.placements, cached, result.estimate))
    return result


def _search_with_spilling(
    units: Sequence[PlacementUnit], workload: Workload, group: ShardingGroup
) -> Packing:
    """Returns the best packing with the tables on the devices. If that overflows, it moves more and more
    tables to host memory or SSD until they fit. If they never do, it returns the smallest overflow's packing.
    """
    limits = memory_limits(group, reserved_bytes(workload, group))
    candidate_sets = [Candidates(unit, workload, group) for unit in units]
    best = Search(candidate_sets, group, limits).best()
    for spilled in spill_progressively(candidate_sets, group, limits) if best.overflow else ():
        best = min(best, Search(spilled, group, limits).best(), key=lambda packing: packing.score)
        if not best.overflow:
            break
    return best


def _refresh_demands(workload: Workload, unit: PlacementUnit, group: ShardingGroup) -> PlacementUnit:
    """Returns `unit` with each table's expected lookups taken from `workload`."""
    members = (m._replace(demand=workload.demand(m.name, group)) for m in unit.members)
    return replace(unit, members=tuple(members))


def _checked_mapping(what: str, given: Mapping[str, Any] | None) -> Mapping[str, Any]:
    """Returns the argument named `what`, or {} for None. Raises `PlanError` if it is not a mapping."""
    if not isinstance(given, Mapping | None):
        raise PlanError(f"{what} is {given!r}, expected a mapping by name")
    return given or {}


def _to_placements(packing: Packing) -> dict[str, Placement]:
    """Converts the search's result to each table's `Placement`, by name, with the reason for it."""
    placements = {}
    for unit, candidates in enumerate(packing.candidate_sets):
        for member in candidates.unit.members:
            why = explain_placement(packing, unit, member)
            placements[member.name] = candidates.placement(
                member, packing.choices[unit], packing.ranks[unit], why
            )
    return placements


def _build_workload(
    model: nn.Module,
    batch_size: int,
    ids_per_sample: Mapping[str, float],
    samples: Iterable[Any] | None,
    optimizer: Callable[..., Optimizer] | Optimizer | None,
    index_dtype: torch.dtype,
    comm_dtype: CommDtype,
) -> Workload:
    """Describes the model's tables and their expected lookups. The arguments are those of `plan`."""
    if not isinstance(model, nn.Module):
        raise PlanError(
            f"the model is a {type(model).__name__}, expected an nn.Module that holds collections"
        )
    collections = list(find_collections(model).values())
    readers = defaultdict(list)
    for number, collection in enumerate(collections):
        for config in collection.configs:
            readers[config.name].append((number, config))
    if not readers:
        raise PlanError(
            "the model holds no distembed EmbeddingBagCollection or EmbeddingCollection; "
            "convert torch's tables with distembed.from_torch, and TorchRec's with distembed.from_torchrec"
        )
    if index_dtype not in (torch.int32, torch.int64):
        raise PlanError(f"index_dtype is {index_dtype!r}, expected torch.int32 or torch.int64")
    forward, backward = comm_dtypes(comm_dtype)
    rule = ROWWISE_ADAGRAD if optimizer is None else _update_rule_of(optimizer)

    keys = {key: None for pairs in readers.values() for _, config in pairs for key in config.feature_names}
    check_known("ids_per_sample", ids_per_sample, keys, "feature")
    ids_by_feature, lengths = ({}, {}) if samples is None else _measure_samples(samples, keys)
    lengths |= {key: amount(f"ids_per_sample[{key!r}]", ids) for key, ids in ids_per_sample.items()}

    tables = {}
    for name, pairs in readers.items():
        configs = [config for _, config in pairs]
        shapes = {(config.num_embeddings, config.embedding_dim, config.dtype.itemsize) for config in configs}
        if len(shapes) > 1:
            raise PlanError(
                f"several tables are named {name!r} but differ in shape or type; give each its own name"
            )
        uses = tuple(
            Use(
                number,
                collections[number].pooled,
                collections[number].weighted,
                len(config.feature_names),
                sum(lengths.get(key, 1.0) for key in config.feature_names),
            )
            for number, config in pairs
        )
        if (dynamic := configs[0].dynamic) is None:
            tables[name] = Table(*shapes.pop(), rule, uses, _estimate_skew(configs, ids_by_feature))
        else:  # a row's index entry is an id, a score and a tag; its admission counter is an id and a score
            tables[name] = Table(*shapes.pop(), rule, uses, index_size=18 + 16 * (dynamic.admit_after > 1))
    table_parameter_ids = {
        id(parameter) for collection in collections for parameter in collection.parameters()
    }
    dense = sum(p.numel() * p.element_size() for p in model.parameters() if _is_dense(p, table_parameter_ids))
    return Workload(tables, batch_size, index_dtype.itemsize, forward.itemsize, dense, backward.itemsize)


def _update_rule_of(optimizer: Any) -> int:
    """Returns the kernels' number for the update rule of a `distembed.optim` optimizer, of its class, or of a
    `functools.partial` of its class. Anything else raises `PlanError`.
    """
    kind: Any = optimizer.func if isinstance(optimizer, partial) else optimizer
    if not hasattr(kind, "rule_for"):
        raise PlanError(f"the optimizer is {optimizer!r}, expected a class from distembed.optim")
    if hasattr(optimizer, "param_groups"):
        return int(optimizer.current_rule())
    try:
        return int(kind.rule_for(getattr(optimizer, "keywords", {})))
    except ValueError as error:
        raise PlanError(f"the optimizer's {error}") from None


def _is_dense(parameter: nn.Parameter, table_parameter_ids: set[int]) -> bool:
    """Whether a parameter is neither lazy nor a table's, going by its `id()`."""
    return id(parameter) not in table_parameter_ids and not nn.parameter.is_lazy(parameter)


def _measure_samples(
    samples: Iterable[Any], keys: Collection[str]
) -> tuple[dict[str, list[np.ndarray]], dict[str, float]]:
    """Returns two dicts by feature: the ids in each sample batch, and the mean number of ids per sample.

    A bag that several samples of a variable batch share counts once.
    """
    ids: dict[str, list[np.ndarray]] = defaultdict(list)
    num_samples: Counter[str] = Counter()
    batches: Iterable[Any] = [samples] if is_batch(samples) else samples
    for batch in batches:
        if not is_batch(batch):
            raise PlanError(f"a sample is a {type(batch).__name__}, expected a KeyedJaggedTensor")
        values, counts = batch.values(), batch.length_per_key()
        if values.is_floating_point() or min(counts, default=0) < 0 or sum(counts) != values.numel():
            raise InputError(
                f"a sample has {values.numel()} {values.dtype} ids and lengths that add up to {sum(counts)}, "
                "expected integer ids, as many as the lengths say"
            )
        for key, part in zip(batch.keys(), values.cpu().split(counts), strict=True):
            if key in keys:
                ids[key].append(part.numpy().astype(np.int64))
                num_samples[key] += batch.stride()
    if not +num_samples:
        raise PlanError("the samples hold no bag of any feature of the model")
    return ids, {key: sum(map(len, ids[key])) / count for key, count in num_samples.items() if count}


def _estimate_skew(configs: list[TableConfig], ids_by_feature: dict[str, list[np.ndarray]]) -> Skew | None:
    """Estimates a table's id distribution from the sampled ids of its features; None if there are none."""
    parts = [
        part for config in configs for key in config.feature_names for part in ids_by_feature.get(key, ())
    ]
    if not parts:
        return None
    ids, rows = np.concatenate(parts), configs[0].num_embeddings
    ids = ids[(ids >= 0) & (ids < rows)]  # a job with out_of_range="skip" looks the others up nowhere
    return Skew.from_sample(ids, rows) if len(ids) else None
