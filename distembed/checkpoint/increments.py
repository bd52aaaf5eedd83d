"""Plans an incremental save: which files of an earlier checkpoint it reuses, and which rows it writes.

The earlier files are checked, and then hard-linked into the new data folder or copied within their store, so
each checkpoint is complete by itself. The changed rows form a new *layer* of their table. A reader takes each
row from the highest layer that has it.
"""

import logging
import os
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from upath import UPath

from distembed.checkpoint import manifest
from distembed.checkpoint.data_files import check_file, map_on_threads, size_and_stamp
from distembed.checkpoint.manifest import Array, Json, Piece
from distembed.checkpoint.model_state import failing_together
from distembed.checkpoint.reader import CheckpointReader
from distembed.comm.ranks import Ranks
from distembed.errors import CheckpointError
from distembed.files import Location, read_bytes, remove, store_errors, write_bytes
from distembed.table import history
from distembed.table.table import TableShard
from distembed.table.transfer import chunks, read_shard, rows_that_differ

MAX_LAYERS = 16  # above a table's first; then they are merged into one
_COPIES_AT_ONCE = 10  # within a store, where they take no memory here; S3's client has ten connections
_ADVICE = "since= takes the checkpoint that this model last saved or loaded; leave it out to save in full"
_found_damaged: set[str] = set()  # data folders in which a background check has found damage


class SavedTable(NamedTuple):
    """A table of the model that is being saved."""

    module: nn.Module
    arrays: dict[str, Array]  # the table, and then a dynamic table's waiting list
    shards: list[TableShard]  # those that this rank writes


class Layer(NamedTuple):
    """The changed rows that this rank writes as the next layer of one table."""

    number: int
    rows: dict[TableShard, list[Tensor]]  # a tensor for each array, numbered within the shard


class ReusedFile(NamedTuple):
    """A file of the earlier checkpoint that the new one reuses."""

    size: int
    crc: int
    stamp: str | None  # as it was when the file was checked
    unverified: bool  # its stamp is unchanged, but its checksum is still to be verified


@dataclass
class Increment:
    """The plan of an incremental save; an empty one means a full save. Files are keyed by their new names."""

    layers: dict[str, Layer] = field(default_factory=dict)  # by table; the others are written whole
    pieces: list[Json] = field(default_factory=list)  # the manifest's entries for the reused pieces
    sources: dict[str, Location] = field(default_factory=dict)  # where each reused file is now
    own_files: dict[str, ReusedFile] = field(default_factory=dict)  # the files that this rank checks

    def adopt_files(self, folder: Location, ranks: Ranks) -> bool:
        """Links or copies the earlier files into `folder`, so that `since` may be deleted after the save.

        A collective. If any file fails, it returns False and leaves none of them in the folder.
        """
        if not self.sources:
            return True
        on_disk, done = isinstance(folder, Path), True
        # Links are quick, so rank 0 makes them all, in the folder that it has just made.
        mine = list(self.own_files) if not on_disk else [] if ranks.rank else list(self.sources)
        try:
            map_on_threads(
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

    def _link_or_copy(self, folder: Location, name: str) -> None:
        """Hard-links one earlier file into `folder`, or copies it within its object store."""
        source, target = self.sources[name], folder / name
        if isinstance(source, Path) and isinstance(target, Path):
            os.link(source, target)
            return
        if isinstance(source, Path) or isinstance(target, Path) or not _in_same_store(source, target):
            raise OSError(f"{source.parent.parent} is not in the same store")
        with store_errors(target):
            try:
                target.fs.cp_file(source.path, target.path)
            except NotImplementedError:  # not every driver can copy within its store
                write_bytes(target, read_bytes(source))
        file, stamp = self.own_files[name], size_and_stamp(target)[1]
        # Some stores give a copy a new stamp. The source's then shows whether it has changed meanwhile.
        if file.stamp not in (stamp, None) and size_and_stamp(source)[1] != file.stamp:
            check_file(target, file.size, file.crc)
        self.own_files[name] = file._replace(stamp=stamp)

    def finish_checks(self, folder: Location) -> dict[str, Json]:
        """Verifies the checksums that were put off, and returns the manifest entries of this rank's files."""
        unverified = {name: file for name, file in self.own_files.items() if file.unverified}
        try:
            map_on_threads(
                check_file, [(folder / name, file.size, file.crc) for name, file in unverified.items()]
            )
        except CheckpointError as error:
            _found_damaged.add((earlier := self.sources[min(unverified)].parent).name)
            raise CheckpointError(
                f"{error}. It was taken over from {earlier}; save again, which writes every row anew"
            ) from error
        return {
            name: {"bytes": f.size, "crc32": f.crc, "stamp": f.stamp} for name, f in self.own_files.items()
        }


def _in_same_store(first: UPath, second: UPath) -> bool:
    return (first.protocol, dict(first.storage_options)) == (second.protocol, dict(second.storage_options))


def _check_reused_file(source: Location, size: int, crc: int, stamp: Json, asynchronous: bool) -> ReusedFile:
    """Checks that an earlier file is undamaged, or marks it to be checked in the background.

    An object store guards its bytes, so an unchanged stamp is proof enough. A file on a disk is always read,
    but by the background thread if the save is asynchronous, so that training does not wait for it.
    """
    found_size, found_stamp = size_and_stamp(source)
    unchanged = stamp is not None and (found_size, found_stamp) == (size, stamp)
    on_disk = isinstance(source, Path)
    read_now = not unchanged or (on_disk and not asynchronous) or source.parent.name in _found_damaged
    if read_now:
        check_file(source, size, crc)
    return ReusedFile(size, crc, found_stamp, unverified=on_disk and not read_now)


def plan_increment(
    since: Location, tables: dict[str, SavedTable], ranks: Ranks, asynchronous: bool
) -> Increment:
    """Decides which tables are saved as a layer over the checkpoint `since`, and checks their files.

    A table is written whole if half of it has changed. Everything is, if the files would come to twice their
    base or one is unusable. A collective; all ranks choose the same tables.
    """
    with failing_together(ranks, f"save the changes since {since}"):
        try:
            reader = CheckpointReader(since)
        except CheckpointError as error:
            if isinstance(error.__cause__, OSError):  # it may well be the right one
                raise
            raise CheckpointError(f"{error}; {_ADVICE}") from error
        layers = {name: _next_layer(reader, name, table) for name, table in tables.items()}
    sizes_by_rank = ranks.all_gather_json(
        {name: _count_weights(layer) for name, layer in layers.items() if layer is not None}
    )
    increment, pieces = Increment(), []
    added = whole = 0.0
    for name, layer in layers.items():
        if layer is None or not all(name in each for each in sizes_by_rank):
            continue
        array, changed = reader.table(name), sum(each[name] for each in sizes_by_rank)
        first = sum(_count_rows(piece) * len(piece.box[1]) for piece in array.pieces if not piece.layer)
        if 2 * changed < first:
            increment.layers[name] = layer
            added, whole = (
                added + changed * _bytes_per_weight(array),
                whole + first * _bytes_per_weight(array),
            )
            for each in tables[name].arrays:
                pieces += [(each, p) for p in reader.manifest.arrays[each].pieces if p.layer < layer.number]

    files = reader.manifest.files
    # The reused files are named as if by one more rank, so they cannot clash with new ones.
    used = dict.fromkeys(piece.file for _, piece in pieces)
    names = {old: manifest.data_file(ranks.size, number) for number, old in enumerate(used)}
    if sum(files[old][0] for old in names) + added > 2 * whole:
        return Increment()
    increment.sources = {new: reader.manifest.folder / old for old, new in names.items()}
    increment.pieces = [piece._replace(file=names[piece.file]).to_json(array) for array, piece in pieces]
    mine, stamps, usable = list(names)[ranks.rank :: ranks.size], reader.manifest.stamps, True
    try:
        calls = [(increment.sources[names[old]], *files[old], stamps[old], asynchronous) for old in mine]
        increment.own_files = dict(
            zip(map(names.__getitem__, mine), map_on_threads(_check_reused_file, calls), strict=True)
        )
    except (CheckpointError, OSError) as error:
        _warn_of_full_save(error)
        usable = False
    return increment if all(ranks.all_gather_json(usable)) else Increment()


def _next_layer(reader: CheckpointReader, name: str, table: SavedTable) -> Layer | None:
    """Returns this rank's changed rows of one table, or None if the table must be written whole."""
    known, stored = history.changes_by_checkpoint(table.module), reader.manifest.arrays
    if reader.manifest.folder.name not in known:
        raise CheckpointError(f"table {name!r} was not last saved to or loaded from {reader.path}; {_ADVICE}")
    changes = known[reader.manifest.folder.name]
    earlier = [stored[each] for each in (f"tables/{name}", f"waiting/{name}") if each in stored]
    if list(map(_layer_invariants, earlier)) != list(map(_layer_invariants, table.arrays.values())):
        return None
    if changes.rows is None and (earlier[0].dynamic or any(shard.storage.cached for shard in table.shards)):
        return None
    number = 1 + max(piece.layer for array in earlier for piece in array.pieces)
    layer = Layer(number if number <= MAX_LAYERS else 1, {})
    try:
        for shard in table.shards:
            if changes.rows is None:
                found = [_rows_differing_from(reader, earlier[0], shard)]
            else:
                found = [torch.from_numpy(each.ascending()) for each in changes.rows[shard][: len(earlier)]]
                if changes.exposed:
                    found[0] = torch.cat([found[0], _rows_differing_from(reader, earlier[0], shard)]).unique()
            if number > MAX_LAYERS:
                found = [
                    _with_upper_layers(reader, array, shard, rows)
                    for array, rows in zip(earlier, found, strict=True)
                ]
            layer.rows[shard] = found
    except CheckpointError as error:
        _warn_of_full_save(error)
        return None
    return layer


def _layer_invariants(array: Array) -> tuple[object, ...]:
    """Returns the properties that must be unchanged for a new layer to be added to an array."""
    return array.shape, array.dtype, array.parts, array.initial, array.dynamic and [array.dynamic.ttl]


def _rows_differing_from(reader: CheckpointReader, array: Array, shard: TableShard) -> Tensor:
    """Returns the rows of an uncached shard that differ from the checkpoint's, numbered within the shard.

    Of a dynamic table, only the rows that the checkpoint stores are compared.
    """
    found = [torch.empty(0, dtype=torch.int64, device="cpu")]
    whole = ((run, None) for run in chunks(shard.rows, len(shard.columns)))
    for run, listed in reader.stored_rows(array, (shard.rows, shard.columns)) if array.dynamic else whole:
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


def _with_upper_layers(reader: CheckpointReader, array: Array, shard: TableShard, rows: Tensor) -> Tensor:
    """Returns `rows` plus the shard's rows in every layer above the base, to merge those layers into one."""
    listed = reader.rows_stored_in((piece for piece in array.pieces if piece.layer), shard.rows)
    return torch.cat([rows, listed - shard.rows.start]).unique()


def _count_weights(layer: Layer) -> int:
    """Returns the number of weights in this rank's part of a layer."""
    return sum(len(rows[0]) * len(shard.columns) for shard, rows in layer.rows.items())


def _count_rows(piece: Piece) -> int:
    """Returns the number of rows that a piece stores."""
    return len(piece.box[0]) if piece.listed is None else piece.listed


def _bytes_per_weight(array: Array) -> float:
    """Returns the bytes stored per weight, including its share of the row's optimizer state and index."""
    columns, row = array.shape[1], 8 if array.has_initial_rows else 0
    for part, axes in array.stored_parts.items():
        row += array.dtype_of(part).itemsize * (columns if axes == 2 else 1)
    return row / columns


def _warn_of_full_save(error: Exception) -> None:
    logging.getLogger("distembed").warning("saving in full, as the earlier files cannot be used: %s", error)
