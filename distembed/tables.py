"""Table configs: a table's shape, number format, features and initial values."""

from __future__ import annotations

import functools
import math
import operator
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import MISSING, Field, dataclass, field, fields, is_dataclass
from enum import Enum
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class PoolingType(Enum):
    """How a bag's rows become one row.

    Attributes:
        SUM: Their sum. An empty bag gives zeros.
        MEAN: Their sum over the bag's length. An empty bag gives zeros.
        NONE: TorchRec's value for a table that is not pooled. Use an `EmbeddingConfig` for that.
    """

    SUM = "SUM"
    MEAN = "MEAN"
    NONE = "NONE"


class DataType(Enum):
    """The number format of a table. `FP32`, `FP16` and `BF16` can be trained; all are formats for `quantize`.

    `INT8`, `INT4` and `INT2` have a float16 scale and bias for each row. `NFP8` is `torch.float8_e4m3fn`.
    """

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
DATA_TYPES = {dtype: data_type for data_type, dtype in TRAINABLE_DTYPES.items()}


def _unsupported_field(default: Any, reason: str) -> Any:
    """Declares a field that exists only to keep TorchRec's argument order, and must keep its default."""
    return field(default=default, repr=False, metadata={"unsupported": reason})


_NO_VIRTUAL_TABLES = "for any 64-bit id pass dynamic=distembed.Dynamic(), and for a large table distembed.SSD"
_MAX_STEPS = 2**31 - 1


@dataclass(frozen=True, kw_only=True)
class Dynamic:
    """Makes a table take any int64 id, and give its `num_embeddings` rows to ids as they arrive.

    Args:
        admit_after: The number of steps with a gradient for an id that it takes to give the id a row.
        evict: Which row a full bucket gives up: `"lru"`, the one updated longest ago, or `"lfu"`, the one
            updated in the fewest steps. With None, `step()` raises `InputError` instead.
        ttl: The number of steps without an update after which a row is gone.

    Raises:
        ValueError: A setting is out of range.

    Example:
        >>> users = de.EmbeddingBagConfig(100_000, 16, "user", dynamic=de.Dynamic(admit_after=2))
    """

    admit_after: int = 1
    evict: str | None = "lru"
    ttl: int | None = None

    def __post_init__(self) -> None:
        if self.evict not in ("lru", "lfu", None):
            raise ValueError(f"evict is {self.evict!r}, expected 'lru', 'lfu' or None")
        for name in ("admit_after",) if self.ttl is None else ("admit_after", "ttl"):
            value = getattr(self, name)
            if isinstance(value, bool) or not hasattr(value, "__index__") or not 1 <= value <= _MAX_STEPS:
                raise ValueError(f"{name} is {value!r}, expected a number of steps from 1 to {_MAX_STEPS}")
            object.__setattr__(self, name, operator.index(value))


@dataclass
class TableConfig:
    """The fields that pooled and sequence tables share, in TorchRec's order. See `EmbeddingBagConfig`."""

    num_embeddings: int
    embedding_dim: int
    name: str = ""
    data_type: DataType = DataType.FP32
    feature_names: list[str] = field(default_factory=list)
    weight_init_max: float | None = None
    weight_init_min: float | None = None
    num_embeddings_post_pruning: None = _unsupported_field(None, "prune with distembed.quantize(keep=...)")
    init_fn: Callable[[Tensor], Tensor | None] | None = None
    need_pos: bool = _unsupported_field(False, "pass position weights as the batch's weights")
    input_dim: None = _unsupported_field(None, "an id is one integer")
    total_num_buckets: None = _unsupported_field(None, _NO_VIRTUAL_TABLES)
    use_virtual_table: bool = _unsupported_field(False, _NO_VIRTUAL_TABLES)
    virtual_table_eviction_policy: None = _unsupported_field(None, _NO_VIRTUAL_TABLES)
    enable_embedding_update: bool = _unsupported_field(False, "write rows with distembed.write_rows")
    stash_weights: bool = _unsupported_field(False, "a table can rest in host memory with distembed.Host")
    dynamic: Dynamic | None = field(default=None, kw_only=True)
    weight_init_std: float | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        for setting in fields(self):
            if "unsupported" in setting.metadata:
                _require_default(self, setting, setting.metadata["unsupported"])
        for size in ("num_embeddings", "embedding_dim"):
            value = getattr(self, size)
            if not hasattr(value, "__index__") or value < 1:
                raise ValueError(f"table {self.name!r}: {size} is {value!r}, expected a positive integer")
            setattr(self, size, operator.index(value))
        if isinstance(self.feature_names, str):
            raise ValueError(f"table {self.name!r}: feature_names is one string, expected a list of names")
        self.data_type = _to_enum(DataType, self.data_type, self.name)
        low, high = self.get_weight_init_min(), self.get_weight_init_max()
        if not -math.inf < low <= high < math.inf:
            raise ValueError(f"table {self.name!r}: cannot draw initial values from [{low}, {high}]")
        if _is_default_init_fn(self.init_fn, low, high):
            self.init_fn = None
        if self.weight_init_std is not None:
            self._check_std(self.weight_init_std)
        if not isinstance(self.dynamic, Dynamic | None):
            raise ValueError(
                f"table {self.name!r}: dynamic is {self.dynamic!r}, expected distembed.Dynamic(...)"
            )
        if self.dynamic and self.init_fn is not None:
            raise ValueError(
                f"table {self.name!r}: init_fn cannot fill a dynamic table; use weight_init_min and "
                "weight_init_max, weight_init_std, or distembed.write_rows"
            )

    def _check_std(self, std: float) -> None:
        if isinstance(std, bool) or not isinstance(std, Real) or not 0 <= std < math.inf:
            raise ValueError(f"table {self.name!r}: weight_init_std is {std!r}, expected a number from 0 up")
        for other in ("weight_init_min", "weight_init_max", "init_fn"):
            if getattr(self, other) is not None:
                raise ValueError(f"table {self.name!r}: give weight_init_std or {other}, not both")

    def get_weight_init_max(self) -> float:
        """Returns the upper end of the uniform initial values: `weight_init_max`, or its default."""
        return math.sqrt(1 / self.num_embeddings) if self.weight_init_max is None else self.weight_init_max

    def get_weight_init_min(self) -> float:
        """Returns the lower end of the uniform initial values: `weight_init_min`, or its default."""
        return -math.sqrt(1 / self.num_embeddings) if self.weight_init_min is None else self.weight_init_min

    def num_features(self) -> int:
        """Returns the number of `feature_names`."""
        return len(self.feature_names)

    @property
    def unsharded_shape(self) -> tuple[int, int]:
        """The shape of the weight before `shard`. A dynamic table has no rows until then."""
        return 0 if self.dynamic else self.num_embeddings, self.embedding_dim

    @property
    def dtype(self) -> torch.dtype:
        """The torch dtype of `data_type`. Raises `ValueError` for a format that cannot be trained."""
        if self.data_type not in TRAINABLE_DTYPES:
            raise ValueError(
                f"table {self.name!r}: {self.data_type} cannot be trained, expected FP32, FP16 or BF16; "
                "use distembed.quantize on the trained model"
            )
        return TRAINABLE_DTYPES[self.data_type]


@dataclass
class EmbeddingBagConfig(TableConfig):
    """Describes a table whose rows are pooled per bag.

    The fields are in TorchRec's order. Those of TorchRec's that are not listed here must keep their defaults.

    Args:
        num_embeddings: The number of rows, from 1 up. For a dynamic table it is the capacity.
        embedding_dim: The number of columns, from 1 up.
        name: A name that is unique in the model, and has no dot.
        data_type: `FP32`, `FP16` or `BF16`. Optimizer state is always float32.
        feature_names: The keys of a batch that the table reads. The default is its name. A key that several
            tables read comes out as `key@table`.
        weight_init_max: Initial values are uniform up to this. The default is `√(1 / num_embeddings)`.
        weight_init_min: Their lower end. The default is `-√(1 / num_embeddings)`.
        init_fn: Fills the whole table in place, and `shard` keeps the values. On the meta device it must be a
            constant, uniform or normal fill from `torch.nn.init`.
        pooling: `SUM` or `MEAN`.
        dynamic: Makes the table take any int64 id.
        weight_init_std: Makes the initial values normal about zero, with this standard deviation.

    Raises:
        ValueError: A field is out of range, conflicts with another, or is not supported.

    Example:
        >>> items = de.EmbeddingBagConfig(5000, 16, "item", feature_names=["item", "history"])
    """

    pooling: PoolingType = PoolingType.SUM

    def __post_init__(self) -> None:
        super().__post_init__()
        self.pooling = _to_enum(PoolingType, self.pooling, self.name)


@dataclass
class EmbeddingConfig(TableConfig):
    """Describes a table that gives one row per id. It has `EmbeddingBagConfig`'s fields, except `pooling`.

    Example:
        >>> items = de.EmbeddingConfig(5000, 16, "item", feature_names=["history"])
    """


def adopt(config: Any) -> TableConfig:
    """Returns a validated copy of a config, ours or TorchRec's. `feature_names` defaults to `[name]`."""
    if not is_dataclass(config) or not hasattr(config, "num_embeddings"):
        raise TypeError(f"a table is {config!r}, expected an EmbeddingBagConfig or an EmbeddingConfig")
    kind = EmbeddingBagConfig if hasattr(config, "pooling") else EmbeddingConfig
    known = {setting.name for setting in fields(kind)}
    settings = {}
    for setting in fields(config):
        if setting.name in known:
            settings[setting.name] = getattr(config, setting.name)
        elif _declared_by_torchrec(config, setting.name):  # a user's subclass may add any fields
            _require_default(config, setting, "leave it at its default")
    table = kind(**settings)
    table.feature_names = list(table.feature_names or [table.name])
    if isinstance(table, EmbeddingBagConfig) and table.pooling is PoolingType.NONE:
        raise ValueError(
            f"table {table.name!r}: pooling is NONE, expected SUM or MEAN; "
            "an EmbeddingCollection gives one row per id"
        )
    return table


def _declared_by_torchrec(config: object, name: str) -> bool:
    """Returns whether `name` is a dataclass field that the config has from a TorchRec class."""
    return any(
        base.__module__.startswith("torchrec.") and name in getattr(base, "__dataclass_fields__", ())
        for base in type(config).__mro__
    )


def _require_default(config: Any, setting: Field, advice: str) -> None:
    """Raises `ValueError` with `advice` unless the config's field has its default."""
    value = getattr(config, setting.name)
    default = setting.default if setting.default_factory is MISSING else setting.default_factory()
    if value != default:
        raise ValueError(f"table {config.name!r}: {setting.name}={value!r} is not supported; {advice}")


def _is_default_init_fn(init_fn: object, low: float, high: float) -> bool:
    """Whether `init_fn` is TorchRec's default, `partial(nn.init.uniform_, a=low, b=high)`."""
    return (
        isinstance(init_fn, functools.partial)
        and init_fn.func is nn.init.uniform_
        and not init_fn.args
        and init_fn.keywords == {"a": low, "b": high}
    )


def _to_enum(kind: type[Enum], value: object, table: str) -> Any:
    """Converts a name, or our or TorchRec's enum member, to a member of `kind`; or raises `ValueError`."""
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
    """Returns a collection's features in output order."""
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
    """Returns the collections in `model` by module path. The path of `model` itself is empty."""
    return {path: module for path, module in model.named_modules() if isinstance(module, Collection)}
