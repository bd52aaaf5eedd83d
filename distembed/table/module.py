"""The module that takes a table's place in a sharded model."""

from collections.abc import Callable, Iterator
from typing import Any, NoReturn, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn

from distembed._torch import as_plain_tensors, fsdp_exclusion
from distembed.table.placeholder import Placeholder
from distembed.table.state_dict import as_tensor, index_entries, prepare_copy, prepare_index_copy
from distembed.table.table import ShardedTable


def index_entry(name: str) -> property:
    """Returns a property for one tensor of a dynamic table's index, under its name in the `state_dict`."""

    def entry(module: nn.Module) -> Tensor:
        """A tensor of a sharded dynamic table's index, as in the `state_dict`."""
        sharded = table_module_of(module)
        if sharded is None or name not in (entries := index_entries(sharded.table)):
            raise AttributeError(name)
        return entries[name]

    return property(entry)


class TableModule(nn.Module):
    """The module of one sharded table.

    `weight` is a parameter with no rows. It lets `requires_grad_`, `zero_grad` and clipping see the table,
    while the rows stay plain attributes: DDP would overwrite parameters and buffers with rank 0's.
    """

    # torch's `get_state_dict` looks every key up as an attribute.
    clock, row_ids, scores = map(index_entry, ("clock", "row_ids", "scores"))
    waiting_ids, waiting_scores = map(index_entry, ("waiting_ids", "waiting_scores"))

    def __init__(self, table: ShardedTable, requires_grad: bool) -> None:
        super().__init__()
        self.table, self._parameters = table, _Parameters(table)
        self.num_embeddings, self.embedding_dim = table.placement.rows, table.placement.columns
        empty = torch.empty(0, self.embedding_dim, device=table.ranks.device)
        self.weight = Placeholder.of(table, empty, requires_grad)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        """Raises `RuntimeError` for any parameter but an empty `weight`, as from assignment or pruning."""
        _check_weight(self.table, param if name == "weight" else None)
        super().register_parameter(name, param)

    def __delattr__(self, name: str) -> None:
        if name == "weight":  # as a parametrisation would
            _check_weight(self.table, None)
        super().__delattr__(name)

    def __getattr__(self, name: str) -> Any:
        if name != "weight" and (exclusion := fsdp_exclusion(name)) is not None:
            note_data_parallel(self.table, "FSDP2", exclusion[1])
            return exclusion[0]
        return super().__getattr__(name)

    def __setstate__(self, state: dict[str, Any]) -> None:
        own = vars(self).get("_parameters", {})  # none in an old pickle, which `old_pickles` then rebuilds
        super().__setstate__({**state, "_parameters": own})
        own["weight"] = state["_parameters"]["weight"]

    def forward(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(f"table {self.table.name!r} is sharded; look rows up through its collection")

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, {self.table.placement.kind}"

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}weight"] = as_tensor(self.table)
        destination.update({f"{prefix}{name}": each for name, each in index_entries(self.table).items()})

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        rest = self.load_entries(state_dict, prefix, others[-1])
        with as_plain_tensors():
            super()._load_from_state_dict(rest, prefix, *others)

    def load_entries(self, state_dict: dict[str, Any], prefix: str, errors: list[str]) -> dict[str, Any]:
        """Loads the table's weights and index from `state_dict`, and appends any failure to `errors`.

        Returns a copy of `state_dict` for torch to load, without the index and with the empty `weight`.
        """
        names, rest = [*index_entries(self.table), "weight"], dict(state_dict)
        if given := {name: rest.pop(prefix + name) for name in names if prefix + name in rest}:
            rest[f"{prefix}weight"] = self.weight
            if lacking := [prefix + name for name in names if name not in given]:
                error: str | None = (
                    f"cannot load the dynamic table {self.table.name!r} without {', '.join(lacking)}; give "
                    "the result of distembed.full_state_dict to distembed.load_full_state_dict, and change "
                    "admit_after with distembed.save and distembed.load"
                )
            else:
                error = self._load(given, prefix)
            errors.extend([error] if error else [])
        return rest

    def _load(self, entries: dict[str, Any], prefix: str) -> str | None:
        """Loads all of `entries` and returns None; or loads none, and returns the error message."""
        copies = {}
        try:
            for name, value in entries.items():
                if name == "weight":
                    copies[name] = prepare_copy(self.table, name, 2, value)
                else:
                    copies[name] = prepare_index_copy(self.table, name, value)
            for name in copies:
                copies[name]()
        except ValueError as error:
            return f"cannot load {prefix}{name}: {error}"
        return None

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Lets `to`, `half` and so on cast `weight`. Raises `RuntimeError` for a move or `share_memory`."""
        device = self.table.ranks.device
        if (wanted := fn(torch.empty(0, device=device)).device) != device:
            raise RuntimeError(
                f"table {self.table.name!r} is sharded on {device} and cannot move to {wanted}; "
                "pass the device to distembed.shard"
            )
        if device.type == "cpu" and fn(torch.empty(1, device=device)).is_shared():
            raise RuntimeError(
                f"table {self.table.name!r} is sharded, so share_memory() would not reach its rows; "
                "leave the model unsharded, or run the processes as ranks under torchrun"
            )
        with as_plain_tensors():  # torch's own way may replace the placeholder
            self.weight.data, self.weight.grad = fn(self.weight.data), None
        return self


class _Parameters(dict[str, Any]):
    """A `TableModule`'s `_parameters`. It checks each new `weight` and notes its `requires_grad`, since
    `torch.func.functional_call` swaps parameters without telling the module."""

    def __init__(self, table: ShardedTable) -> None:
        super().__init__()
        self.table = table

    def __setitem__(self, name: str, weight: Any) -> None:
        _check_weight(self.table, weight if name == "weight" else None)
        super().__setitem__(name, weight)
        tables, bit = self.table.set, self.table.bit
        with as_plain_tensors():
            tables.trainable = tables.trainable & ~bit | bit * weight.requires_grad


def _check_weight(table: ShardedTable, weight: Tensor | None) -> None:
    """Raises `RuntimeError` unless `weight` is an empty tensor, since a weight with rows would go unused."""
    if weight is None or weight.numel():
        raise RuntimeError(
            f"table {table.name!r} is sharded, so its `weight` cannot be replaced; "
            "use distembed.write_rows or distembed.load_full_state_dict, or set it before distembed.shard"
        )


def watch_data_parallel(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """A global module-registration hook, which calls `note_data_parallel` on the tables that DDP wraps."""
    if isinstance(parent, nn.parallel.DistributedDataParallel) and child is not None:
        ranks = dist.get_process_group_ranks(parent.process_group)
        for weight in child.parameters():
            if isinstance(weight, Placeholder):
                weight.table.set.has_hooks = True
                note_data_parallel(weight.table, "DDP", ranks)


def note_data_parallel(table: ShardedTable, wrapper: str, ranks: list[int]) -> None:
    """Makes the table's backward raise `PlanError` if `wrapper` (DDP or FSDP2) averages the model over
    `ranks` that the table does not span, since the table's copies would then drift apart."""
    if len(ranks) < 2:
        return
    own = [dist.get_rank()] if table.ranks.group is None else dist.get_process_group_ranks(table.ranks.group)
    if not set(ranks) <= set(own):
        copies = max(len(ranks) // len(own), 1)
        table.set.drift = (
            f"table {table.name!r} is sharded over {len(own)} rank(s), but {wrapper} averages the model over "
            f"{len(ranks)}, so the table's copies would drift apart; shard it over all those ranks, and "
            f"to keep a copy in each group of them, give shard distembed.plan(model, replicas={copies})"
        )


nn.modules.module.register_module_module_registration_hook(watch_data_parallel)


def table_module_of(module: nn.Module) -> TableModule | None:
    """Returns `module` if it is a `TableModule`, the one in a sharded `de.Embedding`, or else None."""
    found = vars(module).get("table_module", module)
    return found if isinstance(found, TableModule) else None


def named_table_modules(model: nn.Module) -> Iterator[tuple[str, TableModule]]:
    """Yields the path and module of each sharded table, at every path where its `weight` appears."""
    for path, module in model.named_modules(remove_duplicate=False):
        if (found := table_module_of(module)) is not None:
            yield path, found


def find_table_modules(model: nn.Module) -> dict[str, TableModule]:
    """Returns the model's sharded tables by name, in an order that all ranks share."""
    found: dict[str, TableModule] = {}
    for _, module in named_table_modules(model):
        if found.setdefault(module.table.name, module) is not module:
            raise ValueError(f"two sharded tables are named {module.table.name!r}; rename one")
    return found
