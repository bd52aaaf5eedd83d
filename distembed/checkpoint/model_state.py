"""A model's state under names that no wrapper or plan changes, and how it matches a checkpoint's. A *dense
entry* is a `state_dict` entry that belongs to no table.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from distembed.checkpoint.manifest import Json
from distembed.checkpoint.reader import CheckpointReader
from distembed.comm.ranks import Ranks
from distembed.errors import CheckpointError
from distembed.modules.collection import TableCollection
from distembed.modules.wrapped import plain_names
from distembed.table.module import TableModule
from distembed.table.state_dict import INDEX_ENTRIES, without_plain_views
from distembed.tables import TableConfig


class ModelState:
    """Splits a model's `state_dict` into its tables and everything else.

    Attributes:
        state: The model's own `state_dict`.
        keys: Each key of `state`, by its *plain* name: the key without the prefixes of DDP or
            `torch.compile`.
        dense: The entries that belong to no table, by plain name.
        parameters: Each parameter's name: its plain name, or `tables/<name>` for a table's weight.
        tables: Each table's module, by the table's name.
        configs: Each table's config, by its name.
    """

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

    def shape_and_dtype(self, table: str) -> tuple[tuple[int, ...], torch.dtype]:
        """Returns a table's whole shape and its dtype."""
        module = self.tables[table]
        dtype = module.table.dtype if isinstance(module, TableModule) else module.weight.dtype
        return self._shapes[table], dtype


def check_model(model: object) -> None:
    """Raises `TypeError` unless `model` is a module, as when the arguments are in the wrong order."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model is a {type(model).__name__}, expected a torch.nn.Module after the path")


@contextmanager
def raising_on_all_ranks(ranks: Ranks, doing: str) -> Iterator[None]:
    """Turns any error in the block, on any rank, into a `CheckpointError` on all ranks. A collective.

    `doing` is the action for the message: "load checkpoint" gives "cannot load checkpoint: ...".
    """
    with ranks.together(doing.split()[0]):
        try:
            yield
        except CheckpointError:
            raise
        except Exception as error:
            raise CheckpointError(f"cannot {doing}: {type(error).__name__}: {error}") from error


@dataclass
class Unmatched:
    """The tables and dense entries that `load(strict=False)` skips: those that only the model or only the
    checkpoint has, and dense entries whose shape has changed.
    """

    tables: set[str] = field(default_factory=set)
    dense: set[str] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)  # for the warning

    def has_parameter(self, name: str) -> bool:
        """Returns whether a parameter, named as in `ModelState.parameters`, is left out of the load."""
        return name in self.dense or (name.startswith("tables/") and name[len("tables/") :] in self.tables)


def is_parameter_or_buffer(name: str, value: object) -> bool:
    """Returns whether a `state_dict` entry is a parameter or buffer, and not a module's extra state."""
    return isinstance(value, Tensor) and not name.endswith("_extra_state")


def find_unmatched(
    reader: CheckpointReader, model_state: ModelState, saved_dense: dict[str, Json]
) -> Unmatched:
    """Finds the tables and dense entries that `load(strict=False)` skips.

    `saved_dense` holds the manifest's JSON for each dense entry that both the model and the checkpoint have.
    """
    found = Unmatched()
    sides: list[tuple[str, set[str], dict[str, Any], dict[str, Any]]] = [
        ("table", found.tables, model_state.tables, reader.tables),
        ("entry", found.dense, model_state.dense, reader.manifest.dense),
    ]
    for noun, names, own, saved in sides:
        names |= own.keys() ^ saved.keys()
        found.notes += [f"{noun} {name!r} is new and stays as built" for name in own if name not in saved]
        found.notes += [f"{noun} {name!r} is not in the model" for name in saved if name not in own]
    for name, node in saved_dense.items():
        value = model_state.dense[name]
        is_tensor = isinstance(node, dict) and "tensor" in node
        if is_tensor and is_parameter_or_buffer(name, value) and not nn.parameter.is_lazy(value):
            shape, own_shape = reader.dense_array(node["tensor"]).shape, tuple(value.shape)
            if shape != own_shape:
                found.dense.add(name)
                found.notes.append(f"entry {name!r} was {shape}, is now {own_shape} and stays as built")
    return found
