"""What a table is: its shape, number format, features and initial values."""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from enum import Enum
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class PoolingType(Enum):
    SUM = "SUM"
    MEAN = "MEAN"
    NONE = "NONE"


class DataType(Enum):
    FP32 = "FP32"
    FP16 = "FP16"
    BF16 = "BF16"
    INT8 = "INT8"
    INT4 = "INT4"
    INT2 = "INT2"
    NFP8 = "NFP8"

    def __str__(self) -> str:
        return self.value


TRAINABLE_DTYPES = {DataType.FP32: torch.float32, DataType.FP16: torch.float16, DataType.BF16: torch.bfloat16}


@dataclass
class TableConfig:
    """The fields that pooled and sequence tables share, in TorchRec's order."""

    num_embeddings: int
    embedding_dim: int
    name: str = ""
    data_type: DataType = DataType.FP32
    feature_names: list[str] = field(default_factory=list)
    weight_init_max: float | None = None
    weight_init_min: float | None = None
    _: KW_ONLY
    init_fn: Callable[[Tensor], Tensor | None] | None = None

    def __post_init__(self) -> None:
        for size in ("num_embeddings", "embedding_dim"):
            value = getattr(self, size)
            if not hasattr(value, "__index__") or value < 1:
                raise ValueError(f"table {self.name!r}: {size} is {value!r}, expected a positive integer")
            setattr(self, size, operator.index(value))
        if isinstance(self.feature_names, str):
            raise ValueError(f"table {self.name!r}: feature_names is one string, expected a list of names")
        self.data_type = _member(DataType, self.data_type, self.name)
        low, high = self.get_weight_init_min(), self.get_weight_init_max()
        if not -math.inf < low <= high < math.inf:
            raise ValueError(f"table {self.name!r}: cannot draw initial values from [{low}, {high}]")

    def get_weight_init_max(self) -> float:
        return math.sqrt(1 / self.num_embeddings) if self.weight_init_max is None else self.weight_init_max

    def get_weight_init_min(self) -> float:
        return -math.sqrt(1 / self.num_embeddings) if self.weight_init_min is None else self.weight_init_min

    def num_features(self) -> int:
        return len(self.feature_names)

    @property
    def dtype(self) -> torch.dtype:
        if self.data_type not in TRAINABLE_DTYPES:
            raise ValueError(
                f"table {self.name!r}: {self.data_type} cannot be trained, expected FP32, FP16 or BF16; "
                "use distembed.quantize on the trained model"
            )
        return TRAINABLE_DTYPES[self.data_type]


@dataclass
class EmbeddingBagConfig(TableConfig):
    """A table whose rows are pooled per bag."""

    _: KW_ONLY
    pooling: PoolingType = PoolingType.SUM

    def __post_init__(self) -> None:
        super().__post_init__()
        self.pooling = _member(PoolingType, self.pooling, self.name)


@dataclass
class EmbeddingConfig(TableConfig):
    """A table that gives one row per id."""


def _member(kind: type[Enum], value: object, table: str) -> Any:
    """Accepts our member, its name, or TorchRec's member of the same name."""
    name = str(getattr(value, "name", value)).upper()
    if name not in kind.__members__:
        raise ValueError(f"table {table!r}: {value!r} is not one of {', '.join(kind.__members__)}")
    return kind[name]


class Feature(NamedTuple):
    """One key of the batch, looked up in one table."""

    key: str
    table: int  # position among the collection's tables
    name: str  # in the output: the key, or `key@table` where several tables read the key


def features_of(configs: Sequence[TableConfig]) -> tuple[Feature, ...]:
    """A collection's features in output order."""
    uses = Counter(key for config in configs for key in config.feature_names)
    return tuple(
        Feature(key, table, key if uses[key] == 1 else f"{key}@{config.name}")
        for table, config in enumerate(configs)
        for key in config.feature_names
    )


class Collection(nn.Module):
    """Any module that holds tables, sharded or not: all that planning needs to know of a model.

    A table that `share_tables` tied appears under one name in several collections.
    """

    configs: tuple[TableConfig, ...]  # each with at least one feature name
    pooled: bool
    weighted: bool


def find_collections(model: nn.Module) -> dict[str, Collection]:
    """The collections in `model` by module path; the path of `model` itself is empty."""
    return {path: module for path, module in model.named_modules() if isinstance(module, Collection)}
