"""Records which views of a batch's tensors a step passes to `de.Embedding` and the like, so that `capture`
can check the same views of a later batch before it replays the step.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor

from distembed._torch import version_of
from distembed.modules.single import SingleTable


class _View(NamedTuple):
    """A view of one of a batch's tensors, such as `tokens[:, :-1]`."""

    tensor: int  # its index among the batch's tensors
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    def apply_to(self, tensors: Sequence[Tensor]) -> Tensor:
        """Returns the same view of another batch's `tensors`."""
        whole = tensors[self.tensor].contiguous()
        return whole.as_strided(self.shape, self.stride, int(whole.storage_offset()) + self.offset)


class SeenCall(NamedTuple):
    """A call of a single table, whose ids and offsets were views of the batch's tensors."""

    table: SingleTable
    ids: _View
    offsets: _View | None

    def check(self, tensors: Sequence[Tensor]) -> None:
        """Raises `InputError` if the same views of another batch's `tensors` hold a bad id or offset."""
        self.table.check_ids(self.ids.apply_to(tensors), self.offsets and self.offsets.apply_to(tensors))


@contextmanager
def recording_calls(tables: Sequence[SingleTable], tensors: Sequence[Tensor]) -> Iterator[list[SeenCall]]:
    """A context that yields a list, and adds to it each call of `tables` whose ids are views of `tensors`.

    Each of `tensors` must own its storage.
    """
    calls: list[SeenCall] = []
    versions = list(map(version_of, tensors))

    def as_view(value: Any) -> _View | None:
        """Describes `value` as a view of one of `tensors` that is unmodified, or else returns None."""
        for number, whole in enumerate(tensors if isinstance(value, Tensor) else ()):
            is_view = value.untyped_storage() is whole.untyped_storage() and value.dtype == whole.dtype
            if is_view and version_of(whole) == versions[number]:
                return _View(number, value.shape, value.stride(), value.storage_offset())
        return None

    def record(table: SingleTable, arguments: tuple[Any, ...]) -> None:
        """Records a table's call in `calls`, if its ids are a view of one of `tensors`."""
        if (ids := as_view(arguments[0])) is not None:
            calls.append(SeenCall(table, ids, as_view(arguments[1]) if arguments[1:] else None))

    try:
        for table in tables:
            table.on_call = record
        yield calls
    finally:
        for table in tables:
            table.on_call = None
