"""`save_changes`, and its file: the rows that differ between two checkpoints, and the later dense weights."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from zlib_ng.zlib_ng import crc32

from distembed.checkpoint import data_files, manifest
from distembed.checkpoint.manifest import Array, Json
from distembed.checkpoint.reader import CheckpointReader
from distembed.comm.ranks import as_bytes
from distembed.errors import CheckpointError
from distembed.files import PathOrUrl, local_copy, replacing
from distembed.table.transfer import chunks, rows_that_differ

FORMAT, VERSION = "distembed changes", 1


class TableChanges(NamedTuple):
    """The rows of one table that are new, changed or gone in the later checkpoint."""

    rows: int  # the table's number of rows in the later checkpoint; a dynamic table's capacity
    ids: Tensor  # [changed] ascending
    weight: Tensor  # [changed, columns]
    removed: Tensor  # the ids that have left a dynamic table


class Changes(NamedTuple):
    """The contents of a file of changes."""

    since: str  # each checkpoint is known by the name of its data folder
    checkpoint: str
    paths: list[str]  # where the two were, for messages
    tables: dict[str, TableChanges]
    dense: dict[str, Any]


def save_changes(path: PathOrUrl, checkpoint: PathOrUrl, *, since: PathOrUrl) -> None:
    """Writes the differences between two checkpoints to one file, for `apply_changes`.

    The file has the rows that differ, the ids that have left dynamic tables, and all the later dense weights.
    One process writes it, without a model. It reads both checkpoints in chunks, and holds the changed rows in
    memory.

    Args:
        path: The file to write, as a path or URL. An existing file is replaced atomically.
        checkpoint: The later checkpoint.
        since: The earlier checkpoint, which the served copy holds. The later one need not have been saved
            with `since=`.

    Raises:
        CheckpointError: A checkpoint is missing or damaged, their tables differ in more than their rows, or
            the file cannot be written.

    Example:
        >>> de.save("monday", model)
        >>> de.write_rows(model, "item", [7], torch.ones(1, 16))
        >>> de.save("tuesday", model)
        >>> de.save_changes("tuesday.changes", "tuesday", since="monday")
    """
    target = data_files.locate_checkpoint(path)
    before, after = CheckpointReader(since), CheckpointReader(checkpoint)
    _check_comparable(before, after)
    tensors: dict[str, Tensor] = {}
    dtypes: dict[str, str] = {}

    def store(name: str, tensor: Tensor) -> str:
        """Adds a tensor to the file under a unique name, and returns that name."""
        while name in tensors:
            name += "'"
        tensors[name], dtypes[name] = tensor, str(tensor.dtype)
        return name

    for name, array in after.tables.items():
        compare = _diff_dynamic_table if array.dynamic else _diff_fixed_table
        for part, tensor in zip(TableChanges._fields[1:], compare(before, after, name), strict=True):
            store(f"tables/{name}/{part}", tensor)
    description = {
        "since": before.manifest.folder.name,
        "checkpoint": after.manifest.folder.name,
        "paths": [before.path.name, after.path.name],
        "tables": {name: array.shape[0] for name, array in after.tables.items()},
        "dense": {
            key: manifest.encode_value(each, f"dense/{key}", store) for key, each in after.dense().items()
        },
        "dtypes": dtypes,
    }
    metadata = {"format": FORMAT, "version": str(VERSION), "changes": json.dumps(description)}
    metadata["crc32"] = _checksum(metadata["changes"], tensors)
    try:
        with replacing(target) as file:
            file.writelines(data_files.as_safetensors(tensors, metadata))
    except OSError as error:
        raise CheckpointError(f"cannot save the changes to {path}: {error}") from error


def _check_comparable(before: CheckpointReader, after: CheckpointReader) -> None:
    """Raises `CheckpointError` unless both checkpoints have the same tables, each with the same width, dtype
    and kind (fixed or dynamic), and no fixed table has shrunk.
    """

    def describe(array: Array | None) -> str:
        if array is None:
            return "missing"
        return f"{'dynamic' if array.dynamic else 'fixed'}, {array.shape} {array.dtype}"

    for name in before.tables | after.tables:
        old, new = before.tables.get(name), after.tables.get(name)
        alike = (
            old
            and new
            and (old.shape[1], old.dtype, not old.dynamic) == (new.shape[1], new.dtype, not new.dynamic)
        )
        if not (old and new and alike and (new.dynamic or new.shape[0] >= old.shape[0])):
            raise CheckpointError(
                f"table {name!r} is {describe(old)} in {before.path}, but {describe(new)} in {after.path}; "
                "changes can only alter, add and evict rows, so quantise the later checkpoint instead"
            )


def _diff_fixed_table(before: CheckpointReader, after: CheckpointReader, table: str) -> tuple[Tensor, ...]:
    """Returns the ids of a fixed table's changed and added rows, their new weights, and an empty tensor."""
    array, num_old_rows = after.table(table), before.table(table).shape[0]
    ids, weights = [_no_ids()], [after.rows(table, 0, 0)]
    for run in chunks(range(array.shape[0]), array.shape[1]):
        rows = after.rows(table, run.start, run.stop)
        old = before.rows(table, min(run.start, num_old_rows), min(run.stop, num_old_rows))
        changed = torch.ones(len(run), dtype=torch.bool, device="cpu")
        changed[: len(old)] = rows_that_differ(old, rows[: len(old)])
        ids.append(changed.nonzero()[:, 0] + run.start)
        weights.append(rows[changed])
    return torch.cat(ids), torch.cat(weights), _no_ids()


def _diff_dynamic_table(before: CheckpointReader, after: CheckpointReader, table: str) -> tuple[Tensor, ...]:
    """Returns a dynamic table's changed and added ids, their new weights, and the ids that were removed.

    It compares id by id, since an id may have moved to another row.
    """
    old, new = before.table(table), after.table(table)
    old_ids, old_rows = torch.cat([_no_ids().view(2, 0), *map(torch.stack, before.held_ids(old))], 1)
    old_ids, order = old_ids.sort()
    old_rows, stays = old_rows[order], torch.zeros_like(old_ids, dtype=torch.bool)
    ids, weights = [_no_ids()], [torch.empty(0, new.shape[1], dtype=new.dtype, device="cpu")]
    for new_ids, rows in after.held_rows(table):
        low, high = (torch.searchsorted(old_ids, new_ids, right=right) for right in (False, True))
        changed = high == low
        saved_rows, order = old_rows[low[~changed]].sort()
        known = (~changed).nonzero()[order, 0]
        stays[low[known]] = True
        if len(known):
            box = range(int(saved_rows[0]), int(saved_rows[-1]) + 1), range(old.shape[1])
            changed[known] = rows_that_differ(before.read(old, box, rows=saved_rows), rows[known])
        ids.append(new_ids[changed])
        weights.append(rows[changed])
    ascending, order = torch.cat(ids).sort()
    return ascending, torch.cat(weights)[order], old_ids[~stays]


def _no_ids() -> Tensor:
    """Returns an empty int64 tensor on the CPU."""
    return torch.empty(0, dtype=torch.int64, device="cpu")


def _checksum(description: str, tensors: Mapping[str, Tensor]) -> str:
    """Returns the CRC-32 of the JSON description and of every tensor's name, dtype, shape and bytes."""
    crc = crc32(description.encode())
    for name, tensor in sorted(tensors.items()):
        crc = crc32(
            json.dumps([name, data_files.stored_dtype_and_shape(tensor.dtype, tensor.shape)]).encode(), crc
        )
        crc = crc32(as_bytes(tensor).numpy().data, crc)
    return str(crc)


def read_changes(path: PathOrUrl) -> Changes:
    """Reads a file that `save_changes` wrote. Raises `CheckpointError` if it is missing or damaged."""
    from safetensors import SafetensorError, safe_open

    source, expected = data_files.locate_checkpoint(path), "expected a file that distembed.save_changes wrote"
    if source.is_dir():
        raise CheckpointError(f"{path} is a folder, {expected}")
    try:
        with local_copy(source) as local, safe_open(local, "pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != FORMAT:
                raise CheckpointError(f"{path} is not a file that distembed.save_changes wrote")
            if metadata["version"] != str(VERSION):
                raise CheckpointError(
                    f"{path} has format version {metadata['version']}, and this distembed reads {VERSION}"
                )
            # Copies, so that what was checked stays as it is if the file is written over.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        if metadata["crc32"] != _checksum(metadata["changes"], tensors):
            raise ValueError("it does not match its checksum")
        return _parse_changes(json.loads(metadata["changes"]), tensors)
    except FileNotFoundError:
        raise CheckpointError(f"{path} is missing, {expected}") from None
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error}") from error
    except (SafetensorError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise CheckpointError(f"{path} is damaged, or is no file of changes: {error}") from error


def _parse_changes(description: dict[str, Json], tensors: dict[str, Tensor]) -> Changes:
    """Builds `Changes` from the file's JSON description and its tensors."""

    def fetch(name: str) -> Tensor:
        """Returns a tensor of the file in its original dtype."""
        return data_files.from_stored(tensors[name], manifest.DTYPES[description["dtypes"][name]])

    tables = {
        name: TableChanges(int(rows), *(fetch(f"tables/{name}/{part}") for part in TableChanges._fields[1:]))
        for name, rows in description["tables"].items()
    }
    dense = {key: manifest.decode_value(node, fetch) for key, node in description["dense"].items()}
    return Changes(description["since"], description["checkpoint"], description["paths"], tables, dense)
