"""`unique`, `route` and `sum_blocks`."""

from itertools import pairwise

import numpy as np
import pytest
import torch

from distembed_kernels.blocks import sum_blocks
from distembed_kernels.route import route
from distembed_kernels.unique import unique
from tests.kernels import oracle
from tests.kernels.cases import CASES, F32, ints, make


@pytest.mark.parametrize("name", CASES)
def test_unique_matches_the_oracle(backend, name):
    case = CASES[name]()
    found, faults = oracle.visit(case)
    distinct = [sorted({row for table, row, *_ in found if table == t}) for t in range(len(case.tables))]
    inverse = [-1] * len(case.ids)
    for table, row, position, *_ in found:
        inverse[position] = distinct[table].index(row)
    results = unique(
        case.ids.to(backend), case.offsets.to(backend), case.segments, list(map(len, case.tables))
    )
    assert {result.dtype for result in results} == {torch.int64}
    flat = [row for rows in distinct for row in rows]
    assert [result.tolist() for result in results] == [flat, inverse, list(map(len, distinct)), [faults]]


def test_unique_with_rows_past_32_bits(backend):
    ids, offsets = torch.tensor([2**40 - 1, 5, 2**32 + 5, 5, 2**40, 5]), torch.tensor([0, 5, 6])
    segments = ints([(1, 0, 1, 0, 0, 0), (0, 1, 1, 0, 0, 0)], 6)
    results = unique(ids.to(backend), offsets.to(backend), segments, [2**33, 2**40])
    assert [r.tolist() for r in results] == [[5, 5, 2**32 + 5, 2**40 - 1], [2, 0, 1, 0, -1, 0], [1, 3], [1]]


def check_route(device, case, cuts, dtype=torch.int64, trace=True, rows=None):
    """Fan `f` is the case's segment `f`, cut at the rows `cuts[f]`. Pieces land in shuffled order."""
    ids, offsets, lines = case.ids.tolist(), case.offsets.tolist(), case.segments.tolist()
    fans, pieces = [], []
    for (table, first, count, *_), inner in zip(lines, cuts, strict=True):
        edges = [0, *inner, rows or len(case.tables[table])]
        fans.append((first, count, len(pieces), len(edges) - 1))
        pieces += [[start, stop, None, first, count] for start, stop in pairwise(edges)]
    bags = []
    for number in np.random.default_rng(0).permutation(len(pieces)):
        start, stop, _, first, count = pieces[number]
        pieces[number] = (start, stop, len(bags))
        for low, high in zip(offsets[first:][:count], offsets[first + 1 :], strict=False):
            inside = range(low, high) if 0 <= low <= high <= len(ids) else ()
            bags.append([(ids[p] - start, p) for p in inside if start <= ids[p] < stop])

    inputs = (case.ids.to(device), case.offsets.to(device), ints(fans, 4), ints(pieces, 3))
    local, out_offsets, positions, faults = route(*inputs, len(bags), dtype, trace)
    assert (local.dtype, out_offsets.dtype, positions.dtype) == (dtype, torch.int64, torch.int64)
    assert local.tolist() == [row for bag in bags for row, _ in bag]
    assert out_offsets.tolist() == np.cumsum([0, *map(len, bags)]).tolist()
    assert positions.tolist() == [position for bag in bags for _, position in bag if trace]
    assert faults.tolist() == [0 if rows else oracle.visit(case)[1]]


@pytest.mark.parametrize("name", CASES)
def test_route_matches_the_oracle(backend, name):
    case = CASES[name]()
    rows = [len(case.tables[table]) for table in case.segments[:, 0]]
    # Some ranges are empty, and the last kind has enough pieces for Numba to search among them.
    kinds = [[[n // 3, n // 3, n // 2], [], [0, n], [0, n // 4, n // 2, n // 2]] for n in rows]
    cuts = [each[(f + len(name)) % 4] for f, each in enumerate(kinds)]
    check_route(backend, case, cuts, torch.int32 if "int32" in name else torch.int64, "weighted" not in name)


def test_fans_may_share_bags(backend):
    case = make([(9, 1, F32), (9, 1, F32)], longest=9)
    check_route(backend, case.but(segments=case.segments[[0, 1, 0, 0]]), [[4], [], [2, 7], []])


@pytest.mark.parametrize("pieces", [255, 256, 300])
def test_route_to_many_pieces(backend, pieces):
    case = make([(pieces, 1, F32)], lengths=[[200, 201]])
    case.ids[5] = -1
    check_route(backend, case, [range(1, pieces)])


def test_route_narrows_only_the_local_ids(backend):
    case = make([(1, 1, F32)], lengths=[[2, 2]]).but(ids=torch.tensor([2**32 + 2, 2, 2**31 - 1, 2**31]))
    check_route(backend, case, [[2**31 - 1, 2**32 - 2]], torch.int32, rows=2**32 + 3)


BLOCKS = {
    "aligned sums": [(0, 8, 4, 24, 5, 8, -1), (40, 12, 4, 24, 5, 8, -1), (100, 4, 12, 24, 5, 4, 0)],
    "odd and aligned": [(1, 3, 0, 7, 4, 3, 2), (20, 5, 0, 7, 4, 3, 2), (8, 4, 32, 4, 2, 4, -1)],
    "one odd part": [(0, 4, 0, 4, 3, 4, 1), (13, 4, 0, 4, 3, 4, 1)],
    "several programs": [(0, 1028, 8, 1028, 3, 1028, 0), (7, 1, 3200, 1, 700, 1, -1)],
    "a repeated row": [(4, 0, 0, 4, 6, 4, -1)],
    "nothing": [],
}


@pytest.mark.parametrize("name", BLOCKS)
def test_sum_blocks_matches_the_oracle(backend, name):
    source = torch.randn(4000, generator=torch.Generator().manual_seed(0))
    lengths = [2, 0, 1, 7, 3, 5]
    expected, written = np.full(4000, 9.0), set()
    for start, stride, target, target_stride, rows, width, mean_bag in BLOCKS[name]:
        for i in range(rows):
            part = source[start + i * stride :][:width].double().numpy()
            row = expected[target + i * target_stride :][:width]
            row[:] = row * (target in written) + part / (
                max(lengths[mean_bag + i], 1) if mean_bag >= 0 else 1
            )
        written.add(target)
    out = torch.full((4000,), 9.0, device=backend)
    offsets = None if name == "a repeated row" else torch.tensor([0, *lengths], device=backend).cumsum(0)
    sum_blocks(source.to(backend), out, ints(BLOCKS[name], 7), offsets)
    np.testing.assert_allclose(out.cpu(), expected, atol=1e-6)


@pytest.mark.parametrize("block", [(1, 4, 0, 4, 2, 4, -1), (0, 4, 0, 5, 2, 4, -1), (0, 4, 0, 4, 2, 4, 0)])
def test_a_block_outside_its_buffers_is_refused(block):
    with pytest.raises(ValueError, match="outside"):
        sum_blocks(torch.zeros(8), torch.zeros(8), ints([block], 7), None)
