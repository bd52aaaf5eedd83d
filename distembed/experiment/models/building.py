"""Builds the model that a config names: a built-in one, or a user's own class."""

from __future__ import annotations

import inspect
import os
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any, cast

import torch
from torch import nn

import distembed as de
from distembed import EmbeddingBagConfig
from distembed.experiment.config import Config, ModelConfig
from distembed.experiment.data import Encoder
from distembed.experiment.errors import ConfigError
from distembed.experiment.models.dlrm import CrossNetwork, PairwiseDots, Recommender
from distembed.experiment.models.ranking import SASRec, TwoTower
from distembed.tables import find_collections

Table = de.EmbeddingBagConfig | de.EmbeddingConfig


def build_model(
    config: ModelConfig,
    rows: Mapping[str, int],
    dense_features: int,
    seed: int = 0,
    dynamic: Collection[str] = (),
    labels: int = 1,
) -> nn.Module:
    """Builds the model of a `binary` or `regression` task, with its tables on the meta device.

    `rows` gives each sparse feature's table size, and `dynamic` names those that get dynamic tables.
    `dense_features` and `labels` are numbers of columns.
    """
    check_model_name(config, ["dlrm", "dcn"])
    tables = table_configs(config, rows, dynamic)
    with _seeded_construction(config, seed):
        if ":" in config.name:
            return build_custom_model(config.name, tables, dense_features, config.options)
        return _build_dlrm_or_dcn(config, tables, dense_features, labels)


def build_ranking_model(config: Config, encoder: Encoder) -> nn.Module:
    """Builds the model of a `retrieval` or `next_item` task, with its tables on the meta device."""
    model, towers = config.model, encoder.kind == "retrieval"
    check_model_name(model, ["two_tower" if towers else "sasrec"])
    if model.embedding_dim % model.heads:
        raise ConfigError(f"model.heads is {model.heads}, expected a divisor of model.embedding_dim")
    rows = {feature.name: feature.rows for feature in encoder.features}
    by_name = {table.name: table for table in table_configs(model, rows, encoder.dynamic)}
    sides = {side: encoder.side(side) for side in (("user", "item") if towers else ("item",))}
    tables = {side: [by_name[feature.name] for feature in each.features] for side, each in sides.items()}
    dense_features = {side: len(each.dense) for side, each in sides.items()}
    with _seeded_construction(model, config.seed):
        if ":" in model.name:
            return build_custom_model(model.name, tables, dense_features, model.options)
        if towers:
            return TwoTower(tables, dense_features, model)
        return SASRec(tables["item"], dense_features["item"], encoder.config.history, model)


def tables_of(model: nn.Module) -> list[Table]:
    """Returns the config of every embedding table in `model`."""
    return [cast(Table, table) for each in find_collections(model).values() for table in each.configs]


def check_model_name(config: ModelConfig, built_in: Sequence[str]) -> None:
    """Raises `ConfigError` unless `model.name` is one of `built_in`, or names a user's class."""
    if config.name not in built_in and ":" not in config.name[1:]:
        expected = f"{', '.join(built_in)}, module:Class or file.py:Class"
        raise ConfigError(f"model.name is {config.name!r}, expected {expected} for this task")


def table_configs(
    config: ModelConfig, num_rows_by_feature: Mapping[str, int], dynamic_features: Collection[str]
) -> list[EmbeddingBagConfig]:
    """Returns a table config for each sparse feature, with its other settings from `config`."""
    bound, rule = config.init_range, de.Dynamic(**asdict(config.dynamic))
    if not dynamic_features and rule != de.Dynamic():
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
            dynamic=rule if name in dynamic_features else None,
        )
        for name, count in num_rows_by_feature.items()
    ]


@contextmanager
def _seeded_construction(config: ModelConfig, seed: int) -> Iterator[None]:
    """Seeds torch during the block, and turns a built-in model's failed allocation into `ConfigError`."""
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
                if key not in config.unused_keys()
            ]
            sizes = ", ".join(f"model.{key}={getattr(config, key)}" for key in keys)
            raise ConfigError(f"a dense layer does not fit in memory; lower one of {sizes}") from None


def _build_dlrm_or_dcn(
    config: ModelConfig, tables: list[EmbeddingBagConfig], num_dense_features: int, num_labels: int
) -> nn.Module:
    """Builds a `Recommender` with the interaction layer that `config.name` picks, `dlrm` or `dcn`."""
    if not num_dense_features and config.bottom not in ([], ModelConfig().bottom):
        raise ConfigError("model.bottom would be ignored, since no column is dense; set model.bottom=[]")
    num_vectors = len(tables) + (num_dense_features > 0)
    interaction: PairwiseDots | CrossNetwork
    if config.name == "dlrm":
        interaction = PairwiseDots(num_vectors, config.embedding_dim)
    else:
        interaction = CrossNetwork(num_vectors * config.embedding_dim, config.cross_layers, config.cross_rank)
    return Recommender(
        tables, num_dense_features, interaction, config.bottom, config.top, config.linear, num_labels
    )


def build_custom_model(
    name: str, tables: object, dense_features: object, options: dict[str, Any]
) -> nn.Module:
    """Imports the user's class `name`, and returns `Class(tables, dense_features, **options)`.

    Raises `ConfigError` if it takes other arguments, or holds no embedding collection.
    """
    build = import_class("model.name", name)
    try:
        inspect.signature(build).bind(tables, dense_features, **options)
    except TypeError as error:
        raise ConfigError(f"{name} must take (tables, dense_features, **model.options): {error}") from None
    model = build(tables, dense_features, **options)
    if not isinstance(model, nn.Module) or not find_collections(model):
        raise ConfigError(f"{name} must be an nn.Module that holds a distembed embedding collection")
    return model


def import_class(config_key: str, name: str) -> Any:
    """Imports `module:Class` or `file.py:Class`, or raises a `ConfigError` that names `config_key`."""
    source, _, attribute = name.rpartition(":")
    found = getattr(_import_source(config_key, source), attribute, None)
    if not callable(found):
        raise ConfigError(f"{config_key}: {source} has no class or function {attribute!r}")
    return found


def _import_source(config_key: str, source: str) -> ModuleType:
    """Imports a module by name or from a `.py` file, or raises a `ConfigError` that names `config_key`."""
    if not source.endswith(".py"):
        if os.getcwd() not in sys.path:
            sys.path.append(os.getcwd())  # as under `python -m distembed`
        try:
            return import_module(source)
        except ModuleNotFoundError as error:
            raise ConfigError(f"{config_key}: cannot import {source}: {error}") from None
    path = Path(source).expanduser().resolve()
    if not path.is_file():
        raise ConfigError(f"{config_key}: {source} does not exist")
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # for the modules beside it
    spec = spec_from_file_location(f"distembed_model_{path.stem}", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
