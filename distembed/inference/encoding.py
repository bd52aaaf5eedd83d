"""Reads trained rows from a model or a checkpoint, and quantises them a bounded chunk at a time."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from distembed.checkpoint.reader import CheckpointReader
from distembed.errors import CheckpointError
from distembed.modules.collection import TableCollection
from distembed.modules.state import read_rows
from distembed.tables import Collection, DataType, TableConfig, find_collections
from distembed_kernels.packed import formats

FORMATS = {
    DataType.FP32: formats.FP32,
    DataType.FP16: formats.FP16,
    DataType.BF16: formats.BF16,
    DataType.NFP8: formats.FP8,
    DataType.INT8: formats.INT8,
    DataType.INT4: formats.INT4,
    DataType.INT2: formats.INT2,
}
CHUNK_ELEMENTS = 2**22

Chunk = tuple[Tensor, Tensor | None]  # codes and scales of whole rows, as `formats.encode` gives them
ReadRows = Callable[..., Tensor]  # (start, stop, part="weight") -> those rows, on the CPU
CheckpointPath = str | os.PathLike[str] | None


@dataclass(frozen=True)
class EncodedTable:
    config: TableConfig
    data_type: DataType
    kept: Tensor | None  # the ids that have a row, ascending, on the CPU; None if the table is not pruned
    hashed: bool
    chunks: Callable[[], Iterator[Chunk]]  # the kept rows, in order

    @property
    def rows(self) -> int:
        return self.config.num_embeddings if self.kept is None else len(self.kept)

    @property
    def size(self) -> int:
        """Bytes of codes."""
        return self.rows * formats.row_bytes(FORMATS[self.data_type], self.config.embedding_dim)

    def rows_before(self, id_: int) -> int:
        return id_ if self.kept is None else int(torch.searchsorted(self.kept, id_))


def spans(rows: int, width: int) -> Iterator[tuple[int, int]]:
    """The start and stop of each chunk."""
    step = max(CHUNK_ELEMENTS // width, 1)
    return ((start, min(start + step, rows)) for start in range(0, rows, step))


def encode_table(
    config: TableConfig, read: ReadRows, data_type: DataType, keep: Tensor | None, hashed: bool
) -> EncodedTable:
    def chunks() -> Iterator[Chunk]:
        for start, stop in spans(config.num_embeddings, config.embedding_dim):
            rows, ids = read(start, stop), torch.arange(start, stop, device="cpu")
            if keep is not None:
                rows, ids = rows[keep[start:stop]], ids[keep[start:stop]]
            codes, scales = formats.encode(rows, FORMATS[data_type])
            if codes.dtype != rows.dtype:
                # fp8 saturates, so only its input can show an infinity.
                witness = scales if scales is not None else rows if data_type is DataType.NFP8 else codes
                lost = ~witness.isfinite().all(1)
                if lost.any():
                    raise ValueError(
                        f"table {config.name!r}: row {int(ids[lost][0])} reaches "
                        f"{float(rows[lost][0].abs().max())}, expected values that {data_type} can hold"
                    )
            yield codes, scales

    return EncodedTable(config, data_type, None if keep is None else keep.nonzero()[:, 0], hashed, chunks)


class TableSource(NamedTuple):
    config: TableConfig
    read: ReadRows
    weight: nn.Parameter  # by which a torch optimizer knows the table

    @property
    def device(self) -> torch.device:
        return torch.device("cpu") if self.weight.is_meta else self.weight.device


def sources_of(model: nn.Module, checkpoint: CheckpointPath = None) -> dict[str, TableSource]:
    """The tables that are not quantised, by name."""
    reader = None if checkpoint is None else CheckpointReader(checkpoint)
    sources: dict[str, TableSource] = {}
    for collection in find_collections(model).values():
        if not isinstance(collection, TableCollection):
            continue
        for config in collection.configs:
            name, weight = config.name, collection.tables[config.name].weight
            if reader is not None:
                found, expected = (
                    tuple(reader.table(name).shape),
                    (config.num_embeddings, config.embedding_dim),
                )
                if found != expected:
                    raise CheckpointError(f"table {name!r} is {found} in {checkpoint}, expected {expected}")
            elif weight.is_meta:
                raise ValueError(
                    f"table {name!r} is on the meta device and has no values; shard or load the model first, "
                    "or pass checkpoint="
                )
            elif collection.plan is None and weight.dtype != config.dtype:  # cast since it was built
                config = replace(config, data_type=DataType.FP32)
            read = partial(read_rows, collection, name) if reader is None else partial(reader.rows, name)
            if sources.setdefault(name, TableSource(config, read, weight)).weight is not weight:
                raise ValueError(f"two tables are named {name!r}; rename one, or use distembed.share_tables")
    return sources


def check_table_names(argument: str, names: Iterable[str], sources: Mapping[str, TableSource]) -> None:
    if not sources:
        raise ValueError("the model has no embedding collection, or only ones that are quantised already")
    for name in names:
        if name not in sources:
            raise ValueError(f"{argument} names table {name!r}, expected one of {', '.join(sources)}")


def restore_dense(model: nn.Module, checkpoint: str | os.PathLike[str]) -> None:
    """Loads all of a quantised model but its tables."""
    paths = [
        path for path, each in model.named_modules(remove_duplicate=False) if isinstance(each, Collection)
    ]
    prefixes = tuple(f"{path}." if path else "" for path in paths)
    own, saved = model.state_dict(), CheckpointReader(checkpoint).dense()
    tables = {key: value for key, value in own.items() if key.startswith(prefixes)}
    try:
        model.load_state_dict(saved | tables, assign=any(each.is_meta for each in model.parameters()))
    except RuntimeError as error:
        raise CheckpointError(f"{checkpoint} does not suit the model: {error}") from error
