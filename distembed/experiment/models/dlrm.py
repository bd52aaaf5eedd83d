"""The models of `binary` and `regression`: DLRM and DCN-v2.

Both map `(dense, sparse)` to one number per sample and label. They differ in their interaction layer, which
mixes the feature vectors, `[batch, vectors, dim]`, into `[batch, out_features]`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor, nn

import distembed as de
from distembed import EmbeddingBagConfig


def relu_layers(*widths: int) -> list[nn.Module]:
    """Returns a `Linear` and a `ReLU` for each consecutive pair of `widths`."""
    return [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]


class Recommender(nn.Module):
    """A DLRM or DCN-v2: embeddings and a bottom MLP, an interaction layer, and a top MLP.

    With `linear`, each id also adds a learned bias to each label's logit. The narrow tables of those biases
    are in the same collection as the others, so one all-to-all serves both.
    """

    labels = 1  # for a pickle from 8334f1f, which does not hold it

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
        """Builds the model, with its tables on the meta device. `dense_features` and `labels` are counts.

        `bottom` and `top` are the MLPs' hidden widths. `linear` adds a learned bias for each id.
        """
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
    """DLRM's interaction layer (Naumov et al., 2019), for a number of feature `vectors` of width `dim`."""

    def __init__(self, vectors: int, dim: int) -> None:
        super().__init__()
        self.out_features = dim + vectors * (vectors - 1) // 2

    def forward(self, vectors: Tensor) -> Tensor:
        """Maps `[batch, vectors, dim]` to `[batch, out_features]`: vector 0, then all pairs' dot products."""
        num_vectors = vectors.shape[1]
        # Not a buffer, which DDP would send every step.
        pairs = torch.tril_indices(num_vectors, num_vectors, -1, device=vectors.device)
        dots = torch.bmm(vectors, vectors.transpose(1, 2)).flatten(1)
        return torch.cat([vectors[:, 0], dots.index_select(1, pairs[0] * num_vectors + pairs[1])], dim=1)


class CrossNetwork(nn.Module):
    """DCN-v2 (Wang et al., 2021) with low-rank layers: x ← x₀ ⊙ (U V x + b) + x."""

    def __init__(self, width: int, layers: int, rank: int) -> None:
        """Builds `layers` cross layers of this `width`, each with a weight matrix of rank `rank`."""
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(width, rank, bias=False), nn.Linear(rank, width)) for _ in range(layers)
        )
        self.out_features = width

    def forward(self, vectors: Tensor) -> Tensor:
        """Flattens `[batch, vectors, dim]` and applies the cross layers. Returns `[batch, out_features]`."""
        first = crossed = vectors.flatten(1)
        for layer in self.layers:
            crossed = torch.addcmul(crossed, first, layer(crossed))
        return crossed
