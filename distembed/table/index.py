"""A dynamic shard's id-to-row index. `entries` has each row's id and *score* (last step and update count, or
0 if empty), and `tags` has short hashes of the ids. `waiting` counts ids that have yet to reach
`admit_after`."""

import numpy as np
import torch
from torch import Tensor

from distembed.tables import Dynamic
from distembed_kernels.buckets import BUCKET_ROWS, tags_of
from distembed_kernels.id_index import ID, LFU, LRU, NEVER, SCORE, Index
from distembed_kernels.memory import allocate_table

_EVICT = {None: NEVER, "lru": LRU, "lfu": LFU}
_CHUNK_ROWS = 2**22


class IdIndex:
    """Maps a dynamic shard's raw ids to its rows; see `distembed_kernels.id_index`.

    Column shards of the same rows each keep an identical one. It is on the compute device, even if the rows
    are in host memory or on an SSD.
    """

    def __init__(self, rule: Dynamic, capacity: int, rows: range, device: torch.device) -> None:
        self.rule, self.capacity, self.rows = rule, capacity, rows
        self.entries = allocate_table((len(rows), 2), torch.int64, device).zero_()
        self.waiting = allocate_table((len(rows) * (rule.admit_after > 1), 2), torch.int64, device).zero_()
        self.tags = allocate_table((len(rows) + BUCKET_ROWS,), torch.int16, device).zero_()
        self.counts = torch.zeros(3, dtype=torch.int64, device=device)  # of `admit`, since `shard`
        self._collected: tuple[int, list[Tensor]] | None = None  # the clock then, and which entries were used

    @property
    def parts(self) -> dict[str, Tensor]:
        """The ids and scores by name, as int64 views `[rows]`. Call `rebuild` after writing to them."""
        parts = {"ids": self.entries[:, ID], "scores": self.entries[:, SCORE]}
        if len(self.waiting):
            parts |= {"waiting_ids": self.waiting[:, ID], "waiting_scores": self.waiting[:, SCORE]}
        return parts

    def rebuild(self, start: int = 0, stop: int | None = None) -> None:
        """Recomputes the tags of the rows from `start` to `stop`, numbered from the shard's first."""
        self._collected = None
        stop = len(self.rows) if stop is None else stop
        for first in range(start, stop, _CHUNK_ROWS):
            entries = self.entries[first : min(first + _CHUNK_ROWS, stop)]
            self.tags[first : first + len(entries)] = tags_of(entries[:, ID]) * (entries[:, SCORE] != 0)

    def clear(self) -> None:
        self._collected = None
        for part in (self.entries, self.waiting, self.tags):
            part.zero_()

    def keep_only(self, rows: Tensor) -> None:
        """Forgets all ids except those in `rows`, and the counts of all ids that are not yet admitted."""
        rows = rows.to(self.entries.device)
        kept = self.entries[rows]
        self.clear()
        self.entries[rows] = kept
        self.rebuild()

    def collect_changed_entries(self, clock: int) -> list[np.ndarray] | None:
        """Returns two arrays, the positions in `entries` and in `waiting` that steps have changed since the
        last call; or None if that is unknown. `clock` is the table's number of steps."""
        before, self._collected = self._collected, None
        scores = [each[:, SCORE] for each in (self.entries, self.waiting)]
        used, changed = [each != 0 for each in scores], None
        if before is not None:
            changed = [
                ((score >= (before[0] + 1) << 32) | (was_used != is_used)).nonzero()[:, 0].cpu().numpy()
                for score, was_used, is_used in zip(scores, before[1], used, strict=True)
            ]
        self._collected = clock, used
        return changed

    def describe(self, step: int, admit_after: int | None = None) -> Index:
        """Returns the index as the kernels take it, after `step` steps."""
        rule = self.rule
        settings = rule.ttl or 0, admit_after or rule.admit_after, _EVICT[rule.evict]
        return Index(self.entries, self.tags, self.waiting, self.capacity, self.rows.start, step, *settings)

    def rows_held(self, clock: int) -> int:
        """Counts the rows that hold an unexpired id after `clock` steps."""
        parts = self.entries[:, SCORE].split(_CHUNK_ROWS)
        return int(sum(is_held(scores, self.rule, clock).sum() for scores in parts))


def is_held(scores: Tensor, rule: Dynamic, clock: int) -> Tensor:
    """Returns a bool `[rows]`, true where a row holds an id after `clock` steps. An expired id keeps its
    score until its row is needed."""
    return scores != 0 if rule.ttl is None else (scores != 0) & (scores >> 32 > clock - rule.ttl)


def used_rows(entries: Tensor) -> Tensor:
    """Returns the positions of the non-empty rows of `IdIndex.entries` or `IdIndex.waiting`, on the CPU."""
    return entries[:, SCORE].nonzero()[:, 0].cpu()
