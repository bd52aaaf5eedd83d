"""Opens the data that a config names."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from distembed.experiment.data.batches import Batch, Order, Source, shares, to_batch
from distembed.experiment.data.cache import SharedFolder
from distembed.experiment.data.config import SPLITS, DataConfig, check
from distembed.experiment.data.encoder import Encoder
from distembed.experiment.data.errors import DataError
from distembed.experiment.data.formats import with_defaults
from distembed.experiment.data.generated import ClickLog, GeneratedSplit, generated_encoder
from distembed.experiment.data.preparing import Preparation, stored_notes, stored_splits
from distembed.experiment.data.splitting import split_sizes


@dataclass(frozen=True)
class Dataset:
    encoder: Encoder
    description: str  # one line
    notes: list[str]  # for the user: what was inferred, skipped or hashed
    _sources: Mapping[str, Source]
    _seed: int
    _folder: SharedFolder | None = None  # the rows on disk last as long as this does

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
    config, seed = with_defaults(config), seed % 2**64
    check(config)
    return _generate(config, seed, encoder) if config.path is None else _read(config, seed, encoder)


def _generate(config: DataConfig, seed: int, saved: Encoder | None) -> Dataset:
    encoder = generated_encoder(config.generated)
    if saved is not None and saved.manifest() != encoder.manifest():
        raise DataError("the saved encoder was made for other data than data.generated describes")
    log = ClickLog(config.generated, seed)
    sizes = split_sizes(config, config.generated.samples)
    sources = {split: GeneratedSplit(log, sum(sizes[:at]), sizes[at]) for at, split in enumerate(SPLITS)}
    description = f"a generated click log of {sum(sizes):,} rows (not real data; set data.path to use yours)"
    return Dataset(encoder, description, [], sources, seed)


def _read(config: DataConfig, seed: int, encoder: Encoder | None) -> Dataset:
    preparation = Preparation(config, seed, encoder)
    try:
        folder = SharedFolder(preparation.key, config.cache_dir)
        folder.fill(preparation.write)
    except OSError as error:
        cause = "cannot keep the encoded rows; set data.cache_dir to a writable folder with room for them"
        raise DataError(f"{config.path}: {cause} ({error})") from error
    encoder = encoder or Encoder.load(folder.path / "encoder")
    sources = stored_splits(folder.path, encoder)
    first, *others = preparation.files
    origin = f"{1 + len(others)} files at {config.path}" if others else str(first)
    origin += f" and {config.eval_path}" if config.eval_path else ""
    description = f"{sum(source.count for source in sources.values()):,} rows from {origin}"
    return Dataset(encoder, description, stored_notes(folder.path), sources, seed, folder)
