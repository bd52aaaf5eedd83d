"""`shard_for_inference`: spreads a model's tables over several devices of one process. A `Grid` says where a
table is cut by rows and columns, and which rank, here a device, holds each shard.
"""

from collections.abc import Sequence

import torch
from torch import nn

from distembed.errors import PlanError
from distembed.inference.encoding import EncodedTable
from distembed.inference.gate import add_gate, blocking_updates, gate_of
from distembed.inference.merge import Device
from distembed.inference.quantizing import encode_all_losslessly, frozen_copy, pack_collections
from distembed.planning import Grid, Plan

_SMALL_BYTES = 2**28  # a table up to this size is never cut unless a plan says so


def shard_for_inference(model: nn.Module, devices: Sequence[Device], plan: Plan | None = None) -> nn.Module:
    """Returns an inference copy of a model, with its tables spread over several devices of this process.

    Every device gets the whole batch of ids, and skips those that it does not hold. No plan changes a stored
    value; a row cut changes only the order of a bag's sum.

    Args:
        model: A float or quantised model. It is left as it is.
        devices: The devices. The dense part, the batch and the results are on the first.
        plan: A plan whose rank `i` stands for `devices[i]`. Without one, whole tables are balanced by bytes,
            and one over 256 MiB that exceeds a device's share is cut by rows.

    Returns:
        The copy, frozen and in evaluation mode.

    Raises:
        PlanError: There is no device, or the plan is for another number of ranks or other tables, or has a
            storage tier.

    Example:
        >>> spread = de.shard_for_inference(de.quantize(model), ["cpu", "cpu"])  # or ["cuda:0", "cuda:1"]
        >>> spread(batch).values().shape
        torch.Size([2, 32])
    """
    if isinstance(devices, str | torch.device | int) or not devices:
        raise PlanError(f"devices is {devices!r}, expected a list of at least one device")
    targets = [torch.device(device) for device in devices]
    with blocking_updates(model):
        tables = encode_all_losslessly(model)
        grids = {} if plan is None else _grids_of_plan(plan, tables, len(targets))
        _place_remaining_tables(grids, tables, len(targets))
        result = frozen_copy(model, pack_collections(model, tables, grids, targets), targets[0])
        if gate := gate_of(model, only_root=True):
            add_gate(result, gate.checkpoint)
    return result


def _grids_of_plan(plan: Plan, tables: Sequence[EncodedTable], num_devices: int) -> dict[str, Grid]:
    """Returns the grid of each table that `plan` does not replicate. Raises `PlanError` if it does not suit.

    One process needs only one copy of a table. So `_place_remaining_tables` places the replicated tables, and
    with `replicas` the other tables are dealt out to the sharding groups in turn.
    """
    if plan.topology.world_size != num_devices:
        raise PlanError(
            f"the plan is for {plan.topology.world_size} ranks, expected {num_devices}: one per device"
        )
    plan.check_shapes({t.config.name: (t.config.num_embeddings, t.config.embedding_dim) for t in tables})
    for name, placement in plan.placements.items():
        if storage := placement.storage:
            raise PlanError(
                f"table {name!r} rests in {storage} in the plan; inference keeps rows on the devices"
            )
    grids: dict[str, Grid] = {}
    for name, placement in plan.placements.items():
        if not placement.replicated:
            first = len(grids) % plan.replicas * plan.group.world_size
            ranks = [[first + rank for rank in row] for row in placement.ranks]
            grids[name] = Grid(placement.row_cuts, placement.column_cuts, ranks)
    return grids


def _place_remaining_tables(grids: dict[str, Grid], tables: Sequence[EncodedTable], num_devices: int) -> None:
    """Adds a grid to `grids` for each table that has none: the largest first, each on the emptiest device.

    A table that exceeds both `_SMALL_BYTES` and one device's share of all bytes is cut by rows instead.
    """
    loads = [0.0] * num_devices
    share = max(sum(table.num_bytes for table in tables) / num_devices, _SMALL_BYTES)
    for table in sorted(tables, key=lambda table: (table.config.name not in grids, -table.num_bytes)):
        name = table.config.name
        if name not in grids:
            num_shards = min(num_devices, table.num_rows) if table.num_bytes > share else 1
            cuts = table.even_cuts(num_shards)
            grids[name] = Grid(
                cuts, (), [[rank] for rank in range(num_shards)] if cuts else [[loads.index(min(loads))]]
            )
        owners = [rank for row in grids[name].ranks for rank in row]
        for rank in owners:
            loads[rank] += table.num_bytes / len(owners)
