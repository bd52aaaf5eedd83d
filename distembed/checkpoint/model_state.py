"""What a model holds, under names that no wrapper or plan changes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from distembed.comm.ranks import Ranks
from distembed.errors import CheckpointError
from distembed.modules.collection import TableCollection
from distembed.modules.wrapped import plain_names
from distembed.table.module import TableModule
from distembed.table.state_dict import INDEX_ENTRIES, without_plain_views
from distembed.tables import TableConfig


class ModelState:
    """A model's tables by name, and the rest of its `state_dict` (`dense`) by key in the bare model."""

    def __init__(self, model: nn.Module) -> None:
        plain = plain_names(model)
        self.model = model
        with without_plain_views():
            self.state = model.state_dict()  # first, since it makes FSDP2 put its sharded parameters back
        self.keys = {plain(key): key for key in self.state}
        self.dense = {name: self.state[key] for name, key in self.keys.items()}
        self.parameters = {parameter: plain(name) for name, parameter in model.named_parameters()}
        self.tables: dict[str, Any] = {}  # a `TableModule`, or an unsharded table's module
        self.configs: dict[str, TableConfig] = {}
        self._shapes: dict[str, tuple[int, int]] = {}
        for path, collection in model.named_modules(remove_duplicate=False):
            for config in collection.configs if isinstance(collection, TableCollection) else ():
                name, module = config.name, collection.tables[config.name]
                if self.tables.setdefault(name, module).weight is not module.weight:
                    raise CheckpointError(
                        f"two tables are named {name!r}; rename one, or tie them with distembed.share_tables"
                    )
                self.configs[name] = config
                for entry in ("weight", *(INDEX_ENTRIES if config.dynamic else ())):
                    self.dense.pop(plain(f"{path}.{collection.path_of(name)}.{entry}"), None)
                rows = config.num_embeddings if config.dynamic else module.num_embeddings
                self._shapes[name] = rows, module.embedding_dim
                self.parameters[module.weight] = f"tables/{name}"
        for key, value in self.state.items():
            if getattr(value, "is_meta", False):
                raise CheckpointError(f"{key} is on the meta device; shard or materialise the model first")

    def describe(self, table: str) -> tuple[tuple[int, ...], torch.dtype]:
        """The table's shape and dtype."""
        module = self.tables[table]
        dtype = module.table.dtype if isinstance(module, TableModule) else module.weight.dtype
        return self._shapes[table], dtype


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model is a {type(model).__name__}, expected a torch.nn.Module after the path")


@contextmanager
def failing_together(ranks: Ranks, doing: str) -> Iterator[None]:
    """Whatever fails in the block, on any rank, is a `CheckpointError` on all."""
    with ranks.together(doing.split()[0]):
        try:
            yield
        except CheckpointError:
            raise
        except Exception as error:
            raise CheckpointError(f"cannot {doing}: {type(error).__name__}: {error}") from error
