"""What an incremental save takes over from an earlier checkpoint, and which rows it must write.

The earlier files are hard-linked into the new data folder, so each checkpoint is whole by itself. Changed
rows form a new *layer* of their table, which a reader lays over those before it.
"""

import logging
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distembed.checkpoint import manifest
from distembed.checkpoint.manifest import Array, Piece, Receipt
from distembed.checkpoint.model_state import failing_together
from distembed.checkpoint.reader import CheckpointReader
from distembed.comm.ranks import Ranks
from distembed.errors import CheckpointError
from distembed.table import history
from distembed.table.table import TableShard
from distembed.table.transfer import chunks, read_shard, rows_that_differ

MOST_LAYERS = 16  # above a table's first; then they are merged into one
_ADVICE = "since= takes the checkpoint that this model last saved or loaded; leave it out to save in full"


class SavedTable(NamedTuple):
    module: Any
    arrays: dict[str, Array]  # the table's, and then its waiting list's
    shards: list[TableShard]  # that this rank writes


class Layer(NamedTuple):
    number: int
    rows: dict[TableShard, list[Tensor]]  # by array, numbered from the shard's first


@dataclass
class Increment:
    """An empty one is a full save."""

    layers: dict[str, Layer] = field(default_factory=dict)  # by table; the others are written whole
    sources: dict[str, Path] = field(default_factory=dict)  # by their names in the new folder
    inherited: Receipt = field(default_factory=lambda: {"files": {}, "pieces": []})

    def link_into(self, folder: Path) -> bool:
        """Whether all the earlier files could be linked. If not, none is."""
        try:
            for name, source in self.sources.items():
                os.link(source, folder / name)
                if (folder / name).stat().st_size != self.inherited["files"][name]["bytes"]:
                    raise OSError(f"{source} is damaged")
        except OSError as error:
            _warn_of_full_save(error)
            for name in self.sources:
                (folder / name).unlink(missing_ok=True)
            return False
        return True


def plan_increment(since: str | os.PathLike[str], tables: dict[str, SavedTable], ranks: Ranks) -> Increment:
    """A collective. All ranks choose the same tables."""
    with failing_together(ranks, f"save the changes since {since}"):
        try:
            reader = CheckpointReader(since)
        except CheckpointError as error:
            raise CheckpointError(f"{error}; {_ADVICE}") from error
        layers = {name: _layer(reader, name, table) for name, table in tables.items()}
    everyones = ranks.all_gather_json(
        {name: _values_in(layer) for name, layer in layers.items() if layer is not None}
    )
    increment, pieces = Increment(), []
    added = whole = 0.0
    for name, layer in layers.items():
        if layer is None or not all(name in each for each in everyones):
            continue
        array, changed = reader.table(name), sum(each[name] for each in everyones)
        first = sum(_rows_in(piece) * len(piece.box[1]) for piece in array.pieces if not piece.layer)
        if 2 * changed < first:
            increment.layers[name] = layer
            added, whole = added + changed * _value_bytes(array), whole + first * _value_bytes(array)
            for each in tables[name].arrays:
                pieces += [(each, p) for p in reader.manifest.arrays[each].pieces if p.layer < layer.number]

    files = reader.manifest.files
    # No rank has this number, so the names are free.
    used = dict.fromkeys(piece.file for _, piece in pieces)
    names = {old: manifest.data_file(ranks.size, number) for number, old in enumerate(used)}
    if sum(files[old][0] for old in names) + added > 2 * whole:
        return Increment()
    increment.sources = {new: reader.manifest.folder / old for old, new in names.items()}
    increment.inherited = {
        "files": {new: {"bytes": files[old][0], "crc32": files[old][1]} for old, new in names.items()},
        "pieces": [piece._replace(file=names[piece.file]).to_json(array) for array, piece in pieces],
    }
    return increment


def _layer(reader: CheckpointReader, name: str, table: SavedTable) -> Layer | None:
    """This rank's part of a table's next layer, or None if the table must be written whole."""
    known, stored = history.changes_by_checkpoint(table.module), reader.manifest.arrays
    if reader.manifest.folder.name not in known:
        raise CheckpointError(f"table {name!r} was not last saved to or loaded from {reader.path}; {_ADVICE}")
    changes = known[reader.manifest.folder.name]
    earlier = [stored[each] for each in (f"tables/{name}", f"waiting/{name}") if each in stored]
    if list(map(_form, earlier)) != list(map(_form, table.arrays.values())):
        return None
    if changes is None and (earlier[0].dynamic or any(shard.storage.cached for shard in table.shards)):
        return None
    number = 1 + max(piece.layer for array in earlier for piece in array.pieces)
    layer = Layer(number if number <= MOST_LAYERS else 1, {})
    try:
        for shard in table.shards:
            if changes is None:
                found = [_compare(reader, earlier[0], shard)]
            else:
                found = [torch.from_numpy(each.ascending()) for each in changes[shard][: len(earlier)]]
            if number > MOST_LAYERS:
                found = [
                    _with_later_layers(reader, array, shard, rows)
                    for array, rows in zip(earlier, found, strict=True)
                ]
            layer.rows[shard] = found
    except CheckpointError as error:
        _warn_of_full_save(error)
        return None
    return layer


def _form(array: Array) -> tuple[object, ...]:
    """What all the layers of an array have in common."""
    return array.shape, array.dtype, array.parts, array.initial, array.dynamic and [array.dynamic.ttl]


def _compare(reader: CheckpointReader, array: Array, shard: TableShard) -> Tensor:
    """The changed rows of a shard whose writes were not all seen."""
    found = []
    for run in chunks(shard.rows, len(shard.columns)):
        differ = [
            rows_that_differ(
                read_shard(shard, part, run).cpu(), reader.read(array, (run, shard.columns), part)
            )
            for part in array.parts
        ]
        found.append(torch.stack(differ).any(0).nonzero()[:, 0] + (run.start - shard.rows.start))
    return torch.cat(found)


def _with_later_layers(reader: CheckpointReader, array: Array, shard: TableShard, rows: Tensor) -> Tensor:
    listed = reader.listed_in((piece for piece in array.pieces if piece.layer), shard.rows)
    return torch.cat([rows, listed - shard.rows.start]).unique()


def _values_in(layer: Layer) -> int:
    return sum(len(rows[0]) * len(shard.columns) for shard, rows in layer.rows.items())


def _rows_in(piece: Piece) -> int:
    return len(piece.box[0]) if piece.listed is None else piece.listed


def _value_bytes(array: Array) -> float:
    """The bytes stored for each weight, with its share of the row's state, index and number."""
    columns, row = array.shape[1], 8 if array.has_initial_rows else 0
    for part, axes in array.stored_parts.items():
        row += array.dtype_of(part).itemsize * (columns if axes == 2 else 1)
    return row / columns


def _warn_of_full_save(error: Exception) -> None:
    logging.getLogger("distembed").warning("saving in full, as the earlier files cannot be used: %s", error)
