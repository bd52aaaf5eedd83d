"""What stands in a sharded model where a table's module was."""

import weakref
from collections.abc import Callable
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn

from distembed._torch import as_plain_tensors
from distembed.table.placeholder import Placeholder
from distembed.table.state_dict import as_tensor, index_entries, prepare_copy, prepare_index_copy
from distembed.table.table import ShardedTable


def _index_entry(name: str) -> property:
    def entry(module: "TableModule") -> Tensor:
        if name not in (entries := index_entries(module.table)):
            raise AttributeError(name)
        return entries[name]

    return property(entry)


class TableModule(nn.Module):
    """`weight` is a parameter with no rows. It lets `requires_grad_` and autograd see the table, while the
    rows stay plain attributes: DDP and FSDP would overwrite parameters and buffers with rank 0's."""

    # torch's `get_state_dict` looks every key up as an attribute.
    clock, row_ids, scores = map(_index_entry, ("clock", "row_ids", "scores"))
    waiting_ids, waiting_scores = map(_index_entry, ("waiting_ids", "waiting_scores"))

    def __init__(self, table: ShardedTable, requires_grad: bool) -> None:
        super().__init__()
        self.table = table
        self.num_embeddings, self.embedding_dim = table.placement.rows, table.placement.columns
        empty = torch.empty(0, self.embedding_dim, device=table.ranks.device)
        self.weight = Placeholder.of(table, empty, requires_grad)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        """Which is also how an assignment arrives, and how pruning starts."""
        self.check_weight(param if name == "weight" else None)
        super().register_parameter(name, param)

    def __delattr__(self, name: str) -> None:
        if name == "weight":  # as a parametrisation would
            self.check_weight(None)
        super().__delattr__(name)

    def forward(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(f"table {self.table.name!r} is sharded; look rows up through its collection")

    def check_weight(self, weight: Tensor | None) -> None:
        """FSDP2 puts empty parameters of its own in the placeholder's place; any other would go unused."""
        if weight is None or weight.numel():
            raise RuntimeError(
                f"table {self.table.name!r} is sharded, so its `weight` cannot be replaced; "
                "use distembed.write_rows or distembed.load_full_state_dict, or set it before distembed.shard"
            )

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, {self.table.placement.kind}"

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}weight"] = as_tensor(self.table)
        destination.update({f"{prefix}{name}": each for name, each in index_entries(self.table).items()})

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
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
            others[-1].extend([error] if error else [])
        with as_plain_tensors():
            super()._load_from_state_dict(rest, prefix, *others)

    def _load(self, entries: dict[str, Any], prefix: str) -> str | None:
        """Loads all of the table's entries, or none of them and says why."""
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
        with as_plain_tensors():
            return super()._apply(fn, recurse)


class ZeroGrad:
    """Stands in for the `zero_grad` of a module above sharded tables; torch's never asks child modules."""

    def __init__(self, module: nn.Module) -> None:
        self.module = weakref.ref(module)  # a cycle would keep the tables' memory until the next collection

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        if (module := self.module()) is None:
            return
        type(module).zero_grad(module, *args, **kwargs)
        for each in find_table_modules(module).values():
            each.table.gradients = ()


def find_table_modules(model: nn.Module) -> dict[str, TableModule]:
    """The model's sharded tables by name, in an order that all ranks share."""
    found: dict[str, TableModule] = {}
    for module in model.modules():
        if isinstance(module, TableModule) and found.setdefault(module.table.name, module) is not module:
            raise ValueError(f"two sharded tables are named {module.table.name!r}; rename one")
    return found
