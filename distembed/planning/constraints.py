"""Checks the user's constraints on placement, and groups the tables into *units*: a unit is one table, or
several that must have their shards on the same ranks.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from distembed.errors import PlanError
from distembed.planning.groups import ShardingGroup
from distembed.planning.placement import (
    KINDS,
    SSD,
    STRATEGIES,
    Grid,
    Host,
    Placement,
    check_strategy_and_storage,
)
from distembed.planning.validation import check_known, errors_about, integers, items
from distembed.planning.workload import Demand, Table, Workload


class Member(NamedTuple):
    """One table of a unit. `strategy` and `storage` are None where the user has left them to the planner."""

    name: str
    demand: Demand
    strategy: str | None
    storage: SSD | Host | None
    spilled: bool = False  # the planner chose `storage`, and sizes its cache

    @property
    def tier(self) -> type[SSD | Host] | None:
        """The class of the table's storage, `SSD` or `Host`, or None if it is on the device."""
        return None if self.storage is None else type(self.storage)


@dataclass(frozen=True)
class PlacementUnit:
    """Tables that share one grid of ranks: usually a single table."""

    members: tuple[Member, ...]
    sharding: str | Grid | None
    ranks: tuple[int, ...] | None  # that may hold its shards; None for all

    @property
    def constrained(self) -> bool:
        """Whether the user has set these tables' sharding or ranks, or asked to keep them together."""
        return self.sharding is not None or self.ranks is not None or len(self.members) > 1


def build_units(
    workload: Workload,
    group: ShardingGroup,
    sharding: Mapping[str, str | Grid],
    storage: Mapping[str, SSD | Host | None],
    strategy: Mapping[str, str],
    ranks: Mapping[str, Sequence[int]],
    together: Sequence[Sequence[str]],
) -> list[PlacementUnit]:
    """Checks the user's constraints, and groups the tables into the units that are placed together: one per
    table, or per list in `together`. The arguments are those of `plan`.
    """
    for what, given in ("sharding", sharding), ("storage", storage), ("strategy", strategy), ("ranks", ranks):
        check_known(what, given, workload.tables, "table")
    singles = {}
    for name in workload.tables:
        member = Member(name, workload.demand(name, group), strategy.get(name), storage.get(name))
        with errors_about(f"table {name!r}"):
            allowed = _checked_ranks(ranks[name], group) if name in ranks else None
            singles[name] = PlacementUnit((member,), _parse_sharding(sharding.get(name)), allowed)
            _check_table_constraints(member, singles[name].sharding, group)
            _check_sharding_fits_ranks(singles[name].sharding, allowed, group)
            if isinstance(grid := singles[name].sharding, Grid):
                singles[name] = PlacementUnit(
                    (member,), _aligned_to_buckets(grid, member.demand.table), allowed
                )

    kept_with = {name: [name] for name in singles}
    for names in items("together", together):
        check_known("together", items("an entry of together", names), singles, "table")
        merged = list(dict.fromkeys(other for name in names for other in kept_with[name]))
        kept_with.update(dict.fromkeys(merged, merged))
    return [
        _merge_units([singles[n] for n in names], group)
        for name, names in kept_with.items()
        if name == names[0]
    ]


def _parse_sharding(kind: object) -> str | Grid | None:
    """Validates a `sharding` value, and returns it as a kind's name, a `Grid` or None."""
    value = getattr(kind, "value", kind)  # TorchRec's ShardingType has the same values
    if isinstance(value, Grid | None):
        return value
    name = value if isinstance(value, str) else repr(value)
    check_known("sharding", [name], KINDS, "kind")
    return name


def _check_table_constraints(member: Member, kind: str | Grid | None, group: ShardingGroup) -> None:
    """Raises `PlanError` if a table's strategy or storage is invalid, or if `kind` is a `Grid` whose cuts lie
    outside the table or whose ranks lie outside the group.
    """
    check_strategy_and_storage(STRATEGIES[0] if member.strategy is None else member.strategy, member.storage)
    if isinstance(kind, Grid):
        cuts, ranks = (tuple(kind.row_cuts), tuple(kind.column_cuts)), tuple(map(tuple, kind.ranks))
        table = member.demand.table
        placement = Placement(table.rows, table.columns, *cuts, ranks)
        with group.explaining_rank_numbers():
            placement.check_ranks(group.world_size)


def _aligned_to_buckets(grid: Grid, table: Table) -> Grid:
    """Returns `grid` with a dynamic table's row cuts moved to the nearest boundaries of its hash buckets, and
    without the row blocks that this leaves empty. A fixed table's cuts stay.
    """
    edges = [table.nearest_cut(row) for row in (0, *grid.row_cuts, table.rows)]
    kept = [block for block in range(len(grid.ranks)) if edges[block] < edges[block + 1]]
    return Grid([edges[block] for block in kept[1:]], grid.column_cuts, [grid.ranks[block] for block in kept])


def _checked_ranks(ranks: Sequence[int], group: ShardingGroup) -> tuple[int, ...]:
    """Returns `ranks` sorted and distinct. Raises `PlanError` if it is empty or has one outside the group."""
    allowed = tuple(sorted(set(integers("ranks", ranks, 0))))
    with group.explaining_rank_numbers():
        if not allowed or allowed[-1] >= group.world_size:
            raise PlanError(f"ranks is {list(ranks)}, expected some of 0 to {group.world_size - 1}")
    return allowed


def _check_sharding_fits_ranks(
    kind: str | Grid | None, allowed: tuple[int, ...] | None, group: ShardingGroup
) -> None:
    """Raises `PlanError` if the sharding `kind` needs a rank that is not among the `allowed` ones."""
    if allowed is None:
        return
    if kind == "data_parallel" and len(allowed) < group.world_size:
        raise PlanError(f"data_parallel puts a copy on every rank, but ranks allows only {list(allowed)}")
    if isinstance(kind, Grid) and not {rank for row in kind.ranks for rank in row} <= set(allowed):
        raise PlanError(f"the Grid has ranks {kind.ranks}, but ranks allows only {list(allowed)}")


def _merge_units(units: list[PlacementUnit], group: ShardingGroup) -> PlacementUnit:
    """Merges the units of tables that must be kept together. Conflicting constraints raise `PlanError`."""
    if len(units) == 1:
        return units[0]
    members = tuple(unit.members[0] for unit in units)
    with errors_about(f"tables {', '.join(repr(member.name) for member in members)} are to be kept together"):
        kinds = {unit.sharding for unit in units} - {None}
        if any(isinstance(kind, Grid) for kind in kinds):
            raise PlanError("one has a Grid; give each of them a Grid with the same ranks instead")
        if len(kinds) > 1:
            raise PlanError(f"they have the kinds {', '.join(sorted(map(str, kinds)))}, expected one")
        limits = [set(unit.ranks) for unit in units if unit.ranks is not None]
        allowed = tuple(sorted(set.intersection(*limits))) if limits else None
        if allowed == ():
            raise PlanError("no rank is allowed to all of them")
        kind = kinds.pop() if kinds else None
        _check_sharding_fits_ranks(kind, allowed, group)
    return PlacementUnit(members, kind, allowed)
