"""The tables and batches that the training benchmarks run."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

import distembed as de

LR, CPU = 0.05, torch.device("cpu")
MLPERF_ROWS = (
    *(40000000, 39060, 17295, 7424, 20265, 3, 7122, 1543, 63, 40000000, 3067956, 405282, 10),
    *(2209, 11938, 155, 4, 976, 14, 40000000, 40000000, 40000000, 590152, 12973, 108, 36),
)
MLPERF_IDS = (3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1)
random = np.random.default_rng(int(os.environ.get("RANK", 0)))


@cache
def _zipf(rows: int) -> tuple[np.ndarray, np.ndarray]:
    odds = (np.arange(1.0, rows + 1) ** -1.05).cumsum()
    return odds / odds[-1], np.random.default_rng(0).permutation(rows)


def zipf(rows: int, count: int) -> np.ndarray:
    """Zipf(1.05) ids, scattered over the rows."""
    odds, places = _zipf(rows)
    return places[odds.searchsorted(random.random(count))]


def uniform(rows: int, count: int) -> np.ndarray:
    return random.integers(rows, size=count)


def same(rows: int, count: int) -> np.ndarray:
    return np.full(count, random.integers(rows))


def repeated(rows: int, count: int) -> np.ndarray:
    """6% of the ids are distinct, and occur about equally often, in a random order."""
    distinct = random.choice(rows, min(rows, -(-count * 6 // 100)), replace=False)
    return random.permutation(np.resize(distinct, count))


@dataclass(frozen=True)
class Workload:
    rows: tuple[int, ...]
    width: int | tuple[int, ...]  # of all tables, or by table
    bag: tuple[int, ...]  # ids per bag, by table
    ids: Callable[[int, int], np.ndarray] = zipf
    batch: int = 2048
    uneven: bool = False  # bag lengths are geometric around `bag`
    half: bool = False  # the tables are FP16
    pooled: bool = True  # or the one table gives a row per id
    output_dtype: torch.dtype = torch.float32

    @property
    def keys(self) -> list[str]:
        return [f"t{number}" for number in range(len(self.rows))]

    @property
    def widths(self) -> tuple[int, ...]:
        return self.width if isinstance(self.width, tuple) else (self.width,) * len(self.rows)

    def draw(self) -> tuple[Tensor, Tensor, Tensor]:
        """Int64 ids, lengths and offsets."""
        lengths = np.array(self.bag).repeat(self.batch)
        if self.uneven:
            lengths = random.geometric(1 / (lengths + 1)) - 1
        counts = lengths.reshape(len(self.rows), -1).sum(1)
        ids = np.concatenate([self.ids(*each) for each in zip(self.rows, counts, strict=True)])
        return (
            torch.from_numpy(ids),
            torch.from_numpy(lengths),
            torch.from_numpy(np.append(0, lengths.cumsum())),
        )

    def configs(self, library: Any = de, **settings: Any) -> list[Any]:
        config = library.EmbeddingBagConfig if self.pooled else library.EmbeddingConfig
        settings = {"data_type": library.DataType.FP16, **settings} if self.half else settings
        return [
            config(rows, width, key, feature_names=[key], **settings)
            for rows, width, key in zip(self.rows, self.widths, self.keys, strict=True)
        ]

    def collection(self, library: Any, settings: dict[str, Any] | None = None, **arguments: Any) -> Any:
        """On the meta device. `settings` are those of every table."""
        kind = library.EmbeddingBagCollection if self.pooled else library.EmbeddingCollection
        if self.output_dtype != torch.float32:
            arguments["output_dtype"] = self.output_dtype
        return kind(self.configs(library, **settings or {}), device=torch.device("meta"), **arguments)


class Ours:
    """The public module, with its checks on and a new `KeyedJaggedTensor` for every call."""

    def __init__(
        self,
        workload: Workload,
        planning: dict[str, Any] | None = None,
        library: Any = de,
        settings: dict[str, Any] | None = None,  # of every table
        device: torch.device = CPU,
        **options: Any,
    ) -> None:
        model = workload.collection(library, settings, seed=0)
        self.model = library.shard(
            model, planning and library.plan(model, **planning), device=device, **options
        )
        self.optimizer, self.keys = library.optim.RowWiseAdagrad(self.model, lr=LR), workload.keys
        self.grad, self.library = output_gradient(workload, device), library
        self.pooled = workload.pooled

    def lookup(self, drawn: Any) -> Tensor:
        if isinstance(drawn, tuple):
            drawn = self.library.KeyedJaggedTensor(self.keys, drawn[0], lengths=drawn[1])
        results = self.model(drawn)
        return (results if self.pooled else results[self.keys[0]]).values()

    def step(self, drawn: Any) -> None:
        self.lookup(drawn).backward(self.grad if self.pooled else self.grad[: len(drawn[0])])
        self.optimizer.step()
        self.optimizer.zero_grad()

    def weights(self) -> list[Tensor]:
        """Live views, in a world of one."""
        return list(self.model.state_dict().values())


@cache
def output_gradient(workload: Workload, device: torch.device = CPU) -> Tensor:
    """Unpooled, it has more rows than a batch will have ids."""
    rows = workload.batch if workload.pooled else (workload.batch * 3 // 2 + 20) * workload.bag[0]
    grad = torch.randn(rows, sum(workload.widths), generator=torch.Generator(device), device=device)
    return grad.to(workload.output_dtype)


def alike(tables: int, rows: int, width: int, bag: int, **more: Any) -> Workload:
    return Workload((rows,) * tables, width, (bag,) * tables, **more)


STANDARD = {
    "uniform": alike(8, 500_000, 64, 20, ids=uniform),
    "zipf": alike(8, 500_000, 64, 20),
    "wide": alike(8, 250_000, 128, 20),
    "one-hot": alike(26, 200_000, 16, 1),
    "mlperf": Workload(tuple(min(rows, 10**6) for rows in MLPERF_ROWS), 128, MLPERF_IDS),
}
OTHERS = {
    "uneven bags, width 100": alike(8, 300_000, 100, 15, uneven=True),
    "one table, width 256": alike(1, 1_000_000, 256, 40),
    "200 tables, width 32": alike(200, 20_000, 32, 4, batch=512, uneven=True),
    "width 8": alike(16, 1_000_000, 8, 10, ids=uniform),
    "one bag of 1M ids": alike(1, 1_000_000, 64, 10**6, ids=uniform, batch=1),
    "one id throughout": alike(8, 500_000, 64, 20, ids=same),
}
HISTORIES = alike(1, 600_000, 384, 1000, ids=repeated, batch=150, pooled=False)
_MLPERF_ON_GPU = tuple(min(rows, 4 * 10**6) for rows in MLPERF_ROWS)
ON_GPU = {
    "uniform": alike(8, 1_000_000, 128, 20, ids=uniform, batch=8192),
    "zipf": alike(8, 2_000_000, 64, 20, batch=8192),
    "tiny": alike(26, 100_000, 64, 3, batch=32),
    "one-hot-16": alike(26, 1_000_000, 16, 1, batch=8192),
    "one-hot-128": Workload(_MLPERF_ON_GPU, 128, (1,) * 26, batch=65536),
    "mlperf-8k": Workload(_MLPERF_ON_GPU, 128, MLPERF_IDS, batch=8192),
    "mlperf-64k": Workload(_MLPERF_ON_GPU, 128, MLPERF_IDS, batch=65536),
    "many-mixed": Workload(
        (100_000,) * 200, ((16, 32, 64, 96, 128, 256) * 34)[:200], (1, 4, 30, 10, 2) * 40, uneven=True
    ),
    "fp16": alike(8, 2_000_000, 128, 40, batch=8192, uneven=True, half=True),
    "sequence": alike(1, 5_000_000, 256, 500, batch=1024, uneven=True, pooled=False),
}
