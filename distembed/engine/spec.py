"""What the engine needs to know of a collection."""

import json
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from functools import cached_property

from distembed.tables import Feature, PoolingType, TableConfig, features_of


@dataclass(frozen=True, eq=False)  # compared by identity, so that it is a cheap cache key
class Spec:
    tables: tuple[str, ...]
    rows: tuple[int, ...]
    widths: tuple[int, ...]
    means: tuple[bool, ...]
    features: tuple[Feature, ...]  # in output order
    pooled: bool
    weighted: bool

    @classmethod
    def of(cls, configs: Sequence[TableConfig], pooled: bool, weighted: bool) -> "Spec":
        return cls(
            tuple(config.name for config in configs),
            tuple(config.num_embeddings for config in configs),
            tuple(config.embedding_dim for config in configs),
            tuple(getattr(config, "pooling", None) is PoolingType.MEAN for config in configs),
            features_of(configs),
            pooled,
            weighted,
        )

    @cached_property
    def feature_widths(self) -> tuple[int, ...]:
        return tuple(self.widths[feature.table] for feature in self.features)

    def to_json(self) -> str:
        return json.dumps(astuple(self))

    @classmethod
    def from_json(cls, text: str) -> "Spec":
        tables, rows, widths, means, features, pooled, weighted = json.loads(text)
        features = tuple(Feature(*feature) for feature in features)
        return cls(tuple(tables), tuple(rows), tuple(widths), tuple(means), features, pooled, weighted)
