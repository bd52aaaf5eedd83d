"""How a model mixes its feature vectors: `[batch, vectors, dim]` in, `[batch, out_features]` out."""

import torch
from torch import Tensor, nn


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
