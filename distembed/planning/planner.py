"""From a model and a topology to a plan."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import nn

from distembed.errors import PlanError
from distembed.planning.placement import KINDS, SSD, Grid, Host, Placement
from distembed.planning.plans import Plan
from distembed.planning.topology import Topology
from distembed.tables import find_collections


def plan(
    model: nn.Module,
    topology: Topology | None = None,
    *,
    batch_size: int = 512,
    ids_per_sample: Mapping[str, float] | None = None,
    optimizer: Any = None,
    sharding: Mapping[str, str | Grid] | None = None,
    storage: Mapping[str, SSD | Host] | None = None,
    strategy: Mapping[str, str] | None = None,
) -> Plan:
    topology = topology or Topology.detect()
    world, local = topology.world_size, topology.local_world_size
    configs = {c.name: c for collection in find_collections(model).values() for c in collection.configs}
    placements = {}
    for turn, (name, config) in enumerate(configs.items()):
        rows, columns = config.num_embeddings, config.embedding_dim
        kind, tier = (sharding or {}).get(name, "table_wise"), (storage or {}).get(name)
        if kind == "data_parallel":
            placements[name] = Placement(rows, columns, replicated=True, storage=tier)
            continue
        if not isinstance(kind, Grid):
            if kind not in KINDS:
                raise PlanError(f"table {name!r}: the kind is {kind!r}, expected one of {', '.join(KINDS)}")
            high = min(rows, {"row_wise": world, "table_row_wise": local, "grid_shard": local}.get(kind, 1))
            wide = {"column_wise": world, "table_column_wise": local, "grid_shard": world // local}
            across = min(columns, wide.get(kind, 1))
            first, step = (turn % world if kind == "table_wise" else 0), local if kind == "grid_shard" else 1
            kind = Grid(
                [rows * i // high for i in range(1, high)],
                [columns * j // across for j in range(1, across)],
                [[first + i + j * step for j in range(across)] for i in range(high)],
            )
        how = (strategy or {}).get(name, "direct")
        placements[name] = Placement(
            rows, columns, kind.row_cuts, kind.column_cuts, kind.ranks, False, how, tier
        )
    return Plan(topology, placements)
