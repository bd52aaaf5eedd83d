"""The built-in ranking models: two towers for `retrieval`, and SASRec for `next_item`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import distembed as de
from distembed import EmbeddingBagConfig
from distembed.experiment.config import ModelConfig
from distembed.experiment.models.dlrm import relu_layers

START = -1  # in a history, before the user's first item


class Tower(nn.Module):
    """Embeds a user or an item: the sum of its features' vectors, plus with `hidden` an MLP of that sum."""

    def __init__(
        self, tables: Sequence[EmbeddingBagConfig], num_dense_features: int, hidden: Sequence[int] = ()
    ) -> None:
        super().__init__()
        self.shape = len(tables), (dim := tables[0].embedding_dim)
        self.sparse = de.EmbeddingBagCollection(tables, device="meta")
        self.dense = nn.Linear(num_dense_features, dim, bias=False) if num_dense_features else None
        if self.dense is not None:  # as small as a table's rows
            nn.init.uniform_(
                self.dense.weight, tables[0].get_weight_init_min(), tables[0].get_weight_init_max()
            )
        self.mlp = nn.Sequential(*relu_layers(dim, *hidden), nn.Linear(hidden[-1], dim)) if hidden else None

    def forward(self, dense: Tensor, sparse: de.KeyedJaggedTensor) -> Tensor:
        """Returns `[rows, dim]`: the sum of the features' embeddings, plus any MLP's output for that sum."""
        vectors = self.sparse(sparse).values().float().unflatten(1, self.shape).sum(1)
        if self.dense is not None:
            vectors = vectors + self.dense(dense)
        return vectors if self.mlp is None else vectors + self.mlp(vectors)


class TwoTower(nn.Module):
    """A tower for users and one for items (Yi et al., 2019).

    All users share one more vector, so that a user with few rows starts from what everybody likes.
    """

    def __init__(
        self,
        tables: Mapping[str, Sequence[EmbeddingBagConfig]],
        dense_features: Mapping[str, int],
        config: ModelConfig,
    ) -> None:
        super().__init__()
        self.item = Tower(tables["item"], dense_features["item"], config.tower)
        self.user = Tower(tables["user"], dense_features["user"], config.tower)
        self.everybody = nn.Parameter(torch.full((config.embedding_dim,), config.embedding_dim**-0.5))
        self.dropout, self.temperature = nn.Dropout(config.dropout), config.temperature

    def forward(
        self,
        item_dense: Tensor,
        item_sparse: de.KeyedJaggedTensor,
        user_dense: Tensor,
        user_sparse: de.KeyedJaggedTensor,
    ) -> tuple[Tensor, Tensor]:
        """Returns the users' vectors `[users, dim]` and the items' vectors `[items, dim]`."""
        items = self.item(item_dense, item_sparse)
        users = self.dropout(self.user(user_dense, user_sparse)) + self.everybody
        if self.temperature is None:
            return users, items
        return F.normalize(users) / self.temperature, F.normalize(items)


class SASRec(nn.Module):
    """A causal transformer over a user's items (Kang and McAuley, 2018). Inputs and targets share tables.

    Only attention sees padding. The other layers work on the concatenated histories.
    """

    def __init__(
        self,
        tables: Sequence[EmbeddingBagConfig],
        num_dense_features: int,
        max_history: int,
        config: ModelConfig,
    ) -> None:
        super().__init__()
        dim, self.history = config.embedding_dim, max_history
        self.item = Tower(tables, num_dense_features)
        self.start = nn.Parameter(0.02 * torch.randn(1, dim))
        self.positions = nn.Parameter(0.02 * torch.randn(max_history, dim))
        self.dropout = nn.Dropout(config.dropout)
        self.blocks = nn.ModuleList(_Block(dim, config.heads, config.dropout) for _ in range(config.layers))
        self.norm = nn.LayerNorm(dim)

    def forward(
        self, item_dense: Tensor, item_sparse: de.KeyedJaggedTensor, history: de.JaggedTensor
    ) -> tuple[Tensor, Tensor]:
        """Returns a next-item query for each entry of `history`, `[entries, dim]`, and the items' vectors.

        An entry of `history` is a position among the given items, or START.
        """
        items, lengths = self.item(item_dense, item_sparse), history.lengths()
        item_positions, ends = history.values(), lengths.cumsum(0)
        entries = torch.arange(item_positions.shape[0], device=item_positions.device)
        ended = ends.new_zeros(item_positions.shape[0] + 1).scatter_add(0, ends, torch.ones_like(ends))
        users = ended.cumsum(0).index_select(0, entries)
        positions = entries - (ends - lengths).index_select(0, users)
        states = F.embedding(item_positions - START, torch.cat([self.start, items])) * items.shape[1] ** 0.5
        states = self.dropout(states + F.embedding(positions, self.positions))
        for block in self.blocks:
            states = block(states, users * self.history + positions, lengths.shape[0], self.history)
        return self.norm(states), items


class _Block(nn.Module):
    """One transformer layer."""

    def __init__(self, dim: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.attention_in = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, 3 * dim))
        self.attention_out = nn.Sequential(nn.Linear(dim, dim), nn.Dropout(dropout))
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(dim), nn.Linear(dim, dim), nn.ReLU(), nn.Linear(dim, dim), nn.Dropout(dropout)
        )

    def forward(self, states: Tensor, padded_positions: Tensor, num_users: int, max_history: int) -> Tensor:
        """Applies causal self-attention and a feed-forward layer to `states` `[entries, dim]`.

        `padded_positions` has each entry's index in a flattened `[num_users, max_history]` grid. Padding
        follows a user's entries, so the causal mask hides it.
        """
        dim = states.shape[1]
        padded = states.new_zeros(num_users * max_history, 3 * dim)
        padded = padded.index_copy(0, padded_positions, self.attention_in(states))
        by_head = padded.view(num_users, max_history, 3, self.heads, dim // self.heads).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(by_head[0], by_head[1], by_head[2], is_causal=True)
        attended = (
            attended.transpose(1, 2).reshape(num_users * max_history, dim).index_select(0, padded_positions)
        )
        states = states + self.attention_out(attended)
        return states + self.feed_forward(states)
