"""The search behind `top_k`: each query's largest inner products, among rows that come in chunks.

A float32 product of matrices rounds a pair's score differently from one shape to the next, so it only picks
candidates. Those are scored again in float64. Equal rows then tie wherever they lie, and no plan changes
the result.
"""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from distembed.comm.ranks import Ranks
from distembed.errors import InputError
from distembed_kernels.memory import upload

QUERIES_PER_TILE = 512
CPU_TILE, ACCELERATOR_TILE = 2**19, 2**25  # scores at a time; an accelerator's host waits for each tile

Chunk = tuple[Tensor, Tensor]  # ids, and their rows


class Matches(NamedTuple):
    """Pairs of a query and an id."""

    queries: Tensor  # [pairs] the query's number
    ids: Tensor  # [pairs]
    scores: Tensor  # [pairs]

    def at(self, index: Tensor) -> "Matches":
        return Matches(*(each[index] for each in self))


def search(
    table: str,
    rounds: Iterable[Iterable[Chunk]],
    ranks: Ranks,
    queries: Tensor,  # [queries, dim], float32 and finite
    k: int,
    excluded: Tensor,  # [pairs, 2]: a query's number, ascending, and an id
) -> tuple[Tensor, Tensor]:
    """A collective. The ranks have as many `rounds` as each other, and between them see each row once."""
    call = f"top_k of table {table!r}"
    counts = ranks.all_gather_number(len(queries), call).tolist()
    largest_k = int(ranks.all_gather_number(k, call).max())
    first = sum(counts[: ranks.rank])
    every_query = ranks.all_gather(queries.flatten(), call).view(-1, queries.shape[1])
    numbers = ranks.all_gather(excluded[:, 0] + first, call)
    excluded_ids = ranks.all_gather(excluded[:, 1].contiguous(), call)

    searches = []
    for start in range(0, len(every_query) if largest_k else 0, QUERIES_PER_TILE):
        stop = start + QUERIES_PER_TILE
        here = (numbers >= start) & (numbers < stop)
        exclusions = _Exclusions(numbers[here] - start, excluded_ids[here])
        searches.append(_Search(every_query[start:stop], start, largest_k, exclusions))
    for chunks in rounds:
        with ranks.together(call):
            for ids, rows in chunks:
                for tile in _tiles(table, ids, rows, len(every_query)):
                    for each in searches:
                        each.add(*tile)

    found = _joined([_no_matches(queries.device), *(each.result() for each in searches)])
    by_query = found.queries.bincount(minlength=len(every_query)).cpu()
    send = [int(each.sum()) for each in by_query.split(counts)]
    ones = [1] * ranks.size
    receive = ranks.all_to_all(upload(send, queries.device), ones, ones, call).tolist()
    mine = Matches(*(ranks.all_to_all(each, send, receive, call) for each in found))
    best, places = _best(mine, k)
    scores = queries.new_full((len(queries), k), -torch.inf)
    ids = torch.full_like(scores, -1, dtype=torch.int64)
    scores[best.queries - first, places], ids[best.queries - first, places] = best.scores, best.ids
    return scores, ids


def _tiles(table: str, ids: Tensor, rows: Tensor, queries: int) -> Iterator[tuple[Tensor, Tensor, float]]:
    """Ids, their rows as float32, and the largest magnitude in those."""
    budget = CPU_TILE if rows.is_cpu else ACCELERATOR_TILE
    step = max(1, budget // max(min(queries, QUERIES_PER_TILE), rows.shape[1]))
    for start in range(0, len(ids), step):
        some_ids, some_rows = ids[start : start + step], rows[start : start + step].float()
        magnitude = float(torch.stack(some_rows.aminmax()).abs().max())
        if not math.isfinite(magnitude):
            bad = int(some_ids[~some_rows.isfinite().all(1)][0])
            raise InputError(f"table {table!r}: the row of id {bad} is not finite, so it cannot be ranked")
        yield some_ids, some_rows, magnitude


class _Exclusions:
    def __init__(self, queries: Tensor, ids: Tensor) -> None:
        self._ids, positions = ids.unique(return_inverse=True)
        self._pairs = (positions * QUERIES_PER_TILE + queries).unique()
        self.counts = (self._pairs % QUERIES_PER_TILE).bincount(minlength=QUERIES_PER_TILE)

    def remove_from(self, matches: Matches) -> Matches:
        if not len(self._ids):
            return matches
        positions, listed = _find_sorted(self._ids, matches.ids)
        _, paired = _find_sorted(self._pairs, positions * QUERIES_PER_TILE + matches.queries)
        return matches.at(~(listed & paired))


def _find_sorted(ascending: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    """Each one's position, and whether it is there."""
    positions = torch.searchsorted(ascending, wanted).clamp_(max=len(ascending) - 1)
    return positions, ascending[positions] == wanted


class _Search:
    """The best matches so far of some queries, which are numbered from `first`."""

    def __init__(self, queries: Tensor, first: int, k: int, exclusions: _Exclusions) -> None:
        self._queries, self._first, self._k, self._exclusions = queries, first, k, exclusions
        self._sums = queries.abs().sum(1)  # times a row's largest magnitude, this bounds a score
        self._largest_sum = float(self._sums.max())
        self._error = _relative_error(queries)
        self._found, self._unsorted = [_no_matches(queries.device)], 0
        # The match to beat: each query's k-th, as of the last sort.
        self._last_score = queries.new_full((len(queries),), -torch.inf)
        self._last_id = torch.zeros_like(self._last_score, dtype=torch.int64)

    def add(self, ids: Tensor, rows: Tensor, magnitude: float) -> None:
        if self._largest_sum * magnitude > torch.finfo(torch.float32).max:
            raise InputError("top_k: the queries and rows are so large that a score could overflow float32")
        queries, positions = self._candidates(ids, rows, self._sums * (magnitude * self._error))
        if not len(queries):
            return
        new = Matches(queries, ids[positions], self._exact_scores(queries, rows, positions))
        last_score, last_id = self._last_score[queries], self._last_id[queries]
        new = new.at((new.scores > last_score) | ((new.scores == last_score) & (new.ids < last_id)))
        self._found.append(self._exclusions.remove_from(new))
        self._unsorted += len(self._found[-1].ids)
        if 2 * self._unsorted >= self._k * len(self._queries):
            self._sort()

    def result(self) -> Matches:
        best = self._sort()
        return best._replace(queries=best.queries + self._first)

    def _candidates(self, ids: Tensor, rows: Tensor, error: Tensor) -> tuple[Tensor, Tensor]:
        """The queries and rows of the pairs that may beat a k-th match, given each query's `error`."""
        rough = rows.new_empty(len(self._queries), len(rows))
        torch.mm(self._queries, rows.T, out=rough)  # autocast leaves a call with `out` alone
        bar, top = self._last_score - error, rough.amax(1)
        live = ((top > bar) | ((top == bar) & (ids.min() < self._last_id))).nonzero()[:, 0]
        rough, bar = rough.index_select(0, live), bar[live]
        passed = rough >= bar[:, None]
        if passed.count_nonzero() > 2 * self._k * len(live):  # too many, so let the tile set a bar too
            needed = self._exclusions.counts[live] + self._k
            tops = rough.topk(min(int(needed.max()), len(rows))).values
            own_bar = tops.gather(1, needed.clamp(max=len(rows))[:, None] - 1)
            passed &= rough >= own_bar - 2 * error[live, None]
        queries, positions = passed.nonzero().unbind(1)
        return live[queries], positions

    def _exact_scores(self, queries: Tensor, rows: Tensor, positions: Tensor) -> Tensor:
        if len(queries) * rows.shape[1] > len(self._queries) * len(rows):  # the whole tile is less work
            return (self._queries.double() @ rows.double().T)[queries, positions].float()
        pairs = self._queries.index_select(0, queries).double().mul_(rows.index_select(0, positions))
        return pairs.sum(1).float()

    def _sort(self) -> Matches:
        best, places = _best(_joined(self._found), self._k)
        self._found, self._unsorted = [best], 0
        last = best.at(places == self._k - 1)
        self._last_score[last.queries], self._last_id[last.queries] = last.scores, last.ids
        return best


def _relative_error(queries: Tensor) -> float:
    """Bounds the error of a float32 inner product, over the sum of its terms' magnitudes."""
    settings = torch.backends.mkldnn if queries.is_cpu else torch.backends.cuda
    inputs = 0 if settings.matmul.fp32_precision in ("none", "ieee") else 2**-6  # TF32 or bfloat16
    return inputs + (queries.shape[1] + 2) * 2**-23


def _best(matches: Matches, k: int) -> tuple[Matches, Tensor]:
    """Each query's first `k`, by query and then best first; and each one's place among its query's."""
    order = matches.ids.argsort(stable=True)
    order = order[matches.scores[order].argsort(descending=True, stable=True)]
    queries, by_query = matches.queries[order].sort(stable=True)
    places = torch.arange(len(order), device=order.device) - torch.searchsorted(queries, queries)
    return matches.at(order[by_query[places < k]]), places[places < k]


def _joined(parts: list[Matches]) -> Matches:
    return Matches(*(torch.cat(each) for each in zip(*parts, strict=True)))


def _no_matches(device: torch.device) -> Matches:
    nothing = torch.empty(0, dtype=torch.int64, device=device)
    return Matches(nothing, nothing, nothing.float())
