"""Where trained rows are read from: a model, sharded or not, or a checkpoint."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import nn

from distembed.checkpoint.reader import Reader
from distembed.errors import CheckpointError
from distembed.inference.encoded import ReadRows
from distembed.modules.collection import TableCollection
from distembed.modules.state import read_rows
from distembed.tables import Collection, DataType, TableConfig, find_collections

Checkpoint = str | os.PathLike[str] | None


class Source(NamedTuple):
    config: TableConfig
    read: ReadRows
    weight: nn.Parameter  # by which a torch optimizer knows the table

    @property
    def device(self) -> torch.device:
        return torch.device("cpu") if self.weight.is_meta else self.weight.device


def sources_of(model: nn.Module, checkpoint: Checkpoint = None) -> dict[str, Source]:
    """The tables that are not quantised, by name."""
    reader = None if checkpoint is None else Reader(checkpoint)
    sources: dict[str, Source] = {}
    for collection in find_collections(model).values():
        if not isinstance(collection, TableCollection):
            continue
        for config in collection.configs:
            name, weight = config.name, collection.tables[config.name].weight
            if reader is not None:
                found, expected = (
                    tuple(reader.table(name).shape),
                    (config.num_embeddings, config.embedding_dim),
                )
                if found != expected:
                    raise CheckpointError(f"table {name!r} is {found} in {checkpoint}, expected {expected}")
            elif weight.is_meta:
                raise ValueError(
                    f"table {name!r} is on the meta device and has no values; shard or load the model first, "
                    "or pass checkpoint="
                )
            elif collection.plan is None and weight.dtype != config.dtype:  # cast since it was built
                config = replace(config, data_type=DataType.FP32)
            read = partial(read_rows, collection, name) if reader is None else partial(reader.rows, name)
            if sources.setdefault(name, Source(config, read, weight)).weight is not weight:
                raise ValueError(f"two tables are named {name!r}; rename one, or use distembed.share_tables")
    return sources


def check_table_names(argument: str, names: Iterable[str], sources: Mapping[str, Source]) -> None:
    if not sources:
        raise ValueError("the model has no embedding collection, or only ones that are quantised already")
    for name in names:
        if name not in sources:
            raise ValueError(f"{argument} names table {name!r}, expected one of {', '.join(sources)}")


def restore_dense(model: nn.Module, checkpoint: str | os.PathLike[str]) -> None:
    """Loads all of a quantised model but its tables."""
    paths = [
        path for path, each in model.named_modules(remove_duplicate=False) if isinstance(each, Collection)
    ]
    prefixes = tuple(f"{path}." if path else "" for path in paths)
    own, saved = model.state_dict(), Reader(checkpoint).dense()
    tables = {key: value for key, value in own.items() if key.startswith(prefixes)}
    try:
        model.load_state_dict(saved | tables, assign=any(each.is_meta for each in model.parameters()))
    except RuntimeError as error:
        raise CheckpointError(f"{checkpoint} does not suit the model: {error}") from error
