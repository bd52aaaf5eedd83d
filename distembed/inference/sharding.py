"""`shard_for_inference`: one process, several devices."""

from collections.abc import Sequence

import torch
from torch import nn

from distembed.errors import PlanError
from distembed.inference.encoding import EncodedTable
from distembed.inference.gate import add_gate, gate_of, holding_changes_back
from distembed.inference.merge import Device
from distembed.inference.quantizing import copy_with, pack_collections, tables_as_they_are
from distembed.planning import Grid, Plan

_SMALL_BYTES = 2**28  # a table up to this size is never cut unless a plan says so


def shard_for_inference(model: nn.Module, devices: Sequence[Device], plan: Plan | None = None) -> nn.Module:
    """An inference copy of `model`, quantised or not, with its tables spread over `devices`.

    Rank `i` of `plan` is `devices[i]`; with no plan the devices get about the same bytes. The rest of the
    model and the results go to `devices[0]`.
    """
    if isinstance(devices, str | torch.device | int) or not devices:
        raise PlanError(f"devices is {devices!r}, expected a list of at least one device")
    places = [torch.device(device) for device in devices]
    with holding_changes_back(model):
        tables = tables_as_they_are(model)
        grids = {} if plan is None else _planned(plan, tables, len(places))
        _balance(grids, tables, len(places))
        result = copy_with(model, pack_collections(model, tables, grids, places), places[0])
        if gate := gate_of(model, only_root=True):
            add_gate(result, gate.checkpoint)
    return result


def _planned(plan: Plan, tables: Sequence[EncodedTable], devices: int) -> dict[str, Grid]:
    """One process reads a batch once, so a replicated table needs one copy and is left to `_balance`."""
    if plan.topology.world_size != devices:
        raise PlanError(
            f"the plan is for {plan.topology.world_size} ranks, expected {devices}: one per device"
        )
    plan.check_shapes({t.config.name: (t.config.num_embeddings, t.config.embedding_dim) for t in tables})
    for name, placement in plan.placements.items():
        if storage := placement.storage:
            raise PlanError(
                f"table {name!r} rests in {storage} in the plan; inference keeps rows on the devices"
            )
    return {
        name: Grid(placement.row_cuts, placement.column_cuts, placement.ranks)
        for name, placement in plan.placements.items()
        if not placement.replicated
    }


def _balance(grids: dict[str, Grid], tables: Sequence[EncodedTable], devices: int) -> None:
    """Places the tables that have no grid yet: the largest first, each on the emptiest device."""
    loads = [0.0] * devices
    share = max(sum(table.size for table in tables) / devices, _SMALL_BYTES)
    for table in sorted(tables, key=lambda table: (table.config.name not in grids, -table.size)):
        name = table.config.name
        if name not in grids:
            pieces = min(devices, table.rows) if table.size > share else 1
            cuts = table.even_cuts(pieces)
            grids[name] = Grid(
                cuts, (), [[rank] for rank in range(pieces)] if cuts else [[loads.index(min(loads))]]
            )
        owners = [rank for row in grids[name].ranks for rank in row]
        for rank in owners:
            loads[rank] += table.size / len(owners)
