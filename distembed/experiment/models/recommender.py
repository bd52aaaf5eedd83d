"""The frame that DLRM and DCN-v2 share."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor, nn

import distembed as de
from distembed.experiment.models.interactions import CrossNetwork, PairwiseDots
from distembed.tables import EmbeddingBagConfig


def _relu_layers(*widths: int) -> list[nn.Module]:
    return [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]


class Recommender(nn.Module):
    """One vector per sparse feature and one for the dense ones, an interaction, and an MLP on top.

    The linear term adds one learned number per id to the logit. Its dimension-1 tables are in the same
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
    ) -> None:
        super().__init__()
        self.features, self.dim = len(tables), tables[0].embedding_dim
        names, suffix = {table.name for table in tables}, "_linear"
        while any(name + suffix in names for name in names):  # the data has columns `x` and `x_linear`
            suffix += "_"
        biases = [
            replace(table, name=table.name + suffix, embedding_dim=1, weight_init_min=0, weight_init_max=0)
            for table in (tables if linear else ())
        ]
        self.sparse = de.EmbeddingBagCollection([*tables, *biases], device="meta")
        self.bottom = (
            nn.Sequential(*_relu_layers(dense_features, *bottom, self.dim)) if dense_features else None
        )
        self.interaction = interaction
        widths = (interaction.out_features, *top)
        self.top = nn.Sequential(*_relu_layers(*widths), nn.Linear(widths[-1], 1))

    def forward(self, dense: Tensor, sparse: "de.KeyedJaggedTensor") -> Tensor:
        pooled = self.sparse(sparse).values().float()
        deep = self.features * self.dim
        vectors = pooled[:, :deep]
        if self.bottom is not None:
            vectors = torch.cat([self.bottom(dense), vectors], dim=1)
        mixed = self.interaction(vectors.unflatten(1, (vectors.shape[1] // self.dim, self.dim)))
        return self.top(mixed)[:, 0] + pooled[:, deep:].sum(dim=1)
