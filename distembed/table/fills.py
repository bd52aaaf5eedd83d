"""Initialises tables whose `weight` holds no rows, from *fills*: in-place calls such as `nn.init.normal_`.

A fill is run on a tensor without values, to find its distribution. The table then draws from that itself, so
its values do not depend on the plan.
"""

import sys
import traceback
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from distembed._torch import WrapperTensor, as_plain_tensors
from distembed.table import transfer
from distembed.table.initial import Distribution, Initial
from distembed.table.placeholder_grad import function_name
from distembed.table.table import ShardedTable

aten = torch.ops.aten
_FILLS = frozenset("normal_ uniform_ constant_ kaiming_uniform_ fill_ zero_".split())
_SIZES = frozenset(["size", "shape", "numel"])
_TRUNCATING = "_no_grad_trunc_normal_"
# Attributes of a watched parameter. They hold plain tuples, since torch pickles them with it.
_LAST_FILL, _DYNAMIC = "_distembed_fill", "_distembed_dynamic"
WHOLE_VIEWS = frozenset(["data", "detach"])


class _NotAFill(Exception):
    pass


class _Recorder(WrapperTensor):
    """A tensor with a table's shape and no values, which records the distribution of each fill."""

    fills: list[Distribution]

    @classmethod
    def of(cls, shape: tuple[int, ...], fills: list[Distribution]) -> "_Recorder":
        """Returns a tensor without storage that appends to `fills` each distribution it is filled from."""
        recorder = cls._blank(shape, torch.float32, torch.device("cpu"))
        recorder.fills = fills
        return recorder

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        own, numbers, op = args[0], args[1:], func.overloadpacket
        if op is aten.detach:
            return cls.of(own.shape, own.fills)
        if op is aten.new_empty:
            return torch.empty(*numbers)
        first, second = (*numbers, *(0.0, 1.0)[len(numbers) :])[:2]  # the defaults of both random fills
        if op is aten.normal_ and second >= 0:
            own.fills.append(Distribution.normal(first, second))
        elif op is aten.uniform_ and first <= second:
            own.fills.append(Distribution(float(first), float(second)))
        elif op in (aten.fill_, aten.zero_):
            own.fills.append(Distribution(float(first), float(first)))
        else:
            raise _NotAFill
        if (truncated := _trunc_normal_arguments()) is not None:
            raise _Truncated(truncated)
        return own


class _Truncated(Exception):
    """Ends `trunc_normal_` at its first draw, since it would go on to look at the values."""


def _trunc_normal_arguments() -> dict[str, Any] | None:
    """Returns the arguments of the `nn.init.trunc_normal_` on the call stack, if there is one."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == _TRUNCATING and frame.f_globals is vars(nn.init):
            return frame.f_locals
    return None


def distribution_of(fill: Callable[[Tensor], object], shape: tuple[int, ...]) -> Distribution | None:
    """Returns the distribution that `fill` would draw a table of this shape from, or None if it is not a
    constant, uniform or normal fill of the whole table."""
    fills: list[Distribution] = []
    try:
        with torch.no_grad():
            fill(_Recorder.of(shape, fills))
    except (_NotAFill, RuntimeError):  # torch's own, for a look at values that do not exist
        return None
    except _Truncated as stop:
        return Distribution.truncated(*(stop.args[0][name] for name in ("mean", "std", "a", "b")))
    return fills[-1] if fills else None


def intercept_fill(
    func: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    caller: FrameType,
    shape: tuple[int, int],
    on_fill: Callable[[Distribution], None],
) -> Any:
    """Handles `func` for a weight's `__torch_function__` if it is a fill, or a query that `nn.init` makes.

    A fill writes nothing, and calls `on_fill` with its distribution. Queries see the table's full `shape`.
    Returns the call's result, or `NotImplemented` for any other function.
    """
    name, weight = function_name(func), args[0] if args else kwargs["tensor"]
    in_torch_init = caller.f_globals is vars(nn.init)
    if in_torch_init and name in _SIZES:  # Xavier's and Kaiming's rules depend on them
        return func(torch.empty(shape, device="meta"), *args[1:], **kwargs)
    if in_torch_init and caller.f_code.co_name == _TRUNCATING:
        # It returns at once for a meta tensor. In older releases it transforms a uniform draw in place.
        if name not in ("is_meta", "uniform_"):
            return weight
        distribution = Distribution.truncated(*(caller.f_locals[each] for each in ("mean", "std", "a", "b")))
        if distribution is None:
            raise RuntimeError(
                "trunc_normal_ can fill this table only between bounds that centre on the mean"
            )
        on_fill(distribution)
        return True if name == "is_meta" else weight
    if name not in _FILLS:
        return NotImplemented
    settings = {key: value for key, value in kwargs.items() if key != "tensor"}
    if (distribution := distribution_of(lambda rows: func(rows, *args[1:], **settings), shape)) is None:
        return NotImplemented
    on_fill(distribution)
    return weight


def refill(table: ShardedTable, distribution: Distribution) -> None:
    """Redraws this rank's rows from `distribution`, or empties a dynamic table. It is not a collective."""
    table.initial = table.initial.drawing_from(distribution)
    with table.loading():
        for shard in table.shards:
            if shard.index is None or shard.storage.cached:
                shard.storage.reset(table.initial)
            if shard.index is not None:
                shard.index.clear()
    table.describe()
    table.mark_loaded()


def fill_row(table: ShardedTable, row: int, value: float) -> None:
    """Sets every column of one row of a fixed table to `value`."""
    transfer.write(table.shards, "weight", torch.full((1, table.placement.columns), value, device="cpu"), row)
    table.mark_loaded()


class RowToFill(WrapperTensor):
    """What `weight[row]` returns: a stand-in that can be filled, as for a padding row, but not read."""

    fill: Callable[[float], None]

    @classmethod
    def of(cls, width: int, like: Tensor, fill: Callable[[float], None]) -> "RowToFill":
        """Returns a stand-in `[width]` for one row, whose `fill_(x)` calls `fill(x)`."""
        row = cls._blank((width,), like.dtype, like.device)
        row.fill = fill
        return row

    def __repr__(self) -> str:  # type: ignore[override]
        return "A row of a sharded or dynamic table; read it with distembed.read_rows"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        row, op = args[0], func.overloadpacket
        if op is aten.detach:
            return cls.of(len(row), row, row.fill)
        if not isinstance(row, cls) or op not in (aten.fill_, aten.zero_):
            raise RuntimeError(
                f"the `weight` of a sharded or dynamic table holds no rows, so one cannot be used in {op}; "
                "use distembed.read_rows and distembed.write_rows"
            )
        row.fill(float(args[1]) if args[1:] else 0.0)
        return row


def intercept_row_access(
    name: str, args: tuple[Any, ...], fill_for: Callable[[int], Callable[[float], None] | None]
) -> Any:
    """Handles `weight[row]` and `weight[row] = number`, and returns `NotImplemented` for anything else.

    `fill_for(row)` returns the function that sets the row, or None if it cannot be set.
    """
    if name not in ("__getitem__", "__setitem__"):
        return NotImplemented
    weight, index, *value = args
    row = index[0] if isinstance(index, tuple) and index[1:] == (slice(None),) else index
    if type(row) is not int or (fill := fill_for(row)) is None:
        return NotImplemented
    if not value:
        return RowToFill.of(weight.shape[1], weight, fill)
    number = value[0]
    if isinstance(number, Tensor) and type(number) is Tensor and number.numel() and not number.any():
        number = 0.0
    return fill(float(number)) if isinstance(number, int | float) else NotImplemented


def check_padding_fill(value: float) -> None:
    """Raises `RuntimeError` unless `value` is 0, since a dynamic table's padding id has no row to fill."""
    if value:
        raise RuntimeError(f"the padding_idx of a dynamic table always reads as zero, and cannot be {value}")


class _Watched(Tensor):
    """An unsharded weight without values, or its `data`, which records its last fill for `shard` to apply.

    It is on the meta device, or belongs to a dynamic table.
    """

    parameter: Tensor

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Iterable[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        with as_plain_tensors():
            own, name = args[0] if args else kwargs.get("tensor"), function_name(func)
            if not isinstance(own, _Watched):
                return func(*args, **kwargs)
            notes, caller = vars(own.parameter), sys._getframe(1)
            dynamic = notes.get(_DYNAMIC)
            shape = (dynamic[0] if dynamic else own.shape[0]), own.shape[1]
            answer = intercept_fill(
                func, args, kwargs, caller, shape, lambda d: notes.update({_LAST_FILL: tuple(d)})
            )
            if answer is NotImplemented and dynamic:
                answer = intercept_row_access(
                    name, args, lambda row: check_padding_fill if row == dynamic[1] else None
                )
            if answer is not NotImplemented:
                return answer
            result = func(*args, **kwargs)
            for_torch = own is own.parameter and caller.f_globals.get("__name__", "").startswith("torch.")
            if name in WHOLE_VIEWS and not for_torch:  # whose state dicts and copies must be plain
                result = result.as_subclass(_Watched)
                result.parameter = own.parameter
            return result


class _WatchedParameter(_Watched, nn.Parameter):
    @property
    def parameter(self) -> Tensor:  # type: ignore[override]
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        with as_plain_tensors():
            return repr(nn.Parameter(self.data, self.requires_grad))


def is_plain(value: object) -> bool:
    """Whether `value` is an ordinary tensor or parameter, counting a parameter that `watch` has changed."""
    return type(value) in (Tensor, nn.Parameter, _WatchedParameter)


def watch(weight: Tensor, dynamic: tuple[int, int | None] | None) -> None:
    """Makes a parameter without values record its last fill, by changing its class in place.

    `dynamic` is `(num_embeddings, padding_idx)` for a dynamic table, and else None.
    """
    if type(weight) in (nn.Parameter, _WatchedParameter):
        weight.__class__ = _WatchedParameter
        vars(weight)[_DYNAMIC] = dynamic


def forget(weight: Tensor) -> None:
    """Drops the last fill that `weight` has recorded; see `watch`."""
    vars(weight).pop(_LAST_FILL, None)


def initial_of(initial: Initial, weight: Tensor) -> Initial:
    """Returns `initial`, with the distribution of the last fill that `weight` has recorded, if any."""
    last = vars(weight).get(_LAST_FILL)
    return initial if last is None else initial.drawing_from(Distribution(*last))
