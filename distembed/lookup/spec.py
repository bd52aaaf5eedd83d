"""`Spec`, which describes a collection to its lookup, and `Options`, which holds the options of `shard`."""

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
    means: tuple[bool, ...]  # true for mean pooling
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
        """Builds a spec from tables' configs. Raises `ValueError` for an unsupported `output_dtype`."""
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
    def max_rows(self) -> int:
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
    warned: bool = False  # `may_use_int32` has given its warning

    def may_use_int32(self, num_rows: int, num_ids: int) -> bool:
        """Whether a batch of `num_ids` ids, for shards of up to `num_rows` rows, may use int32 indices.

        If the user asked for int32 but a count is too large for it, this warns once.
        """
        if self.index_dtype != torch.int32 or not flags.enabled("int32_indices"):
            return False
        largest, what = (num_rows, "rows") if num_rows >= INT32_LIMIT else (num_ids, "ids")
        if largest >= INT32_LIMIT and not self.warned:
            self.warned = True
            warnings.warn(f"{largest} {what} are too many for int32 indices; using int64 there", stacklevel=2)
        return largest < INT32_LIMIT
