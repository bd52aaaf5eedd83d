"""Builds the model that a config names: DLRM, DCN-v2 or a user's own class.

Every model maps `(dense, sparse)` to a number per sample and label. An interaction mixes the feature vectors,
`[batch, vectors, dim]`, into `[batch, out_features]`.
"""

from __future__ import annotations

import inspect
import os
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from itertools import pairwise
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

import distembed as de
from distembed.experiment.config import ModelConfig
from distembed.experiment.errors import ConfigError
from distembed.tables import EmbeddingBagConfig, find_collections


def build_model(
    config: ModelConfig,
    rows: Mapping[str, int],
    dense_features: int,
    seed: int = 0,
    dynamic: Collection[str] = (),
    labels: int = 1,
) -> nn.Module:
    """The model for sparse features with these table sizes, of which those named in `dynamic` take raw ids.

    Tables stay on the meta device until `shard`.
    """
    check_name(config, ["dlrm", "dcn"])
    tables = table_configs(config, rows, dynamic)
    with building(config, seed):
        if ":" in config.name:
            return custom_model(config.name, tables, dense_features, config.options)
        return _built_in(config, tables, dense_features, labels)


def check_name(config: ModelConfig, built_in: Sequence[str]) -> None:
    if config.name not in built_in and ":" not in config.name[1:]:
        expected = f"{', '.join(built_in)}, module:Class or file.py:Class"
        raise ConfigError(f"model.name is {config.name!r}, expected {expected} for this task")


def table_configs(
    config: ModelConfig, rows: Mapping[str, int], dynamic: Collection[str]
) -> list[EmbeddingBagConfig]:
    bound, rule = config.init_range, de.Dynamic(**asdict(config.dynamic))
    if not dynamic and rule != de.Dynamic():
        raise ConfigError(
            "model.dynamic would be ignored, since no column is dynamic; name some in data.dynamic"
        )
    return [
        de.EmbeddingBagConfig(
            name=name,
            num_embeddings=count,
            embedding_dim=config.embedding_dim,
            feature_names=[name],
            data_type=de.DataType[config.data_type.upper()],
            pooling=de.PoolingType[config.pooling.upper()],
            weight_init_min=None if bound is None else -bound,
            weight_init_max=bound,
            dynamic=rule if name in dynamic else None,
        )
        for name, count in rows.items()
    ]


@contextmanager
def building(config: ModelConfig, seed: int) -> Iterator[None]:
    """Seeds the initial values, and explains a layer that is too large."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        try:
            yield
        except RuntimeError as error:  # torch has no class of its own for a failed allocation on the CPU
            if ":" in config.name or ("allocate" not in str(error) and "overflow" not in str(error)):
                raise
            keys = [
                key
                for key in ("embedding_dim", "bottom", "top", "cross_rank", "tower")
                if key not in config.unread()
            ]
            sizes = ", ".join(f"model.{key}={getattr(config, key)}" for key in keys)
            raise ConfigError(f"a dense layer does not fit in memory; lower one of {sizes}") from None


def _built_in(
    config: ModelConfig, tables: list[EmbeddingBagConfig], dense_features: int, labels: int
) -> nn.Module:
    if not dense_features and config.bottom not in ([], ModelConfig().bottom):
        raise ConfigError("model.bottom would be ignored, since no column is dense; set model.bottom=[]")
    vectors = len(tables) + (dense_features > 0)
    interaction: PairwiseDots | CrossNetwork
    if config.name == "dlrm":
        interaction = PairwiseDots(vectors, config.embedding_dim)
    else:
        interaction = CrossNetwork(vectors * config.embedding_dim, config.cross_layers, config.cross_rank)
    return Recommender(tables, dense_features, interaction, config.bottom, config.top, config.linear, labels)


def relu_layers(*widths: int) -> list[nn.Module]:
    return [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]


class Recommender(nn.Module):
    """What DLRM and DCN-v2 share: a vector per sparse feature and one for the dense ones, an interaction,
    and an MLP on top.

    The linear term adds one learned number per id to each label's logit. Its narrow tables are in the same
    collection as the others, so one exchange serves both.
    """

    def __init__(
        self,
        tables: Sequence[EmbeddingBagConfig],
        dense_features: int,
        interaction: PairwiseDots | CrossNetwork,
        bottom: Sequence[int],
        top: Sequence[int],
        linear: bool,
        labels: int = 1,
    ) -> None:
        super().__init__()
        self.features, self.dim, self.labels = len(tables), tables[0].embedding_dim, labels
        names, suffix = {table.name for table in tables}, "_linear"
        while any(name + suffix in names for name in names):  # the data has columns `x` and `x_linear`
            suffix += "_"
        biases = [
            replace(
                table, name=table.name + suffix, embedding_dim=labels, weight_init_min=0, weight_init_max=0
            )
            for table in (tables if linear else ())
        ]
        self.sparse = de.EmbeddingBagCollection([*tables, *biases], device="meta")
        self.bottom = (
            nn.Sequential(*relu_layers(dense_features, *bottom, self.dim)) if dense_features else None
        )
        self.interaction = interaction
        widths = (interaction.out_features, *top)
        self.top = nn.Sequential(*relu_layers(*widths), nn.Linear(widths[-1], labels))

    def forward(self, dense: Tensor, sparse: de.KeyedJaggedTensor) -> Tensor:
        pooled = self.sparse(sparse).values().float()
        deep = self.features * self.dim
        vectors = pooled[:, :deep]
        if self.bottom is not None:
            vectors = torch.cat([self.bottom(dense), vectors], dim=1)
        mixed = self.interaction(vectors.unflatten(1, (vectors.shape[1] // self.dim, self.dim)))
        if self.labels == 1:
            return self.top(mixed)[:, 0] + pooled[:, deep:].sum(dim=1)
        linear = pooled[:, deep:].unflatten(1, ((pooled.shape[1] - deep) // self.labels, self.labels))
        return self.top(mixed) + linear.sum(dim=1)


class PairwiseDots(nn.Module):
    """DLRM (Naumov et al., 2019): the first vector, and the dot product of every pair."""

    def __init__(self, vectors: int, dim: int) -> None:
        super().__init__()
        self.out_features = dim + vectors * (vectors - 1) // 2

    def forward(self, vectors: Tensor) -> Tensor:
        count = vectors.shape[1]
        # Not a buffer, which DDP would send every step.
        pairs = torch.tril_indices(count, count, -1, device=vectors.device)
        dots = torch.bmm(vectors, vectors.transpose(1, 2)).flatten(1)
        return torch.cat([vectors[:, 0], dots.index_select(1, pairs[0] * count + pairs[1])], dim=1)


class CrossNetwork(nn.Module):
    """DCN-v2 (Wang et al., 2021) with low-rank layers: x ← x₀ ⊙ (U V x + b) + x."""

    def __init__(self, width: int, layers: int, rank: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(width, rank, bias=False), nn.Linear(rank, width)) for _ in range(layers)
        )
        self.out_features = width

    def forward(self, vectors: Tensor) -> Tensor:
        first = crossed = vectors.flatten(1)
        for layer in self.layers:
            crossed = torch.addcmul(crossed, first, layer(crossed))
        return crossed


def custom_model(name: str, tables: object, dense_features: object, options: dict[str, Any]) -> nn.Module:
    """A user's own model class."""
    build = import_class("model.name", name)
    try:
        inspect.signature(build).bind(tables, dense_features, **options)
    except TypeError as error:
        raise ConfigError(f"{name} must take (tables, dense_features, **model.options): {error}") from None
    model = build(tables, dense_features, **options)
    if not isinstance(model, nn.Module) or not find_collections(model):
        raise ConfigError(f"{name} must be an nn.Module that holds a distembed embedding collection")
    return model


def import_class(key: str, name: str) -> Any:
    """`name`, the value of `key`, is `module:Class` or `file.py:Class`."""
    source, _, attribute = name.rpartition(":")
    found = getattr(_import(key, source), attribute, None)
    if not callable(found):
        raise ConfigError(f"{key}: {source} has no class {attribute!r}")
    return found


def _import(key: str, source: str) -> ModuleType:
    if not source.endswith(".py"):
        if os.getcwd() not in sys.path:
            sys.path.append(os.getcwd())  # as under `python -m distembed`
        try:
            return import_module(source)
        except ModuleNotFoundError as error:
            raise ConfigError(f"{key}: cannot import {source}: {error}") from None
    path = Path(source).expanduser().resolve()
    if not path.is_file():
        raise ConfigError(f"{key}: {source} does not exist")
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # for the modules beside it
    spec = spec_from_file_location(f"distembed_model_{path.stem}", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
