"""Notes which parts of a batch a step gives to single tables, so that later batches can be checked first."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor

from distembed._torch import version_of
from distembed.modules.single import SingleTable


class _View(NamedTuple):
    """A view of one of a batch's tensors, such as `tokens[:, :-1]`."""

    tensor: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    def of(self, tensors: Sequence[Tensor]) -> Tensor:
        """Returns the same view of another batch's `tensors`."""
        whole = tensors[self.tensor].contiguous()
        return whole.as_strided(self.shape, self.stride, int(whole.storage_offset()) + self.offset)


class SeenCall(NamedTuple):
    """A call of a single table, whose ids and offsets were views of the batch's tensors."""

    table: SingleTable
    ids: _View
    offsets: _View | None

    def check(self, tensors: Sequence[Tensor]) -> None:
        """Raises `InputError` if the table would refuse these parts of another batch's tensors."""
        self.table.check(self.ids.of(tensors), self.offsets and self.offsets.of(tensors))


@contextmanager
def noting_calls(tables: Sequence[SingleTable], tensors: Sequence[Tensor]) -> Iterator[list[SeenCall]]:
    """Yields a list that collects the calls of `tables` whose ids are views of `tensors`. Each of those
    tensors must own its memory."""
    calls: list[SeenCall] = []
    versions = list(map(version_of, tensors))

    def view(value: Any) -> _View | None:
        """Describes `value` as a view of one of `tensors`, or returns None if it is not one or that has
        changed.
        """
        for number, whole in enumerate(tensors if isinstance(value, Tensor) else ()):
            is_view = value.untyped_storage() is whole.untyped_storage() and value.dtype == whole.dtype
            if is_view and version_of(whole) == versions[number]:
                return _View(number, value.shape, value.stride(), value.storage_offset())
        return None

    def note(table: SingleTable, arguments: tuple[Any, ...]) -> None:
        """Records a table's call in `calls`, if its ids are a view of one of `tensors`."""
        if (ids := view(arguments[0])) is not None:
            calls.append(SeenCall(table, ids, view(arguments[1]) if arguments[1:] else None))

    try:
        for table in tables:
            table.on_call = note
        yield calls
    finally:
        for table in tables:
            table.on_call = None
