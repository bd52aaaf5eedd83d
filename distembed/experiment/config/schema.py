"""Every config key, with its type, default and limits. docs/configs.md and docs/data.md describe them."""

# ruff: noqa: RUF009  (the helpers below return `dataclasses.field`s, which copy mutable defaults)

import codecs
import math
import re
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from itertools import chain
from typing import Any

from distembed import Topology
from distembed.flags import Flags

TASKS = ("binary", "regression", "retrieval", "next_item")
RANKING_TASKS = TASKS[2:]
MAX_TABLE_ROWS = 2**31 - 1  # ids are stored as int32
MAX_LIST_IDS = 2**16 - 1  # and list lengths as uint16
_SIZE = re.compile(r"(\d[\d_]*\.?\d*(?:e\+?\d+)?) *(?:([kmgt])(i)?)?b?(?:/s)?", re.IGNORECASE)


def _at_least(low: float, default: Any, at_most: int | None = None) -> Any:
    """Returns a dataclass field whose value must be at least `low`, and at most `at_most` if given."""
    return _field(default, at_least=low, at_most=at_most)


def _one_of(*choices: str | None) -> Any:
    """Returns a dataclass field whose value must be one of `choices`. The first is the default."""
    return _field(choices[0], one_of=choices)


def _such_that(test: Callable[[Any], object], expected: str, default: Any = None) -> Any:
    """Returns a dataclass field whose value must pass `test`. Errors describe a valid one as `expected`."""
    return _field(default, test=test, expected=expected)


def _text_or_list(**rules: Any) -> Any:
    """Returns a dataclass field that takes a string or a list of strings, and is None by default.

    Annotate such a field as `Any`: OmegaConf 2.3, which Hydra needs, refuses a union that holds a list.
    """
    return _field(None, type=str | list[str] | None, **rules)


def _field(default: Any, **rules: Any) -> Any:
    """Returns a dataclass field with validation `rules` as its metadata.

    They are `at_least`, `at_most`, `one_of`, or a predicate `test` with the text `expected` for errors. The
    rules of a list or a dict apply to each of its values.
    """
    if isinstance(default, list | dict):
        return field(default_factory=default.copy, metadata=rules)
    return field(default=default, metadata=rules)


def _is_text_encoding(name: str) -> bool:
    try:
        "".encode(codecs.lookup(name).name)
    except (LookupError, ValueError):
        return False
    return True


def _is_separator(text: str) -> bool:
    return text != "" and not set(text) & set('"\r\n')


@dataclass
class GeneratedConfig:
    """The click log that is generated when there is no `data.path`."""

    samples: int = _at_least(3, 200_000, at_most=2**40)
    dense: int = _at_least(0, 4, at_most=10_000)
    rows: list[int] = _at_least(1, [20_000, 5_000, 200, 24, 5_000, 500], at_most=MAX_TABLE_ROWS)
    ids_per_sample: list[int] = _at_least(1, [1, 1, 1, 1, 8, 3], at_most=MAX_LIST_IDS // 2)
    ragged: bool = True  # bags of several ids vary in length around `ids_per_sample`
    max_rows: int | None = _at_least(1, None, at_most=MAX_TABLE_ROWS)


@dataclass
class DataConfig:
    """The `data` section: which files to read, how to read and split them, and what their columns are for."""

    path: str | None = None  # a file, a folder or a glob
    eval_path: str | None = None
    # A publisher's layout, which also fills in the columns left unset.
    format: str | None = _one_of(None, "criteo", "movielens", "movietweetings")

    columns: list[str] | None = None  # names for a file without a header
    label: Any = _text_or_list()
    positive_from: float | None = _such_that(math.isfinite, "a finite number")
    sparse: list[str] | None = None  # inferred when unset
    dense: list[str] | None = None  # inferred when `sparse` is unset too
    multi_hot: dict[str, str] = _such_that(bool, "a separator, such as '|'", {})  # by column
    padding: str | None = None  # the value that pads lists
    dynamic: list[str] = field(default_factory=list)  # columns with a dynamic table in place of a vocabulary
    weight: str | None = None
    user: str | None = None
    item: str | None = None
    history: int = _at_least(1, 50, at_most=MAX_LIST_IDS)  # how many of a user's last rows `next_item` reads
    repeats: bool = False  # a ranking task may offer a user an item that they have had
    join: dict[str, str] = field(default_factory=dict)  # key column to side file
    join_columns: dict[str, list[str]] = field(default_factory=dict)  # names for side files without a header

    split: str = _one_of("random", "time")
    time: str | None = None  # the column that `split: time` and `next_item` order by
    time_format: str | None = None  # a `strptime` pattern, for dates with more than one reading
    test_fraction: float = _such_that(lambda share: 0 <= share < 1, "0 or more and below 1", 0.2)
    # Of the rows that are not test rows.
    validation_fraction: float = _such_that(lambda share: 0 <= share < 1, "0 or more and below 1", 0.1)

    # Rarer values share the row of unseen values, and so train it.
    min_count: int = _at_least(1, 2, at_most=MAX_TABLE_ROWS)
    max_vocabulary: int = _at_least(0, 250_000, at_most=MAX_TABLE_ROWS)  # a column with more is hashed
    hash_rows: int = _at_least(3, 1_000_000, at_most=MAX_TABLE_ROWS)
    table_rows: dict[str, int] = _at_least(3, {}, at_most=MAX_TABLE_ROWS)
    scaling: str = _one_of("auto", "standard", "log")

    # Found from each file unless set.
    separator: str | None = _such_that(_is_separator, "text without quotes or line ends")
    encoding: str | None = _such_that(_is_text_encoding, "a text encoding, such as utf-8 or cp1250")
    decimal: str | None = _such_that(lambda mark: mark in (".", ","), "'.' or ','")
    quoting: bool = True

    stream: bool = False  # trains straight from Parquet files
    sample_rows: int = _at_least(1, 100_000)  # that a stream's encoder is fitted on
    streams: int = _at_least(1, 48, at_most=2**16)  # fixes the order of streamed rows at every world size

    cache_dir: str | None = None  # keeps the encoded rows for later runs
    generated: GeneratedConfig = field(default_factory=GeneratedConfig)

    @property
    def labels(self) -> list[str]:
        """The names of the label columns: `data.label` as a list, which may be empty."""
        return [self.label] if isinstance(self.label, str) else self.label or []


@dataclass
class DynamicConfig:
    """The arguments of `distembed.Dynamic`, for the tables of `data.dynamic`."""

    admit_after: int = _at_least(1, 1, at_most=2**31 - 1)
    evict: str | None = _one_of("lru", "lfu", None)
    ttl: int | None = _at_least(1, None, at_most=2**31 - 1)


_KEYS_OF_MODEL = {
    "dlrm": ("linear", "bottom", "top"),
    "dcn": ("linear", "bottom", "top", "cross_layers", "cross_rank"),
    "two_tower": ("tower", "temperature", "dropout"),
    "sasrec": ("layers", "heads", "dropout"),
}


@dataclass
class ModelConfig:
    """The `model` section. Each built-in model reads only some keys: see `_KEYS_OF_MODEL`."""

    name: str = "dlrm"  # or dcn, two_tower, sasrec, or the user's `module:Class` or `file.py:Class`
    embedding_dim: int = _at_least(1, 16)
    pooling: str = _one_of("mean", "sum")
    data_type: str = _one_of("fp32", "fp16", "bf16")
    init_range: float | None = _at_least(0, 0.05)  # null: ±√(1 / rows)
    linear: bool = True
    # Hidden layers. The bottom MLP ends with one more of `embedding_dim`, and the top one with the logit.
    bottom: list[int] = _at_least(1, [64])
    top: list[int] = _at_least(1, [64, 32])
    cross_layers: int = _at_least(1, 2, at_most=1000)
    cross_rank: int = _at_least(1, 32)
    tower: list[int] = _at_least(1, [])
    temperature: float | None = _at_least(1e-4, None)  # divides cosines; null scores by inner product
    layers: int = _at_least(1, 2, at_most=1000)
    heads: int = _at_least(1, 1)
    dropout: float = _such_that(lambda share: 0 <= share < 1, "0 or more and below 1", 0.0)
    options: dict[str, Any] = field(default_factory=dict)  # for the user's class
    dynamic: DynamicConfig = field(default_factory=DynamicConfig)

    def unused_keys(self) -> tuple[str, ...]:
        """Returns the keys of this section that the model `name` does not read."""
        keys = dict.fromkeys(chain(*_KEYS_OF_MODEL.values(), ["options"]))
        read = ["options"] if ":" in self.name else _KEYS_OF_MODEL.get(self.name, keys)
        return tuple(key for key in keys if key not in read)


@dataclass
class OptimizerConfig:
    """One optimizer: its class's name, its peak learning rate, and its other arguments."""

    name: str
    lr: float = _at_least(0, 0.001)
    options: dict[str, Any] = field(default_factory=dict)


@dataclass
class OptimizersConfig:
    """The `optimizer` section: one optimizer for the tables, one for the rest, and their schedule."""

    tables: OptimizerConfig = field(default_factory=lambda: OptimizerConfig("RowWiseAdagrad", 0.15))
    dense: OptimizerConfig = field(default_factory=lambda: OptimizerConfig("Adam", 0.001))
    warmup_steps: int = _at_least(0, 0)
    decay: str = _one_of("none", "linear", "cosine")
    max_grad_norm: float | None = _at_least(1e-6, None)  # 0 would stop all learning


@dataclass
class TrainConfig:
    epochs: int = _at_least(1, 20)
    batch_size: int | None = _at_least(1, None)  # over all ranks; null follows the size of the data
    negatives: int = _at_least(1, 256, at_most=2**24)  # items drawn for a step of a ranking task
    max_steps: int | None = _at_least(1, None)
    eval_every: int | None = _at_least(1, None)
    patience: int | None = _at_least(1, 8)
    log_every: int = _at_least(1, 50)
    prefetch: bool = True
    capture: bool = False
    device: str = _one_of("auto", "cpu", "cuda")
    timeout: float | None = _at_least(1, None)  # seconds; null keeps torch's
    tensorboard: bool = False
    profile: int | None = _at_least(1, None)  # steps to trace


@dataclass
class CheckpointConfig:
    every: int | None = _at_least(1, None)
    every_minutes: float | None = _such_that(lambda minutes: minutes > 0, "above 0", 30.0)
    keep: int = _at_least(1, 2)
    asynchronous: bool = False
    incremental: bool = True


@dataclass
class StorageConfig:
    """Keeps a table's rows in host memory or on an SSD, behind a cache on the device."""

    cache_rows: int = _at_least(1, 1_000_000)
    directory: str | None = None  # on an SSD; null keeps the rows in host memory


@dataclass
class ShardingConfig:
    plan: str | None = None  # a saved plan, in place of planning
    replicas: int = _at_least(1, 1)  # groups of ranks that each hold a copy of the tables
    kinds: dict[str, str] = field(default_factory=dict)  # by table name or pattern, as are the next three
    strategy: dict[str, str] = field(default_factory=dict)
    storage: dict[str, StorageConfig] = field(default_factory=dict)
    ranks: dict[str, list[int]] = field(default_factory=dict)
    together: list[list[str]] = field(default_factory=list)
    calibration: str | None = None  # rates that `distembed plan` measured
    index_dtype: str = _one_of("int64", "int32")
    comm_dtype: Any = _text_or_list(one_of=(None, "fp32", "fp16", "bf16"))  # or [forward, backward]

    def __post_init__(self) -> None:
        if isinstance(self.comm_dtype, list) and len(self.comm_dtype) != 2:
            raise ValueError(f"comm_dtype is {self.comm_dtype}, expected one type or [forward, backward]")


def _size_field() -> Any:
    """Returns a dataclass field for a size in bytes, such as `80GiB`."""
    return _such_that(lambda text: _SIZE.fullmatch(text.strip()), "bytes, as in 80GiB")


def _bandwidth_field() -> Any:
    """Returns a dataclass field for a bandwidth in bytes a second, such as `50GB/s`."""
    # Gb/s would be bits.
    return _such_that(lambda text: _SIZE.fullmatch(text.strip()) and "b" not in text, "bytes, as in 50GB/s")


def _parse_bytes(text: str) -> float:
    """Converts text such as `80GiB` or `50GB/s` to a number of bytes."""
    match = _SIZE.fullmatch(text.strip())
    assert match is not None
    number, prefix, binary = match.groups()
    power = " kmgt".index((prefix or " ").lower())
    return float(number.replace("_", "")) * (1024 if binary else 1000) ** power


@dataclass
class TopologyConfig:
    """The arguments of `Topology`, with units as in `80GiB` and `50GB/s`. With `world_size` they describe a
    hypothetical cluster to plan for. Without it they override what is detected on this one.
    """

    world_size: int | None = None  # set, the section describes another cluster, which only `plan` reads
    local_world_size: int | None = None
    device: str | None = None
    device_memory: str | None = _size_field()
    host_memory: str | None = _size_field()
    reserve: str | None = _size_field()
    ssd_directory: str | None = None
    intra_node_bandwidth: str | None = _bandwidth_field()
    inter_node_bandwidth: str | None = _bandwidth_field()
    host_bandwidth: str | None = _bandwidth_field()
    ssd_bandwidth: str | None = _bandwidth_field()

    def described(self, calibration: str | None) -> Topology | None:
        """Returns the hypothetical cluster's `Topology`, or None if `world_size` is unset."""
        return (
            None if self.world_size is None else Topology(**self._given_arguments(), calibration=calibration)
        )

    def amend(self, detected: Topology) -> Topology:
        """Returns `detected` with the keys that are set overridden, or unchanged if `world_size` is set."""
        return replace(detected, **self._given_arguments()) if self.world_size is None else detected

    def _given_arguments(self) -> dict[str, Any]:
        """Returns the keys that are set, with sizes and bandwidths parsed to numbers of bytes."""
        return {
            key: _parse_bytes(value) if key.endswith(("memory", "reserve", "bandwidth")) else value
            for key, value in asdict(self).items()
            if value is not None
        }


@dataclass
class Config:
    task: str = _such_that(
        lambda name: name in TASKS or ":" in name[1:],
        f"one of {', '.join(TASKS)}, module:Class or file.py:Class",
        "binary",
    )
    output: str | None = None
    seed: int = _at_least(0, 0)
    resume: bool | str = False  # true, or the run folder
    init_from: str | None = None  # the run folder whose best checkpoint a new run starts from
    data: DataConfig = field(default_factory=DataConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    optimizer: OptimizersConfig = field(default_factory=OptimizersConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    sharding: ShardingConfig = field(default_factory=ShardingConfig)
    topology: TopologyConfig = field(default_factory=TopologyConfig)
    flags: Flags = field(default_factory=Flags)
