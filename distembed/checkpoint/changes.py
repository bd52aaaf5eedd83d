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
    rows: int  # in the later checkpoint; a dynamic table's capacity
    ids: Tensor  # [changed] ascending
    weight: Tensor  # [changed, columns]
    removed: Tensor  # the ids that have left a dynamic table


class Changes(NamedTuple):
    since: str  # each checkpoint is known by the name of its data folder
    checkpoint: str
    paths: list[str]  # where the two were, for messages
    tables: dict[str, TableChanges]
    dense: dict[str, Any]


def save_changes(path: PathOrUrl, checkpoint: PathOrUrl, *, since: PathOrUrl) -> None:
    """Writes one file for `apply_changes`: the rows that differ between two checkpoints, and the later one's
    dense weights. It needs one process and no model.

    Args:
        path: The file to write, as a path or URL. One that is there is replaced whole.
        checkpoint: The later checkpoint.
        since: The earlier checkpoint, which the served copy holds.

    Raises:
        CheckpointError: A checkpoint is missing or damaged, their tables differ in more than their rows, or
            the file cannot be written.

    Example:
        >>> distembed.save_changes("tuesday.changes", "tuesday", since="monday")
    """
    target = data_files.located(path)
    before, after = CheckpointReader(since), CheckpointReader(checkpoint)
    _check_comparable(before, after)
    tensors: dict[str, Tensor] = {}
    dtypes: dict[str, str] = {}

    def store(name: str, tensor: Tensor) -> str:
        while name in tensors:
            name += "'"
        tensors[name], dtypes[name] = tensor, str(tensor.dtype)
        return name

    for name, array in after.tables.items():
        compare = _dynamic_changes if array.dynamic else _fixed_changes
        for part, tensor in zip(TableChanges._fields[1:], compare(before, after, name), strict=True):
            store(f"tables/{name}/{part}", tensor)
    described = {
        "since": before.manifest.folder.name,
        "checkpoint": after.manifest.folder.name,
        "paths": [before.path.name, after.path.name],
        "tables": {name: array.shape[0] for name, array in after.tables.items()},
        "dense": {
            key: manifest.encode_value(each, f"dense/{key}", store) for key, each in after.dense().items()
        },
        "dtypes": dtypes,
    }
    metadata = {"format": FORMAT, "version": str(VERSION), "changes": json.dumps(described)}
    metadata["crc32"] = _checksum(metadata["changes"], tensors)
    try:
        with replacing(target) as file:
            file.writelines(data_files.as_safetensors(tensors, metadata))
    except OSError as error:
        raise CheckpointError(f"cannot save the changes to {path}: {error}") from error


def _check_comparable(before: CheckpointReader, after: CheckpointReader) -> None:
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


def _fixed_changes(before: CheckpointReader, after: CheckpointReader, table: str) -> tuple[Tensor, ...]:
    array, old_rows = after.table(table), before.table(table).shape[0]
    ids, weights = [_no_ids()], [after.rows(table, 0, 0)]
    for run in chunks(range(array.shape[0]), array.shape[1]):
        rows = after.rows(table, run.start, run.stop)
        old = before.rows(table, min(run.start, old_rows), min(run.stop, old_rows))
        changed = torch.ones(len(run), dtype=torch.bool, device="cpu")
        changed[: len(old)] = rows_that_differ(old, rows[: len(old)])
        ids.append(changed.nonzero()[:, 0] + run.start)
        weights.append(rows[changed])
    return torch.cat(ids), torch.cat(weights), _no_ids()


def _dynamic_changes(before: CheckpointReader, after: CheckpointReader, table: str) -> tuple[Tensor, ...]:
    """An id may be in another row now, as after a change of capacity."""
    old, new = before.table(table), after.table(table)
    old_ids, old_rows = torch.cat([_no_ids().view(2, 0), *map(torch.stack, before.held_ids(old))], 1)
    old_ids, order = old_ids.sort()
    old_rows, stays = old_rows[order], torch.zeros_like(old_ids, dtype=torch.bool)
    ids, weights = [_no_ids()], [torch.empty(0, new.shape[1], dtype=new.dtype, device="cpu")]
    for some, rows in after.held_rows(table):
        low, high = (torch.searchsorted(old_ids, some, right=right) for right in (False, True))
        changed = high == low
        places, order = old_rows[low[~changed]].sort()
        known = (~changed).nonzero()[order, 0]
        stays[low[known]] = True
        if len(known):
            box = range(int(places[0]), int(places[-1]) + 1), range(old.shape[1])
            changed[known] = rows_that_differ(before.read(old, box, rows=places), rows[known])
        ids.append(some[changed])
        weights.append(rows[changed])
    ascending, order = torch.cat(ids).sort()
    return ascending, torch.cat(weights)[order], old_ids[~stays]


def _no_ids() -> Tensor:
    return torch.empty(0, dtype=torch.int64, device="cpu")


def _checksum(described: str, tensors: Mapping[str, Tensor]) -> str:
    crc = crc32(described.encode())
    for name, tensor in sorted(tensors.items()):
        crc = crc32(json.dumps([name, data_files.stored_as(tensor.dtype, tensor.shape)]).encode(), crc)
        crc = crc32(as_bytes(tensor).numpy().data, crc)
    return str(crc)


def read_changes(path: PathOrUrl) -> Changes:
    from safetensors import SafetensorError, safe_open

    source, expected = data_files.located(path), "expected a file that distembed.save_changes wrote"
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
        return _parse(json.loads(metadata["changes"]), tensors)
    except FileNotFoundError:
        raise CheckpointError(f"{path} is missing, {expected}") from None
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error}") from error
    except (SafetensorError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise CheckpointError(f"{path} is damaged, or is no file of changes: {error}") from error


def _parse(described: dict[str, Json], tensors: dict[str, Tensor]) -> Changes:
    def fetch(name: str) -> Tensor:
        return data_files.from_stored(tensors[name], manifest.DTYPES[described["dtypes"][name]])

    tables = {
        name: TableChanges(int(rows), *(fetch(f"tables/{name}/{part}") for part in TableChanges._fields[1:]))
        for name, rows in described["tables"].items()
    }
    dense = {key: manifest.decode_value(node, fetch) for key, node in described["dense"].items()}
    return Changes(described["since"], described["checkpoint"], described["paths"], tables, dense)
