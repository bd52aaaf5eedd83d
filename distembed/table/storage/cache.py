"""A shard behind a fixed-size cache on the compute device. A *slot* is a position in the cache, and the
*backing* is the store in host memory or on an SSD. A *dirty* row is newer in the cache than in the
backing."""

import os
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from distembed.errors import InputError
from distembed.table.initial import Initial
from distembed.table.storage.backing import Backing, Trade
from distembed.table.storage.media import Medium, MemoryMedium
from distembed.table.storage.rows import RowSet, state_shapes
from distembed.table.storage.slots import SlotMap
from distembed_kernels.memory import allocate_table, upload
from distembed_kernels.update.rules import Needs


@dataclass
class _Swap:
    """One exchange of rows between the cache and its backing: dirty rows leave, and missing ones arrive.

    It is recorded before anything changes and kept until all is done, and each stage can be repeated. So
    neither a failed write nor an interrupt loses a row.
    """

    leaving: np.ndarray
    records: Tensor  # of the leaving rows
    arriving: np.ndarray
    slots: np.ndarray
    # A write to a page that is not in memory first reads it. So in training, where the arriving rows will be
    # written anyway, the leaving ones take their places in the file, which halves the disk's reads.
    trades_positions: bool
    assigned: bool = False  # whether the slot map has been updated
    found: tuple[np.ndarray, Tensor] | None = None
    trade: Trade | None = None
    transferred: bool = False
    lock: threading.Lock = field(default_factory=threading.Lock)

    def transfer(self, backing: Backing) -> tuple[np.ndarray, Tensor]:
        """Reads the arriving rows from `backing` and writes the leaving ones, unless that is done already.

        Returns the indices in `arriving` of the rows that were stored, and their records.
        """
        with self.lock:
            if self.found is None:
                self.found = backing.read(self.arriving)
            if not self.transferred:
                if self.trades_positions:
                    self.trade = self.trade or backing.plan_trade(self.leaving, self.arriving[self.found[0]])
                    backing.apply_trade(self.trade)
                backing.write(self.leaving, self.records)
                self.transferred = True
            return self.found

    def try_transfer(self, backing: Backing) -> None:
        """Runs `transfer` on the prefetch thread, and ignores any error."""
        with suppress(Exception):  # whoever needs the rows tries again, and gets the error
            self.transfer(backing)


class CachedRows:
    """`Rows` for a shard on `Host` or `SSD`. `parts` has the cached weights and optimizer moments, by name.

    Rows keep their slots from one `admit` to the next, or until `mark_written`.
    """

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
        """Sets up an empty `cache` for a shard's rows, in front of the store that `open_medium` opens."""
        self._table, self._rows, self._first_column, self._open = table, rows, columns.start, open_medium
        self.parts, self._device = {"weight": cache}, cache.device
        self._lock, self._process = threading.RLock(), os.getpid()
        self._swap: _Swap | None = None
        self.changed_bits: Tensor | None = None  # always None, since `mark_written` tracks the changes
        with torch.inference_mode(False):
            self.row_ids = cache.new_zeros(len(cache), dtype=torch.int64)  # [slots]: the row in each
        self.reset(initial)

    def lock(self) -> threading.RLock:
        """Returns the lock to hold while using the cache, since even a lookup moves rows.

        In a forked process it raises `RuntimeError` if the shard is on an SSD, or if at the fork another
        thread held the lock or a prefetch was unfinished.
        """
        if self._process != os.getpid():
            # A fork copies host memory, but shares files and leaves the other threads' work half done.
            reading = self._swap is not None and not self._swap.transferred
            if self._open is not MemoryMedium or reading or not self._lock.acquire(blocking=False):
                raise RuntimeError(
                    f"the cache of table {self._table!r} belongs to the process that forked this one; "
                    "build the model here and fill it with distembed.load, or use threads"
                )
            self._lock, self._process = threading.RLock(), os.getpid()
        return self._lock

    def reset(self, initial: Initial) -> None:
        """Forgets every row, so that all read as `initial` gives them, with zero optimizer state."""
        with self.lock():
            self._initial = initial
            self._start_empty(Backing(self._open, len(self._rows), self.parts), self.parts)

    @torch.inference_mode(False)  # what it allocates is written to in later training
    def _start_empty(self, backing: Backing, parts: dict[str, Tensor]) -> None:
        """Starts afresh with an empty cache in `parts`, in front of `backing`."""
        capacity = len(parts["weight"])
        vars(self).update(  # at once, so that an interrupt leaves the old state or the new
            parts=parts,
            _backing=backing,
            _slots=SlotMap(capacity, len(self._rows)),
            fetched=0,
            _changed=None,
            _changed_slots=np.zeros(capacity, bool),
            _swap=None,
        )

    _backing: Backing
    _slots: SlotMap
    fetched: int  # rows brought in since they were last counted
    _changed: RowSet | None  # for `collect_changes`, which adds the rows of `_changed_slots`
    _changed_slots: np.ndarray
    _updated = False  # whether a step has updated rows since the last swap began

    def reset_state(self, needs: Needs) -> None:
        """Allocates zero optimizer state for `needs`, which copies every stored row to a new backing."""
        with self.lock():
            self._finish_swap()
            dirty = self._slots.dirty_slots()
            self._backing.write(self._slots.rows[dirty], self._backing.pack(self._gather(dirty)))
            weight = self.parts["weight"]
            parts = {"weight": weight}
            for part, shape in state_shapes(needs, weight.shape[1]).items():
                parts[part] = allocate_table((len(weight), *shape), torch.float32, self._device)
            backing = Backing(self._open, len(self._rows), parts)
            self._backing.copy_weights_to(backing)
            self._start_empty(backing, parts)

    def admit(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Brings the rows of int64 `ids` into the cache. Returns each id's slot, and the distinct slots.

        An id outside the shard gets -1. The caller holds the lock for as long as it uses the slots.

        Raises:
            InputError: The distinct rows do not fit in the cache.
        """
        if self._swap is not None and not self._swap.assigned:
            self._finish_swap()
        slots, distinct, missing, arriving = self._slots.access(ids, prefetching=False)
        self._slots.pin()
        if len(missing) or arriving:
            self._finish_swap()
        if len(missing):
            rows, inverse = np.unique(ids[missing], return_inverse=True)
            victims = self._slots.pick_victims(len(rows), prefetching=False)
            if len(victims) < len(rows):
                raise InputError(
                    f"table {self._table!r}: this step needs {len(rows) + len(distinct)} rows in its "
                    f"cache at once, but cache_rows is {len(self.row_ids)}"
                )
            self._begin_swap(rows, victims)
            self._finish_swap()
            slots[missing], distinct = victims[inverse], np.append(distinct, victims)
        return slots, distinct

    def rows_in(self, slots: np.ndarray) -> np.ndarray:
        """Returns the row that each of the slots holds."""
        return self._slots.rows[slots]

    def mark_written(self, slots: np.ndarray) -> None:
        """Marks the last `admit`'s distinct slots as dirty. Call it before the update writes to them."""
        self._slots.mark_written(slots)
        self._updated = True
        if self._changed is not None:
            self._changed_slots[slots] = True

    def prefetch(self, ids: np.ndarray) -> None:
        """Starts fetching, on a thread, as many of these rows as fit beside the current step's."""
        with self.lock():
            self._finish_swap()
            rows = np.unique(ids[self._slots.access(ids, prefetching=True)[2]])
            victims = self._slots.pick_victims(len(rows), prefetching=True)
            if len(victims):
                swap = self._begin_swap(rows[: len(victims)], victims)
                threading.Thread(
                    target=swap.try_transfer, args=[self._backing], name="distembed-fill"
                ).start()

    def _begin_swap(self, rows: np.ndarray, slots: np.ndarray) -> _Swap:
        """Copies the dirty rows out of `slots`, assigns those to `rows`, and returns the pending `_Swap`."""
        dirty = self._slots.dirty_slots(slots)
        if self._changed is not None:
            self._changed.add(self._slots.rows[dirty[self._changed_slots[dirty]]])
            self._changed_slots[dirty] = False
        trades_positions, self._updated = self._updated and self._open is not MemoryMedium, False
        records = self._backing.pack(self._gather(dirty))
        self._swap = swap = _Swap(self._slots.rows[dirty], records, rows, slots, trades_positions)
        self._slots.assign(rows, slots)
        swap.assigned = True
        self.fetched += len(rows)
        return swap

    def _finish_swap(self) -> None:
        """Completes any swap in progress, and copies its arriving rows into their slots."""
        if (swap := self._swap) is None:
            return
        if not swap.assigned:
            self._slots.redo_assign(swap.arriving, swap.slots)
            swap.assigned = True
        found, records = swap.transfer(self._backing)
        self._scatter(swap.slots, self._stored_or_initial(swap.arriving, found, records))
        if swap.trade is not None:
            self._slots.mark_unsaved(swap.slots[found[: swap.trade.num_pairs]])
        self.row_ids[self._on_device(swap.slots)] = self._on_device(swap.arriving)
        self._swap = None  # first: once the slots can be updated, the swap must never be repeated
        self._slots.mark_arrived(swap.slots)

    def _stored_or_initial(self, rows: np.ndarray, found: np.ndarray, records: Tensor) -> dict[str, Tensor]:
        """Returns the weights and moments of `rows` by name. `rows[found]` come from `records`, and the
        others get initial values and zero moments."""
        values = {name: part.new_zeros(len(rows), *part.shape[1:]) for name, part in self.parts.items()}
        if len(found) < len(rows):
            self._initial.fill(values["weight"], self._rows.start, self._first_column, self._on_device(rows))
        # Whole records: a strided view of pinned memory would be copied through an unpinned temporary.
        stored, indices = (
            self._backing.unpack(records.to(self._device, non_blocking=True)),
            self._on_device(found),
        )
        for name, part in stored.items():
            values[name].index_copy_(0, indices, part)
        return values

    def _on_device(self, numbers: np.ndarray) -> Tensor:
        """Returns row or slot numbers as a tensor on the cache's device."""
        return upload(numbers, self._device)

    def _gather(self, slots: np.ndarray) -> dict[str, Tensor]:
        """Returns a copy of the weights and moments in these slots, by name."""
        indices = self._on_device(slots)
        return {name: part.index_select(0, indices) for name, part in self.parts.items()}

    def _scatter(self, slots: np.ndarray, values: Mapping[str, Tensor]) -> None:
        """Writes `values`, weights or moments by name, to these slots."""
        indices = self._on_device(slots)
        for name, part in values.items():
            self.parts[name].index_copy_(0, indices, part)

    def written(self) -> Tensor:
        """Returns the rows that have been written to, ascending: those in the backing, and the dirty ones."""
        with self.lock():
            self._finish_swap()
            return torch.from_numpy(
                np.union1d(self._backing.rows(), self._slots.rows[self._slots.dirty_slots()])
            )

    def collect_changes(self) -> RowSet | None:
        """Returns the rows written since the last call, or None on the first call after a reset."""
        with self.lock():
            changed, self._changed = self._changed, None
            if changed is not None:
                changed.add(self._slots.rows[self._changed_slots])
            self._changed_slots[:] = False
            self._changed = RowSet()
            return changed

    def take(self, rows: Tensor) -> dict[str, Tensor]:
        """Returns a copy of these rows' weights and moments by name, without bringing them into the cache."""
        with self.lock():
            self._finish_swap()
            numbers = rows.contiguous().numpy()
            values = self._stored_or_initial(numbers, *self._backing.read(numbers))
            slots = self._slots.find(numbers)
            for name, part in self._gather(slots[slots >= 0]).items():
                values[name].index_copy_(0, self._on_device(np.flatnonzero(slots >= 0)), part)
            return values

    def put(self, rows: Tensor, values: Mapping[str, Tensor]) -> None:
        """Writes `values`, weights or moments by name, to these rows in the backing and in the cache."""
        with self.lock():
            self._finish_swap()
            numbers = rows.contiguous().numpy()
            if self._changed is not None:
                self._changed.add(numbers)
            whole = {} if values.keys() == self.parts.keys() else self.take(rows)
            whole |= {name: part.detach().to(self.parts[name]) for name, part in values.items()}
            self._backing.write(numbers, self._backing.pack(whole))
            slots = self._slots.find(numbers)
            cached = self._on_device(np.flatnonzero(slots >= 0))
            self._scatter(slots[slots >= 0], {name: part[cached] for name, part in whole.items()})

    def read(self, part: str, start: int, stop: int) -> Tensor:
        """Returns a copy of rows `start` to `stop` of the weight or moment named `part`."""
        return self.take(torch.from_numpy(np.arange(start, stop)))[part]

    def write(self, part: str, start: int, values: Tensor) -> None:
        """Overwrites the weight or moment named `part`, from row `start` on."""
        self.put(torch.from_numpy(np.arange(start, start + len(values))), {part: values})
