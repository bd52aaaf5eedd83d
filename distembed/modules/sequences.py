"""Sequence lookups."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from distembed.jagged import JaggedTensor, KeyedJaggedTensor, is_batch
from distembed.lookup.prefetch import Prefetched
from distembed.modules import old_pickles, pickling
from distembed.modules.autograd import Rows, defer_until_read
from distembed.modules.collection import InFlight, TableCollection
from distembed.tables import EmbeddingBagConfig, EmbeddingConfig, TableConfig


def _module_for(config: TableConfig, weight: Tensor) -> nn.Module:
    """Wraps `weight` in the `nn.Embedding` that holds a table until it is sharded."""
    if isinstance(config, EmbeddingBagConfig):
        raise TypeError(f"table {config.name!r} is an EmbeddingBagConfig, expected an EmbeddingConfig")
    return nn.Embedding(weight.shape[0], weight.shape[1], _weight=weight)


def _is_meta(features: Any) -> bool:
    return is_batch(features) and features.values().is_meta


def _rows_of_feature(rows: Callable[[], list[Tensor]], feature: int) -> Tensor:
    return rows()[feature]


class EmbeddingCollection(TableCollection):
    """Looks up one row per id.

    Args:
        tables: An `EmbeddingConfig` for each table.
        device: Where the tables are made. On `"meta"` they take no memory until `shard` allocates them.
        need_indices: Each result carries its ids as its weights.
        seed: Fixes the initial values. It is drawn from torch's generator when absent.
        output_dtype: `torch.float32`, `torch.bfloat16` or `torch.float16`, whatever the tables hold. A row's
            gradients are added in float32.

    Raises:
        ValueError: There is no table, two share a name, or `output_dtype` is none of those.
        TypeError: A table's config is of the other kind.

    Example:
        items = de.EmbeddingCollection([de.EmbeddingConfig(1000, 16, "item")], output_dtype=torch.bfloat16)
    """

    pooled = weighted = False
    _tables_attribute = "embeddings"
    embeddings: nn.ModuleDict

    def __init__(
        self,
        tables: Sequence[EmbeddingConfig],
        device: torch.device | str | None = None,
        need_indices: bool = False,
        *,
        seed: int | None = None,
        output_dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__(tables, _module_for, device, seed, output_dtype)
        self._need_indices = need_indices
        self._outputs = [(feature.name, self._spec.widths[feature.table]) for feature in self._spec.features]

    def forward(self, features: KeyedJaggedTensor | Prefetched) -> dict[str, JaggedTensor]:
        """Looks a batch up. Once the collection is sharded, every rank calls it.

        Args:
            features: A batch with at least this collection's keys, or the result of `prefetch`.

        Returns:
            For each feature, values `[ids, embedding_dim]` with the bags' lengths.

        Raises:
            InputError: On every rank, if any rank's batch is malformed or has an id outside its table.
        """
        if (
            not torch.compiler.is_compiling()
            and self.plan is None
            and self.device.type == "meta"
            and _is_meta(features)
        ):
            return self._forward_on_meta(features)
        flat, sequences = self._look_up(features)
        assert sequences is not None
        bags, counts = sequences.counts.tolist()
        lengths, ids = sequences.lengths.split(bags), sequences.ids.split(counts)
        weights = ids if self._need_indices else [None] * len(ids)
        if not isinstance(flat, InFlight):
            results = list(map(JaggedTensor, self._by_feature(flat, counts), weights, lengths))
        else:
            rows = cache(defer_until_read(flat.output, lambda: self._by_feature(flat.rows(), counts)))
            results = [
                JaggedTensor._late(partial(_rows_of_feature, rows, f), weights=weights[f], lengths=lengths[f])
                for f in range(len(ids))
            ]
        return {name: results[f] for f, (name, _) in enumerate(self._outputs)}

    def _by_feature(self, rows: Rows, ids_per_feature: list[int]) -> list[Tensor]:
        """Views a lookup's flat output as an `[ids, width]` matrix for each feature."""
        if len(ids_per_feature) == 1:
            rows = [rows]
        elif isinstance(rows, Tensor):  # from the compiled op
            rows = rows.split(
                [count * width for count, (_, width) in zip(ids_per_feature, self._outputs, strict=True)]
            )
        return [rows[f].view(ids_per_feature[f], width) for f, (_, width) in enumerate(self._outputs)]

    def _forward_on_meta(self, features: Any) -> dict[str, JaggedTensor]:
        """Runs `forward` on the meta device, where only the results' shapes exist."""
        results, by_key = {}, features.to_dict()
        for key, table, name in self._spec.features:
            bags = by_key[key]
            rows = self.tables[self.configs[table].name](bags.values()).to(self.output_dtype)
            results[name] = JaggedTensor(rows, bags.values() if self._need_indices else None, bags.lengths())
        return results

    def embedding_configs(self) -> list[Any]:
        """Returns the collection's copies of the tables' configs."""
        return list(self.configs)

    def embedding_dim(self) -> int:
        """Returns the tables' common width. Raises `ValueError` if their widths differ."""
        if len(set(self._spec.widths)) > 1:
            raise ValueError(f"the tables differ in dimension: {list(self._spec.widths)}")
        return self._spec.widths[0]

    def embedding_names_by_table(self) -> list[list[str]]:
        """Returns, for each table, the names of its features in the result."""
        features = self._spec.features
        return [[each.name for each in features if each.table == table] for table in range(len(self.configs))]

    def need_indices(self) -> bool:
        """Returns whether each result carries its ids as its weights."""
        return self._need_indices

    def __getstate__(self) -> dict[str, Any]:
        return pickling.collection_state(
            self, EmbeddingCollection, need_indices=self._need_indices, output_dtype=self.output_dtype
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        pickling.restore_collection(self, EmbeddingCollection, old_pickles.collection_state(state))
