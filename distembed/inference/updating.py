"""`apply_changes` and `version_of`: update a served (quantised) copy of a model from one checkpoint to the
next, while other threads call it. The *changes* are the contents of a file from `save_changes`.

The changes are checked and quantised first. Calls wait only while rows are written and modules swapped.
"""

import copy
import json
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from distembed._torch import pytree
from distembed.checkpoint.changes import Changes, TableChanges, read_changes
from distembed.checkpoint.reader import CheckpointReader
from distembed.errors import CheckpointError
from distembed.files import Location, PathOrUrl, locate, names_in, store_errors
from distembed.inference import onnx_file
from distembed.inference._torch import unwrap_compiled
from distembed.inference.collection import QuantizedCollection
from distembed.inference.encoding import Chunk, EncodedTable, chunk_spans, dense_state_dict, encode_rows
from distembed.inference.exporting import RECORD, is_onnx
from distembed.inference.gate import Gate, checkpoint_of, gate_of
from distembed.inference.packed_tables import PackedTables
from distembed.tables import find_collections

_START_OVER = "distembed.quantize(model, checkpoint=...)"

_ZIP_MAGIC = b"PK\x03\x04"


class _Write(NamedTuple):
    """A pending write: the quantised `chunk` will overwrite the stored rows `rows` of `table`."""

    packed: PackedTables
    table: str
    rows: Tensor
    chunk: Chunk


class RowCounts(NamedTuple):
    """What `apply_changes` did to the stored rows of one table. Pruned rows do not count.

    Attributes:
        changed: Rows that got new values.
        added: Rows that are new.
        removed: Rows whose ids have left a dynamic table.
    """

    changed: int
    added: int
    removed: int


class AppliedChanges(NamedTuple):
    """The result of `apply_changes`.

    Attributes:
        since: The name of the earlier checkpoint, as `version_of` gives it.
        version: The name of the checkpoint that the copy now holds.
        tables: The counts of rows, by table name.
        dense: The `state_dict` keys of the other entries whose values changed.
    """

    since: str
    version: str
    tables: dict[str, RowCounts]
    dense: list[str]


def apply_changes(served: nn.Module, path: PathOrUrl) -> AppliedChanges:
    """Brings a served copy to the next checkpoint, in place, while other threads go on calling it.

    The copy then answers as a fresh one of that checkpoint does, bit for bit. Each call of `served` or of one
    of its methods, compiled or not, sees either the old values or the new ones. A pruned table keeps its
    mask.

    Args:
        served: A copy from `quantize(model, checkpoint=...)`, also one that has since been spread over
            devices, copied, pickled or compiled.
        path: The path or URL of a file from `save_changes`.

    Returns:
        The names of the two checkpoints, and what changed.

    Raises:
        CheckpointError: A file was skipped or repeated, or this one is damaged or does not suit the model.
            Nothing has changed.
        ValueError: A row does not fit its number format. Nothing has changed.

    Example:
        >>> de.save("monday", model)
        >>> served = de.quantize(model, checkpoint="monday")
        >>> de.write_rows(model, "item", [7], torch.ones(1, 16))
        >>> de.save("tuesday", model)
        >>> de.save_changes("tuesday.changes", "tuesday", since="monday")
        >>> de.apply_changes(served, "tuesday.changes").tables["item"]
        RowCounts(changed=1, added=0, removed=0)
    """
    if not isinstance(served, nn.Module):
        raise TypeError(f"the model is a {type(served).__name__}, expected a torch.nn.Module before the path")
    served = unwrap_compiled(served)
    if (gate := gate_of(served, only_root=True)) is None or gate.checkpoint is None:
        raise CheckpointError(
            f"the model's rows are not those of a known checkpoint; expected the whole copy that "
            f"{_START_OVER} returned, not a wrapper of it, with no other state loaded into it"
        )
    changes = read_changes(path)
    with gate.update_lock(), torch.no_grad():
        _check_base_checkpoint(gate, changes, path)
        update = _Update(served, changes, path)
        with gate.write_lock():
            if gate.bypassed:
                raise RuntimeError(
                    "the model is called by code that was compiled with fullgraph=True, and that graph "
                    "cannot wait for a change; quantise the checkpoint again, and compile the copy itself "
                    "or leave out fullgraph=True"
                )
            update.commit(gate)
    return update.report


class _Update:
    """One update of a served copy. The constructor prepares it; only `commit` touches the model."""

    def __init__(self, served: nn.Module, changes: Changes, path: PathOrUrl) -> None:
        """Quantises the changed rows. Raises `CheckpointError` if the changes do not suit the model."""
        self._served, self._changes, self._path = served, changes, path
        self._collections = [
            each for each in find_collections(served).values() if isinstance(each, QuantizedCollection)
        ]
        self._writes: list[_Write] = []  # to tables that are being served
        self._rebuilt: dict[PackedTables, PackedTables] = {}
        self.report = AppliedChanges(changes.since, changes.checkpoint, {}, [])
        in_use = (packed for each in self._collections for packed in each.lookups.packed_tables)
        for packed in dict.fromkeys(in_use):
            self._prepare(packed)
        own = dense_state_dict(served)
        if unmatched := own.keys() ^ changes.dense.keys():
            raise CheckpointError(f"only one of the model and {path} has the entry {min(unmatched)!r}")
        self._old_dense = copy.deepcopy(own)
        self.report.dense.extend(key for key in own if not _entries_equal(own[key], changes.dense[key]))

    def _prepare(self, packed: PackedTables) -> None:
        """Quantises the changed rows of `packed`, queues their writes, and counts them in `report`.

        If a table gains or loses rows, it instead builds a new `PackedTables` for `commit` to swap in.
        """
        before = [packed.table(name) for name in packed.tables]
        after = [_resize_for_changes(table, self._changes, self._path) for table in before]
        target = packed
        if any(new is not old for new, old in zip(after, before, strict=True)):
            target = self._rebuilt[packed] = packed.rebuilt_with(after)
        for old, new in zip(before, after, strict=True):
            name, num_written = new.config.name, 0
            for write in _encode_writes(target, new, self._changes.tables[name]):
                num_written += len(write.rows)
                if target is packed:
                    self._writes.append(write)
                else:  # nobody reads the new tables yet
                    target.scatter(*write[1:])
            removed = 0
            if new is not old and old.kept is not None:
                removed = int(torch.isin(old.kept, self._changes.tables[name].removed).sum())
            added = new.num_rows - old.num_rows + removed
            self.report.tables[name] = RowCounts(num_written - added, added, removed)

    def commit(self, gate: Gate) -> None:
        """Writes the update into the model, even if it is interrupted. The caller holds the write lock."""
        self._copy_on_write(gate.state_dict_addresses())
        with torch.inference_mode():  # the copy may have been made in it
            try:
                self._write(gate)
            except CheckpointError:
                raise
            except BaseException:  # such as Ctrl-C, which must not leave half a change to be served
                self._write(gate)
                raise

    def _copy_on_write(self, addresses: set[int]) -> None:
        """Clones the model's tensors stored at `addresses`, so that live `state_dict`s do not change."""
        for tensor in (*self._served.parameters(), *self._served.buffers()) if addresses else ():
            if tensor.layout is torch.strided and tensor.untyped_storage().data_ptr() in addresses:
                with torch.inference_mode(tensor.is_inference()):
                    tensor.data = tensor.detach().clone()

    def _write(self, gate: Gate) -> None:
        """Loads the dense part, writes the rows, and swaps in the rebuilt tables. It is safe to repeat."""
        _wait_for_devices(self._served)
        try:
            self._served.load_state_dict(self._changes.dense, strict=False)
        except Exception as error:
            self._served.load_state_dict(self._old_dense, strict=False)
            raise CheckpointError(f"{self._path} does not suit the model: {error}") from error
        for write in self._writes:
            write.packed.scatter(*write[1:])
        for collection in self._collections:
            collection.replace_tables(self._rebuilt)
        _wait_for_devices(self._served)
        gate.checkpoint = self._changes.checkpoint


def _entries_equal(old: object, new: object) -> bool:
    """Returns whether two `state_dict` entries, which may be nests of tensors and values, are equal."""
    (old_leaves, old_nesting), (new_leaves, new_nesting) = map(pytree.tree_flatten, (old, new))
    return old_nesting == new_nesting and all(
        torch.equal(a, b.to(a)) if isinstance(a, Tensor) and isinstance(b, Tensor) else np.array_equal(a, b)
        for a, b in zip(old_leaves, new_leaves, strict=True)
    )


def _check_base_checkpoint(gate: Gate, changes: Changes, path: object) -> None:
    """Raises `CheckpointError` unless the changes start from the checkpoint that the model holds."""
    if gate.checkpoint == changes.since:
        return
    earlier, later = changes.paths
    if gate.checkpoint == changes.checkpoint:
        raise CheckpointError(f"the model already has the changes in {path}, which lead to {later}")
    raise CheckpointError(
        f"{path} holds the changes since {earlier} ({changes.since}), but the model is at another checkpoint "
        f"({gate.checkpoint}); apply each file once and in order, or start over with {_START_OVER}"
    )


def _resize_for_changes(table: EncodedTable, changes: Changes, path: object) -> EncodedTable:
    """Returns the table with the ids that the changes add or remove, or `table` itself if there are none.

    The rows of new ids are left zero, for `_encode_writes` to fill. Raises `CheckpointError` if the changes
    do not suit the table, or a pruned table has grown.
    """
    config, found = table.config, changes.tables.get(table.config.name)
    if found is None or found.weight.shape != (len(found.ids), config.embedding_dim):
        raise CheckpointError(f"{path} has no rows that suit table {config.name!r}")
    if not config.dynamic:
        if found.rows == config.num_embeddings:
            return table
        if table.kept is not None:
            raise CheckpointError(
                f"table {config.name!r} has grown to {found.rows} rows in {path}, and its keep mask says "
                f"nothing of the new ones; start over with {_START_OVER} and a new mask"
            )
        return replace(table, config=replace(config, num_embeddings=found.rows))
    assert table.kept is not None
    stays = ~torch.isin(table.kept, found.removed)
    kept, order = torch.cat([table.kept[stays], found.ids]).unique(return_inverse=True)
    if torch.equal(kept, table.kept):
        return table

    def chunks() -> Iterator[Chunk]:
        """Yields the old rows whose ids stay."""
        for span, (codes, scales) in zip(
            chunk_spans(table.num_rows, config.embedding_dim), table.chunks(), strict=True
        ):
            picked = stays[slice(*span)]
            yield (
                codes.view(torch.uint8)[picked].view(codes.dtype),
                None if scales is None else scales[picked],
            )

    return replace(table, kept=kept, chunks=chunks, order=order)


def _encode_writes(packed: PackedTables, table: EncodedTable, changes: TableChanges) -> Iterator[_Write]:
    """Quantises a table's changed rows, and yields a `_Write` for each chunk. Pruned rows are left out."""
    for start, stop in chunk_spans(len(changes.ids), table.config.embedding_dim):
        ids, weight = changes.ids[start:stop], changes.weight[start:stop]
        rows = ids
        if table.kept is not None:
            rows, after = (torch.searchsorted(table.kept, ids, right=right) for right in (False, True))
            ids, rows, weight = (each[after > rows] for each in (ids, rows, weight))  # drops pruned ids
        if len(ids):
            yield _Write(
                packed, table.config.name, rows, encode_rows(table.config, ids, weight, table.data_type)
            )


def _wait_for_devices(model: nn.Module) -> None:
    """Synchronises the model's accelerators, since other threads may have work on their own streams."""
    for device in {each.device for each in (*model.parameters(), *model.buffers())}:
        if device.type != "cpu":
            torch.get_device_module(device).synchronize(device)


def version_of(source: nn.Module | PathOrUrl) -> str | None:
    """Returns the name of the checkpoint that a served copy holds, or that lies at a path.

    Every save gets a random name, which stays the same when its folder is moved or copied.

    Args:
        source: A copy from `quantize(model, checkpoint=...)`, or a module that holds one. Or the path or URL
            of a checkpoint, of an exported file, or of a file of changes, which gives the checkpoint that it
            leads to.

    Returns:
        The name, or None for a model or an export whose rows did not come from one known checkpoint.

    Raises:
        CheckpointError: The path holds none of these, or cannot be read.

    Example:
        >>> de.save("monday", model)
        >>> de.version_of(de.quantize(model, checkpoint="monday")) == de.version_of("monday")
        True
    """
    if isinstance(source, nn.Module):
        return checkpoint_of(source)
    path = locate(source)
    try:
        if _is_folder_or_missing(path):
            return CheckpointReader(path).manifest.folder.name
        record = _export_record(path)
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error}") from error
    except (zipfile.BadZipFile, ValueError, LookupError) as error:
        raise CheckpointError(f"{path} is damaged, or was not written by distembed.export") from error
    return read_changes(path).checkpoint if record is None else record.get("checkpoint")


def _is_folder_or_missing(path: Location) -> bool:
    try:
        names_in(path)
    except NotADirectoryError:
        return False
    return True


def _export_record(path: Location) -> dict[str, str] | None:
    """Returns the `distembed.json` that `export` stored in a file, or None if it is not zip or ONNX."""
    if is_onnx(path):
        return json.loads(onnx_file.read_metadata(path)[RECORD])
    with store_errors(path), path.open("rb") as file:
        if file.read(len(_ZIP_MAGIC)) != _ZIP_MAGIC:
            return None
        with zipfile.ZipFile(file) as archive:
            names = {name.rpartition("/extra/")[2]: name for name in archive.namelist()}
            return json.loads(archive.read(names[RECORD]))
