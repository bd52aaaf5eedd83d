"""Where trained rows are read from: a model, sharded or not, or a checkpoint."""

import os
from functools import partial
from typing import NamedTuple

import torch
from torch import nn

from distembed.inference.encoded import ReadRows
from distembed.modules.collection import TableCollection
from distembed.modules.state import read_rows
from distembed.tables import TableConfig, find_collections

Checkpoint = str | os.PathLike[str] | None


class Source(NamedTuple):
    config: TableConfig
    read: ReadRows
    device: torch.device


def float_tables(model: nn.Module) -> dict[str, tuple[TableConfig, TableCollection]]:
    """The tables that are not quantised, by name, each with a collection that holds it."""
    found: dict[str, tuple[TableConfig, TableCollection]] = {}
    for collection in find_collections(model).values():
        for config in collection.configs if isinstance(collection, TableCollection) else ():
            _, first = found.setdefault(config.name, (config, collection))
            if first.tables[config.name].weight is not collection.tables[config.name].weight:
                raise ValueError(
                    f"two tables are named {config.name!r}; rename one, or tie them with distembed.share_tables"
                )
    return found


def sources_of(model: nn.Module, checkpoint: Checkpoint = None) -> dict[str, Source]:
    sources = {}
    for name, (config, collection) in float_tables(model).items():
        if collection.device.type == "meta":
            raise ValueError(
                f"table {name!r} is on the meta device and has no values; shard or load the model first, "
                "or pass checkpoint="
            )
        sources[name] = Source(config, partial(read_rows, collection, name), collection.device)
    return sources


def load_dense(model: nn.Module, checkpoint: Checkpoint) -> None:
    raise NotImplementedError
