"""The inner loops of an exact top-k search by inner product. Each query keeps its best matches in a heap
whose root is the worst of them.

A match is worse than another if its score is lower, or equal with a higher id. Scores are summed in float64
and rounded to float32.
"""

import numpy as np
import torch
from numba.extending import register_jitable
from torch import Tensor

from distembed_kernels.cpu import launch, simd

Heaps = tuple[np.ndarray, np.ndarray, np.ndarray]  # scores and ids [queries, capacity]; sizes [queries]
Excluded = tuple[np.ndarray, np.ndarray]  # offsets [queries + 1]; ids, ascending for each query

_TASK_ROWS = 4096
_AHEAD = 2048  # bytes between a row's prefetch and its use
_BLOCK = 32  # scores that one vectorised test passes over


def exact_scores(queries: Tensor, rows: Tensor) -> Tensor:
    """The inner products, float32 `[queries, rows]`. Both inputs are contiguous; `queries` is float64."""
    out = torch.empty(len(queries), len(rows), dtype=torch.float32, device="cpu")
    workers = launch.thread_count(rows.numel() * len(queries) / 4)
    launch.run(_score, workers, queries.numpy(), rows.numpy(), out.numpy())
    return out


def offer(
    heaps: Heaps,
    scores: Tensor,  # [queries, rows]
    errors: Tensor | None,  # [queries] how far off `scores` may be, or None if they are exact
    queries: Tensor,  # [queries, width] float64
    rows: Tensor,  # [rows, width]
    ids: Tensor,  # [rows]
    excluded: Excluded,
) -> None:
    """Merges a chunk of `rows` into each query's top-k heap, skipping that query's `excluded` ids."""
    slack = np.zeros(len(queries), np.float32) if errors is None else errors.numpy()
    arrays = scores.numpy(), slack, errors is None, queries.numpy(), rows.numpy(), ids.numpy()
    launch.run(_offer, launch.thread_count(scores.numel() / 2), heaps, *arrays, excluded)


@register_jitable(fastmath={"reassoc"}, forceinline=True)  # so that the sum is vectorised
def _dot(queries: np.ndarray, query: int, rows: np.ndarray, row: int) -> np.float32:
    """Returns the inner product of one query and one row, summed in float64 and rounded to float32."""
    total = 0.0
    for column in range(rows.shape[1]):
        total += queries[query, column] * np.float64(rows[row, column])
    return np.float32(total)


@simd.jit
def _score(queue: np.ndarray, queries: np.ndarray, rows: np.ndarray, out: np.ndarray) -> int:
    """Worker loop of `exact_scores`: writes the inner products of all queries and rows to `out`."""
    row_bytes = rows.strides[0]
    while True:
        first = simd.next_task(queue) * _TASK_ROWS
        if first >= len(rows):
            return 0
        for row in range(first, min(first + _TASK_ROWS, len(rows))):
            for offset in range(0, row_bytes, 64):
                simd.prefetch(np.int64(rows.ctypes.data) + row * row_bytes + offset + _AHEAD)
            for query in range(len(queries)):
                out[query, row] = _dot(queries, query, rows, row)


@simd.inline
def _is_worse(score: float, id_: int, other_score: float, other_id: int) -> bool:
    """Whether a match ranks below another: it has a lower score, or an equal one and a higher id."""
    return (score < other_score) | ((score == other_score) & (id_ > other_id))


@simd.inline
def _append(scores: np.ndarray, ids: np.ndarray, size: int, score: float, id_: int) -> None:
    """Adds a match to a heap that is not full."""
    place = size
    while place and _is_worse(score, id_, scores[(place - 1) // 2], ids[(place - 1) // 2]):
        parent = (place - 1) // 2
        scores[place], ids[place], place = scores[parent], ids[parent], parent
    scores[place], ids[place] = score, id_


@simd.inline
def _replace_root(scores: np.ndarray, ids: np.ndarray, size: int, score: float, id_: int) -> None:
    """Replaces the heap's worst match with a new one, and sifts that down."""
    place = 0
    while 2 * place + 1 < size:
        child, sibling = 2 * place + 1, min(2 * place + 2, size - 1)
        child += _is_worse(scores[sibling], ids[sibling], scores[child], ids[child])
        if not _is_worse(scores[child], ids[child], score, id_):
            break
        scores[place], ids[place], place = scores[child], ids[child], child
    scores[place], ids[place] = score, id_


@simd.inline
def _any_at_least(scores: np.ndarray, start: int, threshold: float) -> bool:
    """Whether any of the `_BLOCK` scores from `start` reaches the threshold."""
    found = False
    for step in range(_BLOCK):
        found |= scores[np.uint64(start + step)] >= threshold
    return found


@simd.jit
def _offer(
    queue: np.ndarray,
    heaps: Heaps,
    scores: np.ndarray,
    errors: np.ndarray,
    exact: bool,
    queries: np.ndarray,
    rows: np.ndarray,
    ids: np.ndarray,
    excluded: Excluded,
) -> int:
    """Worker loop of `offer`: adds to each query's top-k heap the rows that beat its worst match. Unless the
    scores are `exact`, it recomputes those that come within `errors` of doing so.
    """
    count, capacity = len(ids), heaps[0].shape[1]
    blocks = (count + _BLOCK - 1) // _BLOCK
    while True:
        query = simd.next_task(queue)
        if query >= len(queries):
            return 0
        best, best_ids, size, estimates = heaps[0][query], heaps[1][query], heaps[2][query], scores[query]
        excluded_ids = excluded[1][excluded[0][query] : excluded[0][query + 1]]
        threshold = best[0] - errors[query] if size == capacity else np.float32(-np.inf)
        # Where scores rise along the table, going forwards would put every row into the heap.
        for block in range(blocks - 1, -1, -1) if estimates[-1] > estimates[0] else range(0, blocks, 1):
            start = block * _BLOCK
            if start + _BLOCK <= count and not _any_at_least(estimates, start, threshold):
                continue
            for row in range(start, min(start + _BLOCK, count)):
                id_ = ids[row]
                if estimates[row] < threshold or (
                    size == capacity and estimates[row] == threshold and id_ > best_ids[0]
                ):
                    continue
                score = estimates[row] if exact else _dot(queries, query, rows, row)
                if size == capacity and not _is_worse(best[0], best_ids[0], score, id_):
                    continue
                place = np.searchsorted(excluded_ids, id_) if len(excluded_ids) else 0
                if place < len(excluded_ids) and excluded_ids[place] == id_:
                    continue
                if size < capacity:
                    _append(best, best_ids, size, score, id_)
                    size += 1
                else:
                    _replace_root(best, best_ids, size, score, id_)
                if size == capacity:
                    threshold = best[0] - errors[query]
        heaps[2][query] = size
