"""Pooled lookups."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from distembed.jagged import KeyedJaggedTensor, KeyedTensor
from distembed.lookup.prefetch import Prefetched
from distembed.modules import old_pickles, pickling
from distembed.modules.autograd import defer_until_read
from distembed.modules.collection import TableCollection
from distembed.tables import EmbeddingBagConfig, TableConfig


def _module_for(config: TableConfig, weight: Tensor) -> nn.Module:
    """Wraps `weight` in the `nn.EmbeddingBag` that holds a table until it is sharded."""
    if not isinstance(config, EmbeddingBagConfig):
        raise TypeError(f"table {config.name!r} is an EmbeddingConfig, expected an EmbeddingBagConfig")
    rows, width = weight.shape
    return nn.EmbeddingBag(
        rows, width, mode=config.pooling.value.lower(), include_last_offset=True, _weight=weight
    )


class EmbeddingBagCollection(TableCollection):
    """Looks up a bag of ids per feature and sample, and pools each bag into one row.

    Args:
        tables: An `EmbeddingBagConfig` for each table.
        is_weighted: Each row is first scaled by its id's weight, which may itself need a gradient.
        device: Where the tables are made. On `"meta"` they take no memory until `shard` allocates them.
        seed: Fixes the initial values. It is drawn from torch's generator when absent.
        output_dtype: `torch.float32`, `torch.bfloat16` or `torch.float16`, whatever the tables hold. Sums
            are taken in float32 and rounded once.

    Raises:
        ValueError: There is no table, two share a name, or `output_dtype` is none of those.
        TypeError: A table's config is of the other kind.

    Example:
        bags = de.EmbeddingBagCollection([de.EmbeddingBagConfig(1000, 16, "item")], device="meta")
    """

    pooled = True
    _tables_attribute = "embedding_bags"
    embedding_bags: nn.ModuleDict

    def __init__(
        self,
        tables: Sequence[EmbeddingBagConfig],
        is_weighted: bool = False,
        device: torch.device | str | None = None,
        *,
        seed: int | None = None,
        output_dtype: torch.dtype = torch.float32,
    ) -> None:
        self.weighted = bool(is_weighted)
        super().__init__(tables, _module_for, device, seed, output_dtype)
        self._names = [feature.name for feature in self._spec.features]
        self._widths = list(self._spec.feature_widths)

    def forward(self, features: KeyedJaggedTensor | Prefetched) -> KeyedTensor:
        """Looks a batch up. Once the collection is sharded, every rank calls it.

        Args:
            features: A batch with at least this collection's keys, or the result of `prefetch`.

        Returns:
            A block for each feature. Its `values()` is `[batch, Σ widths]`, in the order of the tables and
            their features.

        Raises:
            InputError: On every rank, if any rank's batch is malformed or has an id outside its table.
        """
        rows, _ = self._look_up(features)
        names, widths = list(self._names), list(self._widths)
        if isinstance(rows, Tensor):
            return KeyedTensor(names, widths, self._by_sample(rows))
        views = defer_until_read(rows.output, lambda: [self._by_sample(rows.rows())])
        return KeyedTensor._late(lambda: views()[0], names, widths)

    def _by_sample(self, rows: Tensor) -> Tensor:
        """Views a lookup's output, which may be flat, as `[batch, Σ widths]`."""
        return rows if rows.ndim == 2 else rows.view(-1, sum(self._widths))

    def embedding_bag_configs(self) -> list[Any]:
        """Returns the collection's copies of the tables' configs."""
        return list(self.configs)

    def is_weighted(self) -> bool:
        """Returns whether rows are scaled by the batch's weights."""
        return self.weighted

    def __getstate__(self) -> dict[str, Any]:
        return pickling.collection_state(
            self, EmbeddingBagCollection, is_weighted=self.weighted, output_dtype=self.output_dtype
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        pickling.restore_collection(self, EmbeddingBagCollection, old_pickles.collection_state(state))
