"""Arguments for every op, chosen to reach each of its kernels' paths.

Tensors are to be copied to the device. NumPy arrays stand for the tensors that an op takes on the CPU.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from distembed.inference.shared_modules import pack
from distembed_kernels import packed, panels
from distembed_kernels.blocks import sum_blocks
from distembed_kernels.buckets import BUCKET_ROWS, buckets_of, tags_of
from distembed_kernels.check_batch import check_batch
from distembed_kernels.gradient_norm import gradient_norm
from distembed_kernels.header import write_header
from distembed_kernels.id_address import addresses, first_positions
from distembed_kernels.id_index import LFU, LRU, admit, find
from distembed_kernels.id_index import reference as index_reference
from distembed_kernels.initial import initialise
from distembed_kernels.lookup import lookup
from distembed_kernels.new_rows import NO_INITIAL, add_initial, dot_initial, initial_line, reset_rows
from distembed_kernels.packed import formats
from distembed_kernels.remap import hashing, remap_array, remap_hash
from distembed_kernels.route import route
from distembed_kernels.segments import DTYPES
from distembed_kernels.shared_linear import shared_linear
from distembed_kernels.shared_lookup import shared_lookup
from distembed_kernels.unique import unique
from distembed_kernels.update import rules, update
from distembed_kernels.weight_grad import weight_grad

Call = tuple[Any, tuple[Any, ...]]  # an op and its arguments

_HYPER = rules.Hyper(lr=0.1, l2=0.01, decay=0.01, eps=1e-3, keep1=0.9, take1=0.1, keep2=0.9, eta=0.1)
_ROWS = 500
_NORM_ORDER = 2.0


class _Bags(NamedTuple):
    ids: Tensor
    offsets: Tensor
    weights: Tensor | None
    segments: np.ndarray
    size: int


def calls(batch: int) -> Iterator[Call]:
    """Draws from torch's generator."""
    yield from _training(batch)
    yield from _routing(batch)
    yield from _dynamic(batch)
    yield from _serving(batch)


def defined(op: Any, results: Any) -> Any:
    """The part of an op's results that its contract fixes. The rest may differ between backends and runs."""
    if op is check_batch:
        return *results[:2], results[2][0], results[2].any()
    if op is unique:
        return results[0][: results[2][-1]], *results[1:3]
    if op is route:
        ids, lengths, offsets, origins = results
        return ids[: offsets[-1]], lengths, offsets, origins[: offsets[-1]]
    if op is admit:  # any one occurrence of a new id may be marked
        rows, fresh, counts = results
        return rows, rows[fresh != 0].sort().values, counts
    if op is gradient_norm:
        return torch.linalg.vector_norm(results, _NORM_ORDER)
    return results


def _bags(
    widths: Sequence[int], batch: int, dtype: torch.dtype = torch.int64, weighted: bool = True
) -> _Bags:
    """A feature per table, means among them, with a long bag, a hot id and some ids out of range."""
    lengths = torch.randint(0, 6, (len(widths) * batch,))
    lengths[0] = 300 + batch
    offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
    ids = torch.randint(-1, _ROWS + 1, (int(offsets[-1]),)) % (min(batch * 4, _ROWS) + 1)
    ids[::3], ids[1::50], ids[2::50] = 7, -1, _ROWS
    edges = np.cumsum([0, *widths])
    segments = np.array([(t, t * batch, batch, edges[t], edges[-1], t % 2) for t in range(len(widths))])
    weights = torch.randn(len(ids)) if weighted else None
    return _Bags(ids.to(dtype), offsets.to(dtype), weights, segments, batch * int(edges[-1]))


def _update(
    tables: list[Tensor], bags: _Bags, rule: int, sums: Tensor | None = None, measure: int = 0
) -> Call:
    needs = rules.NEEDS[rule]
    firsts = [torch.randn(table.shape) for table in tables if needs.first]
    shapes = [table.shape[:1] if needs.row_second else table.shape for table in tables]
    seconds = [torch.rand(shape) + 0.5 for shape in shapes if needs.second or needs.row_second]
    hyper = np.array([_HYPER] * len(tables), np.float32)
    places = np.array(
        [(t, 0, 0, table.shape[1], -1 if sums is None else 0) for t, table in enumerate(tables)]
    )
    grad = torch.randn(bags.size)
    return update, (tables, firsts, seconds, *bags[:4], grad, rule, hyper, places, [], sums, measure, [])


def _training(batch: int) -> Iterator[Call]:
    float32, float16, bfloat16 = DTYPES
    for shapes, dtype, count in (
        ([(128, float32), (16, float32), (64, bfloat16), (128, float16)], torch.int64, batch),
        ([(1, float32), (10, float32), (2100, float32)], torch.int32, max(batch // 16, 1)),
    ):
        tables = [torch.randn(_ROWS, width).to(kind) for width, kind in shapes]
        bags = _bags([width for width, _ in shapes], count, dtype, weighted=dtype == torch.int64)
        yield lookup, (tables, *bags)
        steps = torch.arange(len(bags.offsets), dtype=dtype)
        yield lookup, (tables, bags.ids[: len(steps) - 1], steps, None, *bags[3:])
        yield weight_grad, (tables, bags.ids, bags.offsets, bags.segments, torch.randn(bags.size))
        yield _update(tables, bags, rules.ROWWISE_ADAGRAD)
    tables, bags = [torch.randn(_ROWS, 32)], _bags([32], batch)
    for rule in rules.NEEDS:
        yield _update(tables, bags, rule)
    for measure in (1, 2, 0):  # of rows cut by columns
        yield _update(tables, bags, rules.ROWWISE_LAMB, torch.rand(_ROWS, 3) + 2000, measure)
    yield gradient_norm, (*bags[:4], [_ROWS], [32], torch.randn(bags.size), _NORM_ORDER, [])
    for dtype in DTYPES:
        yield initialise, (torch.empty(batch, 36, dtype=dtype), -(2**40), 2**33, None, 3, -0.1, 0.2)


def _routing(batch: int) -> Iterator[Call]:
    ids, offsets, _, segments, _ = _bags([1, 1], batch)
    lengths, faults = offsets.diff(), torch.zeros(2, dtype=torch.int64)
    for cuts in (lengths, None), (None, offsets), (lengths.flip(0).int(), offsets):
        yield check_batch, (ids << 40 * (ids == 7), *cuts, torch.int32)
    row_blocks = np.array([0, 9, _ROWS, 2 * _ROWS])
    yield unique, (ids, offsets, None, segments, [_ROWS] * 2, row_blocks, torch.int32, faults)
    features = np.array([(0, batch, 0, 2), (batch, batch, 2, 1)])
    pieces = np.array([(0, 9, 2 * batch + 1), (9, _ROWS, 0), (0, _ROWS, batch)])
    yield route, (ids, offsets, features, pieces, 3 * batch + 1, torch.int32, True, faults)
    words = torch.tensor([(source, 1, batch) for source in range(6)])
    yield write_header, (words, faults + 3, offsets, 2 * offsets, 3 * offsets)
    blocks = np.array(
        [(0, 8, 0, 12, batch, 8, 0), (8 * batch, 8, 0, 12, batch, 8, 0), (1, 3, 8, 12, batch, 3, -1)]
    )
    yield sum_blocks, (torch.randn(16 * batch), torch.zeros(12 * batch), blocks, offsets)


def _dynamic(batch: int) -> Iterator[Call]:
    """A fixed table, and a dynamic one of two buckets whose rows are held, expired or empty."""
    ids, offsets, weights, segments, size = _bags([8, 40], batch)
    ids, capacity, step = ids * (2**54 + 1), 200, 9
    yield first_positions, (ids,)
    yield addresses, (ids, offsets, segments, np.array([(0, 0, 1), (2, 1, 2)]), np.array([0, 0, 1]), True)

    known = torch.arange(1, _ROWS) * (2**54 + 1)
    held = torch.cat([known[buckets_of(known, capacity) == bucket][: capacity // 2] for bucket in range(2)])
    scores = (torch.randint(1, step, (capacity,)) << 32) + torch.randint(1, 4, (capacity,))
    entries = torch.stack([held, scores], 1) * (torch.arange(capacity) % 67 > 0)[:, None]
    tags = torch.cat([tags_of(held) * (entries[:, 1] > 0), torch.zeros(BUCKET_ROWS, dtype=torch.int16)])
    waiting = torch.stack([held.flip(0) + 1, scores], 1)
    index = [[part[:0], part] for part in (entries, tags, waiting)]
    for ttl, admit_after, evict in (0, 1, LRU), (7, 2, LFU):
        settings = np.array([(0,) * 6, (capacity, 0, step, ttl, admit_after, evict)])
        yield find, (*index[:2], settings, ids, offsets, segments)
        bags = ids, offsets, torch.from_numpy(segments)
        rows, _ = index_reference.find(index[0], index[1], torch.from_numpy(settings), *bags)
        yield admit, (*index, settings, ids, rows, offsets, segments, True)

    initials = np.array([NO_INITIAL, initial_line(-5, range(3, 43), torch.bfloat16, -0.1, 0.2)])
    rows = torch.randperm(len(ids))
    fresh, absent = (rows % 3 == 0).to(torch.int8), rows.where(rows % 4 > 0, -1)
    yield add_initial, (initials, ids, absent, offsets, weights, segments, torch.randn(size))
    yield dot_initial, (initials, ids, absent, offsets, segments, torch.randn(size), torch.zeros(len(ids)))
    tables = [torch.ones(len(ids), 8), torch.ones(len(ids), 40, dtype=torch.bfloat16)]
    state = [torch.ones(table.shape) for table in tables], [torch.ones(len(ids)) for _ in tables]
    yield reset_rows, (tables, *state, initials, ids, rows, fresh, offsets, segments)


def _serving(batch: int) -> Iterator[Call]:
    for form in range(len(formats.BITS)):
        *starts, end = packed.place(form, _ROWS, 64, 0)
        line, data = (
            [form, 64, 0, _ROWS, _ROWS, *starts],
            torch.zeros(end + packed.PADDING, dtype=torch.uint8),
        )
        codes, scales = formats.encode(torch.randn(_ROWS, 64), form)
        stored, stored_scales = packed.views(data, line)
        stored.view(torch.uint8).copy_(formats.pack(codes, form))
        if stored_scales is not None and scales is not None:
            stored_scales.copy_(scales)
        yield packed.packed_lookup, (data, np.array([line]), *_bags([64], batch))

    ids, offsets, *_ = _bags([1], batch)
    rows = torch.randperm(_ROWS, dtype=torch.int32)
    yield remap_array, (ids, offsets, rows.where(rows % 2 == 0, -1), np.array([(0, batch, 0, _ROWS, _ROWS)]))
    table = torch.full((_ROWS, 2), -1)
    hashing.insert(table, torch.arange(0, _ROWS, 2), rows[::2])
    yield remap_hash, (ids, offsets, table, np.array([(0, batch, 0, _ROWS, _ROWS)]))

    for bits, symmetric in (4, False), (3, True):
        layout = panels.Layout(40 + batch, 64, bits, 32, symmetric)
        matrix = pack(torch.randn(layout.rows, layout.width), layout)
        yield shared_lookup, (matrix, torch.randint(layout.rows, (batch,)), *layout)
        for tokens in (1, 40):
            yield shared_linear, (matrix, torch.randn(tokens, layout.width), *layout)
