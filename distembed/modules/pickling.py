"""What `pickle`, `torch.save` and `copy.deepcopy` keep of a collection: its settings and its tensors.

Everything else is built again by constructors, so the engine's classes can change without breaking saved
models. Pickles name the `restore_*` functions, which must keep their names and take what they once took.
"""

import copyreg
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from distembed.comm.ranks import Ranks
from distembed.lookup.spec import Options
from distembed.planning import SSD, Plan
from distembed.planning.workload import comm_dtypes
from distembed.table.initial import Initial
from distembed.table.module import TableModule
from distembed.table.placeholder import Placeholder
from distembed.table.table import ShardedTable, TableShard
from distembed.tables import EmbeddingBagConfig, EmbeddingConfig, adopt
from distembed_kernels.update.rules import Needs

State = dict[str, Any]

_TORCH_ATTRIBUTES = frozenset(vars(nn.Module()))


def collection_state(collection: Any, base_class: type, **arguments: Any) -> State:
    """Returns the state to pickle for a collection, with the `arguments` for its constructor.

    `base_class` is `EmbeddingBagCollection` or `EmbeddingCollection`, of which it may be a subclass.
    """
    return state_without(collection, _derived_attributes(base_class)) | {"arguments": arguments}


def state_without(collection: Any, excluded: frozenset[str]) -> State:
    """Returns a collection's sharding options, counters, attributes but the `excluded`, and a new number."""
    options = None
    if collection.plan is not None:
        chosen = collection._options
        options = {
            "index_dtype": chosen.index_dtype,
            "comm_dtype": chosen.comm_dtype,
            "skip_bad_ids": chosen.skip_bad_ids,
        }
    attributes = nn.Module.__getstate__(collection)
    return {
        "options": options,
        "number": collection.new_copy_number(),
        "counters": {name: int(count) for name, count in collection._counters.items()},
        "attributes": {name: value for name, value in attributes.items() if name not in excluded},
    }


def restore_collection(collection: Any, base_class: Any, state: State) -> None:
    """Runs `base_class.__init__` on `collection`, and then restores the `state` from `collection_state`."""
    attributes = state["attributes"]
    configs = [adopt(config) for config in attributes["configs"]]
    for config in configs:
        config.init_fn = None  # the saved tables replace the empty ones that this makes
    base_class.__init__(collection, configs, device="meta", seed=0, **state["arguments"])
    nn.Module.__setstate__(collection, attributes)
    restore_sharding(collection, state)


def restore_sharding(collection: Any, state: State) -> None:
    """Restores a collection's counters and, if it was sharded, prepares its lookup again."""
    collection._counters.update(state["counters"])
    if state["options"] is not None:
        options = state["options"] | {"comm_dtype": comm_dtypes(state["options"]["comm_dtype"])}
        collection.use_sharded_tables(Options(**options), state.get("number", 0))


@cache
def _derived_attributes(base_class: Any) -> frozenset[str]:
    """Returns the names of the attributes that `base_class` builds for itself, which are not pickled."""
    example = base_class(
        [(EmbeddingBagConfig if base_class.pooled else EmbeddingConfig)(1, 1, "t")], device="meta", seed=0
    )
    defaults = {
        name for name in set(dir(base_class)) - set(dir(nn.Module)) if not callable(getattr(base_class, name))
    }
    return frozenset(defaults.union(vars(example)) - _TORCH_ATTRIBUTES - {"configs"})


def _reduce_table(table: ShardedTable) -> tuple[Any, ...]:
    """Tells pickle how to rebuild a sharded table with `restore_table`. Raises `TypeError` for one on SSD."""
    if isinstance(table.placement.storage, SSD):
        raise TypeError("a table on SSD cannot be copied or pickled; use distembed.save")
    state = {
        "name": table.name,
        "dtype": table.dtype,
        "initial": tuple(table.initial),
        "plan": table.plan,
        "ranks": table.ranks,
        "dynamic": table.dynamic,
        "clock": table.clock,
        "rows_loaded": table.rows_loaded,
        "half_updated": table.half_updated,
        "shards": [_shard_state(shard) for shard in table.shards],
    }
    return restore_table, (state,)


def _shard_state(shard: TableShard) -> State:
    """Returns a shard's tensors, and a dynamic table's id `index` and `counts`.

    `parts` has the weights and optimizer state by name: of all rows, or of a cached shard's written `rows`.
    """
    rows = shard.storage.written()
    state: State = {"rows": rows, "parts": shard.storage.parts if rows is None else shard.storage.take(rows)}
    if shard.index is not None:
        state |= {"index": shard.index.parts, "counts": shard.index.counts}
    return state


@torch.inference_mode(False)
def restore_table(state: State) -> ShardedTable:
    """Rebuilds a sharded table with no optimizer or gradients, but with its optimizer state for pruning."""
    initial = Initial(*state["initial"])
    table = ShardedTable(
        state["name"], state["dtype"], initial, state["plan"], state["ranks"], state["dynamic"]
    )
    table.allocate(initialise=False)
    for shard, saved in zip(table.shards, state["shards"], strict=True):
        parts = saved["parts"]
        if saved["rows"] is None:
            shard.storage.parts = dict(parts)  # adopted, since a copy would need the table's memory twice
        else:
            axes = parts["second"].dim() if "second" in parts else 0
            shard.storage.reset_state(Needs("first" in parts, axes == 2, axes == 1, 0))
            shard.storage.put(saved["rows"].cpu(), parts)
        if shard.index is not None:
            for name, part in shard.index.parts.items():
                part.copy_(saved["index"][name])
            shard.index.counts.copy_(saved["counts"])
            shard.index.rebuild()
    table.clock = state["clock"]
    table.rows_loaded, table.half_updated = state["rows_loaded"], state["half_updated"]
    return table


def _reduce_module(module: TableModule) -> tuple[Any, ...]:
    """Tells pickle how to rebuild a table's module with `restore_module`."""
    attributes = {name: value for name, value in vars(module).items() if name in _TORCH_ATTRIBUTES}
    attributes["_parameters"] = dict(attributes["_parameters"])
    return restore_module, (module.table,), attributes


def restore_module(table: ShardedTable) -> TableModule:
    """Rebuilds a table's module. Pickle then gives it the saved `weight`, which an optimizer may share."""
    return TableModule(table, requires_grad=True)


def _reduce_placeholder(weight: Placeholder) -> tuple[Any, ...]:
    """Tells pickle how to rebuild a placeholder with `restore_placeholder`."""
    return restore_placeholder, (weight.table, weight.new_empty(weight.shape), weight.requires_grad)


def restore_placeholder(table: ShardedTable, empty: Tensor, requires_grad: bool) -> Placeholder:
    """Rebuilds a sharded table's placeholder `weight` when it is unpickled."""
    return Placeholder.of(table, empty, requires_grad)


def _reduce_ranks(ranks: Ranks) -> tuple[Any, ...]:
    if ranks.size > 1:
        raise TypeError("a model that is sharded over several ranks cannot be pickled; use distembed.save")
    return restore_ranks, (torch.empty(0, device=ranks.device),)


def restore_ranks(example: Tensor) -> Ranks:
    """Returns single-process `Ranks` on the device of `example`, to which `map_location` has applied."""
    return Ranks(None, example.device)


def restore_plan(text: str) -> Plan:
    return Plan.from_json(text)


copyreg.pickle(ShardedTable, _reduce_table)
copyreg.pickle(TableModule, _reduce_module)
copyreg.pickle(Placeholder, _reduce_placeholder)
copyreg.pickle(Ranks, _reduce_ranks)
copyreg.pickle(Plan, lambda plan: (restore_plan, (plan.to_json(),)))
