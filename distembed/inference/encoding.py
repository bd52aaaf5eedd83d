"""Reads trained rows from a model or a checkpoint, and quantises (*encodes*) them a chunk at a time. The
*stored rows* of a quantised table are all its rows, those that pruning keeps, or in a dynamic table those
that an id occupies. They are numbered from 0 in order of id.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from distembed.checkpoint.reader import CheckpointReader
from distembed.errors import CheckpointError
from distembed.files import PathOrUrl
from distembed.modules.collection import TableCollection
from distembed.modules.state import read_range
from distembed.table import by_id
from distembed.table.module import TableModule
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
ReadHeld = Callable[[], Iterator[tuple[Tensor, Tensor]]]  # (ids, rows) on the CPU, always in one order
CheckpointPath = PathOrUrl | None


class TableSource(NamedTuple):
    """A trained table, with functions that read its rows from the model or from a checkpoint."""

    config: TableConfig
    read: ReadRows  # for a fixed table
    read_held: ReadHeld  # for a dynamic table: all ids that it holds, with their rows
    weight: nn.Parameter  # the table's key in a torch optimizer's state

    @property
    def device(self) -> torch.device:
        """The device of the table's quantised copy: the table's own, or the CPU for a meta table."""
        return torch.device("cpu") if self.weight.is_meta else self.weight.device


@dataclass(frozen=True)
class EncodedTable:
    """A table's quantised rows as a lazy stream of chunks, before they are packed onto devices."""

    config: TableConfig
    data_type: DataType
    kept: Tensor | None  # the ids that have a row, ascending, on the CPU; None for a whole fixed table
    hashed: bool  # whether ids find their stored rows through a hash table, and not an array
    chunks: Callable[[], Iterator[Chunk]]  # yields the kept rows
    order: Tensor | None = None  # the stored row of each row that `chunks` yields; None if they come in order

    @property
    def num_rows(self) -> int:
        """The number of stored rows."""
        return self.config.num_embeddings if self.kept is None else len(self.kept)

    @property
    def num_bytes(self) -> int:
        """The size of the stored rows in bytes, without their scales."""
        return self.num_rows * formats.row_bytes(FORMATS[self.data_type], self.config.embedding_dim)

    def rows_before(self, cut: int) -> int:
        """Returns how many stored rows lie before row `cut`, where a plan splits the table between shards.

        In a dynamic table, a cut divides the stored rows in the proportion that it divides the capacity.
        """
        if self.config.dynamic:
            return self.num_rows * cut // self.config.num_embeddings
        return cut if self.kept is None else int(torch.searchsorted(self.kept, cut))

    def even_cuts(self, num_shards: int) -> list[int]:
        """Returns the row cuts that give each of `num_shards` shards about as many stored rows."""
        if self.kept is None or self.config.dynamic:
            return [self.config.num_embeddings * shard // num_shards for shard in range(1, num_shards)]
        return [int(self.kept[self.num_rows * shard // num_shards]) for shard in range(1, num_shards)]


def chunk_spans(num_rows: int, width: int) -> Iterator[tuple[int, int]]:
    """Yields the `(start, stop)` rows of each chunk of a table, about `CHUNK_ELEMENTS` values each."""
    step = max(CHUNK_ELEMENTS // width, 1)
    return ((start, min(start + step, num_rows)) for start in range(0, num_rows, step))


def encode_table(source: TableSource, data_type: DataType, keep: Tensor | None, hashed: bool) -> EncodedTable:
    """Returns the table quantised to `data_type`, with only the rows in the mask `keep`, if one is given.

    The rows are read lazily, as the result's chunks are. With `hashed`, a pruned table's ids find their rows
    through a hash table instead of an array.
    """
    config, read = source.config, source.read
    if config.dynamic:
        return _encode_dynamic(config, source.read_held, data_type)

    def chunks() -> Iterator[Chunk]:
        """Reads, prunes and quantises the table a chunk at a time."""
        for start, stop in chunk_spans(config.num_embeddings, config.embedding_dim):
            rows, ids = read(start, stop), torch.arange(start, stop, device="cpu")
            if keep is not None:
                rows, ids = rows[keep[start:stop]], ids[keep[start:stop]]
            yield encode_rows(config, ids, rows, data_type)

    return EncodedTable(config, data_type, None if keep is None else keep.nonzero()[:, 0], hashed, chunks)


def _encode_dynamic(config: TableConfig, read: ReadHeld, data_type: DataType) -> EncodedTable:
    """`encode_table` for a dynamic table. Rows are stored in order of id, whatever the sharding plan.

    The table is read twice, first for its ids alone, so that no more than a chunk of rows is ever held.
    """
    arriving = torch.cat([torch.empty(0, dtype=torch.int64, device="cpu"), *(ids for ids, _ in read())])
    kept, order = arriving.unique(return_inverse=True)

    def chunks() -> Iterator[Chunk]:
        """Reads and quantises the rows a chunk at a time, in the order in which they arrive."""
        return (encode_rows(config, ids, rows, data_type) for ids, rows in read())

    return EncodedTable(config, data_type, kept, True, chunks, order)


def encode_rows(config: TableConfig, ids: Tensor, rows: Tensor, data_type: DataType) -> Chunk:
    """Quantises `rows` `[ids, width]`, and returns `(codes, scales)`. Float formats have no scales.

    Raises `ValueError`, naming the row's id, if the format cannot hold a value.
    """
    codes, scales = formats.encode(rows, FORMATS[data_type])
    if codes.dtype != rows.dtype:
        # fp8 saturates, so only its input can show an infinity.
        probe = scales if scales is not None else rows if data_type is DataType.NFP8 else codes
        lost = ~probe.isfinite().all(1)
        if lost.any():
            raise ValueError(
                f"table {config.name!r}: {'id' if config.dynamic else 'row'} {int(ids[lost][0])} reaches "
                f"{float(rows[lost][0].abs().max())}, expected values that {data_type} can hold"
            )
    return codes, scales


def open_checkpoint(path: CheckpointPath) -> CheckpointReader | None:
    """Returns a reader for the checkpoint, or None if there is no path."""
    return None if path is None else CheckpointReader(path)


def table_sources(model: nn.Module, reader: CheckpointReader | None = None) -> dict[str, TableSource]:
    """Returns a `TableSource` for each of the model's tables that is not yet quantised, by name.

    With `reader`, rows come from that checkpoint, and otherwise from the model. Raises `ValueError` if a
    table has no values to read, or two share a name.
    """
    sources: dict[str, TableSource] = {}
    for collection in find_collections(model).values():
        if not isinstance(collection, TableCollection):
            continue
        for config in collection.configs:
            name, module = config.name, collection.tables[config.name]
            weight = module.weight
            if reader is not None:
                _check_saved_table(reader, config)
            elif weight.is_meta:
                raise ValueError(
                    f"table {name!r} is on the meta device and has no values; shard or load the model first, "
                    "or pass checkpoint="
                )
            elif collection.plan is None and config.dynamic:
                raise ValueError(
                    f"table {name!r} is dynamic, and has no rows until it is sharded; shard and load the "
                    "model first, or pass checkpoint="
                )
            elif collection.plan is None and weight.dtype != config.dtype:  # cast since it was built
                config = replace(config, data_type=DataType.FP32)
            read = partial(read_range, collection, name) if reader is None else partial(reader.rows, name)
            read_held = partial(_held_rows, module) if reader is None else partial(reader.held_rows, name)
            if sources.setdefault(name, TableSource(config, read, read_held, weight)).weight is not weight:
                raise ValueError(f"two tables are named {name!r}; rename one, or use distembed.share_tables")
    return sources


def _check_saved_table(reader: CheckpointReader, config: TableConfig) -> None:
    """Raises `CheckpointError` unless the checkpoint has a table of this name, kind and shape."""
    name, saved = config.name, reader.table(config.name)
    if (saved.dynamic is None) != (config.dynamic is None):
        there, here = ("fixed", "dynamic") if config.dynamic else ("dynamic", "fixed")
        raise CheckpointError(f"table {name!r} is {there} in {reader.path}, but {here} in the model")
    found, expected = tuple(saved.shape), (config.num_embeddings, config.embedding_dim)
    if found != expected:
        raise CheckpointError(f"table {name!r} is {found} in {reader.path}, expected {expected}")


def _held_rows(module: TableModule) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields chunks of `(ids, rows)` for all ids that a sharded dynamic table holds. A collective."""
    return by_id.held_rows(by_id.TableCells.of(module.table))


def check_table_names(argument_name: str, names: Iterable[str], sources: Mapping[str, TableSource]) -> None:
    """Raises `ValueError` if `sources` is empty, or lacks one of the `names` that a user's argument gave."""
    if not sources:
        raise ValueError("the model has no embedding collection, or only ones that are quantised already")
    for name in names:
        if name not in sources:
            raise ValueError(f"{argument_name} names table {name!r}, expected one of {', '.join(sources)}")


def dense_state_dict(model: nn.Module) -> dict[str, Any]:
    """Returns a quantised model's `state_dict` without the entries of its embedding collections."""
    paths = [
        path for path, each in model.named_modules(remove_duplicate=False) if isinstance(each, Collection)
    ]
    prefixes = tuple(f"{path}." if path else "" for path in paths)
    return {key: value for key, value in model.state_dict().items() if not key.startswith(prefixes)}


def restore_dense(model: nn.Module, reader: CheckpointReader) -> None:
    """Loads all but a quantised model's tables from a checkpoint, or raises `CheckpointError`."""
    dense = dense_state_dict(model)
    tables = {key: value for key, value in model.state_dict().items() if key not in dense}
    try:
        model.load_state_dict(
            reader.dense() | tables, assign=any(each.is_meta for each in model.parameters())
        )
    except RuntimeError as error:
        raise CheckpointError(f"{reader.path} does not suit the model: {error}") from error
