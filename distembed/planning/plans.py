"""A plan: every table's placement, with the topology and the workload that it was made for."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

from distembed.errors import PlanError
from distembed.files import PathOrUrl
from distembed.planning import json_files
from distembed.planning.capacity import check_fit
from distembed.planning.estimate import Estimate
from distembed.planning.groups import ShardingGroup
from distembed.planning.html_report import html_report
from distembed.planning.placement import SSD, Host, Placement, Shard
from distembed.planning.rates import Calibration
from distembed.planning.report import report
from distembed.planning.skew import Skew
from distembed.planning.topology import Topology
from distembed.planning.validation import check_known, errors_about, set_frozen
from distembed.planning.workload import Table, Use, Workload
from distembed_kernels.update import rules

# Files name the update rules, so that the kernels are free to renumber them.
RULES = {
    "sgd": rules.SGD,
    "momentum": rules.MOMENTUM,
    "adagrad": rules.ADAGRAD,
    "rowwise_adagrad": rules.ROWWISE_ADAGRAD,
    "adam": rules.ADAM,
    "rowwise_adam": rules.ROWWISE_ADAM,
    "lamb": rules.LAMB,
    "rowwise_lamb": rules.ROWWISE_LAMB,
    "lars": rules.LARS,
    "rmsprop_momentum": rules.RMSPROP_MOMENTUM,
    "ftrl": rules.FTRL,
    **{f"custom_{moments}": rule for moments, rule in enumerate(rules.CUSTOM)},
}


@dataclass(frozen=True, repr=False)
class Plan:
    """Says where every table goes. `plan` makes one, `shard` runs it, and `print(plan)` gives a report.

    Attributes:
        topology: The machines that it is for.
        placements: Each table's placement, by name.
        replicas: The number of groups of ranks that each hold a copy of the tables.

    Example:
        >>> de.plan(model, de.Topology(2), sharding={"item": "row_wise"}).save("plan.json")
        >>> de.Plan.load("plan.json").placements["item"].kind
        'row_wise'
    """

    topology: Topology
    placements: dict[str, Placement]
    workload: Workload
    replicas: int = 1  # sharding groups, each with a copy of the tables; placements number ranks within one

    def __post_init__(self) -> None:
        """Raises `PlanError` unless the placements match the workload's tables and the topology's ranks."""
        set_frozen(self, replicas=self.group.replicas)
        if not self.placements or self.placements.keys() != self.workload.tables.keys():
            raise PlanError(f"the plan places {list(self.placements)}, expected {list(self.workload.tables)}")
        for name, placement in self.placements.items():
            table = self.workload.tables[name]
            with errors_about(f"table {name!r}"):
                with self.group.explaining_rank_numbers():
                    placement.check_ranks(self.group.world_size)
                if (placement.rows, placement.columns) != (table.rows, table.columns):
                    raise PlanError(
                        f"placed as {placement.rows} × {placement.columns}, "
                        f"expected {table.rows} × {table.columns}"
                    )
                for cut in placement.row_cuts:
                    if (nearest := table.nearest_cut(cut)) != cut:
                        raise PlanError(f"the row cut {cut} splits a bucket; the nearest edge is {nearest}")

    @cached_property
    def group(self) -> ShardingGroup:
        """The topology of one sharding group: the ranks that hold one copy of the tables."""
        return ShardingGroup(self.topology, self.replicas)

    def shards(self, table: str) -> list[Shard]:
        """The table's shards, row block by row block, and with `replicas` for one group after another.

        A replicated table has one whole shard per rank.
        """
        check_known("shards()", [table], self.placements, "table")
        size, shards = self.group.world_size, self.placements[table].shards(self.group.world_size)
        return [
            each._replace(rank=copy * size + each.rank) for copy in range(self.replicas) for each in shards
        ]

    @cached_property
    def estimate(self) -> Estimate:
        """Each rank's predicted memory, traffic and time."""
        return Estimate(self.placements, self.workload, self.group)

    def check_fits(self, rules: Mapping[str, int]) -> None:
        """Raises `PlanError` unless the tables fit in memory with the optimizer state of `rules`, which gives
        an update rule by table name. Other tables keep the rule that they were planned with.
        """
        check_known("the optimizer", rules, self.placements, "table")
        tables = self.workload.tables
        changed = {
            name: replace(tables[name], rule=rule)
            for name, rule in rules.items()
            if rule != tables[name].rule
        }
        if changed:
            workload = replace(self.workload, tables=tables | changed)
            advice = "planning for this optimizer, with distembed.plan(model, optimizer=...)"
            check_fit(Estimate(self.placements, workload, self.group), workload, first_advice=advice)
        else:
            check_fit(self.estimate, self.workload)

    def check_shapes(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """Raises `PlanError` unless the plan has exactly these tables, given as (rows, columns) by name."""
        planned = {name: (each.rows, each.columns) for name, each in self.placements.items()}
        for name in {**shapes, **planned}:
            if planned.get(name) != shapes.get(name):
                raise PlanError(
                    f"table {name!r} is {shapes.get(name, 'absent')} in the model "
                    f"but {planned.get(name, 'absent')} in the plan"
                )

    def fingerprint(self) -> str:
        """Returns a hash of the rank counts and the placements. It ignores estimates, memory and folders."""
        runs: list[Any] = [self.topology.world_size, self.topology.local_world_size, self.replicas]
        for name, p in sorted(self.placements.items()):
            storage = p.storage and (type(p.storage).__name__, p.storage.cache_rows)
            runs.append((name, p.rows, p.columns, p.row_cuts, p.column_cuts, p.ranks, p.strategy, storage))
            runs += ["adaptive"] * p.adaptive
        return hashlib.sha256(json.dumps(runs).encode()).hexdigest()

    def __str__(self) -> str:
        return report(self.placements, self.workload, self.estimate)

    def __repr__(self) -> str:
        return f"<Plan of {len(self.placements)} table(s) on {self.topology.world_size} rank(s)>"

    def to_html(self) -> str:
        """Returns a picture of the ranks and shards, as a page that needs no other file."""
        return html_report(self.placements, self.workload, self.estimate)

    def to_json(self) -> str:
        """Returns the plan as the JSON text that `save` writes."""
        topology = _fields_to_json(self.topology)
        topology["calibration"] = self.topology.calibration and self.topology.calibration.to_dict()
        estimate = self.estimate
        figures = {f"{part}_bytes": sizes for part, sizes in estimate.memory.items()} | estimate.counters
        body = {
            "topology": topology,
            "replicas": self.replicas,
            "placements": {
                name: _placement_to_json(placement) for name, placement in self.placements.items()
            },
            "adaptive": {name: each.strategy for name, each in self.placements.items() if each.adaptive},
            "workload": _fields_to_json(self.workload, "tables"),
            "tables": {name: _table_to_json(table) for name, table in self.workload.tables.items()},
            "estimate": {  # for readers: loading works it out again
                "step_seconds": float(f"{estimate.step_seconds():.4g}"),
                **{
                    name.replace(" ", "_"): list(map(round, ranks.tolist()))
                    for name, ranks in figures.items()
                },
            },
        }
        return json_files.dumps("plan", body)

    @classmethod
    def from_json(cls, text: str | bytes) -> Plan:
        """Reads a plan from JSON text. Raises `PlanError` if it is not a valid plan."""
        with json_files.parsing("plan", text) as document:
            topology = dict(document["topology"])
            if topology.get("calibration") is not None:
                topology["calibration"] = Calibration(**topology["calibration"])
            placements, tables = {}, {}
            for name, entry in document["placements"].items():
                with errors_about(f"table {name!r}"):
                    placements[name] = _placement_from_json(**entry)
            for name, guess in document.get("adaptive", {}).items():
                placement = placements.get(name)
                if placement and placement.strategy == guess and not placement.replicated:  # or it was edited
                    placements[name] = replace(placement, adaptive=True)
            for name, entry in document["tables"].items():
                with errors_about(f"table {name!r}"):
                    tables[name] = _table_from_json(**entry)
            workload = Workload(tables, **document["workload"])
            return cls(Topology(**topology), placements, workload, document.get("replicas", 1))

    def save(self, path: PathOrUrl) -> None:
        """Writes the plan as JSON to a path or URL, atomically."""
        json_files.write(path, self.to_json())

    @classmethod
    def load(cls, path: PathOrUrl) -> Plan:
        """Reads a plan from a path or URL. Raises `PlanError` if it is missing or not a valid plan."""
        with errors_about(str(path)):
            return cls.from_json(json_files.read(path))


def _fields_to_json(record: Any, *without: str) -> dict[str, Any]:
    """Returns a dataclass's fields as a dict for JSON, except those named in `without`."""
    return {field.name: getattr(record, field.name) for field in fields(record) if field.name not in without}


def _placement_to_json(placement: Placement) -> dict[str, Any]:
    """Returns a `Placement` as its entry in a plan's JSON."""
    storage = placement.storage
    return _fields_to_json(placement, "adaptive") | {
        "storage": storage and {"tier": type(storage).__name__.lower(), **_fields_to_json(storage)}
    }


def _placement_from_json(storage: dict[str, Any] | None = None, **rest: Any) -> Placement:
    """Builds a `Placement` from its entry in a plan's JSON."""
    if storage is None:
        return Placement(**rest)
    tiers, settings = {"ssd": SSD, "host": Host}, dict(storage)
    check_known("the storage", [settings["tier"]], tiers, "tier")
    return Placement(storage=tiers[settings.pop("tier")](**settings), **rest)


def _table_to_json(table: Table) -> dict[str, Any]:
    """Returns a `Table` as its entry in a plan's JSON, with the update rule by name."""
    return _fields_to_json(table) | {
        "rule": next(name for name, rule in RULES.items() if rule == table.rule),
        "uses": [use._asdict() for use in table.uses],
        "skew": table.skew and _fields_to_json(table.skew),
    }


def _table_from_json(
    rule: str, uses: list[dict[str, Any]], skew: dict[str, Any] | None = None, **rest: Any
) -> Table:
    """Builds a `Table` from its entry in a plan's JSON."""
    check_known("the plan", [rule], RULES, "update rule")
    histogram = None if skew is None else Skew(**skew)
    return Table(rule=RULES[rule], uses=tuple(Use(**use) for use in uses), skew=histogram, **rest)
