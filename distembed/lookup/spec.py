"""What a lookup needs to know of its collection, and the options of `shard` that it follows."""

import json
import warnings
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from functools import cached_property

import torch

from distembed import flags
from distembed.tables import Feature, PoolingType, TableConfig, features_of
from distembed_kernels.segments import DTYPES

INT32_LIMIT = 2**31  # counts and shard rows from here up need int64


@dataclass(frozen=True, eq=False)  # compared by identity, so that it is a cheap cache key
class Spec:
    """The tables and features of one collection. The first four fields have an entry per table."""

    tables: tuple[str, ...]
    rows: tuple[int, ...]
    widths: tuple[int, ...]
    means: tuple[bool, ...]
    features: tuple[Feature, ...]  # in output order
    pooled: bool
    weighted: bool
    dynamic: tuple[bool, ...] = ()  # by table, or empty if all are fixed
    output_dtype: torch.dtype = torch.float32

    @classmethod
    def of(
        cls,
        configs: Sequence[TableConfig],
        pooled: bool,
        weighted: bool,
        output_dtype: torch.dtype = torch.float32,
    ) -> "Spec":
        """Describes a collection's tables and features from their configs, and checks `output_dtype`."""
        if output_dtype not in DTYPES:
            raise ValueError(
                f"output_dtype is {output_dtype!r}, expected torch.float32, torch.bfloat16 or torch.float16"
            )
        dynamic = tuple(config.dynamic is not None for config in configs)
        return cls(
            tuple(config.name for config in configs),
            tuple(config.num_embeddings for config in configs),
            tuple(config.embedding_dim for config in configs),
            tuple(getattr(config, "pooling", None) is PoolingType.MEAN for config in configs),
            features_of(configs),
            pooled,
            weighted,
            dynamic if any(dynamic) else (),
            output_dtype,
        )

    @cached_property
    def feature_widths(self) -> tuple[int, ...]:
        return tuple(self.widths[feature.table] for feature in self.features)

    @cached_property
    def keys(self) -> frozenset[str]:
        return frozenset(feature.key for feature in self.features)

    @cached_property
    def most_rows(self) -> int:
        """The number of rows of the largest table."""
        return max(self.rows)

    def is_dynamic(self, table: int) -> bool:
        return bool(self.dynamic) and self.dynamic[table]

    def to_json(self) -> str:
        return json.dumps([*astuple(self)[:-1], DTYPES.index(self.output_dtype)])

    @classmethod
    def from_json(cls, text: str) -> "Spec":
        """Reads what `to_json` wrote. Programs that earlier releases exported lack the last field or two."""
        tables, rows, widths, means, features, pooled, weighted, *rest = json.loads(text)
        features = tuple(Feature(*feature) for feature in features)
        return cls(
            tuple(tables),
            tuple(rows),
            tuple(widths),
            tuple(means),
            features,
            pooled,
            weighted,
            tuple(rest[0]) if rest else (),
            DTYPES[rest[1]] if rest[1:] else torch.float32,
        )


@dataclass
class Options:
    """The options of `shard` that a lookup follows."""

    index_dtype: torch.dtype = torch.int64
    comm_dtype: tuple[torch.dtype, torch.dtype] = torch.float32, torch.float32  # forward, backward
    skip_bad_ids: bool = False
    warned: bool = False  # `narrows` has given its warning

    def narrows(self, rows: int, ids: int) -> bool:
        """Whether this rank may use int32 for a batch of so many ids, in shards of up to so many rows."""
        if self.index_dtype != torch.int32 or not flags.enabled("int32_indices"):
            return False
        largest, what = (rows, "rows") if rows >= INT32_LIMIT else (ids, "ids")
        if largest >= INT32_LIMIT and not self.warned:
            self.warned = True
            warnings.warn(f"{largest} {what} are too many for int32 indices; using int64 there", stacklevel=2)
        return largest < INT32_LIMIT
