"""A sharded table as tensors, for `state_dict` and torch's checkpoints. A `part` names one of the table's
tensors: "weight", an optimizer moment ("first" or "second"), or the ids or scores of a dynamic table's
index."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
from torch import Tensor

from distembed._torch import CheckpointedTensor, WrapperTensor, aliased_arguments, pytree
from distembed.table.index import is_held
from distembed.table.storage.rows import ResidentRows
from distembed.table.table import ShardedTable, TableShard
from distembed.table.transfer import chunks, overlap, read_shard, within, write

aten = torch.ops.aten

# A dynamic table's entries beside `weight`, and the part of the index that each is. The clock comes first,
# since only it can refuse to be written.
INDEX_ENTRIES = {
    "clock": "clock",
    "row_ids": "ids",
    "scores": "scores",
    "waiting_ids": "waiting_ids",
    "waiting_scores": "waiting_scores",
}

_HOW_TO_SAVE = (
    "use distembed.save, torch.distributed.checkpoint, or distembed.full_state_dict for whole tables. "
    "With Lightning, import DDPStrategy from distembed.lightning and give the Trainer "
    "strategy=DDPStrategy(). With Accelerate, call distembed.save(path, model, optimizer, scheduler) on "
    "every rank in place of save_state, and distembed.load in place of load_state"
)

# By shard and part: the storage behind the plain tensors that `as_tensor` has given out.
_views: "weakref.WeakKeyDictionary[TableShard, dict[str, weakref.ref[Any]]]" = weakref.WeakKeyDictionary()
_gives_plain_tensors = ContextVar("gives_plain_tensors", default=True)


def as_tensor(table: ShardedTable, part: str = "weight", ndim: int = 2) -> Tensor:
    """Returns a live view of a table's weights or of one of its moments, which has `ndim` dimensions.

    It is a plain tensor if every rank holds all of it in one piece, and else a `ShardTensor`.
    """
    placement, shards = table.placement, table.shards
    everywhere = table.sharding_ranks.size == 1
    in_one_piece = everywhere and len(shards) == 1 and isinstance(shards[0].storage, ResidentRows)
    if in_one_piece and _gives_plain_tensors.get():
        return _plain_view(shards[0], part)
    shape, dtype = (placement.rows, placement.columns), table.dtype if part == "weight" else torch.float32
    return ShardTensor(_Share(table.name, part, shape[:ndim], dtype, table.ranks.device, shards, everywhere))


@torch.inference_mode(False)  # the user may write to it later
def _plain_view(shard: TableShard, part: str) -> Tensor:
    """Returns an ordinary tensor that aliases a shard's `part`, and registers it for `poll_live_views`.

    Writes through NumPy, `.data` or a collective leave no trace. So the view gets a storage object of its own
    over the same memory, which lives exactly as long as the user has any way to write.
    """
    values, views = shard.storage.parts[part], _views.setdefault(shard, {})
    storage = views[part]() if part in views else None
    if storage is None or storage.data_ptr() != values.untyped_storage().data_ptr():
        storage = values.untyped_storage()[:]
        views[part] = weakref.ref(storage)
    return values.new_empty(0).set_(storage, values.storage_offset(), values.shape, values.stride())


def poll_live_views(shard: TableShard) -> bool:
    """Whether the user has held a writable `_plain_view` of the shard at any time since the last call."""
    views = _views.get(shard, {})
    _views[shard] = {part: storage for part, storage in views.items() if storage() is not None}
    return bool(views)


@contextmanager
def without_plain_views() -> Iterator[None]:
    """Makes `as_tensor` return only `ShardTensor`s. The library's own calls of `state_dict()` use it, since a
    plain view makes the next incremental save compare rows."""
    token = _gives_plain_tensors.set(False)
    try:
        yield
    finally:
        _gives_plain_tensors.reset(token)


def prepare_copy(table: ShardedTable, part: str, ndim: int, value: object) -> Callable[[], None]:
    """Checks `value`, and returns a function that copies it into the table's `part`, of `ndim` dimensions.

    Raises `ValueError` unless `value` has all the rows that this rank holds.
    """
    shape = (table.placement.rows, table.placement.columns)[:ndim]
    write_rows = _prepare_copy(table.shards, part, shape, value)

    def copy() -> None:
        write_rows()
        if part == "weight" and not _is_live_view(table, value):
            table.mark_loaded()

    return copy


def index_entries(table: ShardedTable) -> dict[str, "ShardTensor"]:
    """Returns live views of a dynamic table's ids, scores and step count by name; `{}` for a fixed table.

    They are never plain tensors, since a load in place must also update the index's hash tags.
    """
    if table.dynamic is None:
        return {}
    placement, device = table.placement, table.ranks.device
    everywhere = table.sharding_ranks.size == 1
    clock: Any = _Clock(table)
    clocks = [TableShard(table.name, 0, range(2), range(1), clock)]
    shares = {"clock": _Share(table.name, "clock", (2,), torch.int64, device, clocks, True, table)}
    storages: list[Any] = [_Index(table, shard) for shard in table.shards]
    shards = [replace(shard, storage=each) for shard, each in zip(table.shards, storages, strict=True)]
    for name, part in INDEX_ENTRIES.items():
        if name != "clock" and (table.dynamic.admit_after > 1 or not name.startswith("waiting")):
            shape = (placement.rows,)
            shares[name] = _Share(table.name, part, shape, torch.int64, device, shards, everywhere, table)
    return {name: ShardTensor(share) for name, share in shares.items()}


def prepare_index_copy(table: ShardedTable, name: str, value: object) -> Callable[[], None]:
    """Checks `value`, and returns a function that copies it into the entry `name` of `index_entries`."""
    share = index_entries(table)[name].share
    if isinstance(value, ShardTensor) and value.share.view_of is table and value.share.part == share.part:
        return lambda: None
    if isinstance(value, Tensor) and value.dtype != torch.int64:
        raise ValueError(f"found {value.dtype}, expected torch.int64: a cast would change the ids")
    return _prepare_copy(share.shards, share.part, share.shape, value)


@dataclass
class _Index:
    """Gives a shard's index the `read` and `write` of `Rows`, so that a `ShardTensor` can view it."""

    table: ShardedTable
    shard: TableShard

    def read(self, part: str, start: int, stop: int) -> Tensor:
        """Returns one part of the shard's id index, for the rows from `start` to `stop`."""
        assert self.shard.index is not None
        return self.shard.index.parts[part][start:stop].contiguous()

    def write(self, part: str, start: int, values: Tensor) -> None:
        """Overwrites one part of the shard's id index from row `start` on, and updates the row count."""
        table, index, span = self.table, self.shard.index, slice(start, start + len(values))
        assert index is not None
        if values.dtype != torch.int64:
            raise ValueError(f"the index of table {table.name!r} was given {values.dtype}, expected int64")
        before = is_held(index.parts["scores"][span], index.rule, table.clock).sum()
        if part == "ids" and (reassigned := table.set.reassigned_rows.setdefault(self.shard, [])) is not None:
            reassigned.append(start + (index.parts[part][span].cpu() != values.cpu()).nonzero().view(-1))
        index.parts[part][span].copy_(values)
        index.rebuild(span.start, span.stop)
        if self.shard.counts_rows:
            after = is_held(index.parts["scores"][span], index.rule, table.clock).sum()
            table.rows_loaded += int(after - before)
        table.set.mark_changed()


@dataclass
class _Clock:
    """Gives a dynamic table's `[steps taken, ttl or 0]` the `read` and `write` of `Rows`, so that a
    `ShardTensor` can view it. Together the two say which rows have expired."""

    table: ShardedTable

    def read(self, part: str, start: int, stop: int) -> Tensor:
        """Returns the table's `[steps, ttl]`, with 0 for no `ttl`. The arguments are not used."""
        return torch.tensor([self.table.clock, self._ttl() or 0], device=self.table.ranks.device)

    def write(self, part: str, start: int, values: Tensor) -> None:
        """Sets the step count from `[steps, ttl]`. Raises `ValueError` if `steps` is out of range, or if the
        table's own `ttl` is longer and would revive expired rows."""
        (steps, ttl), own = values.tolist(), self._ttl()
        if not 0 <= steps < 2**31:
            raise ValueError(f"the clock of table {self.table.name!r} is {steps}, expected a count of steps")
        if ttl and (own is None or own > ttl):
            raise ValueError(
                f"table {self.table.name!r} had ttl={ttl}, so ttl={own} would bring back rows that have "
                "expired; change the rule with distembed.save and distembed.load"
            )
        with self.table.loading():
            self.table.clock = steps
        self.table.set.mark_changed()

    def _ttl(self) -> int | None:
        assert self.table.dynamic is not None
        return self.table.dynamic.ttl


def _is_live_view(table: ShardedTable, value: Any) -> bool:
    """Whether `value` is a view of this table's own weights."""
    if isinstance(value, ShardTensor):
        return value.share.shards is table.shards
    return any(shard.storage.parts["weight"].data_ptr() == value.data_ptr() for shard in table.shards)


def _prepare_copy(
    shards: list[TableShard], part: str, shape: tuple[int, ...], value: Any
) -> Callable[[], None]:
    """Returns a function that copies `value` into these shards. Raises `ValueError` unless it covers them."""
    if type(value) not in (Tensor, torch.nn.Parameter, ShardTensor) or value.is_meta or value.is_sparse:
        found = "a tensor with no dense values" if type(value) is Tensor else f"a {type(value).__name__}"
        raise ValueError(f"found {found}, expected a whole tensor or a sharded model's own entry")
    if value.shape != shape:
        raise ValueError(f"found the shape {tuple(value.shape)}, expected {shape}")
    if not isinstance(value, ShardTensor):
        return lambda: write(shards, part, value.detach())
    source = value.share
    if source.shards is shards and source.part == part:
        return lambda: None
    for shard in shards:
        # The cells of a plan do not overlap, and those of one row block all have its row-wise state.
        met = {
            (overlap(each.rows, shard.rows), overlap(each.columns, shard.columns) if shape[1:] else range(1))
            for each in source.shards
        }
        held = sum(len(rows) * len(columns) for rows, columns in met)
        if held != len(shard.rows) * (len(shard.columns) if shape[1:] else 1):
            raise ValueError(
                "it was taken on another rank or under another plan, and lacks rows that this rank holds; "
                "reshard with distembed.save and distembed.load, or with torch.distributed.checkpoint"
            )

    def copy() -> None:
        for corner, shard, rows in source.row_chunks():
            write(shards, part, read_shard(shard, source.part, rows), *corner)

    return copy


@dataclass
class _Copied:
    """Gives a plain tensor the `read` and `write` of `Rows`, as the storage of a copied shard."""

    values: Tensor

    def read(self, part: str, start: int, stop: int) -> Tensor:
        return self.values[start:stop]

    def write(self, part: str, start: int, values: Tensor) -> None:
        self.values[start : start + len(values)] = values


@dataclass
class _Share:
    """The data behind a `ShardTensor`: this rank's shards of one of a table's tensors."""

    table: str
    part: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    shards: list[TableShard]
    whole: bool  # on every rank
    view_of: ShardedTable | None = None  # the table, for a live view of its index

    def row_chunks(self) -> Iterator[tuple[tuple[int, ...], TableShard, range]]:
        """Yields `(offsets in the whole tensor, shard, row range)` for each chunk of each shard's rows."""
        for shard in self.shards:
            for rows in chunks(shard.rows, len(shard.columns) if self.shape[1:] else 1):
                yield (rows.start, shard.columns.start)[: len(self.shape)], shard, rows

    def shape_of(self, shard: TableShard, rows: range) -> tuple[int, ...]:
        """Returns the shape of these rows of a shard: `[rows, columns]`, or `[rows]` in a 1-D tensor."""
        return (len(rows), len(shard.columns))[: len(self.shape)]

    def new_like(self, make: Any, dtype: Any = None, device: Any = None, **_: Any) -> "_Share":
        """Returns a share of the same layout, with new storage from `make`, such as `torch.zeros`."""
        dtype, device, shards = dtype or self.dtype, torch.device(device or self.device), []
        for shard in self.shards:
            storage: Any = _Copied(make(self.shape_of(shard, shard.rows), dtype=dtype, device=device))
            shards.append(replace(shard, storage=storage))
        return replace(self, dtype=dtype, device=device, shards=shards, view_of=None)

    def copy(self, **options: Any) -> "_Share":
        twin = self.new_like(torch.empty, **options)
        for old, new in zip(self.shards, twin.shards, strict=True):
            for rows in chunks(old.rows, len(old.columns)):
                new.storage.write(self.part, within(rows, old.rows).start, read_shard(old, self.part, rows))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Share":
        """Copies the share to the CPU. Only `async_save` gets here, as it stages a tensor's attributes."""
        return self.copy(device="cpu")

    def gather(self, action: str) -> Tensor:
        """Assembles the whole tensor. Raises `RuntimeError`, naming `action`, if other ranks hold some."""
        if not self.whole:
            raise RuntimeError(
                f"table {self.table!r} is spread over the ranks, so one rank cannot {action}; {_HOW_TO_SAVE}"
            )
        out = torch.empty(self.shape, dtype=self.dtype, device=self.device)
        for corner, shard, rows in self.row_chunks():
            values = read_shard(shard, self.part, rows)
            out[tuple(slice(at, at + size) for at, size in zip(corner, values.shape, strict=True))] = values
        return out


class ShardTensor(CheckpointedTensor):
    """A tensor with the whole table's shape and this rank's rows. It can be copied, loaded into, and saved by
    torch.distributed.checkpoint; anything else needs the whole table on this rank."""

    share: _Share

    def __new__(cls, share: _Share) -> "ShardTensor":
        """Makes a tensor with the whole shape and no storage, backed by this rank's `share` of the values."""
        tensor = cls._blank(share.shape, share.dtype, share.device)
        tensor.share = share
        return tensor

    def __repr__(self) -> str:  # type: ignore[override]
        share = self.share
        return (
            f"ShardTensor({share.part} of {share.table!r}, {share.shape}, {len(share.shards)} shard(s) here)"
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> "ShardTensor":
        return ShardTensor(self.share.copy())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.share.gather("pickle or torch.save it").__reduce_ex__(protocol)

    def untyped_storage(self) -> NoReturn:
        """Raises `RuntimeError` with advice on saving, since safetensors calls this first."""
        raise RuntimeError(
            f"table {self.share.table!r} is not one block of memory, so it cannot be written as one; "
            f"{_HOW_TO_SAVE}"
        )

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        op, kwargs = func.overloadpacket, kwargs or {}
        if isinstance(args[0], ShardTensor):
            share = args[0].share
            if op in (aten.detach, aten.alias):
                return ShardTensor(replace(share))
            if op in (aten.to, aten.contiguous):  # which arrive whole only in inference mode
                return func.decompose(*args, **kwargs)
            if op in (aten.clone, aten._to_copy):
                return ShardTensor(share.copy(**kwargs))
            if op is aten.zeros_like:
                return ShardTensor(share.new_like(torch.zeros, **kwargs))
            if op is aten.empty_like or (op is aten.new_empty and tuple(args[1]) in ((), share.shape)):
                return ShardTensor(share.new_like(torch.empty, **kwargs))
            if op is aten.copy_:
                _prepare_copy(share.shards, share.part, share.shape, args[1])()
                return args[0]
        # A write to the gathered copy, or to a view of it, would be lost.
        for value in aliased_arguments(func, args, kwargs):
            if isinstance(value, ShardTensor):
                raise RuntimeError(
                    f"table {value.share.table!r} is not one block of memory, so {op} cannot view or "
                    "change it; use distembed.full_state_dict and distembed.load_full_state_dict"
                )
        args, kwargs = pytree.tree_map_only(
            ShardTensor, lambda t: t.share.gather(f"run {op} on it"), (args, kwargs)
        )
        return func(*args, **kwargs)

    def _rectangles(self) -> dict[tuple[int, ...], tuple[int, ...]]:
        return {corner: self.share.shape_of(shard, rows) for corner, shard, rows in self.share.row_chunks()}

    def _rectangle(self, corner: tuple[int, ...], loading: bool) -> Tensor:
        share = self.share
        shard, rows = next((shard, rows) for at, shard, rows in share.row_chunks() if at == corner)
        if loading:
            return _Window(share, corner, share.shape_of(shard, rows))
        return read_shard(shard, share.part, rows)


class _Window(WrapperTensor):
    """A write-only view of a rectangle of a table, which torch.distributed.checkpoint narrows and copies
    into. Writes go straight to the shards' storage, so cached rows load in place."""

    share: _Share
    corner: tuple[int, ...]

    def __new__(cls, share: _Share, corner: tuple[int, ...], shape: tuple[int, ...]) -> "_Window":
        """Makes a tensor without storage that stands for the rectangle of `share` at `corner`."""
        window = cls._blank(shape, share.dtype, share.device)
        window.share, window.corner = share, corner
        return window

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        window = args[0]
        if func is aten.copy_.default and isinstance(window, _Window):
            write(window.share.shards, window.share.part, args[1], *window.corner)
            return window
        if func not in (aten.detach.default, aten.narrow.default, aten.slice.Tensor):
            raise RuntimeError(
                f"a table's shard can only be narrowed and copied into while loading, not {func}"
            )
        view = func(torch.empty(window.shape, device="meta"), *args[1:], **(kwargs or {}))
        moved = (
            divmod(view.storage_offset(), window.shape[1]) if window.dim() == 2 else [view.storage_offset()]
        )
        return _Window(window.share, tuple(map(sum, zip(window.corner, moved, strict=True))), view.shape)
