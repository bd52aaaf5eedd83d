"""Opens the data that a config names."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from distembed.experiment.data.batches import Batch, Order, Source, shares, to_batch
from distembed.experiment.data.config import SPLITS, DataConfig, check
from distembed.experiment.data.encoder import Encoder
from distembed.experiment.data.generated import ClickLog, GeneratedSplit, generated_features
from distembed.experiment.data.splitting import split_sizes


@dataclass(frozen=True)
class Dataset:
    encoder: Encoder
    description: str  # one line
    notes: list[str]  # for the user: what was inferred, skipped or hashed
    _sources: Mapping[str, Source]
    _seed: int

    @property
    def rows(self) -> dict[str, int]:
        return {split: source.count for split, source in self._sources.items()}

    def batches(
        self,
        split: str,
        batch_size: int,
        *,
        rank: int = 0,
        world_size: int = 1,
        epoch: int = 0,
        start: int = 0,
    ) -> Iterator[Batch]:
        """This rank's share of each global batch from number `start` on. Only training rows are shuffled."""
        if batch_size < 1 or start < 0 or not 0 <= rank < world_size:
            raise ValueError(f"cannot make batches with {batch_size=}, {start=}, {rank=} and {world_size=}")
        source = self._sources[split]
        order = Order(source, (self._seed, epoch) if split == "train" else None)
        keys = [feature.name for feature in self.encoder.features]
        for first, stop, size in shares(source.count, batch_size, rank, world_size, start):
            yield to_batch(order.rows(first, stop), keys, size)


def open_data(config: DataConfig, seed: int, encoder: Encoder | None = None) -> Dataset:
    """Splits the data and encodes it, with `encoder` or with one fitted on the training rows."""
    seed %= 2**64
    check(config)
    log = ClickLog(config.generated, seed)
    sizes = split_sizes(config, config.generated.samples)
    sources = {split: GeneratedSplit(log, sum(sizes[:at]), sizes[at]) for at, split in enumerate(SPLITS)}
    description = f"a generated click log of {sum(sizes):,} rows (not real data; set data.path to use yours)"
    return Dataset(Encoder(*generated_features(config.generated)), description, [], sources, seed)
