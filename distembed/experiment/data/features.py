"""How one column's values become a model's input."""

from __future__ import annotations

from dataclasses import dataclass, field

import pyarrow as pa


@dataclass(frozen=True)
class SparseFeature:
    name: str  # safe as the name of a table or a module
    column: str
    rows: int
    ids_per_sample: float
    mapping: str  # "vocabulary", "hash", or "index" for values that are row numbers already
    numeric: bool  # 7, 07 and 7.0 are one value
    separator: str | None = None
    vocabulary: pa.StringArray | None = field(default=None, repr=False)  # in order of hash, and of row


@dataclass(frozen=True)
class DenseFeature:
    column: str
    log: bool = False
    mean: float = 0.0
    deviation: float = 1.0
