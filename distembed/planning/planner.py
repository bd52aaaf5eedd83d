"""From a model and a topology to a plan."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from distembed.errors import PlanError
from distembed.planning.capacity import check_fit
from distembed.planning.constraints import units_of
from distembed.planning.cost import reserve
from distembed.planning.menu import Menu, memory_limits
from distembed.planning.packing import Packing
from distembed.planning.placement import SSD, Grid, Host, Placement
from distembed.planning.plans import Plan
from distembed.planning.reasons import reason
from distembed.planning.search import Search
from distembed.planning.spill import grow_caches, spills
from distembed.planning.survey import survey
from distembed.planning.topology import Topology


def plan(
    model: nn.Module,
    topology: Topology | None = None,
    *,
    batch_size: int = 512,
    ids_per_sample: Mapping[str, float] | None = None,
    optimizer: Any = None,
    sharding: Mapping[str, str | Grid] | None = None,
    storage: Mapping[str, SSD | Host | None] | None = None,
    strategy: Mapping[str, str] | None = None,
    ranks: Mapping[str, Sequence[int]] | None = None,
    together: Sequence[Sequence[str]] = (),
    samples: Iterable[Any] | None = None,
    index_dtype: torch.dtype = torch.int64,
    comm_dtype: torch.dtype | None = None,
) -> Plan:
    """Finds the placement of `model`'s tables with the shortest predicted step. Allocates nothing.

    Args:
        topology: defaults to `Topology.detect()`.
        batch_size: per rank.
        ids_per_sample: mean bag length by feature; 1 where neither this nor `samples` says.
        optimizer: a class from `distembed.optim`, for the size of its state. Defaults to row-wise Adagrad.
        sharding: by table, one of the seven kinds or a `Grid`.
        storage: by table, `SSD` or `Host`.
        strategy: by table, how pooled results return: `"direct"`, `"gather"` or `"node_reduce"`.
        ranks: by table, the ranks that may hold it.
        together: lists of tables that must lie on the same ranks.
        samples: `KeyedJaggedTensor` batches to measure bag lengths and the skew of ids from.
        index_dtype, comm_dtype: as will be given to `shard`, for the size of the traffic.

    Raises:
        PlanError: the tables do not fit, or an argument does not suit the model or the topology.
    """
    if topology is None:
        topology = Topology.detect()
    if not isinstance(topology, Topology):
        raise PlanError(f"the topology is {topology!r}, expected a distembed.Topology")
    lengths = _by_name("ids_per_sample", ids_per_sample)
    workload = survey(model, batch_size, lengths, samples, optimizer, index_dtype, comm_dtype)
    units = units_of(
        workload,
        topology,
        _by_name("sharding", sharding),
        _by_name("storage", storage),
        _by_name("strategy", strategy),
        _by_name("ranks", ranks),
        together,
    )

    limits = memory_limits(topology, reserve(workload, topology))
    menus = [Menu(unit, workload, topology) for unit in units]
    best = Search(menus, topology, limits).best()
    for spilled in spills(menus, topology, limits) if best.overflow else ():
        best = min(best, Search(spilled, topology, limits).best(), key=lambda packing: packing.score)
        if not best.overflow:
            break

    placements = _placements(best)
    result = Plan(topology, {name: placements[name] for name in workload.tables}, workload)
    check_fit(result.estimate, workload, {m.name for unit in units if unit.constrained for m in unit.members})
    if cached := [member.name for menu in best.menus for member in menu.unit.members if member.spilled]:
        return replace(result, placements=grow_caches(result.placements, cached, result.estimate))
    return result


def _by_name(what: str, given: Mapping[str, Any] | None) -> Mapping[str, Any]:
    if not isinstance(given, Mapping | None):
        raise PlanError(f"{what} is {given!r}, expected a mapping by name")
    return given or {}


def _placements(packing: Packing) -> dict[str, Placement]:
    placements = {}
    for unit, menu in enumerate(packing.menus):
        for member in menu.unit.members:
            why = reason(packing, unit, member)
            placements[member.name] = menu.placement(member, packing.choices[unit], packing.ranks[unit], why)
    return placements
