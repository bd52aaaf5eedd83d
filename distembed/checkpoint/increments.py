"""What an incremental save takes over from an earlier checkpoint, and which rows it must write.

The earlier files are checked, and then hard-linked into the new data folder or copied within their store, so
each checkpoint is whole by itself. Changed rows form a new *layer* of their table, which a reader lays over
those before it.
"""

import logging
import os
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distembed.checkpoint import manifest
from distembed.checkpoint.data_files import on_threads, size_and_stamp
from distembed.checkpoint.file_reading import check_file
from distembed.checkpoint.manifest import Array, Json, Piece
from distembed.checkpoint.model_state import failing_together
from distembed.checkpoint.reader import CheckpointReader
from distembed.comm.ranks import Ranks
from distembed.errors import CheckpointError
from distembed.files import Location, read_bytes, remove, store_errors, write_bytes
from distembed.table import history
from distembed.table.table import TableShard
from distembed.table.transfer import chunks, read_shard, rows_that_differ

MOST_LAYERS = 16  # above a table's first; then they are merged into one
_COPIES_AT_ONCE = 10  # within a store, where they take no memory here; S3's client has ten connections
_ADVICE = "since= takes the checkpoint that this model last saved or loaded; leave it out to save in full"
_found_damaged: set[str] = set()  # data folders in which a background check has found damage


class SavedTable(NamedTuple):
    module: Any
    arrays: dict[str, Array]  # the table's, and then its waiting list's
    shards: list[TableShard]  # that this rank writes


class Layer(NamedTuple):
    number: int
    rows: dict[TableShard, list[Tensor]]  # by array, numbered from the shard's first


class Inherited(NamedTuple):
    """A file of the earlier checkpoint that the new one takes over."""

    size: int
    crc: int
    stamp: str | None  # as it was when the file was checked
    unread: bool  # its stamp is as it should be, but its bytes have yet to be checked


@dataclass
class Increment:
    """An empty one is a full save. Files go by their names in the new folder."""

    layers: dict[str, Layer] = field(default_factory=dict)  # by table; the others are written whole
    pieces: list[Json] = field(default_factory=list)  # the manifest's entries for what is taken over
    sources: dict[str, Location] = field(default_factory=dict)
    share: dict[str, Inherited] = field(default_factory=dict)  # the files that this rank answers for

    def take_over(self, folder: Location, ranks: Ranks) -> bool:
        """Gives the new data folder the earlier files, so that `since` may be deleted once `save` returns.

        A collective. If any file cannot be linked or copied, it returns False and the folder keeps none.
        """
        if not self.sources:
            return True
        on_disk, done = isinstance(folder, Path), True
        # Links are quick, so rank 0 makes them all, in the folder that it has just made.
        mine = list(self.share) if not on_disk else [] if ranks.rank else list(self.sources)
        try:
            on_threads(
                self._link_or_copy, [(folder, name) for name in mine], 1 if on_disk else _COPIES_AT_ONCE
            )
        except (CheckpointError, OSError) as error:
            _warn_of_full_save(error)
            done = False
        if all(ranks.all_gather_json(done)):
            return True
        with suppress(OSError):
            for name in mine:
                remove(folder / name)
        return False

    def _link_or_copy(self, folder: Any, name: str) -> None:
        source: Any = self.sources[name]
        target = folder / name
        if isinstance(source, Path) and isinstance(target, Path):
            os.link(source, target)
            return
        if _store_of(source) != _store_of(target):
            raise OSError(f"{source.parent.parent} is not in the same store")
        with store_errors(target):
            try:
                target.fs.cp_file(source.path, target.path)
            except NotImplementedError:  # not every driver can copy within its store
                write_bytes(target, read_bytes(source))
        file, stamp = self.share[name], size_and_stamp(target)[1]
        # Some stores give a copy a new stamp. The source's then shows whether it has changed meanwhile.
        if file.stamp not in (stamp, None) and size_and_stamp(source)[1] != file.stamp:
            check_file(target, file.size, file.crc)
        self.share[name] = file._replace(stamp=stamp)

    def finish_checks(self, folder: Location) -> dict[str, Json]:
        """Checks the unread files of this rank's share, and returns the share's entries in the manifest."""
        unread = {name: file for name, file in self.share.items() if file.unread}
        try:
            on_threads(check_file, [(folder / name, file.size, file.crc) for name, file in unread.items()])
        except CheckpointError as error:
            _found_damaged.add((earlier := self.sources[min(unread)].parent).name)
            raise CheckpointError(
                f"{error}. It was taken over from {earlier}; save again, which writes every row anew"
            ) from error
        return {name: {"bytes": f.size, "crc32": f.crc, "stamp": f.stamp} for name, f in self.share.items()}


def _store_of(path: Any) -> object:
    return None if isinstance(path, Path) else (path.protocol, dict(path.storage_options))


def _checked(source: Location, size: int, crc: int, stamp: Json, asynchronous: bool) -> Inherited:
    """A store guards its objects' bytes, so its stamp is proof enough. A disk's is not: a file there is
    always read, but in the background if the save is, so that training does not wait for that."""
    found_size, found_stamp = size_and_stamp(source)
    unchanged = stamp is not None and (found_size, found_stamp) == (size, stamp)
    on_disk = isinstance(source, Path)
    read_now = not unchanged or (on_disk and not asynchronous) or source.parent.name in _found_damaged
    if read_now:
        check_file(source, size, crc)
    return Inherited(size, crc, found_stamp, unread=on_disk and not read_now)


def plan_increment(
    since: Location, tables: dict[str, SavedTable], ranks: Ranks, asynchronous: bool
) -> Increment:
    """A collective. All ranks choose the same tables."""
    with failing_together(ranks, f"save the changes since {since}"):
        try:
            reader = CheckpointReader(since)
        except CheckpointError as error:
            if isinstance(error.__cause__, OSError):  # it may well be the right one
                raise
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
    increment.pieces = [piece._replace(file=names[piece.file]).to_json(array) for array, piece in pieces]
    mine, stamps, usable = list(names)[ranks.rank :: ranks.size], reader.manifest.stamps, True
    try:
        calls = [(increment.sources[names[old]], *files[old], stamps[old], asynchronous) for old in mine]
        increment.share = dict(zip(map(names.__getitem__, mine), on_threads(_checked, calls), strict=True))
    except (CheckpointError, OSError) as error:
        _warn_of_full_save(error)
        usable = False
    return increment if all(ranks.all_gather_json(usable)) else Increment()


def _layer(reader: CheckpointReader, name: str, table: SavedTable) -> Layer | None:
    """This rank's part of a table's next layer, or None if the table must be written whole."""
    known, stored = history.changes_by_checkpoint(table.module), reader.manifest.arrays
    if reader.manifest.folder.name not in known:
        raise CheckpointError(f"table {name!r} was not last saved to or loaded from {reader.path}; {_ADVICE}")
    changes = known[reader.manifest.folder.name]
    earlier = [stored[each] for each in (f"tables/{name}", f"waiting/{name}") if each in stored]
    if list(map(_form, earlier)) != list(map(_form, table.arrays.values())):
        return None
    if changes.rows is None and (earlier[0].dynamic or any(shard.storage.cached for shard in table.shards)):
        return None
    number = 1 + max(piece.layer for array in earlier for piece in array.pieces)
    layer = Layer(number if number <= MOST_LAYERS else 1, {})
    try:
        for shard in table.shards:
            if changes.rows is None:
                found = [_compare(reader, earlier[0], shard)]
            else:
                found = [torch.from_numpy(each.ascending()) for each in changes.rows[shard][: len(earlier)]]
                if changes.exposed:
                    found[0] = torch.cat([found[0], _compare(reader, earlier[0], shard)]).unique()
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
    """The rows of a resident shard that differ from the checkpoint's; if dynamic, among those it stores."""
    found = [torch.empty(0, dtype=torch.int64, device="cpu")]
    whole = ((run, None) for run in chunks(shard.rows, len(shard.columns)))
    for run, listed in reader.stored(array, (shard.rows, shard.columns)) if array.dynamic else whole:
        rows = torch.arange(run.start, run.stop, device="cpu") if listed is None else listed
        taken = {} if listed is None else shard.storage.take(listed - shard.rows.start)
        differ = [
            rows_that_differ(
                (taken[part] if taken else read_shard(shard, part, run)).cpu(),
                reader.read(array, (run, shard.columns), part, listed),
            )
            for part in array.parts
        ]
        found.append(rows[torch.stack(differ).any(0)] - shard.rows.start)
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
