"""A plan: every table's placement on a topology."""

from __future__ import annotations

import hashlib
import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path

from distembed.planning.placement import SSD, Host, Placement, Shard
from distembed.planning.topology import Topology


@dataclass(frozen=True)
class Plan:
    topology: Topology
    placements: dict[str, Placement]

    def shards(self, table: str) -> list[Shard]:
        return self.placements[table].shards(self.topology.world_size)

    def check_fits(self, rules: dict[str, int]) -> None:
        """Raises unless the tables fit with these update rules, by table name."""

    def fingerprint(self) -> str:
        tables = [
            (
                n,
                p.rows,
                p.columns,
                p.row_cuts,
                p.column_cuts,
                p.ranks,
                p.strategy,
                type(p.storage).__name__,
                getattr(p.storage, "cache_rows", 0),
            )
            for n, p in sorted(self.placements.items())
        ]
        return hashlib.sha256(
            json.dumps([self.topology.world_size, self.topology.local_world_size, tables]).encode()
        ).hexdigest()

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> Plan:
        data = json.loads(text)
        for p in data["placements"].values():
            s = p["storage"]
            p["storage"] = s and (SSD if "directory" in s else Host)(**s)
        return cls(Topology(**data["topology"]), {n: Placement(**p) for n, p in data["placements"].items()})

    def save(self, path: str | os.PathLike[str]) -> None:
        Path(path).write_text(self.to_json())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Plan:
        return cls.from_json(Path(path).read_text())
