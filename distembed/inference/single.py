"""The modules that replace a `de.Embedding`, or a converted `nn.EmbeddingBag`, in an inference copy."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from distembed.modules.calls import bag_call, embedding_call
from distembed.modules.embedding import Embedding, EmbeddingBag
from distembed.modules.single import SingleTable, mixed_class, own_attributes


class ServedEmbedding(nn.Embedding):
    """An `nn.Embedding` that reads `served_table`, a quantised collection of one table.

    Its `weight` has no rows, and only gives the results' dtype.
    """

    served_table: Any

    def forward(self, input: Tensor) -> Tensor:
        """Returns the rows `[*input.shape, embedding_dim]`, as `nn.Embedding` does."""
        call = embedding_call(self.served_table.configs[0], self.padding_idx, input)
        (rows,) = (each.values() for each in self.served_table(call.batch).values())
        torch._check(rows.shape[0] == input.numel())  # which a trace cannot tell from the lengths
        return call.to_result(rows, self.weight.dtype)


class ServedEmbeddingBag(nn.EmbeddingBag):
    """The counterpart of `ServedEmbedding` for an `nn.EmbeddingBag`."""

    served_table: Any

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        """Returns the pooled rows `[bags, embedding_dim]`, as `nn.EmbeddingBag` does."""
        call = bag_call(self.served_table.configs[0], self, input, offsets, per_sample_weights)
        return call.to_result(self.served_table(call.batch).values(), self.weight.dtype)


def served_module(table: SingleTable, collection: Any, memo: dict[int, Any]) -> nn.Module:
    """Returns a `ServedEmbedding` or `ServedEmbeddingBag` that replaces `table` and reads `collection`.

    It keeps the table's hooks, attributes and subclass methods, copied with the `deepcopy` memo `memo`.
    Raises `TypeError` if a subclass overrides `forward`.
    """
    ours, served = (EmbeddingBag, ServedEmbeddingBag) if table.pooled else (Embedding, ServedEmbedding)
    classes = type(table).__mro__
    theirs = [kind for kind in classes[: classes.index(ours)] if not issubclass(kind, ours)]
    if any("forward" in vars(kind) for kind in classes[: classes.index(ours)] if kind not in theirs):
        raise TypeError(
            f"{type(table).__name__} overrides forward, which its inference copy would lose; hold the table "
            "in a module of your own instead"
        )
    subclass: Any = next((kind for kind in theirs if issubclass(kind, served.__bases__)), None)
    kind = served if subclass is None else mixed_class(subclass, served)
    module = kind.__new__(kind)
    attributes: dict[str, Any] = own_attributes(table) | {"_parameters": {}}
    vars(module).update(copy.deepcopy(attributes, memo))
    weight = torch.empty(0, table.embedding_dim, dtype=table.output_dtype, device=collection.device)
    module.register_buffer("weight", weight, persistent=False)
    module.served_table = collection
    return module
