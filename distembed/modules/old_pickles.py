"""Opens whole models that were pickled by commits 8334f1f and 514ff65, with all their internal objects. Each
such object is unpickled as a holder of attributes: a `_Stored`, or today's class of the same path. Its
settings and tensors are then converted to the state dicts of `pickling.py`.

Attribute names in this file are those of the old commits, and never change.
"""

import pkgutil
import sys
from collections.abc import Callable
from dataclasses import fields, replace
from functools import partial
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from distembed._torch import as_plain_tensors
from distembed.modules import pickling
from distembed.modules.pickling import State
from distembed.planning.plans import RULES, Plan

_RULES = "sgd momentum adagrad rowwise_adagrad adam rowwise_adam lamb rowwise_lamb lars".split()  # by number
_DIRTY = 1  # the bit of a cache slot whose row is newer than its stored record
_DERIVED = {"_engine", "_engine_name", "_lookup", "_lookup_name", "_spec", "_offers", "_batch_device"}
_DERIVED |= {"_names", "_widths", "_outputs", "_need_indices", "_counters", "weighted", "plan"}

# By module, the classes whose instances are only read.
_STORED = {
    # 8334f1f
    "engine.exchange": "Exchange",
    "engine.handle": "TableHandle",
    "engine.layout": "Fans Lanes Layout",
    "engine.local": "Local",
    "engine.merge": "Blocks Merge Reply",
    "engine.owner": "Owner",
    "engine.ranks": "Ranks",
    "engine.settings": "Settings",
    "engine.spec": "Spec",
    "engine.table": "Shard ShardedTable",
    "engine.unsharded": "Unsharded",
    "inference.lookups": "Lane Launch Lookups",
    "storage.backing": "Backing",
    "storage.cache": "CachedRows",
    "storage.media": "Memory",
    "storage.resident": "ResidentRows",
    "storage.slots": "Slots _Use",
    # 514ff65
    "comm.ranks": "CallOrder Ranks",
    "lookup.input_dist": "Exchange",
    "lookup.local": "LocalLookup UnshardedLookup",
    "lookup.raw_ids": "Addresses",
    "lookup.routes": "RouteColumns Routes",
    "lookup.sharded": "ShardedLookup",
    "lookup.spec": "Options Spec",
    "lookup.strategy": "Strategies",
    "table.backing": "Backing",
    "table.cache": "CachedRows",
    "table.dynamic": "DynamicTables",
    "table.index": "IdIndex",
    "table.media": "Memory",
    "table.module": "TableModule",
    "table.placeholder": "Placeholder",
    "table.row_set": "RowSet",
    "table.rows": "ResidentRows",
    "table.slots": "SlotMap _EarlyUse",
    "table.table": "ShardedTable TableShard",
    "table.table_set": "TableSet",
    # Both
    "planning.estimate": "Estimate ShardEstimates Shards",
    "planning.rates": "Rates",
    "planning.workload": "Demand",
    "tables": "Feature",
}
# The classes that are settings or plain modules, and what stands for each today.
_MOVED = {
    "engine.handle.ZeroGrad": "modules.old_pickles:_torchs_zero_grad",
    "table.module.ZeroGrad": "modules.old_pickles:_torchs_zero_grad",
    "storage.initial.Initial": "table.initial:Initial",
    "inference.remapping.Remap": "inference.packed_tables:IndexRemap",
    "inference.bank.Bank": "inference.packed_tables:PackedTables",
    "inference.bank.Block": "inference.packed_tables:ColumnBlock",
    "inference.bank.Group": "inference.packed_tables:ShardGroup",
    "inference.bank.Shard": "modules.old_pickles:_PackedShard",
    "inference.shared.modules.SharedEmbedding": "inference.shared_modules:SharedEmbedding",
    "inference.shared.modules.SharedLinear": "inference.shared_modules:SharedLinear",
}
# The command line's models. They are imported only when a pickle names one, since that loads pyarrow.
_MOVED_MODELS = {
    "experiment.models.interactions": ("experiment.models.dlrm", "CrossNetwork PairwiseDots"),
    "experiment.models.recommender": ("experiment.models.dlrm", "Recommender"),
    "experiment.ranking_models": ("experiment.models.ranking", "SASRec Tower TwoTower _Block"),
}


def _torchs_zero_grad(module: nn.Module) -> Callable[..., None]:
    """Returns torch's own `zero_grad` for `module`, in place of the override that old pickles name."""
    return partial(type(module).zero_grad, module)


class _Stored:
    """Takes the place of a class that is gone, and keeps the attributes that it is unpickled with."""

    def __new__(cls, *tuple_fields: object) -> "_Stored":
        return super().__new__(cls)

    @staticmethod
    def of(table: object, empty: Tensor, requires_grad: bool) -> nn.Parameter:
        """Rebuilds a placeholder that 514ff65 pickled, as a plain parameter."""
        return nn.Parameter(empty, requires_grad)


class _PackedShard:
    """Unpickles an old quantised shard as today's `PackedShard`, with one attribute renamed."""

    def __setstate__(self, state: State) -> None:
        state["block_table"] = state.pop("lines")
        self.__class__ = pkgutil.resolve_name("distembed.inference.packed_tables:PackedShard")
        self.__setstate__(state)


def register() -> None:
    """Installs stand-ins under the old module and class names, so that pickle can find them."""
    for path, names in _STORED.items():
        for name in names.split():
            vars(_import_or_stub(path)).setdefault(name, _Stored)
    for old, new in _MOVED.items():
        path, _, name = old.rpartition(".")
        vars(_import_or_stub(path)).setdefault(name, pkgutil.resolve_name(f"distembed.{new}"))
    for old, (new, names) in _MOVED_MODELS.items():
        module = sys.modules[f"distembed.{old}"] = ModuleType(f"distembed.{old}")
        vars(module)["__getattr__"] = partial(_moved_class, new, names.split())
    Plan.__setstate__ = _restore_plan  # type: ignore[attr-defined]  # new pickles hold a plan as JSON


def _moved_class(path: str, names: list[str], name: str) -> type:
    """Imports the class `name` from `distembed.<path>`. Raises `AttributeError` if it is not in `names`."""
    if name not in names:
        raise AttributeError(name)
    return pkgutil.resolve_name(f"distembed.{path}:{name}")


def _import_or_stub(path: str) -> ModuleType:
    """Imports `distembed.<path>`. If that no longer exists, it puts an empty module in `sys.modules`."""
    name = f"distembed.{path}"
    if name not in sys.modules:
        try:
            exists = find_spec(name) is not None
        except ModuleNotFoundError:  # its package is gone too
            exists = False
        sys.modules[name] = pkgutil.resolve_name(f"{name}:") if exists else ModuleType(name)
    return sys.modules[name]


def _restore_plan(plan: Plan, state: State) -> None:
    """Rebuilds an old `Plan`. `replace` runs the constructors, and drops the cached estimates."""
    workload = state["workload"]
    tables = {name: replace(each, rule=RULES[_RULES[each.rule]]) for name, each in workload.tables.items()}
    placements = {name: replace(each) for name, each in state["placements"].items()}
    rebuilt = Plan(replace(state["topology"]), placements, replace(workload, tables=tables))
    vars(plan).update({field.name: getattr(rebuilt, field.name) for field in fields(rebuilt)})


def collection_state(state: State) -> State:
    """Returns a collection's pickled state in today's format. Old table modules are rebuilt in place."""
    if "_modules" not in state:
        return state
    pooled, options = "_need_indices" not in state, None
    if state["plan"] is not None:
        lookup = vars(state.get("_lookup") or state["_engine"])
        lookup = vars(lookup["exchange"]) if "exchange" in lookup else lookup
        chosen = vars(lookup.get("options") or lookup["settings"])
        options = {name: chosen[name] for name in ("index_dtype", "comm_dtype", "skip_bad_ids")}
        for module in state["_modules"]["embedding_bags" if pooled else "embeddings"].values():
            _rebuild_module(module)
    return {
        "arguments": {"is_weighted": state["weighted"]}
        if pooled
        else {"need_indices": state["_need_indices"]},
        "options": options,
        "counters": {name: int(count) for name, count in state["_counters"].items()},
        "attributes": {name: value for name, value in state.items() if name not in _DERIVED},
    }


def quantized_collection_state(state: State) -> State:
    """Converts a quantised collection's old state to today's."""
    if "_launches" in state:  # from 8334f1f
        state["_spread"] = vars(state["lookups"])["spread"]
        del state["_launches"]
    return state


def _rebuild_module(module: Any) -> None:
    """Turns an old sharded table's module into a `TableModule`, in place.

    The module and its weight keep their identities, since the pickle may hold them elsewhere too.
    """
    old = vars(module)
    if old.get("_is_rebuilt"):  # by another collection that shares it
        return
    table, weight = pickling.restore_table(_table_state(vars(old["table"]))), old["_parameters"]["weight"]
    with as_plain_tensors():
        placeholder = pickling.restore_placeholder(
            table, weight.new_empty(weight.shape), weight.requires_grad
        )
        torch.utils.swap_tensors(weight, placeholder)
    rebuilt = pickling.restore_module(table)
    rebuilt.weight = weight
    kept = {name: old[name] for name in old.keys() & vars(nn.Module()).keys() - {"_parameters"}}
    object.__setattr__(module, "__class__", type(rebuilt))
    object.__setattr__(module, "__dict__", vars(rebuilt) | kept | {"_is_rebuilt": True})


def _table_state(table: State) -> State:
    """Converts an old table's attributes to the argument of `pickling.restore_table`."""
    counts = {"clock": 0, "rows_loaded": 0, "half_updated": False, "dynamic": None}
    shards = [vars(shard) for shard in table["shards"]]
    ranks: Any = vars(table["ranks"])
    if "rebuilt" not in ranks:  # the tables of a model share it
        ranks["rebuilt"] = pickling.restore_ranks(vars(shards[0]["storage"])["parts"]["weight"])
    return {
        **{name: table[name] for name in ("name", "dtype", "initial", "plan")},
        **{name: table.get(name, default) for name, default in counts.items()},
        "ranks": ranks["rebuilt"],
        "shards": [
            _storage_state(vars(shard["storage"])) | _index_state(shard.get("index")) for shard in shards
        ],
    }


def _index_state(stored: Any) -> State:
    """Returns the `index` and `counts` of a shard's state from its old id index, or `{}` if it has none."""
    if stored is None:
        return {}
    index = vars(stored)
    columns = *index["entries"].unbind(1), *index["waiting"].unbind(1)
    parts = dict(zip(("ids", "scores", "waiting_ids", "waiting_scores"), columns, strict=True))
    return {"index": parts, "counts": index["counts"]}


def _storage_state(storage: State) -> State:
    """Returns the `rows` and `parts` of a shard's state (see `pickling._shard_state`) from its old storage.

    A cached shard's written rows are in its backing store, unless its cache holds newer values.
    """
    if "_backing" not in storage:
        return {"rows": None, "parts": storage["parts"]}
    backing, slots = vars(storage["_backing"]), vars(storage["_slots"])
    dirty = np.flatnonzero(slots["_marks"] & _DIRTY)
    stored_rows, positions = vars(backing["_positions"])["_entries"].T
    current = (stored_rows >= 0) & ~np.isin(stored_rows, slots["rows"][dirty])
    records = _read_records(vars(backing["_medium"]), positions[current], backing["_size"])
    rows, order = torch.from_numpy(np.concatenate([stored_rows[current], slots["rows"][dirty]])).sort()
    parts = {}
    for name, (span, dtype, shape) in backing["_layout"].items():
        stored = records[:, span].flatten().clone().view(dtype).view(len(records), *shape)
        parts[name] = torch.cat([stored, storage["parts"][name].cpu()[dirty]])[order]
    return {"rows": rows, "parts": parts}


def _read_records(medium: State, positions: np.ndarray, size: int) -> Tensor:
    """Returns the records at `positions` of an old cache's host store, as uint8 `[positions, size]`."""
    records = np.empty((len(positions), size), np.uint8)
    for number, segment in enumerate(medium["_segments"] if "_segments" in medium else [medium["_records"]]):
        inside = positions // len(segment) == number
        records[inside] = segment[positions[inside] % len(segment)]
    return torch.from_numpy(records)
