"""Builds the model that a config names. Every model maps `(dense, sparse)` to one logit per sample."""

from collections.abc import Mapping

import torch
from torch import nn

import distembed as de
from distembed.experiment.config import ModelConfig
from distembed.experiment.errors import ConfigError
from distembed.experiment.models.custom import build_custom
from distembed.experiment.models.interactions import CrossNetwork, PairwiseDots
from distembed.experiment.models.recommender import Recommender
from distembed.tables import EmbeddingBagConfig


def build_model(
    config: ModelConfig, rows: Mapping[str, int], dense_features: int, seed: int = 0
) -> nn.Module:
    """The model for sparse features with these table sizes. Tables stay on the meta device until `shard`."""
    bound = config.init_range
    tables = [
        de.EmbeddingBagConfig(
            name=name,
            num_embeddings=count,
            embedding_dim=config.embedding_dim,
            feature_names=[name],
            data_type=de.DataType[config.data_type.upper()],
            pooling=de.PoolingType[config.pooling.upper()],
            weight_init_min=None if bound is None else -bound,
            weight_init_max=bound,
        )
        for name, count in rows.items()
    ]
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        if config.name not in ("dlrm", "dcn"):
            return build_custom(config.name, tables, dense_features, config.options)
        return _built_in(config, tables, dense_features)


def _built_in(config: ModelConfig, tables: list[EmbeddingBagConfig], dense_features: int) -> nn.Module:
    if not dense_features and config.bottom not in ([], ModelConfig().bottom):
        raise ConfigError("model.bottom would be ignored, since no column is dense; set model.bottom=[]")
    vectors = len(tables) + (dense_features > 0)
    interaction: PairwiseDots | CrossNetwork
    try:
        if config.name == "dlrm":
            interaction = PairwiseDots(vectors, config.embedding_dim)
        else:
            interaction = CrossNetwork(vectors * config.embedding_dim, config.cross_layers, config.cross_rank)
        return Recommender(tables, dense_features, interaction, config.bottom, config.top, config.linear)
    except RuntimeError as error:  # torch has no class of its own for a failed allocation on the CPU
        if "allocate" not in str(error) and "overflow" not in str(error):
            raise
        keys = (key for key in ("embedding_dim", "bottom", "top", "cross_rank") if key not in config.unread())
        sizes = ", ".join(f"model.{key}={getattr(config, key)}" for key in keys)
        raise ConfigError(f"a dense layer does not fit in memory; lower one of {sizes}") from None
