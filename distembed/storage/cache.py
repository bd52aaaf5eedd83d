"""A shard behind a fixed-size cache on the compute device. The usual kernels run on the cache's slots."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from distembed.errors import InputError
from distembed.storage.backing import Backing
from distembed.storage.initial import Initial
from distembed.storage.media import Medium
from distembed.storage.rows import state_shapes
from distembed.storage.slots import Slots
from distembed_kernels.memory import allocate, upload
from distembed_kernels.update.rules import Needs

_Found = tuple[np.ndarray, dict[str, Tensor]]


@dataclass
class _Swap:
    """Rows on their way out and in. It is kept until it has succeeded, so a failed write loses nothing."""

    leaving: np.ndarray
    values: dict[str, Tensor]
    arriving: np.ndarray
    slots: np.ndarray
    future: "Future[_Found] | None" = None

    def run(self, backing: Backing) -> _Found:
        backing.write(self.leaving, self.values)
        return backing.read(self.arriving)


class CachedRows:
    """See `Rows`. No slot is pinned between calls: a lookup and its update each ask for their rows anew."""

    cached = True

    def __init__(
        self,
        table: str,
        rows: range,
        columns: range,
        cache: Tensor,  # [slots, columns], uninitialised
        initial: Initial,
        open_medium: Callable[[int, int], Medium],
    ) -> None:
        self._table, self._rows, self._first_column, self._open = table, rows, columns.start, open_medium
        self.parts, self._device = {"weight": cache}, cache.device
        self.reset(initial)

    def __getstate__(self) -> dict[str, object]:
        self._finish()
        return vars(self)

    def reset(self, initial: Initial) -> None:
        self._initial = initial
        self._empty(Backing(self._open, len(self._rows), self.parts))

    @torch.inference_mode(False)  # what it allocates is written to in later training
    def _empty(self, backing: Backing) -> None:
        capacity = len(self.parts["weight"])
        self._backing, self._slots = backing, Slots(capacity, len(self._rows))
        self.row_ids = torch.zeros(capacity, dtype=torch.int64, device=self._device)  # each slot's row
        self.fetched = 0  # rows brought in since the owner last counted them
        self._swap: _Swap | None = None

    def reset_state(self, needs: Needs) -> None:
        self._finish()
        dirty = self._slots.dirty()
        self._backing.write(self._slots.rows[dirty], self._gather(dirty))
        weight = self.parts["weight"]
        parts = {"weight": weight}
        for part, shape in state_shapes(needs, weight.shape[1]).items():
            parts[part] = allocate((len(weight), *shape), torch.float32, self._device)
        backing = Backing(self._open, len(self._rows), parts)
        self._backing.copy_weights_to(backing)
        self.parts = parts
        self._empty(backing)

    def admit(self, ids: np.ndarray, writing: bool) -> np.ndarray:
        """Brings in the rows of int64 `ids`, and returns their slots; -1 for a bad id."""
        slots, missing, waiting = self._slots.use(ids, writing)
        if len(missing) or waiting:
            self._finish()
        rows = np.unique(ids[missing])
        if len(rows):
            victims = self._slots.victims(len(rows), early=False)
            if len(victims) < len(rows):
                raise InputError(
                    f"table {self._table!r}: this step needs {len(rows) + self._slots.in_use()} rows in its "
                    f"cache at once, but cache_rows is {len(self.row_ids)}"
                )
            self._begin(rows, victims, writing)
            self._finish()
        return slots

    def prefetch(self, ids: np.ndarray) -> None:
        """Starts fetching in the background as many of these rows as fit beside the current step's."""
        self._finish()
        _, missing, _ = self._slots.use(ids, writing=False)
        rows = np.unique(ids[missing])
        victims = self._slots.victims(len(rows), early=True)
        if len(victims):
            swap = self._begin(rows[: len(victims)], victims, writing=False)
            worker = ThreadPoolExecutor(1, "distembed-fill")
            swap.future = worker.submit(swap.run, self._backing)
            worker.shutdown(wait=False)

    def _begin(self, rows: np.ndarray, slots: np.ndarray, writing: bool) -> _Swap:
        dirty = self._slots.dirty(slots)
        values = {part: values.cpu() for part, values in self._gather(dirty).items()}
        self._swap = _Swap(self._slots.rows[dirty], values, rows, slots)
        self._slots.assign(rows, slots, writing)
        self.fetched += len(rows)
        return self._swap

    def _finish(self) -> None:
        if (swap := self._swap) is None:
            return
        future, swap.future = swap.future, None
        found = swap.run(self._backing) if future is None or future.exception() else future.result()
        self._scatter(swap.slots, self._complete(swap.arriving, *found))
        self.row_ids[self._index(swap.slots)] = self._index(swap.arriving)
        self._slots.arrived(swap.slots)
        self._swap = None

    def _complete(self, rows: np.ndarray, found: np.ndarray, stored: dict[str, Tensor]) -> dict[str, Tensor]:
        """Every part of `rows`: stored values where there are some, and initial ones elsewhere."""
        values = {name: part.new_zeros(len(rows), *part.shape[1:]) for name, part in self.parts.items()}
        if len(found) < len(rows):
            self._initial.fill(values["weight"], self._rows.start, self._first_column, self._index(rows))
        for name, part in stored.items():
            values[name].index_copy_(0, self._index(found), part.to(self._device, non_blocking=True))
        return values

    def _index(self, numbers: np.ndarray) -> Tensor:
        return upload(numbers, self._device)

    def _gather(self, slots: np.ndarray) -> dict[str, Tensor]:
        return {name: part.index_select(0, self._index(slots)) for name, part in self.parts.items()}

    def _scatter(self, slots: np.ndarray, values: Mapping[str, Tensor]) -> None:
        for name, part in values.items():
            self.parts[name].index_copy_(0, self._index(slots), part)

    def written(self) -> Tensor:
        self._finish()
        return torch.from_numpy(np.union1d(self._backing.rows(), self._slots.rows[self._slots.dirty()]))

    def take(self, rows: Tensor) -> dict[str, Tensor]:
        self._finish()
        numbers = rows.contiguous().numpy()
        values = self._complete(numbers, *self._backing.read(numbers))
        slots = self._slots.find(numbers)
        for name, part in self._gather(slots[slots >= 0]).items():
            values[name].index_copy_(0, self._index(np.flatnonzero(slots >= 0)), part)
        return values

    def put(self, rows: Tensor, values: Mapping[str, Tensor]) -> None:
        self._finish()
        numbers = rows.contiguous().numpy()
        whole = {} if values.keys() == self.parts.keys() else self.take(rows)
        whole |= {name: part.detach().to(self.parts[name]) for name, part in values.items()}
        self._backing.write(numbers, whole)
        slots = self._slots.find(numbers)
        cached = self._index(np.flatnonzero(slots >= 0))
        self._scatter(slots[slots >= 0], {name: part[cached] for name, part in whole.items()})

    def read(self, part: str, start: int, stop: int) -> Tensor:
        return self.take(torch.from_numpy(np.arange(start, stop)))[part]

    def write(self, part: str, start: int, values: Tensor) -> None:
        self.put(torch.from_numpy(np.arange(start, start + len(values))), {part: values})
