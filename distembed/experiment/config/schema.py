"""Every config key, with its type and default. docs/configs.md describes them."""

from dataclasses import dataclass, field
from typing import Any

from distembed.experiment.config.topology import TopologyConfig
from distembed.experiment.data import DataConfig
from distembed.flags import Flags


def _at_least(low: float, default: Any) -> Any:
    return field(default=default, metadata={"at_least": low})


def _one_of(*choices: str | None) -> Any:
    """The first choice is the default."""
    return field(default=choices[0], metadata={"one_of": choices})


@dataclass
class ModelConfig:
    name: str = "dlrm"  # or dcn, or the user's `module:Class` or `file.py:Class`
    embedding_dim: int = _at_least(1, 16)
    pooling: str = _one_of("mean", "sum")
    data_type: str = _one_of("fp32", "fp16", "bf16")
    init_range: float | None = _at_least(0, 0.05)  # null: ±√(1 / rows)
    linear: bool = True
    # Hidden layers. The bottom MLP ends with one more of `embedding_dim`, and the top one with the logit.
    bottom: list[int] = field(default_factory=lambda: [64], metadata={"at_least": 1})
    top: list[int] = field(default_factory=lambda: [64, 32], metadata={"at_least": 1})
    cross_layers: int = _at_least(1, 2)
    cross_rank: int = _at_least(1, 32)
    options: dict[str, Any] = field(default_factory=dict)  # for the user's class

    def unread(self) -> tuple[str, ...]:
        """The keys that belong to other models than the one named."""
        cross = "cross_layers", "cross_rank"
        if ":" in self.name:
            return "linear", "bottom", "top", *cross
        return ("options", *cross) if self.name == "dlrm" else ("options",)


@dataclass
class OptimizerConfig:
    name: str
    lr: float = _at_least(0, 0.001)
    options: dict[str, Any] = field(default_factory=dict)


@dataclass
class OptimizersConfig:
    tables: OptimizerConfig = field(default_factory=lambda: OptimizerConfig("RowWiseAdagrad", 0.15))
    dense: OptimizerConfig = field(default_factory=lambda: OptimizerConfig("Adam", 0.001))
    warmup_steps: int = _at_least(0, 0)
    decay: str = _one_of("none", "linear", "cosine")
    max_grad_norm: float | None = _at_least(1e-6, None)  # 0 would stop all learning


@dataclass
class TrainConfig:
    epochs: int = _at_least(1, 20)
    batch_size: int | None = _at_least(1, None)  # over all ranks; null follows the size of the data
    max_steps: int | None = _at_least(1, None)
    eval_every: int | None = _at_least(1, None)
    patience: int | None = _at_least(1, 8)
    log_every: int = _at_least(1, 50)
    prefetch: bool = True
    device: str = _one_of("auto", "cpu", "cuda")
    timeout: float | None = _at_least(1, None)  # seconds; null keeps torch's
    tensorboard: bool = False


@dataclass
class CheckpointConfig:
    every: int | None = _at_least(1, None)
    keep: int = _at_least(1, 2)
    asynchronous: bool = False


@dataclass
class StorageConfig:
    cache_rows: int = _at_least(1, 1_000_000)
    directory: str | None = None  # on an SSD; null keeps the rows in host memory


@dataclass
class ShardingConfig:
    plan: str | None = None  # a saved plan, in place of planning
    kinds: dict[str, str] = field(default_factory=dict)  # by table name or pattern, as are the next three
    strategy: dict[str, str] = field(default_factory=dict)
    storage: dict[str, StorageConfig] = field(default_factory=dict)
    ranks: dict[str, list[int]] = field(default_factory=dict)
    together: list[list[str]] = field(default_factory=list)
    calibration: str | None = None  # rates that `distembed plan` measured
    index_dtype: str = _one_of("int64", "int32")
    comm_dtype: str | None = _one_of(None, "fp16", "bf16")


@dataclass
class Config:
    output: str | None = None
    seed: int = _at_least(0, 0)
    resume: bool | str = False  # true, or the run folder
    data: DataConfig = field(default_factory=DataConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    optimizer: OptimizersConfig = field(default_factory=OptimizersConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    sharding: ShardingConfig = field(default_factory=ShardingConfig)
    topology: TopologyConfig = field(default_factory=TopologyConfig)
    flags: Flags = field(default_factory=Flags)
