"""Plans an incremental save: which files of an earlier checkpoint it reuses, and which rows it writes. A
table's changed rows form a new *layer* over its full *base* layer, and a reader takes each row from the
highest layer that has it. A file's *stamp* is its modification time or ETag.

The earlier files are checked, and then hard-linked into the new data folder or copied within their store, so
each checkpoint is complete by itself.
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
from distembed.checkpoint.model_state import raising_on_all_ranks
from distembed.checkpoint.reader import CheckpointReader
from distembed.comm.ranks import Ranks
from distembed.errors import CheckpointError
from distembed.files import Location, read_bytes, remove, store_errors, write_bytes
from distembed.table import history
from distembed.table.table import TableShard
from distembed.table.transfer import chunks, read_shard, rows_that_differ

MAX_LAYERS = 16  # above a table's base layer; then they are merged into one
_COPIES_AT_ONCE = 10  # within a store, where they take no memory here; S3's client has ten connections
_ADVICE = "since= takes the checkpoint that this model last saved or loaded; leave it out to save in full"
_found_damaged: set[str] = set()  # data folders in which a background check has found damage


class SavedTable(NamedTuple):
    """A table of the model that is being saved."""

    module: nn.Module
    arrays: dict[str, Array]  # the table, and then any admission counters of a dynamic table
    shards: list[TableShard]  # those that this rank writes


class Layer(NamedTuple):
    """The changed rows that this rank writes as the next layer of one table."""

    number: int
    rows: dict[TableShard, list[Tensor]]  # for each of `SavedTable.arrays`, row numbers within the shard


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

    def link_reused_files(self, folder: Location, ranks: Ranks) -> bool:
        """Hard-links or copies the reused files into `folder`, so that the earlier checkpoint may be deleted.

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

    def verify_deferred_checksums(self, folder: Location) -> dict[str, Json]:
        """Checks this rank's `unverified` files in `folder`, and raises `CheckpointError` for a damaged one.

        Returns the manifest entry of each of `own_files`, by name.
        """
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
    """Raises `CheckpointError` if a file of the earlier checkpoint is damaged, or defers that check.

    A file whose size or stamp has changed is read now. Otherwise a file in an object store is trusted. A file
    on a disk is always read, but an asynchronous save leaves that to its background thread, by setting
    `unverified` in the result.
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
    """Decides which tables are saved as a layer over the checkpoint `since`, and checks the reused files.

    A table is written whole if at least half of it has changed. All tables are, if a reused file is damaged
    or the layers would take over twice the bytes of the base layers. A collective; all ranks choose alike.
    """
    with raising_on_all_ranks(ranks, f"save the changes since {since}"):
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
    added_bytes = base_bytes = 0.0
    for name, layer in layers.items():
        if layer is None or not all(name in each for each in sizes_by_rank):
            continue
        array, changed_weights = reader.table(name), sum(each[name] for each in sizes_by_rank)
        base_weights = sum(
            _count_rows(piece) * len(piece.box[1]) for piece in array.pieces if not piece.layer
        )
        if 2 * changed_weights < base_weights:
            increment.layers[name] = layer
            added_bytes, base_bytes = (
                added_bytes + changed_weights * _bytes_per_weight(array),
                base_bytes + base_weights * _bytes_per_weight(array),
            )
            for each in tables[name].arrays:
                pieces += [(each, p) for p in reader.manifest.arrays[each].pieces if p.layer < layer.number]

    files = reader.manifest.files
    # The reused files are named as if by one more rank, so they cannot clash with new ones.
    used = dict.fromkeys(piece.file for _, piece in pieces)
    names = {old: manifest.data_file_name(ranks.size, number) for number, old in enumerate(used)}
    if sum(files[old][0] for old in names) + added_bytes > 2 * base_bytes:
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
    """Returns this rank's changed rows of one table, or None if the table must be written whole.

    Raises `CheckpointError` unless the table was last saved to or loaded from `reader`'s checkpoint.
    """
    changes_by_folder, stored = history.changes_by_checkpoint(table.module), reader.manifest.arrays
    if reader.manifest.folder.name not in changes_by_folder:
        raise CheckpointError(f"table {name!r} was not last saved to or loaded from {reader.path}; {_ADVICE}")
    changes = changes_by_folder[reader.manifest.folder.name]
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
                    _add_rows_of_upper_layers(reader, array, shard, rows)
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
    whole = ((row_range, None) for row_range in chunks(shard.rows, len(shard.columns)))
    for row_range, row_numbers in (
        reader.stored_rows(array, (shard.rows, shard.columns)) if array.dynamic else whole
    ):
        rows = (
            torch.arange(row_range.start, row_range.stop, device="cpu")
            if row_numbers is None
            else row_numbers
        )
        taken = {} if row_numbers is None else shard.storage.take(row_numbers - shard.rows.start)
        differ = [
            rows_that_differ(
                (taken[part] if taken else read_shard(shard, part, row_range)).cpu(),
                reader.read(array, (row_range, shard.columns), part, row_numbers),
            )
            for part in array.parts
        ]
        found.append(rows[torch.stack(differ).any(0)] - shard.rows.start)
    return torch.cat(found)


def _add_rows_of_upper_layers(
    reader: CheckpointReader, array: Array, shard: TableShard, rows: Tensor
) -> Tensor:
    """Returns the sorted union of `rows` and the shard's rows in all saved layers above the base, so that one
    new layer can replace those. Rows are numbered within the shard.
    """
    upper_rows = reader.rows_stored_in((piece for piece in array.pieces if piece.layer), shard.rows)
    return torch.cat([rows, upper_rows - shard.rows.start]).unique()


def _count_weights(layer: Layer) -> int:
    """Returns the number of weight elements, rows times columns, that this rank writes in a layer."""
    return sum(len(rows[0]) * len(shard.columns) for shard, rows in layer.rows.items())


def _count_rows(piece: Piece) -> int:
    """Returns the number of rows that a piece stores."""
    return len(piece.box[0]) if piece.num_stored_rows is None else piece.num_stored_rows


def _bytes_per_weight(array: Array) -> float:
    """Returns a table's stored bytes per row, with optimizer state, ids and scores, divided by its width."""
    columns, row_bytes = array.shape[1], 8 if array.has_initial_rows else 0
    for part, ndim in array.stored_parts.items():
        row_bytes += array.dtype_of(part).itemsize * (columns if ndim == 2 else 1)
    return row_bytes / columns


def _warn_of_full_save(error: Exception) -> None:
    logging.getLogger("distembed").warning("saving in full, as the earlier files cannot be used: %s", error)
