"""Reads, writes and searches a table's rows by id, in any kind of model or a checkpoint."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn
from upath import UPath

from distembed.checkpoint.reader import CheckpointReader
from distembed.errors import InputError
from distembed.files import PathOrUrl
from distembed.inference.collection import QuantizedCollection
from distembed.inference.gate import read_lock
from distembed.inference.packed_rows import PackedRows
from distembed.jagged import JaggedTensor
from distembed.jagged.padding import checked_offsets
from distembed.modules.collection import TableCollection
from distembed.modules.rows import TrainableRows
from distembed.modules.wrapped import ranks_of
from distembed.search import search
from distembed.table.transfer import chunks
from distembed.tables import TableConfig, find_collections

Ids = Tensor | np.ndarray | Sequence[int]
Rows = Tensor | np.ndarray | Sequence[Sequence[float]]


@torch.no_grad()
def read_rows(model: nn.Module, table: str, ids: Ids) -> Tensor:
    """Returns the rows of some ids. Every rank calls it, with ids of its own or none.

    Args:
        model: A sharded, unsharded or quantised model.
        table: The table's name.
        ids: `[n]` integers, as a tensor on any device, an array or a list.

    Returns:
        Float32 `[n, embedding_dim]`, on the table's device and with no gradient. An id that has no row in a
        dynamic table, or that was pruned, reads as zeros.

    Raises:
        InputError: On every rank, for an unknown table, a wrong shape or an id outside a fixed table.

    Example:
        >>> de.read_rows(model, "item", [7, 42]).shape
        torch.Size([2, 16])
    """
    with read_lock(model):
        with _open_table(model, table, "read_rows") as source:
            checked = _checked_ids(source.config, ids)
        return source.read(checked)


@torch.no_grad()
def write_rows(model: nn.Module, table: str, ids: Ids, rows: Rows) -> None:
    """Overwrites the rows of some ids. Every rank calls it, with ids of its own or none.

    The rows' state in a `distembed.optim` optimizer is zeroed; a torch optimizer's is left alone. For a
    repeated id, the first one from the lowest rank wins.

    A dynamic table admits the ids at once, whatever `admit_after` is, and counts that as an update in the
    last step. While all its ids fit in `num_embeddings` it loses no row, and raises if an id's bucket is
    full; so give it twice as many rows as you write. Beyond that it evicts by its rule, but never a row that
    was written since the last step.

    Args:
        model: A sharded model, or for a fixed table also an unsharded one.
        table: The table's name.
        ids: `[n]` integers, as a tensor on any device, an array or a list.
        rows: `[n, embedding_dim]` numbers, in any of those forms.

    Raises:
        InputError: On every rank and with nothing changed, for an unknown or quantised table, a wrong shape,
            an id outside a fixed table, a value too large for the table's dtype, or ids that find no room.

    Example:
        >>> de.write_rows(model, "item", [7], torch.full((1, 16), 0.5))
        >>> de.read_rows(model, "item", [7])[0, :2]
        tensor([0.5000, 0.5000])
    """
    with _open_table(model, table, "write_rows") as target:
        if not isinstance(target, TrainableRows):
            raise InputError(
                f"table {table!r} is quantised; write to the trained model and quantise it again"
            )
        if target.sharded:
            target.sharded.check_not_half_updated()
        elif target.config.dynamic:
            raise InputError(
                f"the dynamic table {table!r} has no rows until it is sharded; call distembed.shard"
            )
        checked = _checked_ids(target.config, ids)
        values = _checked_rows(target, len(checked), rows)
    target.write(checked, values)


def iter_rows(source: nn.Module | PathOrUrl, table: str) -> Iterator[tuple[Tensor, Tensor]]:
    """Iterates over all rows of a table, in chunks of up to 32 MiB. Each row comes once, in any order.

    Args:
        source: A checkpoint's path or URL, which one process can read alone. Or any model; every rank then
            makes the call, gets every chunk, and must take the same number of chunks.
        table: The table's name.

    Returns:
        An iterator of int64 ids `[n]` and float32 rows `[n, embedding_dim]`, on the CPU.

    Raises:
        InputError: The model has no such table.
        CheckpointError: The checkpoint is damaged, or has no such table.

    Example:
        >>> sum(len(ids) for ids, rows in de.iter_rows(model, "item"))
        1000
    """
    if isinstance(source, str | os.PathLike | UPath):
        found = CheckpointReader(source).held_rows(table)
    else:
        with _open_table(source, table, "iter_rows") as held:
            if isinstance(held, TrainableRows) and held.sharded:
                held.sharded.check_not_half_updated()
        found = held.chunks()
    return ((ids, rows.float()) for ids, rows in found)


@torch.no_grad()
def top_k(
    model: nn.Module, table: str, queries: Rows, k: int, *, exclude: JaggedTensor | None = None
) -> tuple[Tensor, Tensor]:
    """Finds the rows with the largest inner products with each query. The search is exact.

    Every rank calls it, with its own queries and `k`, or with no queries. Scores are summed in float64, so
    equal rows tie, and neither the plan, autocast nor TF32 changes the order.

    Args:
        model: A sharded, unsharded or quantised model.
        table: The name of a fixed or dynamic table.
        queries: `[queries, embedding_dim]`.
        k: How many rows to find for each query.
        exclude: A bag of ids to leave out for each query.

    Returns:
        Float32 scores and int64 ids, both `[queries, k]`, on the table's device and with no gradient. The
        best comes first, and of equal scores the lower id. Where fewer than `k` rows are left, the rest have
        the score `-inf` and the id -1.

    Raises:
        InputError: On every rank, for a query or a row that is not finite, a wrong shape, or an excluded id
            outside a fixed table.

    Example:
        >>> de.write_rows(model, "item", [7, 42], torch.tensor([[1.0], [2.0]]).expand(2, 16))
        >>> de.top_k(model, "item", torch.ones(1, 16), k=2)
        (tensor([[32., 16.]]), tensor([[42,  7]]))
    """
    with read_lock(model):
        with _open_table(model, table, "top_k") as source:
            if isinstance(source, TrainableRows) and source.sharded:
                source.sharded.check_not_half_updated()
            if isinstance(k, bool) or not isinstance(k, int | np.integer) or not 0 <= k < 2**31:
                raise InputError(f"table {table!r}: k is {k!r}, expected an integer with 0 <= k < 2**31")
            checked = _checked_queries(source.config, queries).to(source.device)
            excluded = _excluded_pairs(source.config, exclude, len(checked)).to(source.device)
        rounds, ranks = source.split_among_ranks()
        return search(table, rounds, ranks, checked, int(k), excluded)


@contextmanager
def _open_table(model: nn.Module, table: str, call: str) -> Iterator[TrainableRows | PackedRows]:
    """Yields an object that reads and writes the table's rows. `call` names the public function that asks.

    A collective. It raises `InputError` if the ranks differ in `call` or `table`. Unless the table is
    quantised, an error in the block on any rank is raised on all.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"{call} was given a {type(model).__name__}, expected a torch.nn.Module")
    ranks = ranks_of(model)
    calls = ranks.all_gather_json(f"{call} of table {table!r}", call)
    for rank, other in enumerate(calls):
        if other != calls[0]:
            raise InputError(f"rank 0 calls {calls[0]}, but rank {rank} calls {other}")
    config, holder = _find_table(model, table)
    if isinstance(holder, QuantizedCollection):
        yield PackedRows(holder, config)
        return
    with ranks.together(call):
        yield TrainableRows(config, holder, ranks)


def _find_table(model: nn.Module, table: str) -> tuple[TableConfig, nn.Module]:
    """Returns a table's config, with its module or else the quantised collection that holds it."""
    names: dict[str, None] = {}
    found: dict[int, tuple[TableConfig, nn.Module]] = {}
    for collection in find_collections(model).values():
        for config in collection.configs:
            names[config.name] = None
            if config.name != table:
                continue
            if isinstance(collection, QuantizedCollection):
                found[id(PackedRows(collection, config).packed)] = config, collection
            elif isinstance(collection, TableCollection):
                module = collection.tables[table]
                if module.weight.is_meta:
                    raise InputError(f"table {table!r} is on the meta device; call distembed.shard first")
                found[id(module.weight)] = config, module
    if not found:
        raise InputError(f"the model has no table {table!r}; it has {list(names)}")
    if len(found) > 1:
        raise InputError(f"two tables are named {table!r}; pass the collection that holds the one you mean")
    return next(iter(found.values()))


def _as_tensor(table: str, name: str, values: Ids | Rows) -> Tensor:
    """Converts the argument called `name` to a plain tensor, or raises `InputError`."""
    if not isinstance(values, Tensor):
        try:
            values = torch.from_numpy(np.require(values, requirements=["C", "W"]))
        except (TypeError, ValueError) as error:
            raise InputError(f"table {table!r}: {name} is not an array of numbers: {error}") from error
    if type(values) not in (Tensor, nn.Parameter) or values.is_meta or values.layout != torch.strided:
        raise InputError(f"table {table!r}: {name} is not a plain tensor with values")
    return values.detach()


def _checked_ids(config: TableConfig, ids: Ids) -> Tensor:
    """Returns the ids as int64 on the CPU, or raises `InputError` if they do not suit the table."""
    name, given = config.name, _as_tensor(config.name, "ids", ids)
    integers = not (given.is_floating_point() or given.is_complex() or given.dtype == torch.bool)
    if given.dim() != 1 or (len(given) and not integers):
        raise InputError(
            f"table {name!r}: ids is {given.dtype} of shape {tuple(given.shape)}, expected 1-D integers"
        )
    checked = given.to("cpu", torch.int64).contiguous()
    if given.dtype == torch.uint64 and (checked < 0).any():
        raise InputError(f"table {name!r}: an id is 2**63 or more, expected int64; view the ids as that")
    if not config.dynamic and (outside := (checked < 0) | (checked >= config.num_embeddings)).any():
        raise InputError(
            f"table {name!r}: id {int(checked[outside][0])} is outside the table, expected "
            f"0 <= id < {config.num_embeddings}"
        )
    return checked


def _checked_rows(target: TrainableRows, num_rows: int, rows: Rows) -> Tensor:
    """Returns `rows` as a tensor, or raises `InputError` for a wrong shape or a value that would overflow."""
    name, shape = target.config.name, (num_rows, target.config.embedding_dim)
    given = _as_tensor(name, "rows", rows)
    if not num_rows and given.shape == (0,):  # an empty list
        given = given.view(shape)
    if given.shape != shape or given.is_complex():
        raise InputError(
            f"table {name!r}: rows is {given.dtype} of shape {tuple(given.shape)}, expected real numbers of "
            f"shape {shape}: a row for each id"
        )
    for run in chunks(range(num_rows), shape[1]) if given.dtype != target.dtype else ():
        some = given[run.start : run.stop]
        if (lost := some.to(target.dtype).isinf() & some.isfinite()).any():
            raise InputError(
                f"table {name!r}: rows holds {some[lost][0].item()}, too large for {target.dtype}"
            )
    return given


def _checked_queries(config: TableConfig, queries: Rows) -> Tensor:
    """Returns the queries as float32, or raises `InputError` unless they are finite and fit the table."""
    name, width = config.name, config.embedding_dim
    given = _as_tensor(name, "queries", queries)
    if given.shape == (0,):  # an empty list
        given = given.view(0, width)
    if given.shape[1:] != (width,) or given.is_complex():
        raise InputError(
            f"table {name!r}: queries is {given.dtype} of shape {tuple(given.shape)}, expected real numbers "
            f"of shape (queries, {width})"
        )
    checked = given.float()
    if len(bad := (~checked.isfinite().all(1)).nonzero()):
        raise InputError(f"table {name!r}: query {int(bad[0])} is not finite in float32")
    return checked


def _excluded_pairs(config: TableConfig, exclude: JaggedTensor | None, num_queries: int) -> Tensor:
    """Checks `exclude`, a bag of ids for each query, and returns it as `(query, id)` pairs, `[pairs, 2]`."""
    if exclude is None:
        return torch.empty(0, 2, dtype=torch.int64, device="cpu")
    if not hasattr(exclude, "to_padded_dense"):  # TorchRec's will do too
        raise InputError(f"exclude is a {type(exclude).__name__}, expected a JaggedTensor")
    offsets = checked_offsets(exclude.offsets().cpu(), len(exclude.values()))
    lengths = offsets.diff()
    if len(lengths) != num_queries:
        raise InputError(
            f"exclude has {len(lengths)} bags, expected one for each of the {num_queries} queries"
        )
    start, stop = offsets[[0, -1]].tolist() if num_queries else (0, 0)
    ids = _checked_ids(config, exclude.values()[start:stop])
    return torch.stack([torch.repeat_interleave(lengths), ids], 1)
