"""Turns a model's collections into sharded ones."""

from datetime import timedelta
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import nn

from distembed import planning
from distembed._torch import has_gradient_hooks
from distembed.comm.ranks import Ranks
from distembed.comm.startup import set_up_ranks
from distembed.errors import PlanError
from distembed.lookup.spec import Options
from distembed.modules.collection import TableCollection
from distembed.modules.conversion import check_single_tables
from distembed.planning import Plan, Topology
from distembed.planning.workload import CommDtype, comm_dtypes
from distembed.table import by_id, fills, history, transfer
from distembed.table.initial import Initial
from distembed.table.module import TableModule
from distembed.table.table import ShardedTable
from distembed.tables import TableConfig, find_collections


def shard(
    model: nn.Module,
    plan: Plan | None = None,
    *,
    group: "dist.ProcessGroup | None" = None,
    device: torch.device | str | None = None,
    index_dtype: torch.dtype = torch.int64,
    comm_dtype: CommDtype = None,
    out_of_range: Literal["raise", "skip"] = "raise",
    timeout: timedelta | float | None = None,
) -> Any:
    """Replaces every collection in `model` with a sharded one. Every rank calls it.

    Rank 0's seeds and existing weights are adopted. Of a table on the meta device, each rank allocates only
    its own shards. Sharded tables cannot move afterwards. The dense part is left as it is, so move it to the
    device yourself.

    Args:
        model: A collection, or any module that holds some.
        plan: Where the tables go; see `plan`. By default rank 0 makes one for the running job.
        group: The process group; by default the default group. Under torchrun that is started if there is
            none, with the device's backend alone, so on GPUs it takes no CPU tensors. Without any, the world
            has one rank.
        device: The tables' device; by default this rank's GPU, or the CPU. In a group that you started, the
            GPU is the group's `device_id` or the current one. If you have not touched the GPUs, or `shard`
            starts the group, it is `LOCAL_RANK`. A gloo group stays on the CPU, and so do CPU tables in a
            lone process.
        index_dtype: `torch.int32` halves the bytes of ids between ranks, while the flag `int32_indices` is
            true on every rank. Ids are checked first, and what is too large for int32 stays int64, with a
            warning.
        comm_dtype: `torch.float16` or `torch.bfloat16` for outputs and gradients between ranks, or a pair for
            (forward, backward). This changes results. The default is float32.
        out_of_range: `"raise"`, or `"skip"` to let an id outside its table add nothing. It still counts in a
            mean's length.
        timeout: The seconds after which the start of the group that `shard` starts, or one of its
            collectives, fails. The default is torch's: 10 minutes on NCCL, 30 on gloo. It is refused for a
            group that you started.

    Returns:
        The model to use: `model` itself, changed in place, unless it is a collection.

    Raises:
        PlanError: The plan does not suit the model or the job, the tables do not fit, or the ranks disagree.

    Example:
        >>> items = de.EmbeddingBagCollection([de.EmbeddingBagConfig(1000, 16, "item")], device="meta")
        >>> items = de.shard(items, device="cpu")
    """
    collections: dict[str, Any] = find_collections(model)
    found = [each.device for each in collections.values() if isinstance(each, TableCollection)]
    ranks = set_up_ranks(group, device, found[0] if found else torch.device("meta"), timeout)
    with ranks.together("shard"):
        options = _checked_options(index_dtype, comm_dtype, out_of_range)
        sources = _unsharded_tables(collections)
        check_single_tables(model)
        configs = {config.name: config for each in collections.values() for config in each.configs}
        if plan is not None:
            _check_plan(plan, configs, ranks)
        own = plan or (
            planning.plan(
                model,
                Topology.detect(ranks.group, ranks.device),
                index_dtype=index_dtype,
                comm_dtype=comm_dtype,
            )
            if ranks.rank == 0
            else None
        )
    ranks.check_same_on_all_ranks(_settings_to_compare(collections, plan, options))

    starts = {
        name: (
            fills.initial_of(source.initial, source.weight),
            source.weight.is_meta,
            _has_starting_rows(source),
        )
        for name, source in sources.items()
    }
    text = own.to_json() if own is not None and plan is None and ranks.size > 1 else None
    starts, text = ranks.all_gather_json((starts, text) if ranks.rank == 0 else None)[0]
    own = own or Plan.from_json(text)

    tables = {
        name: ShardedTable(
            name, s.weight.dtype, Initial.from_json(starts[name][0]), own, ranks, configs[name].dynamic
        )
        for name, s in sources.items()
    }
    with ranks.together("shard"):
        for name, table in tables.items():
            table.allocate(initialise=starts[name][1])
    for name, table in tables.items():
        if not starts[name][1]:
            _adopt_weights(table, sources[name].weight.detach())
        if starts[name][2]:
            _adopt_starting_rows(table, sources[name])
    for collection in collections.values():
        for row in collection.zero_rows if starts[collection.configs[0].name][1] else ():
            fills.fill_row(tables[collection.configs[0].name], row, 0.0)

    modules = {name: TableModule(table, sources[name].weight.requires_grad) for name, table in tables.items()}
    for name, module in modules.items():
        history.hand_over(sources[name], module)
    replacements = {
        each: each.sharded_copy(
            [modules[config.name] for config in each.configs], options, ranks.order.next_collection_number()
        )
        for each in dict.fromkeys(collections.values())
    }
    for parent in list(model.modules()):
        for name, child in parent._modules.items():
            parent._modules[name] = replacements.get(child, child)
    return replacements.get(model, model)


def _checked_options(index_dtype: torch.dtype, comm_dtype: CommDtype, out_of_range: str) -> Options:
    """Returns these arguments of `shard` as `Options`. Raises `ValueError` for an unsupported one."""
    choices: dict[str, tuple[object, tuple[object, ...]]] = {
        "index_dtype": (index_dtype, (torch.int64, torch.int32)),
        "out_of_range": (out_of_range, ("raise", "skip")),
    }
    for name, (value, allowed) in choices.items():
        if value not in allowed:
            raise ValueError(f"{name} is {value!r}, expected one of {', '.join(map(repr, allowed))}")
    return Options(index_dtype, comm_dtypes(comm_dtype), out_of_range == "skip")


def _unsharded_tables(collections: dict[str, Any]) -> dict[str, Any]:
    """Returns the unsharded tables' modules by name. Raises `PlanError` if one cannot be sharded."""
    if not collections:
        raise PlanError(
            "the model holds no distembed tables; convert it with distembed.from_torch or "
            "distembed.from_torchrec"
        )
    sources: dict[str, Any] = {}
    names: dict[int, str] = {}
    for path, collection in collections.items():
        if not isinstance(collection, TableCollection) or collection.plan is not None:
            raise PlanError(f"the collection {path or 'given'} is already sharded or quantised")
        for config in collection.configs:
            name, weight = config.name, collection.tables[config.name].weight
            if sources.setdefault(name, collection.tables[name]).weight is not weight:
                raise PlanError(
                    f"two tables are named {name!r}; rename one, or tie them with "
                    "distembed.share_tables(first_collection, second_collection)"
                )
            if names.setdefault(id(weight), name) != name:
                raise PlanError(
                    f"tables {names[id(weight)]!r} and {name!r} share a weight; give them one name"
                )
            if has_gradient_hooks(weight):
                raise PlanError(
                    f"table {name!r} has a gradient hook, which shard would drop; remove it, and register "
                    "one on the collection's output instead"
                )
            if weight.dtype != config.dtype or weight.shape != config.unsharded_shape:
                raise PlanError(
                    f"table {name!r} holds {weight.dtype} {tuple(weight.shape)}, but its config says "
                    f"{config.data_type} {config.unsharded_shape}"
                    + "; fill a dynamic table after shard, with distembed.write_rows"
                    * bool(config.dynamic)
                )
    return sources


def _check_plan(plan: Plan, configs: dict[str, TableConfig], ranks: Ranks) -> None:
    """Raises `PlanError` unless the plan matches the number of ranks, and each table's shape and kind."""
    if not isinstance(plan, Plan):
        raise PlanError(
            f"the plan is a {type(plan).__name__}, expected the result of distembed.plan or Plan.load"
        )
    if plan.topology.world_size != ranks.size:
        raise PlanError(f"the plan is for {plan.topology.world_size} ranks, but {ranks.size} are running")
    plan.check_shapes({name: (each.num_embeddings, each.embedding_dim) for name, each in configs.items()})
    for name, config in configs.items():
        if bool(config.dynamic) != bool(plan.workload.tables[name].index_size):
            kinds = ("dynamic", "fixed") if config.dynamic else ("fixed", "dynamic")
            raise PlanError(f"table {name!r} is {kinds[0]} in the model but {kinds[1]} in the plan")


def _settings_to_compare(collections: dict[str, Any], plan: Plan | None, options: Options) -> dict[str, str]:
    """Describes the tables, the options and the plan as text, for the ranks to check that they agree."""
    facts = {"the options of shard": f"comm_dtype={options.comm_dtype}, skipping={options.skip_bad_ids}"}
    for path, collection in collections.items():
        facts[f"collection {path!r}"] = (
            f"{[c.name for c in collection.configs]}, weighted={collection.weighted}"
        )
        for c in collection.configs:
            shape = (
                f"{c.num_embeddings} × {c.embedding_dim} {c.data_type} {getattr(c, 'pooling', 'sequence')}"
            )
            facts[f"table {c.name!r} of collection {path!r}"] = (
                f"{shape} for {c.feature_names} {c.dynamic or ''}".strip()
            )
    for name, p in plan.placements.items() if plan else ():
        cells = f"cuts {p.row_cuts} × {p.column_cuts} on {p.ranks or 'every rank'}"
        facts[f"the plan for table {name!r}"] = (
            f"{cells}, {p.strategy}{' or as each batch suits' * p.adaptive}"
        )
    facts["the plan"] = plan.fingerprint() if plan else "none"
    return facts


def _adopt_weights(table: ShardedTable, weight: torch.Tensor) -> None:
    """Broadcasts rank 0's unsharded `weight` into the table's shards, a chunk at a time."""
    ranks = table.ranks
    for chunk in transfer.chunks(range(len(weight)), weight.shape[1]):
        if ranks.rank == 0:
            rows = weight[chunk.start : chunk.stop].to(ranks.device).contiguous()
        else:
            rows = torch.empty(len(chunk), weight.shape[1], dtype=table.dtype, device=ranks.device)
        transfer.write(table.shards, "weight", ranks.broadcast(rows, "shard"), chunk.start)


def set_starting_rows(module: nn.Module, ids: torch.Tensor, rows: torch.Tensor) -> None:
    """Stores `rows` for `ids` on an unsharded dynamic table's module, for `shard` to insert later.

    As buffers, they follow the model through copies, moves and its `state_dict`.
    """
    module.register_buffer("starting_ids", ids)
    module.register_buffer("starting_rows", rows)


def _has_starting_rows(module: Any) -> bool:
    """Returns whether `set_starting_rows` has given the module rows that are not on the meta device."""
    return hasattr(module, "starting_rows") and not module.starting_rows.is_meta


def _adopt_starting_rows(table: ShardedTable, source: Any) -> None:
    """Inserts the rows that `set_starting_rows` stored on rank 0's module `source`. A collective.

    They go in one write, since a second write could evict the rows of the first.
    """
    if table.ranks.rank == 0:
        ids, rows = source.starting_ids.cpu(), source.starting_rows
    else:
        ids = torch.empty(0, dtype=torch.int64, device="cpu")
        rows = torch.empty(0, table.placement.columns, dtype=table.dtype, device="cpu")
    by_id.write(by_id.TableCells.of(table), ids, rows, table)
