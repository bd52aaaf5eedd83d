"""Moves the tables with the fewest lookups per byte to host memory or SSD when the devices are full. A *unit*
is one table or several kept together, and its `Candidates` are its sharding options with their costs.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from distembed.planning.candidates import DEVICE_MEMORY, HOST_MEMORY, REQUESTER_MEMORY, Candidates
from distembed.planning.constraints import Member
from distembed.planning.estimate import Estimate
from distembed.planning.groups import ShardingGroup
from distembed.planning.placement import SSD, Host, Placement

DEVICE_FILLS = (0.95, 0.85, 0.7, 0.5, 0.25, 0)  # shares of device memory for tables, tried in turn
CACHE_FILL = {"cuda": 0.9, "cpu": 0.5}  # of free memory, for caches; a CPU needs its page cache too
HOST_FILL = 0.8  # of host memory; the rest is for data loading and the system


def spill_progressively(
    candidate_sets: Sequence[Candidates], group: ShardingGroup, limits: np.ndarray
) -> Iterator[list[Candidates]]:
    """Yields versions of `candidate_sets` that have more and more units moved off the devices. `limits` has
    the device and host bytes that a rank may fill.
    """
    # A CPU's host memory is its device memory, so moving rows there frees nothing.
    host = HOST_FILL * (group.host_memory or 0) * group.nodes if group.device != "cpu" else 0
    if not host and group.ssd_directory is None:
        return
    world = group.world_size
    host -= sum(candidates.total[:, HOST_MEMORY].min() for candidates in candidate_sets)
    tiers: list[SSD | Host] = [Host(1)] if host > 0 else []
    tiers += [SSD(group.ssd_directory, 1)] if group.ssd_directory is not None else []
    moved = [[_with_storage_tier(candidates, tier) for tier in tiers] for candidates in candidate_sets]
    sizes = np.array(  # [units, on the device and then in each tier, bytes in all and on the fullest rank]
        [
            [_min_device_bytes(option, world) for option in (candidates, *others)]
            for candidates, others in zip(candidate_sets, moved, strict=True)
        ]
    )
    ids = [
        sum(m.demand.pooled_ids + m.demand.sequence_ids for m in candidates.unit.members)
        for candidates in candidate_sets
    ]
    hottest_first = np.argsort(-np.divide(ids, sizes[:, 0, 0]), kind="stable")

    last = list(candidate_sets)
    for fill in DEVICE_FILLS if tiers else ():
        chosen, host_left = list(candidate_sets), host
        left = fill * limits[0] * world - sizes[:, :, 0].min(1).sum()
        for unit in hottest_first:
            (resident, cell), (cached, _) = sizes[unit, :2]
            if resident <= cached or (resident - cached <= left and cell <= limits[0]):
                left -= max(resident - cached, 0)
                continue
            for candidates in moved[unit]:
                needs = (
                    candidates.total[:, HOST_MEMORY].min() - candidate_sets[unit].total[:, HOST_MEMORY].min()
                )
                on_one_node = candidates.heaviest[:, HOST_MEMORY].min() <= HOST_FILL * (
                    group.host_memory or 0
                )
                if not needs or (needs <= host_left and on_one_node):
                    chosen[unit], host_left = candidates, host_left - needs
                    break
            else:
                left -= resident - cached
        if chosen != last:
            yield (last := chosen)


def _min_device_bytes(candidates: Candidates, world_size: int) -> tuple[float, float]:
    """Returns the least device bytes that any of a unit's options takes: (on all ranks, on the fullest)."""
    shared = candidates.total[:, REQUESTER_MEMORY]
    return (candidates.total[:, DEVICE_MEMORY] + world_size * shared).min(), (
        candidates.heaviest[:, DEVICE_MEMORY] + shared
    ).min()


def _with_storage_tier(candidates: Candidates, tier: SSD | Host) -> Candidates:
    """Returns a unit's candidates recomputed with its tables on `tier`, except those that have a storage."""

    def move(member: Member) -> Member:
        """Returns the table with `tier` as its storage, unless it already has a storage."""
        return member if member.storage else member._replace(storage=tier, spilled=True)

    return Candidates(
        replace(candidates.unit, members=tuple(map(move, candidates.unit.members))),
        candidates.workload,
        candidates.group,
    )


def grow_caches(
    placements: dict[str, Placement], names: list[str], estimate: Estimate
) -> dict[str, Placement]:
    """Returns `placements` with the caches of the tables `names` enlarged, in proportion to their present
    size, to fill `CACHE_FILL` of each device's free memory.
    """
    topology, grown = estimate.topology, dict(placements)
    cached = np.zeros(topology.world_size)
    for name in names:
        np.add.at(cached, estimate.tables[name].ranks, estimate.tables[name].memory)
    growth = 1 + CACHE_FILL[topology.device] * (topology.capacity - estimate.device_bytes) / np.maximum(
        cached, 1
    )
    for name in names:
        placement = placements[name]
        assert placement.storage is not None
        rows = placement.storage.cache_rows * growth[estimate.tables[name].ranks].min()
        rows = max(placement.storage.cache_rows, int(min(rows, np.diff(placement.row_edges).max())))
        grown[name] = replace(placement, storage=replace(placement.storage, cache_rows=rows))
    return grown
