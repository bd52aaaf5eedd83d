"""The exact search behind `top_k`: finds the rows with the largest inner product (*score*) with each query.
The rows arrive in chunks on several ranks, and are scored a *tile*, a batch of rows, at a time.

A float32 matrix product rounds a score differently from one shape to the next, so it only picks candidates,
which are then scored in float64. Equal rows thus tie wherever they lie, and no plan changes the result.
"""

import math
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from distembed.comm.ranks import Ranks
from distembed.errors import InputError
from distembed_kernels.memory import upload
from distembed_kernels.registry import backend

QUERIES_PER_TILE = 512
FEW_QUERIES = 6  # up to this many, a CPU is faster with every score in float64 than with candidates
CPU_TILE, ACCELERATOR_TILE = 2**19, 2**25  # scores at a time; an accelerator's host waits for each tile

Chunk = tuple[Tensor, Tensor]  # ids, and their rows


class Matches(NamedTuple):
    """Pairs of a query and an id, with their scores."""

    queries: Tensor  # [pairs] the query's number
    ids: Tensor  # [pairs]
    scores: Tensor  # [pairs]

    def select(self, index: Tensor) -> "Matches":
        """Returns the pairs that an index or a mask selects."""
        return Matches(*(each[index] for each in self))


def search(
    table: str,
    rounds: Iterable[Iterable[Chunk]],
    ranks: Ranks,
    queries: Tensor,  # [queries, dim], float32 and finite
    k: int,
    excluded: Tensor,  # [pairs, 2]: a query's number, ascending, and an id
) -> tuple[Tensor, Tensor]:
    """Returns the `k` best scores and ids, both `[queries, k]`, for this rank's queries. A collective.

    Each of `rounds` has chunks `(ids, rows)` of this rank's rows. All ranks must have the same number of
    rounds, and between them see each row once. Every rank scores all ranks' queries, and sends the best to
    each query's rank. If too few rows remain, the result is padded with -inf and -1.
    """
    call = f"top_k of table {table!r}"
    counts = ranks.all_gather_number(len(queries), call).tolist()
    largest_k = int(ranks.all_gather_number(k, call).max())
    first = sum(counts[: ranks.rank])
    every_query = ranks.all_gather(queries.flatten(), call).view(-1, queries.shape[1])
    numbers = ranks.all_gather(excluded[:, 0] + first, call)
    excluded_ids = ranks.all_gather(excluded[:, 1].contiguous(), call)

    searches: list[_SortingSearch | _HeapSearch] = []
    on_host = queries.is_cpu and backend(queries.device) == "numba"
    for start in range(0, len(every_query) if largest_k else 0, QUERIES_PER_TILE):
        stop = start + QUERIES_PER_TILE
        here = (numbers >= start) & (numbers < stop)
        exclusions = _Exclusions(numbers[here] - start, excluded_ids[here])
        searches.append(
            (_HeapSearch if on_host else _SortingSearch)(
                every_query[start:stop], start, largest_k, exclusions
            )
        )
    in_float64 = on_host and len(every_query) <= FEW_QUERIES
    for chunks in rounds:
        with ranks.together(call):
            for ids, rows in chunks:
                for tile in _split_into_tiles(table, ids, rows, len(every_query), in_float64):
                    for each in searches:
                        each.add(tile)

    found = _concatenated([_no_matches(queries.device), *(each.result() for each in searches)])
    by_query = found.queries.bincount(minlength=len(every_query)).cpu()
    send = [int(each.sum()) for each in by_query.split(counts)]
    ones = [1] * ranks.size
    receive = ranks.all_to_all(upload(send, queries.device), ones, ones, call).tolist()
    mine = Matches(*(ranks.all_to_all(each, send, receive, call) for each in found))
    best, standings = _top_per_query(mine, k)
    scores = queries.new_full((len(queries), k), -torch.inf)
    ids = torch.full_like(scores, -1, dtype=torch.int64)
    scores[best.queries - first, standings], ids[best.queries - first, standings] = best.scores, best.ids
    return scores, ids


class _Tile:
    """A batch of a table's rows that are scored together, as float32, with their ids.

    With `in_float64`, every score is computed in float64 straight away, and no candidates are picked first.
    """

    def __init__(self, table: str, ids: Tensor, rows: Tensor, in_float64: bool) -> None:
        self._table, self.ids, self.rows, self.in_float64 = table, ids, rows.float(), in_float64

    @cached_property
    def magnitude(self) -> float:
        """The largest absolute value in the rows. Raises `InputError` if one is not finite."""
        magnitude = float(torch.stack(self.rows.aminmax()).abs().max())
        if not math.isfinite(magnitude):
            bad = int(self.ids[~self.rows.isfinite().all(1)][0])
            raise InputError(
                f"table {self._table!r}: the row of id {bad} is not finite, so it cannot be ranked"
            )
        return magnitude


def _split_into_tiles(
    table: str, ids: Tensor, rows: Tensor, num_queries: int, in_float64: bool
) -> Iterator[_Tile]:
    """Cuts a chunk of `ids` and `rows` into tiles whose scores fit a fixed budget of memory."""
    budget = CPU_TILE if rows.is_cpu else ACCELERATOR_TILE
    # Rows that are read only once need not fit the cache.
    read_once = in_float64 and rows.dtype == torch.float32 and rows.is_contiguous()
    step = max(1, budget // max(min(num_queries, QUERIES_PER_TILE), 1 if read_once else rows.shape[1]))
    for start in range(0, len(ids), step):
        yield _Tile(table, ids[start : start + step], rows[start : start + step], in_float64)


class _Float32Scorer:
    """Scores tiles against `queries` `[queries, width]` in float32, with a bound on the rounding errors."""

    def __init__(self, queries: Tensor) -> None:
        self._queries = queries
        self._sums = queries.abs().sum(1)  # times a row's largest magnitude, this bounds a score
        self._largest_sum, self._error = float(self._sums.max()), _relative_error(queries)

    def check_finite(self, tile: _Tile) -> None:
        """Raises `InputError` if a row of the tile is not finite, or a score could overflow float32."""
        if self._largest_sum * tile.magnitude > torch.finfo(torch.float32).max:
            raise InputError("top_k: the queries and rows are so large that a score could overflow float32")

    def score(self, tile: _Tile) -> tuple[Tensor, Tensor]:
        """Returns the scores `[queries, rows]`, and a bound `[queries]` on their errors."""
        self.check_finite(tile)
        rough = tile.rows.new_empty(len(self._queries), len(tile.rows))
        torch.mm(self._queries, tile.rows.T, out=rough)  # autocast leaves a call with `out` alone
        return rough, self._sums * (tile.magnitude * self._error)


class _Exclusions:
    """The set of (query, id) pairs to leave out, for one group of queries."""

    def __init__(self, queries: Tensor, ids: Tensor) -> None:
        """Indexes the excluded pairs, in which query number `queries[i]` must not match `ids[i]`."""
        self._ids, positions = ids.unique(return_inverse=True)
        self._pairs = (positions * QUERIES_PER_TILE + queries).unique()
        self.counts = (self._pairs % QUERIES_PER_TILE).bincount(minlength=QUERIES_PER_TILE)

    def by_query(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns `(offsets, ids)`: query `i` excludes the sorted `ids[offsets[i]:offsets[i + 1]]`."""
        order = (self._pairs % QUERIES_PER_TILE).argsort(stable=True)
        ids = self._ids[self._pairs[order] // QUERIES_PER_TILE]
        return np.pad(self.counts.cumsum(0).numpy(), (1, 0)), ids.numpy()

    def remove_from(self, matches: Matches) -> Matches:
        """Returns the matches that are not excluded."""
        if not len(self._ids):
            return matches
        positions, listed = _find_sorted(self._ids, matches.ids)
        _, paired = _find_sorted(self._pairs, positions * QUERIES_PER_TILE + matches.queries)
        return matches.select(~(listed & paired))


def _find_sorted(ascending: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the position of each wanted value in `ascending`, and whether it is really there."""
    positions = torch.searchsorted(ascending, wanted).clamp_(max=len(ascending) - 1)
    return positions, ascending[positions] == wanted


class _HeapSearch:
    """Keeps the `k` best matches so far for a group of queries, on a CPU, in a heap for each query."""

    def __init__(self, queries: Tensor, first_query: int, k: int, exclusions: _Exclusions) -> None:
        """Starts with empty heaps. `first_query` is the number of the group's first query among all."""
        self._queries, self._first, self._k = queries.double().contiguous(), first_query, k
        self._scorer, self._excluded, self._rows_seen = _Float32Scorer(queries), exclusions.by_query(), 0
        self._scores = np.empty((len(queries), 0), np.float32)
        self._ids, self._sizes = np.empty((len(queries), 0), np.int64), np.zeros(len(queries), np.int64)

    def add(self, tile: _Tile) -> None:
        """Scores a tile, and pushes the rows that are among a query's best `k` onto its heap."""
        from distembed_kernels.host.top_k import exact_scores, offer

        rows, errors = tile.rows.contiguous(), None
        if tile.in_float64:  # one pass over the rows, where a bound on the errors would take a second
            scores = exact_scores(self._queries, rows)
            if not math.isfinite(scores.sum()):
                self._scorer.check_finite(tile)
        else:
            scores, errors = self._scorer.score(tile)
        self._grow_heaps(len(rows))
        heaps = self._scores, self._ids, self._sizes
        offer(heaps, scores, errors, self._queries, rows, tile.ids.contiguous(), self._excluded)

    def _grow_heaps(self, num_new_rows: int) -> None:
        """Grows the heaps for more rows, up to `k`. They start small, as `k` may exceed the row count."""
        self._rows_seen += num_new_rows
        if self._scores.shape[1] < min(self._k, self._rows_seen):
            more = (0, 0), (0, min(self._k, 2 * self._rows_seen) - self._scores.shape[1])
            self._scores, self._ids = np.pad(self._scores, more), np.pad(self._ids, more)

    def result(self) -> Matches:
        """Returns each query's best matches, grouped by query."""
        held = np.arange(self._scores.shape[1]) < self._sizes[:, None]
        fields = held.nonzero()[0] + self._first, self._ids[held], self._scores[held]
        return Matches(*map(torch.from_numpy, fields))


class _SortingSearch:
    """Keeps the `k` best matches so far for a group of queries, on any device, by sorting now and then."""

    def __init__(self, queries: Tensor, first_query: int, k: int, exclusions: _Exclusions) -> None:
        """Starts with no matches. `first_query` is the number of the group's first query among all."""
        self._queries, self._first, self._k, self._exclusions = queries, first_query, k, exclusions
        self._scorer = _Float32Scorer(queries)
        self._found, self._unsorted = [_no_matches(queries.device)], 0
        # The match to beat: each query's k-th, as of the last sort.
        self._last_score = queries.new_full((len(queries),), -torch.inf)
        self._last_id = torch.zeros_like(self._last_score, dtype=torch.int64)

    def add(self, tile: _Tile) -> None:
        """Scores a tile, and keeps the pairs that beat their query's present k-th match."""
        ids, rows = tile.ids, tile.rows
        queries, positions = self._candidates(ids, *self._scorer.score(tile))
        if not len(queries):
            return
        new = Matches(queries, ids[positions], self._exact_scores(queries, rows, positions))
        last_score, last_id = self._last_score[queries], self._last_id[queries]
        new = new.select((new.scores > last_score) | ((new.scores == last_score) & (new.ids < last_id)))
        self._found.append(self._exclusions.remove_from(new))
        self._unsorted += len(self._found[-1].ids)
        if 2 * self._unsorted >= self._k * len(self._queries):
            self._keep_top_k()

    def result(self) -> Matches:
        """Returns each query's best matches, grouped by query."""
        best = self._keep_top_k()
        return best._replace(queries=best.queries + self._first)

    def _candidates(self, ids: Tensor, float32_scores: Tensor, error: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the query and row indices of the pairs that may beat their query's k-th best match.

        `float32_scores` are a tile's, `[queries, rows]`, and `error` `[queries]` bounds their rounding
        errors.
        """
        threshold, top = self._last_score - error, float32_scores.amax(1)
        live = ((top > threshold) | ((top == threshold) & (ids.min() < self._last_id))).nonzero()[:, 0]
        float32_scores, threshold = float32_scores.index_select(0, live), threshold[live]
        passed = float32_scores >= threshold[:, None]
        if passed.count_nonzero() > 2 * self._k * len(live):  # too many; use the tile's own k-th too
            needed = self._exclusions.counts[live] + self._k
            tops = float32_scores.topk(min(int(needed.max()), len(ids))).values
            tile_threshold = tops.gather(1, needed.clamp(max=len(ids))[:, None] - 1)
            passed &= float32_scores >= tile_threshold - 2 * error[live, None]
        queries, positions = passed.nonzero().unbind(1)
        return live[queries], positions

    def _exact_scores(self, query_indices: Tensor, rows: Tensor, row_indices: Tensor) -> Tensor:
        """Scores each query `query_indices[i]` with `rows[row_indices[i]]` in float64. Returns float32."""
        if len(query_indices) * rows.shape[1] > len(self._queries) * len(rows):  # the whole tile is less work
            return (self._queries.double() @ rows.double().T)[query_indices, row_indices].float()
        pairs = self._queries.index_select(0, query_indices).double().mul_(rows.index_select(0, row_indices))
        return pairs.sum(1).float()

    def _keep_top_k(self) -> Matches:
        """Keeps only each query's best `k` matches, notes its k-th best, and returns the matches."""
        best, standings = _top_per_query(_concatenated(self._found), self._k)
        self._found, self._unsorted = [best], 0
        last = best.select(standings == self._k - 1)
        self._last_score[last.queries], self._last_id[last.queries] = last.scores, last.ids
        return best


def _relative_error(queries: Tensor) -> float:
    """Returns a bound on a float32 inner product's error, relative to the sum of its terms' magnitudes."""
    settings = torch.backends.mkldnn if queries.is_cpu else torch.backends.cuda
    inputs = 0 if settings.matmul.fp32_precision in ("none", "ieee") else 2**-6  # TF32 or bfloat16
    return inputs + (queries.shape[1] + 2) * 2**-23


def _top_per_query(matches: Matches, k: int) -> tuple[Matches, Tensor]:
    """Returns each query's `k` best matches, sorted by query and best first, and each one's position from 0.

    Of equal scores, the lower id comes first.
    """
    order = matches.ids.argsort(stable=True)
    order = order[matches.scores[order].argsort(descending=True, stable=True)]
    queries, by_query = matches.queries[order].sort(stable=True)
    standings = torch.arange(len(order), device=order.device) - torch.searchsorted(queries, queries)
    return matches.select(order[by_query[standings < k]]), standings[standings < k]


def _concatenated(matches: list[Matches]) -> Matches:
    return Matches(*(torch.cat(each) for each in zip(*matches, strict=True)))


def _no_matches(device: torch.device) -> Matches:
    nothing = torch.empty(0, dtype=torch.int64, device=device)
    return Matches(nothing, nothing, nothing.float())
